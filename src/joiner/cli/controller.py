"""`joiner run`."""

import asyncio
import gc
import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter
from msgspec.structs import replace

from joiner.catalog import AWS, EXOSCALE, load_catalog
from joiner.catalog.loading import cloud_of
from joiner.cli.clouds import CloudFlags, CloudFor, Shopping
from joiner.cli.stopping import stop_requests
from joiner.clouds.interface import Cloud
from joiner.clouds.local import LocalCloud, unless_cloud_nodes
from joiner.controller.journal import log_to_stderr
from joiner.controller.process import Options, Replica
from joiner.controller.timing import Timing
from joiner.kube import Client
from joiner.library.cluster import Cluster
from joiner.library.inputs import ReplacesPods, load_commitments
from joiner.library.policy import PolicyFlags
from joiner.live.setups import CatalogFor
from joiner.manifests.workloads.replacement import checked_kinds
from joiner.model.catalog import UNKNOWN_ZONE, Catalog
from joiner.model.errors import InputError
from joiner.model.node_classes import NodeClassRef

_ADDRESS = re.compile(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})")
_DEFAULT_ADDRESSES = (("127.0.0.1", 8080), ("127.0.0.1", 0))
_MARKET = Parameter(group="Catalog")


def run(
    *,
    cloud: Literal["local", "karpenter", "aws", "exoscale"],
    dry_run: Annotated[bool, Parameter(negative=())] = False,
    listen: str | None = None,
    namespace: Annotated[str | None, Parameter(name=["--namespace", "-n"])] = None,
    pause_disruption: Annotated[bool, Parameter(negative=())] = False,
    hints: Annotated[bool, Parameter(negative=())] = False,
    boot_seconds: float = 5.0,
    kubelets: bool = True,
    log_format: Literal["json", "text"] = "json",
    log_level: Literal["debug", "info", "warning"] = "info",
    catalog: Annotated[str | None, _MARKET] = None,
    offerings: Annotated[Path | None, _MARKET] = None,
    commitments: Annotated[Path | None, _MARKET] = None,
    zones: Annotated[
        list[str] | None, _MARKET, Parameter(consume_multiple=True, negative=())
    ] = None,
    region: Annotated[str | None, _MARKET] = None,
    workload_partitioning: Annotated[bool, Parameter(negative=())] = False,
    replaces_pods: ReplacesPods = None,
    cluster: Cluster | None = None,
    real: CloudFlags | None = None,
    policy: PolicyFlags | None = None,
    timing: Annotated[
        Timing | None, Parameter(group=Group("Waits, in seconds", sort_key=2))
    ] = None,
) -> None:
    """Launch, consolidate and replace a cluster's nodes until stopped.

    Parameters
    ----------
    cloud
        Where machines come from. `local` plays them and their kubelets within the API server, and
        refuses a cluster that has a real cloud's nodes.
        With `karpenter`, an installed Karpenter launches them, in the pools handed over to joiner.
    dry_run
        Only read, and log what would be done.
    listen
        HOST:PORT for /metrics, /healthz and /readyz. By default 127.0.0.1:8080, or any free port
        if that is taken.
    namespace
        Where the lease and the ConfigMap joiner-state are. By default, the pod's or the context's.
    pause_disruption
        Launch nodes, but remove none.
    hints
        While idle, search for nodes to fold into the next launch. It seldom lowers the bill.
    boot_seconds
        How long a local machine takes to register.
    kubelets
        Whether the local cloud plays its nodes' kubelets, or leaves that to a tool such as kwok.
    log_format
        One JSON object a line, or plain text.
    log_level
        The least that is logged.
    catalog
        aws, exoscale or a CSV file. By default, as each node class implies.
    offerings
        A CSV file of prices by zone and capacity type.
    commitments
        A YAML file of Savings Plans and Reserved Instances.
    zones
        The zones to buy in, separated by commas.
    region
        The region to buy in.
    workload_partitioning
        Run OpenShift's management pods on the reserved CPUs.
    """
    if not 0 <= boot_seconds < math.inf:
        raise InputError(f"--boot-seconds must be 0 or more, not {boot_seconds}")
    clouds: dict[str, CloudFor] = {}
    log_to_stderr(log_format, log_level)
    shopping = Shopping(catalog=catalog, offerings=offerings, zones=zones or (), region=region)
    market = shopping.ec2_market() if cloud == "karpenter" and not catalog else None
    if cloud in (AWS, EXOSCALE):
        region, clouds[cloud] = (real or CloudFlags()).connect(
            cloud, shopping, cluster or Cluster()
        )
    options = Options(
        namespace=namespace or "",
        addresses=(_address(listen),) if listen is not None else _DEFAULT_ADDRESSES,
        catalog_for=_catalogs(catalog, offerings, zones or (), region),
        fetch_catalog=market.catalog if market else None,
        commitments=load_commitments(commitments),
        policy=replace((policy or PolicyFlags()).policy(), hints=hints),
        timing=timing or Timing(),
        workload_partitioning=workload_partitioning,
        replaces_pods=checked_kinds(replaces_pods),
        paused=pause_disruption,
        dry_run=dry_run,
        guard=unless_cloud_nodes if cloud == "local" else None,
    )
    clouds |= {
        "local": lambda client, home: LocalCloud(
            client, home, boot_s=boot_seconds, kubelets=kubelets
        ),
    }
    gc.freeze()  # so that the collection after each change of a pool skips all that is imported
    asyncio.run(_run(cluster or Cluster(), options, clouds.get(cloud)))


async def _run(
    cluster: Cluster, options: Options, cloud_for: Callable[[Client, str], Cloud] | None
) -> None:
    async with cluster.connect() as client:
        options = replace(options, namespace=options.namespace or client.namespace)
        home = options.namespace
        replica = Replica(client, options, cloud_for and (lambda lane: cloud_for(lane, home)))
        stopping = asyncio.create_task(stop_requests().wait())
        working = asyncio.create_task(replica.run())
        await asyncio.wait((working, stopping), return_when=asyncio.FIRST_COMPLETED)
        working.cancel()
        await asyncio.wait((working,))  # it hands the lease back
        if not working.cancelled():
            working.result()


def _address(text: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(text)
    if not found or int(found[3]) >= 2**16:
        raise InputError(f"--listen {text!r} is not HOST:PORT, such as 127.0.0.1:8080 or [::]:8080")
    return found[1] or found[2], int(found[3])


def _catalogs(
    source: str | None, offerings: Path | None, zones: Sequence[str], region: str | None
) -> CatalogFor:
    chosen = [zone for given in zones for zone in given.replace(",", " ").split()]

    @lru_cache(maxsize=8)
    def load(cloud: str, named_zones: tuple[str, ...]) -> Catalog:
        return load_catalog(
            source or cloud,
            offerings=offerings,
            zones=chosen or None,
            named_zones=named_zones,
            region=region,
            cloud=cloud,
        )

    def catalog_for(ref: NodeClassRef, named_zones: Sequence[str]) -> Catalog:
        catalog = load(cloud_of(ref), tuple(named_zones))
        if UNKNOWN_ZONE in catalog.zones:
            raise InputError("no node or pool names a zone of its provider; pass --zones")
        return catalog

    if source or offerings:
        load(EXOSCALE if source == EXOSCALE else AWS, ())  # a bad file is an error now, not later
    return catalog_for
