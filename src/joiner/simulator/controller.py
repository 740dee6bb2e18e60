"""joiner's own loop in virtual time. It does only what the live controller can.

It calls `decide`, and drives the same executor. Steering is all its say in where pods go: it binds
pending pods to a node that it has just booted for them, taints nodes that should drain, and gives
their pods a deletion cost. An evicted pod's replacement goes wherever kube-scheduler puts it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from msgspec.structs import replace

from joiner.disruption.actions import Action, Detach, Evict, Observation, Reattach, Transition
from joiner.disruption.command import Command, Phase
from joiner.disruption.evictions import Answer
from joiner.disruption.executor import Executor, Timeouts, due_removals
from joiner.disruption.validate import Blocker
from joiner.model.catalog import CapacityType
from joiner.model.forecast import Forecast
from joiner.model.labels import CAPACITY_TYPE, INSTANCE_TYPE, ZONE
from joiner.model.nodes import Node
from joiner.model.plan import Launch, Plan
from joiner.model.pods import Pod
from joiner.model.policy import Policy
from joiner.model.prepaid import RESERVATION_ID_KEYS
from joiner.model.simulation import Savings
from joiner.model.snapshot import Snapshot
from joiner.model.taints import DRAINING
from joiner.planner import decide
from joiner.planner.forecast.trend import Forecaster
from joiner.planner.offerings.masks import members, union
from joiner.planner.steering import DeletionCosts
from joiner.simulator.clock import Alarm, Batcher
from joiner.simulator.cloud import offering_of
from joiner.simulator.world import World

Planner: TypeAlias = Callable[[Snapshot, Forecast, Policy, float], Plan]

_DEBOUNCE_S = 10.0


class Controller:
    def __init__(self, world: World, policy: Policy, planner: Planner = decide) -> None:
        self._world = world
        self._cluster = world.cluster
        self._snapshot = world.snapshot
        self._policy = replace(policy, appraise=False)
        self._planner = planner
        self._forecaster = Forecaster(self._snapshot.pods.values(), policy.tuning)
        self._batcher = Batcher(world.clock, self._decide)
        self._alarm = Alarm(world.clock, self._reconsider)
        self._decided_on = -1  # the cluster's version when the last plan had been acted on
        self._expected: dict[str, None] = {}  # pending pods planned onto launching nodes, in order
        self._executor = Executor(Timeouts(), policy)
        self._costs = DeletionCosts(policy)
        self._step_alarm = Alarm(world.clock, self._advance)
        self._answers: list[Answer] = []
        # By node: what the live controller stores on its claim.
        self.commands: dict[str, Command] = {}
        self.spared: dict[str, float] = {}
        self._batcher.trigger()

    def arrived(self, pod: Pod) -> None:
        self._forecaster.arrived(pod, self._world.clock.now)

    def departed(self, pod: Pod) -> None:
        self._forecaster.departed(pod, self._world.clock.now)

    def unschedulable(self) -> None:
        self._batcher.trigger()

    def booted(self, node: str) -> None:
        for key in list(self._expected):
            pod = self._snapshot.pending.get(key)
            if pod is None or pod.nominated_node == node:
                del self._expected[key]
            if pod is not None and pod.nominated_node == node:
                self._cluster.nominate(key, None)
                if self._policy.steering and not self._cluster.scheduler.check(pod, node):
                    self._world.replicas.bind(pod, node)

    def changed(self) -> None:
        self._advance()
        if self._cluster.version != self._decided_on:
            self._alarm.no_later_than(self._world.clock.now + _DEBOUNCE_S)

    def _reconsider(self) -> None:
        if not self._batcher.is_open:
            self._decide()

    def _decide(self) -> None:
        now, snapshot, executor = self._world.clock.now, self._snapshot, self._executor
        seen = self.observe()
        kept, stand_ins = executor.kept(seen, now), executor.stand_ins(seen)
        with _overlaid(snapshot, kept, stand_ins):
            plan = self._planner(snapshot, self._forecaster.forecast(now), self._policy, now)
            wave = executor.select(plan, snapshot, due_removals(plan), now)
        launched = {
            launch.node.name: node.name
            for launch in wave.launches
            if (node := self._world.launch(self._choices(launch)))
        }
        for transition in executor.start(plan, wave, snapshot, launched, now):
            self.perform(transition)
        savings, ledger = self._forecaster.savings, self._world.ledger
        savings.started(plan, wave.reasons, now)
        ledger.savings = Savings(savings.expected, savings.came)
        names = {name: name for name in snapshot.nodes} | launched  # by the plan's, the real one
        self._nominate(plan, names)
        rechecks = (plan.recheck_at or math.inf, *(each.until for each in kept.values()))
        self._alarm.set(max(min(rechecks), now + 1))
        self._steer(plan.use_of_draining)
        if len(launched) < len(wave.launches):
            self._batcher.trigger()
        self._decided_on = self._cluster.version
        self._advance()

    def _choices(self, launch: Launch) -> Iterator[Node]:
        """All that its claim lists, by capacity type and then by price. The planned offering is
        tried first, except for spot, where the cloud goes by price alone."""
        node, market = launch.node, self._world.market
        listed = market.of_template(node.labels) & market.in_stock(self._snapshot) & ~market.covered
        for key in RESERVATION_ID_KEYS:
            listed &= market.labelled(key, node.labels.get(key))
        for key, values in ((INSTANCE_TYPE, launch.alternatives), (ZONE, launch.zones)):
            listed &= union(market.labelled(key, value) for value in values or [node.labels[key]])
        planned = market.placed(*offering_of(node))
        for kind in launch.capacity_types or [node.capacity_type]:
            order = [
                (market.billed[at] if kind == CapacityType.SPOT else 0, not planned >> at & 1, at)
                for at in members(listed & market.labelled(CAPACITY_TYPE, kind)).tolist()
            ]
            yield from (market.offers[at].node(node.name) for *_, at in sorted(order))

    def _nominate(self, plan: Plan, names: Mapping[str, str]) -> None:
        nodes = self._snapshot.nodes
        for placement in plan.placements:
            key, source = placement.pod.key, placement.pod.node_name
            target = names.get(placement.node)
            if key not in self._snapshot.pods:  # a buffer's imaginary pod, or a stand-in
                continue
            if source is None:
                self._expected.pop(key, None)
                if target and nodes[target].launching:
                    self._expected[key] = None
                self._cluster.nominate(key, target if key in self._expected else None)
            elif nodes[source].deleting:
                self._cluster.nominate(key, target)

    def _steer(self, draining: Mapping[str, float]) -> None:
        if not self._policy.steering:
            return
        for name in list(self._snapshot.nodes):
            self._cluster.set_taint(name, DRAINING, name in draining)
        if self._world.conditions.replica_sets:  # or else nothing reads the costs
            for pod, cost in self._costs.writes(self._snapshot, draining, self._world.clock.now):
                self._cluster.set_steering_cost(pod, cost)
            self._alarm.no_later_than(self._costs.more_at)

    def _advance(self) -> None:
        """Step until the executor has nothing to do, or until the control plane has."""
        now, version = self._world.clock.now, self._cluster.version
        for name in self.commands.keys() - self._snapshot.nodes.keys():
            since = self.commands.pop(name).since
            if not any(each.since == since for each in self.commands.values()):
                self._alarm.no_later_than(now)  # the wave is over
        while self._cluster.version == version:
            answers, self._answers = self._answers, []
            actions = self._executor.step(replace(self.observe(), answers=answers), now)
            if not actions:
                break
            for action in actions:
                self.perform(action)
        self._step_alarm.no_later_than(self._executor.wake_at)

    def observe(self) -> Observation:
        return Observation(
            snapshot=self._snapshot,
            commands=dict(self.commands),
            owned=self._snapshot.nodes.keys(),
            terminating=self._world.terminating,
            spared=self.spared,
        )

    def perform(self, action: Action) -> None:
        replicas = self._world.replicas
        match action:
            case Evict(pod) if replicas.may_evict(pod):
                replicas.evict(pod, by_policy=True)
                self._answers.append(Answer(pod))
            case Evict(pod):
                self._answers.append(Answer(pod, "a disruption budget allows no eviction"))
            case Detach(pod):
                replicas.detach(pod)
                self._answers.append(Answer(pod))
            case Reattach(pod):
                replicas.reattach(pod)
            case Transition():
                self._store(action)

    def _store(self, transition: Transition) -> None:
        command, name = transition.command, transition.command.node
        self.commands[name] = command
        if transition.spare_until:
            self.spared[name] = transition.spare_until
        if transition.phase is None:
            del self.commands[name]
        if transition.phase is Phase.TERMINATING:
            self._world.drain([name])
        elif transition.phase in (Phase.WAITING, Phase.DRAINING):
            if not self._snapshot.nodes[name].deleting:
                self._world.cordon(name)
        else:
            self._world.uncordon(name)
            self._cluster.set_awaits(name, tuple(command.workloads) if transition.phase else ())


@contextmanager
def _overlaid(
    snapshot: Snapshot, kept: Mapping[str, Blocker], stand_ins: Sequence[Pod]
) -> Iterator[None]:
    """For the length of a decision, the snapshot shows what only the executor knows."""
    nodes = snapshot.nodes
    snapshot.nodes = nodes | {name: replace(nodes[name], kept=it.why) for name, it in kept.items()}
    for pod in stand_ins:
        snapshot.put_pod(pod)
    yield
    snapshot.nodes = nodes
    for pod in stand_ins:
        snapshot.drop_pod(pod.key)
