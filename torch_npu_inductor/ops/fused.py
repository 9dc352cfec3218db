"""A fused problem in terms of the operators that it stands for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem
from catlass_templates.epilogue_tree import PRODUCT, Node, product, product_index
from catlass_templates.problem import Role
from catlass_templates.products import each_unfused, unfused
from torch_npu_inductor.ops import epilogues
from torch_npu_inductor.ops.operands import Fenced, Operands, Tensors, broadcast, torch_dtype
from torch_npu_inductor.ops.operator import Call, Operand, Operator

SWIGLU = Node("mul", (Node("silu", (PRODUCT,)), product(1)))
_LARGEST_INT8 = 127

Quantiser = Callable[[Tensor], Sequence[Tensor]]


def quantised(a: Tensor) -> Sequence[Tensor]:
    return torch.ops.npu.npu_dynamic_quant(a)


def calls(
    problem: Problem, tensors: Tensors, quantise: Quantiser = quantised
) -> Iterator[tuple[Problem, Tensors]]:
    """Each weight's own matmul. Its `out` is new, unless the weights lie side by side."""
    a, shared, weights = (
        tensors.a,
        dict[Role, Tensor | None](),
        [{Role.WEIGHT: tensors.b, Role.BIAS: tensors.bias}],
    )
    for extra, tensor in zip(problem.extras, tensors.extras, strict=False):
        if extra.role is Role.WEIGHT:
            weights.append({})
        is_own = extra.role in (Role.WEIGHT, Role.BIAS, Role.SCALE)
        (weights[-1] if is_own else shared)[extra.role] = tensor
    if problem.a_dtype:
        a, shared[Role.TOKEN_SCALE] = quantise(a)
    outputs, dtype = tensors.outputs(problem), torch_dtype(problem.rounds_products_to)
    for index, own in enumerate(weights):
        alone, given = unfused(problem, index), {**shared, **own}
        b: Any = own[Role.WEIGHT]
        if problem.is_side_by_side:
            out = outputs[index]
        else:
            out = tensors.out.new_empty((*tensors.out.shape[:-1], b.shape[-1]), dtype=dtype)
        extras: Any = tuple(given[extra.role] for extra in alone.extras)
        yield alone, Tensors(out, a, b, own.get(Role.BIAS), extras)


def apart(problem: Problem, products: Sequence[Tensor]) -> Sequence[Tensor]:
    """What the epilogue's leaves stand for, given each weight's product."""
    return products[0].chunk(2, -1) if problem.merged else products


class FusedOperator(Operator):
    """Its `product` is those of all weights, side by side in one tensor."""

    def __init__(self, operators: dict[str, Operator], name: str) -> None:
        self._operators, self._plain = operators, operators[name]
        super().__init__(name, *self._plain.targets)
        self.has_vendor = self._plain.has_vendor
        self.why_vendor_may_not_win = self._plain.why_vendor_may_not_win

    def read(self, given: dict[str, Any]) -> Call:
        return self._plain.read(given)

    def problem(self, call: Call, out: Operand) -> Problem:
        return self._plain.problem(call, out)

    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        return self._plain.example(m, n, k, dtype, layout, batch)

    def why_not(self, problem: Problem) -> str | None:
        reasons = (self._operators[alone.op].why_not(alone) for alone in each_unfused(problem))
        return next(filter(None, reasons), None)

    def operands(self, problem: Problem, device: torch.device) -> Operands:
        def of_weight(index: int) -> tuple[Operands, dict[Role, Any]]:
            alone = unfused(problem, index)
            made = self._operators[alone.op].operands(alone, device)
            roles = (extra.role for extra in alone.extras)
            extras = dict(zip(roles, made.fenced_extras, strict=True))
            return made, {Role.WEIGHT: made.fenced_b, Role.BIAS: made.fenced_bias, **extras}

        first, own = of_weight(0)
        a, extras, weights = first.fenced_a, [], 1
        if problem.a_dtype:
            a = Fenced(a.tensor.shape, problem.a[1:], problem.a_dtype, device, _LARGEST_INT8)
        sizes = problem.batch, problem.m, problem.outputs[0].n
        for extra in problem.extras:
            if extra.role is Role.WEIGHT:
                (_, own), weights = of_weight(weights), weights + 1
            is_input = extra.role is Role.INPUT
            extras.append(broadcast(sizes, *extra[:2], device) if is_input else own[extra.role])
        rows = first.tensors.out.shape[:-1]
        out, *more = (
            Fenced((*rows, output.n), output.strides[-1 - len(rows) :], output.dtype, device)
            for output in problem.outputs
        )
        inputs = a, first.fenced_b, first.fenced_bias, tuple(extras)
        return Operands(problem, out, *inputs, first.typical_product, tuple(more))

    def compute(self, problem: Problem, tensors: Tensors) -> None:
        products = apart(problem, self._products(problem, tensors))
        for output, tensor in zip(problem.outputs, tensors.outputs(problem), strict=True):
            if output.root.op == "product":
                value = products[product_index(output.root)]
            else:
                value = epilogues.evaluate(output.root, products, tensors.extras)
            if value is not tensor:
                tensor.copy_(value)

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        return torch.cat(self._products(problem, tensors), -1)

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        each = calls(problem, tensors, _quantised_on_host)
        return torch.cat([self._operators[p.op].product_on_host(p, x) for p, x in each], -1)

    def _products(self, problem: Problem, tensors: Tensors) -> list[Tensor]:
        return [self._operators[p.op].product(p, x) for p, x in calls(problem, tensors)]


def _quantised_on_host(a: Tensor) -> tuple[Tensor, Tensor]:
    scale = a.float().abs().amax(-1) / _LARGEST_INT8
    return (a / scale.unsqueeze(-1)).nan_to_num(0).round().to(torch.int8), scale
