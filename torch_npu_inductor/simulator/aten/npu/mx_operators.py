"""torch_npu's MXFP8 operators on the host, for Ascend 950.

They follow CANN's docs for aclnnQuantMatmulV5, aclnnGroupedMatmulV5 and aclnnDynamicMxQuant. No
published time covers them, so a matmul is timed as one of 8-bit matrices on the cube cores alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int64, uint8

from catlass_templates.chips import ASCEND_950
from catlass_templates.tiling import ceil_div
from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten.npu import grouped_operators, quant_operators
from torch_npu_inductor.simulator.aten.npu.quant_operators import VendorCall, is_transposed, on_host
from torch_npu_inductor.simulator.aten.operators import snapshot
from torch_npu_inductor.simulator.clock import matmul_model, operator_clock
from torch_npu_inductor.simulator.operands import Operand

Kernel = Callable[..., Any]

_E4M3, _E5M2, _E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
# By c10's numbers, and by CANN's with torch_npu's offset of 256.
_DTYPES = {23: _E5M2, 24: _E4M3, 44: _E8M0, 291: _E5M2, 292: _E4M3, 293: _E8M0}
_LARGEST_EXPONENT = {_E4M3: 8, _E5M2: 15}
_BLOCK, _PAIR = 32, 64


def kernels() -> dict[str, Kernel]:
    """Device kernels by operator name. The matmuls leave other dtypes to those they replace."""
    others = quant_operators.kernels() | grouped_operators.kernels()
    npu = torch.ops.npu
    made = {
        "npu::npu_dynamic_mx_quant": quant_operators.vendor_kernel(
            npu.npu_dynamic_mx_quant.default, _dynamic_mx_quant
        )
    }
    for name, step in (("npu_quant_matmul", _dense), ("npu_grouped_matmul", _grouped)):
        kernel = quant_operators.vendor_kernel(getattr(npu, name).default, step)
        made[f"npu::{name}"] = functools.partial(_by_dtype, kernel, others[f"npu::{name}"])
    return made


def _by_dtype(for_fp8: Kernel, otherwise: Kernel, x: Any, *args: Any, **kwargs: Any) -> Any:
    is_fp8 = any(each.dtype in _LARGEST_EXPONENT for each in ([x] if torch.is_tensor(x) else x))
    return (for_fp8 if is_fp8 else otherwise)(x, *args, **kwargs)


def _dense(call: VendorCall) -> Tensor:
    a, b, of_a, of_b, bias = (call[x] for x in ("x1", "x2", "pertoken_scale", "scale", "bias"))
    call.simulate_without("offset", "y_scale")
    check(call, a, b, of_a, of_b, "x1_dtype x2_dtype pertoken_scale_dtype scale_dtype")
    call.simulate_only(b.dim() == 2, "a batch of float8 matrices")
    call.require(list(call["group_sizes"] or [1, 1, 32]) == [1, 1, 32], "group_sizes is [1, 1, 32]")
    is_row = bias is None or (bias.dtype, bias.shape) == (float32, b.shape[1:])
    call.require(is_row, "the bias must be float32, of shape (n,)")
    out = a.new_empty(len(a), b.shape[1], dtype=_output_dtype(call))
    kept, target = snapshot((a, b, of_a, of_b, bias)), Operand.of(out)
    matmul = _timed(len(a), b.shape[1], a.shape[1], 1)

    def body(run: tasks.Run) -> Any:
        if not run.timing_only:
            *matrices, row = on_host(kept)
            target.write(product(*matrices) + (0 if row is None else row))
        return operator_clock.matmul_ns(run.device, quant_operators.ranges_of(kept, target), matmul)

    tasks.launch(call.name, call.device, body, call=(snapshot(call.arguments), target))
    return out


def _grouped(call: VendorCall) -> list[Tensor]:
    call.simulate_without("offset", "antiquant_scale", "antiquant_offset", "act_type")
    lists = [call[name] or [None] for name in ("x", "weight", "per_token_scale", "scale")]
    call.simulate_only(all(len(tensors) == 1 for tensors in lists), "a tensor for each group")
    call.simulate_only(call["group_type"] == 0, "float8 groups that are not along m")
    call.simulate_only(call["group_list_type"] in (None, 0, 1), "group_list_type=2")
    call.require(call["split_item"] in (2, 3), "one output needs split_item 2 or 3")
    call.require(not call["bias"], "MXFP8 groups take no bias")
    (a, b, of_a, of_b), group_list = (tensors[0] for tensors in lists), call["group_list"]
    names = "x_dtype weight_dtype per_token_scale_dtype scale_dtype"
    check(call, a, b, of_a, of_b, names)
    listed = group_list is not None and group_list.dtype == int64 and b.dim() == 3
    call.require(
        listed and group_list.shape == b.shape[:1], "group_list is an int64 for each weight"
    )
    out = a.new_empty(len(a), b.shape[2], dtype=_output_dtype(call))
    kept, target, ends = snapshot((a, b, of_a, of_b)), Operand.of(out), snapshot(group_list)
    (m, k), n, counted = a.shape, b.shape[2], call["group_list_type"] == 1

    def body(run: tasks.Run) -> Any:
        spans = grouped_operators.spans_of(ends.on_host().tolist(), counted, m)
        busy = [(group, span) for group, span in enumerate(spans) if span.stop > span.start]
        for group, span in [] if run.timing_only else busy:
            x, weights, of_x, of_weights = on_host(kept)
            target.on_host()[span] = product(x[span], weights[group], of_x[span], of_weights[group])
        ranges = quant_operators.ranges_of(kept[0], kept[2], target)
        busy_weights, busy_scales = (
            [(x.address + group * x.strides[0], min(x.strides[0], x.bytes)) for group, _ in busy]
            for x in (kept[1], kept[3])
        )
        if not busy:
            return operator_clock.streaming_ns(run.device, [])
        matmul = _timed(spans[-1].stop / len(busy), n, k, len(busy)).grouped()
        return operator_clock.matmul_ns(run.device, ranges + busy_scales, matmul, busy_weights)

    tasks.launch(call.name, call.device, body, call=(snapshot(call.arguments), target))
    return [out]


def _timed(m: float, n: int, k: int, batch: int) -> matmul_model.Matmul:
    return matmul_model.Matmul(m, n, k, batch, 1, matmul_model.cube_slowdown(runtime.chip(), 1))


def check(
    call: VendorCall, a: Tensor, b: Tensor, of_a: Tensor | None, of_b: Tensor | None, names: str
) -> None:
    """`names` are the arguments that may retype the four tensors."""
    call.require(runtime.chip().arch == ASCEND_950, "only Ascend 950 multiplies float8")
    call.simulate_only(of_a is not None and of_b is not None, "float8 and fewer than two scales")
    assert of_a is not None and of_b is not None
    dtypes = [
        x.dtype if call[name] is None else _DTYPES.get(call[name])
        for x, name in zip((a, b, of_a, of_b), names.split(), strict=True)
    ]
    is_fp8 = dtypes[:2] == [a.dtype, b.dtype] and b.dtype in _LARGEST_EXPONENT
    is_mx = dtypes[2:] == [_E8M0] * 2 and of_a.element_size() == of_b.element_size() == 1
    call.simulate_only(is_fp8 and is_mx, "float8 other than by float8, with float8_e8m0fnu scales")
    call.simulate_only(a.dim() == 2 <= b.dim(), "a batch of float8 matrices")
    call.require(a.shape[1] == b.shape[-2], "the matrices must agree in k")
    call.simulate_only(a.numel() > 0 and b.numel() > 0, "an empty float8 matrix")
    pairs = ceil_div(a.shape[1], _PAIR)
    for x, scale, shape in (
        (a, of_a, (len(a), pairs, 2)),
        (b, of_b, (*b.shape[:-2], pairs, b.shape[-1], 2)),
    ):
        call.require(scale.shape == shape, f"a scale's shape must be {shape}")
        swapped = scale.stride(-3) == 2 and scale.stride(-2) == 2 * shape[-3]
        alike = 1 in shape[-3:-1] or swapped == is_transposed(x)
        call.require(alike, "a scale must be transposed if, and only if, its matrix is")


def _output_dtype(call: VendorCall) -> torch.dtype:
    dtype = call.dtype("output_dtype", torch.int8)
    call.require(dtype in (float16, bfloat16, float32), "output_dtype must be floating-point")
    return dtype


def product(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    def scaled(lines: Tensor, pairs: Tensor) -> Tensor:
        scales = pairs.view(_E8M0).float().flatten(1).repeat_interleave(_BLOCK, 1)
        return lines.float() * scales[:, : lines.shape[1]]

    return scaled(a, of_a) @ scaled(b.T, of_b.transpose(0, 1)).T


def float8_named(call: VendorCall, name: str) -> torch.dtype:
    call.simulate_only(_DTYPES.get(call[name]) in _LARGEST_EXPONENT, f"a {name} other than float8")
    return _DTYPES[call[name]]


def quantised_blocks(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values, and their scales as uint8."""
    length = x.shape[-1]
    pairs = ceil_div(length, _PAIR)
    rows = torch.nn.functional.pad(x.float(), (0, pairs * _PAIR - length))
    blocks = rows.unflatten(-1, (pairs, 2, _BLOCK))
    largest, limit = blocks.abs().amax(-1), torch.finfo(dtype).max
    codes = ((largest.view(torch.int32) >> 23) - _LARGEST_EXPONENT[dtype]).clamp(min=0)
    codes = torch.where(largest.isfinite(), codes, 255).to(uint8)
    values = (blocks / codes.view(_E8M0).float().unsqueeze(-1)).clamp(-limit, limit)
    return values.flatten(-3)[..., :length].to(dtype), codes


def _dynamic_mx_quant(call: VendorCall) -> tuple[Tensor, Tensor]:
    x = call["input"]
    call.require(runtime.chip().arch == ASCEND_950, "only Ascend 950 has it")
    call.require(x.dtype in (float16, bfloat16), "the input must be float16 or bfloat16")
    dtype = float8_named(call, "dst_type")
    call.simulate_only(call["axis"] in (-1, x.dim() - 1), "an axis other than the last")
    call.simulate_only(call["block_size"] == _BLOCK, f"a block_size other than {_BLOCK}")
    call.simulate_without("scale_alg")
    call.require(call["round_mode"] == "rint", "float8 takes only the round_mode 'rint'")
    pairs = ceil_div(x.shape[-1], _PAIR)
    outputs = x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:-1], pairs, 2, dtype=uint8)
    call.stream(lambda given: quantised_blocks(given["input"], dtype), *outputs)
    return outputs
