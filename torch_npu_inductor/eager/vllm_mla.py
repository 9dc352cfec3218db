"""Tunes the projections of vllm-ascend's latent attention, which its start-up run skips."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor import eager, settings
from torch_npu_inductor.device import DeviceManager

_PROJECTIONS = "fused_qkv_a_proj kv_a_proj_with_mqa q_proj kv_b_proj g_proj o_proj"


def tuning_at_start(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` is that of `AscendMLAImpl`. It has no metadata in a start-up run."""
    done = weakref.WeakSet[Any]()

    @functools.wraps(forward)
    def run(self: Any, layer_name: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        metadata = args[1] if args[1:] else kwargs["attn_metadata"]
        if metadata is None and eager.tunes_smaller_buckets and self not in done:
            done.add(self)
            _multiply_largest(self, hidden_states)
        return forward(self, layer_name, hidden_states, *args, **kwargs)

    return run


def _multiply_largest(attention: Any, beside: Tensor) -> None:
    """Each call tunes its smaller buckets too."""
    chosen, manager = settings.current(), DeviceManager(beside.device)
    if chosen.mode not in ("tune", "record") or not chosen.dynamic_m or manager.is_capturing():
        return
    config, most = attention.vllm_config, chosen.dynamic_m[-1]
    tokens, requests = (
        getattr(config.scheduler_config, name)
        for name in ("max_num_batched_tokens", "max_num_seqs")
    )
    # A chunk of a prompt also projects the cached keys and values before it.
    cached = max(tokens, requests * config.model_config.max_model_len)
    drafts = getattr(config.speculative_config, "num_speculative_tokens", 0)
    with manager.keeping_peak():
        for name in _PROJECTIONS.split():
            if layer := getattr(attention, name, None):
                _project(layer, beside, min(cached if name == "kv_b_proj" else tokens, most))
        # One token's strides make a problem of their own.
        for rows in 1, min(requests * (1 + drafts), tokens, most):
            _absorb(attention, beside, rows)


def _project(layer: Any, beside: Tensor, rows: int) -> None:
    """Without the layer's own `forward`, which may communicate."""
    weight = getattr(layer, "weight", None)
    if weight is not None and weight.numel():  # A fused prologue may have taken it over.
        depth = getattr(layer, "input_size_per_partition", layer.input_size)
        layer.quant_method.apply(layer, beside.new_zeros(rows, depth), layer.bias)


def _absorb(attention: Any, beside: Tensor, rows: int) -> None:
    """In decoding, the queries take the keys' up projection."""
    heads, depth, _ = attention.W_UK_T.shape
    queries = beside.new_zeros(rows, heads, attention.qk_head_dim)[..., :depth]
    torch.bmm(queries.transpose(0, 1), attention.W_UK_T)
