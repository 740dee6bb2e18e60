"""A simulation as a table and as JSON."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from joiner.model.simulation import Result, Simulation
from joiner.model.wording import counted, some

_MODEL_NOTE = "(model): an imitation of Karpenter's rules, written from its source; not Karpenter."


def simulation_data(simulation: Simulation) -> dict[str, object]:
    conditions = simulation.conditions
    data: dict[str, object] = {
        "results": [_result_data(each, simulation.lower_bound) for each in simulation.results],
        "currency": simulation.currency,
        "startSeconds": simulation.start_s,
        "endSeconds": simulation.end_s,
        "pods": simulation.pods,
        "world": {
            "bootSeconds": conditions.boot_s,
            "graceSeconds": conditions.grace_s,
            "scoring": conditions.scoring,
            "seed": conditions.seed,
            "spotInterruptions": conditions.interruptions_per_hour,
            "spotBands": conditions.band_factor,
            "spotDrift": conditions.spot_drift,
            "stockOuts": conditions.stock_out_share,
        },
    }
    if recorded := simulation.recorded:
        data["recorded"] = {
            "cost": _money(recorded.cost),
            "estimated": recorded.estimated,
            "nodes": recorded.nodes,
            "hours": round(recorded.hours, 3),
            "unpricedNodes": recorded.unpriced,
            "assumedOnDemand": recorded.assumed_on_demand,
        }
    if simulation.frontier:
        data["frontier"] = [
            {
                "consolidation": each.consolidation,
                "cost": _money(each.cost),
                "evictions": each.evictions,
            }
            for each in simulation.frontier
        ]
    return data


def simulation_table(simulation: Simulation) -> RenderableType:
    hours = (simulation.end_s - simulation.start_s) / 3600
    parts: list[RenderableType] = [
        f"{simulation.pods:,} pods over {hours:,.1f} hours. No fleet could have held them for less "
        f"than {simulation.lower_bound:,.2f} {simulation.currency}."
        + (" Costs are at estimated prices." if simulation.estimated else ""),
        _results_table(simulation),
    ]
    for result in simulation.results:
        if found := incidents(result):
            parts.append(f"{result.contender.label}: {', '.join(found)}.")
        if result.savings and result.savings.expected:
            parts.append(
                f"{result.contender.label} expected its moves to save "
                f"{result.savings.expected:,.2f} {simulation.currency}. They saved "
                f"{result.savings.realized:,.2f}."
            )
    if note := recorded_note(simulation):
        parts.append(note)
    if any(result.contender.is_model for result in simulation.results):
        parts.append(_MODEL_NOTE)
    if simulation.frontier:
        parts.append(_frontier_table(simulation))
    return Group(*parts)


def _result_data(result: Result, lower_bound: float) -> dict[str, object]:
    waits, savings = result.waits, result.savings
    return {
        "policy": result.contender,
        "model": result.contender.is_model,
        "cost": _money(result.cost),
        "estimated": result.estimated,
        "lowerBound": _money(lower_bound),
        "evictions": result.evictions,
        "mostEvictionsOfOnePod": result.most_evictions_of_one_pod,
        "launches": result.launches,
        "waitSeconds": {
            "p50": round(waits.p50, 3),
            "p99": round(waits.p99, 3),
            "max": round(waits.longest, 3),
        },
        "neverScheduled": result.never_scheduled,
        "neverScheduledPods": result.never_scheduled_pods,
        "tooBrief": result.too_brief,
        "rejections": result.rejections,
        "preemptions": result.preemptions,
        "interruptions": result.interruptions,
        "interruptedPods": result.interrupted_pods,
        "stockOuts": result.stock_outs,
        "abandonedRemovals": result.abandoned,
        "savings": savings
        and {"expected": _money(savings.expected), "realized": _money(savings.realized)},
    }


def _money(amount: float) -> float:
    return round(amount, 6)


def _results_table(simulation: Simulation) -> Table:
    table = _table(
        "policy",
        f"cost, {simulation.currency}",
        "× bound",
        "evictions",
        "most of\none pod",
        "launches",
        "wait, s\np50 / p99",
    )
    for result in simulation.results:
        table.add_row(
            result.contender.label,
            *_outcome(result.cost, result.evictions, simulation),
            f"{result.most_evictions_of_one_pod:,}",
            f"{result.launches:,}",
            f"{result.waits.p50:,.0f} / {result.waits.p99:,.0f}",
        )
    if (cost := recorded_cost(simulation)) is not None:
        table.add_row("the nodes that ran", *_outcome(cost, 0, simulation)[:2])
    return table


def _frontier_table(simulation: Simulation) -> Table:
    table = _table("joiner's dial", f"cost, {simulation.currency}", "× bound", "evictions")
    for point in simulation.frontier:
        table.add_row(
            f"{point.consolidation:g}", *_outcome(point.cost, point.evictions, simulation)
        )
    return table


def _table(first: str, *numeric: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in numeric:
        table.add_column(heading, justify="right")
    return table


def _outcome(cost: float, evictions: int, simulation: Simulation) -> tuple[str, str, str]:
    ratio = f"{cost / simulation.lower_bound:.3f}" if simulation.lower_bound else "–"
    return f"{cost:,.2f}", ratio, f"{evictions:,}"


def recorded_cost(simulation: Simulation) -> float | None:
    """The real bill, if it is whole and so can stand beside the policies'."""
    recorded = simulation.recorded
    return recorded.cost if recorded and not recorded.unpriced else None


def recorded_note(simulation: Simulation) -> str:
    recorded = simulation.recorded
    if recorded is None:
        return ""
    if recorded.unpriced:
        return (
            f"The real bill is unknown. Of the {counted(recorded.nodes, 'node')} that ran, "
            f"{len(recorded.unpriced):,} had no type that the catalog prices: "
            f"{some(recorded.unpriced)}. The others cost {recorded.cost:,.2f} "
            f"{simulation.currency}."
        )
    prices = "estimated prices" if recorded.estimated else "the policies' prices"
    assumed = recorded.assumed_on_demand
    return (
        f"The real bill is for {counted(recorded.nodes, 'node')} over {recorded.hours:,.1f} hours, "
        f"at {prices}. "
        + (f"{assumed:,} had no capacity type, and count as on-demand. " if assumed else "")
        + "The policies bear only those DaemonSets and constraints that the files have."
    )


def incidents(result: Result) -> list[str]:
    counts = {
        f"pod(s) never scheduled ({some(result.never_scheduled_pods)})": result.never_scheduled,
        "pod(s) too brief to wait for a node": result.too_brief,
        "rejection(s) by a kubelet": result.rejections,
        "pod(s) preempted": result.preemptions,
        "spot node(s) interrupted": result.interruptions,
        "offering(s) out of stock": result.stock_outs,
        "removal(s) abandoned": result.abandoned,
    }
    return [f"{count:,} {what}" for what, count in counts.items() if count]
