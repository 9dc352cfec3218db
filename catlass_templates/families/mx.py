"""The built-in template for MXFP8 on Ascend 950, dense and grouped: csrc/kernels/mx_matmul.h."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from catlass_templates.chips import ASCEND_950, Architecture, Chip
from catlass_templates.cost import ranked
from catlass_templates.dtypes import FLOAT_DTYPES, FP8_DTYPES, DType
from catlass_templates.families.dense import MatmulConfig
from catlass_templates.families.quant_grouped import GROUPED_MATMUL, QUANT_MATMUL
from catlass_templates.families.quant_grouped_space import space
from catlass_templates.operands import is_transposed
from catlass_templates.problem import Extra, Format, Problem, Role, Strides
from catlass_templates.template import KernelConfig, KernelSource, Template
from catlass_templates.tiling import MX_SCALE_DEPTH, ceil_div

MX_MATMUL, GROUPED_MX_MATMUL = f"{QUANT_MATMUL}.mx", f"{GROUPED_MATMUL}.mx"
PAIR_DEPTH = 64
"""Each 32 elements along k share a scale. A scale's strides count pairs, as memory holds them."""

_TILE_STEP = 32
_LEAST_DEPTH = 256  # Shallower steps fetch each line of HBM in a burst, and then leave it idle.
_LISTS_SIZES = 12  # Its place among the parameters.


def mx_problem(
    op: str, m: int, n: int, k: int, dtype: DType, layout: str = "NT", groups: int = 1
) -> Problem:
    """The usual call on unpadded operands: scales held as uint8, and a bfloat16 output."""
    problem, pairs = Problem.dense(m, n, k, dtype, layout, op, groups), ceil_div(k, PAIR_DEPTH)
    of_b = Strides(0, 1, pairs) if layout[1] == "T" else Strides(0, n, 1)
    of_a = Extra(DType.UINT8, Strides(0, pairs, 1), Role.TOKEN_SCALE)
    extras: tuple[Extra, ...] = ()
    if op == GROUPED_MX_MATMUL:
        problem = replace(problem, grouped_along="m", b=problem.b._replace(batch=k * n))
        extras = (Extra(DType.INT64, Strides(0, 0, 1), Role.GROUP_LIST),)
        of_b = of_b._replace(batch=pairs * n)
    extras = *extras, Extra(DType.UINT8, of_b, Role.SCALE), of_a
    return replace(problem, extras=extras, out_dtype=DType.BFLOAT16)


@dataclass(frozen=True)
class MxConfig(KernelConfig):
    tiling: MatmulConfig

    @property
    def name(self) -> str:
        return f"{self.tiling.name}_mx"

    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        tiling, arch = self.tiling, chip.arch
        if arch != ASCEND_950:
            return f"{chip.name} has no MXFP8; only Ascend 950 does"
        if reason := _why_not_form(problem) or tiling.why_not(_bare(problem), chip):
            return reason
        if tiling.m % _TILE_STEP or tiling.n % _TILE_STEP:
            return f"a tile's sides must be multiples of {_TILE_STEP}"
        if tiling.k % PAIR_DEPTH or tiling.l0_k % PAIR_DEPTH:
            return f"a tile's depths must be multiples of {PAIR_DEPTH}"
        if tiling.splits > 1 or tiling.stagger or tiling.carry or not tiling.is_portable:
            return "these kernels do not split k, stagger, carry, repack or load several matrices"
        if (needed := self.l1_bytes(problem, arch)) > arch.l1_bytes:
            return f"the tiles and scales need {needed} bytes of L1; there are {arch.l1_bytes}"
        return None

    def l1_bytes(self, problem: Problem, arch: Architecture) -> int:
        """As mx_scales.h lays it out."""
        tiling = self.tiling
        depth = max(MX_SCALE_DEPTH // tiling.k, 1) * tiling.k
        stage = (tiling.m + tiling.n) * depth // PAIR_DEPTH * 2 + 4 * tiling.n * bool(problem.bias)
        return tiling.l1_bytes(_bare(problem), arch) + tiling.stages * stage

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        tiling = self.tiling.source(_bare(problem), chip).parameters
        types = f"{problem.dtype.cpp_name}, {problem.outputs[0].dtype.cpp_name}"
        grouped = "true" if problem.grouped_along else "false"
        return KernelSource(
            self.name,
            '#include "kernels/mx_matmul.h"\n\n'
            f"NPU_INDUCTOR_EXPORT(npu_inductor::MxMatmul<{types}, {grouped}>)\n",
            parameters=(*tiling, *[0] * (_LISTS_SIZES - len(tiling)), problem.lists_sizes),
        )

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        return self.tiling.predicted_us(_timed(problem), chip)

    def with_rows_alike(self) -> "MxConfig":
        return self

    def to_dict(self) -> dict[str, Any]:
        return self.tiling.to_dict()


class MxTemplate(Template):
    name = "mx"

    def takes(self, problem: Problem) -> bool:
        return problem.op in (MX_MATMUL, GROUPED_MX_MATMUL)

    def configs(self, problem: Problem, chip: Chip) -> list[MxConfig]:
        fitting: dict[MatmulConfig, None] = {}
        for tiling in space(_timed(problem), chip):
            if tiling.l0_k < PAIR_DEPTH or tiling.k < min(_LEAST_DEPTH, problem.k):
                continue
            for stages in range(tiling.stages, 1, -1):  # The scales may take the room of one.
                shallower = replace(tiling, stages=stages)
                if MxConfig(shallower).l1_bytes(problem, chip.arch) <= chip.arch.l1_bytes:
                    fitting[shallower] = None
                    break
        # One that is refused still says why.
        tilings = list(fitting) or [MatmulConfig(32, 32, PAIR_DEPTH, PAIR_DEPTH)]
        return [MxConfig(tiling) for tiling in ranked(tilings, _timed(problem), chip)]

    def config_from(self, fields: dict[str, Any], problem: Problem, chip: Chip) -> MxConfig | None:
        tiling = MatmulConfig.from_dict(fields)
        return MxConfig(tiling) if tiling else None


@functools.lru_cache(maxsize=1)  # Each of hundreds of configs asks the same of one problem.
def _bare(problem: Problem) -> Problem:
    """The two matrices alone."""
    return replace(problem, bias=None, extras=(), out_dtype=None, bias_dtype=None)


def _timed(problem: Problem) -> Problem:
    """For the cost model, which would take the scales for the vector cores' work."""
    return replace(_bare(problem), out_dtype=problem.out_dtype)


@functools.lru_cache(maxsize=1)
def _why_not_form(problem: Problem) -> str | None:
    """Why no tiling helps, or None. The kernel checks the same at launch."""
    scales = problem.extra(Role.SCALE), problem.extra(Role.TOKEN_SCALE)
    if problem.dtype not in FP8_DTYPES or problem.out_dtype not in FLOAT_DTYPES:
        return "the MXFP8 kernels take float8 matrices, and give float16, bfloat16 or float32"
    if problem.is_fused or problem.alpha != 1 or problem.beta != 1:
        return "the MXFP8 kernels take no alpha, beta or epilogue"
    if problem.grouped_along == "k" or (problem.batch > 1 and not problem.grouped_along):
        return "the MXFP8 kernels take no batch, and groups only along m"
    if problem.b_format is not Format.ND:
        return "the MXFP8 kernels take no FRACTAL_NZ"
    if problem.k % PAIR_DEPTH:
        return f"k is not a multiple of {PAIR_DEPTH}"
    if is_transposed(problem.a, problem.k):
        return "a is transposed"
    if problem.n % _TILE_STEP and not is_transposed(problem.b, problem.n):
        return f"b is not transposed, and n is not a multiple of {_TILE_STEP}"
    if any(x is None or min(x.strides.row, x.strides.column) != 1 for x in scales):
        return "a scale is missing, or has no unit stride"
    if problem.bias and (problem.grouped_along or problem.bias_dtype is not DType.FLOAT32):
        return "a bias must be float32, and groups take none"
    if problem.bias and problem.n > 1 and problem.bias.column != 1:
        return "the bias is not contiguous"
    return None
