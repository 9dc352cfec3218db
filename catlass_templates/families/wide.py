"""The built-in template for products that are stored as summed, in float32 or int32."""

from dataclasses import dataclass, replace
from typing import Any

from catlass_templates.chips import Chip
from catlass_templates.cost import ranked
from catlass_templates.families import dense_space, quant_grouped_space
from catlass_templates.families.dense import MatmulConfig
from catlass_templates.families.quant_grouped import tile_step
from catlass_templates.operands import adds_bias, needs_epilogue, why_not_operands
from catlass_templates.problem import DType, Problem
from catlass_templates.template import KernelConfig, KernelSource, Template

INT_MM = "_int_mm"
DTYPE_OPS = ("mm.dtype", "addmm.dtype", "bmm.dtype", "baddbmm.dtype")


@dataclass(frozen=True)
class WideConfig(KernelConfig):
    """The kernels of csrc/kernels/wide_matmul.h."""

    tiling: MatmulConfig

    @property
    def name(self) -> str:
        return f"{self.tiling.name}_wide"

    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        tiling, step = self.tiling, tile_step(problem.dtype)
        if tiling.on_cube and adds_bias(problem) and problem.bias_dtype:
            return "the cube cores add only a bias of the operands' dtype"
        if not _is_offered(tiling) or (problem.dtype is DType.INT8 and tiling.splits > 1):
            return "these kernels have no such schedule"
        if any(side % step for side in (tiling.m, tiling.n, tiling.k, tiling.l0_k)):
            return f"a tile's sides must be multiples of {step}"
        return tiling.why_not(_narrow(problem), chip)

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        element, bias = problem.dtype.cpp_name, (problem.bias_dtype or problem.dtype).cpp_name
        if problem.dtype is DType.INT8:
            kernel = "IntegerMatmul"
        elif self.tiling.on_cube:
            kernel = f"WideSplitKOnCube<{element}>"
        elif self.tiling.splits > 1:
            kernel = f"WideSplitKMatmul<{element}, {bias}>"
        elif needs_epilogue(problem) or (adds_bias(problem) and problem.bias_dtype):
            kernel = f"WideScaledMatmul<{element}, {bias}>"
        else:
            kernel = f"WideCubeMatmul<{element}>"
        return KernelSource(
            self.name,
            f'#include "kernels/wide_matmul.h"\n\nNPU_INDUCTOR_EXPORT(npu_inductor::{kernel})\n',
            cores="cube" if kernel.startswith("WideCube") else "mixed",
            parameters=self.tiling.source(_narrow(problem), chip).parameters,
        )

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        return self.tiling.predicted_us(problem, chip)

    def with_rows_alike(self) -> "WideConfig":
        return WideConfig(self.tiling.with_rows_alike())

    def to_dict(self) -> dict[str, Any]:
        return self.tiling.to_dict()


class WideTemplate(Template):
    name = "wide_output"

    def takes(self, problem: Problem) -> bool:
        if problem.op == INT_MM:
            return problem.out_dtype is DType.INT32 and not problem.is_fused
        return (
            problem.op in DTYPE_OPS and problem.out_dtype is DType.FLOAT32 and not problem.is_fused
        )

    def configs(self, problem: Problem, chip: Chip) -> list[WideConfig]:
        if why_not_operands(problem):
            return []
        if problem.dtype is DType.INT8:
            tilings = quant_grouped_space.space(_narrow(problem), chip)
        else:
            on_cube = dense_space.adds_on_cube(problem, chip) and not problem.bias_dtype
            tilings = dense_space.space(_narrow(problem), chip, on_cube)
        return [WideConfig(x) for x in ranked(list(filter(_is_offered, tilings)), problem, chip)]

    def config_from(
        self, fields: dict[str, Any], problem: Problem, chip: Chip
    ) -> WideConfig | None:
        tiling = MatmulConfig.from_dict(fields)
        return WideConfig(tiling) if tiling else None


def _is_offered(tiling: MatmulConfig) -> bool:
    return not tiling.stream and not tiling.repack and tiling.matrices == 1


def _narrow(problem: Problem) -> Problem:
    """The problem as the cube cores' buffers see it."""
    return replace(problem, out_dtype=None, bias_dtype=None)
