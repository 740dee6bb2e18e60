"""A node's reschedulable pods in sum, and the price of evicting them.

A move is worth its hourly saving × the time for which that lasts, less the overlap of old and new
nodes, less the price of its evictions. That price scales with what pods cost in this cluster, since
no fixed sum suits both 100m sidecars and 16-CPU databases.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from joiner.disruption.simulate import is_replaced, relative_size, successor
from joiner.model.devices import DEVICES
from joiner.model.forecast import AGES_S, Forecast
from joiner.model.labels import HOSTNAME
from joiner.model.nodes import Node
from joiner.model.pods import Pod
from joiner.model.pools import ConsolidationPolicy
from joiner.model.resources import CPU, MEMORY, PODS
from joiner.node.kubelet import exclusive_cpu_count
from joiner.planner.draft import Draft
from joiner.planner.launches import suiting_all
from joiner.planner.offerings.masks import Amounts, Flags, Mask
from joiner.planner.offerings.valuation import valuation

_BASIC_RESOURCES = (CPU, MEMORY, PODS)
_JOBS = ("Job", "CronJob")
_NEVER_H = 1e9  # as an eviction's price: no saving is this large
_LEAST_H = 0.007  # at --consolidation 1, so that of two equal fleets the present one stays
_BALANCED_SHARE = 0.5  # of its pods' cost: the least that Karpenter's Balanced has a move save
_LOST_WORK_H = 2.0  # a Job may end at any time, so a saving has to pay for its lost work this soon
_MIN_POD_COST = 0.0005  # an hour, of a pod that requests nothing
_MEAN_POD_WEIGHT = 0.25  # of the mean pod's cost, in a geometric mean with a pod's own
_YOUTH_S = 12 * 3600.0  # over which a new node's discount fades
_PRIORITY_EXPONENT = 0.1  # a priority of 1,000 doubles the price, and -1,000 halves it


class ReschedulablePods(Struct, frozen=True, kw_only=True):
    """The pods of one node that need another when they are evicted."""

    pods: tuple[Pod, ...]  # as their owners would make them now
    requests: Amounts  # pod × resource
    counts: Mapping[tuple[float, ...], int]  # how many there are of each row of `requests`
    load: Amounts  # the sum of `requests`
    largest: float  # the relative size of the largest
    weight: Amounts  # by pod: the factors of its eviction's price that don't change with time
    started: Amounts  # by pod
    owners: tuple[str, ...]  # by pod
    is_job: Flags  # by pod: it starts its work again when it is evicted
    offers: Mask  # those that suit them all
    has_zonal_rules: bool  # on any topology key but the hostname
    has_topology_or_preferences: bool
    has_exclusive_cpus: bool  # or would have, under the static CPU policy
    last_move: float | None  # when the newest pod started, if it replaced an evicted one


class Evictions(Struct, frozen=True):
    """By node, for evicting all its pods."""

    price: Amounts  # once
    per_hour: Amounts  # the saving that earns each pod's price before that pod would have left


class EvictionCosts:
    """Money is by the hour, and arrays by resource are in the order of `resources`."""

    def __init__(self, draft: Draft, forecast: Forecast) -> None:
        self._draft, self._forecast, self._tuning = draft, forecast, draft.policy.tuning.eviction
        self.horizon_h = (forecast.saving_horizon_s or self._tuning.horizon_h * 3600) / 3600
        requested = set().union(*(spec.requests for spec in draft.snapshot.specs))
        claimed = (name for spec in draft.snapshot.specs if spec.claims for name in spec.needs)
        requested.update(name for name in claimed if name.startswith(DEVICES))
        self.resources = (*_BASIC_RESOURCES, *sorted(requested.difference(_BASIC_RESOURCES)))

    def pods_of(self, node: Node) -> ReschedulablePods:
        """Kept in the snapshot until the node's pods change."""
        inputs = (self._draft.market, self.resources, self._tuning)
        return self._draft.snapshot.derived(
            node.name, ReschedulablePods, self._reschedulable, inputs
        )

    def of(self, nodes: Sequence[Node]) -> Evictions:
        """A pod's cost is drawn towards the mean pod's, since an eviction does harm whatever the
        pod's size. A Job's pod adds the work that it would lose, whatever --consolidation is."""
        if not nodes:
            return Evictions(*np.zeros((2, 0)))
        tuning, forecast, summed = self._tuning, self._forecast, list(map(self.pods_of, nodes))
        counts = [len(each.pods) for each in summed]
        worth = np.concatenate([each.requests for each in summed]) @ self.unit
        own = np.maximum(worth, _MIN_POD_COST)
        mean = max(float(self.mean_pod @ self.unit), _MIN_POD_COST)
        age_s = np.maximum(self._draft.now - np.concatenate([each.started for each in summed]), 0)
        price = own * np.minimum((mean / own) ** _MEAN_POD_WEIGHT, tuning.max_mean_pod_factor)
        price *= np.concatenate([each.weight for each in summed])
        price *= np.repeat(self._price_hours(nodes), counts)
        is_job = np.concatenate([each.is_job for each in summed]) & np.isfinite(age_s)
        lost = worth * np.where(is_job, age_s, 0) / 3600
        leaving = 1 / np.interp(age_s, AGES_S, forecast.staying) - 1
        if turnover := forecast.turnover:
            leaving *= [turnover.get(owner, 1.0) for each in summed for owner in each.owners]
        staying = 1 / (1 + leaving)
        per_hour = price / (staying * self.horizon_h) + lost / _LOST_WORK_H
        by_pod = np.column_stack([price + lost, per_hour])
        sums = np.vstack([np.zeros(2), by_pod.cumsum(axis=0)])
        return Evictions(*np.diff(sums[np.cumsum([0, *counts])], axis=0).T)

    def use_of(self, node: Node, price: float) -> float:
        """The share of a node's price that its pods use. It counts as lower on a new node: that
        holds what a rise of demand added, which is what a fall takes away."""
        draft = self._draft
        used = float(self.pods_of(node).load @ self.unit) / max(price, 1e-9)
        age_s = math.inf if node.created is None else max(draft.now - node.created, 0)
        return used * (1 - draft.policy.tuning.steering.youth * math.exp(-age_s / _YOUTH_S))

    def lost_work(self, pods: ReschedulablePods) -> tuple[float, float]:
        """For how many seconds its Jobs' pods have run in all, and what that work has cost."""
        running = pods.is_job & np.isfinite(pods.started)
        run_s = np.maximum(self._draft.now - pods.started[running], 0)
        return float(run_s.sum()), float(pods.requests[running] @ self.unit @ run_s) / 3600

    @cached_property
    def pod_count(self) -> int:
        return self._draft.snapshot.demand.total()

    @cached_property
    def mean_pod(self) -> Amounts:
        """Its requests."""
        demand = self._draft.snapshot.demand
        total = [
            sum(spec.needs[r] * count for spec, count in demand.items()) for r in self.resources
        ]
        return np.array([amount / max(self.pod_count, 1) for amount in total], np.float64)

    @cached_property
    def unit(self) -> Amounts:
        """What a unit of each resource is worth, at this cluster's mix of requests."""
        market = self._draft.market
        return valuation(
            market, ~market.prepaid & market.viable or market.viable, self.resources, self.mean_pod
        ).unit

    def _price_hours(self, nodes: Sequence[Node]) -> Amounts:
        """By node: for how many hours of its own cost a pod is evicted."""
        tuning, dial = self._tuning, self._draft.policy.consolidation
        hours = tuning.price_h * ((1 - dial) / dial) ** 2 if dial > 0 else _NEVER_H
        hours = min(max(hours, _LEAST_H), _NEVER_H)
        pools = self._draft.snapshot.setup.pools
        balanced = {n for n, p in pools.items() if p.consolidation is ConsolidationPolicy.BALANCED}
        in_balanced_pool = [node.pool in balanced for node in nodes]
        return np.where(in_balanced_pool, max(hours, _BALANCED_SHARE * self.horizon_h), hours)

    def _reschedulable(self, bound: Collection[Pod]) -> ReschedulablePods:
        return self.summed([pod for pod in bound if is_replaced(pod)])

    def summed(self, running: Collection[Pod]) -> ReschedulablePods:
        pods, resources = tuple(map(successor, running)), self.resources
        specs = {pod.spec for pod in pods}
        needs = (pod.spec.needs for pod in pods)
        requests = np.array([[each[r] for r in resources] for each in needs], np.float64)
        requests = requests.reshape(len(pods), len(resources))
        started = np.array([pod.started or pod.created or -math.inf for pod in pods], np.float64)
        newest = pods[int(started.argmax())] if pods else None
        return ReschedulablePods(
            pods=pods,
            requests=requests,
            counts=Counter(map(tuple, requests.tolist())),
            load=requests.sum(axis=0),
            largest=max(map(relative_size, specs), default=0.0),
            weight=np.array([self._weight(pod) for pod in pods], np.float64),
            started=started,
            owners=tuple(pod.owner.key if pod.owner else "" for pod in pods),
            is_job=np.array([bool(p.owner and p.owner.kind in _JOBS) for p in pods], np.bool_),
            offers=suiting_all(self._draft.market, pods),
            has_zonal_rules=any(key != HOSTNAME for spec in specs for key in spec.topology_keys),
            has_topology_or_preferences=any(s.topology_keys or s.node_preferences for s in specs),
            has_exclusive_cpus=any(map(exclusive_cpu_count, {pod.spec for pod in running})),
            last_move=float(started.max()) if newest and newest.moves else None,
        )

    def _weight(self, pod: Pod) -> float:
        weight = 1.0 + self._tuning.move_premium * pod.moves
        for figure in (pod.spec.priority, pod.disruption_cost):
            if figure:
                weight *= (1 + abs(figure)) ** math.copysign(_PRIORITY_EXPONENT, figure)
        return weight
