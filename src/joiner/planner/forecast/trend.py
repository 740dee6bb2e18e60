"""Expects pods from each workload's recent arrivals and departures, as far as that has worked.

A trend says that the net growth of the recent past goes on. Several run side by side, with short
and long memories. Each forecast is later compared with what happened. The trend with the best score
is used, scaled by how much of its forecasts came true: in full for a steady ramp, and not at all
for noise. Demand is measured in `relative_size`.
"""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from joiner.disruption.simulate import relative_size
from joiner.model.forecast import Forecast
from joiner.model.pods import Pod
from joiner.model.tuning import Tuning
from joiner.model.workloads import Expectation
from joiner.planner.forecast.departures import MEMORY_S, Departures
from joiner.planner.forecast.savings import SavingsRecord
from joiner.planner.offerings.masks import Amounts

_START_S = 15.0  # pods that arrive this soon are the initial load, and no trend
_YOUNG_S = 3600.0  # the shortest trend is used only while the history is shorter than this
_SCORED_EVERY_S = 30.0  # a forecast is kept this often, to be compared with the outcome
_SCORE_MEMORY_S = 6 * 3600.0  # for which those comparisons count
_HORIZON_S = 2.5 * 3600.0  # the furthest that a trend is extended
_MAX_LIFETIME_S = 1.5 * 86_400.0  # of new pods
# A forecast reaches at most history × (1 + history ÷ this) ahead, so a short history counts little.
_REACH_GROWTH_S = 1800.0
_MAX_OWNERS = 40  # to which the expected pods belong
_RISE_SPAN_S = 3600.0  # demand may rise as it has over spans of this length
_STEPS = 8  # samples in each span of `_Rises`
_QUANTILES = (np.arange(16) + 0.5) / 16
_GRAIN_S = 10.0  # changes of demand that are closer together are kept as one


class _Trend:
    def __init__(self, memory_s: float, scored_after_s: float = 1200.0) -> None:
        """Each forecast is compared with the outcome `scored_after_s` later."""
        self._memory_s, self._scored_after_s = memory_s, scored_after_s
        self._level = 0.0
        self._growth = self._span_s = 0.0  # both fade with the memory
        self._open: deque[tuple[float, float, float]] = deque()  # time, level and forecast rate
        self._agreement = self._squares = 0.0  # sums of forecast × outcome, and of forecast²

    @property
    def rate(self) -> float:
        return self._growth / max(self._span_s, _SCORED_EVERY_S)

    @property
    def trust(self) -> float:
        return min(max(self._agreement / self._squares, 0.0), 1.0) if self._squares else 0.0

    @property
    def skill(self) -> float:
        """By how much it has cut the squared error of expecting nothing."""
        return self.trust * (2 * self._agreement - self.trust * self._squares)

    def add(self, amount: float) -> None:
        self._level += amount
        self._growth += amount

    def advance(self, elapsed_s: float, now: float) -> None:
        fade = math.exp(-elapsed_s / self._memory_s)
        forget = math.exp(-elapsed_s / _SCORE_MEMORY_S)
        self._growth *= fade
        self._span_s = self._span_s * fade + self._memory_s * (1 - fade)
        self._agreement *= forget
        self._squares *= forget
        while self._open and now - self._open[0][0] >= self._scored_after_s:
            time, then, rate = self._open.popleft()
            self._agreement += rate * (self._level - then) / (now - time)
            self._squares += rate * rate
        if not self._open or now - self._open[-1][0] >= _SCORED_EVERY_S:
            self._open.append((now, self._level, self.rate))


class _Rises:
    """How far demand has risen over its trend, from each moment of the recent past."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()
        self._levels: deque[float] = deque()

    def add(self, level: float, now: float) -> None:
        if self._times and now - self._times[-1] < _GRAIN_S:
            self._levels[-1] = level
        else:
            self._times.append(now)
            self._levels.append(level)
        while len(self._times) > 1 and self._times[1] < now - MEMORY_S:
            self._times.popleft()
            self._levels.popleft()

    def ahead(self, now: float, rate: float) -> Amounts:
        """Quantiles of the highest rise so far, at a moment of the coming span, if demand strays
        from a trend of this `rate` as it strayed from its mean course in earlier spans."""
        history_s = min(now - self._times[0], MEMORY_S) if self._times else 0.0
        step_s = min(history_s / 2, _RISE_SPAN_S) / _STEPS
        if step_s < _GRAIN_S:
            return np.zeros(0)
        moments = (now - np.arange(0, history_s, step_s))[::-1]
        levels = np.array(self._levels)[np.searchsorted(self._times, moments, "right") - 1]
        spans = np.lib.stride_tricks.sliding_window_view(levels, _STEPS + 1)
        paths = spans[:, 1:] - spans[:, :1]
        paths += rate * step_s * np.arange(1, _STEPS + 1) - np.median(paths, axis=0)
        highest = np.sort(np.maximum.accumulate(paths, axis=1), axis=None)
        ahead: Amounts = np.maximum(highest[(_QUANTILES * len(highest)).astype(int)], 0)
        return ahead


class _Owner(Struct):
    template: Pod
    arrivals: float  # as of `time`
    time: float


class Forecaster:
    """Told of real arrivals and departures, not of evictions and their replacements."""

    def __init__(self, present: Iterable[Pod] = (), constants: Tuning | None = None) -> None:
        """`present` is read again now and then, so it should be a view of the cluster's pods."""
        constants = constants or Tuning()
        self._new_pod_lifetime = constants.forecast.new_pod_lifetime
        self._cost_model = constants.eviction
        self.savings = SavingsRecord(constants.eviction.horizon_h * 3600)
        self._trends = [_Trend(300.0, scored_after_s=90.0), _Trend(1800.0), _Trend(3 * 3600.0)]
        self._departures = _Trend(MEMORY_S)
        self._rises = _Rises()
        self._leaving = Departures(present)
        self._owners: dict[str, _Owner] = {}  # the latest to have grown comes last
        self._first = self._time = math.inf
        self._level = sum(relative_size(pod.spec) for pod in present if pod.is_movable)

    def arrived(self, pod: Pod, now: float) -> None:
        self._change(relative_size(pod.spec), now)
        key = pod.owner.key if pod.owner else pod.key
        known = self._owners.pop(key, None)
        self._owners[key] = _Owner(pod, 1 + (self._recent(known, now) if known else 0), now)
        if len(self._owners) > 4 * _MAX_OWNERS:
            del self._owners[next(iter(self._owners))]

    def departed(self, pod: Pod, now: float) -> None:
        self._change(-relative_size(pod.spec), now)
        self._departures.add(relative_size(pod.spec))
        self._leaving.departed(pod, now)
        self.savings.departed(pod, now)

    def top_owners(self, now: float, most: int) -> list[Pod]:
        """A pod of each of the workloads that have lately added most."""
        return [each.template for each in self._busiest(now)[:most]]

    def forecast(self, now: float) -> Forecast:
        self._advance(now)
        self._leaving.advance(now)
        self.savings.advance(now)
        history_s, level = max(now - self._first, _SCORED_EVERY_S), max(self._level, 1.0)
        trends = self._trends if history_s < _YOUNG_S else self._trends[1:]
        trend = max(trends, key=lambda each: each.skill)
        rate = trend.rate * trend.trust
        saving_h = self._saving_horizon_h(growth_per_h := rate * 3600 / level)
        reach_s = history_s * (1 + history_s / _REACH_GROWTH_S)
        horizon_s = min(_HORIZON_S, reach_s)
        turnover_s = self._new_pod_lifetime * self._level / max(self._departures.rate, 1e-9)
        return Forecast(
            expected=self._as_pods(rate * horizon_s, now) if rate > 0 else (),
            growth_per_h=growth_per_h,
            horizon_s=horizon_s,
            lifetime_s=min(turnover_s, reach_s, _MAX_LIFETIME_S),
            staying=self._leaving.staying(saving_h),
            turnover=self._leaving.turnover,
            saving_horizon_s=saving_h * 3600,
            rises=tuple((self._rises.ahead(now, rate) / level).tolist()),
        )

    def _saving_horizon_h(self, growth_per_h: float) -> float:
        """How long a move holds until a better one comes up, corrected by how earlier ones did.
        It is at most the time in which the trend would double demand, or bring it to zero."""
        still_h, busy_h = self._cost_model.horizon_h, self._cost_model.busy_horizon_h
        horizon_h = busy_h + (still_h - busy_h) * self._leaving.stillness
        horizon_h = min(horizon_h, 1 / max(abs(growth_per_h), 1e-9))
        self.savings.horizon_s = horizon_h * 3600
        return horizon_h * self.savings.trust

    def _as_pods(self, growth: float, now: float) -> tuple[Expectation, ...]:
        """So much demand, in the proportions in which workloads have lately added pods."""
        owners = self._busiest(now)[:_MAX_OWNERS]
        recent = sum(self._recent(each, now) * relative_size(each.template.spec) for each in owners)
        expected, remainder = [], 0.5
        for each in owners:
            count, remainder = divmod(
                remainder + self._recent(each, now) * growth / max(recent, 1e-9), 1
            )
            if count:
                expected.append(Expectation(each.template, int(count), "trend"))
        return tuple(expected)

    def _recent(self, owner: _Owner, now: float) -> float:
        return owner.arrivals * math.exp(-(now - owner.time) / MEMORY_S)

    def _busiest(self, now: float) -> list[_Owner]:
        return sorted(self._owners.values(), key=lambda each: -self._recent(each, now))

    def _change(self, amount: float, now: float) -> None:
        self._first, self._time = min(self._first, now), min(self._time, now)
        self._advance(now)
        self._level += amount
        self._rises.add(self._level, now)
        if now > self._first + _START_S:
            for trend in self._trends:
                trend.add(amount)

    def _advance(self, now: float) -> None:
        if now > self._time:
            for trend in (*self._trends, self._departures):
                trend.advance(now - self._time, now)
            self._time = now
