"""torch_npu's grouped matmul on the host, by its docs and CANN's for aclnnGroupedMatmulV4.

torch_npu has no kernel for `torch._grouped_mm`. As on a card, torch then copies the offsets to the
host and calls mm for each group.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    INNER_LIMIT,
    Forbidden,
    VendorCall,
    dequantised_product,
    inner_size,
    is_transposed,
    on_host,
    vendor_kernel,
)
from torch_npu_inductor.simulator.aten.operators import snapshot
from torch_npu_inductor.simulator.clock import matmul_model, operator_clock, operator_costs
from torch_npu_inductor.simulator.clock.operator_clock import Ranges
from torch_npu_inductor.simulator.operands import Operand

_ALONG_M, _ALONG_K = 0, 2
MOST_GROUPS = 1024
# By the dtypes of the inputs and of the output: those of bias and of scale.
_ON_ATLAS: dict[tuple[torch.dtype, torch.dtype], tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    (float16, float16): ((float16,), (None,)),
    (bfloat16, bfloat16): ((float32,), (None,)),
    (float32, float32): ((float32,), (None,)),
    (int8, float16): ((int32,), (float32,)),
    (int8, bfloat16): ((int32,), (bfloat16,)),
    (int8, int32): ((int32,), (None,)),
}
_ON_950 = _ON_ATLAS | {
    (int8, float16): ((int32, float16, float32), (float32,)),
    (int8, bfloat16): ((int32, bfloat16, float32), (bfloat16, float32)),
}


class _Operands(NamedTuple):
    """Tensors, or what a task keeps of them."""

    x: Any
    weight: Any
    scale: Any
    per_token_scale: Any
    bias: Any


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    overload = torch.ops.npu.npu_grouped_matmul.default
    return {"npu::npu_grouped_matmul": vendor_kernel(overload, _grouped_matmul)}


def _grouped_matmul(call: VendorCall) -> list[Tensor]:
    given = _checked_operands(call)
    dtype, along_k = _checked_dtype(call, given), call["group_type"] == _ALONG_K
    (m, k), n, groups = given.x.shape, given.weight.shape[-1], len(call["group_list"])
    out = given.x.new_empty((groups, m, n) if along_k else (m, n), dtype=dtype)
    kept, target = _Operands(*snapshot(given)), Operand.of(out)
    group_list, counted = snapshot(call["group_list"]), call["group_list_type"] == 1
    size = given.x.dtype.itemsize
    hf32 = dtype == float32 and torch_npu.npu.matmul.allow_hf32
    slowdown = matmul_model.cube_slowdown(runtime.chip(), size, hf32)

    def body(run: tasks.Run) -> float:
        spans = spans_of(group_list.on_host().tolist(), counted, k if along_k else m)
        if not run.timing_only:
            _multiply(target.on_host(), _Operands(*on_host(kept)), spans)
        ranges, weights = touched(kept.x, kept.weight, target, spans)
        busy = sum(span.stop > span.start for span in spans)
        if not (busy and m and n and k):
            return operator_clock.streaming_ns(run.device, [*ranges, *weights])
        # The vendor's operator is timed as if the groups with any work shared it evenly.
        share = spans[-1].stop / busy
        sizes = (m, n, share) if along_k else (share, n, k)
        matmul = matmul_model.Matmul(*sizes, busy, size, slowdown, mixed=True, scaled=size == 1)
        matmul = operator_costs.laid_out(matmul, kept.x, kept.weight)
        matmul = matmul if along_k else matmul.grouped()
        return operator_clock.matmul_ns(run.device, ranges, matmul, weights)

    tasks.launch(call.name, call.device, body, call=(snapshot(call.arguments), target))
    return [out]


def _checked_operands(call: VendorCall) -> _Operands:
    call.simulate_without("offset", "antiquant_scale", "antiquant_offset", "act_type")
    call.simulate_without("activation_input", "activation_quant_scale", "activation_quant_offset")
    call.simulate_without("x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype")
    call.require(call["group_type"] in (-1, _ALONG_M, _ALONG_K), "group_type must be -1, 0 or 2")
    call.require(bool(call["x"] and call["weight"]), "x and weight may not be empty lists")
    lists = [call[name] or [None] for name in _Operands._fields]
    single = call["group_type"] != -1 and all(len(tensors) == 1 for tensors in lists)
    call.simulate_only(single, "a tensor for each group")
    call.simulate_only(call["group_list_type"] != 2, "group_list_type=2")
    call.require(call["group_list_type"] in (None, 0, 1), "group_list_type must be 0, 1 or 2")
    call.require(call["split_item"] in (2, 3), "one output needs split_item 2 or 3")

    given, group_list = _Operands(*(tensors[0] for tensors in lists)), call["group_list"]
    x, weight = given.x, given.weight
    # Packed weights, such as W4A8's, have rules of their own for all the shapes below.
    call.simulate_only(weight.dtype == x.dtype, f"{x.dtype} by {weight.dtype}")
    listed = group_list is not None and group_list.dtype == int64 and group_list.dim() == 1
    call.require(listed, "group_list must be an int64 tensor with one axis")
    groups = len(group_list)
    call.require(0 < groups <= MOST_GROUPS, f"there must be 1 to {MOST_GROUPS} groups")
    call.require(x.dim() == 2, "x must have two axes")
    if call["group_type"] == _ALONG_K:
        call.require(weight.dim() == 2, "with groups along k, weight must have two axes")
        as_in_backward = _can_be_read(x, True) and _can_be_read(weight, False)
        call.require(as_in_backward, "with groups along k, x must be transposed and weight not")
        plain = x.dtype != int8 and given.bias is None
        call.require(plain, "groups along k take neither int8 nor a bias")
    else:
        call.require(weight.shape[:-2] == (groups,), "weight must have one matrix for each group")
        call.require(_can_be_read(x, False), "with groups along m, x may not be transposed")
    call.require(x.shape[1] == weight.shape[-2], "x and weight must agree in k")
    call.require(
        max(inner_size(x), inner_size(weight)) <= INNER_LIMIT,
        f"the contiguous axes of x and weight may hold {INNER_LIMIT} elements at most",
    )
    rows = groups, weight.shape[-1]
    for name, shape in ("scale", rows), ("bias", rows), ("per_token_scale", (len(x),)):
        tensor = getattr(given, name)
        call.require(tensor is None or tensor.shape == shape, f"{name}'s shape must be {shape}")
    return given


def _can_be_read(matrix: Tensor, transposed: bool) -> bool:
    return min(matrix.shape) <= 1 or is_transposed(matrix) == transposed


def _checked_dtype(call: VendorCall, given: _Operands) -> torch.dtype:
    """The output's dtype."""
    inputs, dtype = given.x.dtype, call.dtype("output_dtype", given.x.dtype)
    call.simulate_only(dtype != int8, "an int8 output")
    form = f"a {dtype} output from {inputs}"
    combinations = _ON_ATLAS if runtime.chip().arch.number == 2201 else _ON_950
    call.require((inputs, dtype) in combinations, f"it does not give {form}")
    biases, scales = combinations[inputs, dtype]
    bias, scale = (getattr(tensor, "dtype", None) for tensor in (given.bias, given.scale))
    call.require(bias in (None, *biases), f"for {form}, bias must be one of {biases}")
    call.require(scale in scales, f"for {form}, scale must be one of {scales}")
    if given.per_token_scale is not None:
        usable = scale is not None and given.per_token_scale.dtype == float32
        call.require(usable, "per_token_scale must be float32, and come with a scale")
    return dtype


def spans_of(values: list[int], counted: bool, length: int) -> list[slice]:
    bounds = [0, *(itertools.accumulate(values) if counted else values)]
    if bounds != sorted(bounds) or bounds[-1] > length:
        raise Forbidden(
            f"group_list gives a group of negative size, or groups beyond the {length} that x has "
            f"along its grouped axis. Check it against group_list_type={int(counted)}: {values}"
        )
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _multiply(out: Tensor, given: _Operands, spans: list[slice]) -> None:
    """Rows after the last group keep what they held."""
    for group, span in enumerate(spans):
        if out.dim() == 3:
            out[group] = given.x[:, span].float() @ given.weight[span].float()
        elif span.stop > span.start:
            a, b = given.x[span], given.weight[group]
            scale, bias = _part(given.scale, group), _part(given.bias, group)
            if a.dtype == int8:
                token_scale = _part(given.per_token_scale, span)
                out[span] = dequantised_product(a, b, scale, token_scale, bias)
            else:
                out[span] = a.float() @ b.float() + (0 if bias is None else bias.float())


def _part(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def touched(x: Operand, weight: Operand, out: Operand, spans: list[slice]) -> tuple[Ranges, Ranges]:
    """The rows that the groups touch, and the weights: none of an empty group."""

    def part(operand: Operand, axis: int, span: slice) -> tuple[int, int]:
        shape = (*operand.shape[:axis], span.stop - span.start, *operand.shape[axis + 1 :])
        skipped = span.start * operand.strides[axis] * operand.dtype.itemsize
        return operand.address + skipped, dataclasses.replace(operand, shape=shape).bytes

    used = slice(0, spans[-1].stop)
    if (len(weight.shape), len(out.shape)) == (2, 3):
        return [part(x, 1, used), (out.address, out.bytes)], [part(weight, 0, used)]
    busy = [slice(group, group + 1) for group, span in enumerate(spans) if span.stop > span.start]
    return [part(x, 0, used), part(out, 0, used)], [part(weight, 0, one) for one in busy]
