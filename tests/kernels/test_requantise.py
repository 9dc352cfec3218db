"""SwiGLU of 8-bit experts that is quantised again, against torch on the CPU."""

from dataclasses import replace

import pytest
import torch
from kernel_harness import A2, ASCEND_950, launch_cleanly
from quant_grouped_cases import in_fractals, integers, spans
from torch.nn.functional import silu

from catlass_templates import DType, MatmulConfig, candidates
from catlass_templates.problem import Format
from catlass_templates.usual_problems import (
    GROUPED_MATMUL,
    GROUPED_MX_MATMUL,
    dense_problem,
    gated_experts,
    mx_problem,
)

E4M3, UNWRITTEN = torch.float8_e4m3fn, 99
IN_RUNS = MatmulConfig(32, 64, 64, 64, group=1, a_slots=2, bypass=True)


def of_int8(m, n, k, groups, lists_sizes=False):
    problem = dense_problem(GROUPED_MATMUL, m, n, k, DType.INT8, groups=groups)
    return gated_experts(replace(problem, lists_sizes=lists_sizes, b_format=Format.FRACTAL_NZ))


def swiglu(a, b, sizes):
    both = torch.cat([a[rows] @ weight for rows, weight in zip(spans(sizes), b, strict=True)])
    gate, up = both.chunk(2, -1)
    return silu(gate) * up


def launched(config, fusion, chip, a, b, extras, scale_shape, scale_dtype):
    m, n = fusion.shape_of(fusion.stores[0])
    values = torch.full((m, n), UNWRITTEN, dtype=torch.int8).npu()
    scales = torch.full(scale_shape, UNWRITTEN, dtype=scale_dtype).npu()
    assert config.why_not(fusion, chip) is None
    extras = *(x.npu() for x in extras), scales
    arguments = values.view(a.dtype), a.npu(), b, None, 1.0, 1.0, extras
    launch_cleanly(config.source(fusion, chip), chip, arguments, 3)
    return values.cpu(), scales.cpu()


@pytest.mark.parametrize(
    "chip", [A2, pytest.param(ASCEND_950, marks=pytest.mark.thorough)], ids=["a2", "950"]
)
@pytest.mark.parametrize(
    ("sizes", "width", "lists_sizes", "config"),
    [
        ((1, 0, 2), 32, False, MatmulConfig(32, 32, 64, 64)),
        ((150, 0, 33, 70), 160, True, IN_RUNS),
        ((0, 9, 0), 5120, False, MatmulConfig(32, 256, 128, 64, cores=2)),
        ((0, 0), 64, False, IN_RUNS),
    ],
)
def test_int8_has_a_scale_for_each_row(chip, sizes, width, lists_sizes, config):
    used, k, groups = sum(sizes), 128, len(sizes)
    m, listed = used + 3, torch.tensor(sizes) if lists_sizes else torch.tensor(sizes).cumsum(0)
    a, b = integers(m, k, bound=9), integers(groups, k, 2 * width, bound=9, seed=1)
    a[1] = 0
    scale, tokens = 2.0 ** (integers(groups, 2 * width, bound=2) - 7.0), 1 + torch.arange(m) / m
    fusion, extras = of_int8(m, 2 * width, k, groups, lists_sizes), (listed, scale, tokens)
    weight = in_fractals(b.npu())
    values, scales = launched(config, fusion, chip, a, weight, extras, (m, 1), torch.float32)
    exact = swiglu(a.double() * tokens[:, None], b.double() * scale[:, None], sizes)
    torch.testing.assert_close(scales[:used], (exact.abs().amax(1, True) / 127).float())
    assert ((values[:used] - (exact / scales[:used]).nan_to_num(0)).abs() <= 0.501).all()
    assert (values[used:] == UNWRITTEN).all() and (scales[used:] == UNWRITTEN).all()


@pytest.mark.parametrize("format_", Format)
def test_mxfp8_has_a_scale_for_each_block(format_):
    sizes, m, width, k = (70, 0, 3), 75, 192, 128
    a, b = integers(m, k, bound=4).float(), integers(3, k, 2 * width, bound=4, seed=1).float()
    a[1] = 0
    of_a = (integers(m, 2, 2, bound=5).int() + 127).to(torch.uint8)
    of_b = (integers(3, 2, 2 * width, 2, bound=2).int() + 122).to(torch.uint8)
    of_a[2] = 255  # NaN.
    problem = mx_problem(GROUPED_MX_MATMUL, m, 2 * width, k, DType.FLOAT8_E4M3FN, "NN", 3)
    fusion, weight = gated_experts(replace(problem, b_format=format_)), b.to(E4M3).npu()
    weight = weight if format_ is Format.ND else in_fractals(weight)
    given = a.to(E4M3), weight, (torch.tensor(sizes).cumsum(0), of_b, of_a)
    config = replace(IN_RUNS, m=64, n=128)
    values, codes = launched(config, fusion, ASCEND_950, *given, (m, 3, 2), torch.uint8)

    def powers(codes):
        return codes.view(torch.float8_e8m0fnu).double().flatten(-2).repeat_interleave(32, -1)

    exact = swiglu(a * powers(of_a), b * powers(of_b.transpose(1, 2)).mT, sizes).bfloat16().double()
    largest = exact.unflatten(1, (3, 2, 32)).abs().amax(-1)
    expected = (largest.log2().floor() + 127 - 8).clamp(min=0).nan_to_num(255).to(torch.uint8)
    assert torch.equal(codes[:73], expected)
    rounded = (exact / powers(expected)).clamp(-448, 448).to(E4M3).float()
    real = torch.arange(73) != 2
    assert torch.equal(values[:73].view(E4M3).float()[real], rounded[real])
    assert (values[73:] == UNWRITTEN).all() and (codes[73:] == UNWRITTEN).all()


def test_a_width_of_no_whole_blocks_is_refused():
    fusion = gated_experts(dense_problem(GROUPED_MATMUL, 8, 96, 64, DType.INT8, groups=2))
    assert "multiple of 32" in candidates(fusion, A2).reason
