"""What kube-scheduler and the kubelets would do with the pods of nodes that are drained.

joiner does not place an evicted pod's replacement: kube-scheduler does. So the only way to know
whether a drain works is to play it, one eviction at a time, on the models of both.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.nodes import Node
from joiner.model.plan import Placement, Preemption
from joiner.model.pods import Pod, PodSpec
from joiner.model.policy import Scoring
from joiner.model.resources import CPU, MEMORY
from joiner.model.snapshot import Snapshot
from joiner.model.taints import DISRUPTED, Taint
from joiner.model.workloads import DisruptionBudget
from joiner.node.kubelet import Kubelet, kubelet_of
from joiner.node.supply import lacking_bandwidth
from joiner.scheduling import Scheduler, missing_daemons

_BYTES_LIKE_A_MILLICORE = 2**22  # about what they cost


class Transaction:
    committed = False

    def commit(self) -> None:
        self.committed = True


class ClusterSimulation:
    """The scheduler and the kubelets over a snapshot, which stays as it is."""

    def __init__(self, snapshot: Snapshot, scoring: Scoring, preempted: Iterable[Pod] = ()) -> None:
        self.snapshot = snapshot
        self.scheduler = Scheduler(snapshot, scoring)
        self._kubelets: dict[str, Kubelet | None] = {}
        self._arrivals: dict[str, tuple[Pod, ...]] = {}  # by node: what its kubelet has admitted
        self._gone = {pod.key: pod for pod in preempted}
        self.unbind(self._gone.values())

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Rolls back all that happens inside, unless it is committed."""
        transaction, arrivals = Transaction(), self._arrivals.copy()
        with self.scheduler.trial() as trial:
            yield transaction
            if transaction.committed:
                trial.keep()
                return
        for name, pods in self._arrivals.items():
            if arrivals.get(name) is not pods:
                self._kubelets.pop(name, None)
        self._arrivals = arrivals

    def unbind(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if self.scheduler.node_of(pod):
                self.scheduler.unbind(pod)

    def taint(self, node: Node, taint: Taint) -> None:
        self.scheduler.replace_node(replace(node, taints=(*node.taints, taint)))

    def start_missing_daemons(self) -> None:
        """Give each node of the snapshot the DaemonSets' pods that it is still to get."""
        snapshot = self.snapshot
        owners = [daemon.owner.key for daemon in snapshot.setup.daemons if daemon.owner]
        complete = set(snapshot.nodes).intersection(
            *({pod.node_name for pod in snapshot.replicas_of(owner).values()} for owner in owners)
        )
        for name, node in snapshot.nodes.items():
            if name not in complete and name in self.scheduler:
                self._start_daemons(node)

    def add_node(self, node: Node) -> None:
        self.scheduler.add_node(node)
        self._kubelets.pop(node.name, None)
        self._start_daemons(node)

    def bind(self, pod: Pod, name: str) -> bool:
        """Put a pod on a node without asking the scheduler, unless the kubelet rejects it."""
        kubelet = self._kubelet(name)
        if kubelet is not None:
            if not kubelet.admit(pod, check_fit=False).admitted:
                return False
            self._arrivals[name] = (*self._arrivals.get(name, ()), pod)
        self.scheduler.bind(pod, name)
        return True

    def has_bandwidth(self, pod: Pod, name: str) -> bool:
        """Whether a node's baseline covers a pod, which the scheduler does not ask."""
        if not pod.spec.bandwidth:
            return True
        node, others = self.scheduler.node(name), self.scheduler.pods_on(name).values()
        return not lacking_bandwidth(self.snapshot.setup, node, pod, others)

    def schedule(self, pod: Pod) -> Placement | None:
        """Put a pod where the scheduler would, if it has a place and that kubelet admits it."""
        name = self.scheduler.choose(pod)
        return Placement(pod, name) if name and self.bind(pod, name) else None

    def evict(self, pod: Pod) -> Placement | None:
        """Evict a pod, and schedule its replacement."""
        node = self.scheduler.node_of(pod)
        self.unbind([pod])
        is_ordered = pod.owner is not None and pod.owner.kind == "StatefulSet"
        if node is None or not pod.spec.tolerates(DISRUPTED):
            return self.schedule(pod)
        if is_ordered:
            return self._schedule_or_return(pod, node)
        # The replacement could return to this node, where the old pod still takes up its room.
        old = replace(pod, key=f"{pod.key} terminating", terminating=True, volumes=())
        self.scheduler.bind(old, node)
        placement = self._schedule_or_return(pod, node)
        self.scheduler.unbind(old)
        return placement

    def _schedule_or_return(self, pod: Pod, node: str) -> Placement | None:
        """kube-scheduler breaks ties at random, so a tie with its old node counts as a return."""
        scores = self.scheduler.scores(pod)
        if node in scores and scores[node] == max(scores.values()) and self.bind(pod, node):
            return Placement(pod, node)
        return self.schedule(pod)

    def preempt(self, pod: Pod) -> Preemption | None:
        """Let a pod take the place of others, if they are pods that run now."""
        preemption = self.scheduler.preempt(pod) or self._under_way(pod)
        if preemption is None or any(v.node_name != preemption.node for v in preemption.victims):
            return None
        victims = {victim.key: victim for victim in preemption.victims}
        if not victims.keys() <= self.snapshot.pods_on(preemption.node).keys():
            return None
        with self.scheduler.trial() as trial:
            self._gone |= victims
            self._kubelets.pop(preemption.node, None)
            for victim in preemption.victims:
                self.scheduler.unbind(victim)
            if not self.scheduler.check(pod, preemption.node) and self.bind(pod, preemption.node):
                trial.keep()
                return replace(preemption, victims=tuple(self.snapshot.pods[k] for k in victims))
        self._gone = {key: each for key, each in self._gone.items() if key not in victims}
        self._kubelets.pop(preemption.node, None)
        return None

    def _under_way(self, pod: Pod) -> Preemption | None:
        """The preemption that a nominated pod has begun: its victims are terminating."""
        name = pod.nominated_node
        if name is None or name not in self.scheduler:
            return None
        others = self.scheduler.pods_on(name).values()
        victims = [o for o in others if o.terminating and o.spec.priority < pod.spec.priority]
        return Preemption(pod, name, tuple(victims)) if victims else None

    def _kubelet(self, name: str) -> Kubelet | None:
        if name not in self._kubelets:
            bound = self.snapshot.pods_on(name)
            kubelet = kubelet_of(self.snapshot.setup, self.scheduler.node(name), bound.values())
            if kubelet is not None:
                for key in bound.keys() & self._gone.keys():
                    kubelet.remove(key)
                for pod in self._arrivals.get(name, ()):
                    kubelet.admit(pod, check_fit=False)
            self._kubelets[name] = kubelet
        return self._kubelets[name]

    def _start_daemons(self, node: Node) -> None:
        for daemon in missing_daemons(self.snapshot, node):
            self.bind(replace(daemon, key=f"{daemon.key}@{node.name}"), node.name)


class Drain(Struct, frozen=True):
    """Nodes that are drained together."""

    nodes: Sequence[Node]
    pods: Sequence[Pod]  # in the order of eviction


def simulate_drain(
    simulation: ClusterSimulation, drains: Sequence[Drain], *, taint_all_first: bool = True
) -> tuple[list[Placement], list[Pod]]:
    """Play the drains in turn. Returns where their pods land, and the pods that land nowhere,
    or on a node that lacks their bandwidth.

    `taint_all_first` stands for steering, which keeps pods off the nodes of later drains too.
    """
    scheduler = simulation.scheduler
    leaving = {node.name for drain in drains for node in drain.nodes}
    placements, stuck = [], []

    def taint(nodes: Iterable[Node]) -> None:
        for node in nodes:
            # The taint alone, which is all that the scheduler sees, and which a pod may tolerate.
            simulation.taint(replace(node, deleting=False), DISRUPTED)

    if taint_all_first:
        taint(node for drain in drains for node in drain.nodes)
    for drain in drains:
        if not taint_all_first:
            taint(drain.nodes)
        for pod in map(successor, drain.pods):
            placement = simulation.evict(pod)
            if (
                placement
                and placement.node not in leaving
                and simulation.has_bandwidth(pod, placement.node)
            ):
                placements.append(placement)
            else:
                stuck.append(pod)
        for node in drain.nodes:
            scheduler.remove_node(node.name)
    return placements, stuck


def eviction_order(pods: Iterable[Pod], first: Collection[str] = ()) -> list[Pod]:
    """Largest first, as small pods fill what is left, but those named in `first` before all.

    Pods that tolerate the taint go early, while their node is too full to attract them again. Pods
    with an affinity go after the pods that they follow, and critical pods last.
    """

    def rank(pod: Pod) -> tuple[bool, bool, bool, float]:
        is_early = pod.key in first or pod.spec.tolerates(DISRUPTED)
        return is_critical(pod), bool(pod.spec.affinity), not is_early, -relative_size(pod.spec)

    return sorted(pods, key=rank)


def relative_size(spec: PodSpec) -> float:
    """One figure for a pod's size, to sort by."""
    return spec.requests[CPU] + spec.requests[MEMORY] / _BYTES_LIKE_A_MILLICORE


def is_critical(pod: Pod) -> bool:
    """As in Karpenter, such a pod is evicted only once the others of its node are gone."""
    return pod.spec.priority_class in ("system-cluster-critical", "system-node-critical")


def is_replaced(pod: Pod) -> bool:
    """Whether another pod needs a node when this one is evicted."""
    return pod.owner is not None and pod.is_movable


def successor(pod: Pod) -> Pod:
    """The pod that its owner would make now, under this one's name. It is the one to find room for
    when this one is evicted, since the owner's template may have changed."""
    return replace(pod, spec=pod.next_spec) if pod.next_spec else pod


def displaced(snapshot: Snapshot, nodes: Iterable[Node]) -> list[Pod]:
    """The successors that need a place when these nodes go."""
    return [
        successor(pod)
        for node in nodes
        for held in [held_pods(snapshot, node)]
        for pod in snapshot.pods_on(node.name).values()
        if is_replaced(pod) and not pod.spec.unsupported and pod.key not in held
    ]


def has_grace_period(snapshot: Snapshot, node: Node) -> bool:
    """Whether a terminationGracePeriod limits how long its pods can hold up a node."""
    pool, grace_s = snapshot.setup.pools.get(node.pool or ""), node.termination_grace_s
    if grace_s is None and pool:
        grace_s = pool.termination_grace_s
    return grace_s not in (None, math.inf)


def held_pods(snapshot: Snapshot, node: Node) -> dict[str, str]:
    """By key, the pods that keep a deleted node until someone acts, each with the reason.

    A PodDisruptionBudget that only waits for other pods to be Ready is no such reason.
    """
    if not (node.deleting and node.waits_for_pods and node.ready):
        return {}
    if has_grace_period(snapshot, node):
        return {}
    held = {}
    for pod in filter(is_replaced, snapshot.pods_on(node.name).values()):
        pdbs = [pdb for pdb in snapshot.disruption_budgets if pdb.covers(pod)]
        if pod.protected_until == math.inf:
            held[pod.key] = f"{pod.key} has {pod.protected_by}"
        elif len(pdbs) > 1:
            held[pod.key] = f"{pod.key} has several PodDisruptionBudgets"
        elif pdbs and never_allows(snapshot, pdbs[0], pod):
            held[pod.key] = (
                f"the PodDisruptionBudget {pdbs[0].name} allows no eviction of {pod.key}"
            )
    return held


def never_allows(snapshot: Snapshot, pdb: DisruptionBudget, pod: Pod) -> bool:
    """Whether it forbids the eviction now, and would with all its pods Ready."""
    if not (pdb.selector and pdb.forbids(pod)):
        return False
    covered = [*snapshot.selected(pdb.selector), *snapshot.pending.values()]
    count = sum(pdb.covers(each) and not each.terminating for each in covered)
    wanted = snapshot.desired_replicas.get(pod.owner.key, 0) if pod.owner else 0
    return not pdb.tolerates(max(count, wanted))
