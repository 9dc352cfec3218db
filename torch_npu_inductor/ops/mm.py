"""ATen's mm, addmm, bmm and baddbmm."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem, Strides
from catlass_templates.problem import FLOAT_DTYPES
from torch_npu_inductor.ops.operands import (
    Fenced,
    Operands,
    Tensors,
    broadcast,
    dtype_name,
    fenced_b,
)
from torch_npu_inductor.ops.operator import Call, Operand, Operator, first_broken

aten = torch.ops.aten


def strides_of(operand: Operand) -> Strides:
    return Strides(*(0, 0, 0, *operand.strides)[-3:])


def broadcast_strides_of(operand: Operand) -> Strides:
    """Its strides when it is broadcast to a batch of matrices."""
    steps = zip(strides_of(operand), (1, 1, 1, *operand.shape)[-3:], strict=True)
    return Strides(*(step * (length > 1) for step, length in steps))


class Matmul(Operator):
    dtypes: tuple[DType, ...] = FLOAT_DTYPES

    def __init__(self, name: str, *targets: Any) -> None:
        super().__init__(name, *targets)
        self._has_bias = self.reported_as in ("addmm", "baddbmm")
        self._rank = 3 if self.reported_as in ("bmm", "baddbmm") else 2

    def read(self, given: dict[str, Any]) -> Call:
        *bias, a, b = list(given.values())[: 2 + self._has_bias]
        call = Call(a, b, bias[0] if bias else None, batch=math.prod(a.shape[:-2]))
        call.alpha, call.beta = given.get("alpha", 1), given.get("beta", 1)
        if dtype_name(b.dtype) not in self.dtypes:
            call.why_not = f"there are no CATLASS kernels for {dtype_name(b.dtype)}"
        elif bias and bias[0].dtype not in (b.dtype, given.get("out_dtype")):
            call.why_not = "its bias differs in dtype"
        return call

    def broken_rule(self, call: Call, out: Operand) -> str | None:
        m, n, _, batch = call.sizes
        product, bias = (batch, m, n)[-self._rank :], call.bias.shape if call.bias else ()
        pairs = zip(reversed(bias), reversed(product), strict=False)
        fits = len(bias) <= self._rank and all(size in (1, wanted) for size, wanted in pairs)
        wider = torch.float32 if call.a.dtype.is_floating_point else torch.int32
        return first_broken(
            {
                "a bias is broadcast to the product's shape": fits,
                "the result has the operands' dtype, or their sums'": out.dtype
                in (call.a.dtype, wider),
            }
        )

    def problem(self, call: Call, out: Operand) -> Problem:
        (m, n, k, batch), dtype, bias = call.sizes, call.a.element, call.bias
        return Problem(
            *(self.name, m, n, k, dtype, strides_of(call.a), strides_of(call.b), strides_of(out)),
            batch=batch,
            bias=broadcast_strides_of(bias) if bias else None,
            alpha=float(call.alpha),
            beta=float(call.beta),
            out_dtype=None if out.element is dtype else out.element,
            bias_dtype=None if bias is None or bias.element is dtype else bias.element,
        )

    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        plain = Problem.dense(m, n, k, dtype, layout, self.reported_as, batch)
        return dataclasses.replace(plain, op=self.name)

    def why_not(self, problem: Problem) -> str | None:
        if problem.dtype not in self.dtypes:
            return f"{self.name} does not take {problem.dtype.value}"
        if problem.batch > 1 and self._rank == 2:
            return f"{self.name} has no batch, but batch is {problem.batch}"
        if (problem.bias is not None) != self._has_bias:
            return f"{self.name} takes {'a' if self._has_bias else 'no'} bias"
        usual = self.example(1, 1, 1, problem.dtype, "NN", 1)
        if problem.out_dtype not in (None, usual.out_dtype):
            return f"{self.name} does not give or take those dtypes"
        if problem.grouped_along or problem.extras:
            return f"{self.name} takes no groups and no scales"
        return None

    def operands(self, problem: Problem, device: torch.device) -> Operands:
        """Scaled so that the product, the bias and the extras are all near 1.

        None can then hide in another's rounding, and no activation saturates.
        """
        m, n, k, rank = problem.m, problem.n, problem.k, self._rank
        bound = 128 if problem.dtype is DType.INT8 else math.sqrt(3 / math.sqrt(k))

        def matrix(rows: int, columns: int, at: Strides, dtype: DType, kind: Any = Fenced) -> Any:
            return kind((problem.batch, rows, columns)[-rank:], at[-rank:], dtype, device, bound)

        bias_dtype = problem.bias_dtype or problem.dtype
        return Operands(
            problem,
            matrix(m, n, problem.out, problem.out_dtype or problem.dtype),
            matrix(m, k, problem.a, problem.dtype),
            matrix(k, n, problem.b, problem.dtype, fenced_b(problem)),
            problem.bias and broadcast((problem.batch, m, n), bias_dtype, problem.bias, device),
            (),
            math.hypot(problem.alpha, 0.0 if problem.bias is None else problem.beta / 2),
        )

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        function = getattr(torch, self.reported_as)
        return function(*tensors.aten_inputs, **self._scalars(problem), out=tensors.out)

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        inputs = map(Tensor.double, tensors.aten_inputs)
        exact = getattr(torch, self.reported_as)(*inputs, **self._scalars(problem))
        return exact.to(tensors.out.dtype)

    def _scalars(self, problem: Problem) -> dict[str, float]:
        return {"alpha": problem.alpha, "beta": problem.beta} if self._has_bias else {}


OPERATORS = [Matmul(op, getattr(aten, op).default) for op in ("mm", "addmm", "bmm", "baddbmm")]
