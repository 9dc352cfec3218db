"""Checks what a kernel wrote against the vendor's result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Fusion, Store
from catlass_templates.problem import Role
from torch_npu_inductor.ops import epilogues, operator_for, prologues
from torch_npu_inductor.ops.operands import Operands, poison_of, torch_dtype

_ELEMENTS_AT_ONCE = 1 << 22


class Reference:
    """What the outputs must be, given the vendor's `product` of the same operands.

    It works in slices of rows, so that float32 copies of a large output fit on the device.
    """

    def __init__(self, operands: Operands, product: Tensor) -> None:
        self._operands, self._fusion = operands, Fusion.of(operands.problem)
        fusion = self._fusion
        rows = max(1, _ELEMENTS_AT_ONCE * product.shape[-2] // product.numel())
        products = product.split([matmul.n for matmul in fusion.matmuls], -1)
        inputs = self._inputs = fusion.with_role(Role.INPUT, operands.tensors.in_order)
        leaves = epilogues.leaves(fusion, products, inputs)
        shape = leaves[fusion.products[0]].shape
        whole = (x if node.is_product else x.expand(shape) for node, x in leaves.items())
        sliced = (x.split(rows, -2) for x in whole)
        self._slices = [dict(zip(leaves, each, strict=True)) for each in zip(*sliced, strict=True)]
        self._after_epilogue = {
            store: list(self._apply_epilogue(store))
            for store in fusion.stores
            if fusion.operations or fusion.prologue
        }

    def fault(self) -> str | None:
        """What is wrong after a launch into poisoned outputs, if anything. It poisons them anew."""
        operands, faults = self._operands, []
        for store, fenced in zip_longest(self._fusion.stores, operands.fenced_outputs):
            out = fenced.tensor
            faults.append(self._compare(store, out) if store else self._compare_sum(out))
            storage, poison = fenced.storage, poison_of(fenced.storage)
            fenced.tensor.view(storage.dtype).fill_(poison)
            written = ~storage.isnan() if storage.is_floating_point() else storage != poison
            if stray := int(written.sum()):
                return f"it wrote {stray} elements outside its output"
        if not operands.inputs_are_intact():
            return "it wrote to its inputs"
        return next(filter(None, faults), None)

    def _allowance(self, product: Tensor) -> Tensor:
        first = self._fusion.matmuls[0]
        tolerance = operator_for(first).tolerance(first, product.dtype)
        return (_widened(product).abs() + self._operands.typical_product) * tolerance

    def _apply_epilogue(self, store: Store) -> Iterator[tuple[Tensor, Tensor]]:
        limits = torch.finfo(torch_dtype(store.dtype))
        node = store.node
        results: Iterable[tuple[Tensor, Tensor]] = (self._evaluated(node, x) for x in self._slices)
        if node.axis == -2:  # Each slice has a share of it.
            values, errors = (torch.cat(each, -2) for each in zip(*results, strict=True))
            whole = epilogues.evaluate(replace(node, args=(PRODUCT,)), {PRODUCT: values})
            results = [(whole, epilogues.reduced_error(node, errors))]
        for value, allowed in results:
            rounding = (value.abs() + limits.tiny) * limits.eps
            yield value.to(torch_dtype(store.dtype)), allowed + rounding

    def _evaluated(self, node: Node, leaves: epilogues.Leaves) -> tuple[Tensor, Tensor]:
        errors = {leaf: self._allowance(x) for leaf, x in leaves.items() if leaf.is_product}
        return epilogues.evaluate(node, leaves), epilogues.error_bound(node, leaves, errors)

    def _compare_sum(self, out: Tensor) -> str | None:
        wrong = int((out != prologues.sum_of(self._fusion, self._operands.tensors)).sum())
        return f"{wrong} of {out.numel()} sums with the residual differ" if wrong else None

    def _compare(self, store: Store, out: Tensor) -> str | None:
        wrong, example, first_row = 0, "", 0
        if store.index is not None:
            places = self._inputs[store.index].reshape(-1).long()
            if not out[..., : max(store.rows - len(places), 0), :].isnan().all():
                return "it wrote to rows that its index does not name"
            out = out.index_select(-2, places[: store.rows])
        products = (leaves[store.node] for leaves in self._slices)
        expected = self._after_epilogue.get(store) or ((x, self._allowance(x)) for x in products)
        for want, allowed in expected:
            got = out[..., first_row : first_row + want.shape[-2], :]
            want, allowed = (x[..., : got.shape[-2], :] for x in (want, allowed))
            first_row += want.shape[-2]
            got, want = _widened(got), _widened(want)
            close = (got - want).abs() <= allowed
            if self._after_epilogue:
                # Where the epilogue overflows or divides by about 0, a rounding decides anything.
                close |= ~(want + allowed).isfinite()
            differs = ~(close | (got == want))
            count = int(differs.sum())
            if count and not wrong:
                mask = differs.cpu()
                example = f"{got.cpu()[mask][0]:.6g} for {want.cpu()[mask][0]:.6g}"
            wrong += count
        return _differing(wrong, out, example)


class QuantisedReference(Reference):
    """For 8-bit values and their scales. It compares what they stand for, on the host.

    `expected` is such a pair, or the floats. A value may be one step of its format away.
    """

    def __init__(self, operands: Operands, expected: Tensor | Sequence[Tensor]) -> None:
        self._operands, self._fusion = operands, Fusion.of(operands.problem)
        self._want = expected.cpu() if isinstance(expected, Tensor) else _dequantised(*expected)

    def _compare(self, store: Store, out: Tensor) -> str | None:
        if store.node.axis:  # The scales were checked with the values.
            return None
        want, got = self._want, _dequantised(out, self._operands.fenced_outputs[1].tensor)
        if out.dtype is torch.int8:
            allowed = want.abs().amax(-1, True) * (1.01 / torch.iinfo(torch.int8).max)
        else:  # The second term covers the rounding of both products.
            allowed = want.abs() * 1.2 * torch.finfo(out.dtype).eps + want.abs().amax() * 2**-12
        differs = ~((got - want).abs() <= allowed)
        example = f"{got[differs][0]:.6g} for {want[differs][0]:.6g}" if differs.any() else ""
        return _differing(int(differs.sum()), out, example)


def reference_for(operands: Operands, product: Any) -> Reference:
    """`product` is what the problem's operator gave, and may be overwritten afterwards."""
    if Fusion.of(operands.problem).requantises:
        return QuantisedReference(operands, product)
    return Reference(operands, product.clone())


def _dequantised(values: Tensor, scales: Tensor) -> Tensor:
    values, scales = (x.view(torch.int8).cpu().view(x.dtype).float() for x in (values, scales))
    blocks = values.unflatten(-1, (scales.numel() // len(values), -1))
    return (blocks * scales.view(len(values), -1, 1)).flatten(-2)


def _differing(wrong: int, out: Tensor, example: str) -> str | None:
    if not wrong:
        return None
    return f"{wrong} of {out.numel()} outputs differ from ATen's, such as {example}"


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values  # float32 would round those.
