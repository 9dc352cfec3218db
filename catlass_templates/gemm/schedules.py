"""Which core sums which tile, over which range of k: csrc/kernels/schedules."""

from catlass_templates.dtypes import FLOAT_DTYPES
from catlass_templates.gemm.form import Form, Part
from catlass_templates.operands import ROW_STRIDE_LIMIT
from catlass_templates.tiling import Tiling, round_up

MAX_STREAMED_N = 512


def schedule(form: Form, tiling: Tiling) -> Part:
    if form.first.grouped_along:
        return _groups(form, tiling)
    if not tiling.has_ranges:
        is_refused = tiling.matrices > 1 and not form.is_one_float_product
        refusal = "batched loads take one floating-point weight" if is_refused else None
        return Part("Tiles", ("schedules/tiles.h",), refusal)
    if tiling.stream:
        return Part("StreamK", ("schedules/stream_k.h",), _why_not_ranges(form, tiling), True)
    return Part("SplitK", ("schedules/split_k.h",), _why_not_ranges(form, tiling), True)


def _groups(form: Form, tiling: Tiling) -> Part:
    first, refusal = form.first, None
    along_k = first.grouped_along == "k"
    if tiling.has_ranges or tiling.matrices > 1:
        refusal = "grouped kernels do not split k or load several matrices at once"
    elif first.dtype in FLOAT_DTYPES and first.product_dtype is not first.dtype:
        refusal = "the output's dtype is not that of the operands"
    elif along_k and first.bias:
        refusal = "groups along k take no bias"
    elif along_k and not (form.is_one_float_product and form.is_direct):
        refusal = "groups along k take no int8, no MXFP8 and no epilogue"
    name = "GroupsAlongK" if along_k else "GroupsAlongM"
    return Part(name, ("schedules/groups.h",), refusal, along_k, (first.lists_sizes,))


def _why_not_ranges(form: Form, tiling: Tiling) -> str | None:
    first = form.first
    if form.is_side_by_side:
        return "split-K and stream-K take no weights side by side"
    if tiling.stream and (tiling.splits > 1 or tiling.n > MAX_STREAMED_N):
        return f"stream-K takes no splits, and tiles up to {MAX_STREAMED_N} wide"
    if tiling.stream:
        reason = "stream-K takes only a row of bias, with alpha and beta of 1"
        return reason if form.is_scaled else None
    if first.n >= ROW_STRIDE_LIMIT:
        return "n is 2^30 or more"
    is_too_wide = tiling.on_cube and first.batch * round_up(first.n) >= 2**26
    return "the batches have 2^26 columns or more" if is_too_wide else None
