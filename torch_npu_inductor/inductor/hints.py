"""Inductor's operands with plain numbers for sizes. Those steer choices, and prove nothing."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from catlass_templates.problem import Format
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.formats import real_tensors
from torch_npu_inductor.compat.inductor import V, ir, realize_inputs
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.ops import Call, Operand
from torch_npu_inductor.ops.mm import broadcast_strides_of

_FORMATS = "npu_inductor_formats"


def hints(expressions: Sequence[Any]) -> tuple[int, ...]:
    fallback = config.unbacked_symint_fallback
    return tuple(V.graph.sizevars.optimization_hint(x, fallback=fallback) for x in expressions)


def unsettled(node: Any) -> Operand:
    """A node of the IR, which may have no strides yet."""
    return Operand(hints(node.get_size()), (), node.get_dtype(), node.get_device(), value=node)


def traced(value: torch.Tensor) -> Operand:
    """A fake tensor. Unlike the others here, this needs no graph to be being lowered."""
    hint = functools.partial(optimization_hint, fallback=config.unbacked_symint_fallback)
    shape, strides = (tuple(map(hint, sizes)) for sizes in (value.shape, value.stride()))
    return Operand(shape, strides, value.dtype, value.device)


def of_layout(layout: ir.Layout) -> Operand:
    return Operand(hints(layout.size), hints(layout.stride), layout.dtype, layout.device)


def in_memory(node: Any) -> Operand:
    """`node` as a buffer, or a view of one, whose strides are final."""
    node = ir.ExternKernel.realize_input(node)
    ir.as_storage_and_layout(node, freeze=True)
    format_ = _input_formats().get(node.get_name(), Format.ND)
    return dataclasses.replace(of_layout(node.get_layout()), format=format_, value=node)


def settled(call: Call) -> Call:
    """The call on operands in memory, copied where no kernel could read them as they are."""
    a, b = (dataclasses.replace(x, value=realize_inputs(x.value)) for x in (call.a, call.b))
    call = dataclasses.replace(call, a=a, b=b).map(lambda operand: in_memory(operand.value))
    if call.bias and broadcast_strides_of(call.bias).column > 1:
        # Kernels read a bias along its rows. Inductor makes this one of `a @ b + c.T`.
        call.bias = in_memory(ir.ExternKernel.require_contiguous(call.bias.value))
    return call


def formats_of(values: Sequence[Any]) -> list[Format | None]:
    """Those of the tensors that `values` were traced from. ND stands for any that is not known."""
    return [Format.ND if real is None else format_of(real) for real in real_tensors(values)]


def _input_formats() -> dict[str, Format | None]:
    graph = V.graph
    if not hasattr(graph, _FORMATS):
        inputs = graph.graph.find_nodes(op="placeholder")
        formats = formats_of([node.meta.get("val") for node in inputs])
        names = (graph.qualify_name(node.target) for node in inputs)
        setattr(graph, _FORMATS, dict(zip(names, formats, strict=True)))
    return getattr(graph, _FORMATS)
