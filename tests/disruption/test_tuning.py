import re
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import fields

import joiner.planner
from benchmarks.simulate import sweep
from benchmarks.sweep import constants, design, effects
from benchmarks.traces import KINDS, generated
from joiner.library.policy import PolicyFlags
from joiner.model.errors import InputError
from joiner.model.tuning import Tuning
from joiner.simulator.trace_file import read_trace
from tests.disruption.clusters import app, cluster, planned, setup


def test_a_setting_changes_the_plan():
    snapshot = cluster(setup(), ("c6a.2xlarge", app(3)))
    dearer = PolicyFlags(tuning=("eviction.price_h=100",)).policy().tuning
    assert planned(snapshot).removals
    assert not planned(snapshot, tuning=dearer).removals


@pytest.mark.parametrize("setting", ["share=1", "eviction.shar=1", "search.batches=0.5", "x"])
def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(InputError, match="--tuning takes"):
        Tuning.parse([setting])


def test_the_planner_reads_every_constant():
    source = "".join(p.read_text() for p in Path(joiner.planner.__file__).parent.rglob("*.py"))
    read = set(re.findall(r"\.(\w+)", source))
    assert {each.name for part in fields(Tuning) for each in fields(part.type)} <= read


def test_a_sweep_has_each_combination():
    points = sweep(["eviction.price_h=1,2", "folding=false"])
    assert list(points) == ["eviction.price_h=1 folding=false", "eviction.price_h=2 folding=false"]
    last = points["eviction.price_h=2 folding=false"]
    assert (last.tuning.eviction.price_h, last.folding) == (2, False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_one_trace_and_another_seed_another(kind, tmp_path):
    assert generated(kind, 1) == generated(kind, 1) != generated(kind, 2)
    trace, _ = generated(kind, 1).write(tmp_path)
    assert len(read_trace(trace)[0].rows) == len(generated(kind, 1).rows)


def test_the_sweeps_design_tells_each_constants_effect_from_the_others():
    levels = design(len(constants()) + 8)
    results = 5 * 1.1 ** (levels[:, 3] > 0) * 0.5 ** (levels[:, 7] > 0)
    factors = np.exp(effects(levels, results))
    assert len(factors) >= len(constants()) + 8
    assert {at: round(each, 6) for at, each in enumerate(factors) if round(each, 6) != 1} == {
        3: 1.1,
        7: 0.5,
    }
