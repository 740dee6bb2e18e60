"""Carries out what a plan says to do now: its first launches, and its first wave of removals."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Mapping, Sequence

from joiner.controller.cluster import Cluster
from joiner.controller.fleet.disruption import Disruption
from joiner.controller.fleet.purchases import Purchases, plan_annotation
from joiner.controller.fleet.steering import Steering
from joiner.disruption.executor import due_removals
from joiner.kube import ApiError
from joiner.kube.queue import together
from joiner.kube.resources import NODE_POOLS
from joiner.model import marks
from joiner.model.plan import Launch, Plan
from joiner.model.pods import Pod
from joiner.model.snapshot import Snapshot
from joiner.planner.forecast.savings import SavingsRecord

log = logging.getLogger(__name__)


class Execution:
    def __init__(
        self,
        cluster: Cluster,
        purchases: Purchases,
        disruption: Disruption,
        steering: Steering,
        savings: SavingsRecord,
    ) -> None:
        self._steering, self._savings = steering, savings
        self._cluster, self._purchases, self._disruption = cluster, purchases, disruption
        self._complaints: dict[str, str] = {}  # by UID: why each unschedulable pod was said to be

    async def carry_out(self, plan: Plan, snapshot: Snapshot, pools: Mapping[str, int]) -> bool:
        """`pools` are the generations that the plan saw. Says whether all that was due was done."""
        self._complain(plan)
        disruption, executor, due = self._disruption, self._disruption.executor, due_removals(plan)
        by_pool = defaultdict(list)
        for name in due:
            by_pool[snapshot.nodes[name].pool or ""].append(name)
        looks = (self._confirmed(snapshot, p, pools.get(p), names) for p, names in by_pool.items())
        confirmed = {name for names in await asyncio.gather(*looks) for name in names}
        now = self._cluster.clock()
        wave = executor.select(
            plan, snapshot, confirmed, now, disruption.disrupted() if due else {}
        )
        names = {each.node.name: self._purchases.new_name(each) for each in wave.launches}
        started = executor.start(plan, wave, snapshot, names, now)
        self._savings.started(plan, {each.command.node for each in started}, now)
        self._publish_savings(plan.cost.currency)

        def launch(each: Launch) -> Awaitable[None]:
            pods = wave.pods.get(each.node.name, ())
            return self._purchases.make(names[each.node.name], each, pods, snapshot.setup)

        async def start_commands() -> None:
            """Commands first: a crash then leaves one to undo, not a node bought for nothing."""
            await together(disruption.apply(each, snapshot) for each in started)
            await together(launch(each) for each in wave.launches if each.wave)

        # Pending pods get their nodes even if no command can be stored.
        await together((start_commands(), *(launch(it) for it in wave.launches if not it.wave)))
        await together(self._replan(snapshot, wave.pods))
        await self._steering.apply(snapshot, plan.use_of_draining)
        if started:
            await disruption.mark_nodes()
        return len(started) == len(due)

    def _publish_savings(self, currency: str) -> None:
        metrics, savings = self._cluster.journal.metrics, self._savings
        figures = {("expected", currency): savings.expected, ("realized", currency): savings.came}
        metrics.replace(metrics.savings, figures)

    async def _confirmed(
        self, snapshot: Snapshot, pool: str, generation: int | None, names: Sequence[str]
    ) -> list[str]:
        """Those of a pool's nodes that the API server has as the plan saw them."""
        cluster, disruption, nodes = self._cluster, self._disruption, snapshot.nodes
        try:
            stored = await cluster.client.get(NODE_POOLS, pool)
            if stored["metadata"]["generation"] != generation or not await disruption.may_disrupt():
                return []
            looks = await asyncio.gather(
                *(disruption.is_as_seen(nodes[n], snapshot.pods_on(n).values()) for n in names)
            )
        except ApiError as error:  # pods that wait are served all the same
            log.warning("no node of %s is removed, since the last look failed: %s", pool, error)
            return []
        claims = (cluster.claims.get(nodes[name].claim or "") for name in names)
        return [
            name
            for name, is_as_seen, claim in zip(names, looks, claims, strict=True)
            if is_as_seen and claim and not (claim.deleted or claim.command)
        ]

    def _replan(
        self, snapshot: Snapshot, pods: Mapping[str, Sequence[Pod]]
    ) -> Iterator[Awaitable[object]]:
        """Later pods may have been planned onto nodes that are still on their way."""
        for name, node in snapshot.nodes.items():
            claim = self._cluster.claims.get(node.claim or "") if node.launching else None
            if claim and self._cluster.ownership.owns(claim) and not claim.is_leaving:
                there = (key for key in claim.planned if key in snapshot.pods_on(name))
                keys = [*there, *(pod.key for pod in pods.get(name, ()))]
                if set(keys) != set(claim.planned):
                    yield self._cluster.annotate(claim, {marks.PLAN: plan_annotation(keys)})

    def _complain(self, plan: Plan) -> None:
        before, self._complaints = self._complaints, {}
        news: dict[str, list[Pod]] = defaultdict(list)
        for each in plan.unschedulable:
            if each.pod.key in self._cluster.mirror.pods and not each.pod.spec.scheduling_gates:
                why = f"{each.reason}. Fix: {each.fix}" if each.fix else each.reason
                self._complaints[each.pod.uid] = why
                if before.get(each.pod.uid) != why:
                    news[why].append(each.pod)
        for why, pods in news.items():
            self._cluster.journal.warn_pods(pods, "Unschedulable", why)
