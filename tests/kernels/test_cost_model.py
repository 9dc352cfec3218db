"""The cost model: what must hold of any card, and how near it comes to the simulator."""

import dataclasses
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from catlass_templates import DType, MatmulConfig, Problem, candidates, chip_named
from catlass_templates.chips import CHIPS
from catlass_templates.cost.model import predict_us
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.problem import FLOAT_DTYPES, Format
from catlass_templates.usual_problems import GROUPED_MATMUL, QUANT_MATMUL, dense_problem
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.choices import CatlassChoice
from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch

A2 = chip_named("Ascend910B1")
TILE = MatmulConfig(128, 256, 256, 64)
sizes = st.one_of(st.integers(1, 600), st.integers(1, 200_000), st.just(2**30 - 1))


def on_a2(problem, **changes):
    return dataclasses.replace(TILE, **changes).predicted_us(problem, A2)


@pytest.mark.filterwarnings("error")
@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from(["NN", "NT", "TN", "TT"]),
    st.sampled_from([("mm", 1), ("addmm", 1), ("bmm", 7), ("baddbmm", 70000)]),
    st.sampled_from([{}, {"alpha": 2.0}, {"epilogue": Node("gelu", (PRODUCT,))}]),
    st.sampled_from(sorted(CHIPS)),
)
def test_configs_come_fastest_first_and_none_beats_the_chip(shape, dtype, layout, op, more, name):
    problem = dataclasses.replace(Problem.dense(*shape, dtype, layout, *op), **more)
    chip, (m, n, k) = CHIPS[name], shape
    fitting = candidates(problem, chip).fitting
    times = [config.predicted_us(problem, chip) for config in fitting[:: len(fitting) // 4 + 1]]
    assert times == pytest.approx(sorted(times)) and math.isfinite(times[-1])
    assert times[0] > 2 * problem.batch * m * n * k / chip.peak_fp16_tflops / 1e6
    assert times[0] > problem.batch * (m + n) * k * dtype.itemsize / chip.hbm_gb_s / 1e3


@pytest.mark.filterwarnings("error")
@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(
        [
            (QUANT_MATMUL, DType.INT8, "NT", 1),
            (GROUPED_MATMUL, DType.INT8, "NN", 8),
            (GROUPED_MATMUL, DType.BFLOAT16, "NT", 128),
            (GROUPED_MATMUL, DType.FLOAT16, "TN", 5),
        ]
    ),
)
def test_int8_and_grouped_configs_do_not_beat_the_chip_either(shape, form):
    problem = dense_problem(form[0], *shape, *form[1:])
    time_us = candidates(problem, A2).fitting[0].predicted_us(problem, A2)
    assert math.prod(shape) * problem.dtype.itemsize / A2.peak_fp16_tflops / 1e6 < time_us < 1e30


def test_one_tile_more_than_the_cores_costs_a_wave_unless_it_is_streamed():
    full, over = (Problem.dense(128 * tiles, 256, 32768, layout="NT") for tiles in (24, 25))
    assert on_a2(over) > 1.4 * on_a2(full)  # The lone tile has the memory to itself.
    assert 1.5 * on_a2(full) > 1.2 * on_a2(over, stream=True)


def test_thin_bands_cost_more_only_once_an_operand_outgrows_l2():
    def loss(n):
        problem = Problem.dense(8192, n, 8192, layout="NT")
        return on_a2(problem, group=1) / on_a2(problem, group=8)

    assert loss(4096) < 1.1 and loss(65536) > 1.15


def test_unaligned_rows_are_slow_and_worth_repacking():
    aligned, odd = (Problem.dense(4096, 4096, k, layout="NT") for k in (4096, 4095))
    assert on_a2(aligned) < on_a2(odd, repack="ab") < on_a2(odd)
    assert on_a2(aligned) < on_a2(aligned, repack="ab")


def test_an_epilogue_hides_behind_a_deep_product_but_not_a_shallow_one():
    def cost(k):
        plain = Problem.dense(8192, 4096, k, layout="NT")
        return on_a2(dataclasses.replace(plain, epilogue=Node("gelu", (PRODUCT,)))) / on_a2(plain)

    assert cost(8192) < 1.03 and cost(64) > 1.5


def test_float32_is_slower_than_hf32():
    exact = Problem.dense(4096, 4096, 4096, DType.FLOAT32)
    small = {"k": 128, "l0_k": 32}
    assert on_a2(exact, **small) > 1.4 * on_a2(dataclasses.replace(exact, allow_hf32=True), **small)


@pytest.mark.parametrize("shape", [(8, 3000, 2048), (300, 900, 1024), (1100, 1500, 512)])
def test_the_constants_still_fit_the_kernels(shape):
    """If this fails after a change to the kernels or the clock, run fit_cost_model.py."""
    problem, manager = Problem.dense(*shape, layout="NT"), DeviceManager(torch.device("npu", 0))
    fitting = candidates(problem, manager.chip).fitting
    configs = [x for x in fitting if not (x.has_ranges or x.repack or x.matrices > 1)][:24:4]
    tensors, stopwatch = (
        operator_for(problem).operands(problem, manager.device).tensors,
        Stopwatch(manager),
    )
    measured = []
    with control.timing_only():
        for config in configs:
            choice = CatlassChoice(config.source(problem, manager.chip), manager.chip)
            with choice.bind(problem, tensors) as launch:
                measured.append(stopwatch.sample(launch))
    assert list(predict_us(configs, problem, manager.chip)) == pytest.approx(measured, rel=0.2)


def test_importing_the_templates_imports_neither_numpy_nor_torch():
    code = "import sys, catlass_templates; print({'numpy', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_fractal_nz_is_never_repacked_and_is_offered_fewer_cores():
    rows = Problem.dense(8, 4000, 4001, layout="NN")
    fractals = dataclasses.replace(rows, b_format=Format.FRACTAL_NZ)
    assert on_a2(fractals, m=16, cores=8) < 0.9 * on_a2(rows, m=16, cores=8)
    assert min(config.cores_on(A2) for config in candidates(fractals, A2).fitting) < 10
    for problem, repacks in (rows, True), (fractals, False):
        offered = candidates(dataclasses.replace(problem, m=2048), A2).fitting
        assert any("b" in config.repack for config in offered) == repacks
    assert "16-bit" in candidates(dataclasses.replace(fractals, dtype=DType.FLOAT32), A2).reason
