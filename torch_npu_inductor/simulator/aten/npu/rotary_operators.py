"""torch_npu's rotary position embeddings, on the host. They follow torch_npu's docs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.simulator import runtime
from torch_npu_inductor.simulator.aten.npu.quant_operators import FLOATS, VendorCall, vendor_kernels
from torch_npu_inductor.simulator.aten.operators import Arguments

_MODES = ("half", "interleave")
_HEAD_SIZE_LIMIT = 896
_HEAD_AXES = {"BSND": 2, "TND": 1, "SBND": 2, "BNSD": 1}
_ATLAS_A2 = 2201


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    return vendor_kernels(
        npu_rotary_mul=_rotary_mul,
        npu_rotary_mul_backward=_rotary_mul_backward,
        npu_apply_rotary_pos_emb=_apply_in_place,
    )


def _turned(x: Tensor, mode: str) -> Tensor:
    """Each pair of features, turned by a quarter."""
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat((-second, first), -1)
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    return x.float() * cos.float() + _turned(x.float(), mode) * sin.float()


def _check_rotary_mul(call: VendorCall) -> None:
    x, cos, sin = call["input"], call["r1"], call["r2"]
    call.require(call["rotary_mode"] in _MODES, f"rotary_mode must be one of {_MODES}")
    call.require(all(t.dtype in FLOATS for t in (x, cos, sin)), f"dtypes must be among {FLOATS}")
    call.require(x.dim() in (3, 4), "the input must have 3 or 4 axes")
    size = x.shape[-1]
    call.require(
        size % 2 == 0 and size < _HEAD_SIZE_LIMIT,
        f"the last axis must be even and under {_HEAD_SIZE_LIMIT}",
    )
    call.require(
        cos.shape == sin.shape
        and (cos.dim(), cos.shape[-1]) == (x.dim(), size)
        and all(mine in (1, full) for mine, full in zip(cos.shape, x.shape, strict=True)),
        "r1 and r2 must have the input's shape, or 1 on leading axes",
    )


def _rotary_mul(call: VendorCall) -> Tensor:
    call.simulate_without("rotate")
    _check_rotary_mul(call)
    out = call["input"].new_empty(call["input"].shape)
    call.stream(lambda on: rotated(on["input"], on["r1"], on["r2"], on["rotary_mode"]), out)
    return out


def _rotary_mul_backward(call: VendorCall) -> tuple[Tensor, ...]:
    def compute(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
        grad, x, cos, sin = (given[name].float() for name in ("grad", "input", "r1", "r2"))
        return (
            grad * cos - _turned(grad * sin, given["rotary_mode"]),
            (grad * x).sum_to_size(cos.shape),
            (grad * _turned(x, given["rotary_mode"])).sum_to_size(sin.shape),
        )

    _check_rotary_mul(call)
    grads = tuple(call["input"].new_empty(call[name].shape) for name in ("input", "r1", "r2"))
    call.stream(compute, *grads)
    return grads


def _apply_in_place(call: VendorCall) -> tuple[Tensor, Tensor]:
    query, key, cos, sin = (call[name] for name in ("query", "key", "cos", "sin"))
    layout, mode = call["layout"], call["rotary_mode"]
    call.require(layout in _HEAD_AXES, f"layout must be one of {tuple(_HEAD_AXES)}")
    call.require(
        all((t.dim(), t.dtype) == (len(layout), query.dtype) for t in (query, key, cos, sin))
        and query.dtype in FLOATS,
        f"all four tensors must have {len(layout)} axes and one floating-point dtype",
    )
    one_head = query.narrow(_HEAD_AXES[layout], 0, 1).shape
    shapes = [one_head]
    if runtime.chip().arch.number == _ATLAS_A2:
        call.require(layout in ("BSND", "TND") and mode == "half", "it takes BSND or TND, by half")
        call.require(query.shape[-1] in (64, 128), "the last axis must be 64 or 128")
    elif "B" in layout:
        shapes.append(
            torch.Size(1 if a == "B" else n for a, n in zip(layout, one_head, strict=True))
        )
    call.simulate_only(mode in _MODES, f"rotary_mode={mode}")
    call.simulate_only(cos.shape[-1] == query.shape[-1], "a partial rotation")
    call.require(
        key.narrow(_HEAD_AXES[layout], 0, 1).shape == one_head,
        "key may differ from query only in its number of heads",
    )
    call.require(cos.shape == sin.shape in shapes, f"cos and sin must have the shape {one_head}")
    call.stream(
        lambda on: [rotated(on[name], on["cos"], on["sin"], mode) for name in ("query", "key")],
        query,
        key,
    )
    return query, key
