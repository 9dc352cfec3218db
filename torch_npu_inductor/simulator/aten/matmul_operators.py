"""The matmuls that torch_npu hands straight to CANN, where torch's own would call `mm` or fail."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.simulator.aten.npu.quant_operators import VendorCall
from torch_npu_inductor.simulator.aten.operators import Arguments, HostOperator
from torch_npu_inductor.simulator.clock import operator_costs
from torch_npu_inductor.simulator.operands import Operand

aten = torch.ops.aten


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    matmul = _Matmul(aten.matmul.default)
    table: dict[str, Callable[..., Any]] = {
        "aten::matmul": matmul,
        "aten::matmul.out": _Matmul(aten.matmul.out),
        "aten::matmul_backward": functools.partial(_matmul_backward, matmul),
        "npu::matmul_double_backward": functools.partial(_matmul_double_backward, matmul),
    }
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            table[f"aten::{name}.{overload}"] = _with_out_dtype(getattr(aten, name), overload)
    return table


class _Matmul(HostOperator):
    """aclnnMatmul: one task, timed as the `mm` or `bmm` that it amounts to."""

    def __init__(self, overload: Any) -> None:
        super().__init__(overload)
        self._arithmetic = self._widened = True

    def _cost(self, kept: Arguments, outputs: list[Operand]) -> Callable[[int], float]:
        a, b = kept["self"], kept["other"]
        k = a.shape[-1]
        if len(b.shape) <= 2:  # The batch folds into the rows.
            name, rows = "aten::mm", math.prod(a.shape[:-1])
            a = a if len(a.shape) == 2 else _laid_out(a, (rows, k), (k, 1))
            b = b if len(b.shape) == 2 else _laid_out(b, (k, 1), (1, 1))
        else:
            name, m = "aten::bmm", a.shape[-2] if len(a.shape) > 1 else 1
            batch = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
            a, b = _batched(a, batch, m, k), _batched(b, batch, *b.shape[-2:])
        return operator_costs.cost_of(name, {"self": a, "mat2": b, "out": kept.get("out")}, outputs)


def _laid_out(operand: Operand, shape: tuple[int, ...], strides: tuple[int, ...]) -> Operand:
    return dataclasses.replace(operand, shape=shape, strides=strides)


def _batched(operand: Operand, batch: int, rows: int, columns: int) -> Operand:
    """`operand` as `batch` matrices that span the bytes that it has."""
    if len(operand.shape) == 3 and operand.shape[0] == batch:
        return operand
    step = (operand.bytes // operand.dtype.itemsize - rows * columns) // max(batch - 1, 1)
    return _laid_out(operand, (batch, rows, columns), (max(step, 0), columns, 1))


def _with_out_dtype(packet: Any, overload_name: str) -> Callable[..., Tensor]:
    def compute(*args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
        *tensors, dtype = args
        result = packet.default(*(tensor.float() for tensor in tensors), **scalars)
        return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)

    overload = getattr(packet, overload_name)
    operator = HostOperator(overload, compute)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        call = VendorCall(overload, args, kwargs)
        *_, a, b, dtype = args
        call.simulate_only(a.dtype == b.dtype, f"{a.dtype} by {b.dtype}")
        floating = a.dtype in (torch.float16, torch.bfloat16, torch.float32)
        call.require(floating, "the inputs must be float16, bfloat16 or float32")
        call.require(dtype in (a.dtype, torch.float32), "out_dtype must be theirs or float32")
        call.require("out" not in kwargs or call["out"].dtype == dtype, "out must have out_dtype")
        return operator(*args, **kwargs)

    return kernel


def _matmul_double_backward(
    matmul: HostOperator,
    of_a: Tensor | None,
    of_b: Tensor | None,
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of `_matmul_backward`'s three tensors, given those of its two results."""
    terms = [
        matmul(x, y)
        for x, y in ((of_a, b), (a, of_b))
        if wanted[0] and x is not None and y is not None
    ]
    reached = [wanted[1] and of_b is not None, wanted[2] and of_a is not None]
    factors = a if of_a is None else of_a, b if of_b is None else of_b
    total = functools.reduce(torch.add, terms) if terms else None
    return total, *_matmul_backward(matmul, grad, *factors, reached)


def _matmul_backward(
    matmul: HostOperator, grad: Tensor | None, a: Tensor, b: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """As on a card, its products do not pass through the dispatcher."""
    if grad is None:
        return None, None
    left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
    grad = grad.unsqueeze(-1) if b.dim() == 1 else grad
    grad = grad.unsqueeze(-2) if a.dim() == 1 else grad
    if right.dim() == 2:  # A shared weight: fold the batch into the rows.
        left, grad = left.flatten(0, -2), grad.flatten(0, -2)
    return (
        matmul(grad, right.mT).sum_to_size(left.shape).reshape(a.shape) if wanted[0] else None,
        matmul(left.mT, grad).sum_to_size(right.shape).reshape(b.shape) if wanted[1] else None,
    )
