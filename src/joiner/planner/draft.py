"""An unfinished plan: what has been decided so far, on top of a snapshot."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from msgspec import Struct

from joiner.disruption.simulate import ClusterSimulation, displaced
from joiner.model.frozen import FrozenMap
from joiner.model.nodes import Node
from joiner.model.plan import Placement, Preemption, Removal, Saving
from joiner.model.pods import Pod
from joiner.model.policy import Policy
from joiner.model.pools import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.taints import CORDONED
from joiner.planner.offerings.flexibility import Flexibility
from joiner.planner.offerings.market import Market
from joiner.planner.offerings.masks import Mask


class Purchase(Struct, frozen=True):
    offer: int  # its index in the market's offers
    node: Node
    wave: int = 0
    allowed: Mask = -1  # the offers that may be launched instead, if it is bought for a saving
    enlarged_for: Saving | None = None  # the saving, if it was made larger for expected pods


class Draft(Struct, frozen=True, kw_only=True):
    snapshot: Snapshot
    policy: Policy
    market: Market
    now: float
    purchases: tuple[Purchase, ...] = ()
    placements: tuple[Placement, ...] = ()
    preemptions: tuple[Preemption, ...] = ()
    removed: frozenset[str] = frozenset()  # nodes that go in this plan
    # Nodes that go, but count towards limits, since the next purchases are launched before that.
    overlapping: frozenset[str] = frozenset()
    removals: tuple[Removal, ...] = ()  # the removed nodes, once they have their waves
    savings: tuple[Saving, ...] = ()  # for which their pods are evicted
    must_replace: Mapping[str, Reason] = FrozenMap()  # drifted or expired: they take no pods

    @property
    def flexibility(self) -> Flexibility:
        return Flexibility(self.market, self.policy.spot_min_types)

    def least_speed(self, nodes: Iterable[Node]) -> float:
        """Of the CPUs that these nodes' pods may be moved to for a saving."""
        fastest = max((self.market.speed_of(node) or 0.0 for node in nodes), default=0.0)
        return fastest * (1 - self.policy.max_slowdown) - 1e-9

    def fast_enough_for(self, nodes: Iterable[Node]) -> Mask:
        return ~self.market.slower_than(self.least_speed(nodes))

    @property
    def spent(self) -> float:
        """What its purchases cost an hour, by the prices that choose between offers."""
        return float(sum(self.market.cost[each.offer] for each in self.purchases))

    @property
    def billed(self) -> float:
        return float(sum(self.market.billed[each.offer] for each in self.purchases))

    @property
    def deleting(self) -> frozenset[str]:
        return frozenset(name for name, node in self.snapshot.nodes.items() if node.deleting)

    def nodes(self) -> list[Node]:
        """The fleet once all this is done."""
        staying = [
            node
            for node in self.snapshot.nodes.values()
            if not node.deleting and node.name not in self.removed
        ]
        return staying + [purchase.node for purchase in self.purchases]

    def victims(self) -> dict[str, Pod]:
        return {pod.key: pod for each in self.preemptions for pod in each.victims}

    def names(self, pool: str) -> Iterator[str]:
        """Names for a pool's next nodes."""
        taken = {purchase.node.name for purchase in self.purchases}
        names = (f"{pool}-{number}" for number in count(1))
        return (name for name in names if name not in taken and name not in self.snapshot.nodes)

    def simulation(self) -> ClusterSimulation:
        """The cluster as this draft leaves it, with every DaemonSet's pod in its place."""
        snapshot = self.snapshot
        simulation = ClusterSimulation(snapshot, self.policy.scoring, self.victims().values())
        simulation.unbind(displaced(snapshot, (n for n in snapshot.nodes.values() if n.deleting)))
        for name in self.removed:
            simulation.scheduler.remove_node(name)
        for name in self.must_replace.keys() - self.removed:
            simulation.taint(snapshot.nodes[name], CORDONED)
        simulation.start_missing_daemons()
        for purchase in self.purchases:
            simulation.add_node(purchase.node)
        for placement in self.placements:
            simulation.bind(placement.pod, placement.node)
        return simulation
