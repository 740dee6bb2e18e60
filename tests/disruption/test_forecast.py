"""Expected pods: when they are believed, and what they change."""

from random import Random
from statistics import fmean

import pytest
from msgspec.structs import replace

from joiner.model.forecast import Forecast
from joiner.model.workloads import Expectation
from joiner.planner.forecast.trend import Forecaster
from tests.disruption.clusters import NOW, app, cluster, launched, planned, removed, setup
from tests.support.builders import replicas, spec

PLAIN = setup("c6a", daemons=[("300m", "512Mi")])
[WEB] = replicas("web", 1, spec("1", "1Gi"))
GROWTH = Forecast((Expectation(WEB, 60, "trend"),), horizon_s=3 * 3600, lifetime_s=7 * 86_400)


def expected(forecaster, now):
    return sum(each.count for each in forecaster.forecast(now).expected)


def test_a_steady_ramp_earns_trust_and_loses_it_when_it_ends():
    forecaster = Forecaster()
    for minute in range(0, 360, 3):
        forecaster.arrived(WEB, minute * 60.0)
        if minute == 3:
            assert expected(forecaster, minute * 60.0) == 0
    forecast = forecaster.forecast(360 * 60.0)
    per_hour = expected(forecaster, 360 * 60.0) / (forecast.horizon_s / 3600)
    assert per_hour == pytest.approx(20, rel=0.2)
    assert expected(forecaster, 24 * 3600.0) == 0


def test_bursts_that_pass_earn_none():
    forecaster = Forecaster()
    for hour in range(12):
        for _ in range(20):
            forecaster.arrived(WEB, hour * 3600.0)
        believed = expected(forecaster, hour * 3600.0)
        for _ in range(20):
            forecaster.departed(WEB, hour * 3600.0 + 600)
    assert believed == 0


def test_neither_the_pods_at_the_start_nor_their_first_seconds_are_growth():
    forecaster = Forecaster([WEB] * 500)
    for index in range(500):
        forecaster.arrived(WEB, index / 100)
    for second in range(30, 630, 6):
        forecaster.arrived(WEB, second)
    assert forecaster.forecast(630).growth_per_h == pytest.approx(600 / 1100, rel=0.15)


def test_demand_that_comes_and_goes_is_expected_to_rise_and_after_a_single_burst_hardly():
    varying, steady = Forecaster([WEB] * 90), Forecaster([WEB] * 90)
    for minute in range(0, 240, 20):
        for _ in range(10):
            (varying.departed if minute % 40 else varying.arrived)(WEB, minute * 60.0)
            if minute in (0, 200):
                steady.arrived(WEB, minute * 60.0)
    assert fmean(varying.forecast(239 * 60.0).rises) > 3 / 90
    assert fmean(steady.forecast(239 * 60.0).rises) < 1.5 / 90


def test_young_pods_are_expected_to_leave_only_once_many_have():
    rng, forecaster = Random(0), Forecaster()
    assert set(forecaster.forecast(0).staying) == {1.0}
    for step in range(1, 300):
        [pod] = app(1, created=step * 300.0)
        forecaster.arrived(pod, step * 300.0)
        if rng.random() < 0.7:
            forecaster.departed(pod, step * 300.0 + 200)
    new, *_, old = forecaster.forecast(300 * 300.0).staying
    assert new < 0.5 < 0.95 < old


def test_a_forecast_enlarges_a_launch_but_never_causes_one():
    waiting = cluster(PLAIN, pending=[WEB])
    assert launched(planned(waiting)) == ["c6a.large"]
    assert launched(planned(waiting, GROWTH, forecasting=False)) == ["c6a.large"]
    [larger] = planned(waiting, GROWTH).launches
    assert larger.node.capacity["cpu"] >= 16_000
    assert not planned(cluster(PLAIN, ("c6a.large", [WEB])), GROWTH).launches


def test_room_for_expected_pods_is_not_given_to_another_nodes_pods():
    snapshot = cluster(PLAIN, ("c6a.xlarge", app(2, "1")), pending=app(1, "5"))
    assert planned(snapshot, urgent=True).removals
    assert not planned(snapshot, GROWTH, urgent=True).removals


@pytest.mark.parametrize("change", [Forecaster.arrived, Forecaster.departed])
def test_no_saving_is_counted_for_long_while_demand_changes_fast(change):
    forecaster = Forecaster([WEB] * 300)
    for second in range(30, 1200, 6):
        change(forecaster, WEB, second)
    assert forecaster.forecast(1200).saving_horizon_s < 3600


def test_room_bought_ahead_is_not_torn_down():
    snapshot = cluster(PLAIN, ("c6a.8xlarge", [WEB]))
    assert planned(snapshot).removals
    assert not planned(snapshot, GROWTH).removals


def test_room_bought_ahead_stays_even_if_no_type_has_the_pods_proportions():
    [hungry] = replicas("hungry", 1, spec("1", "2600Mi"))
    growth = replace(GROWTH, expected=(Expectation(hungry, 60, "trend"),))
    [bought] = launched(planned(cluster(PLAIN, pending=[hungry]), growth))
    assert not planned(cluster(PLAIN, (bought, [hungry])), growth).removals


def test_an_autoscalers_desired_replicas_size_the_launch():
    snapshot = cluster(PLAIN, pending=[WEB])
    snapshot.scaling = (Expectation(WEB, 14, "HorizontalPodAutoscaler default/web"),)
    plan = planned(snapshot)
    assert launched(plan) == ["c6a.4xlarge"]
    # Fifteen pods on a c6a.large each would cost 15 × 0.0765, against 0.612.
    reason = "it also has room for expected pods, for 47% less than on smaller nodes"
    assert plan.launches[0].reason == reason


def test_a_buffer_launches_and_keeps_room_without_showing_as_pods():
    buffer = (Expectation(WEB, 3, "CapacityBuffer default/spare"),)
    empty = cluster(PLAIN)
    empty.buffers = buffer
    plan = planned(empty)
    assert (launched(plan), plan.placements) == (["c6a.xlarge"], ())
    spare = cluster(PLAIN, ("c6a.xlarge", []), ("c6a.xlarge", []))
    spare.buffers = buffer
    assert len(removed(planned(spare, now=NOW))) == 1
