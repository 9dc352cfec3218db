"""The loop along k on a cube core: csrc/kernels/main_loop.h and mx_loop.h."""

from catlass_templates.chips import ASCEND_950, Architecture, Chip
from catlass_templates.dtypes import DType
from catlass_templates.gemm.form import Form, Part
from catlass_templates.operands import adds_bias, is_transposed, needs_epilogue
from catlass_templates.problem import Format, Problem, Role
from catlass_templates.tiling import (
    FRACTAL,
    MX_PAIR_DEPTH,
    MX_SCALE_DEPTH,
    Tiling,
    ceil_div,
    round_up,
    tile_step,
)

_PANEL_BYTES = 32


def main_loop(form: Form, tiling: Tiling, chip: Chip) -> Part:
    refusal = _why_not_mx(form, tiling, chip) if form.is_mx else None
    refusal = refusal or _why_not_fractals(form) or why_not_tiles(form, tiling, chip)
    if form.is_mx:
        return Part("MxLoop<Operands>", ("mx_loop.h",), refusal)
    return Part("MainLoop<Operands>", (), refusal)


def l1_bytes(tiling: Tiling, problem: Problem, arch: Architecture, in_ranges: bool = False) -> int:
    """As l1_plan.h lays it out. With `in_ranges`, the cube adds the bias under split-K too."""
    size, stages = problem.dtype.itemsize, tiling.stages
    lines = tiling.m * max(tiling.a_slots, stages) + tiling.n * max(tiling.b_slots, stages)
    tiles = lines * tiling.matrices * tiling.k * size
    adds_later = tiling.splits > 1 and not (tiling.on_cube or in_ranges)
    if adds_later or needs_epilogue(problem) or not adds_bias(problem):
        return tiles
    table_converts = arch.number != 2201 or problem.dtype is not DType.BFLOAT16
    if table_converts and 4 * tiling.n <= arch.bias_table_bytes:
        return tiles + stages * round_up(tiling.n * size, 64)
    return tiles + FRACTAL * size * (tiling.m + stages * tiling.n)


def why_not_tiles(form: Form, tiling: Tiling, chip: Chip) -> str | None:
    arch, size, m, n = chip.arch, form.first.dtype.itemsize, tiling.m, tiling.n
    if any(side % tile_step(size) for side in (m, n, tiling.k, tiling.l0_k)):
        return f"a tile's sides must be multiples of {tile_step(size)}"
    in_l1 = l1_bytes(tiling, form.on_the_cube, arch, form.products > 1)
    if form.is_mx:  # As mx_scales.h lays it out.
        pairs = max(MX_SCALE_DEPTH // tiling.k, 1) * tiling.k // MX_PAIR_DEPTH
        has_bias = any(matmul.bias for matmul in form.fusion.matmuls)
        in_l1 += tiling.stages * (2 * (m + n) * pairs + 4 * n * has_bias)
    line = 0
    if terms := [term for term in form.fusion.terms if term]:  # As low_rank.h lays it out.
        line = FRACTAL * terms[0].dtype.itemsize
        in_l1 += tiling.stages * (m + n) * line * ceil_div(max(x.k for x in terms), FRACTAL)
        if tiling.matrices > 1:
            return "batched loads take no term"
    for buffer, needed, present in (
        ("L1", in_l1, arch.l1_bytes),
        ("L0A", 2 * m * max(tiling.l0_k * size, line), arch.l0a_bytes),
        ("L0B", 2 * n * max(tiling.l0_k * size, line), arch.l0b_bytes),
        ("L0C", 4 * m * n, arch.l0c_bytes),
    ):
        if needed > present:
            return f"the tiles need {needed} bytes of {buffer}; {chip.name} has {present}"
    return None


def why_not_halves(form: Form) -> str | None:
    """Of a weight in FRACTAL_NZ."""
    is_cut = form.is_merged and form.first.n * form.first.dtype.itemsize % (2 * _PANEL_BYTES)
    return "the halves of b meet within a fractal" if is_cut else None


def _why_not_fractals(form: Form) -> str | None:
    for matmul in form.fusion.matmuls:
        if matmul.b_format is Format.ND:
            continue
        if matmul.dtype.itemsize > 2:
            return "b is in FRACTAL_NZ, but is not 8-bit or 16-bit matrices"
        if round_up(matmul.n if is_transposed(matmul.b, matmul.n) else matmul.k) >= 2**20:
            return "b is in FRACTAL_NZ, with 2^20 lines or more"
    return None if form.first.b_format is Format.ND else why_not_halves(form)


def _why_not_mx(form: Form, tiling: Tiling, chip: Chip) -> str | None:
    first = form.first
    if chip.arch != ASCEND_950:
        return f"{chip.name} has no MXFP8; only Ascend 950 does"
    if first.grouped_along == "k" or (first.batch > 1 and not first.grouped_along):
        return "the MXFP8 kernels take no batch, and groups only along m"
    if first.k % MX_PAIR_DEPTH:
        return f"k is not a multiple of {MX_PAIR_DEPTH}"
    if is_transposed(first.a, first.k):
        return "a is transposed"
    for matmul in form.fusion.matmuls:
        scales = matmul.extra(Role.SCALE), matmul.extra(Role.TOKEN_SCALE)
        if matmul.b_format is not Format.ND and not first.grouped_along:
            return "the MXFP8 kernels take FRACTAL_NZ only for experts"
        if matmul.n // (1 + form.is_merged) % 32 and not is_transposed(matmul.b, matmul.n):
            return "b is not transposed, and n is not a multiple of 32"
        if any(x is None or min(x.strides.row, x.strides.column) != 1 for x in scales):
            return "a scale is missing, or has no unit stride"
        if matmul.bias and (first.grouped_along or matmul.bias_dtype is not DType.FLOAT32):
            return "a bias must be float32, and groups take none"
    if tiling.k % MX_PAIR_DEPTH or tiling.l0_k % MX_PAIR_DEPTH:
        return f"a tile's depths must be multiples of {MX_PAIR_DEPTH}"
    return "MXFP8 does not stagger or carry" if tiling.stagger or tiling.carry else None
