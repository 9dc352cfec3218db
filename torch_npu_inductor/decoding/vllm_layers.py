"""Fuses a decoder layer of vLLM's. Each part that has the usual form takes a subclass of ours.

Modules, parameters and their names stay as they are, so weights load and update as before.
"""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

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
from vllm_ascend.ops.transformers_rms_norm import AscendTPAwareRMSNorm
from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod
from vllm_ascend.utils import enable_sp

from catlass_templates.graph.fusion import Norm
from torch_npu_inductor import settings
from torch_npu_inductor.decoding import rotary, vllm_forms
from torch_npu_inductor.device import DeviceManager

ours = torch.ops.npu_inductor
_BY_TABLE = CustomOp, AscendRotaryEmbedding, AscendYaRNRotaryEmbedding


def fuse(layer: Any) -> None:
    """A layer that vLLM itself implements."""
    config = _config_if_fusible()
    if not config or isinstance(layer, _Layer) or not vllm_forms.is_usual_layer(layer):
        return
    attention, mlp = layer.self_attn, layer.mlp
    if vllm_forms.is_usual_attention(attention):
        dtype = config.model_config.dtype
        is_fusible = _can_rotate_within(attention) and _is_by_table(attention, dtype)
        _fuse_attention(layer, rotates_within=is_fusible)
    if vllm_forms.is_usual_mlp(mlp) and _is_gated(mlp, mlp.act_fn):
        _fuse_mlp(layer)
    _derive(layer, _Layer)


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
            _derive(layer, _TransformersLayer)
    # A drafter reads the values between layers.
    if layers and not config.speculative_config and vllm_forms.only_chains_its_layers(model):
        for pair in itertools.pairwise(layers):
            pair[0].leaves_the_sum = all(isinstance(x, _TransformersLayer) for x in pair)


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
    _derive(attention, _Attention)
    _quantise_within(first, attention.o_proj)
    attention.takes_norm = _takes_norm(layer.input_layernorm, first) and _is_int8(first)
    attention.rotates_within = rotates_within
    if rotates_within:
        attention.attn.impl.__class__ = _RotatingImpl
        attention.attn.impl.owner = attention


def _fuse_mlp(layer: Any) -> None:
    mlp = layer.mlp
    _derive(mlp, _Mlp)
    _quantise_within(mlp.down_proj)
    mlp.takes_norm = _takes_norm(layer.post_attention_layernorm, mlp.gate_up_proj)


class _Layer(torch.nn.Module):
    def forward(
        self: Any, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return _run_layer(self, self.self_attn, self.mlp, positions, hidden_states, residual)


class _Unsummed(NamedTuple):
    """A layer's result for the next one, whose norm adds the two."""

    x: Tensor
    residual: Tensor
    angles: Tensor


class _TransformersLayer(torch.nn.Module):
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
        attend = functools.partial(_Attention.forward, attention)
        mlp = functools.partial(_Mlp.forward, self.mlp)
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


class _Attention(torch.nn.Module):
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


class _Mlp(torch.nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        first = self.gate_up_proj
        if _is_int8(first):
            x = ours.w8a8_swiglu_linear(x, first.weight, first.weight_scale, first.bias)
        else:
            x = ours.swiglu_linear(x, first.weight, None, first.bias)
        return _through(self.down_proj, x)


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
