"""Keeps the kernels that Inductor generates from reading a private format as if it were ND.

torch.compile has no guard on formats, so the generated code checks them on each call.
"""

from collections.abc import Sequence
from typing import Any

from torch_npu_inductor.compat.inductor import V, ir
from torch_npu_inductor.device import formats

IMPORT = f"import {formats.__name__} as npu_formats"


def guard_kernel_calls(wrapper: Any) -> None:
    generate, checked = wrapper.generate_kernel_call, set[str]()

    def generate_guarded(kernel: str, arguments: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        names = dict.fromkeys(x for x in arguments if isinstance(x, str) and x not in checked)
        suspects = [name for name in names if _may_be_private(name, wrapper)]
        written = [name for name in suspects if name in V.graph.mutated_inputs]
        checked.update(set(suspects) - set(written))
        for name in suspects:
            kept = f"{name}_as_given = {name}; " * (name in written)
            wrapper.writeline(f"{kept}{name} = npu_formats.in_plain_format({name})")
        generated = generate(kernel, arguments, *args, **kwargs)
        for name in written:
            wrapper.writeline(f"{name} = npu_formats.written_back({name}_as_given, {name})")
        return generated

    wrapper.generate_kernel_call = generate_guarded


def _may_be_private(name: str, wrapper: Any) -> bool:
    """Whether it is a matrix on `npu` that the generated code did not allocate itself."""
    while name in wrapper.reuses:
        name = wrapper.reuses[name]
    graph = V.graph
    node = graph.graph_inputs.get(name) or graph.name_to_buffer.get(name)
    if not isinstance(node, ir.TensorBox | ir.FallbackKernel | ir.MultiOutput):
        return False
    return (
        node.has_tensor_output() and len(node.get_size()) > 1 and ir.get_device_type(node) == "npu"
    )
