"""Keeps any one spot instance type in one zone under the policy's share of the fleet's CPUs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_

import numpy as np

from joiner.model.catalog import CapacityType
from joiner.model.labels import INSTANCE_TYPE
from joiner.model.resources import CPU
from joiner.planner.draft import Draft
from joiner.planner.offerings.masks import Mask, first, members, to_flags, union
from joiner.planner.packing import Bin, Item, pack

_MOST_REPACKS = 4
_LAST_RESORT = 1000.0  # multiplies the price of an offering that has its share


class SpotShares:
    def __init__(self, draft: Draft, new_offers: Iterable[int] = ()) -> None:
        """The fleet is the draft's nodes, which count at once, and the `new_offers`, which count
        towards a share only as they are added."""
        self._market = market = draft.market
        self._millis: Counter[tuple[str, str]] = Counter()  # by type and zone
        nodes = draft.nodes() if market.spot else []
        for node in nodes:
            if node.capacity_type == CapacityType.SPOT:
                self._millis[node.instance_type or "", node.zone or ""] += node.capacity[CPU]
        fleet = [node.capacity for node in nodes] + [market.offers[o].capacity for o in new_offers]
        self._most_millis = draft.policy.spot_max_share * sum(size[CPU] for size in fleet)

    def allows(self, offer: int) -> bool:
        """The first node of a spot type in a zone is always allowed, however small the fleet."""
        if not self._market.spot >> offer & 1:
            return True
        chosen = self._market.offers[offer]
        held = self._millis[chosen.instance_type.name, chosen.offering.zone]
        return not held or held + chosen.capacity[CPU] <= self._most_millis

    def exceeded(self) -> Mask:
        """The spot offers of each type and zone that is allowed no further node."""
        market = self._market
        held = (market.placed(name, zone, CapacityType.SPOT) for name, zone in self._millis)
        return union(mask for mask in held if mask and not self.allows(first(mask)))

    def add(self, offer: int) -> None:
        if self._market.spot >> offer & 1:
            chosen = self._market.offers[offer]
            self._millis[chosen.instance_type.name, chosen.offering.zone] += chosen.capacity[CPU]


def repacked_within_shares(draft: Draft, bins: list[Bin], effort: int) -> list[Bin]:
    """Packs the pods of the nodes that exceed a share again, for the offerings that are left.

    A load that was made for one type often fits only much dearer ones, where the same pods would
    fill another size cheaply.
    """
    market = draft.market
    if not any(market.spot >> each.offer & 1 for each in bins):
        return bins
    shares, kept, full = SpotShares(draft, (each.offer for each in bins)), [], 0
    for _ in range(_MOST_REPACKS):
        excess = []
        for each in bins:
            equals = _in_any_zone(draft, each)
            if (offer := next(filter(shares.allows, equals), None)) is not None:
                shares.add(offer)
                kept.append(each)
            else:
                excess.append(each)
                full |= union(1 << offer for offer in equals)
        if len(excess) <= 1:  # one load only needs another offer, which is chosen later
            return kept + excess
        demand = sum((Counter[Item](each.items) for each in excess), Counter[Item]())
        price = np.where(to_flags(full, len(market.price)), _LAST_RESORT, 1.0) * market.price
        bins = pack(draft.flexibility, demand, price=price, effort=effort)
        if all(full >> each.offer & 1 for each in bins):  # nothing else holds these pods
            return kept + excess
    return kept + bins


def _in_any_zone(draft: Draft, node: Bin) -> Sequence[int]:
    """The node's offer, and those of the same type and price that suit its pods too."""
    market = draft.market
    of_type = market.labelled(INSTANCE_TYPE, market.offers[node.offer].instance_type.name)
    offers = members(reduce(and_, (item.mask for item in node.items), of_type & market.spot))
    return [node.offer, *offers[market.price[offers] == market.price[node.offer]].tolist()]
