"""Holds a run's record against joiner's promises. It shares no code with what it checks.

Where a promise can't hold, the check says so after "Except". One exception is common to all: what
others changed so lately that the controller's cache does not show it yet. So a check on an action
passes if it holds either in the cluster or in the cache, unless the live driver looks it up first.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from joiner.model.pools import NODES
from joiner.model.resources import CPU
from joiner.model.taints import DISRUPTED
from tests.faults.record import replica_of

SCHEDULER_DIFFERED = "scheduler differed"  # no broken promise: see `_no_more_fragile`
_VOLUNTARY = ("Empty", "Underutilized", "Drifted", "Expired")
_LAUNCH_S, _STALL_S, _RECOVERY_S = 1200, 600, 600  # the documented time-outs
_LONGEST_BACKOFF_S = 3840
_SLACK_S = 240  # a pod's grace period, a lagging cache and a restart
_MOST_REPEATS = 8  # in an hour without a new fault; a back-off that doubles from a minute gives 6
_SETTLED_S = 6 * 3600


@dataclass(frozen=True)
class Violation:
    check: str
    time: float
    what: str


@dataclass(frozen=True)
class _Evicted:
    """A pod that joiner chose to evict, and that is not back."""

    pod: object
    had: tuple[int, int]  # its workload's bound and Ready pods before


def violations(record):
    """The first of each kind."""
    checker, found = _Checker(), {}
    for moment in record.moments:
        for check, what in checker.see(moment):
            found.setdefault(check, Violation(check, moment.state.time, what))
    for check, what in _unsettled(record):
        found.setdefault(check, Violation(check, record.moments[-1].state.time, what))
    return list(found.values())


class _Checker:
    def __init__(self):
        self._down = {}  # by replica
        self._unrecorded = set()  # owners whose record was on a node that the cloud took
        self._deleted_at = {}
        self._changed = {}  # by node: what its command last did or saw, and when
        self._empty_since = {}
        self._undone_at = {}  # by node
        self._refused = {}  # by pod: when it was last asked for
        self._repeats = defaultdict(list)
        self._savings = {}  # by node: the state that its command for a saving was planned in
        self._planned = {}  # by replica: where the last plan to move it meant it to go
        self._restarted = -math.inf
        self._before = None

    def see(self, moment):
        if self._before and self._before.time < moment.state.time:
            yield from self._lasted(self._before, moment.state.time)
        self._before = moment.state
        self._forget_those_back(moment.state)
        if check := getattr(self, f"_on_{moment.what}", None):
            yield from check(moment) or ()

    def _forget_those_back(self, state):
        """A pod is back once its replacement is, or once its workload has as many as before."""
        for replica, down in list(self._down.items()):
            pod = down.pod
            is_replaced = any(
                replica_of(each) == replica and each.uid != pod.uid and each.ready >= pod.ready
                for each in _running(state, pod.owner.key)
            )
            if is_replaced or replica not in state.replicas or _short(state, down) <= 0:
                del self._down[replica]
        self._unrecorded &= {each.pod.owner.key for each in self._down.values()}

    def _of(self, owner):
        return [each for each in self._down.values() if each.pod.owner.key == owner]

    def _on_fault(self, _moment):
        self._savings.clear()
        self._repeats.clear()

    def _on_crash(self, moment):
        self._restarted = moment.state.time
        self._repeats.clear()

    def _on_state(self, moment):
        name, _, event = moment.detail.partition(" ")
        if event.startswith(("Undone", "Stopped")):
            self._undone_at[name] = moment.state.time

    def _on_refuse(self, moment):
        self._refused[moment.pod.uid] = moment.state.time

    def _on_launch(self, moment):
        node, state = moment.node, moment.state
        # Except for nodes that were going before this wave: as in Karpenter, they don't count.
        wave = {name for name, it in state.annotations.items() if it["since"] == state.time}
        wave = {name for name in wave if state.annotations[name]["reason"] in _VOLUNTARY}
        counted = (it for it in state.nodes.values() if not it.deleting or it.name in wave)
        nodes = [node, *(each for each in counted if each.pool == node.pool)]
        used = {NODES: len(nodes), CPU: sum(each.capacity[CPU] for each in nodes)}
        for name, limit in state.setup.pools[node.pool].limits.items():
            if used[name] > limit:
                yield "limits", f"{node.name} takes its pool to {used[name]} {name}, over {limit}"
        yield from self._repeated(f"a launch in {node.pool}", state.time, 4 * _MOST_REPEATS)

    def _on_start(self, moment):
        node, state, reason = moment.node, moment.state, moment.detail
        spent = {n for n, it in state.annotations.items() if _removes(it)} | state.terminating
        spent |= {each.pod.node_name for each in self._down.values()}
        spent = {n for n in spent if n in state.nodes and state.nodes[n].pool == node.pool}
        spent = {n for n in spent if not moment.read.nodes.get(n, state.nodes[n]).launching}
        allowed = max(_budget(it, node.pool, reason, state.time) for it in (state, moment.read))
        if len(spent - {node.name}) >= allowed:
            yield "node budget", f"{node.name} starts beside {sorted(spent)}; {allowed} may go"
        if reason == "Empty":
            yield from self._room_is_kept(moment)
        self._savings.pop(node.name, None)
        if reason == "Underutilized" and moment.read is state:
            self._savings[node.name] = state
        self._planned |= {replica_of(p): moment.planned.get(p.key) for p in _on(state, node.name)}
        yield from self._repeated(f"the removal of {node.name}", state.time)

    def _room_is_kept(self, moment):
        node, state = moment.node, moment.state
        staying = [each for each in state.nodes.values() if not each.deleting and each is not node]
        bound = {replica_of(pod) for pod in state.pods.values() if pod.node_name and pod.is_movable}
        for replica, down in self._down.items():
            if replica in bound or down.pod.owner.key in self._unrecorded:
                continue
            if _fits(state, down.pod, node) and not any(
                _fits(it, down.pod, other) for other in staying for it in (state, moment.read)
            ):
                yield "room", f"{node.name} goes as Empty, and is the only room for {replica}"

    def _on_detach(self, moment):
        yield from self._may_disturb(moment)

    def _on_evict(self, moment):
        pod, state, read = moment.pod, moment.state, moment.read
        yield from self._may_disturb(moment)
        yield from self._repeated(f"the eviction of {replica_of(pod)}", state.time)
        if pod.node_name not in self._savings:
            self._savings.clear()
        cached = read.pods.get(pod.key, pod)
        if pod.surges and pod.ready and cached.ready:
            yield from self._successor_is_ready(moment)
        if pod.owner is None:
            return
        owner, earlier = pod.owner.key, self._of(pod.owner.key)
        if not any(each.covers(pod) for each in state.pdbs) and owner not in self._unrecorded:
            allowed = max(1, max(it.desired.get(owner, 0) for it in (state, read)) // 4)
            others = [each for each in earlier if replica_of(each.pod) != replica_of(pod)]
            down = min(len(others), max((_short(state, each) for each in others), default=0))
            # A pod that is not Ready serves nobody, so it adds nothing to what is down.
            if down + (pod.ready and cached.ready) > allowed:
                yield "workload budget", f"{pod.key} goes while {down} are down; {allowed} may be"
        now = map(min, _counts(state, owner), _counts(read, owner))
        had = tuple(map(max, zip(now, *(each.had for each in earlier), strict=True)))
        was = pod if cached.ready else cached
        self._down.setdefault(replica_of(pod), _Evicted(was, had))

    def _may_disturb(self, moment):
        pod, node, state, read = moment.pod, moment.node, moment.state, moment.read
        command = state.annotations[node.name]
        if state.paused or node.protected or (pod.protected_until and not pod.detached_from):
            yield "protections", f"{pod.key} goes despite a pause or do-not-disrupt"
        if not any(_budget(it, node.pool, command["reason"], state.time) for it in (state, read)):
            yield "closed budget", f"{pod.key} goes while its pool lets no node go"
        if pod.irreplaceable or (pod.next_spec and read.pods[pod.key].next_spec and pod.owner):
            yield "comes back", f"{pod.key} goes, and its owner can't replace it"
        coming = [state.nodes.get(name) for name in command.get("replacements", ())]
        if DISRUPTED not in node.taints or any(each and each.launching for each in coming):
            yield "replacements first", f"{pod.key} goes before the taint or the replacements"
        if pod.owner and pod.owner.key in _halted(state):
            yield "halt", f"{pod.key} goes although its workload is halted"

    def _successor_is_ready(self, moment):
        pod = moment.pod
        owner = pod.detached_from or pod.owner.key
        if not any(
            replica_of(pod) not in it.replicas
            or _counts(it, owner)[1] - bool(pod.owner) >= it.desired[owner]
            or any(
                replica_of(each) == replica_of(pod) and each.uid != pod.uid and each.ready
                for each in _running(it, owner)
            )
            for it in (moment.state, moment.read)
        ):
            yield "surge", f"{pod.key} goes before its successor is Ready"

    def _on_delete(self, moment):
        node, state = moment.node, moment.state
        command = state.annotations[node.name]
        self._deleted_at[node.name] = state.time
        if command["reason"] not in _VOLUNTARY:
            return
        if away := [r for r, each in self._down.items() if each.pod.node_name == node.name]:
            yield "move is over", f"{node.name} is deleted before {away} are back"
        left = [pod.key for pod in _on(state, node.name)]
        # Except on a drifted or expired node whose pool sets a terminationGracePeriod.
        if left and not _has_deadline(node, command):
            yield "eviction API", f"{node.name} is deleted under {left}"

        if before := self._savings.pop(node.name, None):
            yield from _no_more_fragile(before, state, node, self._planned)

    def _on_end(self, moment):
        self._savings.clear()
        pod, node, state = moment.pod, moment.node, moment.state
        command, deleted = state.annotations.get(node.name), self._deleted_at.get(node.name)
        # Except when the cloud takes the machine, or the terminationGracePeriod is over, or the pod
        # tolerates the taint and came after the claim was deleted.
        if command and command["reason"] in _VOLUNTARY:
            is_late = pod.spec.tolerates(DISRUPTED) and pod.created >= deleted
            is_due = _has_deadline(node, command) and (
                state.time >= deleted + node.termination_grace_s
            )
            if not (is_late or is_due):
                yield "eviction API", f"{pod.key} ends with {node.name}"

    def _repeated(self, what, now, most=_MOST_REPEATS):
        times = self._repeats[what] = [*(t for t in self._repeats[what] if t > now - 3600), now]
        if len(times) > most:
            yield "loop", f"{what} happened {len(times)} times in an hour"

    def _lasted(self, state, until):
        """The cluster was in this state until then."""
        yield from self._waits_end(state, until)
        yield from self._pools_are_apart(state, until)
        lost = [it for it in state.annotations.values() if it["reason"] == "Interrupted"]
        recorded = {owner for it in state.annotations.values() for owner in it.get("workloads", ())}
        for replica, down in self._down.items():
            owner = down.pod.owner.key
            # Except when the cloud takes the node with the record, and the workload has no other.
            is_lost = any(owner in it.get("workloads", ()) for it in lost)
            if is_lost and not any(
                not state.nodes[pod.node_name].deleting for pod in _running(state, owner)
            ):
                self._unrecorded.add(owner)
            if owner not in recorded | self._unrecorded:
                yield "record", f"{replica} is not back, and no command says so"

    def _waits_end(self, state, until):
        pods_on = defaultdict(list)
        for pod in state.pods.values():
            pods_on[pod.node_name].append(pod)
        commands = {n: it for n, it in state.annotations.items() if n not in state.terminating}
        self._changed = {name: it for name, it in self._changed.items() if name in commands}
        for name, command in commands.items():
            owners = command.get("workloads", ())
            phase = next((p for p in ("draining", "stopped", "halted") if p in command), "waiting")
            # A drain makes progress while any pod of its workloads moves.
            pods = [p for owner in owners for p in _running(state, owner)] + pods_on[name]
            progress = phase, command["since"], {(p.uid, p.ready, p.terminating) for p in pods}
            if name not in self._changed or self._changed[name][0] != progress:
                self._changed[name] = progress, state.time
            since = max(self._changed[name][1], self._restarted)
            waited = until - since
            if waited > _SLACK_S / 2 and not command.get("waiting_for"):
                yield "reason", f"{name} has been {phase} for {waited:.0f} s, and does not say why"
            limit = {"waiting": _LAUNCH_S, "draining": _STALL_S, "stopped": _RECOVERY_S}
            if waited > limit.get(phase, math.inf) + _SLACK_S:
                yield "time-out", f"{name} has been {phase} for {waited:.0f} s"
            if phase == "draining" and waited > _SLACK_S:
                yield from self._refusals_are_retried(state, pods_on[name], since, until)

    def _refusals_are_retried(self, state, pods, since, until):
        """Except beside a pod that its budget holds, whose room the others might take."""
        if any(pdb.covers(pod) and not pdb.allowed for pdb in state.pdbs for pod in pods):
            return
        for pod in pods:
            asked = self._refused.get(pod.uid)
            if asked and pod.owner and pod.is_movable and until - max(asked, since) > _SLACK_S:
                is_whole = _counts(state, pod.owner.key)[1] >= state.desired[pod.owner.key]
                is_held = pod.protected_until or any(each.covers(pod) for each in state.pdbs)
                others = (p for p in _running(state, pod.owner.key) if p is not pod)
                has_rival = any(self._refused.get(p.uid, 0) > asked for p in others)
                if is_whole and not (is_held or has_rival):
                    yield "retry", f"{pod.key} was refused, and is not asked for again"

    def _pools_are_apart(self, state, until):
        """An empty node goes, whatever happens in other pools, unless some pod may need it,
        as the pods of a node that it replaces do. Except a node whose own removal backs off."""
        busy = {state.nodes[name].pool for name in state.annotations}
        busy |= {node.pool for node in state.nodes.values() if node.launching}
        used = {pod.node_name for pod in state.pods.values() if not pod.is_overhead}
        used |= {name for it in state.annotations.values() for name in it.get("replacements", ())}
        placed = {
            replica_of(pod)
            for pod in state.pods.values()
            if pod.node_name and pod.is_movable
            if not state.nodes[pod.node_name].deleting
            or pod.spec.node_selector.get("karpenter.sh/nodepool") in busy
        }
        empty = [
            name
            for name, node in state.nodes.items()
            if name not in used and node.pool not in busy and not node.protected
            if _budget(state, node.pool, "Empty", state.time) and not state.paused
            if state.replicas <= placed
            if self._undone_at.get(name, -math.inf) + _LONGEST_BACKOFF_S < state.time
        ]
        self._empty_since = {name: self._empty_since.get(name, state.time) for name in empty}
        for name, since in self._empty_since.items():
            if busy and until - since > 300 and _budget(state, state.nodes[name].pool, "", until):
                yield "pools apart", f"{name} stays empty while {sorted(busy)} are busy"


def _no_more_fragile(before, after, node, planned):
    """Except when something else moved or changed during the saving, or kube-scheduler put a pod
    elsewhere than the plan expected. The latter is counted, as `SCHEDULER_DIFFERED`."""
    known = {pod.uid for pod in before.pods.values()}
    for owner in sorted({pod.owner.key for pod in _on(before, node.name) if pod.owner}):
        was, now = (Counter(p.node_name for p in _running(it, owner)) for it in (before, after))
        if not was.total() == now.total() == after.desired.get(owner) or not now:
            continue
        pods = (pod for pod in _running(after, owner) if pod.uid not in known)
        differs = any(planned.get(replica_of(pod)) != pod.node_name for pod in pods)
        excuse = SCHEDULER_DIFFERED if differs else None
        if max(now.values()) > max(math.ceil(was.total() / 2), *was.values()):
            yield excuse or "half on a node", f"the saving on {node.name} left {owner} as {now}"
        if len({before.nodes[n].zone for n in was}) > 1 == len({after.nodes[n].zone for n in now}):
            yield excuse or "one zone", f"the saving on {node.name} gathered {owner} in one zone"


def _unsettled(record):
    state = record.moments[-1].state
    late = Counter(
        each.what
        for each in record.moments
        if each.what in ("launch", "evict", "start", "detach")
        and each.state.time > record.faults_ended + _SETTLED_S
    )
    if late:
        yield "comes to rest", f"long after the last fault: {dict(late)}"
    ready = {replica_of(p) for p in state.pods.values() if p.node_name and p.ready and p.owner}
    if absent := state.replicas - ready:
        yield "pods settle", f"{sorted(absent)} are not Ready"
    left = [*state.annotations, *(p.key for p in state.pods.values() if p.detached_from)]
    left += [name for name, node in state.nodes.items() if DISRUPTED in node.taints]
    if left:
        yield "nothing is left", f"a command, taint or detached pod is left: {left}"
    for name, node in state.nodes.items():
        pods = _on(state, name)
        # Except under a PodDisruptionBudget that allows no eviction while all its pods are Ready,
        # and under a pod that tolerates the taint: kube-scheduler may put it straight back.
        is_held = any(pod.spec.tolerates(DISRUPTED) for pod in pods) or any(
            pdb.covers(pod) and not (pdb.allowed or pod.surges)
            for pdb in state.pdbs
            for pod in pods
        )
        if node.hashes != state.setup.pools[node.pool].hashes and not is_held:
            yield "drift ends", f"{name} is still drifted, with {[pod.key for pod in pods]}"


def _on(state, node):
    return [pod for pod in state.pods.values() if pod.node_name == node and pod.is_movable]


def _running(state, owner):
    pods = state.pods.values()
    return [
        p for p in pods if p.node_name and not p.terminating and p.owner and p.owner.key == owner
    ]


def _counts(state, owner):
    pods = _running(state, owner)
    return len(pods), sum(pod.ready for pod in pods)


def _short(state, evicted):
    """How many pods its workload lacks of what it had, unless it no longer wants as many."""
    owner = evicted.pod.owner.key
    pairs = zip(evicted.had, _counts(state, owner), strict=True)
    return max(min(had, state.desired[owner]) - has for had, has in pairs)


def _removes(command):
    return not (command.get("stopped") or command.get("halted"))


def _halted(state):
    return {o for it in state.annotations.values() if it.get("halted") for o in it["workloads"]}


def _has_deadline(node, command):
    return command["reason"] in ("Drifted", "Expired") and node.termination_grace_s < math.inf


def _fits(state, pod, node):
    others = (p for p in state.pods.values() if p.node_name == node.name and not p.terminating)
    free = node.allocatable[CPU] - sum(each.spec.requests[CPU] for each in others)
    suits = all(node.labels.get(key) == value for key, value in pod.spec.node_selector.items())
    return suits and pod.spec.requests[CPU] <= free


def _budget(state, pool, reason, now):
    """How many of a pool's nodes may be going at once. Schedules here are all hourly."""
    if pool not in state.setup.pools:
        return 0
    size = sum(node.pool == pool and not node.launching for node in state.nodes.values())
    return min(
        math.ceil(size * each.amount / 100) if each.percent else each.amount
        for each in state.setup.pools[pool].budgets
        if not each.reasons or reason in each.reasons
        if not each.schedule or (now - 60 * int(each.schedule.split()[0])) % 3600 < each.duration_s
    )
