"""`rms_norm_linear` and `rms_norm_swiglu_linear`."""

import pytest
import torch
import torch_npu
from compiling import assert_matches, count_of, launches, seeded
from quant_grouped_cases import in_fractals, integers, scales
from torch.nn.functional import linear, rms_norm, silu

import torch_npu_inductor
from torch_npu_inductor.errors import BadOperands
from torch_npu_inductor.simulator import control

ours = torch.ops.npu_inductor
K, N, EPSILON = 96, 64, 1e-6


def twice(operator, *given):
    """The second call's results and launches. A norm of its own loses the race."""
    with control.faults(slow="rms_norm$"):
        operator(*given)
    before = launches()
    return tuple(operator(*given)), launches() - before


def rows():
    x, residual = seeded(2, 2, 3, K)
    x[0, 0], residual[0, 0] = 0, 0
    x[0, 1], residual[0, 1] = x[0, 1].sign() * 65504, 0
    x[0, 2], residual[0, 2] = x[0, 2] / 1000, 0  # Epsilon counts here.
    return x, residual, seeded(K)


def normed(x, weight):
    return rms_norm(x.double(), (K,), weight.double(), EPSILON).half()


@pytest.mark.simulator
def test_a_gated_unit_after_a_norm_and_its_residual_is_one_launch():
    (x, residual, gamma), weight = rows(), seeded(2 * N, K) / 4
    given = x.npu(), residual.npu(), gamma.npu(), EPSILON, weight.npu()
    got, launched = twice(ours.rms_norm_swiglu_linear, *given)
    gate, up = linear(normed(x + residual, gamma), weight).chunk(2, -1)
    assert_matches(got[0], silu(gate) * up)
    assert got[1].cpu().equal(x + residual)
    assert launched.total() == count_of("catlass", launched) == 1
    result = torch_npu_inductor.report()[-1]
    assert result.epilogue == ("add_rms_norm", "silu", "mul")
    assert any(x.kernel.startswith("npu.npu_add_rms_norm, then catlass") for x in result.candidates)


@pytest.mark.simulator
def test_w8a8_after_a_norm_is_one_launch():
    x, _, gamma = rows()
    weight, scale = in_fractals(integers(K, N).npu()), scales(N, size=2**-7).npu()
    got, launched = twice(ours.rms_norm_linear, x.npu(), None, gamma.npu(), EPSILON, weight, scale)
    values, tokens = torch_npu.npu_dynamic_quant(normed(x, gamma).view(-1, K).npu())
    options = {"pertoken_scale": tokens, "output_dtype": x.dtype}
    expected = torch_npu.npu_quant_matmul(values, weight, scale, **options)
    assert_matches(got, (expected.cpu().view(2, 3, N),))
    assert launched.total() == count_of("catlass", launched) == 1


@pytest.mark.simulator
def test_a_norm_before_a_plain_matmul_stays_a_launch_of_its_own():
    (x, residual, gamma), weight, bias = rows(), seeded(N, K), seeded(N)
    given = x.npu(), residual.npu(), gamma.npu(), EPSILON, weight.npu(), None, bias.npu()
    got, launched = twice(ours.rms_norm_linear, *given)
    assert_matches(got, (linear(normed(x + residual, gamma), weight, bias), x + residual))
    assert launched["npu::npu_add_rms_norm"] == 1
    assert "a kernel of its own" in torch_npu_inductor.report()[-1].reason


def test_a_residual_of_another_shape_is_refused():
    x, residual, gamma = (each.npu() for each in rows())
    with pytest.raises(BadOperands, match=r"residual is .* the shape \(2, 3, 96\)"):
        ours.rms_norm_linear(x, residual[0], gamma, EPSILON, seeded(N, K).npu())
