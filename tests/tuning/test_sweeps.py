"""The sweeps that refit the cost model and judge the search can time each kind of problem."""

import importlib
from pathlib import Path

import pytest

from catlass_templates import Problem

SMALL = Problem.dense(64, 128, 256, layout="NT")
KINDS = {
    "plain": lambda matmuls: SMALL,
    "gelu": lambda matmuls: matmuls.with_epilogues([SMALL] * 2)[0],
    "residual": lambda matmuls: matmuls.with_epilogues([SMALL] * 2)[1],
    "int8": lambda matmuls: matmuls.int8_and_grouped(2)[0],
    "grouped": lambda matmuls: matmuls.int8_and_grouped(2)[1],
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_config_is_timed_above_its_floor(kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    sweeps, matmuls = map(importlib.import_module, ("sweeps", "model_matmuls"))
    with sweeps.Timer(None).sweep(KINDS[kind](matmuls)) as sweep:
        first = sweep.configs[0]
        assert first.name.endswith("_fused") == (kind in ("gelu", "residual"))
        assert sweep.time_us(first) > sweep.floors_us()[first] > 0
