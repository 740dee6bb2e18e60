"""One replica: it serves its endpoints, waits for the lease, and leads until it loses it.

Each term begins with nothing but a fresh listing, exactly as after a crash.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from itertools import count

from msgspec import Struct

from joiner.clouds.interface import Cloud
from joiner.controller import endpoints, karpenter
from joiner.controller.catalogs import Catalogs, FetchCatalog
from joiner.controller.cluster import Cluster
from joiner.controller.dry_run import dry_run
from joiner.controller.fleet import Fleet
from joiner.controller.journal import Journal
from joiner.controller.machines import Machines
from joiner.controller.metrics import Metrics
from joiner.controller.state import State
from joiner.controller.timing import Clock, Timing
from joiner.kube import ApiError, Client, LeadershipLostError, Lease, Recorder
from joiner.kube.queue import pause_after
from joiner.kube.resources import NODE_CLAIMS, NODE_POOLS
from joiner.kube.store import until_synced
from joiner.live import Mirror
from joiner.live.setups import CatalogFor
from joiner.manifests.fleet.merging import OVERDUE_S
from joiner.model.errors import InputError
from joiner.model.policy import Policy
from joiner.model.pools import NodePool
from joiner.model.prepaid import Commitment

log = logging.getLogger(__name__)

LEASE = "joiner"
# An API server that is starting refuses what it will soon allow.
_MOST_REFUSALS = 6
_REFUSAL_S = 0.5
_NO_CRDS = "the cluster has no NodePools or NodeClaims; run `joiner crds | kubectl create -f -`"


class Options(Struct, frozen=True, kw_only=True):
    namespace: str  # of the lease and the ConfigMap
    addresses: tuple[tuple[str, int], ...]  # to listen on: the first that is free
    catalog_for: CatalogFor
    fetch_catalog: FetchCatalog | None = None  # under Karpenter, which gives joiner no cloud
    commitments: tuple[Commitment, ...] = ()
    policy: Policy = Policy()
    timing: Timing = Timing()
    clock: Clock = time.time
    workload_partitioning: bool = False
    replaces_pods: tuple[str, ...] = ()
    paused: bool = False
    dry_run: bool = False
    # Runs the replica's work, unless it finds that this cluster must be left alone.
    guard: Callable[[Client, Callable[[], Awaitable[None]]], Awaitable[None]] | None = None


class Replica:
    def __init__(
        self, client: Client, options: Options, cloud_for: Callable[[Client], Cloud] | None
    ) -> None:
        """`cloud_for` is called for each term, with a client that writes only during it.
        Without one, an installed Karpenter runs the machines."""
        self._client, self._options, self._cloud_for = client, options, cloud_for
        self._metrics = Metrics()
        self._lease = Lease(client, LEASE, options.namespace, duration_s=options.timing.lease)
        self._mirror: Mirror | None = None
        self._is_acting = False

    async def run(self) -> None:
        options = self._options
        server = endpoints.serving(options.addresses, self._metrics.registry, self._unready)
        async with server as (host, port):
            log.info("listening", extra={"fields": {"host": host, "port": port}})
            await self._check_cluster()
            if options.dry_run:
                await self._observe()
            elif options.guard:
                await options.guard(self._client, self._contend)
            else:
                await self._contend()

    async def _check_cluster(self) -> None:
        """An outage is waited out, but a cluster that keeps refusing is the user's to mend."""
        refusals = 0
        for failures in count():
            try:
                for resource in (NODE_POOLS, NODE_CLAIMS):
                    await self._client.list(resource, fields="metadata.name=joiner")
                return
            except ApiError as error:
                refusals = 0 if error.transient else refusals + 1
                if refusals > _MOST_REFUSALS and error.not_found:
                    raise InputError(_NO_CRDS) from None
                if refusals > _MOST_REFUSALS:
                    raise
                what = f"the cluster at {self._client.server}"
                await asyncio.sleep(_REFUSAL_S if refusals else pause_after(error, failures, what))

    async def _contend(self) -> None:
        while True:
            try:
                await self._lease.lead(self._lead)
            except LeadershipLostError as error:
                log.warning("no longer leading: %s", error)
            finally:
                self._mirror, self._is_acting = None, False
                self._metrics.reset_gauges()

    async def _observe(self) -> None:
        options = self._options
        mirror = self._new_mirror(self._client.lane(write_gate=lambda: False), options.catalog_for)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(mirror.run())
            await mirror.wait_synced()
            self._is_acting = True
            await dry_run(
                mirror, Journal(None, self._metrics), options.policy, options.timing, options.clock
            )

    async def _lead(self) -> None:
        options = self._options
        log.info("leading", extra={"fields": {"identity": self._lease.identity}})
        self._metrics.leader.set(1)
        client = self._client.lane(write_gate=self._lease.held)
        client.observers = []  # those of this term alone
        if self._cloud_for is None:
            await self._lead_karpenter(client)
            return
        cloud, recorder = self._cloud_for(client), Recorder(client)
        catalogs = self._new_catalogs(cloud.catalog)
        mirror = self._new_mirror(client, catalogs.catalog_for)
        cluster = Cluster(
            client, mirror, Journal(recorder, self._metrics), options.timing, options.clock
        )
        state = State(client, options.namespace, options.clock, paused=options.paused)
        machines = Machines(
            cluster, cloud, state, catalogs.catalog_for, hold=options.policy.steering
        )

        def is_open(pool: NodePool) -> bool:
            ref = pool.node_class
            return not machines.classes.problem(ref) and catalogs.is_settled(ref)

        async with asyncio.TaskGroup() as tasks:
            for part in (mirror, state.informer, recorder, cloud):
                tasks.create_task(part.run())
            await mirror.wait_synced()
            await until_synced([state.informer])
            state.load()
            mirror.refresh()
            fleet = Fleet(cluster, state, options.policy, is_open)
            fleet.setup_changed = machines.setup_changed
            machines.classes_changed = fleet.pacer.hurry
            catalogs.failed = cluster.cloud_failed
            catalogs.listeners += (mirror.reload_catalogs, fleet.pacer.hurry)
            self._is_acting = True
            for half in (state, catalogs, machines, fleet):
                tasks.create_task(half.run())

    async def _lead_karpenter(self, client: Client) -> None:
        options, recorder = self._options, Recorder(client)
        fetch, given = options.fetch_catalog, options.catalog_for
        catalogs = self._new_catalogs(fetch) if fetch else None
        mirror = self._new_mirror(client, catalogs.catalog_for if catalogs else given)
        cluster = Cluster(
            client, mirror, Journal(recorder, self._metrics), options.timing, options.clock
        )
        cluster.ownership = ownership = karpenter.KarpenterOwnership(mirror, options.clock)
        state = State(client, options.namespace, options.clock, paused=options.paused)
        async with asyncio.TaskGroup() as tasks:
            for part in (mirror, state.informer, recorder):
                tasks.create_task(part.run())
            await mirror.wait_synced()
            await until_synced([state.informer])
            state.load()
            mirror.refresh()
            self._is_acting = True
            if catalogs:
                catalogs.failed = cluster.cloud_failed
                catalogs.listeners.append(mirror.reload_catalogs)
                tasks.create_task(catalogs.run())
                await catalogs.wait_until_settled(options.timing.prices)
                mirror.refresh()
            tasks.create_task(state.run())
            tasks.create_task(karpenter.decide_for(cluster, ownership, state, options.policy))

    def _new_catalogs(self, fetch: FetchCatalog) -> Catalogs:
        options, age = self._options, self._metrics.prices_age
        return Catalogs(fetch, options.catalog_for, options.timing.upkeep, age, options.clock)

    def _new_mirror(self, client: Client, catalog_for: CatalogFor) -> Mirror:
        partitioning, timing = self._options.workload_partitioning, self._options.timing
        self._mirror = Mirror(
            client,
            catalog_for,
            workload_partitioning=partitioning,
            replaces_pods=self._options.replaces_pods,
            commitments=self._options.commitments,
            all_pending=True,
            overdue_s=max(OVERDUE_S, timing.launch + 2 * timing.join),
        )
        return self._mirror

    def _unready(self) -> str | None:
        """A replica that waits its turn is ready, or no rollout would ever finish."""
        if self._mirror is None:
            is_standing_by = self._lease.holder not in (None, self._lease.identity)
            return None if is_standing_by else "it has not seen the lease yet"
        if failures := self._mirror.failures:
            return "; ".join(f"cannot watch {kind}: {why}" for kind, why in failures.items())
        if {NODE_POOLS, NODE_CLAIMS} & self._mirror.absent:
            return _NO_CRDS
        return None if self._is_acting else "it is reading the cluster"
