"""MXFP8 on Ascend 950: the kernels, the simulator's instructions, and the way in from a program."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from compiling import run_python, seeded
from form_harness import quantising
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernel_harness import A2, ASCEND_950, launch_cleanly, loaded
from mutation import mutate, survivors

from catlass_templates import DType, MatmulConfig, Strides, candidates
from catlass_templates.usual_problems import GROUPED_MX_MATMUL, MX_MATMUL, mx_problem
from torch_npu_inductor import installation
from torch_npu_inductor.ops import prologues

E4M3, E5M2 = DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2
SMALL = MatmulConfig(32, 64, 128, 64)


def dense(m, n, k, layout="NT", bias=False):
    problem = replace(mx_problem(MX_MATMUL, m, n, k, E4M3, layout), out_dtype=DType.FLOAT32)
    return replace(problem, bias=Strides(0, 0, 1), bias_dtype=DType.FLOAT32) if bias else problem


class Case:
    """Small integers times 1/2, 1 or 2, so that every sum is exact in float32."""

    def __init__(self, problem, sizes=None):
        generator = torch.Generator().manual_seed(0)
        m, n, k, self.problem, self.sizes = problem.m, problem.n, problem.k, problem, sizes

        def lines(*shape):
            values = torch.randint(-3, 4, (*shape, k), generator=generator)
            codes = torch.randint(126, 129, (*shape, k // 64, 2), generator=generator)
            return values.to(getattr(torch, problem.dtype.value)), codes.to(torch.uint8)

        groups = [len(sizes)] if sizes else []
        (self.a, self.of_a), (self.b, self.of_b) = lines(m), lines(*groups, n)
        self.bias = problem.bias and torch.randint(-9, 9, (n,), generator=generator).float()
        dtype = getattr(torch, problem.out_dtype.value)
        self.out = torch.full((m, n), math.nan, dtype=dtype).to("npu")

    @property
    def arguments(self):
        b, of_b = self.b.mT, self.of_b.transpose(-3, -2)
        if self.problem.b.column == 1:
            b, of_b = b.contiguous().to("npu"), of_b.contiguous().to("npu")
        else:
            b, of_b = self.b.to("npu").mT, self.of_b.to("npu").transpose(-3, -2)
        listed = [torch.tensor(self.sizes).to("npu")] if self.sizes else []
        bias = None if self.bias is None else self.bias.to("npu")
        extras = *listed, of_b, self.of_a.to("npu")
        return self.out, self.a.to("npu"), b, bias, 1.0, 1.0, extras

    def assert_exact(self):
        def scaled(values, codes):
            powers = torch.where(codes == 255, math.nan, 2.0 ** (codes.double() - 127))
            return values.double() * powers.flatten(-2).repeat_interleave(32, -1)

        a, b = scaled(self.a, self.of_a), scaled(self.b, self.of_b)
        if self.sizes:
            spans = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
            expected = torch.cat([a[slice(*span)] @ w.T for span, w in zip(spans, b, strict=True)])
        else:
            expected = a @ b.T + (0 if self.bias is None else self.bias)
        got = self.out.cpu()
        torch.testing.assert_close(got, expected.to(got.dtype), rtol=0, atol=0, equal_nan=True)


def check(config, case, cores=None):
    launch_cleanly(config.source(case.problem, ASCEND_950), ASCEND_950, case.arguments, cores)
    case.assert_exact()


tilings = st.builds(
    MatmulConfig,
    m=st.sampled_from([32, 96, 256]),
    n=st.sampled_from([32, 96, 256]),
    k=st.sampled_from([64, 192, 512, 1088]),
    l0_k=st.sampled_from([64, 128]),
    stages=st.integers(2, 4),
    along=st.sampled_from("mn"),
    a_slots=st.sampled_from([0, 0, 4]),
)
widths = st.one_of(st.integers(1, 300), st.sampled_from([32, 160, 288]))
depths = st.sampled_from([64, 128, 448, 1088, 2240])
layouts, core_counts = st.sampled_from(["NT", "NN"]), st.sampled_from([1, 3, None])


@settings(max_examples=40)
@given(tilings, st.integers(1, 280), widths, depths, layouts, st.booleans(), core_counts)
def test_any_dense_problem(tiling, m, n, k, layout, bias, cores):
    problem = dense(m, n, k, layout, bias)
    assume(tiling.why_not(problem, ASCEND_950) is None)
    check(tiling, Case(problem), cores)


@settings(max_examples=25)
@given(tilings, st.lists(st.integers(0, 70), min_size=1, max_size=5), widths, depths, layouts)
def test_any_groups(tiling, sizes, n, k, layout):
    problem = mx_problem(GROUPED_MX_MATMUL, sum(sizes), n, k, E5M2, layout, len(sizes))
    problem = replace(problem, lists_sizes=True)
    assume(tiling.why_not(problem, ASCEND_950) is None)
    check(tiling, Case(problem, sizes), cores=3)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_is_the_number_that_torch_takes_it_for(dtype):
    grouped = mx_problem(GROUPED_MX_MATMUL, 256, 32, 64, E5M2)
    case = Case(dense(256, 32, 64)) if dtype is E4M3 else Case(grouped, [256])
    case.a.view(torch.uint8).zero_()[:, 40] = torch.arange(256)
    case.of_a[:, 0, 1] = torch.arange(256).flip(0) // 2 + 64
    case.of_a[7, 0, 0] = 255
    check(SMALL, case)


def test_a_wrong_place_for_the_scales_is_found(tmp_path):
    original = installation.CSRC / "kernels/mx_scales.h"
    shifts = {"slots.At(held.slot": "held.slot == 0"}
    mutants = mutate(original, tmp_path / "kernels/mx_scales.h", shifts)
    problem = dense(64, 128, 256)
    source = replace(SMALL.source(problem, ASCEND_950), include_dirs=(tmp_path,))
    assert len(mutants) == 2
    assert survivors(mutants, [(source, Case(problem))], ASCEND_950) == []


@settings(max_examples=25)
@given(st.integers(1, 5000), st.integers(1, 300), st.integers(1, 200), layouts, st.booleans())
def test_every_offered_config_fits(m, n, k, layout, bias):
    offered = candidates(dense(m, 32 * n, 64 * k, layout, bias), ASCEND_950)
    assert offered.fitting and offered.refused == []


def test_what_the_kernel_cannot_take_is_refused_by_config_and_launch_alike():
    kernel = loaded(SMALL.source(dense(8, 32, 64), ASCEND_950), ASCEND_950)
    ragged = dense(8, 40, 64, "NN")
    reason = SMALL.why_not(ragged, ASCEND_950)
    assert "multiple of 32" in reason and kernel.why_not(*Case(ragged).arguments) == reason
    *operands, (of_b, of_a) = Case(dense(8, 32, 128)).arguments
    assert kernel.why_not(*operands, (of_b, of_a[:, :1])) == "the shapes make no matmul"
    assert "in pairs" in kernel.why_not(*operands, (of_b, of_a.flatten(1)))
    assert "k is not a multiple of 64" in candidates(dense(8, 32, 96), ASCEND_950).reason
    assert "only Ascend 950" in candidates(dense(8, 32, 64), A2).reason


@pytest.mark.simulator
class Quantising(Case):
    """The weight is the identity, so the output shows each value as it was quantised."""

    def __init__(self, dtype, x):
        plain = replace(
            mx_problem(MX_MATMUL, len(x), *x.shape[1:] * 2, dtype, "NT"), out_dtype=DType.FLOAT32
        )
        super().__init__(plain)
        self.x, self.problem = x, quantising(plain)
        self.a, self.of_a = prologues.quantised(x, self.a.dtype)
        self.b, self.of_b = torch.eye(plain.k).to(self.a.dtype), torch.full_like(self.of_b, 127)

    @property
    def arguments(self):
        of_b = self.of_b.npu().transpose(0, 1)
        return self.out, self.x.npu(), self.b.npu().mT, None, 1.0, 1.0, (of_b,)

    def assert_exact(self):
        fusion, self.problem = self.problem, self.problem.matmuls[0]
        super().assert_exact()
        self.problem = fusion


@pytest.mark.parametrize(
    ("dtype", "k"), [(E4M3, 320), pytest.param(E5M2, 4160, marks=pytest.mark.thorough)]
)
def test_the_quantiser_in_the_same_launch_gives_the_vendors_values(dtype, k):
    spread = 2.0 ** (seeded(9, k, dtype=torch.float32, seed=1) * 12).round()
    x = (seeded(9, k, dtype=torch.float32) * spread).bfloat16()
    x[0], x[1, 40], x[2, 7] = 0, math.inf, math.nan
    x[3] *= 2.0**100
    x[4] *= 2.0**-100
    x[5, :32] = 511  # It would round past the format's largest.
    check(MatmulConfig(32, 128, 256, 64), Quantising(dtype, x), 2)


@pytest.mark.thorough
def test_a_program_runs_them_compiled_and_in_eager_mode():
    run_python(
        """
        import torch, torch_npu, torch_npu_inductor
        from compiling import ONLY_CATLASS, assert_matches, count_of, launches, seeded

        torch_npu_inductor.enable()
        e8m0, options = torch_npu.float8_e8m0fnu, {"output_dtype": torch.bfloat16}

        def quantised(x):
            return torch_npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)

        def layers(x, w, of_w, ends):
            x, of_x = quantised(x)
            w, of_w = w.mT, of_w.transpose(-3, -2)
            dense = torch_npu.npu_quant_matmul(
                x, w[0], of_w[0], scale_dtype=e8m0, pertoken_scale=of_x,
                pertoken_scale_dtype=e8m0, group_sizes=[1, 1, 32], **options,
            )
            [grouped] = torch_npu.npu_grouped_matmul(
                [x], [w], scale=[of_w], per_token_scale=[of_x], group_list=ends, split_item=2,
                group_type=0, scale_dtype=e8m0, per_token_scale_dtype=e8m0, **options,
            )
            return dense, grouped

        x, w = seeded(24, 256), seeded(2, 96, 256)
        inputs = x.npu(), *quantised(w.npu()), torch.tensor([10, 24]).npu()
        compiled = torch.compile(layers, options=ONLY_CATLASS)
        compiled(*inputs)
        before = launches()
        ours = compiled(*inputs)
        assert count_of("_mx", launches() - before) == 3  # The quantiser is one.
        found = sorted((r.op, r.backend, r.dtype) for r in torch_npu_inductor.report())
        ops = "npu_grouped_matmul", "npu_quant_matmul"
        assert found == [(op, "catlass", "float8_e4m3fn") for op in ops], found
        x, w = x.float(), w.float()
        unquantised = x @ w[0].T, torch.cat([x[:10] @ w[0].T, x[10:] @ w[1].T])
        for got, vendors, exact in zip(ours, layers(*inputs), unquantised):
            torch.testing.assert_close(got.cpu(), vendors.cpu())
            assert 0.01 < (got.cpu() - exact).norm() / exact.norm() < 0.1

        def gated(x, *weights):
            x, of_x = quantised(x)
            gate, up = (
                torch_npu.npu_quant_matmul(
                    x, w.T, of_w.transpose(0, 1), scale_dtype=e8m0, pertoken_scale=of_x,
                    pertoken_scale_dtype=e8m0, group_sizes=[1, 1, 32], **options,
                )
                for w, of_w in weights
            )
            return torch.nn.functional.silu(gate) * up

        weights = inputs[0], *(quantised(seeded(96, 256, seed=i).npu()) for i in (1, 2))
        fused = torch.compile(gated, options=ONLY_CATLASS)(*weights)
        torch.testing.assert_close(fused.cpu(), gated(*weights).cpu(), rtol=0.02, atol=0.01)
        result = torch_npu_inductor.report()[-1]
        assert result.epilogue[-2:] == ("silu", "mul") and "_mx_fused" in result.kernel, result

        torch._inductor.config.max_autotune_gemm_backends = "CATLASS"
        torch_npu_inductor.enable(eager=True, mode="predict")
        layers(*inputs)
        before = launches()
        for eager, got in zip(layers(*inputs), ours):
            torch.testing.assert_close(eager.cpu(), got.cpu())
        assert count_of("_mx", launches() - before) == 3, torch_npu_inductor.report()[2:]

        x, (w, of_w), gamma = inputs[0], weights[1], seeded(256).npu()
        w8a8 = torch.ops.npu_inductor.w8a8_linear, torch.ops.npu_inductor.rms_norm_linear
        calls = (x, w.T, of_w.transpose(0, 1)), (x, x, gamma, 1e-6, w.T, of_w.transpose(0, 1))
        before = launches()
        fused = w8a8[0](*calls[0]), *w8a8[1](*calls[1])
        assert (launches() - before).total() == count_of("_mx_fused", launches() - before) == 2
        torch_npu_inductor.disable()
        assert_matches(fused, tuple(y.cpu() for y in (w8a8[0](*calls[0]), *w8a8[1](*calls[1]))))
        """,
        NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599",
    )
