"""torch_npu's operators that choose experts and tokens, on the host.

They follow torch_npu's docs, and CANN's for aclnnMoeGatingTopK and aclnnMoeTokenUnpermute.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, int8, int32, int64

from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    FLOATS,
    VendorCall,
    quantised_rows,
    vendor_kernels,
)
from torch_npu_inductor.simulator.aten.operators import Arguments

_MOST_EXPERTS = 2048
_UNQUANTISED, _DYNAMIC_INT8 = -1, 1


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    return vendor_kernels(
        npu_moe_gating_top_k_softmax=_gating_softmax,
        npu_moe_gating_top_k=_gating,
        npu_moe_init_routing_v2=_route,
        npu_moe_token_unpermute=_unpermute,
        _npu_moe_token_unpermute=lambda call: (_unpermute(call), call["permuted_tokens"]),
        npu_top_k_top_p=_top_k_top_p,
    )


def _best(scores: Tensor, count: int) -> Tensor:
    """The indices of the highest scores. Of equal ones, the first wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _gating_softmax(call: VendorCall) -> tuple[Tensor, Tensor, Tensor]:
    x, finished, k = call["x"], call["finished"], call["k"]
    call.require(x.dim() in (2, 3) and x.dtype in FLOATS, "x must hold floats on 2 or 3 axes")
    call.require(0 < k <= min(x.shape[-1], 1024), "k must be from 1 to the experts, or to 1024")
    call.require(
        finished is None or (finished.dtype, finished.shape) == (torch.bool, x.shape[:-1]),
        "finished must hold a bool for each row of x",
    )
    shape = (*x.shape[:-1], k)

    def compute(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
        shares = given["x"].float().softmax(-1)
        experts = _best(shares, k)
        weights = shares.gather(-1, experts)
        if given["finished"] is not None:
            experts = experts.masked_fill(given["finished"].unsqueeze(-1), shares.shape[-1])
        return weights, experts, torch.arange(experts.numel()).view(k, -1).T.reshape(shape)

    outputs = x.new_empty(shape), x.new_empty(shape, dtype=int32), x.new_empty(shape, dtype=int32)
    call.stream(compute, *outputs)
    return outputs


def _gating(call: VendorCall) -> tuple[Tensor, Tensor, Tensor]:
    x, k, bias = call["x"], call["k"], call["bias"]
    groups, chosen = call["group_count"], call["k_group"]
    call.simulate_without("input_ids", "tid2eid")
    call.simulate_only(call["norm_type"] in (0, 1), f"norm_type={call['norm_type']}")
    call.require(x.dim() == 2 and x.dtype in FLOATS, "x must be a matrix of floats")
    tokens, experts = x.shape
    call.require(experts <= _MOST_EXPERTS, f"there may be {_MOST_EXPERTS} experts at most")
    call.require(
        call["renorm"] in (0, 1) and call["group_select_mode"] in (0, 1),
        "renorm and group_select_mode must be 0 or 1",
    )
    call.require(
        1 <= chosen <= groups and experts % groups == 0,
        "group_count must divide the experts, and k_group be from 1 to group_count",
    )
    call.require(1 <= k <= experts // groups * chosen, "the chosen groups must hold k experts")
    call.require(
        bias is None or (bias.shape, bias.dtype) == ((experts,), x.dtype),
        "bias must have the dtype and shape of one row of x",
    )
    outputs = x.new_empty(tokens, k), x.new_empty(tokens, k, dtype=int32)
    shares = x.new_empty(x.shape, dtype=float32)
    call.stream(_gate, *outputs, shares)
    return *outputs, shares


def _gate(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    x, by_sigmoid = given["x"].float(), given["norm_type"] == 1
    shares = x.sigmoid() if by_sigmoid else x.softmax(-1)
    scores = shares if given["bias"] is None else shares + given["bias"]
    grouped = scores.unflatten(1, (given["group_count"], -1))
    strengths = grouped.topk(1 + given["group_select_mode"]).values.sum(-1)
    chosen = _best(strengths, given["k_group"])
    passed_over = torch.ones_like(strengths, dtype=torch.bool).scatter(1, chosen, False)
    experts = _best(grouped.masked_fill(passed_over[..., None], -torch.inf).flatten(1), given["k"])
    weights = shares.gather(1, experts)
    if by_sigmoid or given["renorm"]:
        weights = weights / (weights.sum(1, keepdim=True) + given["eps"])
    shares = shares if given["out_flag"] else torch.full_like(shares, torch.nan)
    return weights * given["routed_scaling_factor"], experts, shares


def _route(call: VendorCall) -> tuple[Tensor, ...]:
    x, choices, mode = call["x"], call["expert_idx"], call["quant_mode"]
    call.simulate_without("scale", "offset", "drop_pad_mode", "x_dtype")
    call.simulate_only(mode in (_UNQUANTISED, _DYNAMIC_INT8), f"quant_mode={mode}")
    call.simulate_only(call["expert_tokens_num_type"] in (0, 1), "counts as keys and values")
    call.require(x.dim() == 2 and x.dtype in (*FLOATS, int8), "x must be a float or int8 matrix")
    call.require(
        (choices.dim(), choices.dtype) == (2, int32) and len(choices) == len(x),
        "expert_idx must be an int32 matrix with a row for each row of x",
    )
    call.require(call["row_idx_type"] in (0, 1), "row_idx_type must be 0 or 1")
    first, end = call["active_expert_range"] or (0, call["expert_num"])
    call.require(0 <= first < end <= call["expert_num"], "expert_num must cover the active experts")
    pairs, k = choices.numel(), choices.shape[1]
    rows = min(pairs, call["active_num"]) if call["active_num"] > 0 else pairs

    def compute(given: Arguments) -> tuple[Tensor, ...]:
        experts = given["expert_idx"].flatten()
        active = (experts >= first) & (experts < end)
        order = experts.where(active, end).argsort(stable=True)
        tokens, scales = given["x"][order[:rows] // k], torch.full((rows,), torch.nan)
        if mode == _DYNAMIC_INT8:
            tokens, scales = quantised_rows(tokens.float())
        counts = (experts[active] - first).bincount(minlength=end - first)
        return (
            tokens,
            order if given["row_idx_type"] else order.argsort().where(active, -1),
            counts if given["expert_tokens_num_type"] else counts.cumsum(0),
            scales,
        )

    outputs = (
        x.new_empty(rows, x.shape[1], dtype=x.dtype if mode == _UNQUANTISED else int8),
        x.new_empty(pairs, dtype=int32),
        x.new_empty(end - first, dtype=int64),
        x.new_empty(rows, dtype=float32),
    )
    call.stream(compute, *outputs)
    return outputs


def _unpermute(call: VendorCall) -> Tensor:
    tokens, places, weights = call["permuted_tokens"], call["sorted_indices"], call["probs"]
    call.require(not call["padded_mode"], "padded_mode must be false")
    call.require(tokens.dim() == 2 and tokens.dtype in FLOATS, "the tokens must be a float matrix")
    call.require((places.dim(), places.dtype) == (1, int32), "sorted_indices must be int32, 1-D")
    call.require(
        weights is None or (weights.dim(), weights.numel()) == (2, len(places)),
        "probs must be a matrix with an element for each index",
    )

    def compute(given: Arguments) -> Tensor:
        rows = given["permuted_tokens"].index_select(0, given["sorted_indices"]).float()
        probs = given["probs"]
        return rows if probs is None else (rows.unflatten(0, probs.shape) * probs[..., None]).sum(1)

    out = tokens.new_empty(len(places if weights is None else weights), tokens.shape[1])
    call.stream(compute, out)
    return out


def _top_k_top_p(call: VendorCall) -> Tensor:
    logits, p, k = call["logits"], call["p"], call["k"]
    call.require(logits.dim() == 2 and logits.dtype in FLOATS, "logits must be a matrix of floats")
    call.require(p is not None or k is not None, "it needs p or k")
    for name, dtype in (("p", logits.dtype), ("k", int32)):
        fits = call[name] is None or (call[name].shape, call[name].dtype) == (
            logits.shape[:1],
            dtype,
        )
        call.require(fits, f"{name} must hold a {dtype} for each row of logits")
    out = logits.new_empty(logits.shape)
    call.stream(_filter, out)
    return out


def _filter(given: Arguments) -> Tensor:
    rising, order = given["logits"].float().sort(dim=1, stable=True)
    if given["k"] is not None:
        lowest_kept = rising.gather(1, rising.shape[1] - given["k"].long().unsqueeze(1))
        rising = rising.masked_fill(rising < lowest_kept, -torch.inf)
    if given["p"] is not None:
        dropped = rising.softmax(1).cumsum(1) <= 1 - given["p"].float().unsqueeze(1)
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -torch.inf)
    return torch.empty_like(rising).scatter(1, order, rising)
