"""torch_npu's fused attention, which `scaled_dot_product_attention` calls, on the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten import randomness
from torch_npu_inductor.simulator.aten.operators import Arguments, operand_device, snapshot
from torch_npu_inductor.simulator.clock import attention_model, matmul_model, operator_clock
from torch_npu_inductor.simulator.operands import Operand, find, replace
from torch_npu_inductor.simulator.runtime import NotSimulated

_LAYOUTS = ("BNSD", "BSND", "BSH", "SBH")
_WINDOW, _MASK_ONLY, _CAUSAL_FROM_TOP, _CAUSAL_FROM_BOTTOM = range(4)
_UNSUPPORTED = (
    *("pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen"),
    *("sink", "dropout_mask", "softmax_layout"),
)
_STATISTIC_COPIES = 8  # Each row's maximum and sum fill a 32-byte block.


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    steps = {"": _forward, "_v3": _forward, "_grad": _backward, "_grad_v3": _backward}
    return {
        f"npu::npu_fusion_attention{suffix}": functools.partial(
            _kernel, step, getattr(torch.ops.npu, f"npu_fusion_attention{suffix}").default
        )
        for suffix, step in steps.items()
    }


def _kernel(step: Callable[..., Any], overload: Any, *args: Any, **kwargs: Any) -> Any:
    schema = dispatcher.schema_of(overload)
    call = {argument.name: argument.default_value for argument in schema.arguments}
    call.update(zip(list(call), args, strict=False), **kwargs)
    refused = [
        name for name in _UNSUPPORTED if isinstance(call.get(name), Tensor) or call.get(name)
    ]
    if call["input_layout"] not in _LAYOUTS:
        refused.append(f"the layout {call['input_layout']}")
    if call["sparse_mode"] > _CAUSAL_FROM_BOTTOM:
        refused.append(f"sparse_mode {call['sparse_mode']}")
    if refused:
        raise NotSimulated(
            f"{schema.name} with {', '.join(refused)} is not simulated. Run it on a card."
        )
    return step(schema.name, operand_device(schema.name, call), call)


def _forward(name: str, device: int, call: Arguments) -> tuple[Any, ...]:
    query, _, value = _operands_by_head(call)
    batch, heads, rows, _ = query.shape
    shape = torch.empty(batch, heads, rows, value.shape[-1], device="meta")
    output = query.new_empty(_from_heads(shape, call["input_layout"]).shape)
    statistics = [
        query.new_empty(batch, heads, rows, _STATISTIC_COPIES, dtype=torch.float32)
        for _ in range(2)
    ]
    draw = randomness.reserve(device) if call["keep_prob"] < 1 else lambda: 0
    # The backward pass gets the dropout's seed back: as a tensor from v3, as a number otherwise.
    state = [query.new_empty(1, dtype=torch.int64) for _ in range(2)] if name.endswith("v3") else []
    if call["keep_prob"] < 1 and not state and torch_npu.npu.is_current_stream_capturing():
        raise NotSimulated(f"{name} with dropout cannot be captured. Use {name}_v3.")

    def compute(call: Arguments) -> list[Tensor]:
        query, key, value = _widened(call)
        seed = draw()
        weights, maximum, total = _softmax(query, key, call, call["scale"])
        result = (weights * _dropout(weights, call["keep_prob"], seed)) @ value
        seeds = torch.tensor([seed]), torch.tensor([0])
        return [_from_heads(result, call["input_layout"]), maximum, total, *seeds]

    _launch(name, device, call, compute, [output, *statistics, *state], backward=False)
    return output, *statistics, query.new_empty(0), *(state or (draw(), 0, 0))


def _backward(name: str, device: int, call: Arguments) -> tuple[Any, ...]:
    def compute(call: Arguments) -> list[Tensor]:
        layout, scale = call["input_layout"], call["scale_value"]
        query, key, value = _widened(call)
        grad = _to_heads(call["dy"], layout, call["head_num"]).float()
        weights, _, _ = _softmax(query, key, call, scale)
        kept = _dropout(weights, call["keep_prob"], call["seed"])
        to_weights = (grad @ value.mT) * kept
        to_scores = weights * (to_weights - (to_weights * weights).sum(-1, keepdim=True)) * scale
        groups = _operands_by_head(call)[1].shape[1]
        shared = [to_scores.mT @ query, (weights * kept).mT @ grad]
        grads = [to_scores @ key, *(part.unflatten(1, (groups, -1)).sum(2) for part in shared)]
        return [_from_heads(part, layout) for part in grads]

    grads = [call[part].new_empty(call[part].shape) for part in ("query", "key", "value")]
    _launch(name, device, call, compute, grads, backward=True)
    return *grads, grads[0].new_empty(0), grads[0].new_empty((), dtype=torch.float32)


def _launch(
    name: str,
    device: int,
    call: Arguments,
    compute: Callable[[Arguments], list[Tensor]],
    results: list[Tensor],
    backward: bool,
) -> None:
    work = _work(call, backward)
    kept, outputs = snapshot(call), snapshot(results)
    ranges = [(operand.address, operand.bytes) for operand in find([kept, outputs], Operand)]

    def body(run: tasks.Run) -> float:
        if not run.timing_only:
            values = compute(replace(kept, Operand, lambda operand: operand.on_host()))
            for output, value in zip(outputs, values, strict=False):
                output.write(value)
        return operator_clock.attention_ns(run.device, ranges, work)

    tasks.launch(name, device, body, call=(kept, outputs))


def _work(call: Arguments, backward: bool) -> attention_model.Attention:
    """Only a mode or a window lets it skip keys: it cannot know what a mask holds."""
    query, key, value = _operands_by_head(call)
    (batch, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    chip, masked = runtime.chip(), call["atten_mask"] is not None
    first_visible = {
        _WINDOW: 1 + call["next_tockens"],
        _CAUSAL_FROM_TOP: 1,
        _CAUSAL_FROM_BOTTOM: 1 + keys - queries,
    }
    return attention_model.work_of(
        chip,
        key_heads=batch * key_heads,
        heads=batch * heads,
        queries=queries,
        keys=keys,
        features=size + value.shape[-1],
        masked=masked,
        first_visible=first_visible.get(call["sparse_mode"]) if masked else None,
        backward=backward,
        slowdown=matmul_model.cube_slowdown(chip, query.dtype.itemsize),
    )


def _to_heads(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """As (batch, head, position, feature)."""
    if layout == "BNSD":
        return tensor
    tensor = tensor.transpose(0, 1) if layout == "SBH" else tensor
    return (tensor if layout == "BSND" else tensor.unflatten(2, (heads, -1))).transpose(1, 2)


def _from_heads(tensor: Tensor, layout: str) -> Tensor:
    if layout == "BNSD":
        return tensor
    tensor = tensor.transpose(1, 2) if layout == "BSND" else tensor.transpose(1, 2).flatten(2)
    return tensor.transpose(0, 1) if layout == "SBH" else tensor


def _operands_by_head(call: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    layout, heads = call["input_layout"], call["head_num"]
    groups = heads * call["key"].shape[-1] // call["query"].shape[-1]
    key, value = (_to_heads(call[name], layout, groups) for name in ("key", "value"))
    return _to_heads(call["query"], layout, heads), key, value


def _widened(call: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """In fp32, with a key and a value for each of the query's heads."""
    query, key, value = (part.float() for part in _operands_by_head(call))
    repeats = query.shape[1] // key.shape[1]
    return query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


def _softmax(
    query: Tensor, key: Tensor, call: Arguments, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The attention weights, and each row's maximum and sum. A fully masked row gives zeros."""
    scores = query @ key.mT * scale
    if call["atten_mask"] is not None:  # Without a mask, the mode and the window are ignored.
        rows, columns = scores.shape[-2:]
        ahead = torch.arange(columns) - torch.arange(rows).unsqueeze(1)
        mode = call["sparse_mode"]
        if mode >= _CAUSAL_FROM_TOP:
            hidden = ahead > (0 if mode == _CAUSAL_FROM_TOP else columns - rows)
        else:
            hidden = call["atten_mask"].bool()
        if mode == _WINDOW:
            hidden = hidden | (ahead > call["next_tockens"]) | (-ahead > call["pre_tockens"])
        scores = scores.masked_fill(hidden, -torch.inf)
    maximum = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
    weights = (scores - maximum).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / total.clamp_min(1), maximum, total


def _dropout(weights: Tensor, keep: float, seed: Any) -> Tensor | float:
    if keep >= 1:
        return 1.0
    drawn = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (drawn < keep) / keep if keep else 0.0
