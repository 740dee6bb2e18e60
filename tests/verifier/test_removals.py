import math

import pytest

from joiner.model.labels import HOSTNAME, NODE_POOL
from joiner.model.node_config import KubeletConfig, NodeConfig
from joiner.model.plan import Removal, Unschedulable
from joiner.model.pods import Owner, PodTerm
from joiner.model.policy import Policy
from joiner.model.pools import ConsolidationPolicy, Reason
from joiner.model.requirements import Selector
from joiner.model.snapshot import Snapshot
from joiner.model.workloads import DisruptionBudget, Surge
from tests.support.builders import node, pod, replicas, spec
from tests.support.plans import daemon, onto, problems, setup_of

REMOVAL = [Removal("old", Reason.UNDERUTILIZED)]
EXPIRY = [Removal("old", Reason.EXPIRED)]
GRACE = {"termination_grace_s": 60.0}


def cluster(pods, pool=None, **old_fields):
    old = node("old", **{"labels": {NODE_POOL: "default"}, "expires": 0.0, **old_fields})
    snapshot = Snapshot(setup_of(**pool or {}), [old, node("other")], pods)
    snapshot.disruption_budgets = (
        DisruptionBudget("default", "db", Selector.of({"app": "db"}), allowed=0),
        DisruptionBudget("default", "web", Selector.of({"app": "web"}), allowed=1),
        DisruptionBudget("elsewhere", "all", Selector(), allowed=0),
        *(DisruptionBudget("default", n, Selector.of({"app": "api"}), allowed=1) for n in "ab"),
    )
    snapshot.surges = (Surge(replicas("rolling", 1)[0].owner.key, 1),)
    return snapshot


def removing(snapshot, reason, now=1000.0, **policy):
    """The problems of a plan that removes `old`, and moves its pods to `other`."""
    pods = snapshot.pods.values()
    moved = [each for each in pods if each.owner and each.is_movable and not each.spec.unsupported]
    parts = {"removals": [Removal("old", reason)], "placements": onto("other", moved)}
    return problems(snapshot, now=now, policy=Policy(**policy), **parts)


def web(pod_spec=None, **fields):
    return replicas("web", 1, pod_spec, node_name="old", **fields)


def test_only_the_pods_that_come_back_need_a_new_node():
    moved = web()
    others = [
        daemon("agent", spec(), node_name="old"),
        pod("static", owner=Owner("Node", "", "old"), node_name="old"),
        *replicas("leaving", 1, node_name="old", terminating=True),
    ]
    snapshot = cluster(moved + others)
    assert not problems(snapshot, removals=REMOVAL, placements=onto("other", moved))
    assert "no controller would replace it" in problems(
        snapshot, removals=REMOVAL, placements=onto("other", moved + others[:1])
    )


def test_an_evicted_pod_is_never_left_without_a_node():
    (moved,) = web()
    found = problems(cluster([moved]), removals=REMOVAL, unschedulable=[Unschedulable(moved, "")])
    assert found == "default/web-0 loses old, and is not placed again"


def test_a_moved_pod_does_not_repel_itself():
    alone = PodTerm("topology.kubernetes.io/zone", Selector(), frozenset({"default"}))
    moved = web(spec(anti_affinity=(alone,)))
    assert not problems(cluster(moved), removals=REMOVAL, placements=onto("other", moved))
    assert not problems(cluster(moved, deleting=True), placements=onto("other", moved))


def test_a_running_pod_is_left_alone_unless_its_node_goes():
    pods = web()
    assert "nothing takes it off old" in problems(cluster(pods), placements=onto("other", pods))
    assert "but runs on old" in problems(cluster(pods), unschedulable=[Unschedulable(pods[0], "")])


def test_a_removed_node_takes_no_pods():
    pods = [pod("a", spec(node_selector={HOSTNAME: "old"}))]
    assert "not there at the end" in problems(
        cluster(pods), removals=REMOVAL, placements=onto("old", pods)
    )


def test_only_a_known_node_of_a_known_pool_is_removed_and_only_once():
    assert "no known pool" in problems(cluster([], labels={}), removals=EXPIRY)
    assert "removed twice" in problems(cluster([]), removals=REMOVAL * 2)
    assert "unknown" in problems(cluster([]), removals=[Removal("ghost", Reason.EMPTY)])


@pytest.mark.parametrize(
    ("pods", "node_fields", "expected"),
    [
        ([], {"protected": True}, "but is under do-not-disrupt"),
        (web(protected_until=math.inf), {}, "web-0 is under do-not-disrupt"),
        ([daemon("d", spec(), node_name="old", protected_until=math.inf)], {}, "d is under do-not"),
        ([pod("bare", node_name="old")], {}, "bare has no owner"),
        (web(irreplaceable="has no retry left"), {}, "web-0 has no retry left"),
        (replicas("db", 1, node_name="old"), {}, "PodDisruptionBudget db allows no eviction"),
        (replicas("api", 1, node_name="old"), {}, "api-0 has several PodDisruptionBudgets"),
    ],
)
def test_only_a_grace_period_overrides_a_protection(pods, node_fields, expected):
    """That of a pod on a drifted or expired node, and the node's own only on expiry."""
    overriding = {Reason.EXPIRED} if node_fields else {Reason.EXPIRED, Reason.DRIFTED}
    for reason in Reason:
        assert expected in removing(cluster(pods, **node_fields), reason)
        found = removing(cluster(pods, GRACE, **node_fields), reason)
        assert not found if reason in overriding else expected in found


@pytest.mark.parametrize(
    ("pods", "node_fields", "expected"),
    [
        (web(spec(unsupported="DRA")), {}, "is unsupported: DRA"),
        ([], {"kept": "disruption is paused"}, "disruption is paused"),
        ([], {"awaits": ("Deployment/default/web",)}, "its evicted pods are not back"),
        ([], {"launching": True}, "is still launching"),
        ([], {"deleting": True}, "is being deleted already"),
        ([], {"ready": False}, "is NotReady"),
    ],
)
def test_nothing_overrides_an_unsupported_pod_or_the_nodes_state(pods, node_fields, expected):
    for reason in Reason:
        assert expected in removing(cluster(pods, GRACE, **node_fields), reason)


def test_daemons_and_terminating_pods_keep_no_node():
    pods = [
        daemon("agent", spec(unsupported="DRA"), node_name="old", labels={"app": "db"}),
        pod("bare", node_name="old", terminating=True, protected_until=math.inf),
    ]
    assert not removing(cluster(pods), Reason.EMPTY)


def test_do_not_disrupt_for_a_time_runs_out():
    snapshot = cluster(web(protected_until=100.0))
    assert "do-not-disrupt" in removing(snapshot, Reason.UNDERUTILIZED, now=99.0)
    assert not removing(snapshot, Reason.UNDERUTILIZED, now=100.0)


def test_a_node_that_goes_as_empty_or_expired_is_so():
    assert "but runs default/web-0" in removing(cluster(web()), Reason.EMPTY)
    assert "has not expired" in removing(cluster([], expires=1001.0), Reason.EXPIRED)
    by_its_pool = cluster([], {"expire_after_s": 900.0}, expires=None, created=100.0)
    assert "has not expired" in removing(by_its_pool, Reason.EXPIRED, now=999.0)
    assert not removing(by_its_pool, Reason.EXPIRED, now=1000.0)


@pytest.mark.parametrize(
    ("pods", "pool", "expected"),
    [
        (replicas("rolling", 1, node_name="old"), {}, "rollout in progress"),
        (web(moves=1, started=500.0), {}, "was just moved onto it"),
        (web(), {"consolidation": ConsolidationPolicy.WHEN_EMPTY}, "WhenEmpty"),
        (web(), {"consolidate_after_s": None}, "consolidateAfter: Never"),
        (web(started=500.0), {"consolidate_after_s": 501.0}, "consolidateAfter has not passed"),
    ],
)
def test_what_keeps_a_node_only_from_savings(pods, pool, expected):
    assert expected in removing(cluster(pods, pool), Reason.UNDERUTILIZED)
    assert not removing(cluster(pods, pool), Reason.DRIFTED)
    assert not removing(cluster(pods, pool), Reason.EXPIRED)
    assert not removing(cluster(pods, {**pool, "replicas": 0}), Reason.UNDERUTILIZED)


def test_an_empty_node_waits_for_consolidate_after():
    pool = {"consolidate_after_s": 60.0, "consolidation": ConsolidationPolicy.WHEN_EMPTY}
    snapshot = cluster([], pool, last_pod_event=900.0)
    assert "consolidateAfter" in removing(snapshot, Reason.EMPTY, now=959.0)
    assert not removing(snapshot, Reason.EMPTY, now=960.0, consolidation=0)


def test_a_moved_pod_keeps_its_node_only_until_another_comes_or_goes():
    moved = web(moves=1, started=500.0)
    assert not removing(cluster(moved, last_pod_event=900.0), Reason.UNDERUTILIZED)
    joined = cluster(moved + web(start=1, started=900.0))
    assert not removing(joined, Reason.UNDERUTILIZED, spread_replicas=False)


def test_consolidation_0_evicts_nothing_and_only_1_moves_exclusive_cpus():
    pods = web(spec("2", guaranteed=True))
    assert not removing(cluster(pods), Reason.UNDERUTILIZED)
    assert "evicts nothing" in removing(cluster(pods), Reason.UNDERUTILIZED, consolidation=0)
    pinned = cluster(pods, {"config": NodeConfig(kubelet=KubeletConfig(static_cpus=True))})
    assert "has exclusive CPUs" in removing(pinned, Reason.UNDERUTILIZED)
    assert not removing(pinned, Reason.UNDERUTILIZED, consolidation=1)
    assert not removing(pinned, Reason.DRIFTED)
