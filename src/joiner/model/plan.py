"""The outcome of a decision: an end state, and the order that reaches it."""

from msgspec import Struct

from joiner.model.catalog import PriceSource
from joiner.model.cpuset import CpuSet
from joiner.model.errors import Notice
from joiner.model.frozen import FrozenMap
from joiner.model.nodes import Node
from joiner.model.pods import Pod
from joiner.model.pools import Reason
from joiner.model.prepaid import Coverage


class Launch(Struct, frozen=True, kw_only=True):
    node: Node  # as it will be once it is initialised
    price_per_hour: float
    price_source: PriceSource = PriceSource.FILE
    # What its claim lists, each with its own first. Any combination of the three holds its pods.
    alternatives: tuple[str, ...] = ()  # instance types, by price
    zones: tuple[str, ...] = ()
    capacity_types: tuple[str, ...] = ()
    wave: int = 0  # 0: now, for pending pods; n: just before wave n of removals
    reason: str | None = None  # why nothing cheaper would do


class Placement(Struct, frozen=True, gc=False):
    """A pod gets a node. If `pod.node_name` is set, it leaves that one: evicted or preempted."""

    pod: Pod
    node: str
    cpus: FrozenMap[str, CpuSet] = FrozenMap()  # exclusive CPUs by container
    assumed: bool = False  # they rest on a guessed topology or a rebuilt kubelet state


class Preemption(Struct, frozen=True):
    """The scheduler will evict `victims` by itself, just before it places `pod`."""

    pod: Pod
    node: str
    victims: tuple[Pod, ...]


class Removal(Struct, frozen=True):
    node: str
    reason: Reason
    wave: int = 1
    not_before: float | None = None  # a budget's schedule holds it back until then


class Saving(Struct, frozen=True, kw_only=True):
    """The cost model's terms for removals that are decided together."""

    prices: FrozenMap[str, float]  # by removed node, an hour
    per_hour: float  # their sum, less the launches
    room_per_hour: float  # the part of it that is spare room given up
    lasts_s: float  # how long it is expected to last
    overlap: float  # once: what the launches cost while the old nodes still run
    evictions_cost: float  # once: the price of the evictions, with the work that Jobs lose

    @property
    def worth(self) -> float:
        return self.per_hour * self.lasts_s / 3600 - self.overlap - self.evictions_cost


class PoolVerdict(Struct, frozen=True):
    """The one constraint that rules a pool out for a pod."""

    pool: str
    constraint: str
    fix: str | None = None


class Unschedulable(Struct, frozen=True):
    pod: Pod
    reason: str
    fix: str | None = None  # the smallest change that would let it run
    pools: tuple[PoolVerdict, ...] = ()


class Cost(Struct, frozen=True, kw_only=True):
    """By the hour, for the whole fleet."""

    currency: str
    before: float
    after: float
    lower_bound: float  # no fleet that holds the same pods costs less
    preferences: float | None = None  # what honouring soft constraints adds, where there are any
    replica_spread: float | None = None  # what spreading replicas adds, where it had any effect
    estimated: bool = False  # whether the price of any node, before or after, is an estimate


class Plan(Struct, frozen=True, kw_only=True):
    """With the launched nodes present, and the removed ones and their pods gone, the scheduler
    and the kubelets accept `placements` one by one, in order."""

    cost: Cost
    launches: tuple[Launch, ...] = ()
    placements: tuple[Placement, ...] = ()
    preemptions: tuple[Preemption, ...] = ()
    removals: tuple[Removal, ...] = ()
    unschedulable: tuple[Unschedulable, ...] = ()
    held: tuple[str, ...] = ()  # deleted nodes whose pods can't leave: they stay in the cost
    draining: tuple[str, ...] = ()  # steering: all the nodes that should carry `DRAINING`
    # By node: the share of its price that its pods use, counted lower if it is new.
    uses: FrozenMap[str, float] = FrozenMap()
    recheck_at: float | None = None  # when time alone may change the decision
    notices: tuple[Notice, ...] = ()
    prepaid: tuple[Coverage, ...] = ()  # by the fleet that it leaves
    savings: tuple[Saving, ...] = ()  # for which it evicts pods

    @property
    def use_of_draining(self) -> dict[str, float]:
        """By draining node. Scale-ins should take the pods of the least used first."""
        return {name: self.uses.get(name, 0.0) for name in self.draining}


class Stay(Struct, frozen=True, kw_only=True):
    """What it would take to remove one node by itself. Money is by the hour."""

    node: str
    price_per_hour: float  # less what is prepaid
    blockers: tuple[str, ...] = ()  # what forbids it; with none, the sums below decide
    saving: float = 0.0  # its price, less that of the launches
    eviction_price: float = 0.0  # the saving that its evictions would have to bring
    lost_work_s: float = 0.0  # for how long its Jobs' pods have run, in all
    lost_work_cost: float = 0.0  # once, not by the hour; `eviction_price` includes a share of it
    terms: Saving | None = None  # from which `eviction_price` follows
    launches: tuple[Launch, ...] = ()
    destinations: tuple[Placement, ...] = ()  # where the scheduler would put its pods
    homeless: tuple[Unschedulable, ...] = ()  # its pods for which no other node has room
