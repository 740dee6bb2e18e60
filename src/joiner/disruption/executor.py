"""Carries commands out. It observes, and returns actions for the controller or the simulator.

These always hold for a voluntary command:

1. No pod is evicted until the node is tainted, the nodes that its pods need are up, the command
   has been validated again, and a simulation has found a place for every pod that is left. For a
   saving, those places must also keep the workloads' replicas apart.
2. What a workload had is stored in the command before the first of its pods is evicted. The command
   lasts, and counts against its pool's budget, until the workload has that again.
3. The node is deleted only once it is empty. The exception is a `forced` command, whose protected
   pods get the node's terminationGracePeriod.
4. Every wait has a reason and a time-out, and one command's trouble undoes no other.

All that matters after a crash is in the commands, which the caller stores. The executor's own
fields are timers and hints.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from joiner.disruption.actions import (
    Action,
    Detach,
    Event,
    Evict,
    Observation,
    Reattach,
    Transition,
    transition,
)
from joiner.disruption.backoff import Backoffs
from joiner.disruption.command import Command, Phase, commands_for
from joiner.disruption.evictions import Availability, Evictions, surges, with_room
from joiner.disruption.replicas import Allowance, ReplicaRules
from joiner.disruption.simulate import is_critical
from joiner.disruption.validate import Blocker, Validation
from joiner.model.nodes import Node
from joiner.model.plan import Launch, Plan
from joiner.model.pods import Pod
from joiner.model.policy import Policy
from joiner.model.pools import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.taints import DISRUPTED, Taint
from joiner.model.wording import counted, some

_DRAIN_BEFORE_DEADLINE_S = 45.0  # of an interruption's notice, kept for the drain
_QUIET_SHARE = 1 / 60  # of the stall time-out: a shorter wait's reason is not stored
_YOUNG_S = 900.0  # a replacement that drifts sooner than this counts as a repeat


class Timeouts(Struct, frozen=True):
    launch_s: float = 1200.0  # for replacements to be up
    stall_s: float = 600.0  # for a drain to make progress
    recovery_s: float = 600.0  # for evicted pods to be back
    backoff_s: float = 60.0  # after a command has failed; it doubles with each repeat


class Wave(Struct, frozen=True):
    """What a plan says to do now, less the commands that are no longer valid."""

    reasons: Mapping[str, Reason]  # by node to remove
    forced: Collection[str]
    launches: Sequence[Launch]
    pods: Mapping[str, Sequence[Pod]]  # by the node that they are meant for


class _Progress(Struct):
    state: object
    since: float
    complete_since: float = math.inf  # when, in this state, its workloads were first complete


def identity(node: Node) -> str:
    """A name that does not change when the node registers."""
    return node.claim or node.name


def successor_key(key: str) -> str:
    return f"{key} successor"  # no real name has a space


def due_removals(plan: Plan) -> dict[str, Reason]:
    return {r.node: r.reason for r in plan.removals if r.wave == 1 and r.not_before is None}


class Executor:
    def __init__(self, timeouts: Timeouts, policy: Policy, taint: Taint = DISRUPTED) -> None:
        """The caller keeps `taint` on each node whose command `removes_node`."""
        self.timeouts, self.policy, self.taint = timeouts, policy, taint
        self.nominations: dict[str, str] = {}  # by pod: the `identity` of its planned node
        self.evictions = Evictions()
        self.progress: dict[str, _Progress] = {}  # by node
        self.allowances: dict[str, Allowance] = {}  # by owner, from when its last move began
        self.provided_for: set[str] = set()  # the nodes that the last plan saw going
        self.wake_at = math.inf  # when `step` is due even if nothing changes
        self.backoffs = Backoffs(timeouts.backoff_s)
        self._bought_for_drift: dict[str, float] = {}

    def kept(self, seen: Observation, now: float) -> dict[str, Blocker]:
        """The nodes that no plan should remove now, for `Node.kept`."""
        snapshot, kept = seen.snapshot, {}
        # Should a replacement drift, it is still used, or each edit of its pool would buy another.
        awaited = {name for each in seen.commands.values() for name in self.targets(each, snapshot)}
        pools = self.backoffs.of_pools(now)
        for name, node in snapshot.nodes.items():
            if name not in seen.owned:
                kept[name] = Blocker("joiner did not launch it")
            elif seen.paused:
                kept[name] = Blocker("disruption is paused")
            elif identity(node) in awaited:
                kept[name] = Blocker("pods are being moved to it")
            elif seen.spared.get(name, now) > now:
                kept[name] = Blocker("its last removal was undone", seen.spared[name])
            elif (backoff := pools.get(node.pool or "")) and _needs_replacing(snapshot, node):
                kept[name] = Blocker(backoff.why, backoff.until)
        return kept

    def stand_ins(self, seen: Observation, besides: Iterable[Pod] = ()) -> list[Pod]:
        """Pending pods for a plan to keep room for: replacements that no owner has made yet."""
        availability = Availability(seen.snapshot, seen.commands.values(), self.evictions)
        # A pod whose eviction has yet to show still stands for itself.
        present = (*besides, *seen.snapshot.pending.values(), *self.evictions.in_doubt())
        return list(availability.stand_ins(present))

    def select(
        self,
        plan: Plan,
        snapshot: Snapshot,
        confirmed: Collection[str],
        now: float,
        disrupted: Mapping[str | None, int] | None = None,
    ) -> Wave:
        """Validate the plan's due removals that are `confirmed`. `disrupted` counts the nodes that
        are going or down by pool, if the caller knows better than the snapshot."""
        nodes, reasons = snapshot.nodes, {}
        due = {name: why for name, why in due_removals(plan).items() if name in confirmed}
        validation = Validation(snapshot, now)
        for name, reason in due.items():
            budgets, pool = validation.budgets, nodes[name].pool or ""
            budgets.disrupted[pool] = max(budgets.disrupted[pool], (disrupted or {}).get(pool, 0))
            is_blocked = any(validation.blockers(nodes[name], reason))
            if not is_blocked and budgets.allowed_now(pool, reason):
                budgets.disrupted[pool] += 1
                reasons[name] = reason
        pods: dict[str, list[Pod]] = defaultdict(list)
        for each in plan.placements:
            source = each.pod.node_name
            if source is None or source in reasons or nodes[source].deleting:
                pods[each.node].append(each.pod)
        loaded = {each.node for each in plan.placements}
        pools = {nodes[name].pool for name in reasons}
        launches = [
            each
            for each in plan.launches
            for name in [each.node.name]
            if each.wave == 0
            or (each.wave == 1 and (name in pods if name in loaded else each.node.pool in pools))
        ]
        forced = {name for name, why in reasons.items() if validation.is_forced(nodes[name], why)}
        return Wave(reasons, forced, launches, pods)

    def start(
        self, plan: Plan, wave: Wave, snapshot: Snapshot, launched: Mapping[str, str], now: float
    ) -> list[Transition]:
        """`launched` has the real name of each of the wave's launches that could be made."""
        names = {name: identity(node) for name, node in snapshot.nodes.items()} | dict(launched)
        self.provided_for = {name for name, node in snapshot.nodes.items() if node.deleting}
        self.nominations = {
            key: names[target]
            for target in wave.pods.keys() & names.keys()
            for pod in wave.pods[target]
            for key in ((pod.key, successor_key(pod.key)) if pod.node_name else (pod.key,))
        }
        stranded = {each.pod.node_name for each in plan.placements if each.node not in names}
        pool_of = {name: snapshot.nodes[name].pool for name in wave.reasons if name not in stranded}
        moving = [each for each in plan.placements if each.pod.node_name in pool_of]
        self.evictions.expect(snapshot, (each.pod.key for each in moving))
        rules = ReplicaRules(snapshot, self.policy, [each.pod for each in plan.placements])
        running = {o: it for o, it in self.allowances.items() if snapshot.replicas_of(o)}
        self.allowances = running | rules.allowances(each.pod for each in moving)
        targets = defaultdict(list)
        for each in moving:
            targets[each.pod.node_name].append(names[each.node])
        new_pools = {each.node.name: each.node.pool for each in wave.launches}
        loaded = {each.node for each in plan.placements}
        started = []
        reasons = {name: wave.reasons[name].value for name in pool_of}
        for command in commands_for(reasons, plan.placements, launched, now):
            name = command.node
            own = (n for n in command.replacements if n in loaded or new_pools[n] == pool_of[name])
            command = replace(
                command,
                replacements=tuple(sorted(launched[n] for n in own)),
                receivers=tuple(sorted(set(targets[name]) - set(launched.values()))),
                forced=name in wave.forced,
            )
            self._note_drift_loop(command, snapshot.nodes[name], now)
            why = f"Node {name} goes as {command.reason}"
            if homes := targets[name]:
                why += f": {counted(len(homes), 'pod')} can move to {some(sorted(set(homes)))}"
            started.append(transition(command, None, Event.STARTED, why))
        return started

    def step(self, seen: Observation, now: float) -> list[Action]:
        """What to do now, in order. Call it again once that is done, and at `wake_at`."""
        self.evictions.update(seen.snapshot, seen.answers, now)
        self.wake_at = self.evictions.next_doubt_ends()
        self.progress = {name: p for name, p in self.progress.items() if name in seen.commands}
        owners = {owner for command in seen.commands.values() for owner in command.workloads}
        self.evictions.forget_all_but(seen.commands, owners)
        return _Step(self, seen, now).actions() if seen.commands or seen.snapshot.detached else []

    def targets(self, command: Command, snapshot: Snapshot) -> set[str]:
        """Where its pods go. A later plan may have changed that, so this asks the pods as well."""
        pods = snapshot.pods_on(command.node) if command.removes_node else ()
        nominated = set(filter(None, map(self.nominations.get, pods)))
        return {*command.replacements, *(nominated or command.receivers)}

    def _note_drift_loop(self, command: Command, node: Node, now: float) -> None:
        """A node that was bought to end a drift, and is drifted itself as soon as it may go."""
        if command.reason != Reason.DRIFTED:
            return
        pool, bought = node.pool or "", self._bought_for_drift
        is_repeating = self.backoffs.repeats(now).get(pool, 0) > 1
        if identity(node) in bought and (is_repeating or bought[identity(node)] > now - _YOUNG_S):
            self.backoffs.add(pool, "its pool's new nodes drift at once", now)
        oldest = now - 2 * self.backoffs.longest_s - _YOUNG_S
        self._bought_for_drift = {name: at for name, at in bought.items() if at > oldest}
        self._bought_for_drift |= dict.fromkeys(command.replacements, now)


def _needs_replacing(snapshot: Snapshot, node: Node) -> bool:
    pool = snapshot.setup.pools.get(node.pool or "")
    pods = snapshot.pods_on(node.name).values()
    return bool(pool and pool.replicas) or any(pod.is_movable for pod in pods)


class _Step:
    """One look at every command. Each gets one transition at most."""

    def __init__(self, executor: Executor, seen: Observation, now: float) -> None:
        self._executor, self._seen, self._now = executor, seen, now
        self._snapshot, self._timeouts = seen.snapshot, executor.timeouts
        self._evictions = executor.evictions
        self._availability = Availability(seen.snapshot, seen.commands.values(), self._evictions)
        # The same, but a pod whose eviction has yet to show counts as running.
        self._shown = Availability(seen.snapshot, seen.commands.values(), Evictions())
        self._validation = Validation(seen.snapshot, now)
        self._by_identity = {identity(node): node for node in seen.snapshot.nodes.values()}
        self._transitions: dict[str, Transition] = {}
        self._waits: dict[str, str] = {}
        running = (each for each in seen.commands.values() if each.node not in seen.terminating)
        self._commands = sorted(running, key=lambda c: (not c.draining, c.since, c.node))
        self._halted = {owner for each in self._commands if each.halted for owner in each.workloads}

    def actions(self) -> list[Action]:
        self._note_progress()
        self._hand_over_records()
        waves: dict[object, list[Command]] = defaultdict(list)
        draining, ahead = [], Counter[str]()
        for command in self._commands:
            pool = self._pool(command)
            if command.node in self._transitions:
                pass
            elif not command.removes_node:
                self._await_recovery(command)
            elif why := self._why_invalid(command, ahead[pool]):
                self._undo(command, why)
            elif command.draining and command.is_voluntary:
                draining.append(command)
            else:
                waves[command.since, pool].append(command)
            ahead[pool] += command.is_voluntary and command.removes_node
        for wave in waves.values():
            self._await_replacements(wave)
        requests = self._drain([each for each in draining if self._may_evict_from(each)])
        self._store_waits()
        return [*self._transitions.values(), *self._reattachments(), *requests]

    def _why_invalid(self, command: Command, ahead: int) -> str | None:
        """`ahead` is how many of its pool's commands have a better claim on the budget."""
        if not command.is_voluntary:
            return None
        node = self._snapshot.nodes.get(command.node)
        if node is None or command.node not in self._seen.owned:
            return "it is no longer joiner's"
        pods = self._to_evict(command)
        if self._seen.paused:
            return "disruption is paused"
        if halted := self._halted.intersection(pod.owner.key for pod in pods if pod.owner):
            return f"disruption of {some(sorted(halted))} is halted"
        for pod in pods:
            is_new = (pod.created or 0) >= math.floor(command.since)
            if command.reason == Reason.EMPTY or (
                is_new and pod.spec.tolerates(self._executor.taint)
            ):
                return f"{pod.key} has come"
        if command.draining and not pods:
            return None  # nothing is left to protect
        if node.pool in self._seen.failing_pools:
            return f"its pool {node.pool} is not Ready"
        return self._validation.why_invalid(command, node, ahead)

    def _await_replacements(self, wave: Sequence[Command]) -> None:
        """A wave's nodes drain together, as their plan simulated it."""
        for command in wave:
            self._look_at_replacements(command)
        wave = [each for each in wave if each.node not in self._transitions]
        if waited_for := [each.node for each in wave if each.node in self._waits]:
            for each in wave:
                self._waits.setdefault(each.node, f"{some(waited_for)}, which drains with it")
            return
        for each in wave:
            if each.is_voluntary:
                targets = tuple(sorted(self._executor.targets(each, self._snapshot)))
                command = replace(self._with_baselines(each), replacements=targets, receivers=())
                self._move(command, Event.REPLACED, "Its pods have a place")
            else:
                self._move(each, Event.FORCED, "It goes whatever protects its pods")

    def _look_at_replacements(self, command: Command) -> None:
        node, unseen = self._snapshot.nodes.get(command.node), self._seen.unseen
        for name in command.replacements if command.is_voluntary else ():
            found = self._by_identity.get(name)
            if (found is None and name not in unseen) or (found and found.deleting):
                return self._give_up_on_launch(command, f"its replacement {name} did not come up")
        coming = [
            name
            for name in sorted(self._executor.targets(command, self._snapshot))
            for found in [self._by_identity.get(name)]
            if name in unseen or (found and found.launching and not found.deleting)
        ]
        if coming:
            wait = f"{some(coming)} to be up"
        elif command.is_voluntary and node and self._executor.taint not in node.taints:
            wait = "its taint"
        elif not (command.is_voluntary or command.node in self._executor.provided_for):
            wait = "a plan for its pods"
        else:
            return None
        latest = command.since + self._timeouts.launch_s
        if command.deadline:
            latest = min(latest, command.deadline - _DRAIN_BEFORE_DEADLINE_S)
        if not self._is_past(latest):
            self._waits[command.node] = wait
        elif command.is_voluntary:
            self._give_up_on_launch(command, f"it waited too long for {wait}")
        return None

    def _give_up_on_launch(self, command: Command, why: str) -> None:
        """The pool backs off too, or its next node would buy the same at once."""
        self._executor.backoffs.add(self._pool(command), "its pool's replacements fail", self._now)
        self._undo(command, why)

    def _may_evict_from(self, command: Command) -> bool:
        """Unless the drain is over or has stalled, or has more to record first."""
        pods, missing = self._to_evict(command), self._shown.incomplete(command.workloads)
        leaving = [pod.key for pod in self._holding_up(command.node) if pod.terminating]
        is_done = not (pods or leaving or missing)
        progress = self._progress(command, (len(pods), len(leaving), is_done))
        if missing:
            since, limit_s = progress.since, self._timeouts.recovery_s
            self._waits[command.node] = self._availability.shortfall(missing[0])
        else:
            since = progress.complete_since = min(progress.complete_since, self._now)
            limit_s = self._timeouts.stall_s
        if leaving:
            self._waits.setdefault(command.node, f"{some(leaving)} to terminate")
        is_whole = not self._availability.incomplete(command.workloads)
        is_held = command.forced and is_whole and self._only_grace_period_helps(pods)
        if is_held and self._is_past(since + limit_s * _QUIET_SHARE):
            self._force(command)
        elif not leaving and self._is_past(since + limit_s):  # a terminating pod has its own limit
            self._end_stalled_drain(command, pods, missing, limit_s)
        elif is_done:
            self._move(replace(command, workloads={}), Event.DRAINED, "Its pods are back")
        elif (recorded := self._with_baselines(command)) != command:
            self._transitions[command.node] = Transition(recorded, None, command.phase)
        return command.node not in self._transitions

    def _end_stalled_drain(
        self, command: Command, pods: list[Pod], missing: list[str], waited_s: float
    ) -> None:
        waited = f"it waited {waited_s:.0f} s for"
        if any(pod.detached_from for pod in pods):
            self._undo(command, f"{waited} a replacement to be Ready")
        elif missing:
            self._halt(command, missing)
        elif command.forced and pods:
            self._force(command)
        else:
            refused = (self._refusal(pod) for pod in pods)
            reasons = filter(None, (*refused, *map(self._why_not_now, pods)))
            what = next(reasons, "its turn" if pods else "its NodeClaim to be deleted")
            self._undo(command, f"{waited} {what}")

    def _drain(self, commands: Sequence[Command]) -> list[Evict | Detach]:
        left = {each.node: self._to_evict(each) for each in commands}
        by_node = {each.node: each for each in commands}
        planned = self._evictions.in_order(
            pod
            for each in commands
            for pod in left[each.node]
            if not (each.forced and self._has_protection(pod))
        )
        # A pool's requests are sent in order, so no more are added until all are answered.
        busy = {
            self._pool(c) for c in commands if any(map(self._evictions.is_unanswered, left[c.node]))
        }
        due = []
        for pod in planned:
            name = pod.node_name or ""
            if self._pool(by_node[name]) in busy:
                continue
            if why := self._why_not_now(pod):
                self._waits.setdefault(name, why)
            else:
                due.append(pod)
        if not due:
            return []
        nodes, keys = self._snapshot.nodes, {pod.key for pod in due}
        planned = [p for p in planned if p.key in keys or not self._evictions.may_be_down(p)]
        terminating = (nodes[name] for name in sorted(self._seen.terminating) if name in nodes)
        stand_ins = list(self._availability.stand_ins())
        policy = self._executor.policy
        rules = ReplicaRules(self._snapshot, policy, stand_ins, self._executor.allowances)
        savings = {each.node for each in commands if each.reason == Reason.UNDERUTILIZED}
        going, stuck = with_room(
            self._snapshot, policy.scoring, terminating, stand_ins, rules, savings, planned, due
        )
        for pod, why in stuck[:1]:  # the others may fit once this node stays
            self._undo(by_node[pod.node_name or ""], why)
        for pod in due:
            self._waits.setdefault(pod.node_name or "", "larger pods to move first")
        for pod in going:
            self._evictions.asked(pod)
            self._waits.pop(pod.node_name or "", None)
        return [
            Detach(pod) if surges(pod) else Evict(pod, by_node[pod.node_name or ""].reason)
            for pod in going
        ]

    def _note_progress(self) -> None:
        """A command that waits for a workload is not stalled while that workload is being moved.
        A refused request is no progress."""
        fresh = {a.pod.owner.key for a in self._seen.answers if a.pod.owner and not a.refusal}
        progress = self._executor.progress
        for each in self._commands:
            if each.node in progress and not fresh.isdisjoint(each.workloads):
                progress[each.node] = _Progress(progress[each.node].state, self._now)

    def _why_not_now(self, pod: Pod) -> str | None:
        """What a pod's eviction waits for. If nothing, it is counted against its budget."""
        if not self._is_past(self._evictions.retry_at(pod)):
            return self._refusal(pod) or f"the eviction of {pod.key} to show"
        if is_critical(pod) and not all(map(is_critical, self._holding_up(pod.node_name or ""))):
            return "the pods that go before the critical ones"
        return self._availability.grant(pod)

    def _refusal(self, pod: Pod) -> str | None:
        refusal = self._evictions.refusal(pod)
        return refusal and f"the eviction of {pod.key}, which was refused: {refusal}"

    def _await_recovery(self, command: Command) -> None:
        missing = self._availability.incomplete(command.workloads)
        since = self._progress(command, command.phase).since
        if not missing:
            self._move(command, Event.RECOVERED, f"The pods of {some(command.workloads)} are back")
        elif not command.halted and self._is_past(since + self._timeouts.recovery_s):
            self._halt(command, missing)
        elif len(missing) < len(command.workloads):
            self._transitions[command.node] = Transition(
                self._awaiting(command, missing), None, command.phase
            )
        else:
            self._waits[command.node] = self._availability.shortfall(missing[0])

    def _hand_over_records(self) -> None:
        """A node that is lost would take with it the record of the pods that are missing. Another
        node of their workload takes that over."""
        commands = self._seen.commands
        lost = {
            n
            for n, c in commands.items()
            if n in self._seen.terminating or (c.removes_node and not c.is_voluntary)
        }
        safe = {owner for name, c in commands.items() if name not in lost for owner in c.workloads}
        orphans = {owner for name in lost for owner in commands[name].workloads} - safe
        for owner in self._availability.incomplete(sorted(orphans)):
            hosts = {pod.node_name or "" for pod in self._snapshot.replicas_of(owner).values()}
            usable = (
                n for n in hosts - lost if n in self._seen.owned and n not in self._seen.terminating
            )
            if (name := min(usable, default=None)) is None:
                continue
            earlier = self._transitions.get(name)
            heir = earlier.command if earlier else commands.get(name)
            record = {owner: self._availability.baseline(owner)}
            if heir:
                heir = replace(heir, workloads=heir.workloads | record)
                earlier = earlier or Transition(heir, None, heir.phase)
                self._transitions[name] = replace(earlier, command=heir)
            else:
                heir = Command(node=name, reason="PodsMissing", since=self._now, workloads=record)
                why = f"It stays until the pods that {owner} lost with another node are back"
                self._transitions[name] = transition(heir, None, Event.INHERITED, why)

    def _reattachments(self) -> Iterator[Reattach]:
        for pod in self._snapshot.detached.values():
            command = self._seen.commands.get(pod.node_name or "")
            is_lost = pod.node_name in self._seen.terminating
            if not (pod.terminating or is_lost or (command and command.removes_node)):
                yield Reattach(pod)

    def _store_waits(self) -> None:
        for name, why in self._waits.items():
            command = self._seen.commands[name]
            since = self._executor.progress.get(name, command).since
            is_news = why != command.waiting_for and name not in self._transitions
            if is_news and self._is_past(since + self._timeouts.stall_s * _QUIET_SHARE):
                self._transitions[name] = Transition(
                    replace(command, waiting_for=why), None, command.phase, f"It waits for {why}"
                )

    def _undo(self, command: Command, why: str) -> None:
        missing = self._availability.incomplete(command.workloads)
        event = Event.STOPPED if missing else Event.UNDONE
        self._move(self._awaiting(command, missing), event, f"It stays, because {why}")

    def _force(self, command: Command) -> None:
        why = "The pods that are left have until the end of its terminationGracePeriod"
        self._move(replace(command, workloads={}), Event.FORCED, why)

    def _halt(self, command: Command, missing: Sequence[str]) -> None:
        waited_s, what = self._timeouts.recovery_s, self._availability.shortfall(missing[0])
        why = f"It waited {waited_s:.0f} s for {what}. Disruption of {some(missing)} is halted"
        self._move(self._awaiting(command, missing), Event.OVERDUE, why)

    def _move(self, command: Command, event: Event, why: str) -> None:
        change = transition(command, command.phase, event, why)
        if event in (Event.UNDONE, Event.STOPPED) or (event is Event.RECOVERED and command.halted):
            backoff = self._executor.backoffs.add(self._pool(command), why, self._now, command.node)
            change = replace(change, spare_until=backoff.until)
        elif change.phase is Phase.TERMINATING:
            self._executor.backoffs.clear(self._pool(command), command.node)
        self._transitions[command.node] = change

    def _with_baselines(self, command: Command) -> Command:
        """With the workloads of the pods that are left, as they are now at least."""
        workloads = dict(command.workloads)
        for owner in {pod.owner.key for pod in self._to_evict(command) if pod.owner}:
            workloads[owner] = self._shown.baseline(owner)
        return replace(command, workloads=workloads)

    def _awaiting(self, command: Command, owners: Iterable[str]) -> Command:
        return replace(command, workloads={o: self._availability.baseline(o) for o in owners})

    def _to_evict(self, command: Command) -> list[Pod]:
        return [pod for pod in self._snapshot.pods_on(command.node).values() if pod.is_movable]

    def _holding_up(self, node: str) -> list[Pod]:
        """The pods that are yet to be evicted, or are still terminating."""
        return [
            pod
            for pod in self._snapshot.pods_on(node).values()
            if not pod.is_overhead
            if not (pod.terminating and self._is_past(self._evictions.stuck_at(pod, self._now)))
        ]

    def _only_grace_period_helps(self, pods: Sequence[Pod]) -> bool:
        """Whether all that are left are protected, or are critical and wait for those."""
        ordinary = [pod for pod in pods if not is_critical(pod)]
        return bool(pods) and all(map(self._is_protected, ordinary or pods))

    def _has_protection(self, pod: Pod) -> bool:
        return not pod.detached_from and self._validation.protection(pod) is not None

    def _is_protected(self, pod: Pod) -> bool:
        pdbs = self._availability.pdbs_of(pod)
        is_refused = len(pdbs) > 1 or any(each.forbids(pod) for each in pdbs)
        return self._has_protection(pod) or is_refused

    def _progress(self, command: Command, state: object) -> _Progress:
        """It begins anew whenever the command's state differs from the last step's."""
        progress = self._executor.progress
        if command.node not in progress or progress[command.node].state != state:
            progress[command.node] = _Progress(state, self._now)
        return progress[command.node]

    def _is_past(self, time: float) -> bool:
        """If it is not, the executor is woken then."""
        if time > self._now:
            self._executor.wake_at = min(self._executor.wake_at, time)
        return time <= self._now

    def _pool(self, command: Command) -> str:
        node = self._snapshot.nodes.get(command.node)
        return (node.pool if node else None) or ""
