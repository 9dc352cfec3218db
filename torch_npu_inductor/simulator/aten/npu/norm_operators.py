"""torch_npu's RMS norms and SwiGLU, on the host.

They follow torch_npu's docs and CANN's for aclnnRmsNorm, aclnnAddRmsNorm and aclnnSwiGlu.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from torch_npu_inductor.simulator.aten.npu.quant_operators import VendorCall, vendor_kernel
from torch_npu_inductor.simulator.aten.operators import Arguments

_MOST_AXES = 8


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    steps = {"npu_rms_norm": _rms_norm, "npu_add_rms_norm": _add_rms_norm, "npu_swiglu": _swiglu}
    return {
        f"npu::{name}": vendor_kernel(getattr(torch.ops.npu, name).default, step)
        for name, step in steps.items()
    }


def normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The normalised CPU tensor and the reciprocal of its root mean square, both in float32."""
    x = x.float()
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma.float(), rstd


def _rms_norm(call: VendorCall) -> tuple[Tensor, Tensor]:
    outputs = _norm_outputs(call, _checked(call, "input"))
    call.stream(lambda given: normalise(given["input"], given["gamma"], given["epsilon"]), *outputs)
    return outputs


def gemma_rms_norm(call: VendorCall) -> tuple[Tensor, Tensor]:
    """vllm-ascend's. It scales by one more than gamma."""
    outputs = _norm_outputs(call, _checked(call, "x"))
    call.stream(lambda on: normalise(on["x"], on["gamma"].float() + 1, on["epsilon"]), *outputs)
    return outputs


def _add_rms_norm(call: VendorCall) -> tuple[Tensor, Tensor, Tensor]:
    x1, x2 = _checked(call, "x1"), call["x2"]
    call.require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "x2 must have x1's shape and dtype")
    outputs = *_norm_outputs(call, x1), x1.new_empty(x1.shape)
    call.stream(_add_and_normalise, *outputs)
    return outputs


def _add_and_normalise(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    total = given["x1"] + given["x2"]
    return *normalise(total, given["gamma"], given["epsilon"]), total


def _norm_outputs(call: VendorCall, x: Tensor) -> tuple[Tensor, Tensor]:
    gamma = call["gamma"]
    kept_axes = x.dim() - gamma.dim()
    matches = 0 < gamma.dim() <= x.dim() and gamma.shape == x.shape[kept_axes:]
    call.require(matches, "gamma's shape must be that of the input's last axes")
    call.require(gamma.dtype == x.dtype, "gamma must have the input's dtype")
    return empty_outputs(x, gamma)


def empty_outputs(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    rstd_shape = *x.shape[: -gamma.dim()], *[1] * gamma.dim()
    return x.new_empty(x.shape), x.new_empty(rstd_shape, dtype=float32)


def _swiglu(call: VendorCall) -> Tensor:
    x, dim = _checked(call, "input"), call["dim"]
    call.require(-x.dim() <= dim < x.dim(), "dim must be an axis of the input")
    call.require(x.shape[dim] % 2 == 0, "the input's size along dim must be even")
    out = x.new_empty(x.narrow(dim, 0, x.shape[dim] // 2).shape)
    call.stream(_gate, out)
    return out


def _gate(given: Arguments) -> Tensor:
    gate, up = given["input"].float().tensor_split(2, given["dim"])
    return torch.nn.functional.silu(gate) * up


def _checked(call: VendorCall, name: str) -> Tensor:
    x: Tensor = call[name]
    floating = x.dtype in (float16, bfloat16, float32)
    call.require(floating, f"{name} must be float16, bfloat16 or float32")
    call.require(1 <= x.dim() <= _MOST_AXES, f"{name} must have 1 to {_MOST_AXES} axes")
    return x
