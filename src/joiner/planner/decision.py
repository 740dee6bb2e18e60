"""`decide`: from a snapshot to a verified plan.

It provisions for the pending pods, adds the removals that are due or that pay, turns the draft into
a plan, and has the verifier check it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from functools import partial
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from joiner.disruption.replicas import ReplicaRules
from joiner.disruption.simulate import held_pods
from joiner.model.errors import Level, Notice
from joiner.model.forecast import Forecast
from joiner.model.frozen import FrozenMap
from joiner.model.plan import Cost, Placement, Plan
from joiner.model.pods import Pod
from joiner.model.policy import Policy
from joiner.model.snapshot import Snapshot
from joiner.model.taints import DRAINING
from joiner.model.wording import some
from joiner.node.prepaid import next_change
from joiner.planner.alternatives import launches_of
from joiner.planner.bound import lower_bound
from joiner.planner.demand import (
    Demand,
    demand_of,
    has_preferences,
    provision_pending,
    retry_after_removals,
)
from joiner.planner.disruption import consolidate
from joiner.planner.disruption.candidates import Candidates
from joiner.planner.disruption.replacing import why_not_replaced
from joiner.planner.disruption.search import fold
from joiner.planner.disruption.state import ConsolidationState, Proposal
from joiner.planner.disruption.waves import in_waves
from joiner.planner.draft import Draft
from joiner.planner.explain.cheaper import why_not_cheaper
from joiner.planner.explain.unschedulable import diagnose
from joiner.planner.fallback import first_fit
from joiner.planner.forecast.upsizing import upsize_for_forecast
from joiner.planner.gangs import Provision, provision_whole_gangs
from joiner.planner.launches import pods_by_purchase, with_cpus
from joiner.planner.offerings.market import market_for
from joiner.planner.offerings.prepaid import FleetBill
from joiner.planner.provisioning import Outcome, with_static_nodes
from joiner.planner.verifier import verify, with_checked_bound

# Told the step, and how much of how much is done. It may raise to abandon the decision.
Progress: TypeAlias = Callable[[str, int, int], None]

_MOST_PODS_DECIDED_TWICE = 5000  # to price the replicas' spread
_HINTED_TRIES = 7  # the subsets of three nodes


def decide(
    snapshot: Snapshot,
    forecast: Forecast,
    policy: Policy,
    now: float,
    progress: Progress = lambda _step, _done, _total: None,
    hints: Collection[str] | None = None,
) -> Plan:
    """Equal input gives an equal plan, and the snapshot is left as it is. `hints` are nodes to
    try first for folding: see `planner.hints`."""
    return _Decision(snapshot, forecast, policy, now, progress, hints or ()).plan()


class _Checked(Struct, frozen=True):
    draft: Draft
    plan: Plan
    problems: list[str]


class _Decision:
    def __init__(
        self,
        snapshot: Snapshot,
        forecast: Forecast,
        policy: Policy,
        now: float,
        progress: Progress,
        hints: Collection[str] = (),
    ) -> None:
        self._demand = demand_of(snapshot)
        specs = [*snapshot.specs, *(pod.spec for pod in self._demand.buffers)]
        market = market_for(
            snapshot.setup, specs, policy.node_cost_per_hour, by_speed=policy.price_by_speed
        )
        start = Draft(snapshot=snapshot, policy=policy, market=market, now=now)
        self._candidates = Candidates(start, forecast)
        self._start = with_static_nodes(
            replace(start, must_replace=self._candidates.must_replace())
        )
        self._policy, self._forecast = policy, forecast
        self._progress, self._hints = progress, hints
        self._packed = 0
        self._failed: dict[str, tuple[str, str | None]] = {}  # by node: why it stays, and the fix
        self._soft_tainted = {
            name for name, node in snapshot.nodes.items() if DRAINING in node.taints
        }

    def plan(self) -> Plan:
        checked, outcome = self._checked()
        if not self._policy.appraise:
            return checked.plan
        plan = _appraised(checked.plan, checked.draft, self._start, outcome.draft, self._demand)
        return with_checked_bound(self._with_cost_of_spreading(plan))

    def _checked(self) -> tuple[_Checked, Outcome]:
        """The verified plan, and what was provisioned for the pending pods alone."""
        pods = [*self._demand.pods, *self._demand.buffers]
        outcome = self._provision(pods, partial(provision_pending, advance=self._advance))
        checked = self._with_removals(outcome)
        if checked.problems:  # perhaps only of the launch that was enlarged for the forecast
            checked = self._with_removals(outcome, upsize=False)
        if checked.problems:
            checked = self._fall_back(checked.problems[0])
        # A controller, which does not appraise, places any pods that are left in its next decision.
        may_retry = self._policy.appraise and (checked.draft.removed or checked.draft.must_replace)
        if may_retry and checked.plan.unschedulable:
            checked = self._with_late_pods(checked)
        return checked, outcome

    def _provision(self, pods: Sequence[Pod], provision: Provision) -> Outcome:
        """The gangs that fall short leave the demand, so that no later step places them."""
        outcome, withheld = provision_whole_gangs(self._start, pods, provision)
        if withheld:
            self._demand = self._demand.withholding(withheld)
        return outcome

    def _with_cost_of_spreading(self, plan: Plan) -> Plan:
        """With what it costs more than a plan that may gather replicas, if they differ at all."""
        snapshot, new = self._start.snapshot, {each.node.name for each in plan.launches}
        rules = ReplicaRules(snapshot, self._policy, (each.pod for each in plan.placements))
        on_new_nodes = (each.pod for each in plan.placements if each.node in new)
        if not (self._candidates.has_spread_replicas or rules.caps_for_pdbs(on_new_nodes)):
            return plan
        if len(snapshot.pods) > _MOST_PODS_DECIDED_TWICE:
            unpriced = Notice(
                Level.INFO,
                f"the plan keeps replicas apart. Above {_MOST_PODS_DECIDED_TWICE:,} pods it does "
                "not work out what that costs, which would take as long again.",
                fix="compare with --no-spread-replicas.",
            )
            return replace(plan, notices=(*plan.notices, unpriced))
        policy = replace(self._policy, spread_replicas=False)
        other = _Decision(snapshot, self._forecast, policy, self._start.now, self._progress)
        more = round(max(plan.cost.after - other._checked()[0].plan.cost.after, 0.0), 9)
        return replace(plan, cost=replace(plan.cost, replica_spread=more))

    def _with_removals(self, outcome: Outcome, *, upsize: bool = True) -> _Checked:
        """Search, and search again without the nodes whose commands the verifier refuses.

        That is rare. Each proposal works in its turn, but a later one can break an earlier pod's
        spread, or move the pod that its affinity needs.
        """
        provisioned = outcome.draft
        if upsize:
            provisioned = upsize_for_forecast(provisioned, self._candidates.headroom)
        # A launch that was enlarged for expected pods has no room to give to other nodes' pods.
        may_fold = not outcome.left and provisioned is outcome.draft
        for searches_left in reversed(range(self._policy.tuning.search.max_searches)):
            state = self._search(provisioned, may_fold=may_fold)
            if state is None or not state.accepted:
                return self._check(provisioned, outcome.left)
            proposals = state.accepted
            check = partial(self._check_first, state, provisioned, outcome.left)
            if not (problems := (checked := check(len(proposals))).problems):
                return checked
            if (checked := check(0)).problems:
                return checked  # no command is at fault
            refused = _named_in(problems, proposals)
            if not (refused and searches_left):
                good = _longest_passing(check, len(proposals))
                # With no search left, the proposals after the bad one go too: they may need it.
                dropped = proposals[good : good + 1 if searches_left else None]
                refused = {n: refused.get(n, problems[0]) for each in dropped for n in each.nodes}
            self._candidates.refused |= refused
        return check(good)

    def _check_first(
        self, state: ConsolidationState, provisioned: Draft, left: Sequence[Pod], count: int
    ) -> _Checked:
        """The plan with the first so many of the accepted proposals."""
        if not count:
            return self._check(provisioned, left)
        draft = in_waves(state.start, state.accepted[:count], self._candidates.budgets)
        checked = self._check(draft, left)
        return self._check(_in_accepted_order(draft), left) if checked.problems else checked

    def _with_late_pods(self, checked: _Checked) -> _Checked:
        """Place the unschedulable pods for which the removals make room under the limits."""
        held = {pod.key for pod in (*self._demand.held, *(e.pod for e in self._demand.withheld))}
        left = [each.pod for each in checked.plan.unschedulable if each.pod.key not in held]
        outcome = retry_after_removals(checked.draft, left)
        if len(outcome.left) == len(left):
            return checked
        better = self._check(outcome.draft, outcome.left)
        plan = replace(better.plan, notices=checked.plan.notices)
        return checked if better.problems else replace(better, plan=plan)

    def _search(self, provisioned: Draft, *, may_fold: bool) -> ConsolidationState | None:
        policy, fleet = self._policy, len(provisioned.snapshot.nodes)
        may_fold &= policy.folding and bool(provisioned.purchases) and not provisioned.preemptions
        if not fleet or (policy.urgent and not may_fold):
            return None
        state = ConsolidationState(
            provisioned, self._candidates, lambda n: self._progress("consolidating", n, fleet)
        )
        state.soft_taint(self._soft_tainted)
        if may_fold:
            state = self._fold_hinted(state) or fold(state, self._provision_with)
        if not policy.urgent:
            consolidate(state)
        self._soft_tainted = state.soft_tainted
        self._failed = why_not_replaced(state)
        return state

    def _fold_hinted(self, state: ConsolidationState) -> ConsolidationState | None:
        if not self._hints:
            return None
        # The estimates ranked these nodes too low, so their subsets get a try each.
        search = replace(state.tuning.search, fold_tries=_HINTED_TRIES)
        narrowed = copy(state)
        narrowed.tuning = replace(state.tuning, search=search)
        narrowed.movable = state.movable & [node.name in self._hints for node in state.nodes]
        narrowed.steerable = narrowed.movable
        folded = fold(narrowed, self._provision_with)
        return folded if folded.accepted else None

    def _provision_with(self, removed: frozenset[str], evicted: Sequence[Pod]) -> Draft | None:
        pods = [*self._demand.pods, *evicted, *self._demand.buffers]
        start = replace(self._start, removed=removed, overlapping=removed | self._start.deleting)
        outcome = provision_pending(start, pods, self._advance)
        return None if outcome.left or outcome.draft.preemptions else outcome.draft

    def _check(self, draft: Draft, left: Sequence[Pod]) -> _Checked:
        self._progress("verifying", 0, 1)
        draining = sorted(self._soft_tainted | draft.removed) if self._policy.steering else []
        plan = _assemble(draft, [*left, *self._demand.held], self._candidates.recheck_at)
        plan = replace(
            plan,
            draining=tuple(draining),
            uses=FrozenMap({name: self._use_of(name) for name in draining}),
            unschedulable=(*plan.unschedulable, *self._demand.withheld),
            notices=(*plan.notices, *self._notices(draft)),
        )
        return _Checked(draft, plan, verify(draft.snapshot, plan, self._policy, draft.now))

    def _use_of(self, name: str) -> float:
        if name in self._start.must_replace:
            return 0.0
        node = self._start.snapshot.nodes[name]
        return self._candidates.costs.use_of(node, self._start.market.price_of(node))

    def _notices(self, draft: Draft) -> Iterator[Notice]:
        """One for each drifted or expired node that stays, and for each dropped command."""
        candidates = self._candidates
        held = {name: (why, None) for name, why in candidates.blocked.items()} | self._failed
        for name, problem in candidates.refused.items():
            held[name] = f"its removal failed the plan's check, and was dropped: {problem}", None
        for name, (why, fix) in held.items():
            if name in draft.removed:
                continue
            if reason := candidates.due.get(name):
                message = f"it is {reason.lower()}, but stays: {why}."
                yield Notice(Level.WARNING, message, f"Node {name}", fix)
            else:
                yield Notice(Level.INFO, f"{why}.", f"Node {name}")

    def _fall_back(self, problem: str) -> _Checked:
        self._failed = dict.fromkeys(self._start.must_replace, ("the plan failed its check", None))
        outcome = self._provision(self._demand.pods, first_fit)
        checked = self._check(outcome.draft, outcome.left)
        instead = "a dearer first-fit plan stands in"
        if checked.problems:
            idle = replace(self._start, purchases=())
            checked, instead = self._check(idle, self._demand.pods), "nothing is planned"
        warning = Notice(
            Level.WARNING,
            f"The plan failed its own check, so {instead}: {problem}.",
            fix="report this as a bug, with the input.",
        )
        plan = replace(checked.plan, notices=(warning, *checked.plan.notices))
        return replace(checked, plan=plan)

    def _advance(self, count: int) -> None:
        self._packed += count
        total = len(self._demand.pods)
        self._progress("packing", min(self._packed, total), total)


def _assemble(draft: Draft, left: Sequence[Pod], recheck_at: float) -> Plan:
    snapshot, market = draft.snapshot, draft.market
    launches = launches_of(draft)
    crowded_out = {pod.key.partition(" #")[0] for pod in left if pod.key not in snapshot.pods}
    if snapshot.buffers:
        real = tuple(each for each in draft.placements if each.pod.key in snapshot.pods)
        draft = replace(draft, placements=real)
    recheck_at = min([recheck_at, *(each.not_before for each in draft.removals if each.not_before)])
    recheck_at = min(recheck_at, next_change(snapshot.setup, draft.now))
    deleting = (snapshot.nodes[name] for name in sorted(draft.deleting))
    held = {node.name: why for node in deleting if (why := held_pods(snapshot, node))}
    fleet = draft.nodes() + [snapshot.nodes[name] for name in held]
    notices = [
        Notice(Level.WARNING, "No pool has room for all of it.", source)
        for source in sorted(crowded_out)
    ]
    notices += [
        Notice(
            Level.WARNING,
            f"it is being deleted, but stays, and nothing is launched for pods that can't leave: "
            f"{some(why.values())}.",
            f"Node {name}",
            "allow the eviction, or delete the pod.",
        )
        for name, why in held.items()
    ]
    bill = FleetBill(draft)
    bill.account.expect(each.node for each in draft.purchases)
    return Plan(
        cost=Cost(
            currency=next((each.currency for each in snapshot.setup.catalogs.values()), "USD"),
            before=bill.total_of(list(snapshot.nodes.values())),
            after=bill.total_of(fleet),
            lower_bound=0.0,
            estimated=any(map(market.is_estimated, (*snapshot.nodes.values(), *draft.nodes()))),
        ),
        launches=launches,
        placements=with_cpus(draft),
        preemptions=draft.preemptions,
        removals=draft.removals,
        savings=draft.savings,
        unschedulable=diagnose(draft, [pod for pod in left if pod.key in snapshot.pods]),
        held=tuple(held),
        recheck_at=recheck_at if recheck_at < math.inf else None,
        notices=tuple(notices),
        prepaid=() if bill.account.is_empty else tuple(bill.account.coverage(fleet)),
    )


def _appraised(plan: Plan, draft: Draft, start: Draft, provisioned: Draft, demand: Demand) -> Plan:
    """The plan with what only people need: its bound, its preferences' cost and its reasons."""
    pods = pods_by_purchase(draft)
    placed = {placement.pod.key for placement in plan.placements}
    nodes = draft.snapshot.nodes
    going = [*draft.removed, *(name for name, node in nodes.items() if node.deleting)]
    evicted = (pod for name in going for pod in draft.snapshot.pods_on(name).values())
    lost = {
        pod.key: draft.snapshot.pods[pod.key]
        for pod in (*evicted, *draft.victims().values(), *(each.pod for each in plan.unschedulable))
        if pod.key not in placed
    }
    changed = [each.pod for each in plan.placements if each.pod.next_spec and each.pod.node_name]
    lost |= {pod.key: draft.snapshot.pods[pod.key] for pod in changed}
    bound = lower_bound(draft.snapshot, draft.policy, lost.values(), changed)
    bound += sum(draft.market.price_of(nodes[name]) for name in plan.held)
    bound = FleetBill(draft).account.least_bill(bound)
    return replace(
        plan,
        cost=replace(
            plan.cost,
            lower_bound=plan.cost.after
            if math.isclose(bound, plan.cost.after, rel_tol=1e-6)
            else bound,
            preferences=_cost_of_preferences(start, provisioned, demand),
        ),
        launches=tuple(
            replace(launch, reason=why_not_cheaper(draft, each, pods[each.node.name]))
            for launch, each in zip(plan.launches, draft.purchases, strict=True)
        ),
    )


def _cost_of_preferences(start: Draft, provisioned: Draft, demand: Demand) -> float | None:
    if not start.policy.preferences or not has_preferences(start, demand.pods):
        return None
    indifferent = replace(start, policy=replace(start.policy, preferences=False))
    without = provision_pending(
        indifferent, [*demand.pods, *demand.buffers], lambda _pods: None
    ).draft
    return round(max(provisioned.billed - without.billed, 0.0), 9)


def _longest_passing(check: Callable[[int], _Checked], failing: int) -> int:
    """How many proposals pass the check together, if 0 do and `failing` don't."""
    return bisect_left(range(1, failing), True, key=lambda count: bool(check(count).problems))


def _named_in(problems: Sequence[str], proposals: Sequence[Proposal]) -> dict[str, str]:
    """By removed node, a problem that starts with its name, or its pod's or its replacement's."""
    nodes_of: dict[str, list[str]] = {}
    for proposal in proposals:
        for command in proposal.commands:
            for name in (command.node, *command.replacements):
                nodes_of.setdefault(name, []).append(command.node)
        nodes_of.update((each.pod.key, [each.pod.node_name or ""]) for each in proposal.placements)
    return {
        node: problem
        for problem in reversed(problems)
        for node in nodes_of.get(problem.partition(" ")[0], ())
    }


def _in_accepted_order(draft: Draft) -> Draft:
    """The draft with each placement put off until the scheduler accepts it, if it ever does.

    A drain is simulated while the pods that leave later still count towards spreads. A plan's
    order has to work with all of them gone, and can differ.
    """
    simulation = replace(draft, placements=(), must_replace={}).simulation()
    ordered: list[Placement] = []
    waiting = list(draft.placements)
    while True:
        refused: list[Placement] = []
        for each in waiting:
            fits = not simulation.scheduler.check(each.pod, each.node)
            (ordered if fits and simulation.bind(each.pod, each.node) else refused).append(each)
        if len(refused) in (0, len(waiting)):
            return replace(draft, placements=(*ordered, *refused))
        waiting = refused
