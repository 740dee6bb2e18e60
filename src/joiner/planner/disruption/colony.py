"""An ant colony search, in which each evicted pod is an ant that chooses a node.

The search runs in rounds. A round looks at a few candidates, and proposes the best solution that it
finds. It knows sizes, labels and taints, and leaves every other rule to the simulation. Each
iteration of a round starts from the last solution that was accepted:

1. A few underused nodes are removed. Now and then one is put back instead, so no choice is final.
2. Their ants choose nodes at random, weighted by utilization, spare room and pheromone. A node that
   is too full or has the wrong labels is unlikely, not forbidden. It takes the largest ants that
   fit, and the unplaced ones choose again.
3. A node is added or enlarged for the ants that stay unplaced.
4. New nodes shrink to what their ants need.

A solution scores its saving, less the price of its evictions and a penalty for unplaced ants. So
the search can pass through infeasible solutions, though its result is always feasible. An accepted
iteration lays pheromone where each ant was placed.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from joiner.model.catalog import CapacityType
from joiner.model.labels import INSTANCE_TYPE
from joiner.node.dra.supply import allocatable_with_devices
from joiner.planner.disruption.search import CandidateGroup
from joiner.planner.disruption.state import ConsolidationState
from joiner.planner.offerings.masks import Amounts, Flags, Indices, Mask, to_flags
from joiner.planner.offerings.quotas import Quotas
from joiner.planner.packing.bin_types import undominated_bin_types
from joiner.planner.provisioning import OfferingSelector

_NO_TYPE = -1  # of a slot without a node


def colony(state: ConsolidationState, groups: Sequence[CandidateGroup], max_work: int) -> None:
    """Run rounds until each group has nothing left to try, or has failed too often in a row.

    Rounds that fail get smaller. Those of one node don't count, so that every node gets its turn.
    """
    tuning, max_failures = state.tuning.colony, state.tuning.search.max_failures
    random = np.random.default_rng(tuning.seed)
    searched = np.zeros(len(state.nodes))  # later rounds prefer the nodes that were searched least
    failed_alone = np.zeros(len(state.nodes), np.bool_)
    queue = [(group, 0, tuning.candidates) for group in groups]
    while queue and state.work < max_work:
        group, failures, size = queue.pop(0)
        ranked = group.ranked()
        ranked = ranked[(state.price > state.disruption_cost)[ranked] & ~failed_alone[ranked]]
        if not len(ranked):
            continue
        candidates = ranked[np.argsort(searched[ranked], kind="stable")[:size]]
        removed, offers = _run_round(state, group, candidates, random, max_work)
        if removed and state.propose(removed, offers).accepted:
            queue.append((group, 0, min(2 * size, tuning.candidates)))
        elif size == 1:
            failed_alone[candidates] = True
            queue.append((group, failures, size))
        elif not removed:
            searched[candidates] += 1
            if failures + 1 < max_failures and not searched[ranked].all():
                queue.append((group, failures + 1, size))
        elif failures + 1 < max_failures:
            # It broke a rule that the ants don't know, which a smaller set may keep.
            searched[removed] += random.random(len(removed))
            queue.append((group, failures + 1, max(len(removed) // 2, 1)))


def _run_round(
    state: ConsolidationState,
    group: CandidateGroup,
    candidates: Indices,
    random: np.random.Generator,
    max_work: int,
) -> tuple[list[int], list[int]]:
    """The nodes to remove, and the offers to launch: none if provisioning is to choose them."""
    draft, tuning, quotas = state.draft, state.tuning.colony, Quotas(state.draft)
    allowed = group.offers & quotas.available
    ants = Round(state, group, candidates, allowed, random)
    for _ in range(max(tuning.iterations_per_candidate * len(candidates), tuning.min_iterations)):
        if state.work >= max_work:
            break
        ants.iterate()
        work, ants.comparisons = divmod(ants.comparisons, tuning.comparisons_per_work)
        state.work += tuning.work_per_iteration + work
    best, constrained = ants.best, draft.flexibility.constrained_offers
    removed = candidates[~best.present[: len(candidates)]].tolist()
    offers = ants.types.offers[best.type_of[best.present[ants.first_slot :]]].tolist()
    nodes = [state.nodes[at] for at in removed]
    if (  # a rule that the ants don't know limits what may be launched
        quotas.exceeded(offers)
        or any(constrained >> offer & 1 for offer in offers)
        or any(node.capacity_type == CapacityType.SPOT for node in nodes)
        or not all(draft.market.listed(node)[1] for node in nodes)
        or any(state.pods_of(node).has_topology_or_preferences for node in nodes)
    ):
        return removed, []
    # The same types in the zones that have fewest nodes, as provisioning would choose.
    market, selector, balanced = draft.market, OfferingSelector(draft, quotas, offers), []
    for at in offers:
        offer = market.offers[at]
        alike = market.labelled(INSTANCE_TYPE, offer.instance_type.name) & ~constrained
        balanced.append(selector.select(at, allowed & alike & market.of_pool(offer.pool.name)))
    return removed, balanced


class Solution(Struct):
    node_of: Indices  # by ant
    present: Flags  # by node
    room: Amounts  # node × resource: what its own pods leave for ants
    type_of: Indices  # by slot: an index into the round's `types`
    score: float = 0.0

    def copy(self) -> "Solution":
        return Solution(
            self.node_of.copy(), self.present.copy(), self.room.copy(), self.type_of.copy()
        )


class Round:
    """Ants are numbered largest first. Nodes are numbered too: first the candidates, then some
    nodes that stay and have room, and from `first_slot` on the slots for new nodes."""

    def __init__(
        self,
        state: ConsolidationState,
        group: CandidateGroup,
        candidates: Indices,
        offers: Mask,
        random: np.random.Generator,
    ) -> None:
        self._tuning = tuning = state.tuning.colony
        self._random, self._headroom, self._unit = random, state.headroom, group.valuation.unit
        usable = group.usable_free()
        spare = usable.any(axis=1) * (1 + usable @ self._unit)
        spare[candidates] = 0
        wanted = max(tuning.receivers_per_candidate * len(candidates), tuning.min_receivers)
        receivers = np.argsort(-spare, kind="stable")[: min(wanted, np.count_nonzero(spare))]
        nodes, slots = np.concatenate([candidates, receivers]), len(candidates) + tuning.spare_slots
        self.first_slot = len(nodes)
        outside = state.open.copy()
        outside[nodes] = False
        self._room_outside = state.free[outside]

        # By candidate.
        self.price, self.disruption_cost = (
            state.price[candidates],
            state.disruption_cost[candidates],
        )
        self._tolerance = tuning.tolerance * float(self.price.mean())
        summed = [state.pods_of(state.nodes[at]) for at in candidates.tolist()]

        # By ant.
        requests = np.concatenate([each.requests for each in summed])
        order = np.argsort(-(requests @ self._unit), kind="stable")
        self.requests = requests[order]
        self.origin = np.repeat(np.arange(len(summed)), [len(each.pods) for each in summed])[order]
        self._worth = self.requests @ self._unit

        # Ant × node.
        specs, index = [pod.spec for each in summed for pod in each.pods], state.existing.index
        by_spec = {
            s: (to_flags(index.selected(s) & index.tolerated(s), index.size) & state.open)[nodes]
            for s in set(specs)
        }
        suits = np.array([by_spec[spec] for spec in specs])[order]
        self._suits = np.pad(suits, ((0, 0), (0, slots)), constant_values=True)
        has = (allocatable_with_devices(state.nodes[at]) for at in nodes.tolist())
        sizes = [[each[r] for r in state.resources] for each in has]
        used = (sizes - state.free[nodes]) @ self._unit / np.maximum(state.price[nodes], 1e-9)
        used = np.pad(used.clip(0, 1), (0, slots), constant_values=1)
        self._heuristic = tuning.utilization_weight * used - tuning.mismatch_weight * ~self._suits
        self._pheromone = np.zeros(self._suits.shape)

        # By node.
        self._own_worth = np.bincount(self.origin, self._worth, len(used))
        self._failed_removals = np.zeros(len(used))

        # By type. `_NO_TYPE` is the last row, which costs nothing and holds nothing.
        self.types = undominated_bin_types(state.draft.market, (offers,), state.resources)
        self._type_price = np.append(self.types.price, 0.0)
        self._type_room = np.pad(self.types.room, ((0, 1), (0, 0)))

        room = state.free[nodes] - tuning.stranded_pod_fraction * requests.mean(axis=0)
        room = np.pad(np.maximum(room, 0), ((0, slots), (0, 0)))
        present = np.arange(len(used)) < self.first_slot
        self.best = self._current = Solution(self.origin, present, room, np.full(slots, _NO_TYPE))
        self._headroom_at_start = self._headroom_value(self.best)
        self.comparisons = 0  # of an ant with a node: the measure of effort

    def iterate(self) -> None:
        solution = self._current.copy()
        restores = self._random.random() < self._tuning.restore_chance
        if restores and not solution.present[: len(self.price)].all():
            removed = self._restore_one(solution)
        else:
            removed = self._most_wasteful(solution)
        solution.present[removed] = False
        self._set_types(solution, removed[removed >= self.first_slot] - self.first_slot, _NO_TYPE)
        unplaced = self._unplaced(solution)
        for _ in range(self._tuning.choices):
            if len(unplaced):
                self._choose_nodes(solution, unplaced)
                unplaced = self._unplaced(solution)
        unplaced = self._add_nodes(solution, unplaced)
        self._shrink_new_nodes(solution, unplaced)
        solution.score = self._score(solution, unplaced)
        self._update(solution, removed, unplaced)

    def _restore_one(self, solution: Solution) -> Indices:
        """Put a removed candidate back, with its pods. Returns the new nodes that they were on."""
        node = self._random.choice((~solution.present[: len(self.price)]).nonzero()[0])
        own = self.origin == node
        left = np.unique(solution.node_of[own])
        solution.present[node] = True
        solution.node_of[own] = node
        return left[left >= self.first_slot]

    def _most_wasteful(self, solution: Solution) -> Indices:
        moved, count = self._moved(solution), len(self.price)
        price, disruption_cost = np.zeros((2, len(solution.present)))
        price[:count], disruption_cost[:count] = self.price, self.disruption_cost
        price[self.first_slot :] = self._type_price[solution.type_of]
        used = self._own_worth + np.bincount(
            solution.node_of[moved], self._worth[moved], len(price)
        )
        nodes = (solution.present & (price > disruption_cost)).nonzero()[0]
        waste = 1 - (used + disruption_cost)[nodes] / price[nodes]
        odds = self._tuning.waste_weight * waste - self._failed_removals[nodes]
        odds += self._random.gumbel(size=len(nodes))
        return nodes[np.argsort(-odds)[: self._random.geometric(self._tuning.stop_chance)]]

    def _unplaced(self, solution: Solution) -> Indices:
        """The ants whose node is removed, doesn't suit them, or is filled by larger ants."""
        moved = self._moved(solution)
        ants = moved[np.argsort(solution.node_of[moved], kind="stable")]
        nodes = solution.node_of[ants]
        allowed = solution.present[nodes] & self._suits[ants, nodes]
        requests = self.requests[ants] * allowed[:, None]
        used = requests.cumsum(axis=0)
        used -= (used - requests)[np.searchsorted(nodes, nodes)]
        return np.sort(ants[~allowed | (used > solution.room[nodes]).any(axis=1)])

    def _choose_nodes(self, solution: Solution, ants: Indices) -> None:
        tuning, nodes = self._tuning, solution.present.nonzero()[0]
        if not len(nodes):
            return
        free = (solution.room - self._load(solution, ants))[nodes]
        copies = ((free + 1e-6) / (self.requests[ants, None] + 1e-9)).min(axis=2)  # that would fit
        odds = (self._heuristic[ants] + self._pheromone[ants])[:, nodes]
        odds += np.where(
            copies >= 1,
            tuning.spare_room_weight * np.log1p(copies.clip(0, 8)),
            tuning.overfull_weight * (copies - 2),
        )
        solution.node_of[ants] = nodes[(odds + self._random.gumbel(size=odds.shape)).argmax(axis=1)]
        self.comparisons += odds.size

    def _add_nodes(self, solution: Solution, unplaced: Indices) -> Indices:
        """Add or enlarge nodes for these ants, largest first. Returns the ants that are left."""
        tuning, types = self._tuning, self.types
        for _ in range(tuning.max_added):
            if not (len(unplaced) and len(types.price)):
                break
            empty = solution.type_of == _NO_TYPE
            slots = np.append((~empty).nonzero()[0], empty.nonzero()[0][:1])
            left = types.room - self._load(solution, unplaced)[self.first_slot + slots, None]
            totals = self.requests[unplaced].cumsum(axis=0)
            fitting = np.min(  # slot × type: how many of the ants
                [np.searchsorted(sums, left[..., r], "right") for r, sums in enumerate(totals.T)],
                axis=0,
            )
            premium = self._random.uniform(tuning.min_leftover_premium, tuning.max_leftover_premium)
            cost = types.price - self._type_price[solution.type_of[slots], None]
            cost += (totals[-1] - totals[fitting - 1]) @ self._unit * premium
            if not fitting.any():
                break
            slot, type_ = divmod(
                int(np.where(fitting > 0, cost, np.inf).argmin()), len(types.price)
            )
            self._set_types(solution, slots[[slot]], type_)
            solution.node_of[unplaced[: fitting[slot, type_]]] = self.first_slot + slots[slot]
            unplaced = unplaced[fitting[slot, type_] :]
            self.comparisons += cost.size
        return unplaced

    def _shrink_new_nodes(self, solution: Solution, unplaced: Indices) -> None:
        slots = (solution.type_of != _NO_TYPE).nonzero()[0]
        if len(slots):
            load = self._load(solution, unplaced)[self.first_slot + slots]
            cheapest = (load[:, None] <= self.types.room).all(axis=2).argmax(axis=1)
            self._set_types(solution, slots, np.where(load.any(axis=1), cheapest, _NO_TYPE))

    def _score(self, solution: Solution, unplaced: Indices) -> float:
        freed = (self.price - self.disruption_cost)[~solution.present[: len(self.price)]].sum()
        penalty = self._tuning.unplaced_penalty * self._worth[unplaced].sum()
        penalty += self._tolerance * len(unplaced)
        lost_headroom = self._headroom_at_start - self._headroom_value(solution)
        return float(freed - self._type_price[solution.type_of].sum() - penalty - lost_headroom)

    def _update(self, solution: Solution, removed: Indices, unplaced: Indices) -> None:
        """Accept the solution or not, and remember what worked."""
        self._failed_removals *= 1 - self._tuning.evaporation
        if solution.score <= self._current.score:
            self._failed_removals[removed] += 1
        if solution.score > self._current.score - self._random.exponential(self._tolerance):
            self._current = solution
            placed = self._moved(solution, unplaced)
            self._pheromone *= 1 - self._tuning.evaporation
            self._pheromone[placed, solution.node_of[placed]] += self._tuning.deposit
        if not len(unplaced) and solution.score > self.best.score + 1e-9:
            self.best = solution

    def _set_types(self, solution: Solution, slots: Indices, types: Indices | int) -> None:
        solution.type_of[slots] = types
        solution.room[self.first_slot + slots] = self._type_room[types]
        solution.present[self.first_slot + slots] = types != _NO_TYPE

    def _moved(self, solution: Solution, but: Indices | None = None) -> Indices:
        """The ants whose own node is removed. No other moves: its eviction would save nothing."""
        moved = ~solution.present[self.origin]
        if but is not None:
            moved[but] = False
        return moved.nonzero()[0]

    def _load(self, solution: Solution, but: Indices | None = None) -> Amounts:
        """Node × resource: what the ants that have moved there request."""
        moved, load = self._moved(solution, but), np.zeros_like(solution.room)
        np.add.at(load, solution.node_of[moved], self.requests[moved])
        return load

    def _headroom_value(self, solution: Solution) -> float:
        if not self._headroom.has_value:
            return 0.0
        free = np.maximum(solution.room - self._load(solution), 0)[solution.present]
        return self._headroom.total_value(np.vstack([free, self._room_outside]))
