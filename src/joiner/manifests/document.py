"""One Kubernetes object, kept as JSON until a caller decodes the fields that it needs."""

from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from joiner.manifests import decoding
from joiner.manifests.sources import JsonSource, Source, join_path, release_pages
from joiner.model.errors import InputError, Level, Notice, Origin
from joiner.model.frozen import FrozenMap
from joiner.model.labels import Labels
from joiner.model.wording import printable

T = TypeVar("T")

DEFAULT_NAMESPACE = "default"
NAMESPACED = {
    *("Pod", "PodTemplate", "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"),
    *("DaemonSet", "Job", "CronJob", "LimitRange", "PersistentVolumeClaim", "PodGroup"),
    *("PodDisruptionBudget", "HorizontalPodAutoscaler", "CapacityBuffer"),
    *("Rollout", "ScaledObject", "ResourceClaim", "ResourceClaimTemplate"),
}


class _Metadata(Struct, rename="camel"):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    uid: object = None


class _Object(Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _Identity(Struct):
    """Enough to name an object in an error. It decodes even if other fields are invalid."""

    metadata: object = None


class Document:
    __slots__ = ("_metadata", "_path", "_source", "api_version", "kind", "live", "raw")

    def __init__(
        self,
        kind: str,
        api_version: str,
        raw: Raw,
        source: Source | None = None,
        path: str = "",
        *,
        live: bool = False,
    ) -> None:
        """`path` leads to the object within a List. A `live` object, just read from a cluster,
        has no `source`."""
        self.live = live
        self.kind = kind
        self.api_version = api_version
        self.raw = raw
        self._source = source
        self._path = path
        self._metadata: _Metadata | None = None

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def file(self) -> str | None:
        return self._source.file if self._source else None

    @property
    def name(self) -> str:
        return self._meta().name or self._meta().generate_name.rstrip("-")

    @property
    def is_generated(self) -> bool:
        """Whether the API server would name it, so that each copy is an object of its own."""
        return not self._meta().name

    @property
    def has_uid(self) -> bool:
        """A cluster's objects have one, and manifests have none."""
        return bool(self._meta().uid)

    @property
    def namespace(self) -> str:
        return self._meta().namespace or DEFAULT_NAMESPACE

    @property
    def labels(self) -> Labels:
        return FrozenMap(self._meta().labels)

    @property
    def annotations(self) -> Labels:
        return FrozenMap(self._meta().annotations)

    @property
    def title(self) -> str:
        """Such as "Deployment shop/web"."""
        try:
            metadata = msgspec.json.decode(self.raw, type=_Identity).metadata
        except (ValueError, RecursionError):
            metadata = None
        if not isinstance(metadata, dict):
            return printable(self.kind)
        name = metadata.get("name") or metadata.get("generateName") or ""
        if name and self.kind in NAMESPACED:
            name = f"{metadata.get('namespace') or DEFAULT_NAMESPACE}/{name}"
        return printable(f"{self.kind} {name}".strip())

    def decode(self, into: type[T]) -> T:
        """The whole object as a Struct. Unknown fields are ignored, and null ones are absent."""
        try:
            return msgspec.json.decode(self.raw, type=into)
        except (ValueError, RecursionError):
            pass  # the slower path accepts nulls and invalid UTF-8, and names the invalid field
        try:
            return self.convert(msgspec.json.decode(bytes(self.raw).decode(errors="replace")), into)
        except RecursionError:
            raise self.error("", "is nested too deeply") from None
        except msgspec.DecodeError as error:
            raise self.error("", f"not valid JSON: {error}") from error

    def convert(self, value: object, into: type[T], field: str = "") -> T:
        """Like `decode`, for plain values that stand at `field`, such as embedded YAML."""
        try:
            return decoding.convert(value, into)
        except decoding.FieldError as error:
            raise self.error(join_path(field, error.field), error.problem) from None

    def error(self, field: str, problem: str) -> InputError:
        """`field` is a path such as "spec.containers[0].name", or "" for the whole object."""
        line = self._source.line(self.raw, self._path, field) if self._source else None
        return InputError(problem, Origin(self.file, line, self.title, printable(field) or None))

    def at(self, field: str) -> "Field":
        return Field(self, field)

    def release_file(self) -> None:
        """Free the memory that reading its file has taken so far. The document stays usable."""
        if isinstance(self._source, JsonSource):
            release_pages(self._source.content)

    def _meta(self) -> _Metadata:
        if self._metadata is None:
            self._metadata = self.decode(_Object).metadata
        return self._metadata


class Field(NamedTuple):
    """A place in a document, which converters pass on for their errors: `at / "containers" / 0`."""

    document: Document
    path: str

    def __truediv__(self, step: str | int) -> "Field":
        child = f"[{step}]" if isinstance(step, int) else step
        return Field(self.document, join_path(self.path, child))

    def error(self, problem: str) -> InputError:
        return self.document.error(self.path, problem)

    def warning(self, message: str, fix: str | None = None) -> Notice:
        return Notice(Level.WARNING, printable(f"{self.path}: {message}"), self.document.title, fix)
