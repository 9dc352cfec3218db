"""Checks what a kernel wrote against the vendor's result."""

from collections.abc import Iterator
from itertools import repeat

import torch
from torch import Tensor

from catlass_templates.epilogue_tree import product_index
from catlass_templates.problem import Output, Role
from torch_npu_inductor.ops import epilogues, operator_for
from torch_npu_inductor.ops.fused import apart
from torch_npu_inductor.ops.operands import Operands, poison_of, torch_dtype

_ELEMENTS_AT_ONCE = 1 << 22


class Reference:
    """What the outputs must be, given the vendor's `product` of the same operands.

    It works in slices of rows, so that float32 copies of a large output fit on the device.
    """

    def __init__(self, operands: Operands, product: Tensor) -> None:
        problem, self._operands = operands.problem, operands
        self._products = apart(problem, product.split([x.n for x in problem.weights], -1))
        self._rows = max(1, _ELEMENTS_AT_ONCE * product.shape[-2] // product.numel())
        self._after_epilogue = {
            output: list(self._apply_epilogue(output))
            for output in problem.outputs
            if problem.epilogue
        }

    def fault(self) -> str | None:
        """What is wrong after a launch into poisoned outputs, if anything. It poisons them anew."""
        operands, faults = self._operands, []
        for output, fenced in zip(operands.problem.outputs, operands.fenced_outputs, strict=True):
            faults.append(self._compare(output, fenced.tensor))
            storage, poison = fenced.storage, poison_of(fenced.storage)
            fenced.tensor.fill_(poison)
            written = ~storage.isnan() if storage.is_floating_point() else storage != poison
            if stray := int(written.sum()):
                return f"it wrote {stray} elements outside its output"
        if not operands.inputs_are_intact():
            return "it wrote to its inputs"
        return next(filter(None, faults), None)

    def _with_allowance(self, product: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        problem, typical = self._operands.problem, self._operands.typical_product
        tolerance = operator_for(problem).tolerance(problem, product.dtype)
        for rows in map(_widened, product.split(self._rows, -2)):
            yield rows, (rows.abs() + typical) * tolerance

    def _apply_epilogue(self, output: Output) -> Iterator[tuple[Tensor, Tensor]]:
        problem, shape = self._operands.problem, self._products[0].shape
        dtype = torch_dtype(output.dtype)
        limits = torch.finfo(dtype)
        inputs = [
            x.expand(shape).split(self._rows, -2) if extra.role is Role.INPUT else repeat(x)
            for extra, x in zip(problem.extras, self._operands.tensors.extras, strict=False)
        ]
        each = zip(*map(self._with_allowance, self._products), strict=True)
        for pairs, *extras in zip(each, *inputs, strict=False):
            products, errors = zip(*pairs, strict=True)
            value = epilogues.evaluate(output.root, products, extras)
            allowed = epilogues.error_bound(output.root, products, errors, extras)
            yield value.to(dtype), allowed + (value.abs() + limits.tiny) * limits.eps

    def _compare(self, output: Output, out: Tensor) -> str | None:
        wrong, example = 0, ""
        expected = self._after_epilogue.get(output) or self._with_allowance(
            self._products[product_index(output.root)]
        )
        for got, (want, allowed) in zip(out.split(self._rows, -2), expected, strict=True):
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
        if not wrong:
            return None
        return f"{wrong} of {out.numel()} outputs differ from ATen's, such as {example}"


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values  # float32 would round those.
