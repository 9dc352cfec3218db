"""Every flag, barrier and buffer offset of the epilogue driver is needed."""

from dataclasses import replace

import pytest
from fusion_harness import FusedCase, extra, fused, op, source_of
from kernel_harness import on_both_architectures, with_bias
from mutation import mutate_folder, survivors

from catlass_templates import DType, MatmulConfig, Problem
from catlass_templates.epilogue_tree import PRODUCT

SHIFTS = {
    "steps/chunk.h": {
        "index * strip_capacity * sizeof(float)": "index == 0 ? Arch::UB_SIZE - 32 : 0",
        "(index * sizeof(float) + slot * sizeof(T)) * capacity": "slot ? 0 : capacity * sizeof(T)",
    }
}
FUNCTIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
TREES = [
    op("add", op("add", PRODUCT, extra(0)), extra(1)),
    *(op(name, PRODUCT) for name in FUNCTIONS),
    *(op(f"{name}_backward", PRODUCT, extra(1)) for name in FUNCTIONS[:3]),
    op("where", op("gt", PRODUCT, 0), PRODUCT, extra(1)),
]


class RoughCase(FusedCase):
    assert_exact = FusedCase.assert_close


@on_both_architectures
@pytest.mark.long
def test_the_driver_its_steps_and_operations(chip, tmp_path):
    names = (f"steps/{name}.h" for name in ("chunk", "driver", "operations", "reader", "steps"))
    mutants = mutate_folder(tmp_path, *names, shifts=SHIFTS)
    # Each call of InOrder has become a mutant of its own, which leaves its body unused.
    mutants = [m for m in mutants if not (m.file == "chunk.h" and m.what.startswith("without"))]
    # These trees scatter nothing. test_stores.py has those mutants.
    mutants = [m for m in mutants if "S_MTE3" not in m.what]
    assert len(mutants) > 40

    matmul, cases = MatmulConfig(512, 32, 16, 16, splits=2), []
    plain = with_bias(Problem.dense(1200, 32, 32, DType.FLOAT32), (0, 0, 1), 3, 2)
    for tree in TREES:
        problem = fused(plain, tree, (DType.FLOAT16, (0, 1, 0)), (DType.FLOAT32, (0, 32, 1)))
        source = replace(source_of(matmul, problem, chip, TREES), include_dirs=(tmp_path,))
        cases.append((source, RoughCase(problem)))
    assert survivors(mutants, cases, chip) == []
