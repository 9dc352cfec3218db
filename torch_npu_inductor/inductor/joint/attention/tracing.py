"""`scaled_dot_product_attention` on `npu` while it is traced.

torch_npu's own reads each size as a number, so that every new length would compile again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.compat.npu import has_attention_v3
from torch_npu_inductor.inductor.fusion.matmuls import FLOATS
from torch_npu_inductor.inductor.joint.attention.masks import BY_MASK, CAUSAL, TRIANGLE, UNLIMITED

# Within these, torch_npu takes its fused operator whatever its switches say.
_MOST_HEADS, _MOST_FEATURES = 2048, 256
_MAY_HIDE_A_ROW = 2  # An `inner_precise` that gives zeros for it.


def attention(
    usual: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    operands = query, key, value
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    if dropout_p and needs_gradients and not has_attention_v3():
        # The older operator's seed is traced as 0, so its backward would drop other weights.
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        unfused = torch.ops.aten._scaled_dot_product_attention_math
        return unfused(*operands, attn_mask, dropout_p, is_causal, **options)[0]
    is_dynamic = any(isinstance(size, torch.SymInt) for x in operands for size in x.shape)
    if not (is_dynamic and _is_fused(operands, attn_mask, is_causal)):
        return usual(*operands, attn_mask, dropout_p, is_causal, **options)
    return _fused(operands, attn_mask, dropout_p, is_causal, options.get("scale"))


def _is_fused(operands: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool) -> bool:
    query, key, _ = operands
    if any(x.dim() != 4 or x.dtype != query.dtype or x.device != query.device for x in operands):
        return False
    if mask is not None and (is_causal or mask.dtype != torch.bool or not 2 <= mask.dim() <= 4):
        return False
    features = [int(x.shape[3]) for x in operands]
    heads, groups = int(query.shape[1]), int(key.shape[1])
    return (
        query.dtype in FLOATS
        and torch.backends.cuda.flash_sdp_enabled()
        and max(features) <= _MOST_FEATURES
        and not (query.dtype == torch.float32 and any(size % 4 for size in features))
        and 0 < groups <= heads <= _MOST_HEADS
        and heads % groups == 0
    )


def _fused(
    operands: tuple[Tensor, ...],
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    (batch, heads, queries, features), keys = operands[0].shape, operands[1].shape[2]
    hidden = None
    if is_causal:
        hidden = torch.ones(TRIANGLE, TRIANGLE, dtype=torch.bool, device=operands[0].device).triu(1)
    elif mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        lead = (1, 1) if mask.shape[:2] == (1, 1) else (batch, -1)
        hidden = mask.expand(*lead, queries, keys).logical_not()
    npu = torch.ops.npu
    fused = npu.npu_fusion_attention_v3 if has_attention_v3() else npu.npu_fusion_attention
    return fused(
        *(*operands, int(heads), "BNSD"),
        atten_mask=hidden,
        scale=1 / math.sqrt(int(features)) if scale is None else scale,
        keep_prob=1 - dropout,
        next_tockens=0 if is_causal else UNLIMITED,
        inner_precise=_MAY_HIDE_A_ROW if mask is not None and queries > 1 else 0,
        sparse_mode=CAUSAL if is_causal else BY_MASK,
    )[0]
