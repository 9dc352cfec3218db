"""The built-in template for matmuls with an epilogue: a plain config, and the tree after it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from catlass_templates.chips import Chip
from catlass_templates.cost.model import ranked
from catlass_templates.epilogue_steps import FIRST_CONSTANT, Program, out_dtype, simplified
from catlass_templates.epilogue_tree import MOST_EXTRAS, MOST_OPERATIONS, PRODUCT
from catlass_templates.families.dense import MatmulConfig
from catlass_templates.families.dense_space import space
from catlass_templates.operands import needs_epilogue, why_not_operands
from catlass_templates.problem import FLOAT_DTYPES, DType, Problem
from catlass_templates.template import KernelConfig, KernelSource, Template

_OPS = ("mm", "addmm", "bmm", "baddbmm")
_SOURCE = """\
#include "kernels/fusion/fused_matmul.h"

namespace npu_inductor::fusion {{
using Kernel = {kernel};
}}

NPU_INDUCTOR_EXPORT(npu_inductor::fusion::Kernel)
"""


@dataclass(frozen=True)
class FusedConfig(KernelConfig):
    """Multiplies as `matmul` does, and applies the problem's epilogue before anything is stored."""

    matmul: MatmulConfig

    @property
    def tiling(self) -> MatmulConfig:
        return self.matmul

    @property
    def name(self) -> str:
        return f"{self.matmul.name}_fused"

    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        if not self.matmul.is_portable:
            return "stream-K, batched loads and repacking take no epilogue"
        reason, plain = _checked(problem)
        return reason or self.matmul.why_not(plain, chip)

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        tiling = self.matmul.source(unfused(problem), chip).parameters
        dtypes = problem.dtype, out_dtype(problem), *(extra.dtype for extra in problem.extras)
        types = ", ".join(dtype.cpp_name for dtype in dtypes)
        on_cube = self.matmul.splits == 1 and not needs_epilogue(problem)
        if on_cube and _only_rounds(problem):
            text = _SOURCE.format(kernel=f"RoundedMatmul<{types}>")
            return KernelSource(self.name, text, "cube", parameters=tiling)

        program = Program(problem, on_cube)
        schedule = "Cube" if on_cube else "SplitK" if self.matmul.splits > 1 else "Scaled"
        steps = "".join(f",\n    {step}" for step in program.steps)
        kernel = (
            f"Fused{schedule}Matmul<{problem.dtype.cpp_name}, TiledKernel<{types}>, "
            f"Driver<{program.areas}, {program.staging_areas}{steps}>>"
        )
        parameters = (*tiling, *[0] * (FIRST_CONSTANT - len(tiling)), *program.constants)
        return KernelSource(self.name, _SOURCE.format(kernel=kernel), "mixed", (), parameters)

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        return self.matmul.predicted_us(problem, chip)

    def to_dict(self) -> dict[str, Any]:
        return self.matmul.to_dict()


class FusedTemplate(Template):
    name = "fused"

    def takes(self, problem: Problem) -> bool:
        return problem.op in _OPS and problem.dtype in FLOAT_DTYPES and not problem.is_plain

    def configs(self, problem: Problem, chip: Chip) -> list[FusedConfig]:
        if why_not_operands(problem):
            return []
        portable = [config for config in space(unfused(problem), chip) if config.is_portable]
        return [FusedConfig(config) for config in ranked(portable, problem, chip)]

    def config_from(
        self, fields: dict[str, Any], problem: Problem, chip: Chip
    ) -> FusedConfig | None:
        matmul = MatmulConfig.from_dict(fields)
        return FusedConfig(matmul) if matmul else None


def unfused(problem: Problem) -> Problem:
    """The matmul alone."""
    return replace(problem, epilogue=None, extras=(), out_dtype=None)


def why_not_epilogue(problem: Problem) -> str | None:
    nodes = (problem.epilogue or PRODUCT).walk()
    if PRODUCT not in nodes:
        return "the epilogue does not read the product"
    if sum(bool(node.args) for node in nodes) > MOST_OPERATIONS:
        return f"the epilogue has more than {MOST_OPERATIONS} operations"
    if len(problem.extras) > MOST_EXTRAS:
        return f"the epilogue has more than {MOST_EXTRAS} extras"
    casts = [node.value for node in nodes if node.op == "cast"]
    for dtype in (out_dtype(problem), *casts, *(extra.dtype for extra in problem.extras)):
        if dtype not in FLOAT_DTYPES:
            return f"an epilogue takes no {getattr(dtype, 'value', dtype)}"
    for node in nodes:
        if node.op == "extra" and node.value not in range(len(problem.extras)):
            return f"the epilogue reads extra {node.value!r}, which is not there"
        if node.op == "constant" and not isinstance(node.value, int | float):
            return f"the constant {node.value!r} is not a real number"
    if problem.n > 1 and any(extra.strides.column > 1 for extra in problem.extras):
        return "an extra's rows are neither contiguous nor constant"
    return None


@functools.lru_cache(maxsize=1)
def _checked(problem: Problem) -> tuple[str | None, Problem]:
    """Each of hundreds of configs asks the same of one problem."""
    return why_not_epilogue(problem), unfused(problem)


def _only_rounds(problem: Problem) -> bool:
    """Whether the fixpipe's one rounding of the float sum is all that the epilogue does."""
    rounded_once = problem.dtype in (DType.FLOAT32, out_dtype(problem))
    return rounded_once and simplified(problem) == PRODUCT
