"""Manifests laid over a dump, a lost zone, the peak, and what is said of the totals."""

import random
from collections import Counter
from copy import deepcopy

import pytest

import joiner as library
from joiner.model.resources import CPU
from joiner.model.wording import with_article
from tests.plan.objects import (
    ZONE,
    daemon,
    mounting,
    node,
    pool,
    prose,
    running,
    volume,
    workload,
)
from tests.support.shared import ROOT

CASES = ROOT / "tests" / "cases"
NOW = "2026-09-12T00:00:00Z"


def replica(name, node_name, *size, revision="old", **fields):
    made = running(f"app-{revision}", node_name, *size, **fields)
    made["metadata"] |= {"name": name, "labels": {"app": "app", "pod-template-hash": revision}}
    return made


def stored(made):
    return made | {"metadata": made["metadata"] | {"uid": "1"}}


def dump(replicas=4):
    pods = [replica(f"app-old-{n}", "ab"[n % 2]) for n in range(replicas)]
    return [pool(), node("a"), node("b", "us-east-1b"), stored(workload("app", replicas)), *pods]


def hpa(least, most):
    target = {"kind": "Deployment", "name": "app"}
    spec = {"scaleTargetRef": target, "minReplicas": least, "maxReplicas": most}
    kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
    return kind | {"metadata": {"name": "app"}, "spec": spec}


def millis(result):
    pods = result.snapshot.pods.values()
    return Counter(pod.spec.requests[CPU] for pod in pods if pod.is_movable)


def test_a_manifest_with_larger_requests_is_rolled_out():
    files = [CASES / "replicas-in-three-zones.yaml", CASES / "api-four-times-larger.yaml"]
    result = library.plan(files, now=NOW)
    assert millis(result) == {4000: 18}
    assert len(result.placements) == 18
    assert result.launches


@pytest.mark.parametrize("seed", range(12))
def test_after_a_rollout_there_are_as_many_pods_as_replicas_whatever_was_under_way(planned, seed):
    rng = random.Random(seed)
    old, surge, replicas = rng.randint(1, 6), rng.randint(0, 2), rng.randint(0, 8)
    cluster = dump(old) + [replica(f"n{n}", "a", "600m", revision="new") for n in range(surge)]
    assert millis(planned(cluster)).total() == old + surge
    result = planned(cluster, [workload("app", replicas, "600m")])
    assert millis(result) == +Counter({600: replicas})


def test_applying_what_the_cluster_has_changes_nothing(planned):
    cluster = [*dump(), replica("resized", "a", "700m")]
    assert planned(cluster, [workload("app", 4)]).snapshot.pods == planned(cluster).snapshot.pods


def test_a_manifest_over_the_cluster_is_no_duplicate_but_one_under_it_is(planned):
    def said(*files):
        notices = planned(*files).notices
        return [each.level for each in notices if "Deployment default/app" in each.message]

    assert said(dump(), [workload("app", 5)]) == ["info"]
    assert said([workload("app", 5)], dump()) == ["warning"]


def test_a_new_constraint_moves_the_pods_even_if_the_dump_lacks_the_deployment(planned):
    cluster = [each for each in dump() if each["kind"] != "Deployment"]
    result = planned(cluster, [workload("app", 4, nodeSelector={ZONE: "us-east-1c"})])
    assert len(result.placements) == 4
    assert {each.node.zone for each in result.launches} == {"us-east-1c"}


def test_fewer_replicas_end_pods_unless_an_autoscaler_sets_their_number(planned):
    assert millis(planned(dump(), [workload("app", 1)])) == {500: 1}
    assert millis(planned([*dump(), hpa(2, 9)], [workload("app", 1, "1")])) == {1000: 4}


def test_a_rollout_keeps_injected_containers_and_drops_those_that_the_manifest_removes(planned):
    cluster = deepcopy(dump(1))
    logs, vault = ({"name": n, "resources": {"requests": {"cpu": "50m"}}} for n in ("logs", "v"))
    cluster[3]["spec"]["template"]["spec"]["containers"] += [logs]
    cluster[4]["spec"]["containers"] += [logs, vault]
    assert millis(planned(cluster, [workload("app", 1)])) == {550: 1}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({}, {1000: 2}),
        ({"type": "OnDelete"}, {500: 2}),
        ({"rollingUpdate": {"partition": 1}}, {500: 1, 1000: 1}),
    ],
)
def test_a_stateful_set_follows_its_update_strategy(planned, strategy, expected):
    pods = [running(f"db-{n}", "a") for n in range(3)]
    for each in pods:
        each["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": "db"}]
    manifest = workload("db", 2, "1", kind="StatefulSet")
    manifest["spec"]["updateStrategy"] = strategy
    assert millis(planned([pool(), node("a"), *pods], [manifest])) == expected


def test_a_larger_daemon_set_replaces_the_nodes_that_lack_room_for_it(planned):
    agent = running("agent-a", "a", "100m")
    agent["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "agent"}]
    cluster = [pool(), node("a"), agent, stored(daemon("agent", "100m")), running("x", "a", "3")]
    assert [each.reason for each in planned(cluster, [daemon("agent", "2")]).removals] == [
        "Drifted"
    ]


def test_a_node_group_is_not_called_the_cheapest_fleet_and_from_scratch_shows_the_saving(joiner):
    outcome = joiner("plan", "-f", CASES / "managed-node-group.yaml")
    assert "no fleet" not in outcome.out
    assert "takes 6 nodes as fixed" in outcome.out
    assert "not joiner's to change" in outcome.err

    result = library.plan(CASES / "managed-node-group.yaml", from_scratch=True)
    data, cost = result.to_dict(), result.cost
    assert cost.after < cost.before / 2.5
    assert data["karpenterModel"]["pending"] == 0
    assert cost.lower_bound <= data["karpenterModel"]["cost"] < cost.before
    error = 0.06 * cost.before + 0.5 * cost.after  # from on-demand estimates to spot ones
    assert data["savingRange"]["least"] == pytest.approx(cost.before - cost.after - error)
    assert "6 nodes, $" in result.to_html()


def test_a_lost_zone_names_the_pods_and_budgets_that_it_costs(joiner, given):
    bare = running("bare", "a")
    del bare["metadata"]["ownerReferences"]
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "app"}}
    budget["spec"] = {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "app"}}}
    cluster = [*dump(), bare, budget, running("big", "b", "2500m"), *volume("data", "us-east-1a")]
    arguments = given(*cluster, running("db", "a", volumes=mounting("data")))
    outcome = joiner("plan", *arguments, "--lose-zone", "us-east-1a", "-o", "json")
    result = outcome.json
    assert outcome.status == 1
    assert {each["pod"]: each["reason"] for each in result["unschedulable"]} == {
        "default/bare": "no controller replaces it",
        "default/db": "the volume of its claim default/data can be reached only in us-east-1a",
    }
    assert result["lostZone"]["brokenBudgets"] == [
        {"budget": "default/app", "allowed": 1, "lost": 2, "recovers": True}
    ]
    assert result["launch"]
    assert not any("us-east-1a" in each["zones"] for each in result["launch"])
    assert (result["cost"]["before"], result["remove"]) == (pytest.approx(2 * 0.153), [])
    table = prose(joiner("plan", *arguments, "--lose-zone", "us-east-1a").out)
    assert "default/app is broken until its pods are back" in table


def test_a_lost_zones_nodes_are_not_shown_as_a_saving(joiner, given):
    table = prose(joiner("plan", *given(*dump()), "--lose-zone", "us-east-1a").out)
    assert "Planned 1 " in table
    assert "% less" not in table


def test_an_unknown_zone_is_an_error(planned):
    with pytest.raises(library.InputError, match="must be one of us-east-1a, us-east-1b"):
        planned(dump(), lose_zone="us-east-1")


@pytest.mark.parametrize(("limit", "suffices"), [(12, False), (100, True)])
def test_the_peak_says_whether_the_limits_suffice(planned, limit, suffices):
    result = planned([pool(limits={"cpu": limit}), *dump()[1:], hpa(2, 40)], at_peak=True)
    peak = result.to_dict()["peak"]
    assert millis(result) == {500: 40}
    assert peak["limitsSuffice"] == result.ok == suffices
    assert peak["heldBack"] == len(result.unschedulable)
    assert 20 < int(peak["limits"][0]["needed"]) < 40


def test_a_peak_without_any_autoscaler_gets_a_warning(planned):
    def warns(objects):
        return any("adds no pod" in each.message for each in planned(objects, at_peak=True).notices)

    assert warns(dump())
    assert not warns([*dump(), hpa(2, 5)])


def test_an_instance_type_gets_the_article_that_is_spoken():
    spoken = ["an m6a.large", "a c6a.large", "an r7g.large", "an inf2.xlarge", "a standard.large"]
    assert [with_article(each.split()[1]) for each in spoken] == spoken
