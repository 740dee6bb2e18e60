"""Which pods get a deletion cost, and what no scale-in can then do."""

import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from joiner.model.labels import ZONE
from joiner.model.pods import PodTerm, Spread
from joiner.model.policy import Policy
from joiner.model.requirements import Selector
from joiner.model.snapshot import Setup, Snapshot
from joiner.planner.steering import MAX_WRITES, PERIOD_S, DeletionCosts
from tests.support.builders import node, replicas, spec

WEB = Selector.of({"app": "web"})


def cluster(counts, pod_spec=None, zones=None, **fields):
    """`counts` says how many of web's replicas each node has."""
    pods = []
    for name, count in counts.items():
        pods += replicas("web", count, pod_spec, start=len(pods), node_name=name, **fields)
    nodes = [node(name, zone=(zones or {}).get(name, "a")) for name in counts]
    return Snapshot(Setup(), nodes, pods)


def write(snapshot, draining, costs=None, now=0.0, **more):
    """`draining` is the nodes' names, or a dict of their use."""
    use = draining if isinstance(draining, dict) else dict.fromkeys(draining, 0.5)
    writes = (costs or DeletionCosts(Policy())).writes(snapshot, use, now, **more)
    for pod, cost in writes:
        snapshot.put_pod(replace(pod, steering_cost=cost))
    return writes


def marked(snapshot):
    return Counter(pod.node_name for pod in snapshot.pods.values() if pod.steering_cost)


def test_the_pods_of_the_least_used_draining_node_cost_least():
    snapshot = cluster({"full": 3, "low": 1, "stays": 2, "too": 2})
    costs = {pod.node_name: cost for pod, cost in write(snapshot, {"full": 1.1, "low": 0.2})}
    assert marked(snapshot) == {"full": 3, "low": 1}
    assert costs["low"] < costs["full"] < 0


def test_a_cost_is_written_again_only_after_a_change_of_use_that_matters():
    snapshot = cluster({"a": 1, "b": 2, "c": 2})
    assert [cost for _, cost in write(snapshot, {"a": 0.5})] == [-50]
    assert write(snapshot, {"a": 0.47}) == []
    assert [cost for _, cost in write(snapshot, {"a": 0.46})] == [-54]


def test_the_costs_go_when_the_node_no_longer_drains():
    snapshot = cluster({"a": 2, "b": 2, "c": 2})
    assert write(snapshot, ["a"])
    write(snapshot, [])
    assert not marked(snapshot)


@pytest.mark.parametrize("users", [-5, 0, 5])
def test_one_cost_of_the_users_takes_joiners_off_the_whole_workload(users):
    snapshot = cluster({"a": 2, "b": 2, "c": 2})
    write(snapshot, ["a"])
    theirs = replace(next(iter(snapshot.pods_on("b").values())), deletion_cost=users)
    snapshot.put_pod(theirs)
    assert [(pod.node_name, cost) for pod, cost in write(snapshot, ["a", "b"])] == [("a", 0)] * 2


def test_pods_that_no_replica_set_deletes_or_that_are_protected_get_none():
    snapshot = cluster({"a": 3, "b": 2, "c": 2})
    job, protected, plain = snapshot.pods_on("a").values()
    snapshot.put_pod(replace(job, owner=replace(job.owner, kind="Job")))
    snapshot.put_pod(replace(protected, protected_until=math.inf))
    assert [pod for pod, _ in write(snapshot, ["a"])] == [plain]


def test_an_argo_rollouts_pods_get_one_like_a_deployments():
    snapshot = cluster({"a": 1, "b": 2, "c": 2})
    for pod in list(snapshot.pods.values()):
        snapshot.put_pod(replace(pod, owner=replace(pod.owner, kind="Rollout")))
    assert [pod.node_name for pod, _ in write(snapshot, ["a"])] == ["a"]


def test_replicas_are_not_left_on_one_node_or_in_one_zone():
    snapshot = cluster({"a": 2, "b": 2})
    write(snapshot, ["a"])
    assert marked(snapshot) == {"a": 1}
    write(snapshot, ["a"], DeletionCosts(Policy(spread_replicas=False)))
    assert marked(snapshot) == {"a": 2}
    snapshot = cluster({"a": 1, "b": 2, "c": 2}, zones={"a": "other"})
    assert write(snapshot, ["a"]) == []


@given(seed=st.integers(0, 10_000), max_skew=st.integers(1, 3), by_affinity=st.booleans())
def test_no_scale_in_of_marked_pods_worsens_a_spread_beyond_its_skew(seed, max_skew, by_affinity):
    rng, max_skew = Random(seed), 1 if by_affinity else max_skew
    rule = {"spreads": (Spread(ZONE, WEB, max_skew),)}
    if by_affinity:
        rule = {"anti_affinity": (PodTerm(ZONE, WEB, frozenset({"default"}), weight=50),)}
    zones = {f"n{at}": "abc"[at % 3] for at in range(9)}
    snapshot = cluster({name: rng.randint(2, 4) for name in zones}, spec(**rule), zones)
    counts = Counter(zones[pod.node_name] for pod in snapshot.pods.values())
    limit = max(max_skew, max(counts.values()) - min(counts.values()))
    fullest = next(name for name in zones if counts[zones[name]] == max(counts.values()))
    writes = write(snapshot, [fullest, *rng.sample(sorted(zones), 4)])
    assert writes
    for pod, _ in rng.sample(writes, len(writes)):
        counts[zones[pod.node_name]] -= 1
        assert max(counts.values()) - min(counts.values()) <= limit


def test_writes_beyond_the_limit_wait_for_the_next_period():
    snapshot, costs = cluster({"a": MAX_WRITES + 5, "b": 1, "c": 1}), DeletionCosts(Policy())
    assert len(write(snapshot, ["a"], costs)) == MAX_WRITES
    assert write(snapshot, ["a"], costs, now=PERIOD_S - 1) == []
    assert len(write(snapshot, ["a"], costs, now=costs.more_at)) == 5
    assert costs.more_at == math.inf


def test_a_pod_that_may_not_be_patched_is_not_tried_again():
    assert write(cluster({"a": 1, "b": 1}, uid="1"), ["a"], refused={"1"}) == []
    assert write(cluster({"a": 1, "b": 1}, uid="1"), ["a"], refused={"2"})
