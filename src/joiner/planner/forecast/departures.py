"""Learns how soon running pods leave by themselves, from those that have left.

The rate at which a pod leaves is that of all pods of its age, times a factor for its owner. The
first is the departures at that age over the time that pods have spent at it. The second is the
owner's departures over those that its pods' ages would explain.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from joiner.model.forecast import AGES_S
from joiner.model.pods import Pod
from joiner.planner.offerings.masks import Amounts

MEMORY_S = 24 * 3600.0  # how long arrivals, departures and rises of demand are remembered
_EDGES_S = np.array([*AGES_S, math.inf])  # of the ranges of age
_UPDATE_S = 600.0
_PRIOR_H = 1.0  # at each age, pods are taken to have stayed this long in all before any was seen
_PRIOR_DEPARTURES = 2.0  # an owner is taken to have had this many, just as its ages explain


class Departures:
    def __init__(self, running: Iterable[Pod]) -> None:
        """`running` is read again at each update, so it should be a view of the present pods."""
        self._running = running
        self._updated = math.inf
        self._recent: list[tuple[Pod, float]] = []  # since the last update: who left, and when
        self._left: Amounts = np.zeros(len(AGES_S))  # by range of age,
        self._spent_h: Amounts = np.zeros(len(AGES_S))  # as is this
        self._by_owner: dict[str, tuple[float, float]] = {}  # departures: seen, and explained
        self._rate_per_h: Amounts = np.zeros(len(AGES_S))
        self.turnover: dict[str, float] = {}

    def departed(self, pod: Pod, now: float) -> None:
        self._recent.append((pod, now))

    @property
    def stillness(self) -> float:
        """1 if no pod has left lately, and near 0 if many have."""
        return _PRIOR_DEPARTURES / (_PRIOR_DEPARTURES + float(self._left.sum()))

    def staying(self, horizon_h: float) -> tuple[float, ...]:
        """By age, the share of the horizon for which moving a pod saves anything.

        It goes by the rate at which the pod leaves now, not later: a move can wait, so it is due
        only once the next hour's saving outweighs the chance that the pod leaves in that hour.
        """
        return tuple((1 / (1 + self._rate_per_h * horizon_h)).tolist())

    def advance(self, now: float) -> None:
        since = self._updated = min(self._updated, now)
        if now - since < _UPDATE_S:
            return
        left, self._recent, self._updated = self._recent, [], now
        seen = [*left, *((pod, now) for pod in self._running if pod.is_movable)]
        born = np.array([pod.started or pod.created or 0.0 for pod, _ in seen])
        age_s = np.maximum(np.array([until for _, until in seen]) - born, 0)
        reached, before = (
            np.clip(each[:, None], _EDGES_S[:-1], _EDGES_S[1:]) for each in (age_s, since - born)
        )
        spent_h = np.maximum(reached - before, 0) / 3600  # pod × range of age
        fade = math.exp((since - now) / MEMORY_S)
        self._left = self._left * fade + np.histogram(age_s[: len(left)], _EDGES_S)[0]
        self._spent_h = self._spent_h * fade + spent_h.sum(axis=0)
        self._rate_per_h = self._left / (self._spent_h + _PRIOR_H)

        gone = Counter(pod.owner.key for pod, _ in left if pod.owner)
        explained: dict[str, float] = {}
        for (pod, _), amount in zip(seen, (spent_h @ self._rate_per_h).tolist(), strict=True):
            if pod.owner:
                explained[pod.owner.key] = explained.get(pod.owner.key, 0.0) + amount
        self._by_owner = {
            owner: (earlier[0] * fade + gone[owner], earlier[1] * fade + amount)
            for owner, amount in explained.items()
            for earlier in [self._by_owner.get(owner, (0.0, 0.0))]
        }
        self.turnover = {
            owner: (real + _PRIOR_DEPARTURES) / (usual + _PRIOR_DEPARTURES)
            for owner, (real, usual) in self._by_owner.items()
        }
