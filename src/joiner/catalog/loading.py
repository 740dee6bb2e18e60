"""A catalog from `--catalog`, `--offerings`, `--zones` and `--region`."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from joiner.catalog.catalog_file import REQUIRED_COLUMNS, read_currency, read_types
from joiner.catalog.csv_table import Table, parse_table, read_table
from joiner.catalog.offerings_file import OfferingsFile
from joiner.catalog.regions import LIST_REGION, Region
from joiner.catalog.zones import aws_region, aws_zones, check_flags, exoscale_zone, other_zones
from joiner.model.catalog import UNKNOWN_ZONE, Catalog, PriceSource
from joiner.model.errors import InputError, Level, Notice, Origin
from joiner.model.frozen import FrozenMap
from joiner.model.node_classes import NodeClassKind, NodeClassRef
from joiner.model.wording import some

AWS = "aws"
EXOSCALE = "exoscale"
OTHER = "other"  # a cloud without a built-in catalog
_NO_ZONES = Notice(
    Level.WARNING,
    f"the input names no zone, so all new nodes are planned in one, shown as {UNKNOWN_ZONE!r}.",
    fix="name the provider's zones with --zones.",
)


class _BuiltIn(Struct, frozen=True):
    table: Table
    facts: dict[str, str]  # from the `# key: value` lines above its header


def cloud_of(ref: NodeClassRef | None) -> str:
    if ref and not ref.is_modelled:
        return OTHER
    return EXOSCALE if ref and ref.kind == NodeClassKind.EXOSCALE else AWS


def load_catalog(
    source: str,
    *,
    offerings: Path | None = None,
    zones: Sequence[str] | None = None,
    named_zones: Iterable[str] = (),
    region: str | None = None,
    cloud: str | None = None,
) -> Catalog:
    """The catalog that `source` names: `aws`, `exoscale` or a file.

    `named_zones` are the zones and regions that the input mentions, the most telling first.
    `cloud` says whose types a file lists, `aws` by default; it decides how many zones there are.
    """
    check_flags(zones, region)
    source = AWS if source == OTHER else source  # nothing is planned from it
    is_built_in = source in (AWS, EXOSCALE)
    cloud = source if is_built_in else cloud or AWS
    named = list(named_zones)
    file = OfferingsFile(offerings) if offerings else None
    notices: Iterable[Notice] = ()
    ec2 = None
    if cloud == EXOSCALE:
        region = exoscale_zone(zones, named, region)
        offered_in: tuple[str, ...] = (region,)
    elif cloud == OTHER:
        region, offered_in = other_zones(zones, named, region)
        notices = [_NO_ZONES] if offered_in == (UNKNOWN_ZONE,) else []
    else:
        region, offered_in = aws_zones(zones, [*named, *(file.regions if file else ())], region)
        ec2 = Region(region)
        notices = _region_notices(region, named, ec2 if is_built_in else None)
    if is_built_in:
        catalog = replace(_built_in_catalog(cloud, region, offered_in), notices=tuple(notices))
    else:
        built_in, table = _built_in(AWS if cloud == OTHER else cloud), _read_file(source)
        catalog = Catalog(
            name=source,
            types=FrozenMap(read_types(table, offered_in, built_in.table)),
            region=region,
            currency=read_currency(table) or built_in.facts["currency"],
            zones=offered_in,
            notices=tuple(notices),
            spot_share=ec2.spot_share if ec2 else 1.0,
        )
    if file is None:
        return catalog
    return file.over(catalog, only_its_zones=bool(zones) or cloud == EXOSCALE)


def built_in_rows(cloud: str) -> dict[str, dict[str, object]]:
    """By type, the cells of a built-in catalog that are not empty."""
    table = _built_in(cloud).table
    cells = zip(*(table.optional(column, str) for column in table.columns), strict=True)
    rows = (zip(table.columns, row, strict=True) for row in cells)
    names = table.required("name", str)
    return {name: {k: v for k, v in row if v} for name, row in zip(names, rows, strict=True)}


@cache
def _built_in(cloud: str) -> _BuiltIn:
    text = resources.files(__package__).joinpath(f"data/{cloud}.csv").read_text(encoding="utf-8")
    comments = (line[2:].partition(": ") for line in text.splitlines() if line.startswith("# "))
    facts = {key: value for key, _, value in comments}
    return _BuiltIn(parse_table(text, f"{cloud}.csv", REQUIRED_COLUMNS), facts)


@lru_cache(maxsize=4)
def _built_in_catalog(cloud: str, region: str, zones: tuple[str, ...]) -> Catalog:
    built_in, ec2 = _built_in(cloud), Region(region) if cloud == AWS else None
    catalog = Catalog(
        name=cloud,
        types=FrozenMap(read_types(built_in.table, zones)),
        region=region,
        currency=built_in.facts["currency"],
        prices_as_of=built_in.facts.get("prices as of"),
        zones=zones,
        credit=built_in.facts.get("credit"),
        spot_share=ec2.spot_share if ec2 else 1.0,
    )
    return _with_built_in_prices(catalog, ec2)


def _read_file(source: str) -> Table:
    path = Path(source)
    if source.isalpha() and len(source) < 64 and not path.exists():
        problem = f"{source!r} is neither {AWS}, {EXOSCALE} nor a file"
        raise InputError(problem, Origin(field="--catalog"))
    table = read_table(path, REQUIRED_COLUMNS)
    if not table:
        raise InputError("has a header, but no instance types", Origin(source))
    return table


def _with_built_in_prices(catalog: Catalog, region: Region | None) -> Catalog:
    """Each type's list price in every zone. For EC2, as estimated for the region, and spot too."""
    types = dict(catalog.types)
    for name, each in catalog.types.items():
        if not each.offerings:
            continue
        listed = replace(each.offerings[0], source=PriceSource.LIST)
        kinds = [listed]
        if region:
            on_demand = region.on_demand(name, listed.zone, listed.price_per_hour)
            kinds = [on_demand, region.spot(name, listed.zone, on_demand.price_per_hour)]
        offerings = [replace(kind, zone=zone) for kind in kinds for zone in catalog.zones]
        types[name] = replace(each, offerings=tuple(offerings))
    if region is None:
        return replace(catalog, types=FrozenMap(types))
    unsold = frozenset(filter(region.lacks, types))
    return replace(catalog, types=FrozenMap(types), currency=region.currency, unsold=unsold)


def _region_notices(
    region: str, named: Sequence[str], estimated: Region | None
) -> Iterable[Notice]:
    if foreign := [each for each in named if aws_region(each) not in (None, region)]:
        yield Notice(
            Level.WARNING,
            f"the region is taken to be {region}, so nothing is launched in {some(foreign)}, "
            f"and any node there is priced as in {region}.",
            fix=f"to plan the other region, pass --region {aws_region(foreign[0])}.",
        )
    if estimated and not estimated.has_prices:
        yield Notice(
            Level.WARNING,
            f"joiner has no on-demand prices of {region}, so it assumes those of a typical "
            f"region: {estimated.factor:.2f} times those of {LIST_REGION}.",
            fix="fetch the region's own with `joiner catalog refresh`.",
        )
