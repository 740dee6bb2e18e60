"""`joiner explain`."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated

from cyclopts import Parameter

from joiner.cli.output import Format, announce, emit
from joiner.cli.progress import showing_progress
from joiner.library.inputs import NO_INPUTS, Inputs
from joiner.library.planning import Now, PlanResult, plan_inputs, planned
from joiner.library.policy import PolicyFlags
from joiner.model.errors import InputError, Level
from joiner.model.forecast import NO_FORECAST
from joiner.model.nodes import Node
from joiner.model.pods import Pod
from joiner.model.snapshot import Snapshot
from joiner.model.wording import printable, some
from joiner.planner.explain.nodes import explain_node
from joiner.planner.explain.pods import explain_pod
from joiner.report.explain import node_data, node_table, pod_data, pod_table

_POD, _NODE = ("pod", "pods", "po"), ("node", "nodes", "no", "nodeclaim", "nodeclaims")


def explain(
    target: str,
    /,
    *,
    namespace: Annotated[str, Parameter(name=["--namespace", "-n"])] = "default",
    inputs: Inputs = NO_INPUTS,
    example: Annotated[bool, Parameter(negative=())] = False,
    flags: PolicyFlags | None = None,
    now: Now = None,
    wide: Annotated[bool, Parameter(negative=())] = False,
    output: Format = "table",
) -> int:
    """Say why a pod is pending or where it runs, or why a node stays and where its capacity goes.

    The exit status is 1 if the pod is unschedulable.

    Parameters
    ----------
    target
        pod/NAME or node/NAME.
    namespace
        The pod's namespace.
    example
        Use the bundled example, a small web shop, with any files that are given.
    wide
        List every node and pod in the table.
    """
    kind, _, name = target.partition("/")
    if kind.lower() not in (*_POD, *_NODE) or not name:
        raise InputError(f"joiner explains pod/NAME or node/NAME, not {target!r}")
    inputs = plan_inputs(inputs, example=example)
    with planned(inputs, flags, now, showing_progress()) as outcome:
        snapshot, plan, currency = outcome.snapshot, outcome.plan, outcome.plan.cost.currency
        if kind.lower() in _POD:
            pod = _find_pod(snapshot, name if "/" in name else f"{namespace}/{name}")
            _announce(outcome, pod)
            of_pod = explain_pod(snapshot, plan, outcome.policy, pod)
            emit(output, lambda: pod_data(of_pod), lambda: pod_table(of_pod, currency, wide=wide))
            return int(of_pod.unschedulable is not None)
        node = _find_node(outcome, name)
        _announce(outcome, None)
        found = explain_node(snapshot, NO_FORECAST, plan, outcome.policy, outcome.now, node)
        emit(
            output,
            lambda: node_data(found, currency),
            lambda: node_table(found, currency, wide=wide),
        )
        return 0


def _announce(outcome: PlanResult, pod: Pod | None) -> None:
    """Of the advice, only what is about this pod."""
    names = [pod.key, f"{pod.namespace}/{pod.owner.name}" if pod.owner else pod.key] if pod else []
    announce(
        notice
        for notice in outcome.plan.notices
        if notice.level is not Level.ADVICE
        or set(names) & set((notice.subject or "").replace(",", " ").split())
    )


def _find_pod(snapshot: Snapshot, key: str) -> Pod:
    if found := snapshot.pods.get(key) or snapshot.waiting_daemons.get(key):
        return found
    namespace, _, name = key.partition("/")
    pods = [*snapshot.pods.values(), *snapshot.waiting_daemons.values()]
    if elsewhere := [pod.namespace for pod in pods if pod.name == name]:
        hint = f"; try -n {some(elsewhere)}"
    elif replicas := [pod.key for pod in pods if pod.owner and pod.owner.name == name]:
        hint = f"; the workload of that name has {some(replicas)}"
    else:
        hint = _did_you_mean(name, (pod.name for pod in pods if pod.namespace == namespace))
    raise InputError(f"the input has no pending or running pod {printable(key)}{hint}")


def _find_node(outcome: PlanResult, name: str) -> Node:
    """By its own name or its NodeClaim's; a node that the plan launches will do too."""
    nodes = {node.claim: node for node in outcome.snapshot.nodes.values() if node.claim}
    nodes |= {launch.node.name: launch.node for launch in outcome.plan.launches}
    nodes |= outcome.snapshot.nodes
    if name not in nodes:
        raise InputError(f"the input has no node {printable(name)}{_did_you_mean(name, nodes)}")
    return nodes[name]


def _did_you_mean(name: str, known: Iterable[str]) -> str:
    alike = [each for each in known if each[:2] == name[:2]][:2000]
    close = get_close_matches(name, alike)
    return f"; did you mean {some(close)}?" if close else ""
