"""From the q, k and v projections to attention: csrc/decoding/rotate_and_cache.cpp."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from catlass_templates import DType
from catlass_templates.graph.fusion import Norm
from catlass_templates.problem import Format
from catlass_templates.tiling import ceil_div
from torch_npu_inductor import installation, results
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.ops.operands import dtype_name
from torch_npu_inductor.ops.prologues import normalised
from torch_npu_inductor.workbench.kernel import LoadedKernel, load_kernel
from torch_npu_inductor.workbench.own_kernels import OwnKernel, difference

SOURCE = installation.CSRC / "decoding" / "rotate_and_cache.cpp"
HEAD_SIZES = range(32, 257, 16)
DTYPES = torch.float16, torch.bfloat16
_LAYOUT = struct.Struct("=16q3if")
_PIECE = 4096
_WIDEST_STRIDE = 2**30
_STRIDED = "key_cache", "value_cache", "q", "k", "v", "cos", "sin"


class Step(NamedTuple):
    """The kernel's tensors, in its order. It says what they mean, as does `Layout` there.

    `q`, `k` and `v` are [tokens, heads, size], and a cache is [pages, tokens, heads, size].
    """

    key_cache: Tensor
    value_cache: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    positions: Tensor | None
    slots: Tensor
    norm: Norm
    sequence: int = 0


def rotate_and_cache(step: Step, returns_k: bool) -> list[Tensor]:
    """Writes to the caches, and gives the rotated q and perhaps k."""
    q = step.q
    reason = why_not(step)
    kernel = None if reason or not len(q) else KERNEL.get(q.dtype, q.device)
    if kernel:
        return launch(kernel, step, returns_k)
    if len(q):
        reason = reason or "its kernel cannot be built here, or was first needed during a capture"
        _report(q.shape[1:].numel(), dtype_name(q.dtype), reason)
    return in_torch(step)[: 1 + returns_k]


def why_not(step: Step) -> str | None:
    keys, values = step[:2]
    floats = [x for x in step[:9] if isinstance(x, Tensor)]
    if step.q.dtype not in DTYPES or any(x.dtype != step.q.dtype for x in floats):
        return "its tensors are not all float16, or all bfloat16"
    if step.q.shape[-1] not in HEAD_SIZES:
        return "a head's size is not a multiple of 16, from 32 to 256"
    if keys.stride() != values.stride() or keys.stride(-1) != 1 or not keys.numel():
        return "the caches differ in their strides, are empty, or have no contiguous heads"
    if keys.shape[2] > 1 and not keys.shape[3] <= keys.stride(2) < _WIDEST_STRIDE:
        return "a cache's heads overlap, or are 2^30 or more elements apart"
    if any(format_of(x) is not Format.ND for x in floats):
        return "one of its tensors is in a private format"
    return None


def load(dtype: torch.dtype) -> LoadedKernel:
    name = f"rotate_and_cache<{DType(dtype_name(dtype)).cpp_name}>"
    return load_kernel(SOURCE, name, strided=_STRIDED, auto_sync=False)


def launch(kernel: LoadedKernel, step: Step, returns_k: bool) -> list[Tensor]:
    keys, slots, norm = step.key_cache, step.slots.contiguous(), step.norm
    q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (step.q, step.k, step.v))
    cos, sin, *others = (x if x is None else x.contiguous() for x in step[5:10])
    outputs = [x.new_empty(x.shape) for x in (q, k)[: 1 + returns_k]]
    (tokens, q_heads, width), kv_heads = q.shape, k.shape[1]
    layout = _LAYOUT.pack(
        *(tokens, q_heads, kv_heads, width, q.stride(0), k.stride(0), v.stride(0)),
        *(len(step.cos), width, *keys.shape[:2], *keys.stride()[:3]),
        *(slots.numel() * slots.dim(), step.sequence, slots.itemsize),
        *(norm.rounds, norm.adds_one, norm.epsilon),
    )
    pieces = tokens * sum(ceil_div(heads, _PIECE // width) for heads in (q_heads, kv_heads))
    blocks = min(_vector_cores(q.device), pieces)
    written = *(*outputs, None)[:2], keys, step.value_cache
    kernel[blocks](*written, q, k, v, cos, sin, *others, slots, layout)
    return outputs


def by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def in_torch(step: Step) -> list[Tensor]:
    """It never waits for the device, so it can be captured."""
    tokens, device = len(step.q), step.q.device
    numbers = torch.arange(tokens, device=device)
    rows = numbers % max(len(step.cos), 1) if step.positions is None else step.positions
    cos = step.cos[rows, None].float()
    if step.sin is None:
        cos, sin = (half.repeat(1, 1, 2) for half in cos.chunk(2, -1))
    else:
        sin = step.sin[rows, None].float()

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        values = (x if weight is None else normalised(x, weight, step.norm)).float()
        return by_halves(values, cos, sin).to(x.dtype).contiguous()

    q, k = rotated(step.q, step.q_weight), rotated(step.k, step.k_weight)
    slots, page_tokens = step.slots.long(), step.key_cache.shape[1]
    for cache, x in (step.key_cache, k), (step.value_cache, step.v):
        if step.sequence:
            places = slots if slots.dim() else slots + numbers[: step.sequence]
            cache[:, places] = x.unflatten(0, (-1, step.sequence)).to(cache.dtype)
        elif len(slots):
            # A token with no slot repeats another's write, or else one of what is there.
            has_slot = slots >= 0
            source = numbers[: len(slots)].where(has_slot, has_slot.int().argmax())
            slot = slots[source].clamp(min=0)
            place = slot // page_tokens, slot % page_tokens
            cache[place] = (
                x[source].to(cache.dtype).where(has_slot[source, None, None], cache[place])
            )
    return [q, k]


def fault_of(kernel: LoadedKernel, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compares it with torch on samples of a paged cache with norms, and a static one without."""
    generator = torch.Generator("cpu").manual_seed(0)

    def sample(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def listed(*values: int) -> Tensor:
        return torch.tensor(values, device="cpu")

    given = *sample(2, 2, 4, 2, 128), sample(4, 3, 128), *sample(2, 4, 2, 128), sample(2, 128)
    slots, norm = listed(7, -1, 0, 2).int(), Norm(1e-2, True)
    paged = None, sample(128), sample(128), listed(1, 0, 0, 1), slots, norm, 0
    static = sample(2, 128), None, None, None, listed(1)[0], norm, 2
    for step in Step._make((*given, *paged)), Step._make((*given, *static)):
        moved = Step._make(x.to(device) if isinstance(x, Tensor) else x for x in step)
        got = *launch(kernel, moved, True), moved.key_cache, moved.value_cache
        expected = *in_torch(step), step.key_cache, step.value_cache
        # torch rounds the norm's result too, before the halves cancel.
        most = 4 * torch.finfo(dtype).eps
        faults = (difference(kernel, *pair, most) for pair in zip(got, expected, strict=True))
        if fault := next(filter(None, faults), None):
            return fault
    return None


KERNEL = OwnKernel("rotate_and_cache", load, fault_of)


@functools.cache
def _vector_cores(device: torch.device) -> int:
    return DeviceManager(device).chip.vector_cores


def _report(features: int, dtype: str, reason: str) -> None:
    result = results.TuningResult(
        *("rotary_cache", 1, features, 1, 1, dtype, "aten", "unfused", installation.is_simulated()),
        source="untuned",
        reason=reason,
    )
    if result not in results.report():
        results.record(result)
