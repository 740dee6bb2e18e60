"""Which pods get a `pod-deletion-cost`, so that a scale-in empties the draining nodes.

A ReplicaSet deletes from the node with most of its replicas, unless its pods' deletion costs
differ. So the pods of draining nodes get a negative cost, the lowest on the node that
should go first. The controller and the simulator both call `DeletionCosts.writes` after each
decision.

Whichever of the marked pods a scale-in takes, these hold:

- A workload in which the user has set any pod's cost has none of joiner's.
- No domain of a declared spread falls more than `maxSkew` below the fullest one. A preferred
  anti-affinity counts as a spread with a `maxSkew` of 1.
- Under `Policy.spread_replicas`, two or more replicas stay on several nodes, and in several zones,
  if they are now.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from joiner.model.pods import Pod, Spread
from joiner.model.policy import Policy
from joiner.model.requirements import Selector
from joiner.model.snapshot import Snapshot

MAX_WRITES = 100  # in one period
PERIOD_S = 10.0
_LOWEST_COST = -100  # on a node whose use is 0
_LEAST_CHANGE = 4  # of a pod's cost, for it to be written again


class DeletionCosts:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._period_ends, self._allowed = -math.inf, 0
        self.more_at = math.inf  # when to ask again, if the limit held back some writes

    def writes(
        self,
        snapshot: Snapshot,
        draining: Mapping[str, float],
        now: float,
        refused: Collection[str] = (),
    ) -> list[tuple[Pod, int]]:
        """Pods and the cost that each should get, where 0 removes joiner's. Removals come first,
        since a cost that stays may break a promise. `draining` is a plan's `use_of_draining`. Pods
        with a `refused` UID are left alone."""
        wanted = _wanted(snapshot, draining, self._policy, now)
        due = [
            (pod, 0)
            for name, node in snapshot.nodes.items()
            if not node.deleting  # its pods are about to be evicted anyway
            for pod in snapshot.derived(name, _marked, _marked)
            if pod.key not in wanted
        ]
        due += [
            (pod, cost)
            for key, cost in wanted.items()
            if not (pod := snapshot.pods[key]).steering_cost
            or abs(pod.steering_cost - cost) >= _LEAST_CHANGE
        ]
        due = [each for each in due if each[0].uid not in refused]
        if now >= self._period_ends:
            self._period_ends, self._allowed = now + PERIOD_S, MAX_WRITES
        self.more_at = self._period_ends if len(due) > self._allowed else math.inf
        del due[self._allowed :]
        self._allowed -= len(due)
        return due


def _marked(pods: Collection[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.steering_cost and not pod.terminating]


def _wanted(
    snapshot: Snapshot, draining: Mapping[str, float], policy: Policy, now: float
) -> dict[str, int]:
    """By pod, the lowest cost first."""
    nodes = snapshot.nodes
    leaving = (name for name, node in nodes.items() if node.deleting)
    costs = {
        name: min(_LOWEST_COST * (1 - use), -1) for name, use in draining.items() if name in nodes
    }
    costs |= dict.fromkeys(leaving, -math.inf)
    unmarked, wanted = _Unmarked(snapshot, policy), {}
    for name in sorted(costs, key=lambda name: (costs[name], name)):
        # Those that have a cost come first, so that the same ones keep it.
        for pod in sorted(snapshot.pods_on(name).values(), key=lambda p: (p.steering_cost, p.key)):
            if not pod.is_in_replica_set or pod.terminating:
                continue
            if nodes[name].deleting:
                if pod.steering_cost:
                    unmarked.remove(pod)
            elif (pod.protected_until or -math.inf) <= now and unmarked.can_spare(pod):
                unmarked.remove(pod)
                wanted[pod.key] = round(costs[name])
    return wanted


class _Workload:
    """Where the replicas of one owner are that have no cost yet."""

    def __init__(self, snapshot: Snapshot, replicas: Mapping[str, Pod]) -> None:
        pods = [pod for pod in replicas.values() if not pod.terminating]
        self.size = len(pods)
        self.has_users_cost = any(pod.deletion_cost is not None for pod in pods)
        self.by_node = Counter(pod.node_name for pod in pods)
        self.by_zone: Counter[str | None] = Counter()
        for name, count in self.by_node.items():
            self.by_zone[snapshot.nodes[name or ""].zone] += count


class _Domains:
    """How many of the pods that a spread selects each domain has, without those with a cost."""

    def __init__(self, snapshot: Snapshot, namespace: str, key: str, selector: Selector) -> None:
        self.counts = Counter(
            snapshot.nodes[pod.node_name or ""].labels.get(key)
            for pod in snapshot.selected(selector)
            if pod.namespace == namespace and not pod.terminating
        )
        self.fullest = max((n for domain, n in self.counts.items() if domain), default=0)


class _Unmarked:
    """What would be left if scale-ins took every pod that has been given a cost so far."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        self._snapshot, self._policy = snapshot, policy
        self._workloads: dict[str, _Workload] = {}
        self._domains: dict[tuple[str, str, Selector], _Domains] = {}

    def can_spare(self, pod: Pod) -> bool:
        workload, node = self._workload(pod), self._snapshot.nodes[pod.node_name or ""]
        if workload.has_users_cost:
            return False
        is_last_of_two = (len(workload.by_node) == 2 and workload.by_node[node.name] == 1) or (
            len(workload.by_zone) == 2 and workload.by_zone[node.zone] == 1
        )
        if is_last_of_two and workload.size > 2 and self._policy.spread_replicas:
            return False
        return all(
            domains.counts[domain] - 1 >= domains.fullest - max_skew
            for domains, domain, max_skew in self._spreads(pod)
        )

    def remove(self, pod: Pod) -> None:
        workload, node = self._workload(pod), self._snapshot.nodes[pod.node_name or ""]
        for counts, key in ((workload.by_node, node.name), (workload.by_zone, node.zone)):
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
        for domains, domain in {each[:2] for each in self._spreads(pod)}:
            domains.counts[domain] -= 1

    def _workload(self, pod: Pod) -> _Workload:
        assert pod.owner is not None
        if (key := pod.owner.key) not in self._workloads:
            self._workloads[key] = _Workload(self._snapshot, self._snapshot.replicas_of(key))
        return self._workloads[key]

    def _spreads(self, pod: Pod) -> Iterator[tuple[_Domains, str, int]]:
        """Each of the pod's spreads that counts it, with the pod's domain and the `maxSkew`."""
        labels = self._snapshot.nodes[pod.node_name or ""].labels
        apart = (Spread(t.topology_key, t.selector) for t in pod.spec.anti_affinity if t.weight)
        for spread in (*pod.spec.spreads, *apart):
            domain, selector = labels.get(spread.topology_key), spread.selector
            if domain and selector is not None and selector.matches(pod.labels):
                key = (pod.namespace, spread.topology_key, selector)
                if key not in self._domains:
                    self._domains[key] = _Domains(self._snapshot, *key)
                yield self._domains[key], domain, spread.max_skew
