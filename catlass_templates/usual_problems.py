"""The names of the vendor's quantised and grouped operators, and their usual calls."""

from dataclasses import replace

from catlass_templates.epilogue_tree import SWIGLU, Node
from catlass_templates.graph.fusion import Fusion, Store
from catlass_templates.graph.operations import QUANTISE
from catlass_templates.problem import DType, Extra, Problem, Role, Strides
from catlass_templates.tiling import MX_PAIR_DEPTH, ceil_div

QUANT_MATMUL, GROUPED_MATMUL, GROUPED_MM = "npu_quant_matmul", "npu_grouped_matmul", "_grouped_mm"
MX_MATMUL, GROUPED_MX_MATMUL = f"{QUANT_MATMUL}.mx", f"{GROUPED_MATMUL}.mx"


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
        problem = replace(problem, extras=(listed,))
        scales = (Extra(DType.BFLOAT16, Strides(n, 0, 1), Role.SCALE),)
        if layout[0] == "T":
            problem = replace(problem, grouped_along="k", out=out._replace(batch=m * n))
        else:
            problem = replace(problem, grouped_along="m", b=b._replace(batch=k * n))
    if dtype is not DType.INT8:
        return problem
    extras = *problem.extras, *scales, Extra(DType.FLOAT32, Strides(0, 1, 0), Role.TOKEN_SCALE)
    return replace(problem, extras=extras, out_dtype=DType.BFLOAT16)


def mx_problem(
    op: str, m: int, n: int, k: int, dtype: DType, layout: str = "NT", groups: int = 1
) -> Problem:
    """The usual call on unpadded operands: scales held as uint8, and a bfloat16 output."""
    problem, pairs = Problem.dense(m, n, k, dtype, layout, op, groups), ceil_div(k, MX_PAIR_DEPTH)
    of_b = Strides(0, 1, pairs) if layout[1] == "T" else Strides(0, n, 1)
    of_a = Extra(DType.UINT8, Strides(0, pairs, 1), Role.TOKEN_SCALE)
    extras: tuple[Extra, ...] = ()
    if op == GROUPED_MX_MATMUL:
        problem = replace(problem, grouped_along="m", b=problem.b._replace(batch=k * n))
        extras = (Extra(DType.INT64, Strides(0, 0, 1), Role.GROUP_LIST),)
        of_b = of_b._replace(batch=pairs * n)
    extras = *extras, Extra(DType.UINT8, of_b, Role.SCALE), of_a
    return replace(problem, extras=extras, out_dtype=DType.BFLOAT16)


def gated_experts(matmul: Problem) -> Fusion:
    """SwiGLU of an 8-bit grouped matmul's halves, in float32, quantised as its rows are."""
    n, node = matmul.n // 2, Node(QUANTISE, (SWIGLU,), -1)
    if matmul.dtype is DType.INT8:
        dtype, scales = DType.INT8, Store(node, DType.FLOAT32, Strides(0, 1, 0))
    else:
        pairs = Strides(0, n // MX_PAIR_DEPTH, 0)
        dtype, scales = DType.FLOAT8_E4M3FN, Store(node, DType.FLOAT8_E8M0FNU, pairs)
    values = Store(SWIGLU, dtype, Strides(0, n, 1))
    return Fusion((replace(matmul, out_dtype=DType.FLOAT32),), (values, scales))
