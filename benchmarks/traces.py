"""The suite of generated traces. A kind and a seed give a trace, and the cluster that it runs in.

    python -m benchmarks.traces KIND SEED FOLDER

writes both as files for `joiner simulate`.
"""

import argparse
import csv
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from itertools import count
from pathlib import Path
from random import Random

import yaml

from benchmarks import CLUSTER
from benchmarks.generated import ZONE, _object, _spec, _spread, _workload, round_size
from joiner.model.labels import NODE_POOL

HOUR_S = 3600
DAY_S = 22 * HOUR_S


@dataclass
class Row:
    owner: str
    arrive_s: int
    depart_s: int | None
    cpu_m: int
    memory_mib: int


@dataclass
class Case:
    rows: list[Row]
    until_s: int
    objects: list[dict] = field(default_factory=list)  # besides those of cluster.yaml
    edits: dict[str, str] = field(default_factory=dict)  # of cluster.yaml's text

    def write(self, folder: Path) -> tuple[Path, Path]:
        """The trace's file, and the cluster's."""
        trace, cluster, text = folder / "trace.csv", folder / "cluster.yaml", CLUSTER.read_text()
        with trace.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["name", *Row.__annotations__])
            writer.writerows((f"pod-{n}", *astuple(row)) for n, row in enumerate(self.rows))
        for old, new in self.edits.items():
            text = text.replace(old, new)
        cluster.write_text("\n---\n".join([text, *map(json.dumps, self.objects)]))
        return trace, cluster


def growth(rng: Random) -> Case:
    """40 Deployments gain about 900 pods in two days, and lose none."""
    sizes = [round_size(rng) for _ in range(40)]
    weights = [rng.uniform(1, 6) for _ in sizes]
    times = list(_poisson(rng, 190, 2 * DAY_S))
    owners = rng.choices(range(len(sizes)), weights, k=len(times))
    rows = [
        Row(f"app-{owner}", time // 60 * 60, None, *sizes[owner])
        for owner, time in zip(owners, times, strict=True)
    ]
    return Case(rows, 2 * DAY_S)


def daily(rng: Random) -> Case:
    """40 Deployments with 400 to 900 pods follow a noisy daily wave for a day."""
    return Case(_waves(rng, 40, (5, 30), DAY_S), DAY_S)


def surges(rng: Random) -> Case:
    """About 800 large pods of one CPU-to-memory ratio stay for two days. Groups of extra replicas
    come for minutes or for a day."""
    rows, sizes = [], []
    for number in range(50):
        cpu = rng.choice([250, 250, 1500, 2000, 2000, 2000, 3000])
        sizes.append((cpu, cpu * 5120 // 1000))
        replicas = min(int(6 * rng.paretovariate(1.1)), 80)
        rows += [Row(f"service-{number}", 0, None, *sizes[-1]) for _ in range(replicas)]
    for start in _poisson(rng, 3000, 2 * DAY_S):
        number, lasts_s = rng.randrange(len(sizes)), min(rng.lognormvariate(8.8, 1.9), 1.5 * DAY_S)
        for _ in range(min(int(1.5 * rng.paretovariate(1.1)), 60)):
            time = start + rng.randrange(180)
            end = time + int(lasts_s * rng.uniform(0.9, 1.1))
            rows.append(Row(f"service-{number}", time, end, *sizes[number]))
    return Case(rows, 2 * DAY_S)


def jobs(rng: Random) -> Case:
    """Beside 10 steady services, a CI pipeline of up to 8 Job pods starts every 4 minutes, for two
    hours. A pod runs for about 6 minutes."""
    rows = _steady(rng, 10, (2, 8))
    sizes = [(1000, 2048), (2000, 4096), (2000, 8192), (4000, 8192)]
    for start in _poisson(rng, 240, 2 * HOUR_S):
        number = rng.randrange(len(sizes))
        for _ in range(rng.randint(1, 8)):
            end = start + 90 + int(rng.lognormvariate(5.5, 0.7))
            rows.append(Row(f"ci-{number}", start, end, *sizes[number]))
    spec = _spec(1000, 2048) | {"restartPolicy": "Never"}
    objects = [_workload(f"ci-{number}", 1, spec, "Job") for number in range(len(sizes))]
    return Case(rows, 2 * HOUR_S, objects)


def rollouts(rng: Random) -> Case:
    """One of 25 Deployments is rolled out every 20 minutes, for 8 hours, with a surge of 25%. Each
    revision is an owner of its own, as a ReplicaSet is, and one in four changes its requests."""
    rows = _steady(rng, 25, (3, 18))
    running = {row.owner: [each for each in rows if each.owner == row.owner] for row in rows}
    revisions = count(1)
    for start in _poisson(rng, 1200, 8 * HOUR_S):
        old = running[name := rng.choice(list(running))]
        if old[-1].arrive_s + 90 > start:
            continue
        size = round_size(rng) if rng.random() < 0.25 else (old[0].cpu_m, old[0].memory_mib)
        owner, step = f"{name}-{next(revisions)}", math.ceil(len(old) / 4)
        running[name] = [Row(owner, start + n // step * 90, None, *size) for n in range(len(old))]
        for before, after in zip(old, running[name], strict=True):
            before.depart_s = after.arrive_s + 90
        rows += running[name]
    return Case(rows, 8 * HOUR_S)


def stateful(rng: Random) -> Case:
    """12 StatefulSets, each with a zonal spread and a PodDisruptionBudget, and 8 Deployments follow
    the wave for a day."""
    rows, objects = _waves(rng, 8, (4, 16), DAY_S), []
    for number in range(12):
        name, cpu = f"db-{number}", rng.choice([500, 1000, 2000, 4000])
        size, labels = (cpu, cpu * rng.choice([2, 4, 8])), {"app": f"db-{number}"}
        rows += _wave(rng, name, size, rng.randint(4, 9), DAY_S, step_s=1800)
        objects.append(_workload(name, 1, _spec(*size) | _spread(labels, ZONE), "StatefulSet"))
        budget = {"maxUnavailable": 1, "selector": {"matchLabels": labels}}
        objects.append(_object("policy/v1", "PodDisruptionBudget", name) | {"spec": budget})
    return Case(rows, DAY_S, objects)


def small(rng: Random) -> Case:
    """About five nodes of at most 8 vCPUs: 8 Deployments follow the wave for two days."""
    return Case(_waves(rng, 8, (2, 6), 2 * DAY_S), 2 * DAY_S, edits={"'65'": "'9'"})


def large(rng: Random) -> Case:
    """About 500 nodes of at most 8 vCPUs: 100 Deployments follow the wave's fall for an hour."""
    rows = _waves(rng, 100, (10, 50), HOUR_S, start_s=9 * HOUR_S, step_s=600)
    return Case(rows, HOUR_S, edits={"'65'": "'9'"})


def spot(rng: Random) -> Case:
    """In a spot-only pool, 12 Deployments follow the wave for a day."""
    return Case(_waves(rng, 12, (5, 25), DAY_S), DAY_S, edits={"- on-demand": "- spot"})


def trickle(rng: Random) -> Case:
    """With ten DaemonSets, a single pod of a new Deployment comes every 15 minutes, for a day, and
    stays for 12 hours on average."""
    rows = [
        Row(f"app-{n}", time, time + 600 + int(rng.expovariate(2 / DAY_S)), *round_size(rng))
        for n, time in enumerate(_poisson(rng, 900, DAY_S))
    ]
    daemons = [_workload(f"daemon-{n}", 1, _spec(75, 128), "DaemonSet") for n in range(4, 10)]
    return Case(rows, DAY_S, daemons)


def turnover(rng: Random) -> Case:
    """The trickle, but it starts with as many pods as it keeps, so that there is no trend."""
    case = trickle(rng)
    case.rows += [
        Row(f"first-{n}", 0, 600 + int(rng.expovariate(2 / DAY_S)), *round_size(rng))
        for n in range(DAY_S // 2 // 900)
    ]
    return case


def delayed(rng: Random) -> Case:
    """In a pool with `consolidateAfter: 30m`, 20 Deployments follow the wave for a day."""
    return Case(_waves(rng, 20, (5, 30), DAY_S), DAY_S, edits={"After: 0s": "After: 30m"})


def pools(rng: Random) -> Case:
    """Each of 30 pools has two Deployments, which follow the wave over its peak for four hours."""
    pool = next(yaml.safe_load_all(CLUSTER.read_text()))
    objects = [pool | {"metadata": {"name": f"team-{number}"}} for number in range(30)]
    for number in range(60):
        spec = _spec(100, 128) | {"nodeSelector": {NODE_POOL: f"team-{number % 30}"}}
        objects.append(_workload(f"app-{number}", 1, spec))
    return Case(_waves(rng, 60, (5, 20), 4 * HOUR_S, start_s=4 * HOUR_S), 4 * HOUR_S, objects)


KINDS: dict[str, Callable[[Random], Case]] = {
    kind.__name__: kind
    for kind in (
        *(growth, daily, surges, jobs, rollouts, stateful),
        *(small, large, spot, trickle, turnover, delayed, pools),
    )
}


def generated(kind: str, seed: int) -> Case:
    return KINDS[kind](Random(f"{kind} {seed}"))


def _poisson(rng: Random, mean_gap_s: float, until_s: int) -> Iterator[int]:
    time = 0.0
    while (time := time + rng.expovariate(1 / mean_gap_s)) < until_s:
        yield int(time)


def _steady(rng: Random, owners: int, replicas: tuple[int, int]) -> list[Row]:
    return [
        Row(f"app-{number}", 0, None, *size)
        for number in range(owners)
        for size in [round_size(rng)] * rng.randint(*replicas)
    ]


def _waves(
    rng: Random, owners: int, replicas: tuple[int, int], until_s: int, **timing: int
) -> list[Row]:
    return [
        row
        for n in range(owners)
        for row in _wave(
            rng, f"app-{n}", round_size(rng), rng.randint(*replicas), until_s, **timing
        )
    ]


def _wave(
    rng: Random,
    owner: str,
    size: tuple[int, int],
    mean: int,
    until_s: int,
    start_s: int = 0,
    step_s: int = 60,
) -> list[Row]:
    """An autoscaler with a tolerance follows a daily wave, which has its own phase and noise. The
    newest replica leaves first."""
    rows: list[Row] = []
    running: list[Row] = []
    phase, depth, noise = rng.gauss(0, 0.3), rng.uniform(0.3, 0.5), 0.0
    fade = math.exp(-step_s / HOUR_S)
    for time in range(0, until_s, step_s):
        noise = noise * fade + rng.gauss(0, 0.08 * math.sqrt(1 - fade**2))
        wave = math.sin(2 * math.pi * (start_s + time) / DAY_S + phase)
        wanted = max(mean * (1 + depth * wave + noise), 1)
        if running and abs(wanted - len(running)) < max(0.09 * mean, 0.75):
            continue
        while len(running) < round(wanted):
            running.append(Row(owner, time, None, *size))
            rows.append(running[-1])
        while len(running) > round(wanted):
            running.pop().depart_s = time
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("seed", type=int)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(*generated(given.kind, given.seed).write(given.folder))
