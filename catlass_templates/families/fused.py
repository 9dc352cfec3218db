"""The built-in template for matmuls with an epilogue or several weights."""

import functools
from dataclasses import dataclass
from typing import Any

from catlass_templates.chips import Chip
from catlass_templates.cost import ranked
from catlass_templates.epilogue_steps import FIRST_CONSTANT, Program, out_dtype, simplified
from catlass_templates.epilogue_tree import PRODUCT
from catlass_templates.families.dense import MatmulConfig
from catlass_templates.families.dense_space import space
from catlass_templates.families.forms import form_source, needs_form, why_not_epilogue, why_not_form
from catlass_templates.operands import why_not_operands
from catlass_templates.problem import FLOAT_DTYPES, DType, Extra, Output, Problem
from catlass_templates.products import on_the_cube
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
        if reason := _why_not_schedule(self.matmul, needs_form(problem)):
            return reason
        reason, plain = _checked(problem)
        return reason or self.matmul.why_not(plain, chip)

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        tiling = self.matmul.source(on_the_cube(problem, self.matmul.n), chip).parameters
        if needs_form(problem):
            return form_source(self.name, tiling, problem)
        more: tuple[Extra | Output, ...] = *problem.extras, *problem.more_outputs
        dtypes = problem.dtype, out_dtype(problem), *(each.dtype for each in more)
        types = ", ".join(dtype.cpp_name for dtype in dtypes)
        on_cube = self.matmul.kernel(problem) == "CubeMatmul"
        if on_cube and _only_rounds(problem):
            text = _SOURCE.format(kernel=f"RoundedMatmul<{types}>")
            return KernelSource(self.name, text, "cube", parameters=tiling)

        program = Program(problem, on_cube)
        kernel = (
            f"Fused{self.matmul.kernel(problem)}<{problem.dtype.cpp_name}, TiledKernel<{types}>, "
            f"{program.driver}>"
        )
        if problem.more_outputs:
            kernel = f"Saving<{2 ** len(more) - 2 ** len(problem.extras):#b}, {kernel}>"
        parameters = (*tiling, *[0] * (FIRST_CONSTANT - len(tiling)), *program.constants)
        return KernelSource(self.name, _SOURCE.format(kernel=kernel), "mixed", (), parameters)

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        return self.matmul.predicted_us(problem, chip)

    def with_rows_alike(self) -> "FusedConfig":
        return FusedConfig(self.matmul.with_rows_alike())

    def to_dict(self) -> dict[str, Any]:
        return self.matmul.to_dict()


class FusedTemplate(Template):
    name = "fused"

    def takes(self, problem: Problem) -> bool:
        return problem.op in _OPS and problem.dtype in FLOAT_DTYPES and not problem.is_plain

    def configs(self, problem: Problem, chip: Chip) -> list[FusedConfig]:
        if why_not_operands(problem):
            return []
        has_form, considered = needs_form(problem), space(on_the_cube(problem), chip)
        fitting = [config for config in considered if not _why_not_schedule(config, has_form)]
        return [FusedConfig(config) for config in ranked(fitting, problem, chip)]

    def config_from(
        self, fields: dict[str, Any], problem: Problem, chip: Chip
    ) -> FusedConfig | None:
        matmul = MatmulConfig.from_dict(fields)
        return FusedConfig(matmul) if matmul else None


def _why_not_schedule(matmul: MatmulConfig, has_form: bool) -> str | None:
    if matmul.repack or matmul.on_cube:
        return "repacking, and adding ranges of k on the cube cores, take no epilogue"
    if has_form and (matmul.splits > 1 or not matmul.is_portable):
        return "split-K, stream-K and batched loads take one weight"
    return None


@functools.lru_cache(maxsize=1)
def _checked(problem: Problem) -> tuple[str | None, Problem]:
    """Each of hundreds of configs asks the same of one problem."""
    reason = why_not_form(problem) if needs_form(problem) else why_not_epilogue(problem)
    return reason, on_the_cube(problem)


def _only_rounds(problem: Problem) -> bool:
    """Whether the fixpipe's one rounding of the float sum is all that the epilogue does."""
    rounded_once = problem.dtype in (DType.FLOAT32, out_dtype(problem))
    return rounded_once and simplified(problem) == [PRODUCT]
