"""Nodes go when they should, no faster than the budgets allow, and their pods run on."""

import math
import time

import pytest

from joiner.model.wording import timestamp
from tests.controller.rig import annotation, condition, has_taint, holds, label, name, quick
from tests.controller.scene import EXOSCALE, TYPE, reference, types
from tests.support.control_plane import wait_for

# The folder takes longer than any other, so these run in a second process.
pytestmark = [pytest.mark.control_plane, pytest.mark.xdist_group("slow")]
FLAGS = quick(repair=2, move=2)

DISRUPTED = "karpenter.sh/disrupted"


def names(stored):
    return set(map(name, stored))


def test_a_new_cpu_policy_replaces_the_nodes_within_every_budget(scene):
    scene.node_class(EXOSCALE, kubelet={"cpuManagerPolicy": "none"})
    if "cpuManagerPolicy" not in scene.api.get(scene.the_class)["spec"]["kubelet"]:
        pytest.skip("this CRD predates the CPU manager's fields")
    scene.pool(types("standard.medium"), kind=EXOSCALE, budgets=[{"nodes": "0"}])
    scene.workload("web", 8, "700m")
    scene.running(8)
    scene.budget("web", minAvailable=7)
    old = names(scene.settled())
    assert len(old) == 4
    ready = []
    scene.witness.checks.append(
        lambda _: ready.append(sum(holds(p, "Ready") for p in scene.pods()))
    )

    static = {"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "200m"}}
    scene.api.patch(scene.the_class, {"spec": {"kubelet": static}})
    wait_for(lambda: all(holds(each, "Drifted") for each in scene.claims()), "the condition")
    scene.allow(budgets=[{"nodes": "2"}])

    scene.settled(lambda claims: not old & names(claims))
    scene.running(8)
    scene.witness.checks.clear()
    assert min(ready) == 7
    assert scene.witness.most_disrupted(scene.name) == 2
    assert len(scene.evicted()) == 8
    assert not any(holds(each, "Drifted") for each in scene.claims())


def test_twenty_nodes_at_seventy_percent_are_repacked_and_no_pod_moves_twice(scene, controller):
    scene.workload("web", 60, "450m")
    filler = scene.workload("filler", 20, "550m", affinity=apart("filler"))
    wait_for(lambda: len(scene.pods()) == 80, "the pods")
    scene.ready_to_buy(types("c6a.large"), budgets=[{"nodes": "20%"}])
    scene.running(80, seconds=300)
    assert len(scene.settled()) == 20
    scene.scale(filler, 0)
    scene.running(60)

    scene.allow(consolidateAfter="0s")

    scene.settled(lambda claims: len(claims) <= 16, seconds=300)
    scene.running(60)
    later = [
        e for e in controller.entries(action="Created") if e["name"].startswith(f"{scene.name}-")
    ][20:]
    assert not any("pending" in each["message"] for each in later)
    assert scene.witness.most_disrupted(scene.name) > 1
    for going, size in list(scene.witness.disruption[scene.name]):
        assert going <= math.ceil(size / 5)  # replacements that have come up add to the size

    def moved_once():
        return [each for each in scene.pods() if annotation(each, "joiner.sh/moves") == "1"]

    wait_for(lambda: len(moved_once()) == len(scene.evicted()), "a mark for each eviction")
    assert not any(annotation(each, "joiner.sh/moves") for each in scene.evicted())


def apart(app):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def test_nothing_is_evicted_until_the_replacement_is_up_and_a_failed_move_is_undone(
    scene, controller
):
    scene.ready_to_buy(types("c6a.large"))
    scene.workload("web", 2)
    scene.running(2)
    (old,) = scene.settled()
    scene.set_faults(neverJoin=1)
    scene.drift()
    (new,) = wait_for(lambda: [c for c in scene.claims() if name(c) != name(old)], "a replacement")
    wait_for(lambda: has_taint(*scene.nodes(), DISRUPTED), "the taint")
    wait_for(lambda: len(scene.types_bought()) == 2, "its launch")
    scene.set_faults(bootSeconds=5)

    scene.api.delete(new)

    wait_for(lambda: controller.entries(action="Undone", name=name(old)), "the undoing")
    scene.allow(budgets=[{"nodes": "0"}])
    scene.event("Undone", "did not come up")
    wait_for(lambda: not has_taint(*scene.nodes(), DISRUPTED), "the taint to go")
    assert not scene.evicted()
    scene.set_faults()
    scene.allow(budgets=[{"nodes": "1"}])
    scene.settled(lambda claims: name(old) not in names(claims))
    scene.running(2)


def test_a_blocked_drain_is_undone_and_buys_no_more_if_its_replacement_drifts(scene):
    scene.ready_to_buy(types("c6a.large"))
    scene.workload("web", 2)
    scene.running(2)
    (old,) = scene.settled()
    scene.set_faults(bootSeconds=2)
    scene.drift()
    wait_for(lambda: len(scene.claims()) == 2, "a replacement")

    scene.budget("web", maxUnavailable=0)
    scene.drift("3")

    scene.event("Undone", "disruption budget")
    assert name(old) in names(scene.settled())
    assert len(scene.claims_ever()) == 2
    assert not scene.evicted()


def test_one_switch_pauses_all_disruption(scene, controller):
    state = reference("ConfigMap", "joiner-state")
    scene.ready_to_buy(types("c6a.large"), consolidateAfter="0s")
    scene.api.patch(state, {"data": {"paused": "true"}})
    try:
        pod = scene.pod("web")
        scene.running(1)
        scene.api.delete(pod)
        decisions = controller.metric("joiner_decision_seconds_count")
        wait_for(lambda: controller.metric("joiner_decision_seconds_count") > decisions, "a look")
        assert controller.metric("joiner_disruption_paused") == 1
        assert len(scene.settled()) == 1
    finally:
        scene.api.patch(state, {"data": {"paused": "false"}})
    scene.settled(lambda claims: not claims)


def test_an_expired_node_goes_after_its_grace_period_whatever_protects_its_pods(scene):
    scene.ready_to_buy(
        types("c6a.large"), template={"expireAfter": "4s", "terminationGracePeriod": "3s"}
    )
    protected = {"karpenter.sh/do-not-disrupt": "true"}
    scene.workload("db", 1, annotations=protected, terminationGracePeriodSeconds=1)
    (pod,) = scene.running(1)

    scene.event("Disrupting", "Expired")
    scene.event("FailedDraining", "do-not-disrupt")
    assert scene.event("Expelled", "Expired")["involvedObject"]["name"] == name(pod)
    wait_for(lambda: pod["spec"]["nodeName"] not in names(scene.nodes()), "the node to go")


def test_a_node_that_stays_not_ready_is_replaced_unless_many_are(scene):
    scene.ready_to_buy(types("c6a.large"))
    scene.workload("web", 3, "1500m")
    scene.running(3)
    first, second, _ = (reference("Node", name(each)) for each in scene.settled())

    def report(node, status):
        ready = {"type": "Ready", "status": status, "lastTransitionTime": timestamp(time.time())}
        scene.api.patch(node, {"status": {"conditions": [ready]}}, "/status")

    report(first, "False")
    report(second, "False")
    scene.event("RepairBlocked", "2 of its pool's 3")
    assert len(scene.claims_ever()) == 3

    report(second, "True")
    scene.settled(lambda claims: name(first) not in names(claims))
    assert name(second) in names(scene.nodes())
    wait_for(
        lambda: (
            len({each["spec"].get("nodeName") for each in scene.pods()} & names(scene.nodes())) == 3
        ),
        "it",
    )


def test_an_interrupted_node_is_replaced_first_and_by_another_offering(scene):
    scene.ready_to_buy(types("c4.large"), budgets=[{"nodes": "0"}])
    scene.workload("web", 1)
    scene.running(1)
    (old,) = scene.settled()

    notice = {"metadata": {"annotations": {"local.joiner.sh/interrupt": "true"}}}
    scene.api.patch(reference("ConfigMap", f"joiner-machine-{name(old)}"), notice)

    (new,) = scene.settled(lambda claims: claims and name(old) not in names(claims))
    zone = "topology.kubernetes.io/zone"
    assert label(new, zone) != label(old, zone)
    (evicted,) = scene.evicted()
    evicted_at = condition(evicted, "DisruptionTarget")["lastTransitionTime"]
    assert condition(new, "Ready")["lastTransitionTime"] <= evicted_at


def test_a_machine_is_ended_only_once_its_volumes_are_detached(scene, rig):
    scene.ready_to_buy(types("c6a.large"))
    scene.pod("db")
    scene.running(1)
    (claim,) = scene.settled()
    spec = {
        "attacher": "csi.example",
        "nodeName": name(claim),
        "source": {"persistentVolumeName": "pv"},
    }
    attachment = scene.create("storage.k8s.io/v1", "VolumeAttachment", scene.name, spec=spec)

    scene.api.delete(claim)

    wait_for(lambda: condition(scene.api.get(claim), "VolumesDetached"), "the wait to begin")
    assert name(claim) in rig.machines()
    scene.api.delete(attachment)
    wait_for(lambda: name(claim) not in rig.machines(), "the machine to end")


def test_a_node_that_joiner_does_not_own_is_capacity_and_is_never_removed(scene):
    scene.ready_to_buy(types("c6a.large"), consolidateAfter="0s")
    scene.workload("web", 1)
    scene.running(1)
    size = {"cpu": "8", "memory": "16Gi", "pods": "50"}
    labels = {"scene": scene.name, "karpenter.sh/nodepool": scene.name, TYPE: "c6a.2xlarge"}
    status = {
        "capacity": size,
        "allocatable": size,
        "conditions": [{"type": "Ready", "status": "True"}],
    }

    theirs = scene.create("v1", "Node", scene.name, metadata={"labels": labels}, status=status)

    (moved,) = wait_for(
        lambda: [each for each in scene.pods() if each["spec"].get("nodeName") == name(theirs)],
        "it",
    )
    running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    scene.api.patch(moved, {"status": running}, "/status")  # that node has no kubelet
    scene.settled(lambda claims: not claims)
    assert [each["spec"]["nodeName"] for each in scene.pods()] == [name(theirs)]
    assert not scene.api.get(theirs)["spec"].get("taints")
