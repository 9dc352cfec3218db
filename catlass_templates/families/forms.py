"""The kernels of csrc/kernels/fusion/form_matmul.h: several weights, int8 and groups."""

import functools

from catlass_templates.epilogue_steps import FIRST_CONSTANT, Program
from catlass_templates.epilogue_tree import (
    MOST_EXTRAS,
    MOST_OPERATIONS,
    MOST_OUTPUTS,
    MOST_PRODUCTS,
    product,
    walk,
)
from catlass_templates.operands import is_transposed, needs_epilogue, why_not_operands
from catlass_templates.problem import FLOAT_DTYPES, DType, Format, Problem, Role
from catlass_templates.products import each_unfused
from catlass_templates.template import KernelSource

MOST_WEIGHTS = 4
MOST_OPERANDS = 11  # Extras and further outputs. Quantising takes two.
MOST_QUANTISED_K = 49152
_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_PANEL_BYTES = 32
_SOURCE = """\
#include "kernels/fusion/{header}"

namespace npu_inductor::fusion {{
using Operands = Form<{form}>;
using Kernel = {kernel};
}}

NPU_INDUCTOR_EXPORT(npu_inductor::fusion::Kernel)
"""


def needs_form(problem: Problem) -> bool:
    """Whether only these kernels can take it."""
    several = problem.products > 1
    return (
        several or problem.dtype is DType.INT8 or bool(problem.grouped_along and problem.epilogue)
    )


def form_source(name: str, tiling: tuple[int, ...], problem: Problem) -> KernelSource:
    parameters = [*tiling, *[0] * (FIRST_CONSTANT - len(tiling))]
    parameters += [problem.lists_sizes] * bool(problem.grouped_along)
    header, form = "quantising_matmul.h" if problem.a_dtype else "form_matmul.h", _form(problem)
    if _is_direct(problem):
        text = _SOURCE.format(header=header, form=form, kernel="DirectMatmul<Operands>")
        return KernelSource(name, text, "cube", (), tuple(parameters))
    program = Program(problem, on_cube=True, has_form=True, first_constant=len(parameters))
    kernel = f"{'Quantising' if problem.a_dtype else 'Tree'}Matmul<Operands, {program.driver}>"
    text = _SOURCE.format(header=header, form=form, kernel=kernel)
    return KernelSource(name, text, "mixed", (), (*parameters, *program.constants))


def _is_direct(problem: Problem) -> bool:
    if problem.dtype is DType.INT8:
        return problem.out_dtype is DType.INT32
    return problem.is_side_by_side


def _form(problem: Problem) -> str:
    dtypes = problem.a_dtype or problem.dtype, problem.rounds_products_to, problem.outputs[0].dtype
    weights = "Merged" if problem.merged else "SideBySide" if problem.is_side_by_side else "Joined"
    extras = []
    for extra in problem.extras:
        role = extra.role.value.title().replace(" ", "")
        is_typed = extra.role in (Role.INPUT, Role.WEIGHT)
        extras.append(f"Is<Role::k{role}{f', {extra.dtype.cpp_name}' * is_typed}>")
    if [extra.role for extra in problem.extras][-1:] == [Role.SCALE] and not problem.is_fused:
        extras.append("Is<Role::kTokenScale>")  # It may be absent, so both forms share a binary.
    extras += [f"Is<Role::kOutput, {output.dtype.cpp_name}>" for output in problem.more_outputs]
    head = ", ".join([*(dtype.cpp_name for dtype in dtypes), f"Weights::k{weights}"])
    return head + "".join(f",\n    {extra}" for extra in extras)


@functools.lru_cache(maxsize=1)  # Each of hundreds of configs asks the same of one problem.
def why_not_form(problem: Problem) -> str | None:
    """Why no tiling helps, or None. The kernels check the same at launch."""
    if problem.alpha != 1 or problem.beta != 1:
        return "kernels for int8, groups or several weights take no alpha or beta"
    if problem.grouped_along == "k":
        return "groups along k take no int8 and no epilogue"
    if problem.grouped_along and problem.extras[0].role is not Role.GROUP_LIST:
        return "the group list is not the first extra"
    if len(problem.extras) + len(problem.more_outputs) + 2 * bool(problem.a_dtype) > MOST_OPERANDS:
        return f"it has more than {MOST_OPERANDS} extras and further outputs"
    if reason := _why_not_weights(problem) or _why_not_quantising(problem):
        return reason
    for alone in each_unfused(problem):
        if reason := why_not_operands(alone) or _why_not_rows(alone):
            return reason
    return None if _is_direct(problem) or problem.is_side_by_side else why_not_epilogue(problem)


def why_not_epilogue(problem: Problem) -> str | None:
    outputs = problem.outputs
    nodes = walk(output.root for output in outputs)
    inputs = {i: extra for i, extra in enumerate(problem.extras) if extra.role is Role.INPUT}
    if {node for node in nodes if node.op == "product"} != {*map(product, range(problem.products))}:
        return "the epilogue does not read the product of each weight"
    for what, count, most in (
        ("operations", sum(bool(node.args) for node in nodes), MOST_OPERATIONS),
        ("extras", len(inputs), MOST_EXTRAS),
        ("products", problem.products, MOST_PRODUCTS),
        ("outputs", len(outputs), MOST_OUTPUTS),
    ):
        if count > most:
            return f"the epilogue has more than {most} {what}"
    casts = [node.value for node in nodes if node.op == "cast"]
    for dtype in (*casts, *(x.dtype for x in outputs), *(x.dtype for x in inputs.values())):
        if dtype not in FLOAT_DTYPES:
            return f"an epilogue takes no {getattr(dtype, 'value', dtype)}"
    for node in nodes:
        if node.op == "extra" and node.value not in inputs:
            return f"the epilogue reads extra {node.value!r}, which is not there"
        if node.op == "constant" and not isinstance(node.value, int | float):
            return f"the constant {node.value!r} is not a real number"
    if any(output.n != outputs[0].n or output.root.op == "constant" for output in outputs):
        return "the epilogue's outputs differ in width, or one is a constant"
    if outputs[0].n > 1 and any(extra.strides.column > 1 for extra in inputs.values()):
        return "an extra's rows are neither contiguous nor constant"
    return None


def _why_not_weights(problem: Problem) -> str | None:
    weights, outputs = problem.weights, problem.outputs
    if len(weights) > MOST_WEIGHTS:
        return f"it has more than {MOST_WEIGHTS} weights"
    if any(x.dtype != problem.dtype for x in problem.extras if x.role is Role.WEIGHT):
        return "the weights differ in dtype"
    if problem.is_side_by_side:
        if problem.grouped_along or problem.merged or len(outputs) != len(weights):
            return "only whole weights with no groups can lie side by side, each with an output"
        if {output.dtype for output in outputs} != {problem.rounds_products_to}:
            return "outputs that lie side by side must have the dtype of their products"
    if problem.merged:
        panel = _PANEL_BYTES // problem.dtype.itemsize if problem.b_format != Format.ND else 1
        if len(weights) > 1 or problem.n % (2 * panel):
            return "the halves of b are unequal, or meet within a fractal"
    return None


def _why_not_quantising(problem: Problem) -> str | None:
    if not problem.a_dtype:
        return None
    if problem.a_dtype not in _HALVES or problem.dtype is not DType.INT8:
        return "only float16 and bfloat16 are quantised, and only to int8"
    if problem.batch > 1 or problem.extra(Role.TOKEN_SCALE) or _is_direct(problem):
        return "quantising takes no batch, groups, further scales for tokens or int32 output"
    if problem.k > MOST_QUANTISED_K or (problem.k > 1 and problem.a.column != 1):
        return f"only contiguous rows of up to {MOST_QUANTISED_K} elements are quantised"
    return None


def _why_not_rows(alone: Problem) -> str | None:
    """Of one weight's bias and scales."""
    if alone.bias and alone.n > 1 and alone.bias.column != 1:
        return "the bias is not contiguous"
    if alone.dtype is not DType.INT8:
        if needs_epilogue(alone):
            return "with several weights or groups, a bias must be one row"
        other_dtype = alone.bias and alone.bias_dtype not in (None, alone.dtype)
        return "the bias's dtype is not that of the operands" if other_dtype else None
    scale, tokens = alone.extra(Role.SCALE), alone.extra(Role.TOKEN_SCALE)
    if not scale or alone.out_dtype not in (*_HALVES, DType.INT32):
        return "an int8 product needs a scale, and a float16, bfloat16 or int32 output"
    if alone.out_dtype is DType.INT32:
        return _why_not_sums(alone)
    if scale.strides.column > 1 or (tokens and alone.m > 1 and tokens.strides.row != 1):
        return "a scale is not contiguous"
    return None


def _why_not_sums(alone: Problem) -> str | None:
    if alone.bias or alone.grouped_along or alone.extra(Role.TOKEN_SCALE):
        return "an int32 output takes no bias, groups or scales for tokens"
    rows = alone.m if is_transposed(alone.a, alone.k) else 0
    columns = 0 if is_transposed(alone.b, alone.n) else alone.n
    if rows % _PANEL_BYTES or columns % _PANEL_BYTES:
        return "an int32 output needs whole fractals of 32 by 32"
    return None
