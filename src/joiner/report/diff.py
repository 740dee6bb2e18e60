"""What `joiner diff` prints: short enough for a comment on a pull request."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from rich.console import RenderableType

from joiner.model.errors import Notice
from joiner.model.resources import CPU, MEMORY, PODS
from joiner.model.wording import counted, readable, some
from joiner.planner.costs.comparison import Basis, Comparison, WorkloadChange
from joiner.report.cost import price_basis
from joiner.report.layout import HOURS_A_MONTH, Page, columns, indented, monthly, text

_MOST_WORKLOADS = 20
_HALF_A_CENT = 0.005 / HOURS_A_MONTH
_FIGURES = ("before", "after", "change")


class Limit(Struct, frozen=True):
    """`--max-increase`."""

    amount: float  # by the month, or in percent
    is_percent: bool

    def per_hour(self, before: float) -> float:
        return before * self.amount / 100 if self.is_percent else self.amount / HOURS_A_MONTH


class DiffReport(Struct, frozen=True, kw_only=True):
    comparison: Comparison
    limit: Limit | None
    prices_as_of: str | None
    left_out: Sequence[str]  # sentences on what the totals lack
    notices: Sequence[Notice]

    @property
    def limit_per_hour(self) -> float | None:
        return self.limit.per_hour(self.comparison.before.total) if self.limit else None

    @property
    def is_past_limit(self) -> bool:
        """By the amounts as they are printed."""
        most = self.limit_per_hour
        return most is not None and self.comparison.change > most + _HALF_A_CENT

    @property
    def ok(self) -> bool:
        return not (self.is_past_limit or self.comparison.newly_unschedulable)


def diff_data(report: DiffReport) -> dict[str, object]:
    found = report.comparison
    return {
        "currency": found.after.currency,
        "before": found.before.total,
        "after": found.after.total,
        "change": found.change,
        "basis": found.basis,
        "estimated": found.estimated,
        "pricesAsOf": report.prices_as_of,
        "nodes": _sides(len(found.before.nodes), len(found.after.nodes)),
        "maxIncrease": report.limit_per_hour,
        "pastLimit": report.is_past_limit,
        "workloads": [
            {
                "name": each.name,
                "before": each.before,
                "after": each.after,
                "pods": _sides(*each.pods),
                "unschedulable": _sides(*each.unschedulable),
                "requests": _sides(*(side.formatted() for side in each.requests)),
                "constraintsChanged": each.constraints_changed,
            }
            for each in found.workloads
        ],
        "settings": found.settings,
        "leftOut": report.left_out,
    }


def diff_table(report: DiffReport, *, wide: bool) -> RenderableType:
    found = report.comparison
    parts: list[RenderableType] = [text(_headline(found), "bold"), *_verdicts(report)]
    parts += (text(each, "yellow") for each in report.left_out)
    parts += [
        "",
        indented(columns(["", "what changed", *_FIGURES], _rows(found, wide), figures=_FIGURES)),
    ]
    note = f"By the month{price_basis(found.estimated, report.prices_as_of)}."
    if found.basis is Basis.REQUESTS:
        note += (
            " The change is within the noise of packing, so it is priced by its requests."
            " The fleet's own price moves in steps of a node."
        )
    return Page(*parts, indented(text(note, "dim")))


def _sides(before: object, after: object) -> dict[str, object]:
    return {"before": before, "after": after}


def _headline(found: Comparison) -> str:
    about = "an estimated " if found.estimated else ""
    before, currency = found.before.total, found.after.currency
    if abs(found.change) < _HALF_A_CENT:
        return f"This change keeps the bill at {about}{monthly(before, currency)} a month."
    verb = "adds" if found.change > 0 else "saves"
    share = f" ({found.change / before:+,.1%})" if before else ""
    return f"This change {verb} {about}{monthly(abs(found.change), currency)} a month{share}."


def _verdicts(report: DiffReport) -> Iterator[RenderableType]:
    found = report.comparison
    if (limit := report.limit) and (most := report.limit_per_hour) is not None:
        amount = f"{monthly(most, found.after.currency)} a month"
        amount = f"{limit.amount:g}%, or {amount}" if limit.is_percent else amount
        if report.is_past_limit:
            yield text(f"That is past the limit of {amount}.", "red")
        else:
            yield text(f"That is within the limit of {amount}.")
    if count := found.newly_unschedulable:
        names = (w.name for w in found.workloads if w.unschedulable[1] > w.unschedulable[0])
        words = f"After it, {counted(count, 'more pod')} cannot run, and so cost nothing here"
        yield text(f"{words}: {some(names)}.", "red")


def _rows(found: Comparison, wide: bool) -> Iterator[list[str]]:
    currency, workloads = found.after.currency, found.workloads

    def signed(amount: float) -> str:
        return "+" * (amount >= _HALF_A_CENT) + monthly(amount, currency)

    def row(name: str, what: str, before: float, after: float) -> list[str]:
        return [
            name,
            what,
            monthly(before, currency),
            monthly(after, currency),
            signed(after - before),
        ]

    shown = (
        workloads if wide or len(workloads) <= _MOST_WORKLOADS + 1 else workloads[:_MOST_WORKLOADS]
    )
    yield from (row(each.name, _what_changed(each), each.before, each.after) for each in shown)
    if rest := workloads[len(shown) :]:
        amounts = sum(each.before for each in rest), sum(each.after for each in rest)
        yield row(f"{len(rest):,} more workloads", "--wide lists them", *amounts)
    if found.settings or abs(found.rest) >= _HALF_A_CENT:
        what = some(found.settings) or "how the other pods pack"
        yield ["the rest", what, "", "", signed(found.rest)]
    nodes = _step("nodes", f"{len(found.before.nodes):,}", f"{len(found.after.nodes):,}")
    yield row("the fleet", nodes, found.before.total, found.after.total)


def _what_changed(workload: WorkloadChange) -> str:
    """Such as "pods 3 → 4, cpu 500m → 1", with the requests of one pod."""
    before, after = workload.pods
    if not (before and after):
        return f"{'new' if after else 'gone'}, {counted(before or after, 'pod')}"
    parts = [_step("pods", f"{before:,}", f"{after:,}")] * (before != after)
    old, new = workload.requests
    for name in dict.fromkeys((CPU, MEMORY, *old, *new)):
        each = round(old[name] / before), round(new[name] / after)
        if each[0] != each[1] and name != PODS:
            parts.append(_step(name, *(readable(name, amount) for amount in each)))
    parts += ["constraints"] * workload.constraints_changed
    if any(workload.unschedulable):
        parts.append(_step("cannot run", *(f"{count:,}" for count in workload.unschedulable)))
    return ", ".join(parts)


def _step(name: str, before: str, after: str) -> str:
    return f"{name} {before}" if before == after else f"{name} {before} → {after}"
