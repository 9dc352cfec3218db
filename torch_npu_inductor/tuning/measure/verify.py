"""Checks what a kernel wrote against the vendor's result."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu_inductor.ops import epilogues, operator_for
from torch_npu_inductor.ops.operands import Operands, poison_of

_ELEMENTS_AT_ONCE = 1 << 22


class Reference:
    """What the output must be, given the vendor's `product` of the same operands.

    It works in slices of rows, so that float32 copies of a large output fit on the device.
    """

    def __init__(self, operands: Operands, product: Tensor) -> None:
        self._operands = operands
        self._product = product
        self._rows = max(1, _ELEMENTS_AT_ONCE * product.shape[-2] // product.numel())
        self._after_epilogue = list(self._apply_epilogue()) if operands.problem.epilogue else None

    def fault(self) -> str | None:
        """What is wrong after a launch into a poisoned output, if anything. It poisons it again."""
        operands = self._operands
        wrong_numbers = self._compare()
        storage = operands.fenced_out.storage
        operands.tensors.out.fill_(poison_of(storage))
        written = ~storage.isnan() if storage.is_floating_point() else storage != poison_of(storage)
        if stray := int(written.sum()):
            return f"it wrote {stray} elements outside its output"
        if not operands.inputs_are_intact():
            return "it wrote to its inputs"
        return wrong_numbers

    def _slices(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.expand(self._product.shape).split(self._rows, -2)

    def _products(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Slices, each with its allowance."""
        problem, typical = self._operands.problem, self._operands.typical_product
        tolerance = operator_for(problem).tolerance(problem, self._product.dtype)
        for rows in map(_widened, self._slices(self._product)):
            yield rows, (rows.abs() + typical) * tolerance

    def _apply_epilogue(self) -> Iterator[tuple[Tensor, Tensor]]:
        tree, tensors = self._operands.problem.epilogue, self._operands.tensors
        assert tree is not None
        limits = torch.finfo(tensors.out.dtype)
        all_extras = map(self._slices, tensors.extras)
        for (product, error), *extras in zip(self._products(), *all_extras, strict=True):
            value = epilogues.evaluate(tree, product, extras)
            allowed = epilogues.error_bound(tree, product, error, extras)
            allowed = allowed + (value.abs() + limits.tiny) * limits.eps
            yield value.to(tensors.out.dtype), allowed

    def _compare(self) -> str | None:
        out, wrong, example = self._operands.tensors.out, 0, ""
        expected = self._after_epilogue or self._products()
        for got, (want, allowed) in zip(self._slices(out), expected, strict=True):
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
