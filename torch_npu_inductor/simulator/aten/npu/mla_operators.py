"""torch_npu's operators around multi-head latent attention, on the host, by torch_npu's docs.

Two things that those do not promise are accepted, because vllm-ascend passes them on every card:
strided rows and caches, and an index of -1 for a padding token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, int64

from torch_npu_inductor.simulator import tasks
from torch_npu_inductor.simulator.aten.npu.norm_operators import normalise
from torch_npu_inductor.simulator.aten.npu.paged_attention import write_slots
from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    FLOATS,
    INNER_LIMIT,
    VendorCall,
    on_host,
    ranges_of,
    vendor_kernels,
)
from torch_npu_inductor.simulator.aten.npu.rotary_operators import rotated
from torch_npu_inductor.simulator.aten.operators import snapshot
from torch_npu_inductor.simulator.clock import operator_clock, operator_costs

_LATENT, _ROTATED = 512, 64
_AS_IT_IS, _SWAPPED = [0, 1, 2], [1, 0, 2]


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    return vendor_kernels(
        npu_interleave_rope=_interleave_rope,
        npu_kv_rmsnorm_rope_cache=_normalise_and_cache,
        npu_transpose_batchmatmul=_transposed_product,
    )


def _rotated_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The result has the even features first, and then the odd ones."""
    return rotated(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin, "half")


def _check_angles(call: VendorCall, x: Tensor, lengths: tuple[int, ...]) -> None:
    cos, sin = call["cos"], call["sin"]
    call.require(x.dtype in (float16, bfloat16), "the input must be float16 or bfloat16")
    call.require(cos.dtype == sin.dtype == x.dtype, "cos and sin must have the input's dtype")
    shapes = [(len(x), 1, length, _ROTATED) for length in lengths]
    call.require(cos.shape == sin.shape in shapes, f"cos and sin must have a shape of {shapes}")


def _interleave_rope(call: VendorCall) -> Tensor:
    x = call["x"]
    call.require(x.shape[3:] == (_ROTATED,), f"x must have four axes, and {_ROTATED} features")
    _check_angles(call, x, (1, x.shape[2]))
    out = x.new_empty(x.shape)
    call.stream(lambda given: _rotated_pairs(given["x"], given["cos"], given["sin"]), out)
    return out


def _normalise_and_cache(call: VendorCall) -> tuple[Tensor, ...]:
    kv, gamma, index, mode = (call[name] for name in ("kv", "gamma", "index", "cache_mode"))
    call.simulate_without("k_rope_scale", "c_kv_scale", "k_rope_offset", "c_kv_offset", "v")
    call.simulate_only(mode in ("PA", "PA_BNSD"), f"cache_mode={mode}")
    is_shaped = kv.dim() == 4 and kv.shape[1::2] == (1, _LATENT + _ROTATED)
    call.require(is_shaped, f"kv's shape must be (batch, 1, length, {_LATENT + _ROTATED})")
    _check_angles(call, kv, (kv.shape[2],))
    is_row = (gamma.shape, gamma.dtype) == ((_LATENT,), kv.dtype)
    call.require(is_row, f"gamma must hold {_LATENT} values of kv's dtype")
    is_listed = (index.shape, index.dtype) == ((kv.shape[:3].numel(),), int64)
    call.require(is_listed, "index must hold an int64 for each token")
    caches = call["k_cache"], call["ckv_cache"]
    for cache, width in zip(caches, (_ROTATED, _LATENT), strict=True):
        fits = (cache.shape[2:], cache.dtype) == ((1, width), kv.dtype)
        call.require(
            fits, f"a cache must have kv's dtype, and the shape (blocks, size, 1, {width})"
        )
    rows = [kv.new_empty(*kv.shape[:3], width) for width in (_ROTATED, _LATENT)]
    kept, targets = snapshot(call.arguments), snapshot(rows if call["is_output_kv"] else [])
    ranges = ranges_of(kept["kv"], kept["cos"], kept["sin"], targets)
    ranges += [(cache.data_ptr(), row.nbytes) for cache, row in zip(caches, rows, strict=True)]

    def body(run: tasks.Run) -> float:
        given = on_host(kept)
        latent, positional = given["kv"].split((_LATENT, _ROTATED), -1)
        values = (
            _rotated_pairs(positional, given["cos"], given["sin"]),
            normalise(latent, given["gamma"], given["epsilon"])[0],
        )
        for name, value in zip(("k_cache", "ckv_cache"), values, strict=True):
            write_slots(given[name], given["index"], value.reshape(-1, 1, value.shape[-1]))
        for target, value in zip(targets, values, strict=False):
            target.write(value)
        return operator_clock.streaming_ns(run.device, ranges)

    tasks.launch(call.name, call.device, body)
    return *caches, *rows


def _transposed_product(call: VendorCall) -> Tensor:
    x, weight, order = call["input"], call["weight"], call["perm_x1"] or _AS_IT_IS
    call.simulate_without("bias", "scale")
    call.simulate_only(call["batch_split_factor"] in (None, 1), "a batch_split_factor")
    call.require(x.dim() == weight.dim() == 3, "input and weight must have three axes")
    call.require(x.dtype == weight.dtype in FLOATS, f"both must be one of {FLOATS}")
    call.require(
        order in (_AS_IT_IS, _SWAPPED)
        and call["perm_x2"] in (None, _AS_IT_IS)
        and call["perm_y"] in (None, _SWAPPED),
        f"perm_x1 must be {_AS_IT_IS} or {_SWAPPED}, perm_x2 the first, and perm_y the second",
    )
    (batch, m, k), n = (x := x.permute(order)).shape, weight.shape[2]
    call.require(weight.shape[:2] == (batch, k), "input and weight must agree in the batch and k")
    call.require(k % 16 == n % 16 == 0, "k and n must be multiples of 16")
    longest = max(batch, n, k * batch if order == _SWAPPED else k)
    call.require(longest <= INNER_LIMIT, f"the batch and each row may be {INNER_LIMIT} at most")
    out = x.new_empty(m, batch, n)
    kept, target = snapshot({"self": x, "mat2": weight}), snapshot(out)
    cost = operator_costs.cost_of("aten::bmm", kept, [target])

    def body(run: tasks.Run) -> float:
        if not run.timing_only:
            a, b = on_host(kept).values()
            target.write((a.float() @ b.float()).transpose(0, 1))
        return cost(run.device)

    tasks.launch(call.name, call.device, body, call=(kept, target))
    return out
