"""How many of a workload's replicas may share a node or a zone.

`--max-replicas-per-node` always holds. Under `Policy.spread_replicas`, so that the loss of one node
or zone does not take a workload down:

- A move puts at most half of its replicas, rounded up, on one node. If some node has more than that
  already, the move may match it.
- With a PodDisruptionBudget the half holds in any case, and for pending pods on new nodes too. Up
  to five replicas, a node gets no more than the budget allows to be unavailable, if it allows any.
- A move does not gather into one zone a workload that is in several.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from joiner.disruption.simulate import ClusterSimulation
from joiner.model.plan import Placement
from joiner.model.pods import Pod
from joiner.model.policy import Policy
from joiner.model.requirements import Operator
from joiner.model.snapshot import Snapshot
from joiner.model.workloads import DisruptionBudget

_FEW_REPLICAS = 5


class Misplaced(Struct, frozen=True):
    """An evicted pod whose replacement the scheduler would put where it breaks a rule."""

    pod: Pod
    why: str
    is_over_cap: bool = False  # the rule is --max-replicas-per-node
    anchors: tuple[Pod, ...] = ()  # if it is the zones': pods that span two by staying in theirs


class Allowance(Struct, frozen=True):
    """How close together a move may leave a workload's replicas, going by where they were."""

    per_node: int = 0
    one_zone: bool = False


class ReplicaRules:
    """For one snapshot. `placed` are the pods that a plan places, or is about to. `earlier` has
    the allowances from when a drain began. They still hold, since half way through it the replicas
    are on more nodes and in more zones than before or after."""

    def __init__(
        self,
        snapshot: Snapshot,
        policy: Policy,
        placed: Iterable[Pod] = (),
        earlier: Mapping[str, Allowance] | None = None,
    ) -> None:
        self._snapshot, self._policy, self._placed = snapshot, policy, placed
        self._earlier = earlier or {}
        self._caps: dict[str, int] = {}

    def caps_for_pdbs(self, pods: Iterable[Pod]) -> dict[str, int]:
        """By owner key, for these pods' workloads that have a PDB: the most on a new node."""
        if not (self._policy.spread_replicas and self._snapshot.disruption_budgets):
            return {}
        protected = (pod for pod in _one_of_each(pods).values() if self._pdbs(pod))
        return self.caps(protected)

    def caps(self, pods: Iterable[Pod]) -> dict[str, int]:
        """By owner key, for these pods' workloads: the most on a node, if that is not all."""
        caps = {owner: self._cap(owner, pod) for owner, pod in _one_of_each(pods).items()}
        return {owner: cap for owner, cap in caps.items() if cap < len(self._replicas(owner))}

    def allowances(self, pods: Iterable[Pod]) -> dict[str, Allowance]:
        """By owner key, for these pods' workloads."""
        return {
            owner: Allowance(self._cap(owner, pod), self._may_share_zone(owner))
            for owner, pod in _one_of_each(pods).items()
        }

    def misplaced(
        self, simulation: ClusterSimulation, placements: Sequence[Placement]
    ) -> list[Misplaced]:
        """Of a drain that has just been simulated."""
        moved: dict[str, list[Placement]] = defaultdict(list)
        for each in placements:
            if each.pod.owner:
                moved[each.pod.owner.key].append(each)
        found = list(self._over_node_caps(simulation, moved))
        for owner, own in moved.items() if self._policy.spread_replicas else ():
            found += self._in_one_zone(simulation, owner, own)
        return found

    def _over_node_caps(
        self, simulation: ClusterSimulation, moved: dict[str, list[Placement]]
    ) -> Iterator[Misplaced]:
        counts: dict[str, Counter[str]] = {}  # by node and owner
        hard_cap = self._policy.max_replicas_per_node or math.inf
        for owner, own in moved.items():
            for each in reversed(own):  # the last to arrive are the ones too many
                if each.node not in counts:
                    pods = simulation.scheduler.pods_on(each.node).values()
                    counts[each.node] = Counter(
                        pod.owner.key for pod in pods if pod.owner and not pod.terminating
                    )
                here = counts[each.node][owner]
                if here > hard_cap or (
                    here > 1 and self._policy.spread_replicas and here > self._cap(owner, each.pod)
                ):
                    counts[each.node][owner] -= 1
                    rule = "--max-replicas-per-node" if here > hard_cap else "--spread-replicas"
                    why = (
                        f"the scheduler would put {here} replicas of {owner} on one node, which "
                        f"is too many for {rule}"
                    )
                    yield Misplaced(each.pod, why, is_over_cap=here > hard_cap)

    def _in_one_zone(
        self, simulation: ClusterSimulation, owner: str, moved: Sequence[Placement]
    ) -> list[Misplaced]:
        """Also between two evictions, since the controller decides again after each wave."""
        nodes, scheduler = self._snapshot.nodes, simulation.scheduler
        origin = {each.pod.key: nodes[each.pod.node_name or ""].zone for each in moved}
        if all(origin[each.pod.key] == scheduler.node(each.node).zone for each in moved):
            return []
        zones = Counter(origin.values())
        staying: set[str | None] = set()
        for pod in self._replicas(owner):
            if pod.key not in origin and (name := scheduler.node_of(pod)):
                staying.add(scheduler.node(name).zone)
                if len(staying) > 1:
                    return []
        zones.update(staying)
        for each in moved if len(zones) > 1 and not self._may_share_zone(owner) else ():
            left = origin[each.pod.key]
            zones[left] -= 1
            zones[scheduler.node(each.node).zone] += 1
            if len(+zones) == 1:
                other = next((o.pod for o in moved if origin[o.pod.key] != left), None)
                anchors = (each.pod, other) if other and not staying - {left} else (each.pod,)
                why = f"the scheduler would put all replicas of {owner} in one zone"
                return [Misplaced(each.pod, why, anchors=anchors)]
        return []

    def _may_share_zone(self, owner: str) -> bool:
        nodes = self._snapshot.nodes
        today = {nodes[pod.node_name].zone for pod in self._replicas(owner) if pod.node_name}
        return len(today) < 2 or self._earlier.get(owner, Allowance()).one_zone

    def _cap(self, owner: str, pod: Pod) -> int:
        if owner not in self._caps:
            replicas = self._replicas(owner)
            cap = math.ceil(len(replicas) / 2)
            if not (pdbs := self._pdbs(pod)):
                today = Counter(each.node_name for each in replicas if each.node_name)
                cap = max([cap, *today.values()])
            elif len(replicas) <= _FEW_REPLICAS:
                cap = min(cap, *(pdb.tolerates(len(replicas)) or cap for pdb in pdbs))
            self._caps[owner] = max(cap, self._earlier.get(owner, Allowance()).per_node)
        return self._caps[owner]

    def _replicas(self, owner: str) -> list[Pod]:
        """Those that run, and the pending ones that get a node."""
        bound = self._snapshot.replicas_of(owner).values()
        return [pod for pod in bound if not pod.terminating] + self._pending.get(owner, [])

    @cached_property
    def _pending(self) -> dict[str, list[Pod]]:
        by_owner: dict[str, list[Pod]] = defaultdict(list)
        for pod in self._placed:
            if pod.owner and pod.node_name is None:
                by_owner[pod.owner.key].append(pod)
        return by_owner

    def _pdbs(self, pod: Pod) -> list[DisruptionBudget]:
        keys = ((pod.namespace, label) for label in (None, *pod.labels.items()))
        return [pdb for key in keys for pdb in self._pdb_index.get(key, ()) if pdb.covers(pod)]

    @cached_property
    def _pdb_index(self) -> dict[tuple[str, tuple[str, str] | None], list[DisruptionBudget]]:
        """By namespace and by a label that its pods must have, if there is one."""
        index: dict[tuple[str, tuple[str, str] | None], list[DisruptionBudget]] = defaultdict(list)
        for pdb in self._snapshot.disruption_budgets:
            requirements = pdb.selector.requirements if pdb.selector else ()
            exact = [r for r in requirements if r.operator is Operator.IN and len(r.values) == 1]
            index[pdb.namespace, (exact[0].key, exact[0].values[0]) if exact else None].append(pdb)
        return index


def _one_of_each(pods: Iterable[Pod]) -> dict[str, Pod]:
    return {pod.owner.key: pod for pod in pods if pod.owner}
