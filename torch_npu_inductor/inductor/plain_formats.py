"""Keeps the kernels that Inductor generates from reading a private format as if it were ND.

torch.compile has no guard on formats, so the generated code checks them on each call. Only a
constant's format is known while compiling.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from catlass_templates.problem import Format
from torch_npu_inductor.compat.inductor import V, ir
from torch_npu_inductor.inductor import hints
from torch_npu_inductor.inductor.arguments import ALIAS

# A kernel that the user wrote is given a view as this expression.
_NAME = re.compile(r"(?:reinterpret_tensor\()?(\w+)")


def guard_kernel_calls(wrapper: Any) -> None:
    generate, checked = wrapper.generate_kernel_call, set[str]()

    def generate_guarded(kernel: str, arguments: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        names = dict.fromkeys(x for x in map(_name_in, arguments) if x and x not in checked)
        suspects = {name: node for name in names if (node := _suspect(name, wrapper)) is not None}
        written = [name for name in suspects if name in V.graph.mutated_inputs]
        checked.update(set(suspects) - set(written))
        for name, node in suspects.items():
            kept = f"{name}_as_given = {name}; " * (name in written)
            check = "in_plain_format" if len(node.get_size()) > 1 else "vector_in_plain_format"
            wrapper.writeline(f"{kept}{name} = {ALIAS}.{check}({name})")
        generated = generate(kernel, [*map(_plain_if_constant, arguments)], *args, **kwargs)
        for name in written:
            wrapper.writeline(f"{name} = {ALIAS}.written_back({name}_as_given, {name})")
        return generated

    wrapper.generate_kernel_call = generate_guarded


def private_constants(module: fx.GraphModule) -> list[str]:
    """The names of the module's own tensors that are in a private format."""
    tensors = {**vars(module), **dict(module.named_parameters()), **dict(module.named_buffers())}
    return sorted(name for name, value in tensors.items() if _is_private(value))


def _is_private(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hints.formats_of([value]) != [Format.ND]


def _name_in(argument: Any) -> str | None:
    found = _NAME.match(argument) if isinstance(argument, str) else None
    return found[1] if found else None


def _plain_if_constant(argument: Any) -> Any:
    """A constant is a global of the module, and must keep its format for the matmuls."""
    name = _name_in(argument)
    if name is None or not _is_private(V.graph.constants.get(name)):
        return argument
    return argument.replace(name, f"{ALIAS}.in_plain_format({name})", 1)


def _suspect(name: str, wrapper: Any) -> Any | None:
    """Its node, if it is a tensor on `npu` that the generated code did not allocate itself."""
    while name in wrapper.reuses:
        name = wrapper.reuses[name]
    graph = V.graph
    node = graph.graph_inputs.get(name) or graph.name_to_buffer.get(name)
    if not isinstance(node, ir.TensorBox | ir.ExternKernelAlloc | ir.MultiOutput):
        return None
    return node if node.has_tensor_output() and ir.get_device_type(node) == "npu" else None
