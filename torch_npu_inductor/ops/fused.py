"""A fusion in terms of the operators that it stands for."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from catlass_templates import Problem
from catlass_templates.graph.fusion import Fusion
from catlass_templates.problem import Role
from torch_npu_inductor.ops import epilogues, prologues
from torch_npu_inductor.ops.operands import Fenced, Operands, Tensors, broadcast, torch_dtype
from torch_npu_inductor.ops.operator import Operator


def calls(
    fusion: Fusion, tensors: Tensors, made: Sequence[Tensor] = ()
) -> Iterator[tuple[Problem, Tensors]]:
    """Each matmul by itself. Its `out` is new, unless the weights lie side by side.

    `made` is what the prologue has made, if that has run.
    """
    values, rows = tensors.in_order, (*tensors.out.shape[:-2], tensors.a.shape[-2])
    made = made or (prologues.made(fusion, tensors) if fusion.prologue else ())
    for number, matmul in enumerate(fusion.matmuls):
        own = fusion.of_matmul(number, values)
        own |= zip((Role.A, Role.TOKEN_SCALE), made, strict=False)
        if fusion.is_side_by_side:
            out = fusion.with_role(Role.OUTPUT, values)[number]
        else:
            shape = *rows, own[Role.WEIGHT].shape[-1]
            out = tensors.out.new_empty(shape, dtype=torch_dtype(matmul.product_dtype))
        yield matmul, Tensors.of(matmul, Fusion.of(matmul).in_order([own], (), [out]))


def term_calls(fusion: Fusion, tensors: Tensors) -> Iterator[tuple[Problem, Tensors]]:
    """Each term by itself, with a new `out`."""
    for number, term in enumerate(fusion.terms):
        if term:
            own = fusion.of_matmul(number, tensors.in_order)
            left, right = own[Role.LEFT_FACTOR], own[Role.RIGHT_FACTOR]
            yield term, Tensors(left.new_empty(left.shape[0], right.shape[1]), left, right)


def with_terms(fusion: Fusion, results: Sequence[Tensor]) -> list[Tensor]:
    """Each product with its term, given the results of `calls` and then of `term_calls`."""
    products, terms = list(results[: len(fusion.matmuls)]), iter(results[len(fusion.matmuls) :])
    for number, term in enumerate(fusion.terms):
        if term:
            products[number] = (products[number] + next(terms)).to(products[number].dtype)
    return products


def unfused(fusion: Fusion, *tensors: Tensor) -> list[Tensor]:
    """Its outputs as a model would compute them, given its parts' results and then its inputs."""
    parts = len(fusion.parts)
    return epilogues.unfused(fusion, *with_terms(fusion, tensors[:parts]), *tensors[parts:])


class FusedOperator:
    """It has what the tuner needs of an `Operator`. Its `product` is all of them, side by side."""

    def __init__(self, operators: dict[str, Operator], name: str) -> None:
        self._operators, first = operators, operators[name]
        self.has_vendor, self.why_vendor_may_not_win = (
            first.has_vendor,
            first.why_vendor_may_not_win,
        )
        self.reported_as, self.vendor_name = first.reported_as, first.vendor_name

    def why_not(self, fusion: Fusion) -> str | None:
        for matmul in fusion.parts:
            operator = self._operators.get(matmul.op)
            if reason := operator.why_not(matmul) if operator else f"there is no {matmul.op!r}":
                return reason
        return None

    def operands(self, fusion: Fusion, device: torch.device) -> Operands:
        matmuls = list[dict[Role, Any]]()
        for matmul in reversed(fusion.matmuls):
            made = self._operators[matmul.op].operands(matmul, device)
            matmuls.insert(0, Fusion.of(matmul).of_matmul(0, made.fenced))
        for own, term in zip(matmuls, fusion.terms, strict=False):
            if term:  # Half the product's size, so that they seldom cancel.
                bound = math.sqrt(1.5 / math.sqrt(term.k))
                left, right = (term.m, term.k), (term.k, term.n)
                own[Role.LEFT_FACTOR] = Fenced(left, term.a[1:], term.dtype, device, bound)
                own[Role.RIGHT_FACTOR] = Fenced(right, term.b[1:], term.dtype, device, bound)
        sums = []
        if rows := fusion.prologue:
            shape, first = tuple(made.tensors.a.shape), matmuls[0]
            bound = prologues.sample_bound(fusion) if fusion.quantises else first[Role.A].scale
            first[Role.A] = Fenced(shape, rows.strides[1:], rows.dtype, device, bound)
            if fusion.norm:
                first[Role.NORM_WEIGHT] = Fenced(shape[-1:], (1,), rows.dtype, device, bound)
            if fusion.stores_sum:
                dense = shape, (shape[-1], 1), rows.dtype, device, bound
                first[Role.RESIDUAL], sums = Fenced(*dense), [Fenced(*dense)]
        batch, sizes = made.tensors.out.shape[:-2], (matmul.batch, matmul.m, fusion.widths[0])
        inputs = [
            broadcast((sizes[0], x.blocks or matmul.m, sizes[2]), x.dtype, x.strides, device)
            for x in fusion.inputs
        ]
        for store in fusion.stores:
            if store.index is not None:
                inputs[store.index].rows_to_pick = store.rows
        outputs = [
            Fenced((*batch, *fusion.shape_of(x)), x.strides[-2 - len(batch) :], x.dtype, device)
            for x in fusion.stores
        ]
        fenced: Any = Tensors.of(fusion, fusion.in_order(matmuls, inputs, outputs + sums))
        typical = made.typical_product + 0.5 * bool(fusion.terms)
        return Operands(fusion, *fenced, typical_product=typical)  # type: ignore[misc]

    def compute(self, fusion: Fusion, tensors: Tensors) -> None:
        values = tensors.in_order
        inputs = fusion.with_role(Role.INPUT, values)
        leaves = epilogues.leaves(fusion, self._products(fusion, tensors), inputs)
        for store, tensor in zip(fusion.stores, fusion.with_role(Role.OUTPUT, values), strict=True):
            node = store.node
            value = leaves[node] if node in leaves else epilogues.evaluate(node, leaves)
            if value is not tensor:
                epilogues.write(store, value, tensor, inputs)
        for tensor in fusion.with_role(Role.SUM, values):
            tensor.copy_(prologues.sum_of(fusion, tensors))

    def product(self, fusion: Fusion, tensors: Tensors) -> Tensor:
        return torch.cat(self._products(fusion, tensors), -1)

    def product_on_host(self, fusion: Fusion, tensors: Tensors) -> Tensor:
        each = *calls(fusion, tensors), *term_calls(fusion, tensors)
        results = [self._operators[p.op].product_on_host(p, x) for p, x in each]
        return torch.cat(with_terms(fusion, results), -1)

    def _products(self, fusion: Fusion, tensors: Tensors) -> list[Tensor]:
        each = *calls(fusion, tensors), *term_calls(fusion, tensors)
        return with_terms(fusion, [self._operators[p.op].product(p, x) for p, x in each])
