"""Fuses a decoder layer of vLLM's. Each part that has the usual form takes a subclass of ours.

Modules, parameters and their names stay as they are, so weights load and update as before.
"""

import functools
import itertools
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl
from vllm_ascend.ops.layernorm import AscendRMSNorm
from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod
from vllm_ascend.ops.rotary_embedding import AscendRotaryEmbedding, AscendYaRNRotaryEmbedding
from vllm_ascend.ops.transformers_rms_norm import AscendTPAwareRMSNorm
from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod
from vllm_ascend.utils import enable_sp

from torch_npu_inductor import settings
from torch_npu_inductor.decoding import rotary, vllm_forms
from torch_npu_inductor.decoding.vllm_layers import (
    FusedAttention,
    FusedLayer,
    FusedMlp,
    FusedTransformersLayer,
    QuantisingScheme,
    RotatingImpl,
    is_int8,
    scheme_of,
)

_BY_TABLE = CustomOp, AscendRotaryEmbedding, AscendYaRNRotaryEmbedding


def fuse(layer: Any) -> None:
    """A layer that vLLM itself implements."""
    config = _config_if_fusible()
    if not config or isinstance(layer, FusedLayer) or not vllm_forms.is_usual_layer(layer):
        return
    attention, mlp = layer.self_attn, layer.mlp
    if vllm_forms.is_usual_attention(attention):
        dtype = config.model_config.dtype
        is_fusible = _can_rotate_within(attention) and _is_by_table(attention, dtype)
        _fuse_attention(layer, rotates_within=is_fusible)
    if vllm_forms.is_usual_mlp(mlp) and _is_gated(mlp, mlp.act_fn):
        _fuse_mlp(layer)
    _derive(layer, FusedLayer)


def fuse_transformers(model: Any) -> None:
    """The layers of a model that vLLM takes from transformers, as it does Llama and Qwen2."""
    config = _config_if_fusible()
    if not config or config.model_config.is_multimodal_model:
        return
    layers = list(getattr(model, "layers", ()))
    for layer in layers:
        if (
            vllm_forms.is_usual_transformers_layer(layer)
            and _can_rotate_within(layer.self_attn)
            and _is_gated(layer.mlp, getattr(layer.mlp.act_fn, "act", None))
            and all(map(_is_plain_norm, (layer.input_layernorm, layer.post_attention_layernorm)))
        ):
            _fuse_attention(layer, rotates_within=True)
            _fuse_mlp(layer)
            _derive(layer, FusedTransformersLayer)
    # A drafter reads the values between layers.
    if layers and not config.speculative_config and vllm_forms.only_chains_its_layers(model):
        for pair in itertools.pairwise(layers):
            pair[0].leaves_the_sum = all(isinstance(x, FusedTransformersLayer) for x in pair)


def _config_if_fusible() -> Any:
    config = get_current_vllm_config_or_none()
    if not config or config.device_config.device_type != "npu":
        return None
    # These wrap the linear layers later, or move tokens between ranks around them.
    is_wrapped = (
        config.lora_config
        or enable_sp(config)
        or config.parallel_config.prefill_context_parallel_size > 1
    )
    return config if config.model_config.dtype in rotary.DTYPES and not is_wrapped else None


def _fuse_attention(layer: Any, rotates_within: bool) -> None:
    attention, first = layer.self_attn, layer.self_attn.qkv_proj
    _derive(attention, FusedAttention)
    _quantise_within(first, attention.o_proj)
    attention.takes_norm = _takes_norm(layer.input_layernorm, first) and is_int8(first)
    attention.rotates_within = rotates_within
    if rotates_within:
        attention.attn.impl.__class__ = RotatingImpl
        attention.attn.impl.owner = attention


def _fuse_mlp(layer: Any) -> None:
    mlp = layer.mlp
    _derive(mlp, FusedMlp)
    _quantise_within(mlp.down_proj)
    mlp.takes_norm = _takes_norm(layer.post_attention_layernorm, mlp.gate_up_proj)


def _derive(given: Any, mixin: type) -> None:
    given.__class__ = _subclass(mixin, given.__class__)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    # vLLM finds some modules by their class's name.
    return type(base.__name__, (mixin, base), {"__module__": __name__})


def _quantise_within(*linears: Any) -> None:
    for scheme in map(scheme_of, linears):
        if type(scheme) is AscendW8A8DynamicLinearMethod:
            scheme.__class__ = QuantisingScheme


def _only_multiplies(linear: Any) -> bool:
    """vllm-ascend's `custom_op` communicates."""
    if not isinstance(linear, ColumnParallelLinear) or getattr(linear, "custom_op", None):
        return False
    is_plain = type(linear.quant_method) in (UnquantizedLinearMethod, AscendUnquantizedLinearMethod)
    return (is_plain or is_int8(linear)) and not (linear.gather_output or linear.skip_bias_add)


def _is_gated(mlp: Any, activation: Any) -> bool:
    return (
        isinstance(activation, SiluAndMul)
        and type(activation).forward_native is SiluAndMul.forward_native
        and _only_multiplies(mlp.gate_up_proj)
    )


def _is_plain_norm(norm: Any) -> bool:
    return (
        type(norm) in (AscendRMSNorm, AscendTPAwareRMSNorm)
        and norm.bias is None
        and norm.variance_size_override is None
        and norm.weight.numel() > 0
    )


def _takes_norm(norm: Any, linear: Any) -> bool:
    """For batch invariance, vllm-ascend has a norm of its own."""
    is_alike = _is_plain_norm(norm) and norm.weight.dtype == getattr(linear, "params_dtype", None)
    return is_alike and _only_multiplies(linear) and not settings.is_batch_invariant()


def _can_rotate_within(attention: Any) -> bool:
    inner = attention.attn
    norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    return (
        type(inner) is Attention
        and type(inner.impl) is AscendAttentionBackendImpl
        and (inner.attn_type, inner.kv_cache_dtype) == ("decoder", "auto")
        and inner.kv_sharing_target_layer_name is None
        and inner.attn_backend.forward_includes_kv_cache_update
        and inner.head_size == inner.head_size_v in rotary.HEAD_SIZES
        and all(_is_plain_norm(x) and x.weight.shape == (inner.head_size,) for x in norms)
        and len({x.variance_epsilon for x in norms}) <= 1
    )


def _is_by_table(attention: Any, dtype: torch.dtype) -> bool:
    """Whether its embedding rotates whole heads by halves, with angles that it looks up."""
    embedding, size = attention.rotary_emb, attention.attn.head_size
    return (
        isinstance(embedding, RotaryEmbedding)
        and type(embedding).forward is RotaryEmbedding.forward
        and type(embedding).forward_native is RotaryEmbedding.forward_native
        and type(embedding).forward_oot in (each.forward_oot for each in _BY_TABLE)
        and embedding.is_neox_style
        and (embedding.rotary_dim, embedding.cos_sin_cache.dtype) == (size, dtype)
    )
