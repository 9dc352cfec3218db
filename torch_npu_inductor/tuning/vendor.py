"""The vendor's operators: the reference for every kernel, its rival, and its fall-back."""

from typing import Protocol

import torch
from torch import Tensor

from catlass_templates import Problem
from catlass_templates.families import quant_grouped
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.tuning import epilogues
from torch_npu_inductor.tuning.operands import Operands, Tensors
from torch_npu_inductor.tuning.quant_grouped import QuantGroupedOperator


class VendorOperator(Protocol):
    def operands(self, problem: Problem, device: torch.device) -> Operands: ...

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        """The result before any epilogue: `tensors.out` if it can write there, else a new one."""

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        """The same from tensors on the CPU, for when the device's operator has failed."""


class AtenMatmul:
    """ATen's mm, addmm, bmm and baddbmm."""

    def operands(self, problem: Problem, device: torch.device) -> Operands:
        return Operands.for_matmul(problem, device)

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        scalars = {} if tensors.bias is None else {"alpha": problem.alpha, "beta": problem.beta}
        out = None if problem.epilogue else tensors.out
        return getattr(torch, problem.op)(*tensors.aten_inputs, **scalars, out=out)

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        return self.product(problem, tensors.map(Tensor.float)).to(tensors.a.dtype)


_OPERATORS: dict[str, VendorOperator] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), AtenMatmul()),
    **dict.fromkeys(quant_grouped.OPS, QuantGroupedOperator()),
}


def operator_for(problem: Problem) -> VendorOperator:
    if problem.op not in _OPERATORS:
        raise BadSetting(
            f"There is no operator {problem.op!r}. Use one of {', '.join(_OPERATORS)}."
        )
    return _OPERATORS[problem.op]


def why_barred(problem: Problem) -> str | None:
    """Why the vendor's operator may not win, however fast it is."""
    if problem.op == quant_grouped.GROUPED_MM:
        return "it waits for the device to read its offsets, so no graph can capture it"
    return None


def compute(problem: Problem, tensors: Tensors) -> None:
    """Writes all of the problem's result to `tensors.out`, without any kernel of ours."""
    result = operator_for(problem).product(problem, tensors)
    if problem.epilogue:
        result = epilogues.evaluate(problem.epilogue, result, tensors.extras)
    if result is not tensors.out:
        tensors.out.copy_(result)
