"""Why a launch doesn't use a cheaper offer: what rules out the closest one for its pods."""

from collections.abc import Sequence

from joiner.model.pods import Pod
from joiner.model.pools import Reason
from joiner.model.wording import counted, some
from joiner.planner.admission import kubelet_on, pinning
from joiner.planner.draft import Draft, Purchase
from joiner.planner.explain.capacity import describe_need, describe_room, nearest_miss
from joiner.planner.launches import suiting_together
from joiner.planner.offerings.market import Market
from joiner.planner.offerings.masks import Mask, first
from joiner.planner.offerings.offers import BAND_SURCHARGE
from joiner.planner.packing.bin_types import holding
from joiner.planner.packing.items import resources_needed


def why_not_cheaper(draft: Draft, purchase: Purchase, pods: Sequence[Pod]) -> str | None:
    """Takes this node's pods as given. The plan's lower bound covers other ways to pack them."""
    market = draft.market
    pool = market.offers[purchase.offer].pool
    if pool.replicas is not None:
        return f"the static pool keeps {counted(pool.replicas, 'node')}"
    if not pods:
        return None
    offering = market.offers[purchase.offer].offering
    if offering.reservation:
        return f"the capacity reservation {offering.reservation.id} is paid for already"
    if terms := offering.covered_by:
        names = (each.name for each in market.setup.commitments if each.terms == terms)
        return f"it is covered by {some(names)}"
    if saving := purchase.enlarged_for:
        share = saving.per_hour / (saving.per_hour + market.price[purchase.offer])
        return f"it also has room for expected pods, for {share:.0%} less than on smaller nodes"
    cheaper = market.cheaper_than(purchase.offer) & ~market.prepaid
    suiting = cheaper & suiting_together(market, pods)
    if not suiting:
        in_pool = cheaper & market.of_pool(pool.name) & market.viable
        if in_pool and not in_pool & market.allocating(pod.spec.claims for pod in pods):
            return "no cheaper type has the devices that its pods claim"
        if in_pool:
            return "no cheaper type meets its pods' selectors, volumes and ports"
        return "it is the cheapest type that the pool has"
    needs = resources_needed(*pods)
    if fitting := suiting & holding(market, needs):
        return _why_not_chosen(draft, purchase, pods, fitting)
    offer, resource = nearest_miss(market, suiting, needs)
    return (
        f"{'its pod needs' if len(pods) == 1 else f'its {len(pods)} pods need'} "
        f"{describe_need(resource, needs[resource])}, and a cheaper "
        f"{market.offers[offer].instance_type.name} has {describe_room(market, offer, resource)}"
    )


def _why_not_chosen(
    draft: Draft, purchase: Purchase, pods: Sequence[Pod], fitting: Mask
) -> str | None:
    """Why a cheaper offer was not taken, though it has room."""
    market, own = draft.market, draft.market.offers[purchase.offer]
    at = first(fitting & market.of_pool(own.pool.name) or fitting)
    other = market.offers[at]
    offering = other.offering
    place = "" if offering.zone == own.offering.zone else f" in {offering.zone}"
    kind = "" if offering.capacity_type == own.offering.capacity_type else offering.capacity_type
    name = f"a cheaper {f'{kind} {other.instance_type.name}'.strip()}{place}"
    if not market.in_stock(draft.snapshot) >> at & 1:
        return f"{name} is out of stock"
    if other.pool.replicas is not None or other.pool.weight < own.pool.weight:
        return f"{name} belongs to NodePool {other.pool.name}, which ranks lower or is static"
    if reason := _rejection(market, at, pods):
        return f"the kubelet of {name} would reject a pod with {reason}"
    if _differ_in_topology(draft, pods, at, purchase.offer):
        return f"{name} would not keep its pods' spreads, affinities or preferences"
    if offering.interruption_band and market.cost[at] >= market.cost[purchase.offer]:
        surcharge = BAND_SURCHARGE * offering.interruption_band
        in_any_zone = name.removesuffix(place)
        return f"{in_any_zone} is interrupted more often, so it counts as {surcharge:.0%} dearer"
    underused = {each.node for each in draft.removals if each.reason is Reason.UNDERUTILIZED}
    moved_from = [draft.snapshot.nodes[n] for n in underused & {pod.node_name for pod in pods}]
    is_outweighed = market.price[at] >= market.price[purchase.offer]
    if is_outweighed or not draft.fast_enough_for(moved_from) >> at & 1:
        speed, own_speed = other.instance_type.speed, own.instance_type.speed
        if not (speed and own_speed):
            return f"{name} ranks lower by speed, since not both types' CPUs were measured"
        return f"{name} has CPUs that measure {speed / own_speed:.2f} times as fast"
    if market.spot >> at & 1:
        return f"{name} would leave spot capacity on too few types"
    if draft.flexibility.constrained_offers >> at & 1:
        return f"{name} would not leave the pool's minValues open"
    if other.pool.limits or offering.count is not None:
        return f"{name} has room, but NodePool {other.pool.name} is held by its limits"
    return None


def _rejection(market: Market, offer: int, pods: Sequence[Pod]) -> str | None:
    pinned = [pod for pod in pods if pinning(market, pod.spec) >> offer & 1]
    if not pinned:
        return None
    kubelet = kubelet_on(market, offer)
    return next(filter(None, (kubelet.admit(pod, check_fit=False).reason for pod in pinned)), None)


def _differ_in_topology(draft: Draft, pods: Sequence[Pod], offer: int, instead_of: int) -> bool:
    """Whether two offers differ in a label that these pods spread over or prefer."""
    one, other = (draft.market.offers[at].labels for at in (offer, instead_of))
    keys: set[str] = set()
    for spec in {pod.spec for pod in pods}:
        keys.update(each.topology_key for each in spec.spreads)
        keys.update(each.topology_key for each in spec.affinity + spec.anti_affinity)
        if draft.policy.preferences:
            keys.update(each.key for liked in spec.node_preferences for each in liked.term.labels)
    return any(one.get(key) != other.get(key) for key in keys)
