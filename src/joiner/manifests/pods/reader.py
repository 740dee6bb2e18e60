"""Pods and pod templates into the model, one object at a time.

`PodReader.pod` runs for every pod of a dump or a watch, so it does only what differs from pod to
pod. Specs and labels are converted once and shared.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from joiner.manifests import fields
from joiner.manifests.decoding import shown
from joiner.manifests.document import DEFAULT_NAMESPACE, Document, Field
from joiner.manifests.pods import schema
from joiner.manifests.pods.admission import Admission
from joiner.manifests.pods.gangs import membership
from joiner.manifests.pods.specs import SpecCache, SpecSource
from joiner.manifests.storage import Storage
from joiner.model import marks
from joiner.model.errors import Notice
from joiner.model.frozen import FrozenMap
from joiner.model.labels import Labels
from joiner.model.pods import Owner, Pod, Volume
from joiner.model.requirements import INTEGER
from joiner.model.wording import epoch_s

FINISHED = ("Succeeded", "Failed")
_NOT_SAFE_TO_EVICT = f"{marks.SAFE_TO_EVICT}=false"


class Template(Struct, frozen=True):
    """A pod template and its location in the input."""

    given: schema.PodTemplate
    namespace: str
    at: Field


class PodReader:
    """The volumes of the returned pods only name their PVCs. `Storage.attach` resolves them."""

    def __init__(self, admission: Admission, storage: Storage, notices: list[Notice]) -> None:
        self.specs = SpecCache(admission, notices)
        self._storage = storage
        self._notices = notices
        self._labels: dict[tuple[str, ...], Labels] = {}
        self._names: dict[str, str] = {}  # one copy of each node's and namespace's name
        self._warned_values: set[str] = set()

    def pod(self, document: Document, given: schema.Pod, name: str, owner: Owner | None) -> Pod:
        metadata, spec, status = given.metadata, given.spec, given.status
        at = Field(document, "")
        namespace = metadata.namespace or DEFAULT_NAMESPACE
        namespace = self._names.setdefault(namespace, namespace)
        node_name = self._names.setdefault(spec.node_name, spec.node_name) or None
        daemon = owner is not None and owner.kind == "DaemonSet"
        ready, infeasible = node_name is not None and status.phase != "Pending", False
        for each in status.conditions:
            if each.type == "Ready":
                ready = each.status == "True"
            elif each.type == "PodResizePending":
                infeasible = each.reason == "Infeasible"
        local_disk, inline_disk, has_claims = _disks(spec.volumes)
        affinity, nominated = spec.affinity, status.nominated_node_name or None
        if daemon:
            nominated = None if node_name else _named_node(affinity)
            affinity = _without_node_name(affinity)
        source = SpecSource(
            replace(spec, node_name="", volumes=(), affinity=affinity),
            namespace,
            metadata.stored,
            daemon,
            metadata.annotations.management is not None,
            local_disk,
            inline_disk,
            status.init_container_statuses + status.container_statuses,
            infeasible,
            metadata.annotations.bandwidth,
        )
        annotations, started = metadata.annotations, epoch_s(status.start_time)
        users_cost = annotations.users_deletion_cost
        pod = Pod(
            key=f"{namespace}/{name}",
            namespace=namespace,
            spec=self.specs.get(source, metadata.labels, at),
            labels=self.labels(metadata.labels),
            owner=owner,
            volumes=self.volumes(spec.volumes, namespace, name, at) if has_claims else (),
            node_name=node_name,
            nominated_node=nominated,
            uid=metadata.uid,
            created=epoch_s(metadata.creation_timestamp),
            started=started,
            ready=ready,
            terminating=metadata.deletion_timestamp is not None,
            protected_until=self._protected_until(annotations.do_not_disrupt, started, at),
            disruption_cost=_integer(annotations.disruption_cost, users_cost),
            deletion_cost=_integer(users_cost) if users_cost else None,
            steering_cost=_integer(annotations.own_deletion_cost),
            moves=max(_integer(annotations.moves), 0),
            membership=membership(namespace, annotations, metadata.labels),
            detached_from=annotations.detached_from if annotations.detached else None,
        )
        if made := status.resource_claim_statuses:
            pod = replace(pod, claim_names=FrozenMap({e.name: e.resource_claim_name for e in made}))
        return _protected(pod) if annotations.safe_to_evict == "false" else pod

    def prototype(self, template: Template, owner: Owner, added_labels: Mapping[str, str]) -> Pod:
        """What a controller's pods have in common: all but their names and claims."""
        metadata, spec = template.given.metadata, template.given.spec
        labels, annotations = {**metadata.labels, **added_labels}, metadata.annotations
        local_disk, inline_disk, _ = _disks(spec.volumes)
        source = SpecSource(
            replace(spec, volumes=()),
            template.namespace,
            stored=False,
            daemon=owner.kind == "DaemonSet",
            management=annotations.management is not None,
            local_disk=local_disk,
            inline_disk=inline_disk,
            bandwidth=annotations.bandwidth,
        )
        pod = Pod(
            key=f"{template.namespace}/{owner.name}",
            namespace=template.namespace,
            spec=self.specs.get(source, labels, template.at),
            labels=self.labels(labels),
            owner=owner,
            ready=False,
            protected_until=self._protected_until(annotations.do_not_disrupt, None, template.at),
            disruption_cost=_integer(annotations.disruption_cost, annotations.deletion_cost),
            deletion_cost=_integer(cost) if (cost := annotations.deletion_cost) else None,
            membership=membership(template.namespace, annotations, labels),
        )
        return _protected(pod) if annotations.safe_to_evict == "false" else pod

    def labels(self, labels: Mapping[str, str]) -> Labels:
        key = (*labels, *labels.values())
        if (shared := self._labels.get(key)) is None:
            shared = self._labels[key] = FrozenMap(labels)
        return shared

    def volumes(
        self, given: Iterable[schema.Volume], namespace: str, pod_name: str, at: Field
    ) -> tuple[Volume, ...]:
        claims = []
        for index, volume in enumerate(given):
            if volume.persistent_volume_claim:
                claims.append(f"{namespace}/{volume.persistent_volume_claim.claim_name}")
            elif volume.ephemeral:
                claims.append(f"{namespace}/{pod_name}-{volume.name}")
                here = at / "spec.volumes" / index / "ephemeral.volumeClaimTemplate"
                template = volume.ephemeral.volume_claim_template
                self._storage.expect(claims[-1], template, here, ephemeral=True)
        return tuple(map(Volume, dict.fromkeys(claims)))

    def _protected_until(self, value: str | None, started: float | None, at: Field) -> float | None:
        if value is None or value == "false":
            return None
        if value == "true":
            return math.inf
        if seconds := fields.duration_s(value):
            return math.inf if started is None else started + seconds
        if value not in self._warned_values:
            self._warned_values.add(value)
            here = at / "metadata.annotations" / schema.DO_NOT_DISRUPT
            fix = 'write "true", or a duration such as 2h.'
            self._notices.append(here.warning(f"{shown(value)} protects nothing.", fix))
        return None


def _protected(pod: Pod) -> Pod:
    """Cluster Autoscaler ignores its annotation on DaemonSet and static pods."""
    if pod.is_overhead or pod.protected_until == math.inf:
        return pod
    return replace(pod, protected_until=math.inf, protected_by=_NOT_SAFE_TO_EVICT)


def _disks(volumes: Iterable[schema.Volume]) -> tuple[bool, bool, bool]:
    """Whether there is a volume on the node's disk, an inline cloud disk, and a claim."""
    local = inline = claims = False
    for volume in volumes:
        if volume.host_path or (volume.empty_dir and not volume.empty_dir.medium):
            local = True
        elif volume.persistent_volume_claim or volume.ephemeral:
            claims = True
        elif volume.aws_elastic_block_store:
            inline = True
    return local, inline, claims


def _named_node(affinity: schema.Affinity) -> str | None:
    required = affinity.node_affinity.required
    terms = required.node_selector_terms if required else ()
    return next((name for t in terms for each in t.match_fields for name in each.values), None)


def _without_node_name(affinity: schema.Affinity) -> schema.Affinity:
    """Without the `matchFields` by which the DaemonSet controller sends a pod to its node."""
    required = affinity.node_affinity.required
    if required is None:
        return affinity
    terms = tuple(
        fields.NodeSelectorTerm(term.match_expressions)
        for term in required.node_selector_terms
        if term.match_expressions
    )
    required = fields.NodeSelector(terms) if terms else None
    return replace(affinity, node_affinity=replace(affinity.node_affinity, required=required))


def _integer(*annotations: str) -> int:
    """The first annotation that is an integer, or 0. Controllers ignore any other value."""
    for text in annotations:
        if text and INTEGER.fullmatch(text):
            return int(text)
    return 0
