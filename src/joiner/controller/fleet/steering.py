"""Marks what should drain: a soft taint on the nodes, and a deletion cost on their pods."""

import logging
from collections.abc import Mapping

from joiner.controller.cluster import Cluster
from joiner.controller.fleet.pacing import Pacer
from joiner.kube import ApiError, Json
from joiner.kube.queue import WorkQueue, together
from joiner.kube.resources import PODS
from joiner.model import marks
from joiner.model.policy import Policy
from joiner.model.snapshot import Snapshot
from joiner.model.taints import DRAINING
from joiner.planner.steering import DeletionCosts

log = logging.getLogger(__name__)

_KEYS = (marks.DELETION_COST, marks.OWN_DELETION_COST)


class Steering:
    def __init__(self, cluster: Cluster, pacer: Pacer, policy: Policy) -> None:
        self._cluster, self._pacer = cluster, pacer
        self._costs = DeletionCosts(policy)
        self._due: dict[str, tuple[str, int]] = {}  # by pod: its UID, and the cost to write
        self._refused: dict[str, str] = {}  # by pod: its UID
        # Pods are patched in the background, since an admission webhook may be slow.
        self.queue = WorkQueue("the deletion cost of", self._write)

    async def apply(self, snapshot: Snapshot, draining: Mapping[str, float]) -> None:
        """Without any `draining` nodes, as under `--no-steering`, this takes the marks off."""
        cluster, pods = self._cluster, snapshot.pods
        self._refused = {key: uid for key, uid in self._refused.items() if key in pods}
        writes = self._costs.writes(snapshot, draining, cluster.clock(), {*self._refused.values()})
        for pod, cost in writes:
            self._due[pod.key] = pod.uid, cost
            self.queue.add(pod.key)
        self._pacer.decide_by(self._costs.more_at)
        await together(
            cluster.set_taint(node, DRAINING, node.name in draining)
            for claim in cluster.own_claims()
            if (node := cluster.node_of(claim)) and not claim.is_leaving
            if node.has_taint(DRAINING) != (node.name in draining)
        )

    async def _write(self, key: str) -> None:
        """At the resource version that was read, so that no cost of the user's is overwritten. A
        write that fails is not repeated here: the next decision counts it against the limit."""
        uid, cost = self._due.pop(key, (None, 0))
        state = self._cluster.mirror.pods.get(key)
        if state is None or state.pod.uid != uid:
            return
        pod, version = state.pod, state.resource_version
        annotations = dict.fromkeys(_KEYS, str(cost) if cost else None)
        if pod.deletion_cost is not None:
            # If joiner's copy stayed, the user's cost would count as joiner's once it equals that.
            annotations = {marks.OWN_DELETION_COST: None}
        changes: Json = {"metadata": {"annotations": annotations}}
        try:
            await self._cluster.client.patch(
                PODS, pod.name, changes, pod.namespace, resource_version=version
            )
        except ApiError as error:
            if error.transient or error.conflict or error.not_found:
                self._pacer.changed()
                return
            if not self._refused:
                log.warning("pods such as %s get no deletion cost: %s", key, error)
            self._refused[key] = uid
