"""Claims, volumes and storage classes: where they let a pod run.

Each pod's claims are followed to their volumes or classes, as the VolumeBinding plugin does. Dumps
often lack some of these objects. What is missing is named in a notice and blocks no pod, unless the
input shows that the cluster lacks it too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from joiner.manifests import fields
from joiner.manifests.document import Document, Field
from joiner.manifests.fields import (
    NO_QUANTITIES,
    Api,
    LabelSelector,
    Metadata,
    NodeSelector,
    Quantities,
)
from joiner.model.errors import Level, Notice
from joiner.model.labels import ALIASES, REGION, ZONE, Labels
from joiner.model.nodes import Node
from joiner.model.pods import Pod, Volume
from joiner.model.requirements import NodeTerm, Operator, Requirement, Selector
from joiner.model.wording import epoch_s, some

_EBS_DRIVER = "ebs.csi.aws.com"
_MIGRATED = {"kubernetes.io/aws-ebs": _EBS_DRIVER}
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_DEFAULT_CLASS_ANNOTATIONS = [
    f"storageclass.{b}kubernetes.io/is-default-class" for b in ("", "beta.")
]

_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
# Warnings about claims, each a message and its fix.
_UNKNOWN_ZONE = (
    "the input lacks these claims or their volumes, so running pods that use them keep to "
    "their zone and others may go to any",
    "add `kubectl get pvc,pv,storageclass -A -o json`.",
)
_NO_CLASS = (
    "the input lacks the StorageClass of these claims, so its zones and attach limit are unknown",
    "add it with -f.",
)
_IMMEDIATE = (
    "the volumes of these claims will be made before their pods are placed, in a zone that may "
    "not be the planned one",
    "set volumeBindingMode: WaitForFirstConsumer on their StorageClass.",
)


class _ClaimAnnotations(Api, frozen=True):
    storage_class: str | None = field(default=None, name="volume.beta.kubernetes.io/storage-class")
    provisioner: str = field(default="", name="volume.kubernetes.io/storage-provisioner")
    selected_node: str = field(default="", name="volume.kubernetes.io/selected-node")


class _ClaimMetadata(Metadata, frozen=True):
    annotations: _ClaimAnnotations = _ClaimAnnotations()


class _ClaimResources(Api, frozen=True):
    requests: Quantities = NO_QUANTITIES


class _ClaimSpec(Api, frozen=True):
    access_modes: tuple[str, ...] = ()
    resources: _ClaimResources = _ClaimResources()
    selector: LabelSelector | None = None
    storage_class_name: str | None = None
    volume_mode: str = "Filesystem"
    volume_name: str = ""


class ClaimTemplate(Api, frozen=True):
    metadata: _ClaimMetadata = _ClaimMetadata()
    spec: _ClaimSpec = _ClaimSpec()


class _Phase(Api, frozen=True):
    phase: str = ""


class _ApiClaim(ClaimTemplate, frozen=True):
    status: _Phase = _Phase()


class _Csi(Api, frozen=True):
    driver: str


class _VolumeAffinity(Api, frozen=True):
    required: NodeSelector | None = None


class _ClaimRef(Api, frozen=True):
    namespace: str = ""
    name: str = ""


class _VolumeSpec(Api, frozen=True):
    access_modes: tuple[str, ...] = ()
    capacity: Quantities = NO_QUANTITIES
    claim_ref: _ClaimRef | None = None
    node_affinity: _VolumeAffinity = _VolumeAffinity()
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    csi: _Csi | None = None
    aws_elastic_block_store: Api | None = None


class _ApiPersistentVolume(Api, frozen=True):
    metadata: Metadata = Metadata()
    spec: _VolumeSpec = _VolumeSpec()
    status: _Phase = _Phase()


class _TopologyExpression(Api, frozen=True):
    key: str
    values: tuple[str, ...]


class _TopologyTerm(Api, frozen=True):
    match_label_expressions: tuple[_TopologyExpression, ...] = ()


class _ApiStorageClass(Api, frozen=True):
    provisioner: str
    metadata: Metadata = Metadata()
    volume_binding_mode: Literal["Immediate", "WaitForFirstConsumer"] = "Immediate"
    allowed_topologies: tuple[_TopologyTerm, ...] = ()


class Claim(Struct, frozen=True, kw_only=True):
    class_name: str | None  # None: the default class; empty: no class
    access_modes: frozenset[str]
    size_bytes: int
    volume_mode: str
    selector: Selector | None
    volume_name: str = ""
    driver: str | None = None
    selected_node: str = ""
    waiting: bool = False  # it is in a cluster, and has no volume yet
    problem: str | None = None
    ephemeral: bool = False  # deleted with its pod; the replacement pod gets a new one


class PersistentVolume(Struct, frozen=True, kw_only=True):
    name: str
    labels: Labels
    class_name: str
    access_modes: frozenset[str]
    size_bytes: int
    volume_mode: str
    driver: str | None
    node_affinity: tuple[NodeTerm, ...]
    reserved_for: str | None  # a claim's namespace/name
    available: bool

    def matches_claim(self, claim: Claim) -> bool:
        """Mirrors `FindMatchingVolume` in k8s.io/component-helpers/storage/volume."""
        return (
            self.size_bytes >= claim.size_bytes
            and self.access_modes >= claim.access_modes
            and self.volume_mode == claim.volume_mode
            and (claim.selector is None or claim.selector.matches(self.labels))
        )


class StorageClass(Struct, frozen=True, kw_only=True):
    name: str
    driver: str | None  # None: it provisions nothing
    waits_for_pod: bool
    topologies: tuple[NodeTerm, ...]
    is_default: bool
    created: float


def _claim_from(template: ClaimTemplate, at: Field, *, ephemeral: bool = False) -> Claim:
    spec, annotations = template.spec, template.metadata.annotations
    asked = fields.resources(spec.resources.requests, at / "spec.resources.requests")
    legacy_class = annotations.storage_class
    return Claim(
        class_name=spec.storage_class_name if legacy_class is None else legacy_class,
        access_modes=frozenset(spec.access_modes),
        size_bytes=asked["storage"],
        volume_mode=spec.volume_mode,
        selector=fields.selector(spec.selector, at / "spec.selector"),
        volume_name=spec.volume_name,
        driver=_MIGRATED.get(annotations.provisioner, annotations.provisioner) or None,
        selected_node=annotations.selected_node,
        ephemeral=ephemeral,
    )


def parse_claim(document: Document) -> Claim:
    given = document.decode(_ApiClaim)
    problem = None
    if given.metadata.deletion_timestamp:
        problem = "is being deleted"
    elif given.status.phase == "Lost":
        problem = "has lost its volume"
    waiting = not given.spec.volume_name and (
        given.metadata.stored or given.status.phase == "Pending"
    )
    return replace(_claim_from(given, document.at("")), waiting=waiting, problem=problem)


def parse_volume(document: Document) -> PersistentVolume:
    given = document.decode(_ApiPersistentVolume)
    spec, ref = given.spec, given.spec.claim_ref
    at = document.at("spec.nodeAffinity.required")
    affinity = fields.node_terms(spec.node_affinity.required, at)
    # The VolumeZone plugin reads these labels, in which `__` separates zones.
    by_labels = tuple(
        Requirement(ALIASES.get(key, key), Operator.IN, tuple(value.split("__")))
        for key, value in document.labels.items()
        if ALIASES.get(key, key) in (ZONE, REGION)
    )
    in_tree_driver = _EBS_DRIVER if spec.aws_elastic_block_store else None
    return PersistentVolume(
        name=document.name,
        labels=document.labels,
        class_name=spec.storage_class_name,
        access_modes=frozenset(spec.access_modes),
        size_bytes=fields.resources(spec.capacity, document.at("spec.capacity"))["storage"],
        volume_mode=spec.volume_mode,
        driver=spec.csi.driver if spec.csi else in_tree_driver,
        node_affinity=fields.both(affinity, NodeTerm(by_labels)) if by_labels else affinity,
        reserved_for=f"{ref.namespace}/{ref.name}" if ref else None,
        available=given.status.phase in ("", "Available") and not given.metadata.deletion_timestamp,
    )


def parse_storage_class(document: Document) -> StorageClass:
    given = document.decode(_ApiStorageClass)
    driver = _MIGRATED.get(given.provisioner, given.provisioner)
    return StorageClass(
        name=document.name,
        driver=None if driver == _NO_PROVISIONER else driver,
        waits_for_pod=given.volume_binding_mode == "WaitForFirstConsumer",
        topologies=tuple(
            NodeTerm(
                tuple(Requirement(e.key, Operator.IN, e.values) for e in t.match_label_expressions)
            )
            for t in given.allowed_topologies
        ),
        is_default=any(
            document.annotations.get(key) == "true" for key in _DEFAULT_CLASS_ANNOTATIONS
        ),
        created=epoch_s(given.metadata.creation_timestamp) or 0.0,
    )


class Storage:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.volumes: dict[str, PersistentVolume] = {}
        self.classes: dict[str, StorageClass] = {}
        self.namespaces: set[str] = set()  # the namespaces in which the input has a PVC

    def add_claim(self, document: Document) -> None:
        self.claims[f"{document.namespace}/{document.name}"] = parse_claim(document)
        self.namespaces.add(document.namespace)

    def add_volume(self, document: Document) -> None:
        self.volumes[document.name] = parse_volume(document)

    def add_class(self, document: Document) -> None:
        self.classes[document.name] = parse_storage_class(document)

    def expect(
        self, key: str, template: ClaimTemplate, at: Field, *, ephemeral: bool = False
    ) -> None:
        """Adds a claim that a controller will create, unless it exists already."""
        if key not in self.claims:
            self.claims[key] = _claim_from(template, at, ephemeral=ephemeral)

    def attach(
        self, pods: Iterable[Pod], nodes: Mapping[str, Node], notices: list[Notice]
    ) -> list[Pod]:
        """The pods, with their volumes resolved."""
        pods = list(pods)
        binder = _Binder(self, nodes, [pod for pod in pods if pod.volumes])
        attached = [binder.attach(pod) if pod.volumes else pod for pod in pods]
        for (message, fix), claims in binder.warnings.items():
            notices.append(Notice(Level.WARNING, f"{message}: {some(claims)}.", fix=fix))
        return attached


class _Binder:
    def __init__(self, storage: Storage, nodes: Mapping[str, Node], pods: list[Pod]) -> None:
        self.warnings: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._storage = storage
        self._nodes = nodes
        self._resolved: dict[str, Volume] = {}
        # A claim that a bound pod uses has a volume, even if the claim's object names none.
        self._in_use = {v.claim: nodes[p.node_name] for p in pods if p.node_name for v in p.volumes}
        defaults = [each for each in storage.classes.values() if each.is_default]
        newest = min(defaults, key=lambda each: (-each.created, each.name), default=None)
        self._default_class = newest.name if newest else None
        volumes = sorted(storage.volumes.values(), key=lambda each: (each.size_bytes, each.name))
        self._reserved = {each.reserved_for: each for each in volumes if each.available}
        taken = {claim.volume_name for claim in storage.claims.values()}
        self._free: dict[str, list[PersistentVolume]] = defaultdict(list)
        for each in volumes:
            if each.available and not each.reserved_for and each.name not in taken:
                self._free[each.class_name].append(each)
        wanted = {volume.claim for pod in pods for volume in pod.volumes}
        claims = (storage.claims[key] for key in wanted & storage.claims.keys())
        self._unbound_per_class = Counter(
            self._class_name(c) or "" for c in claims if not c.volume_name
        )

    def attach(self, pod: Pod) -> Pod:
        volumes: list[Volume] = []
        for key in (volume.claim for volume in pod.volumes):
            if key not in self._resolved:
                self._resolved[key] = self._resolve(key, volumes)
            volumes.append(self._resolved[key])
        return replace(pod, volumes=tuple(volumes))

    def _class_name(self, claim: Claim) -> str | None:
        return self._default_class if claim.class_name is None else claim.class_name

    def _resolve(self, key: str, siblings: list[Volume]) -> Volume:
        claim = self._storage.claims.get(key)
        if claim is None:
            if key not in self._in_use and key.partition("/")[0] in self._storage.namespaces:
                return _blocked(Volume(key), "is not found")
            return self._in_unknown_zone(Volume(key, single_node=False))
        storage_class = self._storage.classes.get(self._class_name(claim) or "")
        volume = Volume(
            key,
            driver=storage_class.driver if storage_class else claim.driver,
            single_node=not claim.access_modes & _SHARED_MODES,
            single_pod="ReadWriteOncePod" in claim.access_modes,
        )
        if claim.problem:
            return _blocked(volume, claim.problem)
        if found := self._storage.volumes.get(claim.volume_name) or self._reserved.get(key):
            return replace(volume, driver=found.driver, node_affinity=found.node_affinity)
        if claim.volume_name or (key in self._in_use and not claim.ephemeral):
            return self._in_unknown_zone(volume)
        return self._unbound(replace(volume, bound=False), claim, storage_class, siblings)

    def _in_unknown_zone(self, volume: Volume) -> Volume:
        self.warnings[_UNKNOWN_ZONE].append(volume.claim)
        node = self._in_use.get(volume.claim)
        if node is None or node.zone is None:
            return volume
        in_zone = NodeTerm((Requirement(ZONE, Operator.IN, (node.zone,)),))
        return replace(volume, node_affinity=(in_zone,))

    def _unbound(
        self,
        volume: Volume,
        claim: Claim,
        storage_class: StorageClass | None,
        siblings: list[Volume],
    ) -> Volume:
        if storage_class and storage_class.driver and storage_class.waits_for_pod:
            if claim.selected_node in self._nodes:
                return replace(volume, node_affinity=(fields.only_node(claim.selected_node),))
            return replace(volume, node_affinity=storage_class.topologies)
        if static := self._static(volume, claim, siblings):
            return static
        if storage_class is None:
            if claim.waiting and (self._storage.classes or claim.class_name == ""):
                return _blocked(volume, "is unbound, and has no StorageClass that exists")
            self.warnings[_NO_CLASS].append(volume.claim)
            return volume
        if storage_class.driver is None:
            return _blocked(volume, f"matches no free PersistentVolume of {storage_class.name}")
        if claim.waiting:
            return _blocked(volume, f"is unbound, and {storage_class.name} binds immediately")
        self.warnings[_IMMEDIATE].append(volume.claim)
        return replace(volume, node_affinity=storage_class.topologies)

    def _static(self, volume: Volume, claim: Claim, siblings: list[Volume]) -> Volume | None:
        """Binds the claim to a free PersistentVolume. Competing claims get different ones."""
        class_name = self._class_name(claim) or ""
        free = self._free[class_name]
        suitable = [each for each in free if each.matches_claim(claim)]
        if not suitable:
            return None
        storage_class = self._storage.classes.get(class_name)
        if (
            storage_class
            and storage_class.waits_for_pod
            and self._unbound_per_class[class_name] == 1
        ):
            affinities = [each.node_affinity for each in suitable]
            terms = tuple(dict.fromkeys(term for each in affinities for term in each))
            anywhere = not all(affinities)
            return replace(
                volume, driver=suitable[0].driver, node_affinity=() if anywhere else terms
            )
        sibling_affinities = [each.node_affinity for each in siblings]
        chosen = next(
            (each for each in suitable if each.node_affinity in sibling_affinities), suitable[0]
        )
        free.remove(chosen)
        return replace(volume, driver=chosen.driver, node_affinity=chosen.node_affinity)


def _blocked(volume: Volume, problem: str) -> Volume:
    return replace(volume, bound=False, problem=f"PersistentVolumeClaim {volume.claim} {problem}")
