"""Which nodes may be removed, and for what reason, in the cluster as it is before any move.

`Validation` has the rules that the executor checks again. The rules here only say whether a saving
is wanted, so they are the planner's alone.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from joiner.disruption.simulate import is_replaced
from joiner.disruption.validate import Blocker, Validation
from joiner.model.forecast import NO_FORECAST, Forecast
from joiner.model.nodes import Node
from joiner.model.pools import ConsolidationPolicy, NodePool, Reason
from joiner.model.tuning import REST_S
from joiner.node.kubelet.admission import config_of
from joiner.planner.disruption.cost import EvictionCosts
from joiner.planner.disruption.drift import drifted, expires_at, too_small
from joiner.planner.draft import Draft
from joiner.planner.forecast.headroom import HeadroomValue

_VALID_S = 600.0  # a decision that used a forecast is repeated after this
_SAME_WAVE_S = 120.0  # a pod event this soon after a moved pod's start is part of it


class Candidates:
    def __init__(self, draft: Draft, forecast: Forecast) -> None:
        self._snapshot, self._policy, self._now = draft.snapshot, draft.policy, draft.now
        self._market = draft.market
        forecast = forecast if draft.policy.forecasting else NO_FORECAST
        self._validation = Validation(draft.snapshot, draft.now)
        self.budgets = self._validation.budgets
        self.costs = EvictionCosts(draft, forecast)
        self.headroom = HeadroomValue(draft, forecast, self.costs)
        self.due: dict[str, Reason] = {}  # all drifted and expired nodes
        self.blocked: dict[str, str] = {}  # by such a node: what keeps it
        self.refused: dict[str, str] = {}  # by node: what the verifier had against its removal
        self.has_spread_replicas = False  # some proposal was changed or refused for that
        # The soonest that time alone changes something that was looked at.
        self.recheck_at = math.inf
        if forecast.expected or any(forecast.rises):
            self.recheck_at = draft.now + _VALID_S

    def reason_to_save(self, node: Node) -> Reason:
        return Reason.UNDERUTILIZED if self.costs.pods_of(node).pods else Reason.EMPTY

    def may_go(self, node: Node, reason: Reason) -> bool:
        if node.name in self.refused:
            return False
        until = -math.inf
        for blocker in self.blockers(node, reason):
            if (until := max(until, blocker.until)) == math.inf:
                return False
        if until > -math.inf:
            self.recheck_at = min(self.recheck_at, until)
        return until == -math.inf

    def may_be_steered(self, node: Node) -> bool:
        """Whether to let it empty by itself. A scale-in or a drain blocks nodes for a while, and
        must not take the soft taints and deletion costs off them."""
        blockers = self.blockers(node, self.reason_to_save(node))
        return node.name not in self.refused and all(each.is_passing for each in blockers)

    def must_replace(self) -> dict[str, Reason]:
        """The drifted and expired nodes that nothing blocks. Also fills in `due` and `blocked`."""
        setup, found = self._snapshot.setup, {}
        outgrown = too_small(self._snapshot, self._market)
        for name, node in self._snapshot.nodes.items():
            reasons = [Reason.DRIFTED] if name in outgrown or drifted(setup, node) else []
            if (expiry := expires_at(setup, node)) > self._now:
                self.recheck_at = min(self.recheck_at, expiry)
            else:
                reasons.insert(0, Reason.EXPIRED)
            if not reasons or node.deleting or node.launching:
                continue
            if reason := next((each for each in reasons if self.may_go(node, each)), None):
                found[name] = self.due[name] = reason
            else:
                self.due[name] = reasons[0]
                self.blocked[name] = next(self.blockers(node, reasons[0])).why
        return found

    def blockers(self, node: Node, reason: Reason) -> Iterator[Blocker]:
        yield from self._validation.blockers(node, reason)
        pool = self._snapshot.setup.pools.get(node.pool or "")
        if pool is None or reason not in (Reason.EMPTY, Reason.UNDERUTILIZED):
            return
        if pool.replicas is None:
            yield from self._pool_blockers(node, pool, reason)
            if reason is Reason.UNDERUTILIZED:
                yield from self._churn_blockers(node)
        elif self._pool_sizes[pool.name] <= pool.replicas:
            yield Blocker(f"the static pool {pool.name} keeps {pool.replicas} nodes")

    def _pool_blockers(self, node: Node, pool: NodePool, reason: Reason) -> Iterator[Blocker]:
        if pool.consolidate_after_s is None:
            yield Blocker(f"the pool {pool.name} has consolidateAfter: Never")
            return
        if reason is Reason.UNDERUTILIZED and pool.consolidation is ConsolidationPolicy.WHEN_EMPTY:
            yield Blocker(f"the pool {pool.name} has consolidationPolicy: WhenEmpty")
        if (
            pool.consolidate_after_s
            and (due := self._last_pod_event(node) + pool.consolidate_after_s) > self._now
        ):
            why = f"its pool's consolidateAfter has {due - self._now:.0f}s to run"
            yield Blocker(why, due, is_passing=True)

    def _churn_blockers(self, node: Node) -> Iterator[Blocker]:
        """joiner's own rules against evictions whose saving would not last, or is not worth it."""
        policy, pods = self._policy, self.costs.pods_of(node)
        if policy.consolidation <= 0:
            yield Blocker("--consolidation 0 evicts nothing for a saving")
        if node.name in self._rolling_out:
            why = f"{self._rolling_out[node.name]} is rolling out, and its surge will pass"
            yield Blocker(why, is_passing=True)
        if (
            policy.consolidation < 1
            and pods.has_exclusive_cpus
            and config_of(self._snapshot.setup, node).kubelet.static_cpus
        ):
            yield Blocker("it has pods with exclusive CPUs, which only --consolidation 1 moves")
        if (due := self._rests_until(node)) > self._now:
            why = "pods were moved onto it, and none has come or gone since"
            yield Blocker(why, due, is_passing=True)

    def _rests_until(self, node: Node) -> float:
        """A node that pods were moved onto stays until a pod comes or goes. Otherwise a replacement
        that waits for a later wave's pods would look underused, and be replaced in turn. If few of
        its pods were moved it stays only for a time, or one pod could keep it for ever."""
        pods = self.costs.pods_of(node)
        last_event = node.last_pod_event or 0
        if pods.last_move is None or last_event > pods.last_move + _SAME_WAVE_S:
            return -math.inf
        moved = sum(pod.moves > 0 for pod in pods.pods)
        return pods.last_move + REST_S if 4 * moved < len(pods.pods) else math.inf

    def _last_pod_event(self, node: Node) -> float:
        if node.last_pod_event is not None:
            return node.last_pod_event
        pods = filter(is_replaced, self._snapshot.pods_on(node.name).values())
        times = [node.created, *(pod.started or pod.created for pod in pods)]
        return max(filter(None, times), default=-math.inf)

    @cached_property
    def _pool_sizes(self) -> Counter[str | None]:
        return Counter(node.pool for node in self._snapshot.nodes.values() if not node.deleting)

    @cached_property
    def _rolling_out(self) -> dict[str | None, str]:
        """By node, a workload with a pod there that is being rolled out."""
        return {
            pod.node_name: surge.owner_key
            for surge in self._snapshot.surges
            for pod in self._snapshot.replicas_of(surge.owner_key).values()
        }
