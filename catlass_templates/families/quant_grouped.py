"""A config of the int8 and grouped kernels, with or without an epilogue."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from catlass_templates.chips import Chip
from catlass_templates.families.dense import MatmulConfig
from catlass_templates.families.forms import form_source, needs_form, why_not_form
from catlass_templates.problem import DType, Extra, Problem, Role, Strides
from catlass_templates.products import on_the_cube
from catlass_templates.template import KernelConfig, KernelSource
from catlass_templates.tiling import FRACTAL

QUANT_MATMUL, GROUPED_MATMUL, GROUPED_MM = "npu_quant_matmul", "npu_grouped_matmul", "_grouped_mm"
OPS = (QUANT_MATMUL, GROUPED_MATMUL, GROUPED_MM)

_LISTS_SIZES = 12  # Its place among the parameters.


def tile_step(dtype: DType) -> int:
    """What a tile's sides are multiples of."""
    return 2 * FRACTAL if dtype.itemsize == 1 else FRACTAL


def scales_of(problem: Problem) -> tuple[Extra, ...]:
    return tuple(x for x in problem.extras if x.role in (Role.SCALE, Role.TOKEN_SCALE))


def dense_problem(
    op: str, m: int, n: int, k: int, dtype: DType, layout: str = "NN", groups: int = 1
) -> Problem:
    """The usual call of `op` on unpadded operands.

    int8 has a scale for each channel and for each token, and a bfloat16 output. A transposed `a`
    means groups along k.
    """
    problem = Problem.dense(m, n, k, dtype, layout, op, groups)
    scales, b, out = (Extra(DType.FLOAT32, Strides(0, 0, 1), Role.SCALE),), problem.b, problem.out
    if op != QUANT_MATMUL:
        integer = DType.INT32 if op == GROUPED_MM else DType.INT64
        listed = Extra(integer, Strides(0, 0, 1), Role.GROUP_LIST)
        problem = dataclasses.replace(problem, extras=(listed,))
        scales = (Extra(DType.BFLOAT16, Strides(n, 0, 1), Role.SCALE),)
        if layout[0] == "T":
            problem = dataclasses.replace(problem, grouped_along="k", out=out._replace(batch=m * n))
        else:
            problem = dataclasses.replace(problem, grouped_along="m", b=b._replace(batch=k * n))
    if dtype is not DType.INT8:
        return problem
    extras = *problem.extras, *scales, Extra(DType.FLOAT32, Strides(0, 1, 0), Role.TOKEN_SCALE)
    return dataclasses.replace(problem, extras=extras, out_dtype=DType.BFLOAT16)


@dataclass(frozen=True)
class QuantGroupedConfig(KernelConfig):
    """The kernel for a problem that is int8, grouped or both, with the tiles of `tiling`."""

    tiling: MatmulConfig
    family: str

    @classmethod
    def of(cls, tiling: MatmulConfig, problem: Problem) -> "QuantGroupedConfig":
        parts = ["int8"] * (problem.dtype is DType.INT8) + ["grouped"] * bool(problem.grouped_along)
        return cls(tiling, "_".join(parts + ["fused"] * problem.is_fused))

    @property
    def name(self) -> str:
        return f"{self.tiling.name}_{self.family}"

    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        tiling, step = self.tiling, tile_step(problem.dtype)
        if any(side % step for side in (tiling.m, tiling.n, tiling.k, tiling.l0_k)):
            return f"a tile's sides must be multiples of {step}"
        if tiling.splits > 1 or not tiling.is_portable:
            return "these kernels do not split k, repack operands or load several matrices at once"
        reason, plain = _checked(problem)
        return reason or tiling.why_not(plain, chip)

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        return self.tiling.predicted_us(problem, chip)

    def with_rows_alike(self) -> "QuantGroupedConfig":
        return QuantGroupedConfig(self.tiling.with_rows_alike(), self.family)

    def to_dict(self) -> dict[str, Any]:
        return self.tiling.to_dict()

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        tiling = self.tiling.source(on_the_cube(problem, self.tiling.n), chip).parameters
        if needs_form(problem):
            return form_source(self.name, tiling, problem)
        kernel = "GroupedAlongK" if problem.grouped_along == "k" else "GroupedMatmul"
        return KernelSource(
            self.name,
            '#include "kernels/grouped_matmul.h"\n\n'
            f"NPU_INDUCTOR_EXPORT(npu_inductor::{kernel}<{problem.dtype.cpp_name}>)\n",
            cores="cube" if kernel == "GroupedMatmul" else "mixed",
            parameters=(*tiling, *[0] * (_LISTS_SIZES - len(tiling)), problem.lists_sizes),
        )


@functools.lru_cache(maxsize=1)
def _checked(problem: Problem) -> tuple[str | None, Problem]:
    """Each of hundreds of configs asks the same of one problem."""
    reason = why_not_form(problem) if needs_form(problem) else _why_not_groups(problem)
    return reason, on_the_cube(problem)


def _why_not_groups(problem: Problem) -> str | None:
    """Why no tiling helps, or None. The kernels check the same at launch."""
    if problem.alpha != 1 or problem.beta != 1:
        return "grouped kernels take no alpha or beta"
    if problem.bias and problem.n > 1 and problem.bias.column != 1:
        return "the bias is not contiguous"
    if problem.out_dtype not in (None, problem.dtype):
        return "the output's dtype is not that of the operands"
    if problem.bias and problem.grouped_along == "k":
        return "groups along k take no bias"
    if problem.bias and problem.bias_dtype not in (None, problem.dtype):
        return "the bias's dtype is not that of the operands"
    return None
