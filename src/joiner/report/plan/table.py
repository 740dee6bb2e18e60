"""A plan for people: totals first, then what to launch, what goes, and what cannot run.

Every list has a limit, so the table is short for any fleet. `wide` lifts the limits.
"""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.model.wording import counted
from joiner.report.layout import Page, columns, hourly, indented, monthly, section, text
from joiner.report.plan import launches, pods, prepaid, removals
from joiner.report.plan.answers import answers, bound_means, model_means
from joiner.report.plan.data import evictions_by_node, gap, nodes_after, prices_as_of
from joiner.report.plan.findings import NO_FINDINGS, Findings

_NEGLIGIBLE = 5e-5  # a price that prints as zero


def plan_table(
    snapshot: Snapshot, plan: Plan, findings: Findings = NO_FINDINGS, *, wide: bool = False
) -> RenderableType:
    return Page(
        _headline(snapshot, plan, findings),
        *_totals(snapshot, plan, findings),
        *(
            section(title, *map(text, lines))
            for title, lines in answers(plan, findings, wide=wide).items()
        ),
        *prepaid.sections(plan, wide),
        *(launches.servers if findings.on_servers else launches.sections)(snapshot, plan, wide),
        *pods.exclusive_cpus(plan, wide),
        *removals.sections(snapshot, plan, wide),
        *pods.preemptions(plan, wide),
        *pods.unschedulable(plan, wide),
    )


def _headline(snapshot: Snapshot, plan: Plan, findings: Findings) -> Text:
    new = {launch.node.name for launch in plan.launches}
    pending = [each.node in new for each in plan.placements if each.pod.node_name is None]
    sentences = []
    if new:
        purpose = f" for {counted(sum(pending), 'pod')}" if any(pending) else ""
        verb = "From scratch, launch" if findings.from_scratch else "Launch"
        noun = "node"
        if findings.on_servers:
            verb, noun = "From scratch, use" if findings.from_scratch else "Add", "server"
        sentences.append(f"{verb} {counted(len(new), noun)}{purpose}.")
    if housed := pending.count(False):
        sentences.append(f"Place {counted(housed, 'pod')} on existing nodes.")
    if plan.removals:
        evictions = evictions_by_node(plan).total()
        moving = f", evicting {counted(evictions, 'pod')}" if evictions else ""
        sentences.append(f"Remove {counted(len(plan.removals), 'node')}{moving}.")
    if not sentences:
        has_pods = snapshot.pods or plan.placements
        sentences.append("Nothing to launch or remove." if has_pods else "No pods to place.")
    headline = text(" ".join(sentences), "bold")
    if plan.unschedulable:
        headline.append(f" {counted(len(plan.unschedulable), 'pod')} cannot run.", "red")
    return headline


def _totals(snapshot: Snapshot, plan: Plan, findings: Findings) -> Iterator[RenderableType]:
    cost = plan.cost
    today = len((findings.today or snapshot).nodes)
    if not (today or plan.launches or plan.prepaid) or (findings.on_servers and not cost.after):
        return

    def row(name: str, nodes: int | None, amount: float, remark: str = "") -> list[str]:
        count = "" if nodes is None else f"{nodes:,}"
        return [name, count, hourly(amount, cost.currency), monthly(amount, cost.currency), remark]

    date = prices_as_of(snapshot.setup)
    remarks = filter(
        None,
        (
            _change(plan) if today and not findings.lost_zone else None,
            "estimated prices" if cost.estimated else date and f"list prices of {date}",
        ),
    )
    rows = [row("Now", today, cost.before)] if today else []
    rows.append(row("Planned", len(nodes_after(snapshot, plan)), cost.after, "; ".join(remarks)))
    rows.append(row("Lower bound", None, cost.lower_bound, _gap(snapshot, plan)))
    if model := findings.karpenter:
        rows.append(row("Karpenter (model)", model.nodes, model.cost, model_means(model, plan)))
    if cost.preferences is not None:
        dear = cost.preferences > _NEGLIGIBLE
        remark = "included; --no-preferences drops them" if dear else "honoured at no cost"
        rows.append(row("Preferences", None, cost.preferences, remark))
    if cost.replica_spread is not None:
        dear = cost.replica_spread > _NEGLIGIBLE
        remark = "included; --no-spread-replicas drops it" if dear else "kept at no cost"
        rows.append(row("Replica spread", None, cost.replica_spread, remark))
    headings = ["", "nodes", "hourly", "monthly", " "]
    yield ""
    yield indented(columns(headings, rows, figures=headings[1:4]))


def _change(plan: Plan) -> str | None:
    before, after = plan.cost.before, plan.cost.after
    if not before or abs(after - before) < _NEGLIGIBLE:
        return None
    if after > 2 * before:
        return f"{after / before:,.1f} times as much"
    return f"{abs(after / before - 1):.1%} {'more' if after > before else 'less'}"


def _gap(snapshot: Snapshot, plan: Plan) -> str:
    fraction = gap(plan.cost)
    return "" if fraction is None else f"gap {fraction:.1%}; {bound_means(snapshot, plan)}"
