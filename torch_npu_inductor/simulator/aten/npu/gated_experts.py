"""The grouped matmul that goes on to SwiGLU and quantises that, on the host.

It follows torch_npu's docs for npu_grouped_matmul_swiglu_quant_v2. As in the source of CANN's
kernels, int8 keeps float32 until it is quantised, and MXFP8 is quantised from bfloat16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, int8, int64

from catlass_templates.chips import ASCEND_950
from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten import formats
from torch_npu_inductor.simulator.aten.npu import grouped_operators, mx_operators
from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    FLOATS,
    INNER_LIMIT,
    VendorCall,
    dequantised_product,
    on_host,
    quantised_rows,
    vendor_kernels,
)
from torch_npu_inductor.simulator.aten.operators import snapshot
from torch_npu_inductor.simulator.clock import matmul_model, operator_clock, vector_model

_PER_TOKEN, _MX = 0, 2
_WIDEST_ON_ATLAS = 10240
_MX_WIDTH_STEP = 128


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    return vendor_kernels(npu_grouped_matmul_swiglu_quant_v2=_of_torch_npu)


def _of_torch_npu(call: VendorCall) -> tuple[Tensor, Tensor]:
    call.simulate_without("smooth_scale", "weight_assist_matrix")
    call.require(call["bias"] is None, "it takes no bias")
    call.simulate_only(len(call["weight"]) == len(call["weight_scale"]) == 1, "several weights")
    call.require(call["group_list_type"] in (None, 0, 1), "group_list_type must be 0 or 1")
    (weight,), (scale,), counted = (
        call["weight"],
        call["weight_scale"],
        call["group_list_type"] == 1,
    )
    modes = call["dequant_mode"] or _PER_TOKEN, call["quant_mode"] or _PER_TOKEN
    call.simulate_only(modes in ((_PER_TOKEN,) * 2, (_MX,) * 2), f"the modes {modes}")
    call.simulate_only(call["dequant_dtype"] in (None, 0, 6), "a dequant_dtype other than float32")
    if modes[0] == _MX:
        return _in_mxfp8(call, weight, scale, counted)
    call.simulate_without("x_dtype", "weight_dtype", "weight_scale_dtype", "x_scale_dtype")
    call.simulate_only(call["quant_dtype"] in (None, 0, 1), "a quant_dtype other than int8")
    return in_int8(call, weight, scale, counted)


def in_int8(
    call: VendorCall, weight: Tensor, scale: Tensor, counted: bool, limit: float = 0
) -> tuple[Tensor, Tensor]:
    x, tokens = call["x"], call["x_scale"]
    call.simulate_only(x.dtype == weight.dtype == int8, f"{x.dtype} by {weight.dtype}")
    m, n, k, groups = _sizes(call, weight)
    call.require(scale.shape == (groups, n), "weight_scale's shape must be (groups, n)")
    call.require(scale.dtype in FLOATS, f"weight_scale must be one of {FLOATS}")
    call.require((tokens.shape, tokens.dtype) == ((m,), float32), "x_scale must be m of float32")
    if runtime.chip().arch != ASCEND_950:
        call.require(formats.is_fractal(weight), "weight must be in FRACTAL_NZ")
        call.require(n % 32 == k % 16 == 0, "weight must be of whole fractals")
        is_small = n <= _WIDEST_ON_ATLAS and k <= INNER_LIMIT
        call.require(is_small, f"n may be {_WIDEST_ON_ATLAS} at most, and k {INNER_LIMIT}")

    def compute(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> tuple[Tensor, Tensor]:
        return quantised_rows(gated(dequantised_product(a, b, of_b, of_a, None), limit))

    outputs = x.new_empty(m, n // 2), x.new_empty(m, dtype=float32)
    _launch(call, weight, scale, counted, compute, outputs)
    return outputs


def gated(both: Tensor, limit: float = 0) -> Tensor:
    """A positive `limit` is the most that the gate can be, and the up projection's magnitude."""
    gate, up = both.chunk(2, -1)
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return torch.nn.functional.silu(gate) * up


def _in_mxfp8(
    call: VendorCall, weight: Tensor, scale: Tensor, counted: bool
) -> tuple[Tensor, Tensor]:
    x, dtype = call["x"], mx_operators.float8_named(call, "quant_dtype")
    names = "x_dtype weight_dtype x_scale_dtype weight_scale_dtype"
    mx_operators.check(call, x, weight, call["x_scale"], scale, names)
    call.simulate_only(call["weight_scale_dtype"] is not None, "no weight_scale_dtype")
    m, n, *_ = _sizes(call, weight)
    call.require(n % _MX_WIDTH_STEP == 0, f"n must be a multiple of {_MX_WIDTH_STEP}")
    is_usual = x.dtype == weight.dtype == dtype == torch.float8_e4m3fn
    call.require(is_usual or not formats.is_fractal(weight), "FRACTAL_NZ needs float8_e4m3fn")

    def compute(*operands: Tensor) -> tuple[Tensor, Tensor]:
        values = gated(mx_operators.product(*operands)).to(bfloat16)
        values, codes = mx_operators.quantised_blocks(values, dtype)
        return values, codes.view(torch.float8_e8m0fnu)

    scales = x.new_empty(m, n // _MX_WIDTH_STEP, 2, dtype=torch.float8_e8m0fnu)
    outputs = x.new_empty(m, n // 2, dtype=dtype), scales
    _launch(call, weight, scale, counted, compute, outputs)
    return outputs


def _sizes(call: VendorCall, weight: Tensor) -> tuple[int, int, int, int]:
    x, listed = call["x"], call["group_list"]
    call.simulate_only(weight.dim() != 5, "a weight that is shaped as its fractals")
    call.require((x.dim(), weight.dim()) == (2, 3), "x must have two axes, and weight three")
    groups, k, n = weight.shape
    call.require(x.shape[1] == k and n % 2 == 0, "x and weight must agree in k, and n be even")
    call.require(0 < groups <= grouped_operators.MOST_GROUPS, "it has no groups, or too many")
    is_listed = (listed.shape, listed.dtype) == ((groups,), int64)
    call.require(is_listed, "group_list must hold an int64 for each weight")
    return len(x), n, k, groups


def _launch(
    call: VendorCall,
    weight: Tensor,
    scale: Tensor,
    counted: bool,
    compute: Callable[..., tuple[Tensor, Tensor]],
    outputs: tuple[Tensor, Tensor],
) -> None:
    """`compute` gets a group's rows, its weight, and their scales. Later rows are not written."""
    kept, targets = snapshot((call["x"], weight, call["x_scale"], scale)), snapshot(outputs)
    listed, (m, k), n = snapshot(call["group_list"]), call["x"].shape, weight.shape[2]
    slowdown, is_int8 = matmul_model.cube_slowdown(runtime.chip(), 1), weight.dtype == int8

    def body(run: tasks.Run) -> float:
        spans = grouped_operators.spans_of(listed.on_host().tolist(), counted, m)
        busy = [(group, span) for group, span in enumerate(spans) if span.stop > span.start]
        if not run.timing_only:
            a, b, of_a, of_b = on_host(kept)
            for group, span in busy:
                results = compute(a[span], b[group], of_a[span], of_b[group])
                for target, result in zip(targets, results, strict=True):
                    target.on_host()[span] = result
        ranges, weights = grouped_operators.touched(kept[0], kept[1], targets[0], spans)
        if not (busy and n and k):
            return operator_clock.streaming_ns(run.device, ranges)
        ranges = [*ranges, *grouped_operators.touched(kept[2], kept[3], targets[1], spans)[1]]
        rows = spans[-1].stop
        sizes = rows / len(busy), n, k, len(busy), 1
        matmul = matmul_model.Matmul(*sizes, slowdown, mixed=True).grouped()
        time = operator_clock.matmul_ns(run.device, ranges, matmul, weights)
        if not is_int8:  # A block's scale needs only its own tile.
            return time
        # The vector cores start on the int32 sums only when the cube cores have made them all.
        sums = vector_model.by_rows([4 * rows * n], rows, rows * n)
        return operator_clock.followed_ns(time, sums, "swiglu")

    tasks.launch(call.name, call.device, body, call=(snapshot(call.arguments), targets))
