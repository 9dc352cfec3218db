"""Operators that torch_npu's backend computes less exactly than its eager mode does."""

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
