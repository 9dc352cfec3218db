"""The built-in kernels against torch on the CPU, with the simulator's checks on."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_harness import (
    A2,
    Case,
    assert_computes,
    in_each_dtype,
    launch_cleanly,
    on_both_architectures,
    with_bias,
)
from kernel_strategies import check_drawn, configs, problems

from catlass_templates import DType, MatmulConfig, Problem, Strides, candidates
from catlass_templates.problem import FLOAT_DTYPES

SMALL = MatmulConfig(32, 48, 64, 32)
SPLIT = dataclasses.replace(SMALL, splits=3)


@on_both_architectures
@in_each_dtype
@settings(max_examples=60)
@given(data=st.data())
def test_any_tiles_sizes_and_strides(chip, dtype, data):
    check_drawn(data, chip, problems(dtype, scaled=False), configs())


@pytest.mark.thorough
@on_both_architectures
@in_each_dtype
@settings(max_examples=40)
@given(data=st.data())
def test_any_alpha_beta_bias_and_split(chip, dtype, data):
    check_drawn(data, chip, problems(dtype, scaled=True), configs(splits=(1, 1, 2, 5, 16)))


@on_both_architectures
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 70, 33), (70, 1, 33), (33, 70, 1), (17, 33, 65)])
def test_tiny_sizes(chip, shape, layout):
    for dtype in FLOAT_DTYPES:
        problem = Problem.dense(*shape, dtype, layout, "addmm")
        assert_computes(candidates(problem, chip).fitting[0], problem, chip)


@on_both_architectures
@pytest.mark.parametrize("shape", [(700, 520, 530), (3, 2100, 1100), (40, 40, 9000)])
def test_the_configs_on_offer(chip, shape):
    problem = Problem.dense(*shape, layout="NT", op="addmm")
    for config in candidates(problem, chip).fitting[:6]:
        assert_computes(config, problem, chip)


@on_both_architectures
@pytest.mark.parametrize("config", [SMALL, SPLIT], ids=["cube", "split"])
@pytest.mark.parametrize("step", [0, 3, 65535, 65536, 65538, 151936])
def test_row_strides_that_the_copy_instruction_cannot_hold(chip, config, step):
    dense = Problem.dense(19, 18, 20)
    rows, columns = Strides(0, step, 1), Strides(0, 1, step)
    out = Strides(0, max(step, 18), 1)
    assert_computes(config, dataclasses.replace(dense, a=rows, b=columns, out=out), chip)
    assert_computes(config, with_bias(dataclasses.replace(dense, a=columns, b=rows), rows), chip)


@on_both_architectures
def test_a_batch_over_65535(chip):
    assert_computes(
        MatmulConfig(16, 16, 16, 16), Problem.dense(1, 2, 3, op="bmm", batch=66000), chip
    )


@pytest.mark.parametrize("config", [SMALL, SPLIT], ids=["cube", "split"])
def test_offsets_past_2_to_the_31(config):
    # Only the pages that are touched take memory.
    far = 2**31 + 8
    storage = torch.empty(2 * far + 4096, dtype=torch.float16, device="npu")
    a, b, out = (storage[start:] for start in (0, 1024, 2048))
    a = a.as_strided((2, 3, 20), (far, far // 4, 1))
    b = b.as_strided((2, 20, 3), (far, 1, far // 4))
    other = torch.empty_like(storage)
    out = other.as_strided((2, 3, 3), (far, far // 4, 1))
    case = Case(Problem.dense(3, 3, 20, op="bmm", batch=2))
    for batch, line in ((batch, line) for batch in range(2) for line in range(3)):
        a[batch, line].copy_(case.a.cpu[batch, line])
        b[batch, :, line].copy_(case.b.cpu[batch, :, line].contiguous())
    launch_cleanly(config.source(case.problem, A2), A2, (out, a, b), checks=False)
    got = torch.stack([torch.stack([row.cpu() for row in matrix]) for matrix in out])
    assert torch.equal(got.double(), case.expected())


@on_both_architectures
@in_each_dtype
@pytest.mark.parametrize("config, alpha", [(SMALL, 1), (SMALL, -2), (SPLIT, 1)])
def test_nan_and_inf_reach_the_same_outputs(chip, dtype, config, alpha):
    case = Case(with_bias(Problem.dense(37, 50, 70, dtype), (0, 0, 1), alpha))
    case.a.cpu[3, 69], case.b.cpu[0, 49] = math.nan, math.inf
    case.bias.cpu[0, 7], case.bias.cpu[0, 9] = -math.inf, math.nan
    launch_cleanly(config.source(case.problem, chip), chip, case.arguments)
    assert 0.8 < case.expected().isfinite().double().mean() < 1
    case.assert_exact()


@on_both_architectures
@pytest.mark.parametrize("alpha", [1, 2])
def test_beta_0_ignores_a_bias_of_nan(chip, alpha):
    case = Case(with_bias(Problem.dense(20, 30, 40), (0, 30, 1), alpha, beta=0))
    case.bias.cpu.fill_(math.nan)
    launch_cleanly(SMALL.source(case.problem, chip), chip, case.arguments)
    assert case.expected().isfinite().all()
    case.assert_exact()


def relative_error(config, chip, dtype, k):
    case = Case(Problem.dense(24, 24, k, dtype, op="addmm"))
    generator = torch.Generator().manual_seed(1)
    for operand in (case.a, case.b):
        operand.cpu.copy_(torch.randn(operand.cpu.shape, generator=generator))
    launch_cleanly(config.source(case.problem, chip), chip, case.arguments)
    return float((case.out.npu.cpu() - case.expected()).norm() / case.expected().norm())


@on_both_architectures
@pytest.mark.parametrize("config", [SMALL, SPLIT], ids=["cube", "split"])
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_a_long_sum_is_rounded_once(chip, config, dtype):
    assert relative_error(config, chip, dtype, 16384) < torch.finfo(getattr(torch, dtype)).eps / 3


@on_both_architectures
def test_hf32_is_used_only_while_allowed(chip):
    before = relative_error(SMALL, chip, DType.FLOAT32, 256)
    torch.npu.matmul.allow_hf32 = True
    try:
        allowed = relative_error(SMALL, chip, DType.FLOAT32, 256)
    finally:
        torch.npu.matmul.allow_hf32 = False
    assert before < 1e-6 < 5e-5 < allowed < 2e-3
    assert relative_error(SMALL, chip, DType.FLOAT32, 256) == before


@on_both_architectures
def test_split_k_gives_the_same_bits_on_any_number_of_cores(chip):
    a, b = torch.randn(2, 40, 3000, generator=torch.Generator().manual_seed(2)).to("npu")
    source = SPLIT.source(Problem.dense(40, 40, 3000, DType.FLOAT32), chip)
    outs = torch.empty(3, 40, 40, device="npu")
    for out, cores in zip(outs, (1, 5, None), strict=True):
        launch_cleanly(source, chip, (out, a, b.T), cores)
    first, *others = outs.cpu()
    torch.testing.assert_close(first, a.cpu() @ b.cpu().T, rtol=1e-4, atol=1e-3)
    assert all(torch.equal(first, other) for other in others)


@on_both_architectures
def test_every_cube_core_works(chip):
    case = Case(Problem.dense(512, 512, 32))
    [run] = launch_cleanly(SMALL.source(case.problem, chip), chip, case.arguments, timeline=True)
    assert len({span.core for span in run.timeline.spans}) == chip.cube_cores
