"""What becomes of the sums: csrc/kernels/epilogue.h."""

import functools

from catlass_templates.dtypes import FLOAT_DTYPES, DType
from catlass_templates.epilogue_tree import (
    MOST_EXTRAS,
    MOST_OPERATIONS,
    MOST_OUTPUTS,
    MOST_PRODUCTS,
    Node,
)
from catlass_templates.gemm.form import Form, Part
from catlass_templates.gemm.steps import Program
from catlass_templates.graph.fusion import Fusion, Store
from catlass_templates.graph.operations import QUANTISE, SOFTMAX
from catlass_templates.operands import adds_bias, is_transposed, needs_epilogue
from catlass_templates.problem import Problem, Role
from catlass_templates.tiling import MX_PAIR_DEPTH, Tiling, tile_step
from catlass_templates.usual_problems import gated_experts

_INTEGERS = DType.INT32, DType.INT64
_LONGEST_REQUANTISED = 10240


def epilogue(form: Form, tiling: Tiling) -> Part:
    if form.reduces and (tiling.n > 256 or tiling.splits > 8 or tiling.matrices > 1):
        return Part("", refusal="a reduction takes one tile up to 256 wide, in up to 8 splits")
    if form.fusion.requantises and (tiling.n > 256 or tiling.n % _quantised_step(form)):
        return Part("", refusal="a quantised output takes tiles of whole blocks, up to 256 wide")
    return _epilogue(form, tiling.splits > 1, tiling.stream, tiling.on_cube)


@functools.lru_cache(maxsize=8)
def _epilogue(form: Form, splits: bool, streams: bool, on_cube: bool) -> Part:
    refusal = why_not_epilogue(form)
    if refusal and (form.fusion.operations or form.fusion.prologue):  # It may make no program.
        return Part("", refusal=refusal)
    if on_cube and not (splits or streams):
        return Part("", refusal="only split-K and stream-K have ranges to add on the cube cores")
    if on_cube and (form.is_int8 or not form.is_direct):
        return Part("", refusal="sums that the cube cores add take no epilogue, and no scaling")
    if form.is_direct and (on_cube or not (splits or streams)):
        return Part("Direct<Operands>", refusal=refusal)
    scales = form.is_scaled or (splits and form.is_one_float_product)
    # Where the cube can finish a product, it passes that on rounded, in half the bytes.
    sums = DType.FLOAT32 if scales or splits or streams else form.first.product_dtype
    sums = DType.INT32 if form.is_int8 else sums
    program = Program(form.fusion, sums, scales)
    name = "Direct<Operands" if form.is_direct and streams else f"Steps<Operands, {sums.cpp_name}"
    headers = "steps/driver.h", *["steps/dequantise.h"] * form.is_int8
    headers += ("steps/reductions.h",) * form.reduces
    headers += ("steps/requantise.h",) * form.fusion.requantises
    headers += ("steps/softmax.h",) * (SOFTMAX[0] in form.fusion.operations)
    if form.reduces and not program.has_room_to_reduce:
        return Part("", refusal="UB has too little room for this epilogue and a reduction")
    return Part(f"{name}, {program.driver}>", headers, refusal, True, tuple(program.constants))


def why_not_epilogue(form: Form) -> str | None:
    """Why no tiling helps, or None."""
    why_not_rows = functools.partial(_why_not_int8 if form.is_int8 else _why_not_floats, form)
    if reason := next(filter(None, map(why_not_rows, form.fusion.matmuls)), None):
        return reason
    if form.first.product_dtype is DType.INT32:
        return "an int32 output takes no fusion" if form.fusion != Fusion.of(form.first) else None
    if form.fusion.requantises:
        return _why_not_requantised(form)
    return None if form.is_side_by_side else _why_not_tree(form.fusion)


def _quantised_step(form: Form) -> int:
    return MX_PAIR_DEPTH if form.is_mx else tile_step(1)


def _why_not_requantised(form: Form) -> str | None:
    first, (width,) = form.first, form.fusion.widths
    is_gated = (form.is_int8 or form.is_mx) and form.fusion == gated_experts(first)
    if not (is_gated and first.grouped_along == "m"):
        return "only SwiGLU of 8-bit experts is quantised again"
    if width % (step := _quantised_step(form)) or width > _LONGEST_REQUANTISED:
        return f"a quantised output's width must be a multiple of {step}, up to 10,240"
    return None


def _why_not_floats(form: Form, matmul: Problem) -> str | None:
    bias = matmul.bias if adds_bias(matmul) else None
    if matmul.product_dtype not in FLOAT_DTYPES:
        return "a floating-point product is float16, bfloat16 or float32"
    if form.is_scaled:
        is_gapped = bias and matmul.n > 1 and bias.column > 1
        return "the bias's rows are neither contiguous nor constant" if is_gapped else None
    if matmul.alpha != 1 or (bias and matmul.beta != 1):
        return "kernels for MXFP8, groups or several weights take no alpha or beta"
    if needs_epilogue(matmul):
        return "with MXFP8, groups or several weights, a bias must be one row, and contiguous"
    is_other = bias and not form.is_mx and matmul.bias_dtype not in (None, matmul.dtype)
    return "the bias's dtype is not that of the operands" if is_other else None


def _why_not_int8(form: Form, matmul: Problem) -> str | None:
    scale, tokens = matmul.extra(Role.SCALE), matmul.extra(Role.TOKEN_SCALE)
    if matmul.alpha != 1 or matmul.beta != 1:
        return "kernels for int8 take no alpha or beta"
    if matmul.bias and matmul.n > 1 and matmul.bias.column != 1:
        return "the bias is not contiguous"
    if matmul.out_dtype is DType.INT32:
        if matmul.bias or matmul.grouped_along or tokens:
            return "an int32 output takes no bias, groups or scales for tokens"
        rows = matmul.m if is_transposed(matmul.a, matmul.k) else 0
        columns = 0 if is_transposed(matmul.b, matmul.n) else matmul.n
        is_padded = scale and (rows % tile_step(1) or columns % tile_step(1))
        return "an int32 output needs whole fractals of 32 by 32" if is_padded else None
    products = (DType.FLOAT32,) if form.fusion.requantises else (DType.FLOAT16, DType.BFLOAT16)
    if not scale or matmul.out_dtype not in products:
        return "an int8 product needs a scale, and a float16, bfloat16 or int32 output"
    if scale.strides.column > 1 or (tokens and matmul.m > 1 and tokens.strides.row != 1):
        return "a scale is not contiguous"
    return None


def _why_not_tree(fusion: Fusion) -> str | None:
    nodes, inputs, stores = fusion.nodes, fusion.inputs, fusion.stores
    if {node for node in nodes if node.is_product} != {*fusion.products}:
        return "the epilogue does not read the product of each weight"
    for what, count, most in (
        ("operations", sum(bool(node.args) for node in nodes), MOST_OPERATIONS),
        ("extras", len(inputs), MOST_EXTRAS),
        ("products", len(fusion.products), MOST_PRODUCTS),
        ("outputs", len(stores), MOST_OUTPUTS),
    ):
        if count > most:
            return f"the epilogue has more than {most} {what}"
    casts = [node.value for node in nodes if node.op == "cast"]
    for dtype in (
        *casts,
        *(x.dtype for x in stores),
        *(x.dtype for x in inputs if x.dtype not in _INTEGERS),
    ):
        if dtype not in FLOAT_DTYPES:
            return f"an epilogue takes no {getattr(dtype, 'value', dtype)}"
    for node in nodes:
        if node.op == "extra" and node.value not in range(len(inputs)):
            return f"the epilogue reads extra {node.value!r}, which is not there"
        if node.op == "constant" and not isinstance(node.value, int | float):
            return f"the constant {node.value!r} is not a real number"
    if any(argument.axis for node in nodes for argument in node.args):
        return "the epilogue goes on after a reduction"
    if any(each.blocks and fusion.matmuls[0].m % each.blocks for each in inputs):
        return "an extra's rows make no equal blocks of the product's"
    if reason := next(filter(None, (_why_not_store(fusion, each) for each in stores)), None):
        return reason
    if any(store.node.op == "constant" for store in stores):
        return "one of the epilogue's outputs is a constant"
    if fusion.widths[0] > 1 and any(each.strides.column > 1 for each in inputs):
        return "an extra's rows are neither contiguous nor constant"
    return None


def _why_not_store(fusion: Fusion, store: Store) -> str | None:
    first, axis = fusion.matmuls[0], store.node.axis
    if axis is not None:
        if axis not in (-1, -2) or first.grouped_along or store.index is not None:
            return "a reduction is along the rows or the columns, with no groups and no scattering"
        if store.node.args[0].op == "constant":
            return "the epilogue reduces a constant"
        if axis == -1 and first.m > 1 and store.strides.row != 1:
            return "a reduction's output is not contiguous"
    if store.node.op == QUANTISE:
        return "the scales of a quantised output are the last output"
    if store.node.op in SOFTMAX:
        found = [(x.node, x.dtype) for x in fusion.stores[-len(SOFTMAX) :]]
        wanted = [(Node(op, store.node.args, -1), DType.FLOAT32) for op in SOFTMAX]
        if found != wanted or store in fusion.stores[: -len(SOFTMAX)]:
            return f"{', '.join(SOFTMAX)} are the last outputs, in float32, and of the same rows"
    if store.index is not None:
        index = dict(enumerate(fusion.inputs)).get(store.index)
        if not index or index.dtype not in _INTEGERS or index.strides.column or index.blocks:
            return "a scattered store needs an input with an integer for each row"
    return None
