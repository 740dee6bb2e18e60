"""A node's pods as the API server lists them, never from a cache, and how they are evicted.

The order is that of Karpenter's terminator: ordinary pods, their DaemonSets' pods, critical pods,
then critical DaemonSets' pods, each tier only once the one before is gone.
"""

import math
from collections.abc import Collection
from datetime import datetime

import msgspec

from joiner.controller.journal import Journal
from joiner.kube import Client, Json, Subject
from joiner.kube.objects import Metadata, Object, Part
from joiner.kube.resources import PODS
from joiner.manifests.fields import OwnerReference, duration_s
from joiner.model import marks
from joiner.model.pods import Pod
from joiner.model.taints import DISRUPTED
from joiner.model.wording import epoch_s

_CRITICAL = ("system-cluster-critical", "system-node-critical")
TEMPLATE_HASH = "pod-template-hash"
_STUCK_S = 60.0  # past its deletion time, a pod's kubelet is taken to be gone


class _Metadata(Metadata, frozen=True):
    owner_references: tuple[OwnerReference, ...] = ()


class _Toleration(Part, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class _ClaimSource(Part, frozen=True):
    claim_name: str


class _Volume(Part, frozen=True):
    persistent_volume_claim: _ClaimSource | None = None


class _Spec(Part, frozen=True):
    node_name: str = ""
    priority_class_name: str = ""
    termination_grace_period_seconds: int = 30
    tolerations: tuple[_Toleration, ...] = ()
    volumes: tuple[_Volume, ...] = ()


class _Status(Part, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None


class DrainPod(Object, frozen=True):
    """A pod, as far as draining cares."""

    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.name}"

    @property
    def comes_with_node(self) -> bool:
        return self._is_owned_by("DaemonSet") or self.is_static

    @property
    def is_static(self) -> bool:
        return (
            self._is_owned_by("Node") or "kubernetes.io/config.mirror" in self.metadata.annotations
        )

    @property
    def tier(self) -> int:
        return 2 * (self.spec.priority_class_name in _CRITICAL) + self.comes_with_node

    @property
    def would_return(self) -> bool:
        """Whether its replacement could land on the very node that is being drained."""
        return any(
            each.key in ("", DISRUPTED.key) and each.effect in ("", DISRUPTED.effect)
            for each in self.spec.tolerations
            if not each.value
        )

    def holds_up_drain(self, began: float, now: float) -> bool:
        """A pod that would return is evicted all the same, unless it has returned already."""
        is_stuck = self.deleted is not None and now > self.deleted + _STUCK_S
        ends_with_node = self.would_return and (self.comes_with_node or self.created >= began)
        return not (self.is_static or ends_with_node or is_stuck)

    def is_protected(self, now: float) -> bool:
        annotations = self.metadata.annotations
        value = annotations.get(marks.DO_NOT_DISRUPT, "")
        is_lasting = value == "true" or annotations.get(marks.SAFE_TO_EVICT) == "false"
        seconds = math.inf if is_lasting else duration_s(value)
        return bool(seconds and now < (epoch_s(self.status.start_time) or now) + seconds)

    def is_like(self, cached: Pod | None, now: float) -> bool:
        """Whether the cache knows all that could forbid this pod's eviction."""
        if cached is None:
            return self.comes_with_node and not self.is_protected(now)
        has_lost_owner = cached.owner and not (self.metadata.owner_references or self.is_static)
        is_newly_protected = self.is_protected(now) and not cached.protected_until
        return bool(self.deleted) or not (has_lost_owner or is_newly_protected)

    def _is_owned_by(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.metadata.owner_references)


async def list_pods_on(client: Client, node: str) -> list[DrainPod]:
    fields = f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
    return [
        msgspec.json.decode(item, type=DrainPod)
        async for page in client.pages(PODS, fields=fields)
        for item in page.items or ()
    ]


def next_to_go(pods: Collection[DrainPod], now: float) -> list[DrainPod]:
    """Of the pods that hold up a drain, those that may be evicted now."""
    first = min((each.tier for each in pods), default=0)
    return [p for p in pods if p.tier == first and not p.deleted and not p.is_protected(now)]


class Evictor:
    """A `reason` is why the node goes. Without one, as for a DaemonSet's pod, nothing is told."""

    def __init__(self, client: Client, journal: Journal) -> None:
        self._client, self._journal = client, journal

    async def evict(self, pod: Subject, node: str, reason: str | None) -> None:
        """Ask the Eviction API once. Any refusal is an `ApiError`."""
        await self._client.evict(pod.name, pod.namespace or "", uid=pod.uid)
        self._tell(pod, "Evicted", node, reason)

    async def expel(self, pod: Subject, node: str, reason: str | None, grace_s: int) -> None:
        """Delete a pod whatever protects it."""
        if await self._client.delete(PODS, pod.name, pod.namespace, uid=pod.uid, grace_s=grace_s):
            self._tell(pod, "Expelled", node, reason)

    def _tell(self, pod: Subject, action: str, node: str, reason: str | None) -> None:
        if reason:
            self._journal.metrics.evictions.labels(reason).inc()
            self._journal.note(pod, action, f"Node {node} is going: {reason}")


def detachment(pod: Pod) -> Json:
    """The patch by which its ReplicaSet lets go of a pod, while its Services keep it."""
    note = f"{pod.owner.key if pod.owner else ''} {pod.labels.get(TEMPLATE_HASH, '')}"
    return _relabelled(pod.uid, None, note)


def reattachment(stored: Json) -> Json | None:
    """The patch that gives a detached pod back to its ReplicaSet."""
    metadata = stored["metadata"]
    note = metadata.get("annotations", {}).get(marks.DETACHED)
    return _relabelled(metadata["uid"], note.partition(" ")[2] or None, None) if note else None


def _relabelled(uid: str, template_hash: str | None, note: str | None) -> Json:
    labels, annotations = {TEMPLATE_HASH: template_hash}, {marks.DETACHED: note}
    return {"metadata": {"uid": uid, "labels": labels, "annotations": annotations}}
