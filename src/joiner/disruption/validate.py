"""What forbids a command: protections, budgets, and where its pods would land.

The planner asks before it puts a command in a plan. The executor asks again when it starts one, and
before each eviction. Rules that only weigh whether a saving is worth it are the planner's own.
"""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

from msgspec import Struct

from joiner.disruption.budgets import Budgets
from joiner.disruption.command import Command
from joiner.disruption.simulate import has_grace_period, is_replaced, never_allows
from joiner.model.nodes import Node
from joiner.model.pods import Pod
from joiner.model.pools import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.wording import some


class Blocker(Struct, frozen=True):
    why: str
    until: float = math.inf  # when time alone lifts it
    is_passing: bool = False  # it ends in normal operation, so the node may still be soft-tainted


class Validation:
    """Of one snapshot, at one moment."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot, self._now = snapshot, now
        self.budgets = Budgets(snapshot, now)

    def blockers(self, node: Node, reason: Reason) -> Iterator[Blocker]:
        """All that keeps a command for this node from starting."""
        if node.pool not in self._snapshot.setup.pools:
            yield Blocker("it belongs to no NodePool that joiner knows")
            return
        if node.launching or node.deleting or not node.ready:
            state = (
                "launching" if node.launching else "going already" if node.deleting else "NotReady"
            )
            yield Blocker(f"it is {state}")
        if node.kept:
            yield Blocker(node.kept)
        if node.awaits:
            yield Blocker(f"the pods of {some(node.awaits)} that it lost are not yet back")
        elif owner := self._with_awaited_pods.get(node.name):
            yield Blocker(f"earlier pods of {owner} are not yet back", is_passing=True)
        if self.budgets.opening(node.pool or "", reason)[0] == math.inf:
            yield Blocker(f"a budget of the pool {node.pool} lets no node go as {reason}")
        yield from self._protections(node, reason, self.is_forced(node, reason))
        if not self.is_forced(node, reason) and (held := self._held_by_pdbs.get(node.name)):
            yield held

    def why_invalid(self, command: Command, node: Node, ahead: int) -> str | None:
        """Of a command that has started, after `ahead` others of its pool. A PodDisruptionBudget is
        no reason: the drain waits for it."""
        if node.pool not in self._snapshot.setup.pools:
            return f"its pool {node.pool} or that pool's node class is gone or invalid"
        reason = Reason(command.reason)
        opens_at, width = self.budgets.opening(node.pool or "", reason)
        if opens_at > self._now or (ahead >= width and not command.draining):
            return f"a budget of the pool {node.pool} no longer allows it"
        protections = self._protections(node, reason, command.forced, is_draining=command.draining)
        return next((each.why for each in protections), None)

    def is_forced(self, node: Node, reason: Reason) -> bool:
        """A terminationGracePeriod is how long pods may hold up a drifted or expired node."""
        return reason in (Reason.DRIFTED, Reason.EXPIRED) and has_grace_period(self._snapshot, node)

    def protection(self, pod: Pod) -> Blocker | None:
        """What forbids evicting a pod, short of a terminationGracePeriod."""
        if pod.protected_until and pod.protected_until > self._now:
            return Blocker(f"{pod.key} has {pod.protected_by}", pod.protected_until)
        if pod.owner is None:
            return Blocker(f"{pod.key} has no owner that would replace it")
        if pod.irreplaceable and not pod.is_overhead:
            return Blocker(f"{pod.key} {pod.irreplaceable}")
        return None

    def _protections(
        self, node: Node, reason: Reason, forced: bool, *, is_draining: bool = False
    ) -> Iterator[Blocker]:
        for pod in self._snapshot.derived(node.name, _blocking_pods, _blocking_pods):
            if pod.spec.unsupported and not pod.is_overhead:
                yield Blocker(f"joiner can't model {pod.key}: {pod.spec.unsupported}")
            elif not (forced or (is_draining and pod.detached_from)):
                yield from filter(None, [self.protection(pod)])
        if reason is Reason.UNDERUTILIZED:
            for pod in self._snapshot.derived(node.name, _group_members, _group_members):
                if gang := self._snapshot.gang_of(pod):
                    yield Blocker(f"{pod.key} is a member of the PodGroup {gang}")
        if node.protected and not (forced and reason is Reason.EXPIRED):
            yield Blocker(f"it has {node.protected_by}")

    @cached_property
    def _with_awaited_pods(self) -> dict[str | None, str]:
        """By node, a workload whose disruption has stopped."""
        owners = sorted({owner for node in self._snapshot.nodes.values() for owner in node.awaits})
        return {p.node_name: o for o in owners for p in self._snapshot.replicas_of(o).values()}

    @cached_property
    def _held_by_pdbs(self) -> dict[str | None, Blocker]:
        """By node, a pod that the Eviction API would refuse to evict."""
        held: dict[str | None, Blocker] = {}
        covered = set()
        for budget in self._snapshot.disruption_budgets:
            is_passing = None  # worked out once for each budget, since that counts all its pods
            for pod in self._snapshot.selected(budget.selector) if budget.selector else ():
                if pod.namespace != budget.namespace or not is_replaced(pod):
                    continue
                if budget.forbids(pod):
                    why = f"the PodDisruptionBudget {budget.name} allows no eviction of {pod.key}"
                    if is_passing is None:
                        is_passing = not never_allows(self._snapshot, budget, pod)
                    if not is_passing or pod.node_name not in held:
                        held[pod.node_name] = Blocker(why, is_passing=is_passing)
                elif pod.key in covered:
                    held[pod.node_name] = Blocker(f"{pod.key} has several PodDisruptionBudgets")
                covered.add(pod.key)
        return held


def _blocking_pods(pods: Collection[Pod]) -> tuple[Pod, ...]:
    """Those that may forbid their node's removal."""
    return tuple(
        pod
        for pod in pods
        if (pod.owner is None or pod.protected_until or pod.irreplaceable or pod.spec.unsupported)
        and not pod.terminating
    )


def _group_members(pods: Collection[Pod]) -> tuple[Pod, ...]:
    return tuple(pod for pod in pods if pod.membership and pod.is_movable)
