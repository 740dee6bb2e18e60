import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from joiner.kube import connect
from joiner.kube.resources import PODS, RESOURCE_CLAIM_TEMPLATES, RESOURCE_CLAIMS
from tests.support.control_plane import wait_for
from tests.support.control_plane.binaries import find_programs

INFLATE = """
apiVersion: v1
kind: Pod
metadata: {name: inflate}
spec:
  nodeSelector: {eks.amazonaws.com/compute-type: auto}
  containers: [{name: inflate, resources: {requests: {cpu: 1}}}]
"""


async def get_a_claim_from_a_template(kubeconfig):
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    template = {"spec": {"devices": {"requests": [request]}}}
    pod = {
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "train"}],
        "containers": [{"name": "main", "image": "train"}],
    }
    async with connect(kubeconfig) as client, asyncio.timeout(60):
        for resource, spec in ((RESOURCE_CLAIM_TEMPLATES, template), (PODS, pod)):
            await client.create(resource, {"metadata": {"name": "train"}, "spec": spec}, "default")
        while not await client.list(RESOURCE_CLAIMS):
            await asyncio.sleep(0.1)


@pytest.mark.control_plane
def test_it_runs_pods_and_leaves_nothing_behind_when_told_to_stop(joiner, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    folders = sorted({str(each.parent) for each in find_programs().values()})
    environment = os.environ | {"PATH": os.pathsep.join(folders), "TMPDIR": str(scratch)}
    output, command = tmp_path / "output", [sys.executable, "-m", "joiner", "demo"]
    with (
        output.open("w") as file,
        subprocess.Popen(command, stdout=file, env=environment, process_group=0) as demo,
    ):
        try:
            wait_for(lambda: re.search(r"[1-9]\d* pods? running", output.read_text()), "pods", 150)
            kubeconfig = Path(re.match(r"export KUBECONFIG=(.*)", output.read_text())[1])
            plan = joiner("plan", "--live", "--kubeconfig", kubeconfig, "-o", "json").json
            assert plan["cost"]["before"] > 0

            # The workload of AWS's first walk-through for Auto Mode.
            (inflate := tmp_path / "inflate.yaml").write_text(INFLATE)
            live = ("--live", "--kubeconfig", kubeconfig, "-f", inflate, "-o", "json")
            pools = {each["nodePool"] for each in joiner("plan", *live).json["launch"]}
            assert "general-purpose" in pools

            asyncio.run(get_a_claim_from_a_template(kubeconfig))

            demo.terminate()  # unlike Ctrl-C, it reaches none of the servers
            assert demo.wait(30) == 0
            with pytest.raises(ProcessLookupError):
                os.killpg(demo.pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(demo.pid, signal.SIGKILL)
    assert "Launched default-" in output.read_text()
    assert list(scratch.iterdir()) == []


def test_it_says_what_it_needs_if_the_programs_cannot_be_had(joiner, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    outcome = joiner("demo")
    assert outcome.status == 2
    assert "needs etcd, kube-apiserver, kube-scheduler, kube-controller-manager" in outcome.err
    assert "joiner[demo]" in outcome.err
