"""Every pod of the cluster, converted as it arrives so that no pod's JSON is kept."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from sys import intern

from msgspec import Raw, Struct
from msgspec.structs import replace

from joiner.kube import Subject
from joiner.kube.resources import PODS
from joiner.live.converted import Diagnostics
from joiner.live.kinds import document_of
from joiner.manifests import fields
from joiner.manifests.pods import schema
from joiner.manifests.pods.admission import Admission
from joiner.manifests.pods.reader import FINISHED, PodReader
from joiner.manifests.storage import Storage
from joiner.manifests.workloads.controllers import Workload
from joiner.manifests.workloads.ownership import Owners, Ownership
from joiner.manifests.workloads.replacement import History, Replacement, history, template_reader
from joiner.model.errors import Notice
from joiner.model.frozen import FrozenMap
from joiner.model.pods import Owner, Pod, PodSpec, effective_requests
from joiner.model.wording import epoch_s

# A `PodReader` caches every spec and label set, so it is replaced after this many pods.
_MAX_CONVERSIONS = 200_000
_NO_PODS: Mapping[str, "PodState"] = FrozenMap()


class _Condition(fields.Condition, frozen=True):
    message: str = ""


class _Status(fields.Api, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: tuple[_Condition, ...] = ()


class _Binding(fields.Api, frozen=True):
    node_name: str = ""


class _PodSummary(fields.Api, frozen=True):
    """The fields that can always be decoded, even when the rest of the spec cannot."""

    metadata: schema.PodMetadata
    spec: _Binding = _Binding()
    status: _Status = _Status()


class PodState(Struct, frozen=True, gc=False, kw_only=True):
    """A pod in any phase. The volumes of `pod` only name their claims, and only the snapshot's copy
    says what its owner does after an eviction."""

    pod: Pod
    resource_version: str
    phase: str
    # `reason` and `message` are from the status, as when a kubelet rejects the pod.
    reason: str = ""
    message: str = ""
    conditions: FrozenMap[str, bool] = FrozenMap()
    unschedulable: str | None = None  # the scheduler's message, while it finds no node
    deletes_at: float | None = None  # when its grace period ends
    past: History = History()

    @property
    def finished(self) -> bool:
        return self.phase in FINISHED

    @property
    def subject(self) -> Subject:
        return Subject(PODS, self.pod.name, self.pod.namespace, self.pod.uid)


@dataclass(slots=True)
class _Siblings:
    """The pods of one controller."""

    sample: _PodSummary
    owners: Owners
    keys: set[str] = field(default_factory=set)
    replacement: Replacement | None = None  # made when it is first needed
    without_retry: frozenset[str] = frozenset()


class Pods:
    def __init__(self, diagnostics: Diagnostics, replaces_pods: Collection[str] = ()) -> None:
        self._replaces_pods = replaces_pods
        self._admission = Admission([])  # for the owners' templates
        self._touched: set[tuple[str, str, str]] = set()  # the controllers whose pods changed
        self.states: dict[str, PodState] = {}
        self._diagnostics = diagnostics
        self._ownership = Ownership(())
        self._on_node: dict[str, dict[str, PodState]] = {}
        self._by_controller: dict[tuple[str, str, str], _Siblings] = {}
        self._controller_of: dict[str, tuple[str, str, str]] = {}
        self._conditions: dict[FrozenMap[str, bool], FrozenMap[str, bool]] = {}
        self._notices: list[Notice] = []
        self._renew_reader()

    def on_node(self, name: str) -> Mapping[str, PodState]:
        return self._on_node.get(name, _NO_PODS)

    def put(self, key: str, raw: Raw | None) -> bool:
        """Stores or deletes a pod. Returns whether more than its resource version changed."""
        old = self.states.get(key)
        new = None if raw is None else self._convert(key, raw)
        if old and old.pod.node_name and not (new and new.pod.node_name == old.pod.node_name):
            del self._on_node[old.pod.node_name][key]
            if not self._on_node[old.pod.node_name]:
                del self._on_node[old.pod.node_name]
        if new is None:
            self.states.pop(key, None)
            self._unindex(key)
            self._diagnostics.forget((PODS, key))
            return old is not None
        self._store(new)
        return old is None or replace(old, resource_version=new.resource_version) != new

    def set_ownership(self, ownership: Ownership, namespaces: Collection[str]) -> list[str]:
        """Resolves owners again where workloads changed. Returns the pods that this affects."""
        self._ownership = ownership
        changed: list[str] = []
        for name, siblings in self._by_controller.items():
            if name[0] not in namespaces:
                continue
            before, siblings.owners = siblings.owners, self._owners(siblings.sample)
            if siblings.owners == before:
                continue
            if (owner := siblings.owners.owner) != before.owner:
                changed += siblings.keys
                for state in (self.states[key] for key in siblings.keys):
                    self._store(replace(state, pod=replace(state.pod, owner=owner)))
            old, siblings.replacement = siblings.replacement, None
            if old and not old.is_like(self._replacement(siblings)):
                changed += siblings.keys
                self._touched.add(name)
        return changed

    def set_admission(self, admission: Admission) -> list[str]:
        """Sets what the owners' templates go through. Returns the pods that this may affect."""
        if admission is self._admission or admission == self._admission:
            return []
        self._admission, self._template_reader = admission, template_reader(admission)
        for siblings in self._by_controller.values():
            siblings.replacement = None
        return list(self._controller_of)

    def share_retries(self) -> list[str]:
        """Divides each changed Job's retries among its pods again. Returns the pods that gained or
        lost one."""
        touched, self._touched = self._touched, set()
        changed: list[str] = []
        for siblings in filter(None, map(self._by_controller.get, touched)):
            if siblings.owners.kind == "Job":
                without = self._replacement(siblings).without_retry(self._unfinished(siblings))
                changed += siblings.keys & (without ^ siblings.without_retry)
                siblings.without_retry = without
        return changed

    def with_replacement(self, state: PodState) -> Pod:
        """The pod, with what its owner does after an eviction."""
        name = self._controller_of.get(state.pod.key)
        if name is None or state.pod.is_overhead:
            return state.pod
        siblings = self._by_controller[name]
        return self._replacement(siblings).applied(state.pod, state.past, siblings.without_retry)

    def members(self, workloads: Iterable[Workload]) -> dict[Workload, list[Pod]]:
        """The unfinished pods that count toward each workload."""
        found: dict[Workload, list[Pod]] = {each: [] for each in workloads}
        for siblings in self._by_controller.values():
            if siblings.owners.workload in found:
                found[siblings.owners.workload] += self._unfinished(siblings)
        return found

    def _unfinished(self, siblings: _Siblings) -> Iterator[Pod]:
        states = (self.states[key] for key in sorted(siblings.keys))
        return (state.pod for state in states if not state.finished)

    def _replacement(self, siblings: _Siblings) -> Replacement:
        if siblings.replacement is None:
            reader, named = self._template_reader, self._replaces_pods
            siblings.replacement = Replacement(siblings.owners, reader, named)
        return siblings.replacement

    def _store(self, state: PodState) -> None:
        self.states[state.pod.key] = state
        if state.pod.node_name:
            self._on_node.setdefault(state.pod.node_name, {})[state.pod.key] = state

    def _convert(self, key: str, raw: Raw) -> PodState:
        document = document_of(PODS, raw)
        summary = document.decode(_PodSummary)
        metadata, status = summary.metadata, summary.status
        owner, pod = self._index_by_controller(key, summary), None
        self._conversions += 1
        if self._conversions > _MAX_CONVERSIONS:
            self._renew_reader()
        with self._diagnostics.collect((PODS, key)) as notices:
            pod = self._reader.pod(document, document.decode(schema.Pod), metadata.name, owner)
            notices += self._notices
        self._notices.clear()
        conditions = FrozenMap({each.type: each.status == "True" for each in status.conditions})
        unschedulable = (
            each.message
            for each in status.conditions
            if (each.type, each.status, each.reason) == ("PodScheduled", "False", "Unschedulable")
        )
        return PodState(
            pod=pod or self._unreadable(key, summary, owner),
            resource_version=metadata.resource_version,
            phase=intern(status.phase),
            reason=status.reason,
            message=status.message,
            conditions=self._conditions.setdefault(conditions, conditions),
            unschedulable=None if summary.spec.node_name else next(unschedulable, None),
            deletes_at=epoch_s(metadata.deletion_timestamp),
            past=history(metadata),
        )

    def _unreadable(self, key: str, summary: _PodSummary, owner: Owner | None) -> Pod:
        """An unreadable pod is kept as unmovable, so that its node does not look empty."""
        error = self._diagnostics.problems[PODS, key]
        problem = f"joiner cannot read its {error.origin.field or 'spec'}: {error.problem}"
        return Pod(
            key=key,
            namespace=summary.metadata.namespace,
            spec=PodSpec(containers=(), requests=effective_requests(()), unsupported=problem),
            labels=FrozenMap(summary.metadata.labels),
            owner=owner,
            node_name=summary.spec.node_name or None,
            uid=summary.metadata.uid,
            terminating=summary.metadata.deletion_timestamp is not None,
            protected_until=math.inf,
            detached_from=summary.metadata.annotations.detached_from,
        )

    def _index_by_controller(self, key: str, summary: _PodSummary) -> Owner | None:
        metadata = summary.metadata
        if metadata.annotations.mirror is not None:
            name = (metadata.namespace, "Node", summary.spec.node_name)
        elif (controller := metadata.controller) and not metadata.annotations.detached:
            name = (metadata.namespace, controller.qualified_kind, controller.name)
        else:
            self._unindex(key)
            return None
        if self._controller_of.get(key) != name:
            self._unindex(key)
            if name not in self._by_controller:
                self._by_controller[name] = _Siblings(summary, self._owners(summary))
            self._by_controller[name].keys.add(key)
            self._controller_of[key] = name
        self._touched.add(name)
        return self._by_controller[name].owners.owner

    def _unindex(self, key: str) -> None:
        if key in self._controller_of:
            name = self._controller_of.pop(key)
            self._by_controller[name].keys.remove(key)
            self._touched.add(name)
            if not self._by_controller[name].keys:
                self._touched.discard(name)
                del self._by_controller[name]

    def _owners(self, summary: _PodSummary) -> Owners:
        metadata = summary.metadata
        return self._ownership.of_pod(metadata.namespace, metadata, summary.spec.node_name)

    def _renew_reader(self) -> None:
        # A stored pod has been through admission, and its claims are objects of their own.
        self._reader = PodReader(Admission(self._notices), Storage(), self._notices)
        self._template_reader = template_reader(self._admission)
        self._conversions = 0
        self._conditions.clear()
