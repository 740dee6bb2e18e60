"""Arguments in, exit status out: 0 done, 1 done with findings, 2 unusable input."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper

from cyclopts import App, CycloptsError, Group

from joiner.model.errors import InputError

app = App(
    name="joiner",
    help="Plan the cheapest Kubernetes nodes, and know what the scheduler and kubelet will do.",
    version=lambda: version("joiner"),
    result_action="return_value",
)
_COMMANDS = {
    "Look ahead, and change nothing": {
        "plan": "Say which nodes to launch and remove, and what the fleet then costs.",
        "explain": "Say why a pod is pending or where it runs, or why a node stays.",
        "cost": "Say what the fleet costs, by namespace, workload, pool or label.",
        "diff": "Say what a change of the manifests adds to the bill, and fail past a limit.",
        "rightsize": "Recommend requests from their use, and say what the fleet would save.",
        "simulate": "Replay a trace of pods under joiner and under models of Karpenter.",
        "record": "Write a cluster's arrivals and departures as a trace.",
        "catalog": "List instance types and prices, or fetch them from AWS.",
    },
    "Act": {
        "demo": "Watch the controller on a throwaway local cluster.",
        "run": "Run the controller.",
        "crds": "Print the CustomResourceDefinitions.",
        "handover": "Hand a NodePool from Karpenter to joiner.",
        "handback": "Hand a NodePool back to Karpenter.",
    },
    "Check nodes": {
        "tune": "Work out a node's configuration from its pods and its hardware.",
        "render": "Write a node's configuration files.",
        "admit": "Say what one node's kubelet does with these pods.",
        "audit": "Compare a node with what its configuration and pods call for.",
        "agent": "Publish a node's topology and findings, and limit its pods' disk I/O.",
    },
}
# A module named `run` would replace the function below, once it was imported.
_MODULES = {"handback": "handover", "run": "controller"}
# By name, so that a command pays only for its own imports.
for title, commands in _COMMANDS.items():
    group = Group.create_ordered(title)
    for place, (name, summary) in enumerate(commands.items()):
        module = _MODULES.get(name, name)
        app.command(
            f"joiner.cli.{module}:{name}", name=name, help=summary, group=group, sort_key=place
        )


def run(arguments: Sequence[str]) -> int:
    try:
        return app(list(arguments), exit_on_error=False) or 0
    except CycloptsError:  # cyclopts has printed it
        return 2
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # JSON and Markdown are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # `joiner plan | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)
