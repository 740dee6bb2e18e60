import pytest

from joiner.model.pools import Budget, ConsolidationPolicy
from joiner.model.taints import CORDONED
from tests.manifests.objects import ZONE, cluster, manifest, node, pod, pool, read, refusal

IN_POOL = {"karpenter.sh/nodepool": "default"}
TYPE = "node.kubernetes.io/instance-type"
STARTUP = {"key": "example.com/starting", "effect": "NoSchedule"}
LASTING = {"key": "example.com/gpu", "effect": "NoSchedule"}


def node_claim(labels=None, status=None, **spec):
    metadata = {"labels": IN_POOL | (labels or {}), "creationTimestamp": "1970-01-01T01:00:00Z"}
    return manifest("NodeClaim", "claim", metadata, spec=spec, status=status)


def only_node(*objects):
    (found,) = cluster(pool(), *objects)[0].nodes.values()
    return found


def requiring(key, operator, *values, **more):
    requirement = {"key": key, "operator": operator, "values": values, **more}
    return pool(template={"requirements": [requirement]})


def budgeted(**budget):
    return pool(disruption={"budgets": [budget]})


def test_a_node_written_by_hand_is_ready_and_initialised():
    found = only_node(node(labels=IN_POOL, unschedulable=True))
    assert (found.ready, found.launching, found.taints) == (True, False, (CORDONED,))
    assert found.allocatable["cpu"] == 4000
    assert not only_node(
        node(status={"conditions": [{"type": "Ready", "status": "Unknown"}]})
    ).ready


@pytest.mark.parametrize("link", [{"nodeName": "n1"}, {"providerID": "aws:///i-1"}])
def test_a_node_and_its_claim_are_one(link):
    drift = {"conditions": [{"type": "Drifted", "status": "True", "reason": "AMIDrift"}]}
    limits = {"drivers": [{"name": "ebs", "allocatable": {"count": 25}}, {"name": "efs"}]}
    found = only_node(
        node(providerID="aws:///i-1"),
        node_claim(status=link | drift, expireAfter="2h"),
        manifest("CSINode", "n1", spec=limits),
    )
    assert (found.name, found.claim, found.pool) == ("n1", "claim", "default")
    assert (found.drifted, found.expires, found.volume_limits) == (
        "AMIDrift",
        3 * 3600,
        {"ebs": 25},
    )


def test_a_starting_node_is_seen_as_it_will_be():
    not_ready = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
    status = {
        "nodeName": "n1",
        "allocatable": {"cpu": "3", "nvidia.com/gpu": "1"},
        "conditions": [{"type": "Initialized", "status": "Unknown"}],
    }
    found = only_node(
        node(taints=[STARTUP, LASTING, not_ready]),
        node_claim(status=status, startupTaints=[STARTUP]),
    )
    assert found.launching
    assert [taint.key for taint in found.taints] == [LASTING["key"]]
    assert (found.allocatable["cpu"], found.allocatable["nvidia.com/gpu"]) == (4000, 1)


def test_a_claim_without_a_size_gets_its_types():
    found = only_node(node_claim({TYPE: "m5.large"}))
    assert (found.launching, found.allocatable["cpu"]) == (True, 1930)


def test_an_unlaunched_claim_becomes_the_cheapest_type_that_fits():
    types = {"key": TYPE, "operator": "In", "values": ["m5.4xlarge", "m5.large", "m5.xlarge"]}
    found = only_node(node_claim(requirements=[types], resources={"requests": {"cpu": 3}}))
    assert found.instance_type == "m5.xlarge"


def test_a_pool_has_its_fields_and_the_crds_defaults():
    budgets = [{"nodes": "0", "schedule": "@daily", "duration": "1h30m", "reasons": ["Drifted"]}]
    disruption = {"consolidateAfter": "Never", "budgets": budgets}
    full, plain = read(pool("a", limits={"cpu": 10}, disruption=disruption), pool("b")).pools
    assert full.budgets == (Budget(0, False, frozenset({"Drifted"}), "0 0 * * *", 5400),)
    assert (full.limits, full.consolidate_after_s) == ({"cpu": 10_000}, None)
    assert (plain.budgets, plain.expire_after_s) == ((Budget(10, True),), 720 * 3600)


def test_zones_are_named_by_pools_and_nodes_under_any_alias():
    legacy = requiring("failure-domain.beta.kubernetes.io/zone", "In", "us-east-1f")
    manifests = read(legacy, node())
    assert manifests.pools[0].requirements[0].key == ZONE
    assert manifests.named_zones == ["us-east-1a", "us-east-1f"]


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (requiring("a", "In"), "In needs at least one value"),
        (requiring("a", "Gte", "-1"), "'-1' must not be negative"),
        (requiring("a", "In", "x", minValues=2), "2 is more than the 1 values"),
        (requiring(ZONE, "In", "<<AZ>>"), "looks like a placeholder"),
        (requiring("kubernetes.io/hostname", "Exists"), "is restricted"),
        (requiring("karpenter.sh/capacity-type", "In", "ondemand"), "not one of on-demand"),
        (budgeted(nodes="150%"), "nodes: '150%'"),
        (budgeted(schedule="@daily"), "must be set together"),
        (budgeted(schedule="0 25 * * *", duration="1h"), "not a cron schedule"),
        (pool(template={"expireAfter": "30d"}), "expireAfter: '30d'"),
        (pool(weight=101), "spec.weight: expected an integer <= 100, got 101"),
        (pool(replicas=2, limits={"cpu": 1}), "can only limit nodes"),
        (manifest("NodeOverlay", "o", spec={"priceAdjustment": "10%"}), "not a signed change"),
        (manifest("NodeOverlay", "o", spec={"capacity": {"cpu": 1}}), "cannot change cpu"),
    ],
)
def test_what_the_crds_refuse_is_refused(broken, said):
    assert said in refusal(broken)


def test_an_unknown_policy_removes_only_empty_nodes():
    snapshot, notices = cluster(pool(disruption={"consolidationPolicy": "Thrifty"}))
    assert snapshot.setup.pools["default"].consolidation is ConsolidationPolicy.WHEN_EMPTY
    assert "'Thrifty' is unknown" in notices


def test_a_v1beta1_pool_is_read_with_a_warning():
    old = pool(template={"nodeClassRef": {"name": "default"}}, disruption={"expireAfter": "1h"})
    snapshot, notices = cluster(old | {"apiVersion": "karpenter.sh/v1beta1"})
    found = snapshot.setup.pools["default"]
    assert (found.node_class.kind, found.expire_after_s) == ("EC2NodeClass", 3600)
    assert "no longer serves v1beta1" in notices
    assert "EC2NodeClass default is not in the input" in notices


def test_an_overlay_sets_a_price_or_changes_it():
    specs = [{"price": "1.5"}, {"priceAdjustment": "-10%"}, {"priceAdjustment": "+0.25"}]
    overlays = [manifest("NodeOverlay", f"o{i}", spec=spec) for i, spec in enumerate(specs)]
    found = [
        (o.price, o.price_percent, o.price_delta) for o in cluster(*overlays)[0].setup.overlays
    ]
    assert found == [(1.5, None, None), (None, -10, None), (None, None, 0.25)]


def test_without_a_pool_auto_modes_are_used():
    snapshot, notices = cluster(pod())
    assert list(snapshot.setup.pools) == ["general-purpose", "system"]
    assert str(*snapshot.setup.pools["system"].taints) == "CriticalAddonsOnly:NoSchedule"
    assert "built-in general-purpose and system pools" in notices


def test_the_pools_for_an_exoscale_node_class_are_not_called_auto_modes():
    _, notices = cluster(pod(), manifest("ExoscaleNodeClass", "default", spec={}))
    assert "a general-purpose and a system pool are used" in notices
    assert "Auto Mode" not in notices


def test_a_node_class_without_a_pool_serves_the_built_in_pools():
    spec = {"amiSelectorTerms": [{"alias": "al2023@latest"}]}
    snapshot, notices = cluster(manifest("EC2NodeClass", "mine", spec=spec))
    assert {each.node_class.name for each in snapshot.setup.pools.values()} == {"mine"}
    assert "with EC2NodeClass mine" in notices


def test_pools_in_two_currencies_are_refused():
    swiss = pool("swiss", {"nodeClassRef": {"kind": "ExoscaleNodeClass", "name": "default"}})
    assert "USD (default) and in EUR (swiss)" in refusal(pool(), swiss)
