"""What a launch's NodeClaim lists besides the planned offer: types, zones and capacity types.

A claim's requirements are a cross product, and the cloud may launch any offering in it. So every
one must be *possible*: the node's pods, their DaemonSets and the kubelet accept it, it keeps the
pool within its limits, and a replacement for a saving still saves.

Of those, the *preferred* ones are listed: they cost from the planned price up to twice that, and
keep spot spread. A cheaper offer is left out because the cloud would take it, whereas the plan had
a reason not to. Others are added only to reach `minValues`, or the minimum for spot.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice, product

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from joiner.model.catalog import ANY, CapacityType
from joiner.model.labels import CAPACITY_TYPE, HOSTNAME, INSTANCE_TYPE, ZONE
from joiner.model.plan import Launch
from joiner.model.pods import Pod, PodTerm
from joiner.model.pools import Reason
from joiner.planner.admission import known_topology, pinning, refusing
from joiner.planner.draft import Draft, Purchase
from joiner.planner.launches import holding_all, pods_by_purchase
from joiner.planner.offerings.masks import Indices, Mask, members, numbered, to_mask, union
from joiner.planner.offerings.quotas import Quotas
from joiner.planner.provisioning.spot_shares import SpotShares
from joiner.planner.provisioning.topology import selects

_MOST_TYPES = 20
_TOLERABLE = 2.0  # times the planned price


class _Options(Struct, frozen=True):
    offer: int  # the planned one
    possible: Mask  # but for the kubelet's admission, which is slow, and is asked last
    pinned: Sequence[Pod]  # the pods that a kubelet may reject
    must_be_sold: bool  # whether an offering that the catalog lacks could break a constraint


class _Listed(Struct, frozen=True):
    types: tuple[str, ...]
    zones: tuple[str, ...]
    capacity_types: tuple[str, ...]


def launches_of(draft: Draft) -> tuple[Launch, ...]:
    alternatives, pods = _Alternatives(draft), pods_by_purchase(draft)
    launches = []
    for purchase in draft.purchases:
        offer = draft.market.offers[purchase.offer]
        listed = alternatives.of(purchase, pods[purchase.node.name])
        launches.append(
            Launch(
                node=purchase.node,
                price_per_hour=offer.price_per_hour,
                price_source=(draft.market.offering_of(purchase.node) or offer.offering).source,
                alternatives=listed.types,
                zones=listed.zones,
                capacity_types=listed.capacity_types,
                wave=purchase.wave,
            )
        )
    return tuple(launches)


class _Alternatives:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._market, self._flexibility = draft, draft.market, draft.flexibility
        self._known: dict[Hashable, _Listed] = {}

    def of(self, purchase: Purchase, pods: Sequence[Pod]) -> _Listed:
        market, offer = self._market, purchase.offer
        if purchase.node.zone is None:  # one of the user's own servers, which nothing replaces
            return _Listed((purchase.node.instance_type or "",), (), ())
        pinned = [pod for pod in pods if pinning(market, pod.spec)]
        holding = holding_all(market, purchase, pods) & self._flexibility.of_template(offer)
        nodes, names = self._draft.snapshot.nodes, {pod.node_name or "" for pod in pods}
        holding &= self._draft.fast_enough_for(nodes[name] for name in names & self._savings)
        options = _Options(
            offer,
            holding & self._equivalent(offer, pods) & self._within_limits(offer) | 1 << offer,
            pinned,
            purchase.allowed != -1 or any(len(pod.spec.node_affinity) > 1 for pod in pods),
        )
        key = offer, holding, options.possible, options.must_be_sold, *(p.spec for p in pinned)
        if key not in self._known:
            place = (purchase.node.zone or "",), (purchase.node.capacity_type,)
            self._known[key] = (
                self._widest(options)
                or self._in_places(replace(options, possible=holding), *place)  # for minValues
                or _Listed((purchase.node.instance_type or "",), *place)
            )
        return self._known[key]

    def _widest(self, options: _Options) -> _Listed | None:
        """With as many zones and capacity types as leave enough instance types."""
        market, planned = self._market, self._market.offers[options.offer]
        name, zone, own = (planned.labels[key] for key in (INSTANCE_TYPE, ZONE, CAPACITY_TYPE))
        narrow = self._in_places(options, (zone,), (own,))
        if narrow is None or own == CapacityType.RESERVED:
            return narrow
        good = options.possible & market.placed(name, ANY, own) & self._in_stock
        good &= ~self._too_dear(options) & ~self._avoided(options.offer)
        zones = [zone, *(market.offers[at].offering.zone for at in members(good).tolist())]
        # Karpenter tries spot before on-demand whatever the order, so only spot has a fallback.
        kinds: list[tuple[str, ...]] = [(own,)]
        if own != CapacityType.ON_DEMAND and options.possible & market.placed(
            name, zone, CapacityType.ON_DEMAND
        ):
            kinds.insert(0, (own, CapacityType.ON_DEMAND.value))
        least = min(len(narrow.types), self._fewest_types(options.offer))
        for places in product(dict.fromkeys([tuple(dict.fromkeys(zones)), (zone,)]), kinds):
            if places == ((zone,), (own,)):
                break
            if (listed := self._in_places(options, *places)) and len(listed.types) >= least:
                return listed
        return narrow

    def _in_places(
        self, options: _Options, zones: tuple[str, ...], capacity_types: tuple[str, ...]
    ) -> _Listed | None:
        """The types that are possible in all these places, if they meet `minValues`."""
        market, flexibility, offer = self._market, self._flexibility, options.offer
        places = flexibility.of_template(offer)
        for key, values in ((ZONE, zones), (CAPACITY_TYPE, capacity_types)):
            places &= union(market.labelled(key, value) for value in values)
        peers = members(flexibility.peers(offer) & options.possible & self._in_stock | 1 << offer)
        peers = peers[self._count_by_type(places & ~options.possible, peers) == 0]
        if options.must_be_sold:
            peers = peers[self._count_by_type(places, peers) == len(zones) * len(capacity_types)]

        def admitted(among: Indices) -> Iterator[int]:
            for peer in among.tolist():
                of_type = market.labelled(INSTANCE_TYPE, market.offers[peer].instance_type.name)
                if not (options.pinned and refusing(market, places & of_type, options.pinned)):
                    yield peer

        if next(admitted(peers[peers == offer]), None) is None:
            return None
        peers = peers[peers != offer]
        sold = places & market.labelled(CAPACITY_TYPE, capacity_types[0]) & self._in_stock
        is_dear, is_avoided = (
            self._count_by_type(sold & mask, peers) > 0
            for mask in (self._too_dear(options), self._avoided(offer))
        )
        preferred = admitted(peers[~is_dear & ~is_avoided])
        others = admitted(np.concatenate([peers[is_dear & ~is_avoided], peers[is_avoided]]))
        fewest = self._fewest_types(offer)
        listed = [offer, *islice(preferred, max(_MOST_TYPES, fewest) - 1)]
        listed += islice(others, max(fewest - len(listed), 0))
        if flexibility.lacking(offer, union(1 << each for each in listed)):
            if not (needed := flexibility.with_alternatives(offer, [*listed, *preferred, *others])):
                return None
            listed += needed
        names = (market.offers[each].instance_type.name for each in (offer, *sorted(listed)))
        return _Listed(tuple(dict.fromkeys(names)), zones, capacity_types)

    def _fewest_types(self, offer: int) -> int:
        return self._flexibility.spot_min_types if self._market.spot >> offer & 1 else 1

    def _count_by_type(self, mask: Mask, offers: Indices) -> Indices:
        """For each of `offers`, how many in the mask are of its instance type."""
        table = self._market.offers
        type_of = self._market.remember(
            "type numbers",
            lambda: numbered(p.instance_type.name for p in table.products)[1][table.product_of],
        )
        return np.bincount(type_of[members(mask)], minlength=len(table.products))[type_of[offers]]

    def _too_dear(self, options: _Options) -> Mask:
        """Nothing is, once a cheaper offer is out of stock: each further one would cost a claim."""
        market, offer = self._market, options.offer
        if options.possible & ~self._in_stock & (1 << offer) - 1:
            return 0
        most = _TOLERABLE * market.billed[offer]
        return market.remember(("dearer", most), lambda: to_mask(market.billed > most))

    def _avoided(self, offer: int) -> Mask:
        return self._market.cheaper_than(offer) | self._over_spot_share

    def _equivalent(self, offer: int, pods: Sequence[Pod]) -> Mask:
        """The offers that no rule between pods, and no preference that is met, tells from this."""
        market, snapshot = self._market, self._draft.snapshot
        specs = {pod.spec for pod in pods}
        keys = set(self._keys_of_required_rules)
        kinds = {(pod.namespace, pod.labels): pod for pod in pods}.values()
        for term in self._anti_affinities:
            if term.topology_key not in keys and any(selects(term, p, snapshot) for p in kinds):
                keys.add(term.topology_key)
        if any(volume.claim in self._shared_claims for pod in pods for volume in pod.volumes):
            keys.add(ZONE)
        labels, mask = market.offers[offer].labels, market.index.everything
        for key in keys - {HOSTNAME}:
            mask &= market.labelled(key, labels.get(key))
        liked = [market.index.matching([each.term]) for s in specs for each in s.node_preferences]
        if any(pinning(market, spec) for spec in specs):
            liked.append(known_topology(market))
        terms = [term for spec in specs for term in (*spec.affinity, *spec.anti_affinity)]
        for daemon, running in market.daemons if terms else ():
            if any(selects(term, daemon, snapshot) for term in terms):
                liked += running, ~running
        for each in liked:
            mask &= each if each >> offer & 1 else -1
        return mask

    def _within_limits(self, offer: int) -> Mask:
        """A pool's launches get equal shares of what is left of its limits."""
        market, pool = self._market, self._market.offers[offer].pool
        mask = market.index.everything
        if pool.limits:
            share = np.maximum(self._quotas.left, 0) / self._launches_by_pool[pool.name]
            mask = self._quotas.within(self._quotas.used_by([offer]) + share)
        reserved = market.labelled(CAPACITY_TYPE, CapacityType.RESERVED)
        return mask & ~reserved  # another launch may be planned into any other reservation

    @cached_property
    def _savings(self) -> set[str]:
        """The nodes that are removed for a saving."""
        nodes, pools = self._draft.snapshot.nodes, self._market.setup.pools
        underused = (r.node for r in self._draft.removals if r.reason is Reason.UNDERUTILIZED)
        return {name for name in underused if pools[nodes[name].pool or ""].replicas is None}

    @cached_property
    def _quotas(self) -> Quotas:
        """With every launch made, and no node gone yet."""
        draft = self._draft
        return Quotas(replace(draft, overlapping=draft.removed | draft.deleting))

    @cached_property
    def _launches_by_pool(self) -> Counter[str | None]:
        return Counter(each.node.pool for each in self._draft.purchases)

    @cached_property
    def _in_stock(self) -> Mask:
        return self._market.in_stock(self._draft.snapshot)

    @cached_property
    def _over_spot_share(self) -> Mask:
        """The spot offers of which one more node would exceed the policy's share."""
        return SpotShares(self._draft).exceeded()

    @cached_property
    def _keys_of_required_rules(self) -> set[str]:
        """Of all the pods that the plan places. Such a rule counts other nodes' pods too, and a
        spread counts a domain as soon as it has a node."""
        specs = {each.pod.spec for each in self._draft.placements}
        terms = (term for spec in specs for term in (*spec.affinity, *spec.anti_affinity))
        spreads = (spread for spec in specs for spread in spec.spreads)
        return {each.topology_key for each in terms if not each.weight} | {
            each.topology_key for each in spreads if each.required
        }

    @cached_property
    def _anti_affinities(self) -> set[PodTerm]:
        """Running pods' required ones, which also keep the pods that they select away."""
        specs = {pod.spec for pod in self._draft.snapshot.with_terms.values()}
        terms = (term for spec in specs for term in spec.anti_affinity)
        return {each for each in terms if not each.weight and each.topology_key != HOSTNAME}

    @cached_property
    def _shared_claims(self) -> set[str]:
        """Unbound claims of pods on several nodes. The first pod to start decides their zone."""
        placements = self._draft.placements
        uses = {
            (v.claim, each.node) for each in placements for v in each.pod.volumes if not v.bound
        }
        return {claim for claim, nodes in Counter(claim for claim, _ in uses).items() if nodes > 1}
