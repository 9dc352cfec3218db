"""What work an ATen call is, for the clock."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from catlass_templates.chips import ATLAS_A2
from torch_npu_inductor.simulator import runtime
from torch_npu_inductor.simulator.clock import matmul_model, operator_clock
from torch_npu_inductor.simulator.clock.vector_operators import Sized, job_of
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
# In place, these touch only the indexed part of their first operand.
_INDEXED_WRITES = (
    *("index_copy", "index_add", "index_fill", "index_put", "index_put_impl", "put"),
    *("scatter", "scatter_add", "scatter_reduce"),
)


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
        return lambda device: operator_clock.streaming_ns(device, ranges)
    if _writes_by_index(name, arguments):
        target, touched = ranges[0], _indexed_elements(name, arguments) * operands[0].dtype.itemsize
        ranges = [(target[0], min(target[1], touched)), *(x for x in ranges if x != target)]
        return lambda device: operator_clock.streaming_ns(device, ranges)
    if name in _CONVOLUTIONS:
        weight = arguments["weight"]
        image = arguments["input"] if arguments["transposed"] else None
        image = image or arguments.get("grad_output") or operands[-1]
        passes = sum(arguments.get("output_mask", [True])[:2])
        flops = 2 * passes * math.prod(image.shape) * math.prod(weight.shape[1:])
        return lambda device: operator_clock.streaming_ns(device, ranges, flops, weight.dtype)
    sized = [Sized(_stored_shape(operand), operand.dtype.itemsize) for operand in operands]
    inputs = len(operands) - len(outputs)
    kind, job = job_of(_function(name, arguments), sized[:inputs], sized[inputs:])
    return lambda device: operator_clock.vector_ns(device, ranges, job, kind)


def laid_out(matmul: matmul_model.Matmul, a: Operand, b: Operand) -> matmul_model.Matmul:
    """`matmul`, with its operands as they lie in memory."""
    a_transposed, b_transposed = (bool(_pitch(x)) and x.strides[-1] != 1 for x in (a, b))
    return matmul._replace(
        a_pitch=_pitch(a), b_pitch=_pitch(b), a_transposed=a_transposed, b_transposed=b_transposed
    )


def _pitch(matrix: Operand) -> int:
    """The elements from one row in memory to the next; 0 for a vector, and for FRACTAL_NZ."""
    plain = type(matrix) is Operand and len(matrix.shape) > 1 and 1 not in matrix.shape[-2:]
    return max(matrix.strides[-2:]) if plain else 0


def _writes_by_index(name: str, arguments: dict[str, Any]) -> bool:
    if name.partition("::")[2].strip("_") not in _INDEXED_WRITES:
        return False
    return name.endswith("_") or bool(arguments.get("out") == arguments["self"])


def _indexed_elements(name: str, arguments: dict[str, Any]) -> int:
    """Of `self`. A mask is taken to choose them all."""
    shape = list(arguments["self"].shape)
    if "indices" in arguments:
        given = {axis: x for axis, x in enumerate(arguments["indices"]) if x is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            return math.prod(shape)
        chosen = torch.broadcast_shapes(*(index.shape for index in given.values()))
        return math.prod([*chosen, *(n for axis, n in enumerate(shape) if axis not in given)])
    indices = math.prod(arguments["index"].shape)
    if not (name.startswith("aten::index") and shape):
        return indices
    shape[arguments["dim"]] = indices
    return int(math.prod(shape))


def _stored_shape(operand: Operand) -> tuple[int, ...]:
    """An expanded axis counts once."""
    axes = zip(operand.shape, operand.strides, strict=True)
    return tuple(size if stride else min(size, 1) for size, stride in axes)


def _function(name: str, arguments: dict[str, Any]) -> str:
    function = name.partition("::")[2]
    if function.startswith("gelu"):
        # On Atlas A2, torch_npu calls the tanh form whichever is asked for.
        exact = runtime.chip().arch is not ATLAS_A2 and arguments.get("approximate") != "tanh"
        return "gelu_none" if exact else "gelu_tanh"
    if function == "copy_":
        target, source = arguments["self"], arguments["src"]
        if target.shape == source.shape and _axis_order(target) != _axis_order(source):
            return "transpose"
    return function


def _axis_order(operand: Operand) -> list[int]:
    long = [axis for axis, size in enumerate(operand.shape) if size > 1]
    expanded = any(operand.strides[axis] == 0 for axis in long)
    return long if expanded else sorted(long, key=lambda axis: -operand.strides[axis])


def _matmul(a: Operand, b: Operand) -> matmul_model.Matmul:
    *batch, m, k = a.shape
    n = b.shape[-1] if len(b.shape) > 1 else 1
    hf32 = a.dtype == torch.float32 and torch_npu.npu.matmul.allow_hf32
    slowdown = matmul_model.cube_slowdown(runtime.chip(), a.dtype.itemsize, hf32)
    sizes = m, n, k, math.prod(batch), a.dtype.itemsize
    return laid_out(matmul_model.Matmul(*sizes, slowdown), a, b)
