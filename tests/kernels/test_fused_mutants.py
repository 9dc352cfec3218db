"""Every flag, barrier and buffer offset of the epilogue driver is needed."""

from dataclasses import replace

import pytest
from fusion_harness import FusedCase, extra, fused, op, source_of
from kernel_harness import on_both_architectures, with_bias
from mutation import mutate, survivors

from catlass_templates import DType, MatmulConfig, Problem
from catlass_templates.epilogue_tree import PRODUCT
from torch_npu_inductor import installation

SHIFTS = {
    "chunk.h": {
        "index * strip_capacity * sizeof(float)": "index == 0 ? Arch::UB_SIZE - 32 : 0",
        "(index * sizeof(float) + slot * sizeof(T)) * capacity": "slot ? 0 : capacity * sizeof(T)",
    }
}
FUNCTIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
TREES = [
    op("add", op("add", PRODUCT, extra(0)), extra(1)),
    *(op(name, PRODUCT) for name in FUNCTIONS),
]


class RoughCase(FusedCase):
    assert_exact = FusedCase.assert_close


@on_both_architectures
@pytest.mark.thorough
def test_the_driver_its_steps_and_operations(chip, tmp_path):
    mutants, folder = [], tmp_path / "kernels" / "steps"
    folder.mkdir(parents=True)
    for name in ("chunk.h", "driver.h", "operations.h", "steps.h"):
        text = (installation.CSRC / "kernels" / "steps" / name).read_text()
        (folder / name).write_text(text.replace("InOrder();", "AscendC::PipeBarrier<PIPE_V>();"))
        mutants += mutate(folder / name, folder / name, SHIFTS.get(name, {}))
    # Each call of InOrder has become a mutant of its own, which leaves its body unused.
    mutants = [m for m in mutants if not (m.file == "chunk.h" and m.what.startswith("without"))]
    assert len(mutants) > 40

    matmul, cases = MatmulConfig(512, 32, 16, 16, splits=2), []
    plain = with_bias(Problem.dense(1200, 32, 32, DType.FLOAT32), (0, 0, 1))
    for tree in TREES:
        problem = fused(plain, tree, (DType.FLOAT16, (0, 1, 0)), (DType.FLOAT32, (0, 32, 1)))
        source = replace(source_of(matmul, problem, chip, TREES), include_dirs=(tmp_path,))
        cases.append((source, RoughCase(problem)))
    assert survivors(mutants, cases, chip) == []
