"""Faults that once broke a promise, each in the smallest run that shows it."""

import pytest
from msgspec.structs import replace

from joiner.disruption.evictions import Availability, Evictions, with_room
from joiner.disruption.replicas import ReplicaRules
from joiner.model.labels import ZONE
from joiner.model.policy import Policy
from joiner.model.pools import Budget
from joiner.model.snapshot import Snapshot
from joiner.model.taints import Toleration
from joiner.model.workloads import PodCount
from tests.faults.checker import violations
from tests.faults.clusters import layout, setup_of, workload
from tests.faults.run import Run
from tests.support.builders import node, pod, replicas, spec


def times(record, what):
    return [each.state.time for each in record.moments if each.what == what]


def test_a_wait_shows_its_reason_although_nothing_else_happens():
    run = Run(layout(["small"], workload("web", 4)), consolidation=0)
    run.at(50, "never_ready", 1500, "web").at(100, "drift", 0).at(300, "pause", 1500)
    record = run.finish()
    assert run.world.effects["Stopped"] == run.world.effects["Overdue"] == 1
    assert violations(record) == []


def test_requests_that_time_out_do_not_halt_a_workload_whose_pods_all_run():
    run = Run(layout(["small"], workload("web", 1)))
    run.at(50, "refuse_all", 1500).at(50, "lose_replies", 1500).at(100, "drift", 0)
    record = run.finish()
    assert run.world.effects["Stopped"] >= 1
    assert run.world.effects["Overdue"] == 0
    assert violations(record) == []


def test_a_refusal_does_not_settle_whether_an_earlier_request_was_carried_out():
    web = workload("web", 2, spec("500m", termination_grace_s=1), startup_s=90)
    run = Run(layout(["small"], web))
    run.at(100, "lag", 600, 50).at(100, "lose_replies", 600).at(200, "drift", 0)
    record = run.finish()
    assert run.world.effects["lost replies"] >= 2
    assert violations(record) == []


def moving_to_an_empty_node():
    """The pod that is to replace the evicted one is long in coming."""
    web = workload("web", 1, spec("1500m", termination_grace_s=1))
    run = Run(layout(["small", "small"], web, workload("batch", 1, spec("1500m"))))
    run.at(50, "missing_pods", 1500, "web").at(100, "scale", 0, "batch", 0)
    return run.at(100, "drift_node", "web")


def test_room_on_a_node_that_was_there_before_is_kept_over_a_restart():
    record = moving_to_an_empty_node().at(150, "crash", 0, "now").finish()
    assert violations(record) == []
    assert times(record, "launch") == []


def test_a_template_that_outgrows_the_pool_while_replacements_boot_stops_the_drain():
    run = Run(layout(["small"], workload("db", 2, kind="StatefulSet")))
    run.at(100, "drift", 0).at(140, "outgrow", 600, "db")
    record = run.finish()
    assert run.world.effects["Undone"] >= 1
    assert violations(record) == []


def test_a_plan_keeps_a_drifted_node_that_it_sends_a_tolerant_pod_to():
    agents = workload("agent", 6, spec("800m", tolerations=(Toleration(),)))
    sizes, one = [*["small"] * 4, "large"], (Budget(1, percent=False),)
    run = Run(layout(sizes, agents, workload("web", 4), budgets=one), consolidation=0)
    record = run.at(100, "drift", 0).finish()
    assert run.world.effects["Drained"] >= 4
    assert violations(record) == []


def test_no_node_is_bought_for_a_tolerant_pod_that_is_as_likely_to_return_to_its_own():
    """Beside its terminating predecessor, it would fill its node as much as a new small one."""
    agent = workload("agent", 1, spec("800m", tolerations=(Toleration(),)))
    record = Run(layout(["medium"], agent), consolidation=1).finish()
    assert times(record, "launch") == []


def test_a_scale_out_does_not_hide_a_pod_whose_eviction_was_in_doubt_meanwhile():
    web = workload("web", 1, spec("500m", termination_grace_s=1), startup_s=90)
    run = Run(layout(["small"], web), consolidation=0).at(100, "drift", 0)
    run.at(50, "refuse_all", 400).at(50, "lose_replies", 400).at(200, "scale", 0, "web", 2)
    assert violations(run.finish()) == []


def test_an_older_pod_that_becomes_ready_does_not_pass_for_a_detached_pods_successor():
    web = workload("web", 1, spec("1500m"), startup_s=200, surges=True)
    run = Run(layout(["small", "small"], web), consolidation=0)
    run.at(300, "drift_node", "web").at(290, "scale", 0, "web", 2)
    assert violations(run.finish()) == []


def test_a_new_plan_replaces_the_order_of_a_wave_that_was_undone():
    small, large = replicas("web", 2)
    snapshot, evictions = Snapshot(setup_of([]), pods=[small, large]), Evictions()
    evictions.expect(snapshot, [small.key, large.key])
    evictions.expect(snapshot, [large.key, small.key])
    assert evictions.in_order([small, large]) == [large, small]


def test_a_refused_request_on_another_node_does_not_prolong_a_stalled_drain():
    run = Run(layout(["large"] * 2, workload("web", 8, pdb=(None, PodCount(8)))), consolidation=0)
    run.at(50, "refuse_all", 1500).at(100, "drift_node", "web")
    assert violations(run.at(550, "drift", 0).finish()) == []


def test_restarts_before_and_after_a_last_replicas_eviction_do_not_give_its_room_away():
    """With no pod left, nothing shows what the missing one needs."""
    run = Run(layout(["small", "small"], workload("web", 1), workload("api", 1)), consolidation=0)
    run.at(50, "missing_pods", 500, "web").at(50, "crash", 0, "taint").at(100, "drift_node", "web")
    record = run.at(200, "crash", 0, "now").at(300, "scale", 0, "api", 0).finish()
    assert run.world.effects["crash"] == 2
    assert violations(record) == []


def test_a_lost_pods_replacement_does_not_pass_for_a_detached_pods_successor():
    """Of two replicas, one is detached and the other is lost before either has a replacement."""
    first, second = replicas("web", 2, node_name="n", ready=True)
    owner = first.owner.key
    detached = pod("web-old", node_name="n", ready=True, detached_from=owner)
    snapshot = Snapshot(setup_of([]), [node("n")], [detached, first])
    snapshot.desired_replicas = {owner: 2}
    wait = Availability(snapshot, [], Evictions()).grant(detached)
    assert wait == "the replacement of default/web-old to be Ready"
    snapshot.put_pod(second)
    assert Availability(snapshot, [], Evictions()).grant(detached) is None


@pytest.mark.parametrize("launching", [True, False])
def test_a_saving_evicts_no_tolerant_pod_whose_only_room_is_on_a_launching_node(launching):
    pods = replicas("agent", 1, spec("3", tolerations=(Toleration(),)), node_name="old")
    nodes = [node("old"), node("new", "16", "64Gi", launching=launching)]
    snapshot, policy = Snapshot(setup_of([]), nodes, pods), Policy()
    rules = ReplicaRules(snapshot, policy)
    going, stuck = with_room(snapshot, policy.scoring, [], [], rules, {"old"}, pods, pods)
    why = [each for _, each in stuck]
    refused = [], ["default/agent-0 would find no other node"]
    assert (going, why) == (refused if launching else (pods, []))


def test_a_workload_that_was_in_one_zone_may_move_to_another_pod_by_pod():
    """Half way it is in two zones, and its last pod would seem to gather it."""
    web = replicas("web", 2, node_name="old")
    nodes = [node("old", zone="a"), node("new", zone="b")]
    snapshot, policy = Snapshot(setup_of([]), nodes, web), Policy()
    earlier = ReplicaRules(snapshot, policy).allowances(web)
    snapshot.put_pod(replace(web[0], node_name="new"))

    def going(rules):
        return with_room(snapshot, policy.scoring, [], [], rules, {"old"}, web[1:], web[1:])[0]

    assert going(ReplicaRules(snapshot, policy, earlier=earlier)) == web[1:]
    assert going(ReplicaRules(snapshot, policy)) == []


def test_a_pod_waits_for_an_earlier_one_whose_only_room_it_would_take():
    (held,) = replicas("db", 1, spec("2", node_selector={ZONE: "a"}), node_name="old")
    (free,) = replicas("web", 1, spec("3"), node_name="old")
    nodes = [node("old", "8", zone="a"), node("a", "4.5", zone="a"), node("b", "4", zone="b")]
    snapshot, policy = Snapshot(setup_of([]), nodes, [held, free]), Policy()
    rules, planned = ReplicaRules(snapshot, policy), [held, free]
    assert with_room(snapshot, policy.scoring, [], [], rules, (), planned, [free]) == ([], [])
    assert with_room(snapshot, policy.scoring, [], [], rules, (), planned, planned) == (planned, [])


def test_a_launch_that_is_never_made_does_not_decide_where_a_tolerant_pod_goes():
    """One more node changes the spread's scores, so that the pod would seem to leave its own."""
    agents = workload("agent", 8, spec("800m", tolerations=(Toleration(),)))
    run = Run(layout(["small", "medium"], agents), consolidation=0)
    record = run.at(100, "drift", 0).finish()
    assert violations(record) == []
