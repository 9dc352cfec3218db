"""Kernels with several weights or outputs, and epilogues on int8 and groups."""

from dataclasses import replace

import pytest
import torch
from form_harness import (
    BF16,
    FormCase,
    ending_in,
    gated,
    matmul,
    quantising,
    side_by_side,
    with_residual,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_harness import A2, ASCEND_950, loaded, on_both_architectures
from mutation import mutate_folder, survivors

from catlass_templates import DType, MatmulConfig, Problem, Strides, candidates
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Fusion

INT8 = DType.INT8
SMALL = MatmulConfig(32, 64, 64, 32)
tilings = st.sampled_from(
    [
        SMALL,
        MatmulConfig(64, 32, 96, 64, 3, 2, "n", stagger=True),
        MatmulConfig(32, 32, 64, 32, group=1, a_slots=4),
        MatmulConfig(32, 32, 64, 32, group=1, along="n", b_slots=4),
        MatmulConfig(32, 32, 32, 32, group=1, a_slots=3, bypass=True, carry=True),
        MatmulConfig(32, 32, 32, 32, group=1, along="n", b_slots=2, stagger=True, carry=True),
        MatmulConfig(128, 256, 128, 64),
    ]
)
sizes = st.integers(1, 40) | st.integers(1, 200)
layouts = st.sampled_from(["NT", "NN"])
group_sizes = st.lists(st.sampled_from([0, 1, 2, 16, 33, 70]), min_size=1, max_size=4).filter(any)


def in_floats_and_int8(*chips):
    """Each on one architecture, since each is a binary to compile."""
    pairs = list(zip((BF16, INT8), chips, strict=True))
    return pytest.mark.parametrize(("dtype", "chip"), pairs, ids=["bf16", "int8"])


@in_floats_and_int8(A2, ASCEND_950)
@settings(max_examples=20)
@given(m=sizes, k=sizes, tiling=tilings, data=st.data())
def test_weights_side_by_side_each_in_a_layout_of_its_own(chip, dtype, m, k, tiling, data):
    q, key, v = (
        matmul(m, data.draw(sizes), k, dtype, data.draw(layouts), bias, 0, data.draw(st.booleans()))
        for bias in (data.draw(st.sampled_from([None, BF16])), None, BF16)
    )
    problem = side_by_side(q, key, v)
    assert problem.matmuls == (q, key, v)
    assert len(FormCase(problem).check(tiling, chip)) == 1


@on_both_architectures
@settings(max_examples=15)
@given(m=sizes, k=sizes, tiling=tilings, data=st.data())
def test_each_weight_may_have_its_own_left_operand_and_a_float32_term(chip, m, k, tiling, data):
    def dense(n, k, dtype, op="mm"):
        layout = data.draw(st.sampled_from(["NT", "NN", "TN"]))
        return Problem.dense(m, n, k, dtype, layout, op)

    matmuls = [dense(data.draw(sizes), k, BF16, op) for op in ("mm", "addmm")]
    terms = tuple(dense(x.n, data.draw(st.integers(1, 48)), DType.FLOAT32) for x in matmuls)
    problem = replace(side_by_side(*matmuls), terms=terms, are_apart=True)
    assert len(FormCase(problem).check(tiling, chip)) == 1


def test_a_term_that_no_kernel_can_add_is_refused_with_its_reason():
    base, term = Problem.dense(64, 96, 128, BF16), Problem.dense(64, 96, 16, DType.FLOAT32)
    for matmul_, added, reason in (
        (base, replace(term, n=80), "its product's shape"),
        (base, replace(term, dtype=DType.FLOAT16), "neither all float32"),
        (base, replace(term, k=4096), "bytes of L1"),
        (replace(base, alpha=2.0), term, "at most a row of bias"),
    ):
        assert reason in SMALL.why_not(replace(Fusion.of(matmul_), terms=(added,)), A2)


@in_floats_and_int8(ASCEND_950, A2)
@settings(max_examples=15)
@given(m=sizes, n=sizes, k=sizes, layout=layouts, in_nz=st.booleans(), tiling=tilings)
@pytest.mark.thorough
def test_geglu_of_two_weights_that_also_saves_both_products(
    chip, dtype, m, n, k, layout, in_nz, tiling
):
    gate, up = matmul(m, n, k, dtype), matmul(m, n, k, dtype, layout, BF16, in_nz=in_nz)
    FormCase(gated(gate, up, "gelu", saves=True)).check(tiling, chip)


@in_floats_and_int8(ASCEND_950, A2)
@settings(max_examples=20)
@given(
    groups=group_sizes,
    spare=st.sampled_from([0, 5]),
    n=sizes,
    k=sizes,
    layout=layouts,
    flags=st.tuples(st.booleans(), st.booleans()),
    tiling=tilings,
)
@pytest.mark.thorough
def test_swiglu_of_each_experts_merged_weight(
    chip, dtype, groups, spare, n, k, layout, flags, tiling
):
    has_bias, in_nz = flags
    bias = (DType.INT32 if dtype is INT8 else dtype) if has_bias else None
    n = 64 * (n // 40 + 1) if in_nz else 2 * n
    problem = matmul(sum(groups) + spare, n, k, dtype, layout, bias, len(groups), in_nz)
    FormCase(gated(problem), groups).check(tiling, chip)


@pytest.mark.parametrize(
    ("chip", "schedule"), [(A2, {"stream": True}), (A2, {"splits": 3})], ids=["stream", "split"]
)
@settings(max_examples=15)
@given(m=sizes, n=sizes, k=st.integers(1, 600), cores=st.sampled_from([3, 5]))
@pytest.mark.thorough
def test_ranges_of_k_with_a_residual_and_the_product_saved(chip, schedule, m, n, k, cores):
    problem = with_residual(matmul(m, n, k, bias=BF16))
    problem = replace(problem, stores=(*problem.stores, replace(problem.stores[0], node=PRODUCT)))
    assert len(FormCase(problem).check(replace(SMALL, **schedule), chip, cores)) == 1


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [(INT8, {"stream": True}), (BF16, {"splits": 3, "repack": "a"})],
    ids=["int8 streamed", "split and repacked"],
)
@settings(max_examples=8)
@given(m=sizes, n=sizes, k=st.integers(1, 600))
@pytest.mark.thorough
def test_two_products_are_joined_after_any_schedule_and_prologue(dtype, changes, m, n, k):
    gate, up = matmul(m, n, k, dtype), matmul(m, n, k, dtype, "NN", BF16)
    runs = FormCase(gated(gate, up)).check(replace(SMALL, **changes), A2)
    assert len(runs) == 1 + ("repack" in changes)


def test_an_int8_product_is_rounded_before_a_residual_is_added_in_float32():
    FormCase(with_residual(matmul(70, 150, 300, INT8), DType.FLOAT32)).check(SMALL, A2)


@on_both_architectures
@pytest.mark.parametrize(("layout", "n"), [("NT", 150), ("NN", 160)])
def test_int32_sums_need_no_vector_core(chip, layout, n):
    problem = matmul(37, n, 70, INT8, layout)
    case = FormCase(replace(problem, out_dtype=DType.INT32, extras=problem.extras[:1]))
    assert case.source(SMALL, chip).cores == "cube"
    case.check(SMALL, chip)


@on_both_architectures
@settings(max_examples=20)
@given(m=sizes, n=sizes, k=sizes | st.sampled_from([8192, 8300]), tiling=tilings)
def test_rows_are_quantised_in_the_same_launch(chip, m, n, k, tiling):
    m = m if k < 8192 else min(m, 9)
    first, second = matmul(m, n, k, INT8, "NN", in_nz=True), matmul(m, 40, k, INT8, bias=BF16)
    case = FormCase(quantising(side_by_side(first, second)))
    case.a[0, -1], case.a[m // 2] = -300, 0
    assert len(case.check(tiling, chip)) == 1


@on_both_architectures
def test_a_quantised_row_breaks_ties_as_the_vendors_operator_does(chip):
    largest = torch.arange(128, 256.0)[:, None]
    first, second = matmul(128, 64, 2, INT8), matmul(128, 8, 2, INT8, bias=BF16)
    case = FormCase(quantising(side_by_side(first, second)))
    case.a.copy_(largest * torch.tensor([1, 0.5]))
    case.check(SMALL, chip)


def test_the_first_tilings_on_offer_are_right():
    q, key = matmul(130, 520, 300), matmul(130, 72, 300, bias=BF16)
    experts = matmul(290, 600, 70, INT8, groups=3)
    for case in FormCase(side_by_side(q, q, key)), FormCase(gated(experts), (90, 0, 200)):
        offered = candidates(case.problem, A2)
        assert len(offered.fitting) >= 4 and not offered.refused
        for config in offered.fitting[:4]:
            case.check(config, A2, cores=None)


def test_a_launch_refuses_what_it_cannot_compute():
    plain = matmul(8, 40, 32)
    case = FormCase(side_by_side(plain, plain, matmul(8, 40, 32, bias=BF16)))
    kernel, (*operands, extras) = loaded(case.source(SMALL, A2), A2), case.arguments

    def refusal(index, value):
        return kernel.why_not(*operands, extras=(*extras[:index], value, *extras[index + 1 :]))

    key, _, bias, keys, values = extras
    assert refusal(0, key) is None
    assert "shapes" in refusal(0, key[:31])
    assert "shapes" in refusal(0, key[:, :39])
    assert "shapes" in refusal(2, bias[:39])
    assert "shapes" in refusal(3, keys[:7])
    assert "dtypes" in refusal(0, key.half())
    assert "dtypes" in refusal(2, bias.float())
    assert "dtypes" in refusal(4, None)
    assert "no unit stride" in refusal(0, key.new_empty(64, 80)[::2, ::2])
    assert "not contiguous" in refusal(2, bias.repeat(2)[::2])
    assert "not contiguous" in refusal(4, values.mT.contiguous().mT)
    assert "overlaps" in refusal(4, keys)
    assert "overlaps" in refusal(4, operands[0])


PLAIN, QUANT = matmul(8, 40, 32), matmul(8, 40, 32, INT8, "NN")
SUMS = replace(QUANT, out_dtype=DType.INT32, extras=QUANT.extras[:1])
NO_KERNEL = {
    "more than 4 weights": side_by_side(*[PLAIN] * 5),
    "more than 11 extras": side_by_side(*[matmul(8, 40, 32, INT8, bias=BF16)] * 4),
    "no alpha": gated(replace(PLAIN, alpha=2), PLAIN),
    "a bias must be one row": side_by_side(PLAIN, replace(PLAIN, bias=Strides(0, 40, 1))),
    "within a fractal": gated(matmul(8, 40, 32, in_nz=True)),
    "product of each weight": ending_in([PLAIN, PLAIN], [Node("silu", (PRODUCT,))]),
    "rows of up to 49152": quantising(matmul(8, 40, 49153, INT8)),
    "whole fractals": SUMS,
    "int32 output takes no bias": replace(SUMS, bias=Strides(0, 0, 1), bias_dtype=DType.INT32),
}


@pytest.mark.parametrize("reason", NO_KERNEL)
def test_a_form_without_a_kernel_has_a_reason(reason):
    assert reason in candidates(NO_KERNEL[reason], A2).reason


@pytest.mark.thorough
def test_every_flag_and_barrier_of_the_quantiser_is_needed(tmp_path):
    mutants = mutate_folder(tmp_path, "prologues/quantiser.h")
    case = FormCase(quantising(matmul(13, 32, 8300, INT8)))
    assert len(mutants) >= 25
    source = replace(case.source(MatmulConfig(32, 32, 2048, 512), A2), include_dirs=(tmp_path,))
    assert survivors(mutants, [(source, case)], A2) == []
