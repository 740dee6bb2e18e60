import pytest
import yaml

from joiner.model.quantity import parse_amount
from tests.plan.objects import (
    FAMILY,
    daemon,
    mounting,
    need,
    node,
    node_class,
    pod,
    pool,
    prose,
    running,
    volume,
    workload,
)

C6A = pool(need(FAMILY, "c6a"))
INSTANCE = "aws:///us-east-1a/i-0123"
CLAIM = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodeClaim",
    "metadata": {"name": "default-x7k2p", "labels": {"karpenter.sh/nodepool": "default"}},
    "spec": {"nodeClassRef": C6A["spec"]["template"]["spec"]["nodeClassRef"], "requirements": []},
    "status": {"nodeName": "a", "providerID": INSTANCE},
}
BUSY = (C6A, CLAIM, node("a", providerID=INSTANCE), running("web", "a", "3"))
MERGEABLE = (C6A, node("a"), node("b"), running("big", "b", "2"))


@pytest.fixture
def explain(joiner, given):
    """The JSON and the table's words."""

    def run(target, *objects, flags=()):
        arguments = ["explain", target, *given(*objects), *flags]
        data = joiner(*arguments, "-o", "json").json
        assert yaml.safe_load(joiner(*arguments, "-o", "yaml").out) == data
        return data, prose(joiner(*arguments).out)

    return run


def test_a_pod_of_the_bundled_example_is_explained(joiner):
    outcome = joiner("explain", "pod/web-0", "-n", "shop", "--example", "-o", "json")
    assert outcome.json["plan"]["launch"]["nodePool"] == "default"


def test_a_placed_pod_is_followed_to_its_instance(explain):
    data, table = explain("pod/web", *BUSY)
    chain = {"pod": "default/web", "node": "a", "nodeClaim": "default-x7k2p", "nodePool": "default"}
    assert data.items() >= {**chain, "providerID": INSTANCE, "instanceType": "c6a.xlarge"}.items()
    assert f"node a NodeClaim default-x7k2p NodePool default instance {INSTANCE}" in table


def test_a_pending_pod_gets_the_schedulers_words_the_arithmetic_and_what_to_buy(explain):
    data, table = explain("pod/app", *BUSY, pod("app", "1"), flags=["--consolidation", "0"])
    assert data["node"] is None
    assert data["scheduler"]["message"] == "0/1 nodes are available: 1 Insufficient cpu."
    assert data["plan"]["launch"]["instanceType"] == "c6a.large"
    assert "Insufficient cpu: requests 1, and 920m of 3920m is free" in table
    assert "joiner would buy a c6a.large for it." in table


def test_a_pending_pod_that_fits_needs_no_purchase(explain):
    data, table = explain("pod/app", *BUSY, pod())
    assert (data["plan"]["node"], data["plan"]["launch"]) == ("a", None)
    assert "a it fits" in table


def test_an_init_container_that_sets_the_request_is_shown(explain):
    init = [{"name": "migrate", "resources": {"requests": {"cpu": "3"}}}]
    data, table = explain("pod/app", C6A, pod(initContainers=init))
    assert data["requests"]["cpu"] == "3"
    assert "migrate (init) 3 main 500m 256Mi the scheduler counts 3 256Mi" in table


def test_an_unschedulable_pod_is_a_finding(joiner, given):
    outcome = joiner("explain", "pod/app", *given(C6A, pod("app", "40")))
    assert outcome.status == 1
    assert "request at most 31700m" in prose(outcome.out)


def test_a_victim_and_its_preemptor_name_each_other(explain):
    objects = (*BUSY, pod("urgent", "3", priority=100))
    assert explain("pod/urgent", *objects)[0]["plan"]["victims"] == ["default/web"]
    assert "preempts it for default/urgent" in explain("pod/web", *objects)[1]


def test_every_reserved_millicore_is_accounted_for(explain):
    data, table = explain("node/a", *BUSY)
    assert data["reserved"] == {
        "kubeReserved": {"cpu": "80m", "memory": "893Mi"},
        "evictionHard": {"memory": "100Mi"},
    }
    assert [data[key]["cpu"] for key in ("capacity", "allocatable", "requested")] == [
        "4",
        "3920m",
        "3",
    ]
    assert "- kubeReserved 80m 893Mi" in table


@pytest.mark.parametrize("allocatable", ["3500m", "3990m"])
def test_what_no_setting_accounts_for_is_called_unexplained(explain, allocatable):
    odd = node("a")
    odd["status"]["allocatable"]["cpu"] = allocatable
    reserved = explain("node/a", C6A, odd)[0]["reserved"]
    millis = [parse_amount("cpu", each.get("cpu", "0")) for each in reserved.values()]
    assert sum(millis) == 4000 - parse_amount("cpu", allocatable)
    assert min(millis) >= 0
    assert "cpu" in reserved["unexplained"]


def test_a_planned_node_can_be_explained_too(explain):
    reserving = node_class({"systemReserved": {"cpu": "200m"}})
    data, table = explain("node/default-1", C6A, reserving, daemon(), pod("app", "1"))
    assert (data["action"], data["requested"]["cpu"]) == ("launch", "1500m")
    assert data["reserved"]["systemReserved"] == {"cpu": "200m"}
    assert "by DaemonSets 500m" in table


def test_a_node_held_by_a_volume_names_it_the_other_destinations_and_the_saving(explain):
    """kubernetes-sigs/karpenter#711: the only dry run was to delete the node and see."""
    data, table = explain(
        "node/a",
        *(C6A, node("a"), node("b", "us-east-1b"), running("big", "b", "3")),
        *(running("one", "a", "300m"), running("two", "a", "300m")),
        *(running("db", "a", "2", volumes=mounting("data")), *volume("data", "us-east-1a")),
    )
    alone = data["ifRemoved"]
    assert data["action"] == "keep"
    assert {d["pod"]: d["node"] for d in alone["destinations"]} == {
        "default/one": "b",
        "default/two": "b",
    }
    assert [each["pod"] for each in alone["homeless"]] == ["default/db"]
    assert "default/db nowhere: its volume default/data needs" in table
    assert "would save $0.1530 an hour" in table


def test_a_protected_pod_is_named_with_the_saving_that_it_blocks(explain):
    protected = running("small", "a")
    protected["metadata"]["annotations"] = {"karpenter.sh/do-not-disrupt": "true"}
    cordoned = node("a", unschedulable=True)
    data, table = explain("node/a", C6A, cordoned, node("b"), running("big", "b", "2"), protected)
    assert "Blocked: default/small has karpenter.sh/do-not-disrupt." in table
    assert data["ifRemoved"]["saving"] == 0.153


def test_a_saving_too_small_for_its_evictions_is_said_to_be(explain):
    data, table = explain(
        "node/a", *MERGEABLE, running("small", "a"), flags=["--consolidation", "0.01"]
    )
    assert data["ifRemoved"]["evictionPrice"] > data["ifRemoved"]["saving"] > 0
    assert "too little for 1 eviction" in table
    terms = data["ifRemoved"]["terms"]
    gain = data["ifRemoved"]["saving"] * terms["lastsSeconds"] / 3600
    assert terms["worth"] == pytest.approx(gain - terms["overlap"] - terms["evictions"])
    assert "counted for 7.0 hours" in table


def test_a_node_that_goes_says_where_its_pods_go(explain):
    data, table = explain("node/a", *MERGEABLE, running("small", "a"))
    assert data["removal"] == {"reason": "Underutilized", "wave": 1}
    assert data["moves"] == [{"pod": "default/small", "node": "b"}]
    assert table.startswith("Node a goes.")


def test_a_node_is_found_by_its_claim_and_a_pod_by_its_namespace(explain):
    elsewhere = pod()
    elsewhere["metadata"]["namespace"] = "shop"
    assert explain("nodeclaim/default-x7k2p", *BUSY)[0]["node"] == "a"
    assert explain("pod/app", C6A, elsewhere, flags=["-n", "shop"])[0]["pod"] == "shop/app"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["web"], "pod/NAME or node/NAME"),
        (["pod/webb"], "did you mean web?"),
        (["pod/web", "-n", "shop"], "try -n default"),
        (["pod/api"], "default/api-0, default/api-1"),
        (["node/z"], "no node z"),
    ],
)
def test_what_is_not_there_is_refused_with_a_hint(joiner, given, arguments, words):
    outcome = joiner("explain", *arguments, *given(*BUSY, workload("api", 2)))
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err
