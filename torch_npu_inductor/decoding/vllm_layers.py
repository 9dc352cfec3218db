"""Fuses a decoder layer of vLLM's. Each part that has the usual form takes a subclass of ours.

Modules, parameters and their names stay as they are, so weights load and update as before.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl, notify_kv_cache_written
from vllm_ascend.ops.layernorm import AscendRMSNorm
from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod
from vllm_ascend.ops.rotary_embedding import AscendRotaryEmbedding, AscendYaRNRotaryEmbedding
from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod
from vllm_ascend.utils import enable_sp

from torch_npu_inductor import settings
from torch_npu_inductor.decoding import rotary, vllm_forms
from torch_npu_inductor.decoding.operators import rotary_cache
from torch_npu_inductor.device import DeviceManager

ours = torch.ops.npu_inductor
_BY_TABLE = CustomOp, AscendRotaryEmbedding, AscendYaRNRotaryEmbedding


def fuse(layer: Any) -> None:
    config = get_current_vllm_config_or_none()
    if not config or isinstance(layer, _Layer) or config.device_config.device_type != "npu":
        return
    # These wrap the linear layers later, or move tokens between ranks around them.
    if (
        config.lora_config
        or enable_sp(config)
        or config.parallel_config.prefill_context_parallel_size > 1
    ):
        return
    if config.model_config.dtype not in rotary.DTYPES or not vllm_forms.is_usual_layer(layer):
        return
    attention, mlp = layer.self_attn, layer.mlp
    if vllm_forms.is_usual_attention(attention):
        _derive(attention, _Attention)
        _quantise_within(attention.qkv_proj, attention.o_proj)
        attention.takes_norm = _takes_norm(layer.input_layernorm, attention.qkv_proj) and _is_int8(
            attention.qkv_proj
        )
        attention.rotates_within = _can_rotate_within(attention, config.model_config.dtype)
        if attention.rotates_within:
            attention.attn.impl.__class__ = _RotatingImpl
            attention.attn.impl.owner = attention
    if (
        vllm_forms.is_usual_mlp(mlp)
        and _is_swiglu(mlp.act_fn)
        and _only_multiplies(mlp.gate_up_proj)
    ):
        _derive(mlp, _Mlp)
        _quantise_within(mlp.down_proj)
        mlp.takes_norm = _takes_norm(layer.post_attention_layernorm, mlp.gate_up_proj)
    _derive(layer, _Layer)


class _Layer(torch.nn.Module):
    def forward(
        self: Any, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attention, mlp = self.self_attn, self.mlp
        if getattr(attention, "takes_norm", False):
            given = self.input_layernorm, attention.qkv_proj, hidden_states, residual
            qkv, residual = _after_norm(ours.rms_norm_linear, *given)
            x = attention.attend(positions, qkv)
        elif residual is None:
            x, residual = attention(positions, self.input_layernorm(hidden_states)), hidden_states
        else:
            x, residual = self.input_layernorm(hidden_states, residual)
            x = attention(positions, x)
        if getattr(mlp, "takes_norm", False):
            given = self.post_attention_layernorm, mlp.gate_up_proj, x, residual
            x, residual = _after_norm(ours.rms_norm_swiglu_linear, *given)
            return mlp.down_proj(x)[0], residual
        x, residual = self.post_attention_layernorm(x, residual)
        return mlp(x), residual


class _Attention(torch.nn.Module):
    def forward(self: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return self.attend(positions, self.qkv_proj(hidden_states)[0])

    def attend(self: Any, positions: Tensor, qkv: Tensor) -> Tensor:
        inner = self.attn
        heads = [inner.num_heads, inner.num_kv_heads, inner.num_kv_heads]
        q, k, v = qkv.view(-1, sum(heads), inner.head_size).split(heads, 1)
        if not self.rotates_within:
            return self.o_proj(inner(*self.rotated(positions, q, k), v.flatten(1)))[0]
        # Only within this operator are the slots known, and a piecewise graph ends before it. The
        # positions go in place of a scale that vllm-ascend does not take.
        output = q.new_empty(q.shape)
        torch.ops.vllm.unified_attention_with_output(q, k, v, output, inner.layer_name, positions)
        return self.o_proj(output.flatten(1))[0]

    def rotated(self: Any, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        return self.rotary_emb(positions, q.flatten(1), k.flatten(1))


class _RotatingImpl(AscendAttentionBackendImpl):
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
        positions, owner = output_scale, self.owner
        self.has_written = positions is not None and attn_metadata is not None and len(kv_cache) > 1
        if self.has_written:
            caches = (
                kv_cache[i].transpose(1, 2) if self.use_bnsd_kv_cache else kv_cache[i]
                for i in (0, 1)
            )
            norms = (
                [owner.q_norm.weight, owner.k_norm.weight, owner.q_norm.variance_epsilon]
                if hasattr(owner, "q_norm")
                else []
            )
            slots = attn_metadata.slot_mapping[: attn_metadata.num_actual_tokens]
            table = owner.rotary_emb.cos_sin_cache
            query, key = rotary_cache(query, key, value, positions, table, *caches, slots, *norms)
        elif attn_metadata is None:
            rotary.KERNEL.get(
                query.dtype, query.device
            )  # The server is starting: no request waits.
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


class _Mlp(torch.nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        first = self.gate_up_proj
        if _is_int8(first):
            x = ours.w8a8_swiglu_linear(x, first.weight, first.weight_scale, first.bias)
        else:
            x = ours.swiglu_linear(x, first.weight, None, first.bias)
        return self.down_proj(x)[0]


class _Scheme(AscendW8A8DynamicLinearMethod):
    def apply(
        self, layer: Any, x: Any, bias: Tensor | None = None, tp_rank: int | None = 0
    ) -> Tensor:
        if isinstance(x, Tensor) and x.dim() == 2:
            return ours.w8a8_linear(x, layer.weight, layer.weight_scale, bias)
        return super().apply(layer, x, bias, tp_rank)


def _after_norm(
    operator: Any, norm: Any, linear: Any, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    weights = linear.weight, linear.weight_scale if _is_int8(linear) else None, linear.bias
    results = operator(x, residual, norm.weight, norm.variance_epsilon, *weights)
    return results[0], x if residual is None else results[1]


def _derive(given: Any, mixin: type) -> None:
    given.__class__ = _subclass(mixin, given.__class__)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    # vLLM finds some modules by their class's name.
    return type(base.__name__, (mixin, base), {"__module__": __name__})


def _scheme_of(linear: Any) -> Any:
    return getattr(linear.quant_method, "quant_method", None)


def _is_int8(linear: Any) -> bool:
    return type(_scheme_of(linear)) in (AscendW8A8DynamicLinearMethod, _Scheme)


def _quantise_within(*linears: Any) -> None:
    for scheme in map(_scheme_of, linears):
        if type(scheme) is AscendW8A8DynamicLinearMethod:
            scheme.__class__ = _Scheme


def _only_multiplies(linear: Any) -> bool:
    """vllm-ascend's `custom_op` communicates."""
    if not isinstance(linear, ColumnParallelLinear) or getattr(linear, "custom_op", None):
        return False
    is_plain = type(linear.quant_method) in (UnquantizedLinearMethod, AscendUnquantizedLinearMethod)
    return (is_plain or _is_int8(linear)) and not (linear.gather_output or linear.skip_bias_add)


def _is_swiglu(activation: Any) -> bool:
    return (
        type(activation).forward_native is SiluAndMul.forward_native
        if isinstance(activation, SiluAndMul)
        else False
    )


def _is_plain_norm(norm: Any) -> bool:
    return type(norm) is AscendRMSNorm and norm.bias is None and norm.variance_size_override is None


def _takes_norm(norm: Any, linear: Any) -> bool:
    """For batch invariance, vllm-ascend has a norm of its own."""
    is_alike = _is_plain_norm(norm) and norm.weight.dtype == getattr(linear, "params_dtype", None)
    return is_alike and _only_multiplies(linear) and not settings.is_batch_invariant()


def _can_rotate_within(attention: Any, dtype: torch.dtype) -> bool:
    inner, embedding = attention.attn, attention.rotary_emb
    norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    return (
        type(inner) is Attention
        and type(inner.impl) is AscendAttentionBackendImpl
        and (inner.attn_type, inner.kv_cache_dtype) == ("decoder", "auto")
        and inner.kv_sharing_target_layer_name is None
        and inner.attn_backend.forward_includes_kv_cache_update
        and inner.head_size == inner.head_size_v in rotary.HEAD_SIZES
        and isinstance(embedding, RotaryEmbedding)
        and type(embedding).forward is RotaryEmbedding.forward
        and type(embedding).forward_native is RotaryEmbedding.forward_native
        and type(embedding).forward_oot in (each.forward_oot for each in _BY_TABLE)
        and embedding.is_neox_style
        and (embedding.rotary_dim, embedding.cos_sin_cache.dtype) == (inner.head_size, dtype)
        and all(_is_plain_norm(x) and x.weight.shape == (inner.head_size,) for x in norms)
        and len({x.variance_epsilon for x in norms}) <= 1
    )
