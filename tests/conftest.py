"""Keeps every test away from the machine's credentials, and makes property tests repeatable."""

import gc
import os
import shutil
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support.command import Outcome, run_joiner

gc.set_threshold(100_000)  # at Python's default, collecting garbage takes a seventh of the time

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("AWS_", "EXOSCALE_", "KUBERNETES_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "KUBECONFIG": os.devnull,
    "COLUMNS": "100",
    "GOMAXPROCS": "1",  # the tests fill the cores, so a server's further threads would only spin
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests run in one process, so that they share a control plane. The folders with
    the most tests that need one take longest, and start first."""
    folders = {each: each.path.parent.name for each in items}
    slow = Counter(folders[each] for each in items if each.get_closest_marker("control_plane"))
    for each, folder in folders.items():
        each.add_marker(
            pytest.mark.xdist_group(folder if slow[folder] else each.nodeid.partition("::")[0])
        )
    items.sort(key=lambda each: -slow[folders[each]])
    gc.freeze()  # the collected tests stay to the end, so no garbage collection need visit them


@pytest.fixture
def joiner(capsys):
    """Runs the command line in this process: `joiner("plan", "-f", path, "-o", "json").json`."""

    def run(*arguments) -> Outcome:
        return run_joiner(capsys, arguments)

    return run


@pytest.fixture(scope="session")
def _prometheus_installed():
    if not all(map(shutil.which, ("prometheus", "promtool"))):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("prometheus and promtool are not on PATH")
