"""Runs the real `joiner run` against the demo's servers, and shows what comes of it.

The display reads only the API and the controller's log, as a user could.
"""

import asyncio
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from joiner.catalog import AWS, load_catalog
from joiner.demo import shop
from joiner.demo.servers import LOOPBACK, Servers, StartError
from joiner.kube import Resource, connect
from joiner.kube.resources import PODS
from joiner.live import Mirror
from joiner.model.nodes import Node
from joiner.model.resources import CPU, MEMORY
from joiner.model.snapshot import Snapshot
from joiner.model.taints import CORDONED, DISRUPTED, DRAINING
from joiner.model.wording import counted, printable
from joiner.node.supply import list_price
from joiner.report.layout import hourly

_BAR = 10
_ACTIONS_SHOWN = 6
_FRAME_LINES = 9  # all that is neither a node nor an action
_CURRENCY = "USD"

CONTROLLERS = (
    *("deployment", "replicaset", "daemonset", "statefulset", "job"),
    *("disruption", "garbagecollector", "podgc", "namespace", "resourceclaim-controller"),
)
_FLAGS = ("--cloud=local", f"--listen={LOOPBACK}:0", "--boot-seconds=3", "--timing.debounce=2")
_FRAME_S = 0.25


class _Entry(msgspec.Struct):
    time: datetime
    message: str
    action: str = ""
    name: str = ""


class Screen:
    def __init__(self, mirror: Mirror, kubeconfig: Path) -> None:
        self._mirror = mirror
        self.export = f"export KUBECONFIG={shlex.quote(str(kubeconfig))}"
        self._evicted: set[str] = set()
        self._actions: deque[str] = deque(maxlen=_ACTIONS_SHOWN)
        mirror.subscribe(self._note_change)

    def note_log(self, line: bytes) -> str | None:
        """Returns a readable form of the log line if it reports an action."""
        with suppress(ValueError):
            entry = msgspec.json.decode(line, type=_Entry)
            if entry.action:
                when = f"{entry.time.astimezone():%H:%M:%S}"
                self._actions.append(
                    printable(f"{when} {entry.action} {entry.name}: {entry.message}")
                )
                return self._actions[-1]
        return None

    def summary(self) -> str:
        snapshot = self._mirror.refresh()
        cost = sum(_price(snapshot, node) for node in snapshot.nodes.values())
        running = sum(pod.ready and not pod.is_daemon for pod in snapshot.pods.values())
        return (
            f"{counted(len(snapshot.nodes), 'node')} at {hourly(cost, _CURRENCY)} an hour, "
            f"{counted(running, 'pod')} running, {len(snapshot.pending)} pending, "
            f"{counted(len(self._evicted), 'eviction')} so far"
        )

    def picture(self, height: int) -> RenderableType:
        headline, snapshot = Text(self.summary(), "bold"), self._mirror.snapshot
        nodes = sorted(snapshot.nodes.values(), key=lambda node: (node.created or 0, node.name))
        room = max(1, height - _FRAME_LINES - _ACTIONS_SHOWN)
        table = Table(box=None, pad_edge=False, header_style="dim")
        for title in ("NODE", "TYPE", "HOURLY", "PODS", "CPU", "MEMORY", "STATE"):
            table.add_column(title, no_wrap=True)
        for node in nodes[:room]:
            table.add_row(*_row(snapshot, node))
        return Group(
            headline,
            Text(),
            table,
            Text(f"and {len(nodes) - room} more" if len(nodes) > room else "", "dim"),
            *(Text(each, no_wrap=True, overflow="ellipsis") for each in self._actions),
            Text("\nTo poke at it from another terminal (Ctrl-C ends it):", "dim"),
            Text(f"  {self.export}\n  kubectl get nodeclaims -o wide; joiner plan --live"),
        )

    def _note_change(self, resource: Resource, key: str) -> None:
        state = self._mirror.pods.get(key) if resource is PODS else None
        if state and state.conditions.get("DisruptionTarget") and not state.pod.is_daemon:
            self._evicted.add(state.pod.uid)


def _price(snapshot: Snapshot, node: Node) -> float:
    return list_price(snapshot.setup, node)[0] or 0.0


def _row(snapshot: Snapshot, node: Node) -> tuple[Text, ...]:
    requested = snapshot.requested(node.name)
    return (
        Text(node.name),
        Text(node.instance_type or ""),
        Text(hourly(_price(snapshot, node), _CURRENCY)),
        Text(str(sum(not pod.is_daemon for pod in snapshot.pods_on(node.name).values()))),
        _bar(requested[CPU], node.allocatable[CPU]),
        _bar(requested[MEMORY], node.allocatable[MEMORY]),
        _state(node),
    )


def _bar(used: int, whole: int) -> Text:
    filled = min(_BAR, round(_BAR * used / whole)) if whole else 0
    return Text.assemble(("█" * filled, "cyan"), ("░" * (_BAR - filled), "dim"))


def _state(node: Node) -> Text:
    if node.deleting or DISRUPTED in node.taints:
        return Text("leaving", "red")
    if node.launching:
        return Text("starting", "yellow")
    if not node.ready:
        return Text("not ready", "red")
    if CORDONED in node.taints:
        return Text("cordoned", "yellow")
    return Text("to drain", "magenta") if DRAINING in node.taints else Text("ready", "green")


async def show(servers: Servers, console: Console, stopping: asyncio.Event, seconds: float) -> str:
    """Until `stopping` is set or `seconds` are over. Returns the last summary."""
    catalog = cache(lambda: load_catalog(AWS))
    async with connect(servers.kubeconfig) as client:
        await shop.install_crds(client)
        await shop.create_workloads(client)
        mirror = Mirror(client, lambda _ref, _zones: catalog())
        screen = Screen(mirror, servers.kubeconfig)
        tasks = [asyncio.create_task(each) for each in (mirror.run(), shop.scale_workloads(client))]
        try:
            with _controller(servers) as (process, log), _display(console, screen) as draw:
                end = time.monotonic() + seconds
                while not stopping.is_set() and time.monotonic() < end:
                    if process.poll() is not None:
                        tail = servers.log("joiner").read_text()[-2000:]
                        raise StartError(f"the controller stopped:\n{tail}")
                    draw([said for line in _new_lines(log) if (said := screen.note_log(line))])
                    await asyncio.sleep(_FRAME_S)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return screen.summary()


@contextmanager
def _controller(servers: Servers) -> Iterator[tuple[subprocess.Popen[bytes], BinaryIO]]:
    command = [sys.executable, "-m", "joiner", "run", f"--kubeconfig={servers.kubeconfig}", *_FLAGS]
    path = servers.log("joiner")
    with (
        path.open("wb") as output,
        path.open("rb") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as process,
    ):
        try:
            yield process, log
        finally:
            process.kill()


def _new_lines(log: BinaryIO) -> list[bytes]:
    *lines, unfinished = log.read().split(b"\n")
    log.seek(log.tell() - len(unfinished))
    return lines


@contextmanager
def _display(console: Console, screen: Screen) -> Iterator[Callable[[list[str]], None]]:
    """A picture on a terminal, and elsewhere a line for each action and each change."""
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, screen=True) as live:
            yield lambda _: live.update(screen.picture(console.height), refresh=True)
        return
    last = ""

    def print_changes(actions: list[str]) -> None:
        nonlocal last
        summary = screen.summary()
        for line in actions + [summary] * (summary != last):
            print(line, file=console.file, flush=True)
        last = summary

    print(screen.export, file=console.file, flush=True)
    yield print_changes
