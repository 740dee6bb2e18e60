"""No removed node is one that has to stay, by "What keeps a node" in docs/consolidation.md.

That table's budgets and replicas are checked in `pools`, and that a removed node receives no pods
in `accounting`. Whether expected pods will fill a new node is an estimate, and is not checked.
"""

import math
from collections.abc import Iterator, Sequence

from joiner.model.nodes import Node
from joiner.model.plan import Plan
from joiner.model.pods import Pod
from joiner.model.policy import Policy
from joiner.model.pools import ConsolidationPolicy, NodePool, Reason
from joiner.model.snapshot import Snapshot
from joiner.model.tuning import REST_S
from joiner.model.workloads import DisruptionBudget
from joiner.node.kubelet import exclusive_cpu_count
from joiner.node.kubelet.admission import config_of
from joiner.node.prepaid import reservation_of
from joiner.node.supply import type_of


def removal_problems(snapshot: Snapshot, plan: Plan, policy: Policy, now: float) -> Iterator[str]:
    if plan.removals:
        rules = _Rules(snapshot, policy, now)
        for each in plan.removals:
            for why in rules.against(snapshot.nodes[each.node], each.reason):
                yield f"{each.node} is removed as {each.reason}, but {why}"
        yield from _slowdowns(snapshot, plan, policy)


def _slowdowns(snapshot: Snapshot, plan: Plan, policy: Policy) -> Iterator[str]:
    """A saving moves no pod to much slower CPUs, whichever of its types a launch becomes."""
    setup, launches = snapshot.setup, {each.node.name: each for each in plan.launches}
    underused = {each.node for each in plan.removals if each.reason is Reason.UNDERUTILIZED}
    routes = {(each.pod.node_name or "", each.node) for each in plan.placements}
    for source, target in sorted(route for route in routes if route[0] in underused):
        node = snapshot.nodes[source]
        pool, old = setup.pools.get(node.pool or ""), type_of(setup, node)
        if not (pool and pool.replicas is None and old and old.speed):
            continue
        launch = launches.get(target)
        types = [type_of(setup, launch.node if launch else snapshot.nodes[target])]
        if launch and (own := setup.pools.get(launch.node.pool or "")):
            types += map(setup.catalogs[own.node_class].types.get, launch.alternatives)
        for new in dict.fromkeys(types):
            if new and new.speed and 1 - new.speed / old.speed > policy.max_slowdown + 1e-6:
                yield (
                    f"{source} is removed for a saving, but moves pods from {old.name} to "
                    f"{new.name}, which is {1 - new.speed / old.speed:.0%} slower"
                )


class _Rules:
    def __init__(self, snapshot: Snapshot, policy: Policy, now: float) -> None:
        self._snapshot, self._policy, self._now = snapshot, policy, now
        self._rolling_out = {surge.owner_key for surge in snapshot.surges}
        self._awaited = {owner for node in snapshot.nodes.values() for owner in node.awaits}
        self._pdbs: dict[str, list[DisruptionBudget]] = {}  # by namespace
        for pdb in snapshot.disruption_budgets:
            self._pdbs.setdefault(pdb.namespace, []).append(pdb)

    def against(self, node: Node, reason: Reason) -> Iterator[str]:
        pool = self._snapshot.setup.pools.get(node.pool or "")
        if pool is None:
            yield "belongs to no known pool"
            return
        if node.launching:
            yield "is still launching"
        if node.deleting:
            yield "is being deleted already"
        if not node.ready:
            yield "is NotReady"
        pods = [pod for pod in self._snapshot.pods_on(node.name).values() if not pod.terminating]
        evicted = [pod for pod in pods if not pod.is_overhead]
        for pod in evicted:
            if pod.spec.unsupported:
                yield f"{pod.key} is unsupported: {pod.spec.unsupported}"
        # The reason decides which rules and budgets apply, so it has to be true.
        if reason is Reason.EMPTY and evicted:
            yield f"runs {evicted[0].key}"
        reservation = reservation_of(self._snapshot.setup, node)
        expiry = min(_expiry(node, pool), reservation.nodes_expire if reservation else math.inf)
        if reason is Reason.EXPIRED and expiry > self._now:
            yield "has not expired"
        yield from self._held_back(node, evicted)
        yield from self._protections(node, pool, reason, pods)
        # A static pool's nodes go because it has more than its replicas, not for a saving.
        if reason in (Reason.EMPTY, Reason.UNDERUTILIZED) and pool.replicas is None:
            yield from self._consolidate_after(node, pool, evicted)
            if evicted:
                yield from self._against_evicting_to_save(node, pool, evicted)

    def _held_back(self, node: Node, pods: Sequence[Pod]) -> Iterator[str]:
        if node.kept:
            yield node.kept
        if node.awaits:
            yield "its evicted pods are not back"
        for pod in pods:
            if pod.owner and pod.owner.key in self._awaited:
                yield f"disruption of {pod.owner.key} has stopped"

    def _protections(
        self, node: Node, pool: NodePool, reason: Reason, pods: Sequence[Pod]
    ) -> Iterator[str]:
        """What only a terminationGracePeriod overrides, on a drifted or expired node."""
        grace_s = node.termination_grace_s
        has_grace = (pool.termination_grace_s if grace_s is None else grace_s) not in (
            None,
            math.inf,
        )
        if node.protected and not (has_grace and reason is Reason.EXPIRED):
            yield "is under do-not-disrupt"
        if has_grace and reason in (Reason.DRIFTED, Reason.EXPIRED):
            return
        for pod in pods:
            if pod.protected_until is not None and pod.protected_until > self._now:
                yield f"{pod.key} is under do-not-disrupt"
            if pod.owner is None:
                yield f"{pod.key} has no owner"
            if pod.is_overhead:
                continue
            if pod.irreplaceable:
                yield f"{pod.key} {pod.irreplaceable}"
            pdbs = [pdb for pdb in self._pdbs.get(pod.namespace, ()) if pdb.covers(pod)]
            if len(pdbs) > 1:
                yield f"{pod.key} has several PodDisruptionBudgets"
            elif pdbs and pdbs[0].forbids(pod):
                yield f"the PodDisruptionBudget {pdbs[0].name} allows no eviction of {pod.key}"

    def _consolidate_after(self, node: Node, pool: NodePool, pods: Sequence[Pod]) -> Iterator[str]:
        last_event = node.last_pod_event
        if last_event is None:
            last_event = max([node.created or -math.inf, *map(_started, pods)])
        if pool.consolidate_after_s is None:
            yield "its pool has consolidateAfter: Never"
        elif pool.consolidate_after_s and self._now < last_event + pool.consolidate_after_s:
            yield "its pool's consolidateAfter has not passed"

    def _against_evicting_to_save(
        self, node: Node, pool: NodePool, pods: Sequence[Pod]
    ) -> Iterator[str]:
        if pool.consolidation is ConsolidationPolicy.WHEN_EMPTY:
            yield "its pool has consolidationPolicy: WhenEmpty"
        if self._policy.consolidation <= 0:
            yield "--consolidation 0 evicts nothing for a saving"
        for pod in pods:
            if gang := self._snapshot.gang_of(pod):
                yield f"{pod.key} is a member of the PodGroup {gang}"
            if pod.owner and pod.owner.key in self._rolling_out:
                yield f"{pod.key} is part of a rollout in progress"
            if (
                self._policy.consolidation < 1
                and exclusive_cpu_count(pod.spec)
                and config_of(self._snapshot.setup, node).kubelet.static_cpus
            ):
                yield f"{pod.key} has exclusive CPUs"
        latest = max(node.last_pod_event or 0.0, *map(_started, pods))
        newest = [pod for pod in pods if _started(pod) == latest]
        is_recent = self._now < latest + REST_S
        if is_recent and newest and all(pod.moves for pod in newest):
            yield f"{newest[0].key} was just moved onto it, and no pod has come or gone since"


def _started(pod: Pod) -> float:
    return pod.started or pod.created or -math.inf


def _expiry(node: Node, pool: NodePool) -> float:
    if node.expires is not None:
        return node.expires
    if node.created is None or pool.expire_after_s is None:
        return math.inf
    return node.created + pool.expire_after_s
