"""Finds sets of nodes whose removal is likely to pay: to repack, to fold, or to steer pods from.

Simulating a drain is slow, so sets are first ranked by two estimates that know only sizes.
`estimate_by_totals` adds up loads and free room, for hundreds of sets at once.
`estimate_by_first_fit` places one set's pods.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations, islice
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from joiner.model.labels import ZONE
from joiner.model.pods import Pod
from joiner.model.pools import Reason
from joiner.model.taints import DRAINING
from joiner.planner.disruption.state import ConsolidationState, Proposal
from joiner.planner.draft import Draft
from joiner.planner.launches import for_saving, pods_by_purchase, suiting_all
from joiner.planner.offerings.masks import Amounts, Flags, Indices, Mask, to_flags
from joiner.planner.offerings.valuation import valuation

_MIN_GAIN = 1e-6  # anything less is a rounding error
_LOYALTY = 0.1  # a node that has the soft taint counts as this much emptier, so that it keeps it

_Estimate: TypeAlias = tuple[float, tuple[int, ...]]  # a gain, and the set of nodes


class CandidateGroup:
    """Candidates whose pods could all run on the same offers.

    A set's gain is its hourly saving less the price of its disruption.
    """

    def __init__(
        self, state: ConsolidationState, offers: Mask, members: Indices, most_constrained: int
    ) -> None:
        self._state = state
        self.offers = offers
        self.members = members
        total = state.load[members].sum(axis=0)
        self._mean_pod = total / max(total[2], 1)  # the third resource counts pods
        self.valuation = valuation(state.draft.market, offers, state.resources, total)
        index, suitable = state.existing.index, 0
        for spec in {pod.spec for pod in state.pods_of(state.nodes[most_constrained]).pods}:
            suitable |= index.selected(spec) & index.tolerated(spec)
        self._suitable: Flags = to_flags(suitable, len(state.nodes)) & (
            state.speed >= state.draft.least_speed([state.nodes[most_constrained]])
        )

    def ranked(self) -> Indices:
        """Its nodes that are still movable, those that save most for their load first."""
        state = self._state
        nodes = self.members[state.movable[self.members]]
        worth = np.maximum(state.load[nodes] @ self.valuation.unit, 1e-9)
        loss = (state.disruption_cost[nodes] - state.price[nodes]) / worth
        return nodes[np.argsort(loss, kind="stable")]

    def usable_free(self) -> Amounts:
        """Node × resource: the free room that pods like the group's could really use."""
        state, pod, tuning = self._state, self._mean_pod, self._state.tuning.search
        free = np.maximum(state.free - tuning.stranded_pod_fraction * pod, 0)
        free *= (state.open & self._suitable)[:, None]
        pods = (free[:, pod > 0] / pod[pod > 0]).min(axis=1, keepdims=True)
        usable: Amounts = np.minimum(free, pods * tuning.max_shape_ratio * pod)
        return usable

    def promising(
        self,
        max_size: int,
        extra: Amounts | None = None,
        min_gain: float = _MIN_GAIN,
        only_alone: Collection[int] = (),
    ) -> Iterator[tuple[int, ...]]:
        """Sets of nodes whose estimated gain is above `min_gain`, the best first. Nodes in
        `only_alone` are in no set with others."""
        tuning = self._state.tuning.search
        ranked = self.ranked()
        if only_alone:
            ranked = ranked[np.argsort(np.isin(ranked, list(only_alone)), kind="stable")]
        ranked = ranked[: max(max_size, tuning.single_nodes)]
        if not len(ranked):
            return
        sets = _sets(len(ranked), tuning.small_set, max_size)
        if only_alone:
            sets = sets[(sets.sum(axis=1) == 1) | (sets @ np.isin(ranked, list(only_alone)) == 0)]
        gains = self.estimate_by_totals(sets, ranked, extra)
        for at in np.argsort(-gains, kind="stable")[: (gains > min_gain).sum()].tolist():
            yield tuple(ranked[sets[at].nonzero()[0]].tolist())

    def estimate_by_totals(self, sets: Amounts, nodes: Indices, extra: Amounts | None) -> Amounts:
        """The gain of each set (set × node), if an `extra` load needs new nodes too."""
        state, headroom, usable = self._state, self._state.headroom, self.usable_free()
        overflow = np.maximum(sets @ (state.load[nodes] + usable[nodes]) - usable.sum(axis=0), 0)
        gains: Amounts = sets @ (state.price[nodes] - state.disruption_cost[nodes])
        gains -= self.valuation.housing(overflow if extra is None else overflow + extra)[0]
        if headroom.has_value:
            unit = state.candidates.costs.unit
            spare = float(headroom.usable(state.free[state.open]).sum())
            taken = headroom.usable(state.free[nodes]) + state.load[nodes] @ unit
            after = np.maximum(spare - sets @ taken + overflow @ unit, 0)
            gains -= headroom.value_of(spare) - headroom.value_of(after)
        return gains

    def estimate_by_first_fit(self, nodes: Sequence[int]) -> float:
        """The gain of one set, if its pods go largest first to the nodes with most room."""
        state, unit = self._state, self.valuation.unit
        others = state.open & self._suitable
        others[list(nodes)] = False
        pods: Counter[tuple[float, ...]] = Counter()
        for at in nodes:
            pods.update(state.pods_of(state.nodes[at]).counts)
        sizes, counts = np.array(list(pods)), np.array(list(pods.values()))
        free = np.maximum(state.free[others & (state.free >= sizes.min(axis=0)).all(axis=1)], 0)
        for size in np.argsort(-(sizes @ unit), kind="stable").tolist() if len(free) else ():
            copies = ((free + 1e-6) / (sizes[size] + 1e-12)).min(axis=1).astype(int)
            if (total := copies.sum()) > counts[size]:
                order = np.argsort(-copies, kind="stable")
                before = copies[order].cumsum() - copies[order]
                copies[order] = (counts[size] - before).clip(0, copies[order])
            if total:
                free -= copies[:, None] * sizes[size]
                counts[size] -= min(total, counts[size])
        cost, spare = self.valuation.housing((counts @ sizes)[None])
        gain = float((state.price - state.disruption_cost)[list(nodes)].sum() - cost[0])
        if state.headroom.has_value:
            elsewhere = state.free[state.open & ~self._suitable]
            gain -= state.headroom.total_value(state.free[state.open])
            gain += state.headroom.total_value(np.vstack([free, spare, elsewhere]))
        return gain


def candidate_groups(state: ConsolidationState, prepaid: Mask = 0) -> Iterator[CandidateGroup]:
    """One for each set of offers that some node's pods need, with all nodes that could join it.
    Of the prepaid offers, its estimates count only on those given."""
    market, pools, nodes = state.draft.market, state.draft.snapshot.setup.pools, state.nodes
    by_offers: dict[Mask, list[int]] = {}
    for at in state.steerable.nonzero()[0].tolist():
        pods = state.pods_of(nodes[at])
        if pods.pods and pools[nodes[at].pool or ""].replicas is None:
            offers = pods.offers & state.offers_for_saving([nodes[at]])
            by_offers.setdefault(offers, []).append(at)
            if pods.has_zonal_rules:  # they may have to stay in their zone
                in_zone = offers & market.labelled(ZONE, nodes[at].zone)
                by_offers.setdefault(in_zone, []).append(at)
    for offers, own in by_offers.items():
        zones = {nodes[at].zone for at in own}
        members = {
            at
            for wider, others in by_offers.items()
            if not offers & ~wider
            for at in others
            if nodes[at].zone in zones or not state.pods_of(nodes[at]).has_zonal_rules
        }
        tier = market.tier_of(usable := offers & (prepaid | ~market.prepaid))
        preferred = usable & market.tiers[tier] if tier < len(market.tiers) else 0
        yield CandidateGroup(state, preferred, np.array(sorted(members if offers else own)), own[0])


@lru_cache(maxsize=256)
def _sets(nodes: int, small_set: int, max_size: int) -> Amounts:
    """Set × node: the subsets of the first few, then each other node alone, then each prefix."""
    few = min(nodes, small_set)
    subsets = [each for size in range(1, few + 1) for each in combinations(range(few), size)]
    sets = np.zeros((len(subsets), nodes))
    for row, each in enumerate(subsets):
        sets[row, each] = 1
    return np.vstack([sets, np.eye(nodes)[few:], np.tri(nodes)[few:max_size]])


def repack(state: ConsolidationState, groups: Sequence[CandidateGroup], max_work: int) -> None:
    """Large-neighbourhood search: propose the set with the best estimate, again and again.

    The estimates know no placement rules, so the best-ranked sets may all fail. Their nodes are
    then tried only alone, so that sets of other nodes get their turn.
    """
    tuning = state.tuning.search
    tried: set[tuple[int, ...]] = set()
    only_alone: set[int] = set()
    max_size = max(tuning.min_batch, len(state.nodes) // tuning.batches)
    # First fit on a large set takes half as long as its simulation.
    finalists = tuning.finalists if max_size == tuning.min_batch else 1

    def best_of(group: CandidateGroup) -> list[_Estimate]:
        untried = (s for s in group.promising(max_size, only_alone=only_alone) if s not in tried)
        return [(group.estimate_by_first_fit(nodes), nodes) for nodes in islice(untried, finalists)]

    def preference(estimate: _Estimate) -> tuple[float, int]:
        """Ties go to the set with most soft-tainted nodes, since pods land on the others."""
        gain, nodes = estimate
        return round(gain, 9), sum(state.nodes[at].name in state.soft_tainted for at in nodes)

    failed: list[tuple[int, ...]] = []  # in a row
    known: dict[CandidateGroup, list[_Estimate]] = {}  # a failure changes no other set's estimate
    failures_left = tuning.max_total_failures
    while state.work < max_work and failures_left:
        if len(failed) == tuning.max_failures:
            only_alone.update(*failed)
            failed.clear()
            known = {g: it for g, it in known.items() if only_alone.isdisjoint(g.members)}
        known = {group: known[group] if group in known else best_of(group) for group in groups}
        estimates = [each for own in known.values() for each in own]
        gain, nodes = max(estimates, key=preference, default=(0.0, ()))
        if gain > _MIN_GAIN:
            tried.add(nodes)
            if _propose_with_retries(state, nodes):
                failed, known = [], {}
                continue
        # Parts of a large set may still work, so only failures of small sets count to the limit.
        size = len(nodes) if gain > _MIN_GAIN else max((len(s) for _, s in estimates), default=0)
        if size > tuning.small_set:
            max_size, known = max(size // 2, tuning.small_set), {}
        elif gain > _MIN_GAIN:
            failed.append(nodes)
            failures_left -= 1
            known = {g: it for g, it in known.items() if all(s != nodes for _, s in it)}
        else:
            return


def _propose_with_retries(state: ConsolidationState, nodes: Sequence[int]) -> bool:
    """Propose a set, and again without the nodes that made it fail."""
    for _ in range(state.tuning.search.max_retries):
        proposal = state.propose(nodes, may_repair=False)
        if state.is_worth_repairing(proposal):
            nodes = _best_to_repair(state, nodes, proposal)
            proposal = state.propose(nodes)
        if proposal.accepted:
            return True
        rest = [at for at in nodes if state.nodes[at].name not in proposal.failed_nodes]
        if not 0 < len(rest) < len(nodes):
            break
        nodes = rest
    return False


def _best_to_repair(
    state: ConsolidationState, nodes: Sequence[int], failed: Proposal
) -> Sequence[int]:
    """These nodes, or also the candidates on which their replicas would gather.

    The estimates took those to be filled. If new nodes are needed anyway, it may be cheaper to
    replace them too.
    """
    misplaced = {each.pod.key for each in failed.misplaced}
    names = {each.node for each in failed.placements if each.pod.key in misplaced}
    crowded = sorted(state.number[name] for name in names if name in state.number)
    pools = state.draft.snapshot.setup.pools
    more = [
        at
        for at in crowded
        if state.movable[at] and pools[state.nodes[at].pool or ""].replicas is None
    ]
    if not more:
        return nodes

    def gain(candidates: Sequence[int]) -> float:
        proposal = state.propose(candidates, dry_run=True)
        works = proposal.pays and not proposal.rejection_reason
        return proposal.saving - proposal.disruption_cost if works else 0.0

    return max(nodes, [*nodes, *more], key=gain)


def fold(
    state: ConsolidationState,
    provision_with: Callable[[frozenset[str], Sequence[Pod]], Draft | None],
) -> ConsolidationState:
    """Enlarge the launches for pending pods, so that they also hold some underused nodes' pods.

    `provision_with` provisions for the pending pods again, without some nodes and with their pods.
    Returns a new state if that pays, and otherwise the same one.
    """
    draft, tuning = state.draft, state.tuning.search
    pending = [pod for pods in pods_by_purchase(draft).values() for pod in pods]
    rolling_out = {surge.owner_key for surge in draft.snapshot.surges}
    if not 0 < len(pending) <= tuning.fold_max_pods or any(
        pod.owner and pod.owner.key in rolling_out for pod in pending
    ):
        return state
    load = np.array([sum(pod.spec.needs[r] for pod in pending) for r in state.resources], float)
    suiting, spent, budgets = (
        suiting_all(draft.market, pending),
        draft.spent,
        state.candidates.budgets,
    )
    if suiting & ~draft.market.in_stock(draft.snapshot):
        return state  # the saving would limit their alternatives, which a stock-out makes urgent
    found = (
        list(each)
        for group in candidate_groups(state)
        if group.offers & suiting
        for each in group.promising(tuning.fold_max_nodes, load, _MIN_GAIN - spent)
        # The larger node is paid for at once, so the saving must not wait for a budget.
        if all(budgets.allowed_now(state.nodes[at].pool or "", Reason.UNDERUTILIZED) for at in each)
    )
    for each in islice(found, tuning.fold_tries):
        names = [state.nodes[at].name for at in each]
        evicted = {pod.key: pod for at in each for pod in state.pods_of(state.nodes[at]).pods}
        larger = provision_with(frozenset(names), list(evicted.values()))
        gain = (state.price - state.disruption_cost)[each].sum()
        if larger is None or larger.spent - spent >= gain:
            continue
        kept = tuple(placed for placed in larger.placements if placed.pod.key not in evicted)
        if not {placed.node for placed in kept} >= {new.node.name for new in larger.purchases}:
            continue  # a node for evicted pods alone is left to repacking
        start = replace(larger, placements=kept, removed=draft.removed, overlapping=frozenset())
        saving = state.price[each].sum() - (larger.spent - spent)
        start = replace(start, purchases=for_saving(draft.market, start.purchases, saving))
        folded = ConsolidationState(start, state.candidates, state.on_removed)
        folded.soft_taint(state.soft_tainted)
        extra = larger.spent - spent + state.headroom_value() - folded.headroom_value()
        if folded.propose([folded.number[name] for name in names], spent=extra).accepted:
            return folded
    return state


def nodes_to_soft_taint(state: ConsolidationState, groups: Sequence[CandidateGroup]) -> set[str]:
    """The nodes to replace, and those that the others could absorb now, or else a few more.

    kube-scheduler prefers the emptiest node, so no node empties by itself unless it is tainted.
    The least used nodes come first. If many can go now, no more are tainted: evicted pods would
    overflow onto them, and nodes that receive pods stay.
    """
    names, tuning = set(state.draft.must_replace), state.tuning.steering

    @cache
    def use(at: int) -> float:
        node = state.nodes[at]
        loyalty = _LOYALTY * (DRAINING in node.taints)
        return state.candidates.costs.use_of(node, state.price[at]) * (1 - loyalty)

    for group in groups:
        nodes, usable = np.array(sorted(group.members.tolist(), key=use)), group.usable_free()
        needed = (state.load[nodes] + usable[nodes]).cumsum(axis=0)
        absorbed = int((needed <= usable.sum(axis=0)).all(axis=1).sum())
        prices = state.price[nodes]
        at_least = min(tuning.max_nodes, int((prices.cumsum() < tuning.share * prices.sum()).sum()))
        names.update(state.nodes[at].name for at in nodes[: max(absorbed, at_least)].tolist())
    return names
