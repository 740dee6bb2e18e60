"""Which moves are made, and what they have to be worth."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from joiner.model.frozen import FrozenMap
from joiner.model.labels import ARCH, HOSTNAME, NODE_POOL, ZONE
from joiner.model.pods import PodTerm, Spread
from joiner.model.policy import Search
from joiner.model.pools import NodePool, Reason
from joiner.model.requirements import Operator, Requirement, Selector
from joiner.model.workloads import DisruptionBudget, PodCount, Surge
from tests.disruption.clusters import (
    ALL_AT_ONCE,
    NOW,
    add_node,
    app,
    carry_out,
    cluster,
    evicted,
    launched,
    planned,
    removed,
    setup,
)
from tests.support.builders import replicas, spec
from tests.support.plans import REF

PLAIN = setup()
ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")


def test_an_empty_node_goes_and_a_full_one_stays():
    plan = planned(cluster(PLAIN, ("c6a.xlarge", []), ("c6a.xlarge", app(7))))
    assert removed(plan) == {"n0": Reason.EMPTY}
    assert not plan.launches
    assert plan.cost.after == pytest.approx(plan.cost.before / 2)


def test_the_node_with_fewer_pods_is_deleted_into_the_other():
    plan = planned(cluster(PLAIN, ("c6a.xlarge", app(5)), ("c6a.xlarge", app(2))))
    assert removed(plan) == {"n1": Reason.UNDERUTILIZED}
    assert {each.node for each in plan.placements} == {"n0"}


def test_complementary_nodes_merge_across_families():
    hungry, greedy = app(3, "2500m", "1Gi"), app(3, "100m", "8Gi")
    plan = planned(cluster(PLAIN, ("c6a.2xlarge", hungry), ("m6a.2xlarge", greedy, {})))
    assert plan.cost.after <= 0.346


def test_one_large_node_splits_into_two_smaller():
    plan = planned(cluster(PLAIN, ("c6a.8xlarge", app(17, "1", "1Gi"))))
    assert launched(plan) == ["c6a.4xlarge", "c6a.xlarge"]
    assert len(evicted(plan)) == 17


def test_pods_move_to_another_pools_room():
    other = NodePool(name="other", node_class=REF, budgets=ALL_AT_ONCE)
    snapshot = cluster(setup(other_pools=[other]), ("c6a.xlarge", app(1)))
    add_node(snapshot, "theirs", "c6a.xlarge", app(6), pool="other")
    assert removed(planned(snapshot)) == {"n0": Reason.UNDERUTILIZED}


def test_a_wasteful_node_is_folded_into_the_one_that_a_pending_pod_needs():
    snapshot = cluster(PLAIN, ("c6a.xlarge", app(2, "1")), pending=app(1, "5"))
    plan = planned(snapshot, urgent=True)
    assert (launched(plan), removed(plan)) == (["c6a.2xlarge"], {"n0": Reason.UNDERUTILIZED})
    assert plan.launches[0].wave == 0
    assert plan.placements[0].pod.node_name is None  # the pending pod waits for nobody
    assert not planned(snapshot, urgent=True, folding=False).removals


@pytest.mark.parametrize("age_s", [1, 86_400])
def test_a_saving_of_two_fifths_on_two_small_nodes_is_worth_six_evictions(age_s):
    nodes = [("r6a.large", app(3, "600m", "1Gi", started=NOW - age_s)) for _ in range(2)]
    plan = planned(cluster(setup("r6a", "c6g"), *nodes))
    assert len(evicted(plan)) == 6
    assert plan.cost.after == pytest.approx(0.6 * plan.cost.before, rel=0.02)


@pytest.mark.parametrize(("dial", "moves"), [(0, False), (0.5, False), (1, True)])
def test_a_small_saving_is_taken_only_at_the_top_of_the_dial(dial, moves):
    snapshot = cluster(setup("c6a", "c6i"), ("c6i.2xlarge", app(15)))
    assert bool(planned(snapshot, consolidation=dial).removals) is moves


def test_the_bottom_of_the_dial_still_removes_empty_nodes():
    snapshot = cluster(PLAIN, ("c6a.8xlarge", app(1)), ("c6a.large", []))
    assert removed(planned(snapshot, consolidation=0)) == {"n1": Reason.EMPTY}


@pytest.mark.parametrize(
    "dear",
    [
        {"disruption_cost": 100_000},
        {"pod_spec": spec("500m", "512Mi", priority=100_000)},
        {"moves": 2},
    ],
    ids=["deletion cost", "priority", "earlier moves"],
)
@pytest.mark.parametrize("place", [0, 1])
def test_of_two_equal_nodes_the_one_with_cheaper_evictions_goes(dear, place):
    touched = {"last_pod_event": NOW}
    nodes = [("c6a.xlarge", app(3), touched)]
    nodes.insert(place, ("c6a.xlarge", app(3, **dear), touched))
    assert list(removed(planned(cluster(setup("c6a"), *nodes)))) == [f"n{1 - place}"]


def test_a_rollouts_surge_is_left_to_pass():
    web = replicas("web", 2, spec("500m"))
    snapshot = cluster(PLAIN, ("c6a.2xlarge", web[:1]), ("c6a.2xlarge", web[1:]))
    assert planned(snapshot).removals
    snapshot.surges = (Surge(web[0].owner.key, 1),)
    assert not planned(snapshot).removals


def test_a_move_keeps_a_spread_over_zones_that_it_would_empty():
    spread = spec(spreads=(Spread(ZONE, Selector.of({"app": "web"})),))
    nodes = [
        ("c6a.2xlarge", [pod], {"zone": zone})
        for pod, zone in zip(replicas("web", 3, spread), ZONES, strict=True)
    ]
    plan = planned(cluster(PLAIN, *nodes))
    assert sorted(each.node.zone for each in plan.launches) == list(ZONES)


@pytest.mark.parametrize(("preferences", "nodes"), [(True, 2), (False, 1)])
def test_a_move_does_not_undo_a_preference(preferences, nodes):
    term = PodTerm(HOSTNAME, Selector.of({"app": "web"}), frozenset(["default"]), weight=100)
    web = replicas("web", 2, spec(anti_affinity=(term,)))
    snapshot = cluster(PLAIN, ("c6a.large", web[:1]), ("c6a.large", web[1:]))
    assert (
        2 - len(planned(snapshot, preferences=preferences, spread_replicas=False).removals) == nodes
    )


def test_a_move_does_not_gather_a_workload_while_another_node_suits_it():
    web = replicas("web", 2, spec("500m"))
    full = ("c6a.2xlarge", app(15), {"protected": True})
    snapshot = cluster(PLAIN, ("c6a.large", web[:1]), ("c6a.large", web[1:]), full)
    assert not planned(snapshot).removals


def test_steering_marks_the_nodes_that_the_others_could_do_without():
    nodes = [("c6a.xlarge", app(count)) for count in (6, 1, 6)]
    assert planned(cluster(PLAIN, *nodes), repacking=False).draining == ("n1",)
    assert not planned(cluster(PLAIN, *nodes), steering=False).draining


def test_a_new_node_is_emptied_before_an_old_one_that_is_used_less():
    full = ("c6a.2xlarge", app(15), {"protected": True})
    spare = ("c6a.4xlarge", app(1), {"protected": True})
    old, new = ("c6a.xlarge", app(4)), ("c6a.xlarge", app(6), {"created": NOW - 600})
    use = planned(cluster(PLAIN, old, new, full, spare), repacking=False).use_of_draining
    assert use["n1"] < use["n0"]


def test_a_node_is_steered_while_it_waits_but_not_if_it_is_protected():
    def draining(**fields):
        nodes = [("c6a.xlarge", app(6)), ("c6a.xlarge", app(1), fields), ("c6a.xlarge", app(6))]
        plan = planned(cluster(setup("c6a", consolidate_after_s=300), *nodes))
        assert "n1" not in removed(plan)
        return plan.draining

    assert "n1" in draining(last_pod_event=NOW - 10)
    assert "n1" not in draining(protected=True)


@pytest.mark.parametrize(("may_be_down", "is_steered"), [(1, True), (0, False)])
def test_a_node_is_steered_unless_a_budget_holds_it_for_good(may_be_down, is_steered):
    nodes = [("c6a.xlarge", pods) for pods in (app(6), replicas("db", 1, spec("500m")), app(6))]
    snapshot, most = cluster(PLAIN, *nodes), PodCount(may_be_down)
    snapshot.disruption_budgets = (
        DisruptionBudget("default", "db", Selector.of({"app": "db"}), 0, max_unavailable=most),
    )
    assert ("n1" in planned(snapshot).draining) == is_steered


@pytest.mark.parametrize(("moved", "goes_later"), [(1, True), (3, False)])
def test_a_few_moved_pods_keep_their_new_node_only_for_a_time(moved, goes_later):
    pods = [*app(moved, moves=1, started=NOW - 60), *app(6 - moved)]
    snapshot = cluster(PLAIN, ("c6a.4xlarge", pods))
    plan = planned(snapshot)
    assert not plan.removals
    assert (plan.recheck_at < NOW + 3600) == goes_later
    assert bool(planned(snapshot, now=NOW + 3600).removals) == goes_later


@given(seed=st.integers(0, 10_000), steering=st.booleans())
def test_under_constant_demand_the_fleet_settles_and_no_pod_moves_twice(seed, steering):
    rng, snapshot = Random(seed), cluster(PLAIN)
    for number in range(rng.randint(2, 10)):
        size = rng.choice(["large", "xlarge", "2xlarge"])
        cpu, memory = rng.choice(["100m", "300m", "450m"]), rng.choice(["128Mi", "512Mi"])
        pods = app(rng.randint(0, 4), cpu, memory)
        add_node(snapshot, f"n{number}", f"{rng.choice('cmr')}6a.{size}", pods)
    for hours in range(5):
        before = dict(snapshot.pods), dict(snapshot.nodes)
        plan = planned(snapshot, now=NOW + 3600 * hours, steering=steering)
        assert (snapshot.pods, snapshot.nodes) == before
        assert plan.cost.lower_bound <= plan.cost.after <= plan.cost.before
        assert all(each.pod.moves == 0 for each in plan.placements)
        carry_out(snapshot, plan, NOW + 3600 * hours)
    assert not plan.removals


def test_pods_of_a_node_that_is_going_keep_to_their_planned_node():
    pods = app(3, "1", nominated_node="n2")
    going, new = {"deleting": True}, {"launching": True}
    nodes = ("c6a.2xlarge", pods, going), ("c6a.xlarge", app(5)), ("c6a.xlarge", [], new)
    snapshot = cluster(PLAIN, *nodes)
    snapshot.put_node(replace(snapshot.nodes["n1"], protected=True))
    plan = planned(snapshot)
    assert not plan.launches
    assert [each.node for each in plan.placements] == ["n2"] * 3


def test_a_type_that_no_image_boots_on_is_no_replacement():
    x86 = ((Requirement(ARCH, Operator.IN, ("amd64",)),),)
    snapshot = cluster(setup("c6a", "c6g"), ("c6a.4xlarge", app(1)))
    assert launched(planned(snapshot)) == ["c6g.medium"]
    classes = FrozenMap({REF: replace(snapshot.setup.node_classes[REF], images=x86)})
    snapshot.setup = replace(snapshot.setup, node_classes=classes)
    assert launched(planned(snapshot)) == ["c6a.large"]


@pytest.mark.parametrize("search", Search)
@pytest.mark.parametrize("own_pools", [True, False])
def test_moves_that_keep_failing_do_not_hold_up_a_smaller_saving(own_pools, search):
    """By their sizes the teams' nodes could be merged, but each pod must be alone on its node."""
    teams = [NodePool(name=f"team{n}", node_class=REF, budgets=ALL_AT_ONCE) for n in range(8)]
    snapshot = cluster(setup("c6a", other_pools=teams))
    alone = (PodTerm(HOSTNAME, Selector.of({}), frozenset(["default"])),)
    for team in teams:
        pool = team.name if own_pools else "default"
        pod_spec = spec("100m", node_selector={NODE_POOL: pool}, anti_affinity=alone)
        for pod in replicas(team.name, 2, pod_spec):
            add_node(snapshot, pod.key, "c6a.large", [pod], pool=pool)
    for name in "ab":
        pods = app(1, pod_spec=spec("800m", node_selector={NODE_POOL: "default"}))
        add_node(snapshot, name, "c6a.large", pods)
    plan = planned(snapshot, search=search)
    assert removed(plan).keys() <= {"a", "b"}
    assert plan.cost.before - plan.cost.after == pytest.approx(0.0765)
