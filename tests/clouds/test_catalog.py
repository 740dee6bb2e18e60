"""`joiner catalog`, the controller's refresh, and the clouds' flags."""

import gzip
import json
import sys
from datetime import UTC, datetime
from functools import cache
from importlib import resources
from types import SimpleNamespace

import pytest
import yaml
from botocore.validate import validate_parameters
from msgspec.structs import replace

from joiner.catalog import load_catalog
from joiner.cli.clouds import Shopping
from joiner.clouds import aws
from joiner.clouds.aws import prices
from joiner.clouds.catalog import CatalogRefresher
from joiner.clouds.interface import CloudError
from joiner.model.node_classes import NodeClassRef

EC2_CLASS = NodeClassRef("karpenter.k8s.aws", "EC2NodeClass", "default")
A, D = "us-east-1a", "us-east-1d"


@cache
def described():
    source = resources.files("moto") / "ec2/resources/instance_types.json.gz"
    return json.loads(gzip.decompress(source.read_bytes()))


def product(name, usd):
    term = {"priceDimensions": {"rate": {"pricePerUnit": {"USD": usd}}}}
    attributes = {"instanceType": name}
    return json.dumps({"product": {"attributes": attributes}, "terms": {"OnDemand": {"a": term}}})


def quote(name, price, day):
    when = datetime(2026, 1, day, tzinfo=UTC)
    return {"InstanceType": name, "AvailabilityZone": A, "SpotPrice": price, "Timestamp": when}


@pytest.fixture
def pages(ec2, monkeypatch):
    """By listing, the pages that AWS answers with; `None` fails. moto has neither pages nor
    prices, and a Stubber wants one order of calls, so this answers at the Stubber's own hook."""
    places = [("m5.large", A), ("m5.large", D), ("c7g.large", A)]
    pages = {
        "InstanceTypes": [[described()["m5.large"]], [], [described()["c7g.large"]]],
        "InstanceTypeOfferings": [[{"InstanceType": n, "Location": z}] for n, z in places],
        "SpotPriceHistory": [[quote("m5.large", "0.04", 2)], [quote("m5.large", "0.09", 1)]],
        "PriceList": [[product("m5.large", "0.1000")], [product("c7g.large", "0.0700")]],
    }

    def answer(model, params, **_):
        body = params["body"]
        number = int((body if isinstance(body, dict) else json.loads(body)).get("NextToken", 0))
        [key] = pages.keys() & model.output_shape.members
        if pages[key][number] is None:
            return SimpleNamespace(status_code=503), {"Error": {"Code": "Unavailable"}}
        page = {key: pages[key][number]}
        page |= {"NextToken": str(number + 1)} if pages[key][number + 1 :] else {}
        validate_parameters(page, model.output_shape)
        return SimpleNamespace(status_code=200), page

    clients = [ec2.api.client(each) for each in ("ec2", "pricing")]
    monkeypatch.setattr(aws, "Api", lambda _region: ec2.api)
    for client in clients:
        client.meta.events.register("before-call", answer)
    yield pages
    for client in clients:
        client.meta.events.unregister("before-call", answer)


def offerings(catalog, name):
    return {(o.zone, o.capacity_type): o.price_per_hour for o in catalog.types[name].offerings}


def test_a_refresh_writes_files_that_the_other_commands_read_back(joiner, pages, tmp_path):
    done = joiner("catalog", "refresh", "--out", tmp_path / "ec2.csv", "-o", "json")
    assert (done.status, done.err, done.json["zones"]) == (0, "", [A, D])
    catalog = load_catalog(done.json["catalog"], offerings=tmp_path / "ec2.offerings.csv")
    on_demand = {(zone, "on-demand"): 0.1 for zone in (A, D)}
    assert offerings(catalog, "m5.large") == on_demand | {(A, "spot"): 0.04}
    assert offerings(catalog, "c7g.large") == {(A, "on-demand"): 0.07}
    for name, built_in in load_catalog("aws").types.items():
        if name in catalog.types:
            assert replace(catalog.types[name], offerings=()) == replace(built_in, offerings=())


@pytest.mark.parametrize(("listing", "status"), [("InstanceTypes", 2), ("PriceList", 1)])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_failed_or_empty_listing_keeps_the_last_good_files(
    joiner, pages, tmp_path, listing, status, is_empty
):
    command = ("catalog", "refresh", "--out", tmp_path / "ec2.csv")
    assert joiner(*command).status == 0
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    pages[listing] = [[]] if is_empty else [pages[listing][0], None]
    done = joiner(*command)
    assert done.status == status
    assert ("listed nothing" if is_empty else "Unavailable") in done.err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_without_a_good_file_the_missing_prices_have_stand_ins(joiner, pages, tmp_path):
    pages["PriceList"], pages["SpotPriceHistory"] = [None], [[quote("m5.large", "0.00001", 1)]]
    done = joiner("catalog", "refresh", "--out", tmp_path / "ec2.csv")
    assert done.status == 1
    assert "built-in prices are used" in done.err
    assert "spot prices are under 1%" in done.err
    catalog = load_catalog(str(tmp_path / "ec2.csv"), offerings=tmp_path / "ec2.offerings.csv")
    assert set(offerings(catalog, "m5.large").values()) == {0.096}


def test_estimates_for_a_failed_listing_stay_estimates_in_the_files(joiner, pages, tmp_path):
    pages["SpotPriceHistory"] = [None]
    assert (
        "spot prices are estimated" in joiner("catalog", "refresh", "--out", tmp_path / "a.csv").err
    )
    catalog = load_catalog(str(tmp_path / "a.csv"), offerings=tmp_path / "a.offerings.csv")
    on_demand, spot = catalog.types["c7g.large"].offerings
    assert (on_demand.source, spot.source) == ("file", "estimate")
    assert spot.price_per_hour < 0.6 * on_demand.price_per_hour


@pytest.mark.anyio
async def test_auto_mode_gets_live_prices_in_place_of_estimates(pages):
    market = Shopping(catalog=None, offerings=None, zones=(), region=None).ec2_market()
    catalog = await market.catalog(NodeClassRef("eks.amazonaws.com", "NodeClass", "default"))
    assert {o.source for each in catalog.types.values() for o in each.offerings} == {"live"}
    [spot] = (o for o in catalog.types["m5.large"].offerings if o.capacity_type == "spot")
    assert (spot.price_per_hour, spot.error) == (0.04, 0)
    assert spot.interruption_band in range(5)


@pytest.mark.anyio
async def test_the_controllers_catalog_follows_the_api_and_outlasts_its_failures(
    ec2, pages, monkeypatch, caplog
):
    monkeypatch.setattr(prices, "_LISTS_FRESH_S", 0)
    market = CatalogRefresher(["EC2NodeClass"], aws.Surveyor(ec2.api).survey, zones=[D], every_s=0)
    types, pages["InstanceTypes"] = pages["InstanceTypes"], [None]
    with pytest.raises(CloudError, match="DescribeInstanceTypes"):
        await market.catalog(EC2_CLASS)
    pages["InstanceTypes"] = types
    first = await market.catalog(EC2_CLASS)
    assert await market.catalog(EC2_CLASS) is first
    assert first.prices_fresh
    pages["PriceList"] = [[product("m5.large", "0.2")]]
    assert offerings(await market.catalog(EC2_CLASS), "m5.large") == {(D, "on-demand"): 0.2}
    pages["PriceList"] = pages["InstanceTypes"] = [None]
    assert offerings(await market.catalog(EC2_CLASS), "m5.large") == {(D, "on-demand"): 0.2}
    assert "the last answer stands" in caplog.text
    assert (await market.catalog(EC2_CLASS)).prices_fresh is False
    assert await market.catalog(replace(EC2_CLASS, kind="ExoscaleNodeClass")) is None


def test_exoscales_types_are_written_too(joiner, sks, tmp_path):
    path = tmp_path / "sks.csv"
    assert joiner("catalog", "refresh", "--cloud=exoscale", "--out", path).status == 0
    listed = joiner("catalog", "list", "--catalog", path, "-o", "json").json
    assert listed["currency"] == "EUR"
    assert [each["name"] for each in listed["types"]] == [
        f"standard.{size}" for size in ("medium", "large", "huge")
    ]


def test_the_list_shows_allocatable_topology_and_prices(joiner):
    [shown] = yaml.safe_load(joiner("catalog", "list", "m5.large", "-o", "yaml").out)["types"]
    assert (shown["allocatable"]["memory"], shown["pricePerHour"]) == ("6970Mi", 0.096)
    assert shown["topology"] == {"sockets": 1, "numaNodes": 1, "l3Groups": 1, "threadsPerCore": 2}
    row = joiner("catalog", "list", "m5.large").out.splitlines()[1]
    assert " ".join(row.split()) == "m5.large amd64 2 8Gi 1930m 6970Mi 29 1/1/1/2 $0.0960"


def test_a_wide_list_keeps_each_type_on_one_line(joiner, tmp_path):
    path = tmp_path / "offerings.csv"
    path.write_text("name,zone,capacity_type,price_per_hour\ng5.xlarge,us-east-1a,spot,0.4\n")
    out = joiner("catalog", "list", "g5.xlarge", "r8idn.metal-96xl", "--offerings", path).out
    assert [row.split()[0] for row in out.splitlines()[1:3]] == ["g5.xlarge", "r8idn.metal-96xl"]


def test_filters_and_a_node_class_narrow_the_list(joiner, tmp_path):
    def names(*flags):
        return [each["name"] for each in joiner("catalog", "list", *flags, "-ojson").json["types"]]

    sizes = ("--min-cpu=4", "--max-memory=16Gi", "--arch=arm64")
    assert names("?7g.*", "m5.*", *sizes) == ["c7g.xlarge", "m7g.xlarge", "c7g.2xlarge"]
    assert names("g5.*", "m5.*", "--min-gpus=1", "--max-price=1.1") == ["g5.xlarge"]
    assert names("--capacity-type=reserved") == []
    assert names("m5.*", "--capacity-type=spot", "--max-price=0.05") == ["m5.large"]
    node_class = {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass"}
    node_class |= {"metadata": {"name": "a"}, "spec": {"kubelet": {"kubeReserved": {"cpu": "40"}}}}
    (path := tmp_path / "class.json").write_text(json.dumps(node_class))
    assert names("m7g.*xlarge", "-f", path) == ["m7g.12xlarge", "m7g.16xlarge"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("catalog list --min-memory=lots", "--min-memory"),
        ("catalog list --node-class=absent", "--node-class"),
        ("catalog refresh --out=.", "is a folder"),
        ("run --cloud=aws", "needs --cluster-name"),
        ("run --cloud=aws --cluster-name=a*", "--cluster-name"),
        ("run --cloud=aws --cluster-name=a --cluster-ca=absent.pem", "--cluster-ca"),
        ("run --cloud=aws --cluster-name=a --service-cidr=10.0.0.1/8", "--service-cidr"),
        ("run --cloud=aws --cluster-name=a --cluster-endpoint=ftp://a", "no https URL"),
        ("catalog refresh --out=unwritten --cloud=exoscale --region=moon", "not an Exoscale zone"),
    ],
)
def test_bad_arguments_are_named(joiner, fakes, arguments, words):
    done = joiner(*arguments.split())
    assert done.status == 2
    assert words in done.err


@pytest.mark.parametrize(("cloud", "module"), [("aws", "boto3"), ("exoscale", "exoscale")])
def test_a_missing_sdk_is_named_with_its_extra(joiner, fakes, monkeypatch, tmp_path, cloud, module):
    monkeypatch.setitem(sys.modules, module, None)
    done = joiner("catalog", "refresh", f"--cloud={cloud}", "--out", tmp_path / "types.csv")
    assert (done.status, done.err.split(": ")[-1]) == (2, f"pip install 'joiner[{cloud}]'\n")
