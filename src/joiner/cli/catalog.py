"""`joiner catalog`: look at instance types, and fetch them from a cloud."""

import asyncio
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter
from rich.text import Text

from joiner.catalog import AWS, EXOSCALE, load_catalog
from joiner.catalog.survey import Survey
from joiner.catalog.zones import aws_zones, check_flags
from joiner.cli.output import Format, announce, emit
from joiner.library.inputs import NO_INPUTS, Inputs
from joiner.manifests import load
from joiner.manifests.fleet.built_in import EXOSCALE_CLASS
from joiner.manifests.node_classes import default_node_class
from joiner.model.catalog import Catalog, InstanceType, Offering
from joiner.model.errors import InputError, Level, Notice, Origin
from joiner.model.node_classes import NodeClass, NodeClassKind, NodeClassRef
from joiner.model.quantity import MIB, parse_amount
from joiner.model.resources import MEMORY
from joiner.model.wording import counted, printable, some
from joiner.node.machine import Unfit, provision
from joiner.report.catalog import Entry, as_data, as_table, gpus_of

catalog = App(name="catalog", help="List instance types and prices, or fetch them from a cloud.")

_EC2_CLASS = NodeClassRef("karpenter.k8s.aws", NodeClassKind.EC2, "default")


@Parameter(name="*", group="Filters", negative=())
@dataclass(frozen=True, kw_only=True)
class Filters:
    arch: Literal["amd64", "arm64"] | None = None
    min_cpu: Annotated[int, Parameter(help="In vCPUs.")] = 0
    max_cpu: int | None = None
    min_memory: Annotated[str | None, Parameter(help="As advertised, such as 16Gi.")] = None
    max_memory: str | None = None
    min_gpus: int = 0
    max_price: Annotated[float | None, Parameter(help="An hour.")] = None
    capacity_type: Literal["on-demand", "spot", "reserved"] | None = None

    def offerings(self, instance_type: InstanceType) -> list[Offering]:
        """None, unless the type passes."""
        memory = instance_type.memory_mib * MIB
        passes = (
            _bytes(self.min_memory, "--min-memory", 0)
            <= memory
            <= _bytes(self.max_memory, "--max-memory", memory)
            and self.arch in (None, instance_type.arch)
            and self.min_cpu <= instance_type.vcpus <= _at_most(self.max_cpu)
            and self.min_gpus <= gpus_of(instance_type)
        )
        return [
            each
            for each in (instance_type.offerings if passes else ())
            if each.price_per_hour <= _at_most(self.max_price)
            and self.capacity_type in (None, each.capacity_type)
            and (self.capacity_type or not each.is_estimated_spot)
        ]


@catalog.command(name="list")
def list_types(
    *patterns: str,
    node_class: str | None = None,
    sort: Literal["price", "name", "cpu", "memory"] = "price",
    filters: Filters | None = None,
    inputs: Inputs = NO_INPUTS,
    output: Format = "table",
) -> None:
    """Show the types on offer, with allocatable, topology and prices.

    Parameters
    ----------
    patterns
        Names to show, such as m7g.large or 'c7*'. By default, all.
    node_class
        The node class among the input that decides allocatable, if there are several.
    sort
        What to order them by.
    """
    manifests = inputs.read() if inputs.files or inputs.live else load([])
    chosen = _node_class(manifests.node_classes, node_class, inputs.catalog)
    source = inputs.catalog_for(manifests, chosen.ref)
    unfit: list[str] = []
    entries = list(_entries(source, chosen, patterns, filters or Filters(), unfit))
    entries.sort(key=lambda each: (each.figure(sort), each.instance_type.name))
    notices = [*manifests.notices, *source.notices]
    if unfit:
        message = f"left out what cannot take the node class: {some(unfit)}"
        notices.append(Notice(Level.INFO, message))
    announce(notices)
    emit(output, lambda: as_data(source, entries), lambda: as_table(source, entries), wrap=False)


@catalog.command
def refresh(
    *,
    out: Path,
    cloud: Annotated[Literal["aws", "exoscale"], Parameter(name=["--cloud", "--catalog"])] = "aws",
    offerings_out: Path | None = None,
    region: str | None = None,
    partial: Annotated[bool, Parameter(negative=())] = False,
    output: Format = "table",
) -> int:
    """Write a cloud's types and prices to files for --catalog and --offerings.

    Parameters
    ----------
    out
        The catalog file.
    cloud
        Which to ask, with its SDK's usual credentials and endpoint settings.
    offerings_out
        The file of prices by zone and capacity type. By default, NAME.offerings.csv beside --out.
    region
        The AWS region or Exoscale zone. By default, the SDK's.
    partial
        Replace an earlier catalog even if some prices could not be had.
    """
    check_flags(None, region)
    if out.is_dir():
        raise InputError("is a folder; name a file", Origin(str(out)))
    offerings_out = offerings_out or out.with_suffix(".offerings.csv")
    if out.resolve() == offerings_out.resolve():
        raise InputError("--out and --offerings-out must differ")
    survey = asyncio.run(_survey(cloud, region))
    announce(Notice(Level.WARNING, each) for each in survey.problems)
    if survey.problems and not partial and _is_catalog(out, cloud):
        announce([Notice(Level.WARNING, "is kept as it was.", str(out), "Pass --partial.")])
        return 1
    heading = f"# {cloud} in {survey.region}, as of {datetime.now(UTC):%Y-%m-%d}\n"
    assumed = aws_zones(None, (), survey.region)[1] if cloud == AWS else ()
    texts = {offerings_out: survey.offerings_text(assumed), out: survey.catalog_text()}
    _replace({path: heading + text for path, text in texts.items()})
    written = {"catalog": str(out), "offerings": str(offerings_out), "region": survey.region}
    flags = " ".join(f"--{flag} {value}" for flag, value in written.items())
    summary = f"Wrote {counted(len(survey.rows), 'type')}. Use them with {flags}"
    facts = {"types": len(survey.rows), "zones": survey.zones, "problems": survey.problems}
    emit(output, lambda: {**written, **facts}, lambda: Text(printable(summary)))
    return 1 if survey.problems else 0


def _node_class(given: Sequence[NodeClass], name: str | None, source: str | None) -> NodeClass:
    found = [each for each in given if name in (None, each.ref.name)]
    if not found and name is None:
        return default_node_class(EXOSCALE_CLASS if source == EXOSCALE else _EC2_CLASS)
    if len(found) != 1:
        names = some(each.ref.name for each in given) or "none"
        raise InputError(f"must name one of the input's: {names}", Origin(field="--node-class"))
    return found[0]


def _entries(
    source: Catalog,
    node_class: NodeClass,
    patterns: Sequence[str],
    filters: Filters,
    unfit: list[str],
) -> Iterator[Entry]:
    for name, instance_type in source.types.items():
        is_named = not patterns or any(fnmatchcase(name, each) for each in patterns)
        if (
            is_named
            and name not in source.unsold
            and (offerings := filters.offerings(instance_type))
        ):
            try:
                yield Entry(instance_type, provision(instance_type, node_class.config), offerings)
            except Unfit:
                unfit.append(name)


def _at_most(limit: float | None) -> float:
    return math.inf if limit is None else limit


def _bytes(quantity: str | None, flag: str, otherwise: int) -> int:
    try:
        return otherwise if quantity is None else parse_amount(MEMORY, quantity)
    except ValueError as error:
        raise InputError(str(error), Origin(field=flag)) from None


async def _survey(cloud: str, region: str | None) -> Survey:
    from joiner.clouds import aws, exoscale  # `list` does not pay for an HTTP library
    from joiner.clouds.interface import CloudError

    source = aws.Surveyor(aws.Api(region)) if cloud == AWS else exoscale.Types(exoscale.Api(region))
    try:
        survey = await source.survey()
    except CloudError as error:
        raise InputError(f"nothing was written: {printable(str(error))}") from None
    survey.catalog()  # what can't be read back is an error now
    return survey


def _is_catalog(path: Path, cloud: str) -> bool:
    try:
        load_catalog(str(path.absolute()), cloud=cloud)
    except InputError:
        return False
    return True


def _replace(texts: Mapping[Path, str]) -> None:
    """All are on disk before any takes its place, so a reader never sees half a file."""
    staged = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in texts}
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged[path].open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        for path in texts:
            staged[path].replace(path)
    except OSError as error:
        for leftover in staged.values():
            with suppress(OSError):
                leftover.unlink()
        raise InputError(f"cannot write it: {error.strerror}", Origin(str(path))) from None
