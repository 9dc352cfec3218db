"""An RMS norm, with its residual and any quantising, in the launch of the matmuls that read it."""

from dataclasses import replace

import pytest
from form_harness import BF16, FormCase, gated, matmul, normalising, side_by_side
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_harness import A2, ASCEND_950
from mutation import mutate_folder, survivors

from catlass_templates import DType, MatmulConfig, candidates

INT8 = DType.INT8
SMALL = MatmulConfig(32, 64, 256, 64)
rows = st.integers(1, 20)
# One piece of a row, several, and a row that leaves no room for the next.
depths = st.integers(1, 200) | st.sampled_from([4096, 4100, 8300])


@settings(max_examples=12)
@given(m=rows, k=depths, keeps=st.booleans())
@example(m=7, k=16384, keeps=False)
def test_before_a_gated_unit(m, k, keeps):
    tiling = replace(SMALL, group=1, a_slots=4) if keeps and k < 1024 else SMALL
    problem = normalising(gated(matmul(m, 192, k)), residual=True, rounds=True)
    assert len(FormCase(problem).check(tiling, A2)) == 1


@settings(max_examples=8)
@given(m=rows, k=depths)
def test_with_the_quantiser_before_weights_side_by_side(m, k):
    weights = side_by_side(matmul(m, 96, k, INT8, in_nz=True), matmul(m, 32, k, INT8))
    problem = normalising(weights, residual=True, adds_one=True)
    assert len(FormCase(problem).check(SMALL, ASCEND_950)) == 1


@pytest.mark.thorough
def test_without_a_residual_before_ranges_of_k():
    problem = normalising(gated(matmul(5, 64, 4100), matmul(5, 64, 4100)))
    assert len(FormCase(problem).check(replace(SMALL, splits=3), A2)) == 1


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (normalising(matmul(8, 64, 64)), "longer than a kernel of its own"),
        (normalising(gated(matmul(8, 64, 16400))), "up to 16384 elements"),
        (normalising(gated(matmul(8, 64, 64, DType.FLOAT32)), DType.FLOAT32), "only float16"),
        (normalising(gated(matmul(8, 64, 64, BF16, groups=2))), "no batch, groups"),
    ],
)
def test_a_norm_that_stays_outside_has_a_reason(problem, reason):
    assert reason in candidates(problem, A2).reason


@pytest.mark.thorough
def test_every_flag_is_needed(tmp_path):
    mutants = mutate_folder(tmp_path, "prologues/normaliser.h")
    flags = [mutant for mutant in mutants if "PipeBarrier" not in mutant.what]
    case = FormCase(normalising(matmul(13, 32, 4100, INT8), residual=True))
    source = replace(case.source(MatmulConfig(32, 32, 2048, 512), A2), include_dirs=(tmp_path,))
    assert len(flags) > 12
    assert survivors(flags, [(source, case)], A2) == []
