"""Operators that torch_npu's backend computes less exactly than eager mode, or not at all."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_inductor.compat.inductor import V, ir, lowering
from torch_npu_inductor.inductor.as_eager.nodes import value_of

aten = torch.ops.aten
# It spells these as `exp(x) - 1` and `1 - erf(x)`, which give 0 for every small result.
CANCELLING = (aten.expm1.default, aten.erfc.default)


def lowerings() -> dict[Any, Callable[..., Any]]:
    """Entries for Inductor's `user_lowerings`, where returning None defers to the usual one."""
    by_the_vendor = {op: functools.partial(_lower_to_the_vendors, op) for op in CANCELLING}
    return {**by_the_vendor, aten.cumsum.default: _lower_cumsum}


def with_vectors_as_matrices(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For its decomposition of `matmul_backward`, which cannot be compiled for a vector."""

    @functools.wraps(backward)
    def decompose(grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, mask: Any) -> Any:
        if grad.device.type != "npu" or a.dim() + b.dim() != 3:
            return backward(grad, a, b, mask)
        if a.dim() == 1:
            grads = backward(grad.unsqueeze(0), a.unsqueeze(0), b, mask)
        else:
            grads = backward(grad.unsqueeze(1), a, b.unsqueeze(1), mask)
        pairs = zip(grads, (a, b), strict=True)
        return tuple(None if each is None else each.view(x.shape) for each, x in pairs)

    return decompose


def _lower_to_the_vendors(op: Any, value: Any) -> Any:
    if ir.get_device_type(value) != "npu":
        return None
    return lowering.fallback_handler(op, add_to_fallback_set=False)(value)


def _lower_cumsum(value: Any, axis: int, dtype: torch.dtype | None = None) -> Any:
    """Without a dtype, it would add integers up in int32 on Atlas A2."""
    if ir.get_device_type(value) != "npu" or dtype or value.get_dtype().is_floating_point:
        return None
    traced = value_of(V.graph.current_node).dtype
    return lowering.lowerings[aten.cumsum.default](value, axis, dtype=traced)
