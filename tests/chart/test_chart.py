"""The Helm chart, rendered by Helm and installed on a real control plane."""

import json
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from joiner.library.inputs import load_commitments
from joiner.live.mirror import WATCHED
from joiner.live.reading import LISTED
from tests.configuration.objects import pool, write
from tests.controller import rig as rigs
from tests.controller.scene import TYPE, Scene, family
from tests.live.objects import node
from tests.support.chart import CHART, account_kubeconfig
from tests.support.control_plane import wait_for
from tests.support.control_plane.binaries import find_helm

pytestmark = pytest.mark.control_plane

HOME = "joiner-system"
RELEASE = ("joiner", CHART, "--namespace", HOME)
RELEASED_VALUES = Path(__file__).with_name("values-0.1.0.yaml")


@pytest.fixture
def helm(tmp_path):
    def run(*arguments, **values):
        flags = [f"--set={key.replace('_', '.')}={value}" for key, value in values.items()]
        command = [find_helm(), *arguments, *flags]
        done = subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)})
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout

    return run


def of_kind(rendered, *kinds):
    return [each for each in yaml.safe_load_all(rendered) if each and each["kind"] in kinds]


def grants(rendered):
    return {
        (verb, f"{resource}.{group}".rstrip("."))
        for role in of_kind(rendered, "Role", "ClusterRole")
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def test_it_lints_and_is_of_this_version(helm):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, serviceMonitor_enabled=True)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("joiner")


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--set=dryrun=true", "dryrun"),
        ("--set-string=dryRun=false", "dryRun"),
        ("--set=cloud=gcp", "cloud"),
        ("--set=rbac.creat=false", "creat"),
        ("--set=agent.disklimits=false", "disklimits"),
        ("--set=extraArgs=--no-steering", "extraArgs"),
        ("--set=replacesPods=Rollout", "replacesPods"),
        ("--set=prometheusRule.for=2 minutes", "for"),
        ("--set=prometheusRule.disabled={JoinerDwon}", "disabled"),
        ("--set=prometheusRule.costJump.percent=50%", "percent"),
    ],
)
def test_a_wrong_value_is_refused_by_name(helm, flag, named):
    with pytest.raises(RuntimeError, match=rf"schema(.|\n)*{named}'?[/:' ]"):
        helm("template", *RELEASE, flag)


def test_values_may_be_numbers_or_null_where_helm_makes_them_so(helm):
    values = {"image_tag": 20260101, "podSecurityContext_runAsUser": "null", "resources": "null"}
    rendered = helm("template", *RELEASE, "--set-string=replicas=3", **values)
    [deployment] = of_kind(rendered, "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    assert deployment["spec"]["replicas"] == 3
    assert pod["containers"][0]["image"] == "joiner:20260101"
    assert "runAsUser" not in pod["securityContext"]


def test_the_values_of_the_last_release_give_the_same_objects(helm, tmp_path):
    """As under `helm upgrade --reuse-values`, where they take the place of the chart's own."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(RELEASED_VALUES, chart / "values.yaml")
    on = {f"{part}_enabled": "true" for part in ("agent", "serviceMonitor", "prometheusRule")}
    assert helm("template", "joiner", chart, **on) == helm("template", "joiner", CHART, **on)


def test_on_auto_mode_it_runs_in_the_built_in_pools_and_in_no_other(helm, joiner, tmp_path):
    deployment = of_kind(helm("template", *RELEASE), "Deployment")

    def planned(*others):
        return joiner("plan", "-f", write(tmp_path, *deployment, *others), "-o", "json").json

    assert not planned()["unschedulable"]  # with no pool in the input, Auto Mode's are assumed
    own = {"group": "eks.amazonaws.com", "kind": "NodeClass", "name": "default"}
    assert planned(pool("mine", nodeClassRef=own))["unschedulable"]
    assert planned(pool("system"))["unschedulable"]


def test_the_notes_keep_installed_crds_and_say_that_karpenters_pools_need_a_handover(helm):
    printed = helm("install", *RELEASE, "--dry-run=client", cloud="karpenter")
    notes = printed.partition("NOTES:")[2]
    assert "joiner crds | kubectl create" in notes
    assert "joiner handover" in notes
    assert "app.kubernetes.io/name=joiner," in notes  # or it follows every node's agent too


def test_it_can_be_a_subchart(helm, tmp_path):
    parent = tmp_path / "parent"
    shutil.copytree(CHART, parent / "charts" / "joiner")
    (parent / "Chart.yaml").write_text("{apiVersion: v2, name: parent, version: 1.0.0}")
    assert of_kind(helm("template", parent, joiner_enabled="true", global_team="a"), "Deployment")


def test_a_dry_run_may_read_what_is_watched_and_do_nothing_else(helm):
    wanted = {(verb, str(resource)) for resource in WATCHED for verb in ("list", "watch")}
    wanted |= {("list", str(each)) for each in LISTED}
    assert grants(helm("template", *RELEASE, dryRun="true")) == wanted


def test_only_the_local_cloud_may_play_kubelets(helm):
    playing = {("create", "nodes"), ("patch", "nodes/status")}
    assert playing <= grants(helm("template", *RELEASE))
    assert not playing & grants(helm("template", *RELEASE, cloud="aws"))


@pytest.mark.parametrize("cloud", ["local", "aws", "exoscale"])
def test_only_exoscale_gets_at_secrets_for_its_bootstrap_tokens(helm, cloud):
    granted = {resource for _, resource in grants(helm("template", *RELEASE, cloud=cloud))}
    assert ("secrets" in granted) == (cloud == "exoscale")


def test_the_controller_provisions_and_consolidates_as_the_charts_account(helm, tmp_path):
    (tmp_path / "plane").mkdir()
    with rigs.rig(tmp_path / "plane") as rig:
        strict = {"name": HOME, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        rig.api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": strict})
        install = ("install", *RELEASE, "--kubeconfig", rig.servers.kubeconfig)
        real = rig.api.create(node("real", "aws:///us-east-1a/i-1"))
        with pytest.raises(RuntimeError, match="only plays machines"):
            helm(*install)
        rig.api.delete(real)
        helm(*install)
        wait_for(lambda: len(rig.witness.pods) == 2, "two pods that pass Pod Security")
        (container,) = next(iter(rig.witness.pods.values()))["spec"]["containers"]

        assert container["args"] == [
            "run",
            "--cloud=local",
            f"--namespace={HOME}",
            "--listen=:8080",
        ]
        kubeconfig = account_kubeconfig(rig, HOME)
        controller = rig.run(*rigs.quick(), "--log-level=debug", kubeconfig=kubeconfig).wait_ready()

        scene = Scene(rig, "shop")
        scene.ready_to_buy(family("c6a"))
        web = scene.workload("web", 7, "1")
        scene.running(7)
        scene.scale(web, 1)
        scene.allow(consolidateAfter="0s")
        wait_for(scene.evicted, "an eviction")
        scene.settled(lambda claims: [rigs.label(c, TYPE) for c in claims] == ["c6a.large"])
        scene.running(1)
        scene.event("Disrupting", "Underutilized")
        assert rigs.holds(rig.api.get(scene.the_pool), "Ready")
        assert "forbidden" not in controller.log.read_text()


def test_commitments_become_a_file_that_the_controller_reads(helm, tmp_path):
    plan = {"name": "a: b", "type": "Compute", "commitmentPerHour": 2.5, "discount": "27%"}
    (values := tmp_path / "values.yaml").write_text(
        json.dumps({"commitments": {"savingsPlans": [plan]}})
    )
    rendered = helm("template", *RELEASE, f"--values={values}")
    (deployment,), (stored,) = of_kind(rendered, "Deployment"), of_kind(rendered, "ConfigMap")
    pod = deployment["spec"]["template"]["spec"]
    assert "--commitments=/etc/joiner/commitments/commitments.yaml" in pod["containers"][0]["args"]
    assert {"name": "commitments", "configMap": {"name": stored["metadata"]["name"]}} in pod[
        "volumes"
    ]
    (path := tmp_path / "commitments.yaml").write_text(stored["data"]["commitments.yaml"])
    assert [(each.name, each.amount) for each in load_commitments(path)] == [("a: b", 2.5)]


def test_each_owner_that_replaces_its_pods_becomes_a_flag(helm):
    rendered = helm("template", *RELEASE, replacesPods="{Runner.example.com,Pod}")
    (deployment,) = of_kind(rendered, "Deployment")
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    assert {"--replaces-pods=Runner.example.com", "--replaces-pods=Pod"} <= set(arguments)
