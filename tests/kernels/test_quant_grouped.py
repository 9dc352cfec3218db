"""The int8 and grouped kernels against torch on the CPU, with all of the simulator's checks."""

import dataclasses
import math

import pytest
import torch
from compiling import seeded
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_harness import A2, launch, launch_cleanly, loaded, on_both_architectures
from mutation import mutate_folder, survivors
from quant_grouped_cases import (
    QUANT_FORMS,
    assert_rounded,
    biases,
    grouped_product,
    in_fractals,
    integers,
    on_npu,
    quant_extras,
    quant_product,
    scales,
)
from torch import bfloat16, float16, float32, int8, int32, int64

from catlass_templates import DType, MatmulConfig, candidates
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.problem import Role
from catlass_templates.usual_problems import (
    GROUPED_MATMUL,
    QUANT_MATMUL,
    dense_problem,
)
from torch_npu_inductor import ops
from torch_npu_inductor.ops import Operand, Tensors, operators

SMALL = MatmulConfig(32, 64, 64, 32)
PER_TOKEN = bfloat16, float32, float32, None
tilings = st.sampled_from(
    [
        SMALL,
        MatmulConfig(64, 32, 96, 64, 3, 2, "n"),
        MatmulConfig(128, 256, 128, 64),
        MatmulConfig(32, 32, 32, 32, group=1, along="n", b_slots=3, bypass=True, carry=True),
    ]
)
group_sizes = st.lists(st.sampled_from([0, 0, 1, 2, 15, 16, 33, 70, 150]), min_size=1, max_size=7)


def problem_of(op, tensors, lists_sizes):
    out, a, b, bias = (None if x is None else Operand.of(x) for x in tensors[:4])
    roles = [Role.GROUP_LIST, Role.SCALE, Role.TOKEN_SCALE][op == QUANT_MATMUL :]
    extras = dict(zip(roles, map(Operand.of, tensors.extras), strict=False))
    call = ops.Call(a, b, bias, extras, len(tensors.extras[0]), lists_sizes=lists_sizes)
    return operators()[op].problem(call, out)


class Call:
    """Operands on the device, with an output that lies inside a frame of NaN."""

    def __init__(self, op, shape, dtype, expected, a, b, bias, extras, lists_sizes=False):
        self.frame = torch.full((*shape[:-2], shape[-2] + 2, shape[-1] + 5), math.nan, dtype=dtype)
        self.frame, self.expected = self.frame.npu(), expected
        out, extras = (
            self.frame[..., 1:-1, 2:-3],
            tuple(x for x in on_npu(*extras) if x is not None),
        )
        tensors = Tensors(out, *on_npu(a, b, bias), extras)
        self.problem = problem_of(op, tensors, lists_sizes)
        self.arguments = *tensors[:4], 1.0, 1.0, extras

    def source(self, tiling, chip):
        config = tiling
        assert config.why_not(self.problem, chip) is None
        return config.source(self.problem, chip)

    def assert_exact(self):
        """Right but for its rounding, and nothing else written, not even rows after the groups."""
        frame = self.frame.cpu()
        written = frame[..., 1 : 1 + self.expected.shape[-2], 2:-3]
        assert_rounded(written, self.expected)
        written.fill_(math.nan)
        assert frame.isnan().all()

    def check(self, tiling, chip, cores=3):
        launch_cleanly(self.source(tiling, chip), chip, self.arguments, cores)
        self.assert_exact()


def matrix(*shape, dtype, transposed=False, padding=0):
    *batch, lines, length = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    make = integers if dtype == int8 else seeded
    stored = make(*batch, lines, length + padding, dtype=dtype)[..., :length]
    return stored.mT if transposed else stored


def quant(m, n, k, form=PER_TOKEN, layout="NT", per_tensor=False, batch=(), padding=0):
    a = matrix(*batch, m, k, dtype=int8, transposed=layout[0] == "T", padding=padding)
    b = matrix(*batch, k, n, dtype=int8, transposed=layout[1] == "T", padding=padding)
    scale, tokens, bias = quant_extras(m, n, form, per_tensor)
    expected = quant_product(a, b, scale, tokens, bias, form[0])
    return Call(QUANT_MATMUL, (*batch, m, n), form[0], expected, a, b, bias, (scale, tokens))


def listed(sizes, lists_sizes, dtype=int64):
    return (torch.tensor(sizes) if lists_sizes else torch.tensor(sizes).cumsum(0)).to(dtype)


def along_m(sizes, n, k, dtype, transposed=False, spare=0, bias=False, lists_sizes=False, **more):
    m, groups, quantised = max(sum(sizes) + spare, 1), len(sizes), dtype == int8
    a, b = matrix(m, k, dtype=dtype), matrix(groups, k, n, dtype=dtype, transposed=transposed)
    bias = biases(groups, n, dtype=(int32 if quantised else dtype) if bias else None)
    scale = scales(groups, n, dtype=bfloat16 if quantised else None, size=2**-14)
    tokens = scales(m, dtype=float32 if quantised and more.get("per_token", True) else None)
    expected = grouped_product(a, b, sizes, scale, tokens, bias)
    group_list = more.get("group_list", listed(sizes, lists_sizes, more.get("index", int64)))
    operands = a, b, bias, (group_list, scale, tokens), lists_sizes
    return Call(GROUPED_MATMUL, (m, n), bfloat16 if quantised else dtype, expected, *operands)


def along_k(sizes, m, n, dtype=bfloat16, layout="TN", spare=0, lists_sizes=False):
    k = max(sum(sizes) + spare, 1)
    a = matrix(m, k, dtype=dtype, transposed=layout[0] == "T")
    b = matrix(k, n, dtype=dtype, transposed=layout[1] == "T")
    operands = a, b, None, (listed(sizes, lists_sizes),), lists_sizes
    return Call(GROUPED_MATMUL, (len(sizes), m, n), dtype, grouped_product(a, b, sizes), *operands)


@on_both_architectures
@pytest.mark.parametrize("per_tensor", [False, True])
def test_int8_in_every_documented_form(chip, per_tensor):
    for form in QUANT_FORMS:
        quant(37, 150, 70, form, per_tensor=per_tensor).check(SMALL, chip)


@on_both_architectures
@settings(max_examples=60)
@given(
    sizes=st.tuples(*[st.integers(1, 40) | st.integers(1, 300)] * 3),
    form=st.sampled_from(QUANT_FORMS),
    layout=st.sampled_from(["NN", "NT", "TN", "TT"]),
    batch=st.sampled_from([(), (), (2,)]),
    padding=st.sampled_from([0, 3]),
    tiling=tilings,
)
def test_int8_of_any_shape(chip, sizes, form, layout, batch, padding, tiling):
    quant(*sizes, form, layout, batch=batch, padding=padding).check(tiling, chip)


@on_both_architectures
@pytest.mark.parametrize("tiling", [MatmulConfig(1024, 32, 32, 32), MatmulConfig(32, 1024, 32, 32)])
def test_the_longest_int8_tiles_fit_the_vector_cores(chip, tiling):
    for form in (float16, int64, None, int32), (float16, float32, float32, float32):
        quant(tiling.m + 9, tiling.n + 9, 33, form).check(tiling, chip)


@on_both_architectures
def test_int8_sums_are_exact_beyond_what_a_float_holds(chip):
    k = 2049
    a, b = torch.full((1, k), 127, dtype=int8), torch.full((k, 1), 127, dtype=int8)
    bias, expected = torch.tensor([1 - k * 127 * 127], dtype=int32), torch.ones(1, 1).double()
    Call(QUANT_MATMUL, (1, 1), float16, expected, a, b, bias, [torch.ones(1)]).check(SMALL, chip)


@on_both_architectures
@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, int8], ids=str)
@settings(max_examples=20)
@given(
    sizes=group_sizes,
    n_and_k=st.tuples(st.integers(1, 140), st.integers(1, 140)),
    tiling=tilings,
    spare=st.sampled_from([0, 5]),
    index=st.sampled_from([int32, int64]),
    flags=st.fixed_dictionaries(
        dict.fromkeys(("transposed", "bias", "lists_sizes", "per_token"), st.booleans())
    ),
)
def test_any_groups_along_m(chip, dtype, sizes, n_and_k, tiling, spare, index, flags):
    tiling = SMALL if dtype == float32 else tiling
    along_m(sizes, *n_and_k, dtype, spare=spare, index=index, **flags).check(tiling, chip)


@on_both_architectures
@settings(max_examples=30)
@given(
    sizes=group_sizes,
    m=st.integers(1, 140),
    n=st.integers(1, 140) | st.just(1100),
    layout=st.sampled_from(["TN", "TN", "NN", "NT", "TT"]),
    spare=st.sampled_from([0, 5]),
    lists_sizes=st.booleans(),
    tiling=tilings,
)
def test_any_groups_along_k(chip, sizes, m, n, layout, spare, lists_sizes, tiling):
    along_k(sizes, m, n, bfloat16, layout, spare, lists_sizes).check(tiling, chip)


@pytest.mark.simulator
@on_both_architectures
@pytest.mark.parametrize(
    ("values", "lists_sizes"),
    [
        ([-4, 30, 7, 2**62], False),
        ([0, 50, 50, 49], False),
        ([0, 30, 30, 51], False),
        ([0, 30, -(2**63), 2**63 - 1], True),
        ([50, 0, 0, 1], True),
    ],
)
def test_a_bad_group_list_stops_the_kernel_before_it_strays(chip, values, lists_sizes):
    bad = {"group_list": torch.tensor(values), "lists_sizes": lists_sizes}
    call = along_m([0, 30, 0, 20], 40, 40, bfloat16, **bad)
    (run,) = launch(call.source(SMALL, chip), chip, call.arguments, 3, checks=True)
    assert run.findings and all("RefuseGroupList" in str(each) for each in run.findings)


@on_both_architectures
def test_offsets_past_the_rows_are_cut_as_torch_cuts_them(chip):
    offsets = torch.tensor([0, 30, 30, 99], dtype=int32)
    along_m([0, 30, 0, 20], 40, 40, bfloat16, group_list=offsets).check(SMALL, chip)


@on_both_architectures
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_in_fractal_nz(chip, transposed):
    for call in (
        quant(37, 150, 72, layout="NT" if transposed else "NN"),
        along_m([40, 0, 3], 72, 104, int8, transposed),
        along_m([40, 0, 3], 72, 104, bfloat16, transposed),
    ):
        out, a, b, *rest = call.arguments
        b = in_fractals(b.mT).mT if transposed else in_fractals(b)
        call.arguments = out, a, b, *rest
        call.check(SMALL, chip)


@on_both_architectures
def test_every_tiling_on_offer_is_right(chip):
    calls = quant(130, 520, 300), along_m([90, 0, 200], 300, 70, int8), along_k([70, 0, 9], 200, 90)
    for call in calls:
        offered = candidates(call.problem, chip)
        assert len(offered.fitting) >= 6 and not offered.refused
        for config in offered.fitting[:6]:
            call.frame.fill_(math.nan)
            call.check(config, chip, cores=None)


def test_a_launch_refuses_what_it_cannot_compute():
    def refusal(call, index, value):
        arguments = list(call.arguments)
        arguments[index] = value
        return loaded(call.source(SMALL, A2), A2).why_not(*arguments[:6], extras=arguments[6])

    call = quant(8, 40, 32)
    scale, tokens = call.arguments[6]
    assert refusal(call, 6, (scale, tokens)) is None
    assert "shapes" in refusal(call, 6, (scale, tokens[:7]))
    assert "shapes" in refusal(call, 6, (scale[:7], tokens))
    assert "dtypes" in refusal(call, 6, (scale.half(), tokens))
    assert "dtypes" in refusal(call, 6, ())
    assert "contiguous" in refusal(call, 6, (scale.repeat(2)[::2], tokens))
    assert "alpha" in refusal(call, 4, 2.0)
    for call in along_m([3, 5], 40, 32, bfloat16), along_k([3, 5], 40, 32):
        (group_list,) = call.arguments[6]
        assert "shapes" in refusal(call, 6, (group_list[:1],))
        assert "dtypes" in refusal(call, 6, (group_list.float(),))


@pytest.mark.parametrize(
    ("op", "dtype", "layout", "change", "reason"),
    [
        (QUANT_MATMUL, DType.INT8, "NN", {"out_dtype": DType.INT8}, "bfloat16 or int32 output"),
        (QUANT_MATMUL, DType.INT8, "NN", {"alpha": 2}, "no alpha"),
        (GROUPED_MATMUL, DType.INT8, "TN", {}, "take no int8"),
        (GROUPED_MATMUL, DType.FLOAT16, "NN", {"out_dtype": DType.FLOAT32}, "the output's dtype"),
    ],
)
def test_a_form_without_a_kernel_has_a_reason(op, dtype, layout, change, reason):
    problem = dataclasses.replace(dense_problem(op, 64, 64, 64, dtype, layout), **change)
    assert reason in candidates(problem, A2).reason


@given(st.integers(1, 10**6), st.integers(1, 1024))
def test_typical_groups_cover_their_axis(length, groups):
    sizes = typical_group_sizes(length, groups)
    assert (len(sizes), sum(sizes)) == (groups, length)
    assert min(sizes) == 0 if groups >= 4 else min(sizes) >= 0


@on_both_architectures
@pytest.mark.thorough
def test_every_flag_barrier_and_offset_is_needed(chip, tmp_path):
    shifts = {"chunk.slot * 2 * kLongestRow": "chunk.slot ? -2 * kLongestRow : 0"}
    names = "steps/dequantise.h", "schedules/groups.h"
    mutants = mutate_folder(tmp_path, *names, shifts={names[0]: shifts})
    assert len(mutants) > 7
    scenarios = [
        (SMALL, quant(96, 192, 32, (float16, float32, None, int32))),
        (SMALL, quant(96, 192, 32, (float16, float16, float32, float16), per_tensor=True)),
        (MatmulConfig(128, 256, 32, 32), quant(384, 512, 32, (float16, float32, float32, None))),
        (SMALL, along_k([8, 0], 32, 32)),
    ]
    cases = [
        (dataclasses.replace(call.source(tiling, chip), include_dirs=(tmp_path,)), call)
        for tiling, call in scenarios
    ]
    assert survivors(mutants, cases, chip) == []
