"""Which constants of the cost model, the steering and the forecast matter.

    python -m benchmarks.sweep KIND|TRACE.csv[:UNTIL_S]… [--seed N] [--by-row]

Each replay has every constant at √2 times its default or at 1/√2 times, in a Plackett–Burman
design. A constant's effect is that of doubling it: the replays that had it high, against the
others. The design has more columns than there are constants, and the spare ones show the noise.
"""

import argparse
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from benchmarks.simulate import prepared
from joiner.model.policy import Policy
from joiner.model.simulation import Contender
from joiner.model.tuning import Tuning

_PARTS = ("eviction", "steering", "forecast")
_SPARE_COLUMNS = 8
_SIGNIFICANT = 4.0  # times the noise


def constants() -> dict[str, float]:
    parts = {part: asdict(getattr(Tuning(), part)) for part in _PARTS}
    return {f"{part}.{name}": value for part, own in parts.items() for name, value in own.items()}


def design(columns: int) -> np.ndarray:
    """Replay × column, of ±1, with at least so many columns. Each is high in half of the replays,
    and any two agree in half. This is Paley's construction, for a prime of the form 4k + 3."""
    prime = next(n for n in count(columns) if n % 4 == 3 and all(n % d for d in range(2, n)))
    squares = {n * n % prime for n in range(prime)}
    first = [1 if n in squares else -1 for n in range(prime)]
    return np.array([*(np.roll(first, n) for n in range(prime)), [-1] * prime])


def effects(levels: np.ndarray, results: np.ndarray) -> np.ndarray:
    """By column, the logarithm of the factor by which its high level changes the result."""
    return np.log(results) @ levels / (len(levels) / 2)


def _replay(trace: str, given: argparse.Namespace, levels: np.ndarray) -> tuple[float, float]:
    settings = [
        f"{name}={round(changed) if isinstance(value, int) else changed}"
        for (name, value), level in zip(constants().items(), levels.tolist(), strict=False)
        for changed in [value * math.sqrt(2) ** level]
    ]
    policy = Policy(tuning=Tuning.parse(settings))
    figures = prepared(trace, given.seed, given).play(Contender.JOINER, policy)
    return figures["bill"], max(figures["evictions"], 1)


def _lines(found: Mapping[str, np.ndarray]) -> Iterator[str]:
    """`found` has the effects on each figure."""
    names = list(constants())
    noise = {what: math.sqrt(np.mean(each[len(names) :] ** 2)) for what, each in found.items()}
    yield "noise: " + ", ".join(f"{what} {each:.1%}" for what, each in noise.items())
    for at, name in enumerate(names):
        clear = [
            f"{what} {math.expm1(each[at]):+.1%}"
            for what, each in found.items()
            if abs(each[at]) > _SIGNIFICANT * noise[what]
        ]
        yield f"{name}: {', '.join(clear) or 'no effect'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--by-row", action="store_true", help="a file's pods leave by their rows")
    parser.set_defaults(catalog="aws", offerings=None)
    given = parser.parse_args()
    levels, found = design(len(constants()) + _SPARE_COLUMNS), {}
    with ProcessPoolExecutor() as pool:
        for trace in given.traces:
            bills, evictions = np.array(list(pool.map(partial(_replay, trace, given), levels))).T
            name = Path(trace).stem
            found[f"{name} bill"] = effects(levels, bills)
            found[f"{name} evictions"] = effects(levels, evictions)
    print(*_lines(found), sep="\n")


if __name__ == "__main__":
    main()
