"""What work an ATen call is, for the clock."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from catlass_templates.chips import ATLAS_A2
from torch_npu_inductor.simulator import runtime
from torch_npu_inductor.simulator.clock import matmul_model, operator_clock, vector_work
from torch_npu_inductor.simulator.operands import Operand, find

# The names of each matmul's two operands.
_MATMULS = {
    "aten::mm": ("self", "mat2"),
    "aten::bmm": ("self", "mat2"),
    "aten::addmm": ("mat1", "mat2"),
    "aten::_addmm_activation": ("mat1", "mat2"),
    "aten::baddbmm": ("batch1", "batch2"),
    "aten::addbmm": ("batch1", "batch2"),
    "aten::mv": ("self", "vec"),
    "aten::addmv": ("mat", "vec"),
}
_CONVOLUTIONS = ("aten::convolution", "aten::_convolution", "aten::convolution_backward")
# These read only as much of their first operand as they write.
_GATHERS = ("aten::embedding", "aten::index_select", "aten::index", "aten::gather", "aten::take")


def is_matmul(name: str) -> bool:
    return name.rstrip("_") in _MATMULS


def cost_of(name: str, arguments: dict[str, Any], outputs: list[Operand]) -> Callable[[int], float]:
    """A function that passes the call through a device's L2 and gives its nanoseconds."""
    operands = [*find(arguments, Operand), *outputs]
    ranges = [(operand.address, operand.bytes) for operand in operands]
    if is_matmul(name):
        matmul = _matmul(*(arguments[operand] for operand in _MATMULS[name.rstrip("_")]))
        return lambda device: operator_clock.matmul_ns(device, ranges, matmul)
    if name in _GATHERS:
        ranges[0] = ranges[0][0], min(ranges[0][1], ranges[-1][1])
    if name in _CONVOLUTIONS:
        weight = arguments["weight"]
        image = arguments["input"] if arguments["transposed"] else None
        image = image or arguments.get("grad_output") or operands[-1]
        passes = sum(arguments.get("output_mask", [True])[:2])
        flops = 2 * passes * math.prod(image.shape) * math.prod(weight.shape[1:])
        return lambda device: operator_clock.streaming_ns(device, ranges, flops, weight.dtype)
    work = 0 if name in _GATHERS else _vector_elements(name, arguments, operands)
    return lambda device: operator_clock.streaming_ns(device, ranges, vector_elements=work)


def _vector_elements(name: str, arguments: dict[str, Any], operands: list[Operand]) -> int:
    function = name.partition("::")[2]
    if function.startswith("gelu"):
        # On Atlas A2, torch_npu calls the tanh form whichever is asked for.
        exact = runtime.chip().arch is not ATLAS_A2 and arguments.get("approximate") != "tanh"
        function = "gelu_none" if exact else "gelu_tanh"
    elements = [operand.bytes // operand.dtype.itemsize for operand in operands]
    casts = sum(n for n, part in zip(elements, operands, strict=True) if part.dtype.itemsize == 2)
    return max(elements, default=0) * vector_work.passes(function) + casts


def _matmul(a: Operand, b: Operand) -> matmul_model.Matmul:
    *batch, m, k = a.shape
    n = b.shape[-1] if len(b.shape) > 1 else 1
    hf32 = a.dtype == torch.float32 and torch_npu.npu.matmul.allow_hf32
    slowdown = matmul_model.cube_slowdown(runtime.chip(), a.dtype.itemsize, hf32)
    return matmul_model.Matmul(m, n, k, math.prod(batch), a.dtype.itemsize, slowdown)
