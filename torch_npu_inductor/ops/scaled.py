"""What int8 and grouped operators share: scales, group lists, and operands to tune them on."""

import math
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem, Strides
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.problem import Extra, Role
from catlass_templates.usual_problems import dense_problem
from torch_npu_inductor.ops.operands import Fenced, Operands, fenced_b, torch_dtype
from torch_npu_inductor.ops.operator import Call, Operand, Operator

_INT8_BOUND = 128
LONGEST_LINE = 65535
# How npu_trans_quant_param encodes a scale: the top 19 bits of its float, and a flag.
_SCALE_BITS, _SCALE_FLAG = 0xFFFFE000, 1 << 46


def why_not_without(given: dict[str, Any], *names: str) -> str | None:
    return next((f"the kernels take no {name}" for name in names if given.get(name)), None)


def line_rule(call: Call) -> dict[str, bool]:
    """For `first_broken`. The vendor's quantised and grouped matmuls all have it."""
    lines = (x.shape[-2 if x.is_transposed else -1] for x in (call.a, call.b))
    return {f"a contiguous axis has {LONGEST_LINE:,} elements at most": max(lines) <= LONGEST_LINE}


def dtype_of(operand: Operand | None) -> torch.dtype | None:
    return operand.dtype if operand else None


class ScaledOperator(Operator):
    def problem(self, call: Call, out: Operand) -> Problem:
        def matrices(x: Operand) -> Strides:
            return Strides(x.strides[0] * (x.rank == 3 and x.shape[0] > 1), *x.strides[-2:])

        def rows(x: Operand) -> Strides:
            """Of one row for all matrices, or one for each."""
            several = x.rank > 1 and x.shape[0] > 1
            return Strides(x.strides[0] * several, 0, x.strides[-1] * (x.shape[-1] > 1))

        def extra(role: Role, x: Operand) -> Extra:
            strides = Strides(0, x.strides[0], 0) if role is Role.TOKEN_SCALE else rows(x)
            return Extra(x.element, strides, role)

        (m, n, k, groups), dtype, bias = call.sizes, call.a.element, call.bias
        grouped = Role.GROUP_LIST in call.extras
        return Problem(
            *(self.name, m, n, k, dtype, matrices(call.a), matrices(call.b), matrices(out)),
            batch=groups if grouped else math.prod(out.shape[:-2]),
            bias=rows(bias) if bias else None,
            extras=tuple(extra(*pair) for pair in call.extras.items()),
            out_dtype=None if out.element is dtype else out.element,
            bias_dtype=None if bias is None or bias.element is dtype else bias.element,
            grouped_along=None if not grouped else "k" if call.b.rank == 2 else "m",
            lists_sizes=call.lists_sizes,
        )

    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        return dense_problem(self.name, m, n, k, dtype, layout, batch)

    def operands(self, problem: Problem, device: torch.device) -> Operands:
        """Scaled so that the product and the bias are both near 1."""
        m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
        along, quantised = problem.grouped_along, problem.dtype is DType.INT8
        depth = max(k / batch, 1) if along == "k" else k
        bound = _INT8_BOUND if quantised else math.sqrt(3 / math.sqrt(depth))
        typical_sum = bound**2 / 3 * math.sqrt(depth)

        def matrices(
            rows: int, columns: int, at: Strides, dtype: DType, axes: int, kind: Any = Fenced
        ) -> Any:
            return kind((batch, rows, columns)[-axes:], at[-axes:], dtype, device, bound)

        def row(dtype: DType, strides: Strides, bound: float, length: int = n) -> Fenced:
            kind, step = _EncodedScale if dtype is DType.INT64 else Fenced, strides.column or 1
            if along:
                return kind((batch, length), (strides.batch, step), dtype, device, bound)
            if strides.batch:
                return kind((batch, 1, length), (strides.batch, n, step), dtype, device, bound)
            return kind((length,), (step,), dtype, device, bound)

        extras: list[Fenced] = [GroupList(problem, device)] if along else []
        if quantised:
            (dtype, strides, *_), *for_tokens = problem.extras[bool(along) :]
            extras.append(row(dtype, strides, 3**0.5 / typical_sum, n if strides.column else 1))
            extras += [Fenced((m,), (x.strides.row,), x.dtype, device, 3**0.5) for x in for_tokens]
        bias_dtype = problem.bias_dtype or problem.dtype
        bias_bound = typical_sum if bias_dtype is DType.INT32 else 1.0
        out_dtype = problem.out_dtype or problem.dtype
        return Operands(
            problem,
            matrices(m, n, problem.out, out_dtype, 2 + (along == "k" or problem.out.batch > 0)),
            matrices(m, k, problem.a, problem.dtype, 2 + (not along and batch > 1)),
            matrices(
                k,
                n,
                problem.b,
                problem.dtype,
                2 + (along == "m" or problem.b.batch > 0),
                fenced_b(problem),
            ),
            problem.bias and row(bias_dtype, problem.bias, bias_bound),
            tuple(extras),
        )


def scaled_product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, scale: Any = 1, tokens: Tensor | None = None
) -> Tensor:
    if isinstance(scale, Tensor) and scale.dtype == torch.int64:
        scale = scale.to(torch.int32).view(torch.float32)
    scale = scale if tokens is None else scale * tokens.unsqueeze(-1)
    product = a.float() @ b.float() * scale
    if bias is None:
        return product
    return product + (bias if bias.is_floating_point() else bias.float() * scale)


class _EncodedScale(Fenced):
    def fill(self, generator: torch.Generator) -> None:
        self.poison()
        values = torch.empty_like(self.tensor, dtype=torch.float32)
        bits = values.uniform_(-self.scale, self.scale, generator=generator).view(torch.int32)
        self.tensor.copy_(bits.cpu().long() & _SCALE_BITS | _SCALE_FLAG)


class GroupList(Fenced):
    """It has its values from the start, since they decide the time even if nothing is verified."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        dtype, strides, *_ = problem.extras[0]
        super().__init__((problem.batch,), (strides.column or 1,), dtype, device)
        length = problem.k if problem.grouped_along == "k" else problem.m
        sizes = torch.tensor(typical_group_sizes(length, problem.batch))
        self._values = (sizes if problem.lists_sizes else sizes.cumsum(0)).to(torch_dtype(dtype))
        self.fill()

    def fill(self, generator: torch.Generator | None = None) -> None:
        self.poison()
        self.tensor.copy_(self._values)
