"""What a problem's strides mean to a kernel. csrc/kernels/operands.h checks the same at launch."""

from catlass_templates.chips import ATLAS_A2, Architecture
from catlass_templates.problem import Problem, Strides

SIZE_LIMIT = 2**31
ROW_STRIDE_LIMIT = 2**30


def is_transposed(strides: Strides, columns: int) -> bool:
    """Whether copies must run down the operand's columns."""
    return strides.column != 1 if columns > 1 else strides.row == 1


def is_too_wide(stride: int, itemsize: int, arch: Architecture) -> bool:
    """Whether lines that far apart take an instruction each to load. It can count in words."""
    units = stride if stride * itemsize % 4 else stride * itemsize // 4
    return units >= (2**16 if arch == ATLAS_A2 else 2**32)


def adds_bias(problem: Problem) -> bool:
    return problem.bias is not None and problem.beta != 0


def why_not_operands(problem: Problem) -> str | None:
    """Why no kernel takes these sizes and strides, or None."""
    m, n, k = problem.m, problem.n, problem.k
    if k == 0:
        return "k is 0"
    if 0 in (problem.batch, m, n):
        return "the output is empty"
    if max(problem.batch, m, n, k) >= SIZE_LIMIT:
        return "a size is 2^31 or more"
    for name, strides, rows, columns in (("a", problem.a, m, k), ("b", problem.b, k, n)):
        if 1 not in (rows, columns, strides.row, strides.column):
            return f"{name} has no unit stride"
    if n > 1 and problem.out.column != 1:
        return "the output's rows are not contiguous"
    if m > 1 and problem.out.row >= ROW_STRIDE_LIMIT:
        return "the output's row stride is 2^30 or more"
    return None


def needs_epilogue(problem: Problem) -> bool:
    """Whether it takes the vector cores. The cube cores can only add one contiguous row."""
    if problem.bias is None or problem.beta == 0:
        return problem.alpha != 1
    one_row = problem.m == 1 or problem.bias.row == 0
    contiguous = problem.n == 1 or problem.bias.column == 1
    return not (problem.alpha == problem.beta == 1 and one_row and contiguous)
