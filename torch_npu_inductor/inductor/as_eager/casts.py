"""Rounds where the program casts. Generated kernels keep 16-bit values in float32 otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import NPU_CASTS, TO_COPY, V, ir, lowering
from torch_npu_inductor.inductor.as_eager.nodes import value_of

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
SHORT_FLOATS = (torch.float16, torch.bfloat16)
# A matmul that is decomposed into products ends in a cast, where eager stores its result.
_MATMULS = (aten.matmul, aten.matmul_backward, aten.linear, aten.mm, aten.bmm, aten.mv, aten.dot)
_ROUNDING_OPERATORS = (TO_COPY, aten.to, aten.copy, *_MATMULS)


def is_written(node: fx.Node) -> bool:
    """Whether it is a cast of the program's, not one around the steps of a decomposition."""
    origin = node.meta.get("original_aten")
    is_own = origin is CAST or getattr(origin, "overloadpacket", None) in _ROUNDING_OPERATORS
    return node.target is CAST and is_own


def loses_bits(node: fx.Node) -> bool:
    """Whether a cast cannot represent every value of its argument."""
    source, result = value_of(node.args[0]).dtype, value_of(node).dtype
    return result != source and result.itemsize <= source.itemsize


def rounds_each_step(dtype: torch.dtype) -> bool:
    """Whether the user has asked for each value of this dtype to be rounded as in eager."""
    return config.emulate_precision_casts and dtype in SHORT_FLOATS


def rounded(value: Any, dtype: torch.dtype) -> Any:
    """A lowered cast that also rounds when its result stays within a kernel."""
    return lowering.to_dtype(value, dtype, copy=True, use_compute_types=False)


def lowerings() -> dict[Any, Callable[..., Any]]:
    """Entries for Inductor's `user_lowerings`, where returning None defers to the usual one."""
    return {
        CAST: _lower_if_written,
        aten.copy.default: _lower_copy,
        **dict.fromkeys(NPU_CASTS, _lower_npu_cast),
    }


def _lower_if_written(value: Any, dtype: torch.dtype) -> Any:
    return _lower_cast(value, dtype) if is_written(V.graph.current_node) else None


def _lower_npu_cast(value: Any, *dtype_codes: Any, **more: Any) -> Any:
    return _lower_cast(value, value_of(V.graph.current_node).dtype)


def _lower_cast(value: Any, dtype: torch.dtype) -> Any:
    source = value.get_dtype()
    is_the_vendors = source.is_complex or source == torch.float64
    is_ours = ir.get_device_type(value) == "npu" and not is_the_vendors
    if not is_ours or source in (dtype, torch.bool) or dtype not in SHORT_FLOATS:
        return None
    if not value.get_read_names():
        # Inductor computes `arange` and its like in sympy, which rounds nothing, up to a division.
        value = lowering.div(lowering.to_dtype(value, torch.float32), 1.0)
    return rounded(value, dtype)


def _lower_copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    cast = _lower_cast(source, target.get_dtype()) if isinstance(source, ir.IRNode) else None
    if cast is None:
        return None
    return lowering.lowerings[aten.copy.default](target, cast, non_blocking)
