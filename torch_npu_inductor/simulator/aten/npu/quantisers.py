"""torch_npu's operators that end in int8 activations, on the host. They follow torch_npu's docs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64, uint8

from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    FLOATS,
    VendorCall,
    quantised_rows,
    vendor_kernels,
)
from torch_npu_inductor.simulator.aten.operators import Arguments

# By their numbers in c10::ScalarType, where qint8, quint8 and qint32 are 12 to 14.
_QUANTISED = {0: uint8, 1: int8, 3: int32, 12: int8, 13: uint8, 14: int32}


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    return vendor_kernels(
        npu_quantize=_quantize,
        npu_dequant_swiglu_quant=_dequant_swiglu_quant,
        npu_add_rms_norm_dynamic_quant=_add_rms_norm_dynamic_quant,
    )


def _quantize(call: VendorCall) -> Tensor:
    x, scales, zeros, axis = (call[name] for name in ("input", "scales", "zero_points", "axis"))
    divides, dtype = call["div_mode"], _QUANTISED.get(call["dtype"])
    call.simulate_only(dtype == int8 or (divides and dtype is not None), f"dtype={call['dtype']}")
    call.require(x.dtype in FLOATS, f"the input must be one of {FLOATS}")
    call.require(-x.dim() <= axis < x.dim(), "axis must be an axis of the input")
    if divides:
        call.require(scales.dtype in (float32, bfloat16), "scales must be float32 or bfloat16")
        allowed: tuple[torch.dtype, ...] = (int8, uint8, int32, bfloat16)
    else:
        call.require(axis >= -2, "axis must be -2 or more")
        call.require(scales.dtype == x.dtype, "scales must have the input's dtype")
        axis, allowed = axis if axis == -2 else -1, (x.dtype,)
    call.require(zeros is None or zeros.dtype in allowed, f"zero_points must be one of {allowed}")
    along = [1] * x.dim()
    along[axis] = count = scales.numel()
    call.require(
        count in (1, x.shape[axis])
        and list(scales.shape) in ([count], along)
        and (zeros is None or zeros.shape == scales.shape),
        "scales and zero_points must hold one value, or one for each element along axis",
    )
    out = x.new_empty(x.shape, dtype=dtype)
    limits = torch.iinfo(out.dtype)

    def compute(given: Arguments) -> Tensor:
        values, scale = given["input"].float(), given["scales"].float().reshape(along)
        values = values / scale if divides else values * scale
        if given["zero_points"] is not None:
            values = values + given["zero_points"].reshape(along)
        return values.double().round().clamp(limits.min, limits.max)

    call.stream(compute, out)
    return out


def _dequant_swiglu_quant(call: VendorCall) -> tuple[Tensor, Tensor]:
    x, counts = call["x"], call["group_index"]
    call.simulate_only(call["quant_mode"] == 1, "static quantisation")
    call.simulate_only(call.dtype("dst_type", int8) == int8, "a dst_type other than int8")
    call.simulate_only(call["activate_dim"] in (None, -1, 1), "another activate_dim")
    call.simulate_without("bias", "quant_offset", "round_mode", "swiglu_mode")
    call.require(x.dim() == 2 and x.shape[1] % 2 == 0, "x must be a matrix with an even width")
    call.require(x.dtype in (int32, float16, bfloat16), "x must be int32, float16 or bfloat16")
    call.require(
        (call["activation_scale"] is not None) == (x.dtype == int32),
        "an int32 x needs activation_scale, and no other x takes it",
    )
    call.require(
        counts is None or (counts.dim(), counts.dtype) == (1, int64),
        "group_index must be an int64 vector",
    )
    (rows, width), groups = x.shape, 1 if counts is None else len(counts)
    for name, shape, dtypes in (
        ("weight_scale", (groups, width), (float32,)),
        ("activation_scale", (rows, 1), (float32,)),
        ("quant_scale", (groups, width // 2), FLOATS),
    ):
        scale = call[name]
        call.require(
            scale is None
            or (
                scale.dtype in dtypes and scale.squeeze().shape == tuple(n for n in shape if n != 1)
            ),
            f"{name} must have the shape {shape} and a dtype among {dtypes}",
        )
    outputs = x.new_empty(rows, width // 2, dtype=int8), x.new_empty(rows, dtype=float32)
    call.stream(_gate_and_quantise, *outputs)
    return outputs


def _gate_and_quantise(given: Arguments) -> tuple[Tensor, Tensor]:
    x = given["x"].float()
    counts = torch.tensor([len(x)]) if given["group_index"] is None else given["group_index"]
    group = torch.repeat_interleave(counts)
    if len(group) > len(x):
        raise IndexError(f"group_index counts {len(group)} rows, and x has {len(x)}")
    used = x[: len(group)]
    if given["weight_scale"] is not None:
        used = used * given["weight_scale"].reshape(len(counts), -1)[group]
    if given["activation_scale"] is not None:
        used = used * given["activation_scale"].reshape(-1, 1)[: len(group)]
    gate, up = used.chunk(2, 1)[:: 1 if given["activate_left"] else -1]
    gated = torch.nn.functional.silu(gate) * up
    if given["quant_scale"] is not None:
        gated = gated * given["quant_scale"].reshape(len(counts), -1)[group]
    # Rows past the last group hold garbage on a card.
    unused = torch.full((len(x) - len(group), gated.shape[1]), torch.nan)
    return quantised_rows(torch.cat((gated, unused)))


def _add_rms_norm_dynamic_quant(call: VendorCall) -> tuple[Tensor, ...]:
    x1, x2 = call["x1"], call["x2"]
    smoothed = [call[f"smooth_scale{number}"] is not None for number in (1, 2)]
    wanted = call["output_mask"] or [True, all(smoothed)]
    call.simulate_only(call.dtype("y_dtype", int8) == int8, "a y_dtype other than int8")
    call.require(x1.dtype in (float16, bfloat16), "x1 must be float16 or bfloat16")
    call.require(2 <= x1.dim() <= 8 and x1.numel() > 0, "x1 must have 2 to 8 axes, none empty")
    call.require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "x2 must have x1's shape and dtype")
    for name in ("gamma", "beta", "smooth_scale1", "smooth_scale2"):
        row = call[name]
        like_a_row = row is None or (row.shape, row.dtype) == (x1.shape[-1:], x1.dtype)
        call.require(like_a_row, f"{name} must have the dtype and shape of one row of x1")
    call.require(
        any(wanted) and all(want or not has for want, has in zip(wanted, smoothed, strict=True)),
        "output_mask must ask for an output, and for each that has a smooth scale",
    )
    total = x1.new_empty(x1.shape)
    values = [x1.new_empty(x1.shape if want else (), dtype=int8) for want in wanted]
    scales = [x1.new_empty(x1.shape[:-1] if want else (), dtype=float32) for want in wanted]
    asked = [index for index in (0, 1) if wanted[index]]

    def compute(given: Arguments) -> list[Any]:
        x = given["x1"].float() + given["x2"].float()
        y = torch.nn.functional.rms_norm(x, x.shape[-1:], given["gamma"].float(), given["epsilon"])
        y = y if given["beta"] is None else y + given["beta"]
        smooth = [given[f"smooth_scale{index + 1}"] for index in asked]
        return [x, [quantised_rows(y if scale is None else y * scale) for scale in smooth]]

    call.stream(compute, total, *(part[index] for index in asked for part in (values, scales)))
    return *values, total, *scales
