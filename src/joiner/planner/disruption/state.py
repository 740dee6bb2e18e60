"""Simulates the proposals of the searches, accepts those that work, and tracks the room left.

joiner does not place an evicted pod's replacement: kube-scheduler does. So a proposal is only a set
of nodes to drain and a set to launch, and its placements are those that the scheduler would make.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from joiner.disruption.command import Command, commands_for
from joiner.disruption.replicas import Misplaced, ReplicaRules
from joiner.disruption.simulate import ClusterSimulation, Drain, eviction_order, simulate_drain
from joiner.model.catalog import CapacityType
from joiner.model.frozen import FrozenMap
from joiner.model.labels import CAPACITY_TYPE, HOSTNAME, ZONE
from joiner.model.nodes import Node
from joiner.model.plan import Placement, Saving
from joiner.model.pods import Pod
from joiner.model.pools import Reason
from joiner.model.resources import Resources
from joiner.model.taints import DISRUPTED, DRAINING
from joiner.planner.disruption.candidates import Candidates
from joiner.planner.disruption.estimates import saving_error
from joiner.planner.draft import Draft, Purchase
from joiner.planner.launches import for_saving, keeps_min_values
from joiner.planner.offerings.masks import Amounts, Flags, Mask, to_flags, to_mask
from joiner.planner.offerings.prepaid import FleetBill
from joiner.planner.provisioning import (
    ExistingNodes,
    ProvisionOptions,
    ReplicaCaps,
    provision,
    purchase,
)

_WORK_PER_1000_NODES = 80  # provisioning reads every node, which takes as long as these evictions
_OVERLAP_S = 120.0  # for which a replacement and the old node are both billed


class Proposal(Struct, frozen=True, kw_only=True):
    """Commands that are simulated and priced together. Money is by the hour."""

    commands: tuple[Command, ...]  # in the order in which their nodes drain
    purchases: tuple[Purchase, ...] = ()
    placements: tuple[Placement, ...] = ()  # in the order of eviction
    stuck: tuple[Pod, ...] = ()  # pods that the scheduler found no node for, so that it fails
    misplaced: tuple[Misplaced, ...] = ()  # pods that it put with too many of their replicas
    saving: float = 0.0
    disruption_cost: float = 0.0  # the saving at which it would be worth nothing
    terms: Saving | None = None  # from which that follows, once all its pods have found a node
    failed_nodes: frozenset[str] = frozenset()  # without these, it might have worked
    rejection_reason: str | None = None  # why it is refused although all its pods find a node
    accepted: bool = False

    @property
    def nodes(self) -> list[str]:
        return [command.node for command in self.commands]

    @property
    def pays(self) -> bool:
        return not self.stuck and self.saving > self.disruption_cost + 1e-9


class _Trial(Struct, kw_only=True):
    """A set of nodes to drain, and what the attempts at that have shown so far."""

    base: Proposal  # without launches or placements
    pods: list[Pod]
    options: ProvisionOptions
    is_due: bool  # it is carried out at any price
    is_static: bool  # its launch is given, and is made even if it gets no pod
    dry_run: bool
    may_repair: bool  # its launches may be changed for misplaced pods
    first: frozenset[str] = frozenset()  # pods that were stuck: they are evicted before the others
    anchors: set[str] = set()  # pods whose replacements need a node in the same zone


class ConsolidationState:
    """Nodes are known by their index in `nodes`, and each array has a row for each node."""

    def __init__(
        self,
        draft: Draft,
        candidates: Candidates,
        on_removed: Callable[[int], None] = lambda _nodes: None,
    ) -> None:
        self.start = self.draft = draft
        self.tuning = draft.policy.tuning
        self.on_removed = on_removed
        self.candidates, self.headroom = candidates, candidates.headroom
        self.resources, self.pods_of = candidates.costs.resources, candidates.costs.pods_of
        self.accepted: list[Proposal] = []
        self.failed: dict[str, Proposal] = {}  # by node that had to go: its last proposal
        placed = (each.pod for each in draft.placements)
        self._replica_rules = ReplicaRules(draft.snapshot, draft.policy, placed)
        self.work = 0  # so far, in simulated evictions
        self.existing = existing = ExistingNodes(draft, self.resources)
        self.nodes, self.number = existing.nodes, existing.number
        self._bill = FleetBill(draft)
        self.price: Amounts = np.array(self._bill.saving_of_each(self.nodes))  # if it alone goes
        self.speed: Amounts = np.array([draft.market.speed_of(n) or np.inf for n in self.nodes])
        self.free: Amounts = np.column_stack([existing.free[name] for name in self.resources])
        self.open: Flags = to_flags(existing.open, len(self.nodes)).copy()  # it may receive pods
        self.soft_tainted: set[str] = set()
        self._new_free: dict[str, Amounts] = {}  # of the nodes that accepted proposals launch
        # No pod moves twice in one plan, so a node that receives any stays.
        self.receivers = {placement.node for placement in draft.placements}
        self.movable: Flags = np.zeros(len(self.nodes), np.bool_)  # it may go for a saving
        self.steerable = self.movable.copy()  # or it soon may, so it can get the soft taint
        for at, node in enumerate(self.nodes):
            if node.name in draft.snapshot.nodes and node.name not in draft.must_replace:
                reason = candidates.reason_to_save(node)
                may_go = node.name not in self.receivers and candidates.may_go(node, reason)
                self.movable[at] = may_go
                self.steerable[at] = may_go or candidates.may_be_steered(node)
        self.disruption_cost: Amounts = np.zeros(len(self.nodes))
        self._eviction_price: Amounts = np.zeros(len(self.nodes))
        self.price_evictions(self.movable.nonzero()[0].tolist())
        self.load: Amounts = np.zeros_like(self.free)
        if steerable := self.steerable.nonzero()[0].tolist():
            self.load[steerable] = [self.pods_of(self.nodes[at]).load for at in steerable]

    def price_evictions(self, nodes: list[int]) -> None:
        found = self.candidates.costs.of([self.nodes[at] for at in nodes])
        self._eviction_price[nodes], self.disruption_cost[nodes] = found.price, found.per_hour

    @cached_property
    def simulation(self) -> ClusterSimulation:
        """The cluster after the accepted proposals. Many decisions never need it."""
        simulation = self.draft.simulation()
        for node in self.nodes:
            if (DRAINING in node.taints) != (node.name in self.soft_tainted):
                _set_soft_taint(simulation, node.name, node.name in self.soft_tainted)
        return simulation

    def soft_taint(self, names: Iterable[str]) -> None:
        """Put steering's taint on these nodes and no others, for all later simulations."""
        names = set(names) if self.draft.policy.steering else set()
        for name in sorted(names ^ self.soft_tainted) if "simulation" in vars(self) else ():
            _set_soft_taint(self.simulation, name, name in names)
        self.soft_tainted = names

    def headroom_value(self) -> float:
        """What the fleet's spare room is worth to the pods that are expected."""
        free = np.vstack([self.free[self.open], *self._new_free.values()])
        return self.headroom.total_value(free)

    def propose(
        self,
        candidates: Sequence[int],
        offers: Sequence[int] = (),
        *,
        reasons: Mapping[str, Reason] | None = None,
        dry_run: bool = False,
        may_repair: bool = True,
        spent: float = 0.0,
    ) -> Proposal:
        """Simulate draining these nodes, launching `offers` and whatever else their pods need.

        The proposal is accepted if it works, and either pays or has `reasons` to be carried out at
        any price. `spent` is what was added to other launches for its sake.
        """
        # The nodes with the largest pods drain first, while there is still room for those.
        nodes = sorted(
            (self.nodes[at] for at in candidates), key=lambda n: -self.pods_of(n).largest
        )
        why = {
            n.name: reasons[n.name] if reasons else self.candidates.reason_to_save(n) for n in nodes
        }
        base = Proposal(
            commands=commands_for(why, (), (), self.draft.now),
            saving=self._saving(candidates) - spent,
            disruption_cost=float(self.disruption_cost[list(candidates)].sum()),
        )
        trial = _Trial(
            base=base,
            pods=[pod for node in nodes for pod in self.pods_of(node).pods],
            options=ProvisionOptions(
                offers=-1 if reasons else self.offers_for_saving(nodes),
                effort=self.tuning.search.packing_effort,
            ),
            is_due=bool(reasons),
            is_static=bool(reasons and offers),
            dry_run=dry_run,
            may_repair=may_repair and not (reasons and offers),
        )
        bought = purchase(self.draft, offers)
        if not offers and any(self.pods_of(node).has_topology_or_preferences for node in nodes):
            # The scheduler would give up a preference for which provisioning launches a node.
            bought = self._provision(trial, bought, trial.pods)
        max_price = np.inf if dry_run or reasons else base.saving - base.disruption_cost
        return self._with_enough_launches(trial, bought, max_price, may_repack=not offers)

    def _with_enough_launches(
        self, trial: _Trial, bought: list[Purchase], max_price: float, *, may_repack: bool
    ) -> Proposal:
        """Attempt it again and again, with launches for the pods that were stuck or misplaced."""
        proposal, tuning = replace(trial.base, saving=0.0), self.tuning.search
        additions, repairs = tuning.max_simulations - 1, tuning.max_repairs
        # The attempts that failed only to spread replicas, with what it takes to repeat them.
        gathered: list[tuple[Proposal, list[Purchase], frozenset[str]]] = []
        while self._price_of(bought) < max_price:
            proposal = self._attempt(trial, bought)
            if proposal.misplaced and not any(each.is_over_cap for each in proposal.misplaced):
                gathered.append((proposal, bought, trial.first))
            if proposal.stuck and additions:
                additions -= 1
                trial.first |= {pod.key for pod in proposal.stuck}
                more = self._provision(trial, bought, proposal.stuck, only_new=True)
                if len(more) == len(bought):
                    break
                bought = self._repacked(trial, proposal, more) if bought and may_repack else more
            elif repairs and trial.may_repair and self.is_worth_repairing(proposal, trial.is_due):
                repairs -= 1
                if (other := self._repaired(trial, proposal, bought)) == bought:
                    break
                bought = other
            else:
                break
        works = not (proposal.stuck or proposal.misplaced) and (trial.is_due or proposal.pays)
        if not gathered or works:
            return proposal
        proposal, bought, first = min(gathered, key=lambda each: len(each[0].misplaced))
        if not trial.is_due:
            return proposal
        if trial.may_repair:  # the surest way: new nodes for all pods, each in its own zone
            trial.anchors = self._may_stay_in_zone(trial.pods)
            in_place = self._attempt(trial, self._provision(trial, [], trial.pods, only_new=True))
            if not (in_place.stuck or in_place.misplaced):
                return in_place
        trial.first = first
        return self._attempt(trial, bought, may_gather=True)

    def is_worth_repairing(self, proposal: Proposal, is_due: bool = False) -> bool:
        """A large saving in which few nodes failed is proposed again without them instead."""
        size, failed = len(proposal.commands), len(proposal.failed_nodes)
        is_small = size <= max(self.tuning.search.small_repair, 2 * failed)
        return bool(proposal.misplaced) and (is_due or is_small)

    def _repaired(self, trial: _Trial, failed: Proposal, bought: list[Purchase]) -> list[Purchase]:
        """Other launches, with which the misplaced pods might land well.

        All pods are provisioned for again, under the rules that turned out to matter. If that has
        been tried, the misplaced pods get nodes of their own.
        """
        anchors = self._may_stay_in_zone(pod for each in failed.misplaced for pod in each.anchors)
        is_first = not trial.options.replica_caps.everywhere
        if self.draft.policy.spread_replicas and (is_first or anchors - trial.anchors):
            trial.anchors |= anchors
            caps = ReplicaCaps(everywhere=self._replica_rules.caps(trial.pods))
            trial.options = replace(trial.options, replica_caps=caps)
            anew = self._provision(trial, [], trial.pods)
            if anew and sorted(p.offer for p in anew) != sorted(p.offer for p in bought):
                return anew
        pods = {each.pod.key: each.pod for each in failed.misplaced}
        return self._provision(trial, bought, list(pods.values()), only_new=True)

    def _may_stay_in_zone(self, pods: Iterable[Pod]) -> set[str]:
        """The keys of those for which some pool can launch a node in their present zone."""
        market, nodes = self.draft.market, self.draft.snapshot.nodes
        return {
            pod.key
            for pod in pods
            if market.suiting(pod.spec) & market.labelled(ZONE, nodes[pod.node_name or ""].zone)
        }

    def _attempt(
        self, trial: _Trial, bought: Sequence[Purchase], *, may_gather: bool = False
    ) -> Proposal:
        """Simulate with these launches, validate, and accept or roll back."""
        if bought and any(pod.spec.tolerates(DISRUPTED) for pod in trial.pods):
            bought = self._receiving(trial, bought)
        with self.simulation.transaction() as transaction:
            proposal = self._simulate(trial, bought)
            if proposal.stuck:
                return proposal
            proposal = self._appraised(proposal)
            if not (trial.is_due or proposal.pays):
                return proposal
            if not trial.is_due and (slowed := self._slowed(proposal)):
                why = next(iter(slowed.values()))
                return replace(proposal, failed_nodes=frozenset(slowed), rejection_reason=why)
            found = self._replica_rules.misplaced(self.simulation, proposal.placements)
            self.candidates.has_spread_replicas |= not all(each.is_over_cap for each in found)
            if found := [each for each in found if each.is_over_cap or not may_gather]:
                return replace(
                    proposal,
                    misplaced=tuple(found),
                    failed_nodes=frozenset(each.pod.node_name or "" for each in found),
                    rejection_reason=found[0].why,
                )
            if not trial.is_due and self._has_too_few_spot_types(proposal):
                fewest = self.draft.policy.spot_min_types
                why = f"fewer than {fewest} cheaper spot types could replace it"
                return replace(proposal, rejection_reason=why)
            if not trial.is_due:
                proposal = self._with_price_limits(proposal)
            if trial.dry_run or proposal.rejection_reason:
                return proposal
            transaction.commit()
            return self._accept(proposal)

    def _receiving(self, trial: _Trial, bought: Sequence[Purchase]) -> Sequence[Purchase]:
        """The launches that get a pod, if all pods find a node. The others are never made, but
        they change the scheduler's scores, and so whether a pod returns to its tainted node."""
        with self.simulation.transaction():
            proposal = self._simulate(trial, bought)
        is_final = proposal.stuck or len(proposal.purchases) == len(bought)
        return bought if is_final else self._receiving(trial, proposal.purchases)

    def _simulate(self, trial: _Trial, bought: Sequence[Purchase]) -> Proposal:
        """Play the drains. A new node that gets no pod is left out, unless its pool is static."""
        base = trial.base
        self.work += 1
        for each in bought:
            self.simulation.add_node(each.node)
        drains = []
        for nodes in self._drained_together(base.commands):
            pods = [pod for node in nodes for pod in self.pods_of(node).pods]
            drains.append(Drain(nodes, eviction_order(pods, trial.first)))
            self.work += len(pods)
        placements, stuck = simulate_drain(
            self.simulation, drains, taint_all_first=self.draft.policy.steering
        )
        chosen = {each.node for each in placements}
        used = {
            each.node.name: each for each in bought if trial.is_static or each.node.name in chosen
        }
        for each in bought:
            if each.node.name not in used:
                self.simulation.scheduler.remove_node(each.node.name)
        reasons = {command.node: command.reason for command in base.commands}
        return replace(
            base,
            commands=commands_for(reasons, placements, used, self.draft.now),
            purchases=tuple(used.values()),
            placements=tuple(placements),
            stuck=tuple(stuck),
            failed_nodes=frozenset(pod.node_name or "" for pod in stuck),
            saving=base.saving - self._added_price(base, list(used.values())),
        )

    def _drained_together(self, commands: Sequence[Command]) -> list[list[Node]]:
        """The commands' nodes, in the groups that their pools' budgets allow at once."""
        nodes = [self.draft.snapshot.nodes[command.node] for command in commands]
        widths = {
            node.pool: self.candidates.budgets.opening(node.pool or "", Reason(command.reason))[1]
            for node, command in zip(nodes, commands, strict=True)
        }
        seen: Counter[str | None] = Counter()
        groups: dict[int, list[Node]] = {}
        for node in nodes:
            groups.setdefault(seen[node.pool] // (widths[node.pool] or 1), []).append(node)
            seen[node.pool] += 1
        return list(groups.values())

    def _slowed(self, proposal: Proposal) -> dict[str, str]:
        """By drained node, how a pod of it would land on much slower CPUs."""
        draft, slowed = self.draft, {}
        routes = {(each.pod.node_name or "", each.node): each.pod for each in proposal.placements}
        for (source, target), pod in routes.items():
            old, new = draft.snapshot.nodes[source], self.simulation.scheduler.node(target)
            if (speed := draft.market.speed_of(new)) and speed < draft.least_speed([old]):
                slowed[source] = (
                    f"{pod.key} would move from {old.instance_type} to {new.instance_type}, whose "
                    f"CPUs are more than {draft.policy.max_slowdown:.0%} slower (--max-slowdown)"
                )
        return slowed

    def _with_price_limits(self, proposal: Proposal) -> Proposal:
        """The proposal must save more than the error of estimated prices, whichever of their
        alternatives its launches become."""
        draft = self.draft
        removed = [draft.snapshot.nodes[name] for name in proposal.nodes]
        launched = [each.node for each in proposal.purchases]
        sure = proposal.saving - saving_error(draft.market, removed, launched)
        if launched and sure <= 0:
            why = "the saving is within the error of estimated prices"
            return replace(proposal, rejection_reason=why)
        offers = self.offers_for_saving(removed)
        purchases = for_saving(draft.market, proposal.purchases, sure, offers)
        for each in purchases:
            pods = [placed.pod for placed in proposal.placements if placed.node == each.node.name]
            if not keeps_min_values(draft, each, pods):
                why = "too few cheaper types could replace it for the pool's minValues"
                return replace(proposal, rejection_reason=why)
        return replace(proposal, purchases=purchases)

    def _has_too_few_spot_types(self, proposal: Proposal) -> bool:
        """Whether one spot node is replaced by another without enough cheaper types to choose from.

        Otherwise each replacement would be the cheapest type, the likeliest to be reclaimed.
        """
        market, flexibility = self.draft.market, self.draft.flexibility
        old = self.draft.snapshot.nodes[proposal.commands[0].node]
        if len(proposal.commands) != 1 or old.capacity_type != CapacityType.SPOT:
            return False
        cheaper = to_mask(market.cost < market.price_of(old))
        for each in proposal.purchases:
            pods = (p.pod for p in proposal.placements if p.node == each.node.name)
            holding = market.holding(Resources.total(pod.spec.needs for pod in pods))
            peers = flexibility.peers(each.offer) & holding & cheaper
            if market.spot >> each.offer & 1 and not flexibility.is_ample(peers):
                return True
        return False

    def _provision(
        self, trial: _Trial, bought: list[Purchase], pods: Sequence[Pod], *, only_new: bool = False
    ) -> list[Purchase]:
        """`bought`, and what else these pods need once the proposal's nodes are gone."""
        draft = _applied(self.draft, replace(trial.base, purchases=tuple(bought)))
        draft = replace(draft, overlapping=frozenset(trial.base.nodes))
        nodes = draft.snapshot.nodes
        pods = [_held_in_zone(p, nodes[p.node_name or ""], p.key in trial.anchors) for p in pods]
        options = replace(trial.options, use_existing=not only_new)
        self.work += len(nodes) // 1000 * _WORK_PER_1000_NODES
        self.candidates.has_spread_replicas |= bool(self._replica_rules.caps_for_pdbs(pods))
        return list(provision(draft, pods, options).draft.purchases[len(self.draft.purchases) :])

    def _repacked(self, trial: _Trial, failed: Proposal, more: list[Purchase]) -> list[Purchase]:
        """`more`, unless the new nodes' pods and the stuck ones are cheaper packed together."""
        new = {each.node.name for each in failed.purchases}
        pods = [*(each.pod for each in failed.placements if each.node in new), *failed.stuck]
        if any(pod.spec.topology_keys for pod in pods):
            return more
        anew = self._provision(trial, [], pods, only_new=True)
        is_better = self._price_of(failed.purchases) < self._price_of(anew) < self._price_of(more)
        return anew if is_better else more

    def offers_for_saving(self, nodes: Sequence[Node]) -> Mask:
        """What may replace these nodes for a saving."""
        market = self.draft.market
        if not all(market.listed(node)[1] for node in nodes):
            return 0  # their price is a guess, so only deleting them is sure to save
        on_spot = [node for node in nodes if node.capacity_type == CapacityType.SPOT]
        offers = ~market.spot if on_spot and not self.draft.policy.spot_to_spot else -1
        if any(map(market.is_estimated, on_spot)):  # spot is not given up on an estimate
            offers &= ~market.labelled(CAPACITY_TYPE, CapacityType.ON_DEMAND)
        return offers & self.draft.fast_enough_for(n for n in nodes if self.pods_of(n).pods)

    def _saving(self, candidates: Sequence[int]) -> float:
        if self._bill.account.is_empty:
            return float(self.price[list(candidates)].sum())
        return self._bill.saving([self.nodes[at] for at in candidates])

    def _added_price(self, base: Proposal, purchases: Sequence[Purchase]) -> float:
        """What these launches add to the bill, once the proposal's nodes are gone."""
        if self._bill.account.is_empty:
            return self._price_of(purchases)
        removed = [self.draft.snapshot.nodes[name] for name in base.nodes]
        return self._bill.saving(removed) - self._bill.saving(removed, [p.node for p in purchases])

    def _price_of(self, purchases: Iterable[Purchase]) -> float:
        return float(sum(self.draft.market.cost[each.offer] for each in purchases))

    def _room_after(self, proposal: Proposal) -> tuple[Amounts, Flags, dict[str, Amounts]]:
        """What `free`, `open` and `_new_free` would become."""
        market, resources = self.draft.market, self.resources
        free, open_ = self.free.copy(), self.open.copy()
        open_[[self.number[name] for name in proposal.nodes]] = False
        new = {name: room.copy() for name, room in self._new_free.items()}
        for each in proposal.purchases:
            new[each.node.name] = np.array([market.room(name)[each.offer] for name in resources])
        for placed in proposal.placements:
            row = new[placed.node] if placed.node in new else free[self.number[placed.node]]
            row -= [placed.pod.spec.needs[name] for name in resources]
        return free, open_, new

    def _appraised(self, proposal: Proposal) -> Proposal:
        """The proposal with the cost model's terms, and the saving at which they come to 0."""
        nodes, headroom = [self.number[name] for name in proposal.nodes], self.headroom
        price = float(self._eviction_price[nodes].sum())
        hours = price / proposal.disruption_cost if price else self.candidates.costs.horizon_h
        overlap = self._price_of(proposal.purchases) * _OVERLAP_S / 3600
        room = needed = 0.0
        if headroom.has_value:
            free, open_, new = self._room_after(proposal)
            before = headroom.usable(np.vstack([self.free[self.open], *self._new_free.values()]))
            after = headroom.usable(np.vstack([free[open_], *new.values()]))
            room = float(before.sum() - after.sum())
            needed = float(headroom.value_of(before.sum()) - headroom.value_of(after.sum()))
        kept = max(1 - needed / proposal.saving, 0) if proposal.saving > 0 else 1.0
        terms = Saving(
            prices=FrozenMap({self.nodes[at].name: float(self.price[at]) for at in nodes}),
            per_hour=proposal.saving,
            room_per_hour=room,
            lasts_s=hours * kept * 3600,
            overlap=overlap,
            evictions_cost=price,
        )
        return replace(proposal, terms=terms, disruption_cost=(price + overlap) / hours + needed)

    def _accept(self, proposal: Proposal) -> Proposal:
        self.accepted.append(replace(proposal, accepted=True))
        self.draft = _applied(self.draft, proposal)
        if not self._bill.account.is_empty:
            self._bill = FleetBill(self.draft)
            self.price[:] = self._bill.saving_of_each(self.nodes)
        self.free, self.open, self._new_free = self._room_after(proposal)
        self.receivers.update(placement.node for placement in proposal.placements)
        touched = {*proposal.nodes, *(placement.node for placement in proposal.placements)}
        rows = [self.number[name] for name in touched if name in self.number]
        self.movable[rows] = self.steerable[rows] = False
        self.on_removed(len(self.draft.removed))
        return self.accepted[-1]


def _applied(draft: Draft, proposal: Proposal) -> Draft:
    return replace(
        draft,
        purchases=(*draft.purchases, *proposal.purchases),
        placements=(*draft.placements, *proposal.placements),
        removed=draft.removed.union(proposal.nodes),
    )


def _held_in_zone(pod: Pod, node: Node, is_anchor: bool) -> Pod:
    """The pod, with a selector for the domains that it has to stay in. Pods are evicted one at a
    time, so a group that a required affinity keeps together can't change zones."""
    keys = {term.topology_key for term in pod.spec.affinity if not term.weight} - {HOSTNAME}
    keys |= {ZONE} if is_anchor else set()
    here = {key: node.labels[key] for key in keys if key in node.labels}
    if not here:
        return pod
    selector = FrozenMap({**pod.spec.node_selector, **here})
    return replace(pod, spec=replace(pod.spec, node_selector=selector))


def _set_soft_taint(simulation: ClusterSimulation, name: str, tainted: bool) -> None:
    if name in simulation.scheduler:
        node = simulation.scheduler.node(name)
        taints = tuple(each for each in node.taints if each != DRAINING) + (DRAINING,) * tainted
        simulation.scheduler.replace_node(replace(node, taints=taints))
