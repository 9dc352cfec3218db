"""Operators that are more than a CPU kernel run later: copies, fills, and those it lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten import formats
from torch_npu_inductor.simulator.aten.operators import HostOperator
from torch_npu_inductor.simulator.clock import operator_clock
from torch_npu_inductor.simulator.operands import Operand

aten = torch.ops.aten
Kernel = Callable[..., Any]
_MEAN = 1  # ATen's number for that reduction.


def kernels() -> dict[str, Kernel]:
    """Device kernels by operator name. Call this while torch_npu's own are still in place."""
    table: dict[str, Kernel] = {
        "aten::copy_": _Copy(),
        "aten::_foreach_copy_": _copying_each(HostOperator(aten._foreach_copy_.default)),
        "aten::clone": _clone,
        "aten::zero_": _zeroing(HostOperator(aten.zero_.default)),
        "aten::fill_.Scalar": _zeroing(HostOperator(aten.fill_.Scalar)),
        "aten::histc": HostOperator(aten.histc.default, _histc),
        "aten::histc.out": HostOperator(aten.histc.out, _histc),
        "npu::_npu_dtype_cast": _cast,
        "npu::_npu_dtype_cast_backward": _cast,
        "npu::npu_gather_backward": _gather_backward,
        "npu::npu_binary_cross_entropy_with_logits_backward": _logistic_loss_backward,
        "npu::npu_format_cast_.acl_format": formats.cast_in_place,
    }
    for overload in ("", ".aclnn", ".input_dtype"):
        table[f"npu::_npu_format_cast{overload}"] = formats.cast
    return table


class _Copy:
    """torch_npu's own `copy_` moves whole dense tensors between memories; this does the rest."""

    def __init__(self) -> None:
        self._transfer = torch.library.get_kernel(aten.copy_.default, "PrivateUse1")
        self._within_device = HostOperator(aten.copy_.default)

    def __call__(self, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            return target.fill_(source)
        formats.check_copy(target, source)
        if target.device == source.device:
            return self._within_device(target, source)
        if target.numel() == 0:
            return target
        if not source.is_cpu and formats.is_fractal(source):
            source = formats.cast(source, formats.ND)
        if not _is_dense(source) or source.shape != target.shape:
            source = source.new_empty(target.shape).copy_(source)
        direct = _is_dense(target) and target.dtype == source.dtype
        landing = target if direct else target.new_empty(target.shape, dtype=source.dtype)
        # A copy that the CPU still has to finish cannot be left pending.
        non_blocking = non_blocking and (direct or not target.is_cpu)
        self._transfer.call_boxed(dispatcher.DEVICE_KEYS, landing, source, non_blocking)
        return target if direct else target.copy_(landing)


def _copying_each(together: HostOperator) -> Kernel:
    def kernel(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
        if len({tensor.device for tensor in (*targets, *sources)}) == 1:
            return together(targets, sources)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)

    return kernel


def _is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's bytes are its values, in order."""
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not lazy and (tensor.is_cpu or not formats.is_fractal(tensor))


def _zeroing(general: HostOperator) -> Kernel:
    """Adds a path for zeroing that costs the host next to nothing, however large the tensor."""

    def kernel(tensor: Tensor, *value: Any) -> Tensor:
        if not (_is_dense(tensor) and repr(value) in ("()", "(0,)", "(0.0,)", "(False,)")):
            return general(tensor, *value)
        target = Operand.of(tensor)
        address, size = target.address, target.bytes

        def body(run: tasks.Run) -> float:
            runtime.load().npuSimZero(address, size)
            return operator_clock.streaming_ns(run.device, [(address, size)])

        name = "aten::fill_" if value else "aten::zero_"
        tasks.launch(name, tensor.device.index, body, call=(target, target))
        return tensor

    return kernel


def _clone(tensor: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    """As on a card, the copy keeps dense strides if asked to, and is otherwise contiguous."""
    preserve = memory_format in (None, torch.preserve_format)
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    if preserve and dispatcher.is_dense_in_some_order(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), **options).copy_(tensor)
    return torch.empty(tensor.shape, **options).copy_(tensor)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def _histc(values: Tensor, bins: int = 100, *limits: float, out: Tensor | None = None) -> Tensor:
    """The CPU's kernel takes no integers, and a card's does."""
    counts = torch.histc(values if values.is_floating_point() else values.double(), bins, *limits)
    return counts.to(values.dtype) if out is None else out.resize_(bins).copy_(counts)


def _gather_backward(grad: Tensor, sizes: list[int], dim: int, index: Tensor, _: bool) -> Tensor:
    return grad.new_zeros(sizes).scatter_add_(dim, index, grad)


def _logistic_loss_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    positive_weight: Tensor | None,
    reduction: int,
) -> Tensor:
    positive = target if positive_weight is None else target * positive_weight
    slope = ((positive + 1 - target) * logits.sigmoid() - positive) * grad
    slope = slope if weight is None else slope * weight
    return slope / logits.numel() if reduction == _MEAN else slope
