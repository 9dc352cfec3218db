"""What the vector cores make before the products: csrc/kernels/prologues."""

import ctypes

from catlass_templates.dtypes import FLOAT_DTYPES, DType
from catlass_templates.gemm.form import Form, Part
from catlass_templates.gemm.main_loop import why_not_halves
from catlass_templates.tiling import Tiling

MOST_QUANTISED_K = 49152
MOST_NORMED_K = MOST_QUANTISED_K // 3


def prologue(form: Form, tiling: Tiling) -> Part:
    if tiling.lead and (not tiling.repack or tiling.splits > 1):
        return Part("", refusal="a lead is for repacking, with no split")
    if tiling.repack:
        on_cubes_alone = form.is_direct and (tiling.on_cube or not tiling.stream)
        is_within = tiling.lead or (on_cubes_alone and tiling.splits == 1)
        name = "Repack" if is_within else "RepackFirst"
        return Part(name, ("prologues/repack.h",), _why_not_repacked(form, tiling), True)
    if norm := form.fusion.norm:
        epsilon = ctypes.c_uint32.from_buffer(ctypes.c_float(norm.epsilon)).value
        name = f"Normalise<{epsilon:#010x}, {norm.rounds:d}, {norm.adds_one:d}>::Of"
        return Part(name, ("prologues/normalise.h",), _why_not_normalised(form), True)
    if form.fusion.prologue:
        return Part("Quantise", ("prologues/quantise.h",), _why_not_quantised(form), True)
    return Part("NoPrologue")


def _why_not_repacked(form: Form, tiling: Tiling) -> str | None:
    if form.first.dtype not in FLOAT_DTYPES or form.first.grouped_along:
        return "8-bit operands and groups are not repacked"
    if form.fusion.prologue:
        return "a kernel has one prologue"
    if form.fusion.are_apart or ("b" in tiling.repack and len(form.fusion.matmuls) > 1):
        return "several weights are not repacked"
    return why_not_halves(form) if "b" in tiling.repack else None


def _why_not_normalised(form: Form) -> str | None:
    first, fusion, rows = form.first, form.fusion, form.fusion.prologue
    assert rows is not None
    if first.k > MOST_NORMED_K or (first.k > 1 and rows.strides.column != 1):
        return f"only contiguous rows of up to {MOST_NORMED_K} elements are normalised"
    if fusion.quantises:
        return _why_not_quantised(form)
    if rows.dtype is not first.dtype or rows.dtype.itemsize != 2:
        return "only float16 and bfloat16 are normalised"
    if first.batch > 1 or first.grouped_along or fusion.are_apart or fusion.terms:
        return "a norm takes no batch, groups, terms or several left operands"
    if not fusion.operations:
        return "starting the vector cores for a norm alone takes longer than a kernel of its own"
    return None


def _why_not_quantised(form: Form) -> str | None:
    first, rows = form.first, form.fusion.prologue
    assert rows is not None
    if rows.dtype not in (DType.FLOAT16, DType.BFLOAT16) or not form.fusion.quantises:
        return "only float16 and bfloat16 are quantised, and only to 8 bits"
    if first.grouped_along and (form.is_mx or rows.norm):
        return "groups are quantised only to int8, and with no norm"
    if (first.batch > 1 and not first.grouped_along) or first.product_dtype is DType.INT32:
        return "quantising takes no batch and no int32 output"
    if first.k > MOST_QUANTISED_K or (first.k > 1 and rows.strides.column != 1):
        return f"only contiguous rows of up to {MOST_QUANTISED_K} elements are quantised"
    return None
