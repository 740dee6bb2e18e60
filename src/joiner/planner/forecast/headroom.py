"""The expected pods in sum, and what spare room for them is worth.

A removal is charged for the room that it gives up, so that consolidation does not remove what a
launch has just added.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from joiner.model.forecast import Forecast
from joiner.model.workloads import Expectation
from joiner.planner.draft import Draft
from joiner.planner.offerings.masks import Amounts

_STRANDED_POD_FRACTION = 0.5  # of an expected pod: what stays unused on each node
_REBUY_PREMIUM = 0.15  # room that is bought again costs this much over the best offer,
_REBUY_MIN_PODS = 8  # and is bought for at least this many pods
_TREND_LIFETIME = 0.45  # a trend claims room for this share of a new pod's lifetime,
_MIN_TREND_H = 2.0  # and at least for this long


class PresentPods(Protocol):
    """The pods that exist. Summing them up takes time, so it is done only if more are expected."""

    resources: tuple[str, ...]

    @property
    def unit(self) -> Amounts:
        """What a unit of each resource is worth an hour."""

    @property
    def mean_pod(self) -> Amounts:
        """The requests of the mean pod."""

    @property
    def pod_count(self) -> int: ...


class HeadroomValue:
    """Money is by the hour. Of `expected_worth`, the part that HPAs want is `due` now, and the
    rest arrives at a steady `rate`."""

    def __init__(self, draft: Draft, forecast: Forecast, present: PresentPods) -> None:
        self._market = draft.market
        self.resources = present.resources
        wanted = draft.snapshot.scaling if draft.policy.forecasting else ()
        self.lifetime_s = forecast.lifetime_s
        self._trend_h = max(self.lifetime_s / 3600 * _TREND_LIFETIME, _MIN_TREND_H)
        self.expected = [each for each in (*wanted, *forecast.expected) if each.count > 0]
        total = self._load(self.expected)
        self.unit = self.mean_pod = np.zeros(len(self.resources))
        self._rises: Amounts = np.zeros(1)
        if self.expected or any(forecast.rises):
            self.unit, self.mean_pod = present.unit, present.mean_pod
            demand = present.pod_count * float(self.mean_pod @ self.unit)
            self._rises = np.array(forecast.rises or [0.0]) * demand
        self.has_value = bool(self.expected or self._rises.any())
        if self.expected:
            self.mean_pod = total / sum(each.count for each in self.expected)
        self.expected_worth = float(total @ self.unit)
        self.due = float(self._load(wanted) @ self.unit)
        self.rate = max((self.expected_worth - self.due) / (forecast.horizon_s / 3600), 1e-9)

    def usable(self, free: Amounts) -> Amounts:
        """The worth of the expected pods that each node's room (node × resource) holds."""
        if not self.has_value:
            return np.zeros(len(free))
        wanted = self.mean_pod > 0
        pods = (free[:, wanted] / self.mean_pod[wanted]).min(axis=1)
        usable: Amounts = np.maximum(pods - _STRANDED_POD_FRACTION, 0) * (self.mean_pod @ self.unit)
        return usable

    def value_of(self, usable: Amounts | float) -> Amounts:
        """How much of the saving from giving up this room would not last.

        Room is saved only until the trend or a passing rise needs it. The sooner that is, the
        less there is to gain.
        """
        reach = self.rate * self._trend_h
        by_trend = np.minimum(usable, self.due) + _tapering(usable - self.due, reach)
        by_rise = np.minimum.outer(usable, self._rises).mean(axis=-1)
        value_of: Amounts = self._markup * np.maximum(by_trend, by_rise)
        return value_of

    def total_value(self, free: Amounts) -> float:
        return float(self.value_of(self.usable(free).sum()))

    @cached_property
    def _markup(self) -> float:
        """What room for the expected pods costs, over their worth. No type has just their
        proportions, so a part of even the best one stays empty."""
        market = self._market
        usable = self.usable(np.column_stack([market.room(name) for name in self.resources]))
        if self.expected_worth:
            fewest = _REBUY_MIN_PODS * float(self.mean_pod @ self.unit)
            usable = np.minimum(usable, max(self.expected_worth, fewest))
        markups = market.list_price[usable > 0] / usable[usable > 0]
        return (1 + _REBUY_PREMIUM) * float(markups.min()) if len(markups) else 1.0

    def _load(self, expected: Sequence[Expectation]) -> Amounts:
        sums = [sum(e.template.spec.needs[r] * e.count for e in expected) for r in self.resources]
        return np.array(sums, np.float64)


def _tapering(room: Amounts | float, reach: float) -> Amounts:
    """Room of which the first counts in full, and that beyond `reach` not at all."""
    within: Amounts = np.clip(room, 0, reach)
    return within - within**2 / (2 * max(reach, 1e-12))
