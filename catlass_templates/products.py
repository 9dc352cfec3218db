"""Makes fused problems of plain ones, and takes them apart again."""

from collections.abc import Sequence
from dataclasses import replace

from catlass_templates.epilogue_tree import Node, product, walk
from catlass_templates.problem import DType, Extra, Output, Problem, Role, Strides
from catlass_templates.tiling import round_up

_WITH_BIAS = {"mm": "addmm", "bmm": "baddbmm"}
_WITHOUT_BIAS = {with_bias: op for op, with_bias in _WITH_BIAS.items()}


def unfused(problem: Problem, index: int = 0) -> Problem:
    """The matmul with weight number `index` alone, as its operator is called with no fusion."""
    weight, is_int8 = problem.weights[index], problem.dtype is DType.INT8
    tokens = problem.extra(Role.TOKEN_SCALE)
    if problem.a_dtype:
        tokens = Extra(DType.FLOAT32, Strides(0, 1, 0), Role.TOKEN_SCALE)
    extras = problem.extra(Role.GROUP_LIST), weight.scale, tokens
    bias_dtype = weight.bias and weight.bias.dtype
    out = problem.outputs[index if problem.is_side_by_side else 0].strides
    return replace(
        problem,
        op=(_WITH_BIAS if weight.bias else _WITHOUT_BIAS).get(problem.op, problem.op),
        n=weight.n,
        a=Strides(0, problem.k, 1) if problem.a_dtype else problem.a,
        b=weight.strides,
        b_format=weight.format,
        out=Strides(2 * out.batch, 2 * out.row, out.column) if problem.merged else out,
        bias=weight.bias and weight.bias.strides,
        bias_dtype=problem.bias_dtype if index == 0 or bias_dtype == problem.dtype else bias_dtype,
        extras=tuple(extra for extra in extras if extra),
        out_dtype=problem.rounds_products_to if is_int8 else None,
        epilogue=None,
        more_outputs=(),
        merged=False,
        a_dtype=None,
        product_dtype=None,
    )


def each_unfused(problem: Problem) -> list[Problem]:
    return [unfused(problem, index) for index in range(len(problem.weights))]


def tiled_widths(problem: Problem) -> list[int]:
    """The columns of each output that has tiles of its own."""
    outputs = problem.outputs
    return [output.n for output in (outputs if problem.is_side_by_side else outputs[:1])]


def on_the_cube(problem: Problem, tile_n: int = 1) -> Problem:
    """A plain matmul with the same tiles, which also fills a cube core's buffers alike."""
    *others, last = tiled_widths(problem)
    biases = [weight.bias.strides for weight in problem.weights if weight.bias]
    return replace(
        unfused(problem),
        n=sum(round_up(n, tile_n) for n in others) + last,
        bias=biases[0] if biases and problem.dtype is not DType.INT8 else None,
        extras=(),
        out_dtype=None,
        bias_dtype=None,
    )


def with_weights(first: Problem, *others: Problem) -> Problem:
    """`first`, with the weight, bias and scale of each other matmul of the same `a` as extras."""
    extras = list(first.extras)
    for weight in (other.weights[0] for other in others):
        extras.append(Extra(first.dtype, weight.strides, Role.WEIGHT, weight.format))
        extras += filter(None, (weight.bias, weight.scale))
    return replace(first, extras=tuple(extras))


def side_by_side(first: Problem, *others: Problem) -> Problem:
    """Matmuls of the same `a` as one problem, in which each keeps its output."""
    outputs = (other.outputs[0]._replace(root=product(i)) for i, other in enumerate(others, 1))
    return replace(with_weights(first, *others), more_outputs=tuple(outputs))


def with_epilogue(
    problem: Problem, outputs: Sequence[Output], inputs: Sequence[Extra] = ()
) -> Problem:
    """The roots number `inputs` from 0. Outputs half as wide as `b` make it merged."""
    moved: dict[Node, Node] = {}
    for node in walk(output.root for output in outputs):
        value = int(node.value or 0) + len(problem.extras) if node.op == "extra" else node.value
        moved[node] = Node(node.op, tuple(moved[argument] for argument in node.args), value)
    first, *others = (output._replace(root=moved[output.root]) for output in outputs)
    is_int8, rounded = problem.dtype is DType.INT8, problem.rounds_products_to
    return replace(
        problem,
        epilogue=first.root,
        out=first.strides,
        out_dtype=None if first.dtype is problem.dtype else first.dtype,
        product_dtype=rounded if is_int8 and first.dtype is not rounded else None,
        extras=(*problem.extras, *inputs),
        more_outputs=tuple(others),
        merged=first.n != problem.n,
    )


def quantising(problem: Problem, dtype: DType, strides: Strides) -> Problem:
    """An int8 matmul with the npu_dynamic_quant before it. Apply it before any epilogue."""
    extras = tuple(extra for extra in problem.extras if extra.role is not Role.TOKEN_SCALE)
    return replace(problem, a=strides, a_dtype=dtype, extras=extras)
