"""The parts of stored objects that a writer needs: versions, finalizers, taints and conditions."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec import Struct, field

from joiner.kube.client import Json
from joiner.model.frozen import FrozenMap
from joiner.model.taints import Effect, Taint
from joiner.model.wording import epoch_s

_EMPTY: dict[str, str] = FrozenMap()
_NO_QUANTITIES: dict[str, str | int] = FrozenMap()


class Part(Struct, frozen=True, rename="camel", omit_defaults=True, kw_only=True):
    """A part of an object. Fields that it does not name are skipped."""


class Metadata(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = _EMPTY
    annotations: dict[str, str] = _EMPTY
    finalizers: tuple[str, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Object(Part, frozen=True):
    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def created(self) -> float:
        return epoch_s(self.metadata.creation_timestamp) or 0.0

    @property
    def deleted(self) -> float | None:
        """When its deletion was asked for."""
        return epoch_s(self.metadata.deletion_timestamp)


class Condition(Part, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    observed_generation: int = 0

    @property
    def holds(self) -> bool:
        return self.status == "True"

    @property
    def since(self) -> float:
        return epoch_s(self.last_transition_time) or 0.0


class Status(Part, frozen=True):
    conditions: tuple[Condition, ...] = ()
    capacity: dict[str, str | int] = _NO_QUANTITIES
    allocatable: dict[str, str | int] = _NO_QUANTITIES

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)

    def holds(self, kind: str) -> bool:
        return any(each.type == kind and each.holds for each in self.conditions)


class StoredTaint(Part, frozen=True):
    key: str
    effect: Effect
    value: str = ""
    time_added: str = ""

    def matches(self, other: "Taint | StoredTaint") -> bool:
        """The API server tells taints apart by key and effect."""
        return (self.key, self.effect) == (other.key, other.effect)


class NodeSpec(Part, frozen=True):
    provider_id: str = field(default="", name="providerID")
    unschedulable: bool = False
    taints: tuple[StoredTaint, ...] = ()


class NodeObject(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: Status = Status()

    def has_taint(self, taint: Taint | StoredTaint) -> bool:
        return any(each.matches(taint) for each in self.spec.taints)

    def taints_with(
        self,
        add: Iterable[Taint | StoredTaint] = (),
        remove: Sequence[Taint | StoredTaint] = (),
    ) -> list[Json]:
        """A new `spec.taints`, to be written at this object's resource version. A taint that is
        added replaces one with another value."""
        add = list(add)
        differing = self.with_other_value(add)
        remove = [*remove, *differing]
        kept = (each for each in self.spec.taints if not any(map(each.matches, remove)))
        new = {(t.key, t.effect): t for t in add if t in differing or not self.has_taint(t)}
        return [*map(msgspec.to_builtins, kept), *map(taint_json, new.values())]

    def with_other_value(self, taints: Iterable[Taint | StoredTaint]) -> list[Taint | StoredTaint]:
        """Those that the node has, but with another value. SKS gives `true` for none."""
        own = self.spec.taints
        return [t for t in taints if any(o.matches(t) and o.value != t.value for o in own)]


class ConfigMap(Object, frozen=True):
    data: dict[str, str] = _EMPTY


def taint_json(taint: Taint | StoredTaint) -> Json:
    value = {"value": taint.value} if taint.value else {}
    return {"key": taint.key, "effect": taint.effect.value, **value}


def changes_to(present: Mapping[str, str], wanted: Mapping[str, str | None]) -> Json:
    """The entries of `wanted` that differ from the present ones, for a merge patch."""
    return {key: value for key, value in wanted.items() if present.get(key) != value}
