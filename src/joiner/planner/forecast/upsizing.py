"""Sizes a new node for the pods that are expected, not only for those that wait.

The cost model judges that like any other move. It saves the overhead of the small nodes that the
expected pods would get otherwise, for as long as new pods stay. Its overlap is the room that is
paid for before they come, and it evicts nothing. No node is ever added for a forecast.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from joiner.disruption.replicas import ReplicaRules
from joiner.model.bandwidth import bandwidth_of
from joiner.model.frozen import FrozenMap
from joiner.model.plan import Saving
from joiner.model.pods import Pod
from joiner.planner.admission import admits, kubelet_on, pinning
from joiner.planner.draft import Draft, Purchase
from joiner.planner.forecast.headroom import HeadroomValue
from joiner.planner.launches import pods_by_purchase, suiting_together
from joiner.planner.offerings.masks import Mask, members
from joiner.planner.offerings.quotas import Quotas
from joiner.planner.provisioning import ExistingNodes

_MIN_SAVING = 1e-9  # anything less is a rounding error
_MAX_MERGED_LAUNCHES = 4  # that one larger launch may replace


def upsize_for_forecast(draft: Draft, headroom: HeadroomValue) -> Draft:
    """The draft with a larger node in place of its smallest few, if that is cheaper in the end."""
    pods_of = pods_by_purchase(draft)
    bought = sorted((p for p in draft.purchases if pods_of[p.node.name]), key=lambda p: p.offer)
    if not headroom.expected_worth or not bought:
        return draft
    merged = bought[:1]
    rules = ReplicaRules(draft.snapshot, draft.policy, (each.pod for each in draft.placements))
    may_merge = draft.policy.max_replicas_per_node is None
    for each in bought[1:_MAX_MERGED_LAUNCHES] if may_merge else ():
        pods = [pod for one in (*merged, each) for pod in pods_of[one.node.name]]
        replicas = Counter(pod.owner.key for pod in pods if pod.owner)
        if (
            each.node.pool == merged[0].node.pool
            and not any(map(_has_placement_rules, pods))
            and all(replicas[owner] <= cap for owner, cap in rules.caps_for_pdbs(pods).items())
        ):
            merged.append(each)
    existing = ExistingNodes(draft, headroom.resources)
    room = headroom.usable(np.column_stack([existing.free[name] for name in headroom.resources]))
    while merged:
        names = {each.node.name for each in merged}
        spare = sum(
            room[at] for at in members(existing.open) if existing.nodes[at].name not in names
        )
        pods = [each.pod for each in draft.placements if each.node in names]
        for offer, saving in _worthwhile_offers(draft, merged, pods, headroom, spare):
            is_strict = any(pinning(draft.market, pod.spec) >> offer & 1 for pod in pods)
            if not is_strict or admits(kubelet_on(draft.market, offer), pods):
                return _with_one_node(draft, merged, offer, saving)
        merged.pop()
    return draft


def _has_placement_rules(pod: Pod) -> bool:
    """Whether it matters to the pod what else is on its node, or which zone that is in."""
    spec = pod.spec
    return bool(spec.topology_keys or spec.host_ports or spec.node_preferences or pod.volumes)


def _worthwhile_offers(
    draft: Draft,
    merged: Sequence[Purchase],
    pods: Sequence[Pod],
    headroom: HeadroomValue,
    spare: float,
) -> list[tuple[int, Saving]]:
    """Offers that are worth more than the purchases that hold these pods now.

    The expected pods that an offer leaves out get such a node in their turn, so the best is the
    one that is worth most for each dollar of pods.
    """
    market, resources = draft.market, headroom.resources
    load = np.array([sum(pod.spec.needs[name] for pod in pods) for name in resources], float)
    offers = members(_substitutes(draft, merged[0], pods, headroom))
    free = np.column_stack([market.room(name)[offers] for name in resources]) - load
    offers, free = offers[(free >= 0).all(axis=1)], free[(free >= 0).all(axis=1)]
    used = np.minimum(headroom.usable(free), max(headroom.expected_worth - spare, 0))
    held = np.maximum(load @ headroom.unit + used, 1e-9)
    later = np.maximum(used - headroom.due, 0)
    markup = sum(market.price[each.offer] for each in merged) / max(load @ headroom.unit, 1e-9)
    per_hour = markup * held - market.price[offers]
    overlap = later * (later / 2 + spare) / headroom.rate
    savings = {
        at: Saving(
            prices=FrozenMap(),
            per_hour=float(per_hour[at]),
            room_per_hour=0.0,
            lasts_s=headroom.lifetime_s,
            overlap=float(overlap[at]),
            evictions_cost=0.0,
        )
        for at in (per_hour > _MIN_SAVING).nonzero()[0].tolist()
    }
    ranked = sorted(savings, key=lambda at: -savings[at].worth / held[at])
    return [(int(offers[at]), savings[at]) for at in ranked if savings[at].worth > 0]


def _substitutes(
    draft: Draft, bought: Purchase, pods: Sequence[Pod], headroom: HeadroomValue
) -> Mask:
    """Offers that could replace a purchase, and that most expected pods could use."""
    market, quotas = draft.market, Quotas(draft)
    if draft.flexibility.constrained_offers >> bought.offer & 1 or any(pod.volumes for pod in pods):
        return 0  # a larger node has fewer alternative types, or other attach limits
    mask = draft.flexibility.peers(bought.offer) & market.in_stock(draft.snapshot)
    mask &= suiting_together(market, pods) & quotas.within(
        quotas.left + quotas.used_by([bought.offer])
    )
    mask &= market.holding(bandwidth_of(pods))
    for spec in {pod.spec for pod in pods}:
        for key in spec.topology_keys:
            mask &= market.labelled(key, bought.node.labels.get(key)) or -1
        for preference in spec.node_preferences:
            if (preferred := market.index.matching([preference.term])) >> bought.offer & 1:
                mask &= preferred
    suited = 0
    for each in headroom.expected:
        if (suiting := market.suiting(each.template.spec)) >> bought.offer & 1:
            mask &= suiting
            suited += each.count
    return mask if 2 * suited >= sum(each.count for each in headroom.expected) else 0


def _with_one_node(draft: Draft, merged: Sequence[Purchase], offer: int, saving: Saving) -> Draft:
    names = {each.node.name for each in merged}
    name = min(names)
    kept = [each for each in draft.purchases if each.node.name not in names]
    larger = Purchase(offer, draft.market.offers[offer].node(name), enlarged_for=saving)
    return replace(
        draft,
        purchases=(*kept, larger),
        placements=tuple(replace(p, node=name) if p.node in names else p for p in draft.placements),
    )
