"""The half that decides: it creates and deletes NodeClaims, steers pods, and carries out moves.

One task does it all in turn, so that each step sees what the one before has written: refresh the
snapshot, release the nodes that are ready, advance the moves, and decide if that is due.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from joiner.controller.claims import Claim
from joiner.controller.cluster import Cluster
from joiner.controller.fleet.binder import Binder
from joiner.controller.fleet.disruption import Disruption
from joiner.controller.fleet.execution import Execution
from joiner.controller.fleet.gangs import GangRetries
from joiner.controller.fleet.learning import Learning
from joiner.controller.fleet.overlay import Overlay, overlaid, with_closed_pools
from joiner.controller.fleet.pacing import Pacer
from joiner.controller.fleet.purchases import Purchases
from joiner.controller.fleet.rejections import Rejections
from joiner.controller.fleet.repair import Repair
from joiner.controller.fleet.replacements import ReplacementTracker
from joiner.controller.fleet.solver import Solver
from joiner.controller.fleet.steering import Steering
from joiner.controller.state import State
from joiner.kube import Resource, Subject
from joiner.kube.queue import pause_after, together
from joiner.kube.resources import NODE_POOLS
from joiner.live.kinds import SETUP
from joiner.model.policy import Policy
from joiner.model.pools import NodePool
from joiner.model.snapshot import Snapshot
from joiner.model.wording import epoch_s, timestamp
from joiner.planner.hints import TOP_OWNERS

_POD_EVENT_GRAIN_S = 10.0  # as in Karpenter: `lastPodEventTime` is written no more often


class Fleet:
    def __init__(
        self, cluster: Cluster, state: State, policy: Policy, is_open: Callable[[NodePool], bool]
    ) -> None:
        """Make it once the mirror has synced. Only pools that are `is_open` gain or lose nodes."""
        self.setup_changed: Callable[[], None] = lambda: None
        self.pacer = pacer = Pacer(cluster.timing, cluster.clock)
        self._cluster, self._state, self._is_open = cluster, state, is_open
        self._mirror = mirror = cluster.mirror
        self._replacements = ReplacementTracker(cluster, policy.tuning, self._is_leaving)
        self._learning = Learning(cluster, state)
        self._binder = Binder(cluster, self._learning, pacer)
        self._rejections = Rejections(cluster, self._learning, pacer)
        self._disruption = Disruption(cluster, state, pacer, policy)
        self._repair = Repair(cluster, state, pacer)
        self._purchases = Purchases(cluster)
        self._gangs = GangRetries(cluster.timing.stock_out)
        self._steering = Steering(cluster, pacer, policy)
        savings = self._replacements.forecaster.savings
        self._execution = Execution(
            cluster, self._purchases, self._disruption, self._steering, savings
        )
        self._solver = Solver(policy, cluster.journal.metrics, cluster.clock)
        self._generations: dict[str, int] = {}  # of the pools in the snapshot
        self._problems: dict[tuple[Resource, str], str] = {}
        self._failures: dict[str, int] = {}
        mirror.subscribe(self._changed)
        cluster.claims.listen(self._claim_changed)
        state.changed = pacer.hurry

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._replacements.marks.run())
            for part in (self._rejections, self._disruption, self._steering):
                tasks.create_task(part.queue.run())
            while True:
                began = time.process_time()
                await self._attempt("a pass", self._pass())
                await self.pacer.pause(time.process_time() - began)

    async def _pass(self) -> None:
        snapshot = self._refresh()
        self._cluster.journal.metrics.paused.set(self._state.is_paused)
        if not self._mirror.fresh:
            self._repair.interrupted()
            self._disruption.executor.progress.clear()  # an outage is no stalled drain
            self.pacer.wake_by(self._cluster.clock() + self._cluster.timing.batch_idle / 2)
            return
        if not await self._purchases.is_settled():
            return
        await self._attempt("steering", self._binder.advance(snapshot))
        await self._attempt("disruption", self._disruption.advance(snapshot))
        if self._cluster.ownership.runs_machines:
            await self._attempt("repair", self._repair.advance())
        snapshot, now = self._refresh(), self._cluster.clock()
        if self.pacer.is_due(snapshot.pending, now) and not self._binder.unseen(snapshot):
            self.pacer.deciding(now)
            if not await self._attempt("the decision", self._decide(now)):
                self.pacer.hurry()

    async def _attempt(self, what: str, step: Awaitable[None]) -> bool:
        """A step that fails keeps none of the others from running."""
        try:
            await step
        except Exception as error:
            failures = self._failures.get(what, 0)
            self._failures[what] = failures + 1
            self.pacer.wake_by(self._cluster.clock() + pause_after(error, failures, what))
            return False
        self._failures.pop(what, None)
        return True

    def _refresh(self) -> Snapshot:
        before = self._mirror.snapshot.setup
        snapshot = self._mirror.refresh()
        if self._learning.study(snapshot.setup):
            self._mirror.refresh()
        if snapshot.setup is not before:
            self._purchases.retry_edited_pools(snapshot.setup)
            self.setup_changed()
        pools = self._mirror.objects(NODE_POOLS)
        self._generations = {name: each["metadata"]["generation"] for name, each in pools.items()}
        return snapshot

    async def _decide(self, now: float) -> None:
        self._report_problems()
        executor, seen = self._disruption.executor, self._disruption.observe(self._mirror.snapshot)
        kept = executor.kept(seen, now)
        self.pacer.decide_by(min((each.until for each in kept.values()), default=math.inf))
        successors = list(self._replacements.successors(now))
        doubtful_taints = self._binder.vet(self._mirror.snapshot)
        overlay = Overlay(
            kept={name: each.why for name, each in kept.items()},
            doubtful_taints=doubtful_taints,
            closed_pools=self._closed_pools(now),
            nominations=executor.nominations,
            successors=[*successors, *executor.stand_ins(seen, successors)],
            moves=self._replacements.unmarked,
            last_pod_events=self._replacements.last_pod_event,
            stock_outs=self._state.avoided(),
            gang_retries=self._gangs.waits(self._generations, now),
        )
        for until in (*overlay.stock_outs.values(), *overlay.gang_retries.values()):
            self.pacer.decide_by(until)
        ownership = self._cluster.ownership
        with overlaid(self._mirror, overlay) as snapshot, ownership.narrowed(snapshot):
            plan = await self._solver.decide(
                snapshot, self._replacements.forecaster.forecast(now), now
            )
            for when in filter(None, (plan.recheck_at, self._solver.stale_bound_due)):
                self.pacer.decide_by(max(when, now + 1))
            plan = ownership.restrained(with_closed_pools(plan, snapshot, overlay), snapshot)
            self._gangs.observe(plan, now)
            is_done = await self._execution.carry_out(plan, snapshot, self._generations)
            owners = self._replacements.forecaster.top_owners(now, TOP_OWNERS)
            if owners and not (plan.launches or plan.removals):
                await self._attempt("hints", self._solver.precompute(snapshot, owners, now))
        if successors or not is_done:
            self.pacer.changed()
        if ownership.runs_machines:
            await together(map(self._record_pod_event, self._cluster.own_claims()))

    def _closed_pools(self, now: float) -> frozenset[str]:
        refused, stored = self._purchases.refused_pools(now), self._mirror.objects(NODE_POOLS)
        for until in refused.values():
            self.pacer.decide_by(until)
        return frozenset(
            name
            for name, pool in self._mirror.snapshot.setup.pools.items()
            if name in refused
            or not self._is_open(pool)
            or "deletionTimestamp" in stored[name]["metadata"]
        )

    async def _record_pod_event(self, claim: Claim) -> None:
        """So that `consolidateAfter` and the rule against moving pods twice outlast a restart."""
        latest = self._replacements.last_pod_event.get(claim.status.node_name, 0)
        recorded = epoch_s(claim.status.last_pod_event_time) or 0
        if latest > recorded + _POD_EVENT_GRAIN_S and not claim.is_leaving:
            status = {"status": {"lastPodEventTime": timestamp(latest)}}
            await self._cluster.claims.patch(claim, status, subresource="status")

    def _report_problems(self) -> None:
        before = self._problems
        self._problems = {ref: str(error) for ref, error in self._mirror.problems.items()}
        for (resource, key), problem in self._problems.items() - before.items():
            namespace, _, name = key.rpartition("/")
            stored = self._mirror.objects(resource).get(key, {}) if resource in SETUP else {}
            uid = stored.get("metadata", {}).get("uid", "")
            subject = Subject(resource, name, namespace or None, uid)
            self._cluster.journal.note(subject, "Invalid", problem, warning=True)

    def _is_leaving(self, node_name: str) -> bool:
        node = self._cluster.nodes.get(node_name)
        claim = self._cluster.claim_of(node.spec.provider_id) if node else None
        return claim is not None and claim.is_leaving

    def _changed(self, resource: Resource, _key: str) -> None:
        self._solver.outdated.set()
        if resource in SETUP and self._mirror.snapshot.pending:
            self.pacer.hurry()
        self.pacer.changed()

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if old and not old.deleted and (new is None or new.deleted) and not old.is_leaving:
            self.pacer.hurry()
        if old and new is None:
            self._replacements.last_pod_event.pop(old.status.node_name, None)
