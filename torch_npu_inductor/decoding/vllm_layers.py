"""What vLLM's modules compute once they are fused. Each class is mixed into one of theirs."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl, notify_kv_cache_written
from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod

from catlass_templates.graph.fusion import Norm
from torch_npu_inductor.decoding import rotary
from torch_npu_inductor.device import DeviceManager

ours = torch.ops.npu_inductor


class FusedLayer(torch.nn.Module):
    def forward(
        self: Any, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return _run_layer(self, self.self_attn, self.mlp, positions, hidden_states, residual)


class _Unsummed(NamedTuple):
    """A layer's result for the next one, whose norm adds the two."""

    x: Tensor
    residual: Tensor
    angles: Tensor


class FusedTransformersLayer(torch.nn.Module):
    leaves_the_sum = False

    def forward(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        attention, residual = self.self_attn, None
        if isinstance(hidden_states, _Unsummed):
            x, residual, angles = hidden_states
        elif not args and _fits(kwargs.get("position_embeddings"), hidden_states, attention):
            x, angles = hidden_states[0], torch.cat(kwargs["position_embeddings"])
        else:
            return super().forward(hidden_states, *args, **kwargs)
        # vLLM has bound a `forward` of its own to each, which the line above needs.
        attend = functools.partial(FusedAttention.forward, attention)
        mlp = functools.partial(FusedMlp.forward, self.mlp)
        x, residual = _run_layer(self, attend, mlp, angles, x, residual)
        if self.leaves_the_sum and not self._forward_hooks:
            return _Unsummed(x, residual, angles)
        return (residual + x)[None]


def _fits(angles: Any, x: Tensor, attention: Any) -> bool:
    """Whether they are cosines and sines for whole heads, of one sequence of tokens."""
    shape = 1, x.shape[1], attention.attn.head_size
    return (
        isinstance(angles, tuple)
        and len(angles) == 2
        and x.shape[0] == 1
        and all(each.shape == shape and each.dtype == x.dtype for each in angles)
    )


def _run_layer(
    layer: Any, attend: Any, mlp: Any, positions: Tensor, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    if getattr(layer.self_attn, "takes_norm", False):
        given = layer.input_layernorm, layer.self_attn.qkv_proj, x, residual
        qkv, residual = _after_norm(ours.rms_norm_linear, *given)
        x = layer.self_attn.attend(positions, qkv)
    elif residual is None:
        x, residual = attend(positions, layer.input_layernorm(x)), x
    else:
        x, residual = layer.input_layernorm(x, residual)
        x = attend(positions, x)
    if getattr(layer.mlp, "takes_norm", False):
        given = layer.post_attention_layernorm, layer.mlp.gate_up_proj, x, residual
        x, residual = _after_norm(ours.rms_norm_swiglu_linear, *given)
        return _through(layer.mlp.down_proj, x), residual
    x, residual = layer.post_attention_layernorm(x, residual)
    return mlp(x), residual


def _through(linear: Any, x: Tensor) -> Tensor:
    return linear(x)[0] if linear.return_bias else linear(x)


class FusedAttention(torch.nn.Module):
    def forward(self: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return self.attend(positions, _through(self.qkv_proj, hidden_states))

    def attend(self: Any, positions: Tensor, qkv: Tensor) -> Tensor:
        """`positions` may instead be each token's cosines and sines, as [2, tokens, size]."""
        inner = self.attn
        heads = [inner.num_heads, inner.num_kv_heads, inner.num_kv_heads]
        q, k, v = qkv.view(-1, sum(heads), inner.head_size).split(heads, 1)
        if not self.rotates_within:
            return _through(self.o_proj, inner(*self.rotated(positions, q, k), v.flatten(1)))
        # Only within this operator are the slots known, and a piecewise graph ends before it. The
        # positions go in place of a scale that vllm-ascend does not take.
        output = q.new_empty(q.shape)
        torch.ops.vllm.unified_attention_with_output(q, k, v, output, inner.layer_name, positions)
        return _through(self.o_proj, output.flatten(1))

    def rotated(self: Any, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        if positions.is_floating_point():
            cos, sin = positions[:, :, None]
            return rotary.by_halves(q, cos, sin), rotary.by_halves(k, cos, sin)
        return self.rotary_emb(positions, q.flatten(1), k.flatten(1))


class RotatingImpl(AscendAttentionBackendImpl):
    has_written = False

    def forward(
        self: Any,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any,
        attn_metadata: Any,
        output: Tensor | None = None,
        output_scale: Tensor | None = None,
        **more: Any,
    ) -> Tensor:
        positions: Any = output_scale
        owner = self.owner
        self.has_written = positions is not None and attn_metadata is not None and len(kv_cache) > 1
        if self.has_written:
            caches = (
                kv_cache[i].transpose(1, 2) if self.use_bnsd_kv_cache else kv_cache[i]
                for i in (0, 1)
            )
            has_norms = hasattr(owner, "q_norm")
            weights = (owner.q_norm.weight, owner.k_norm.weight) if has_norms else (None, None)
            norm = Norm(owner.q_norm.variance_epsilon if has_norms else 1e-6)
            slots = attn_metadata.slot_mapping[: attn_metadata.num_actual_tokens]
            if positions.is_floating_point():
                angles, positions = positions, None
            else:
                angles, positions = (owner.rotary_emb.cos_sin_cache, None), positions.long()
            given = *caches, query, key, value, *angles, *weights, positions, slots, norm, 0
            query, key = rotary.rotate_and_cache(rotary.Step._make(given), returns_k=True)
        elif attn_metadata is None:  # The server is starting, so no request waits for the build.
            rotary.KERNEL.get(query.dtype, query.device)
        elif positions is not None:
            pairs = zip(owner.rotated(positions, query, key), (query, key), strict=True)
            query, key = (new.view(old.shape) for new, old in pairs)
        is_captured = DeviceManager(query.device).is_capturing()
        with _NoCopyOntoItself() if is_captured else contextlib.nullcontext():
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **more
            )

    def reshape_and_cache(self: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any) -> Any:
        if not self.has_written:
            return super().reshape_and_cache(query, key, value, *more)
        notify_kv_cache_written()
        return query, key, value, more[-1]


class _NoCopyOntoItself(TorchFunctionMode):
    """In a graph, attention writes straight to its output. vllm-ascend still copies it there."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            function is Tensor.__setitem__
            and isinstance(args[1], slice)
            and torch.is_tensor(args[2])
        ):
            target, source = (
                (x.data_ptr(), x.dtype, x.shape, x.stride()) for x in (args[0][args[1]], args[2])
            )
            if target == source:
                return None
        return function(*args, **kwargs or {})


class FusedMlp(torch.nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        first = self.gate_up_proj
        if is_int8(first):
            x = ours.w8a8_swiglu_linear(x, first.weight, first.weight_scale, first.bias)
        else:
            x = ours.swiglu_linear(x, first.weight, None, first.bias)
        return _through(self.down_proj, x)


class QuantisingScheme(AscendW8A8DynamicLinearMethod):
    def apply(
        self, layer: Any, x: Any, bias: Tensor | None = None, tp_rank: int | None = 0
    ) -> Tensor:
        if isinstance(x, Tensor) and x.dim() == 2:
            return ours.w8a8_linear(x, layer.weight, layer.weight_scale, bias)
        return super().apply(layer, x, bias, tp_rank)


def _after_norm(
    operator: Any, norm: Any, linear: Any, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    weights = linear.weight, linear.weight_scale if is_int8(linear) else None, linear.bias
    results = operator(x, residual, norm.weight, norm.variance_epsilon, *weights)
    return results[0], x if residual is None else results[1]


def scheme_of(linear: Any) -> Any:
    return getattr(linear.quant_method, "quant_method", None)


def is_int8(linear: Any) -> bool:
    return type(scheme_of(linear)) in (AscendW8A8DynamicLinearMethod, QuantisingScheme)
