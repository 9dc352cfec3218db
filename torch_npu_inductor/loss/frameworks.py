"""Stand-ins for the fused losses of torch, TRL and verl. Each takes the function that it replaces,
which keeps other devices and what the head cannot do."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.compat import overrides
from torch_npu_inductor.loss import refusals
from torch_npu_inductor.loss.head import Options
from torch_npu_inductor.loss.log_probs import FLOATS, cross_entropy, name_of, score
from torch_npu_inductor.loss.scaling import Scaling

Function = Callable[..., Any]
_reported: set[tuple[str, torch.Size]] = set()


def _is_ours(hidden: Tensor, weight: Tensor, reason: str | None = None) -> bool:
    if hidden.device.type != "npu":
        return False
    if hidden.dtype not in FLOATS:
        reason = f"the head has no kernels for {hidden.dtype}"
    if overrides.is_transformed():
        reason = "the head has no rules for torch.func"
    if reason and not torch.compiler.is_compiling() and (reason, weight.shape) not in _reported:
        _reported.add((reason, weight.shape))
        refusals.report(hidden.shape[:-1].numel(), weight, reason)
    return not reason


def torch_chunked(theirs: Function, reduces: bool = True) -> Function:
    """One that `reduces` returns a tuple that starts with the loss."""

    def loss(
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        bias: Tensor | None,
        class_weights: Tensor | None,
        *others: Any,
    ) -> Any:
        is_mixed = weight.dtype != hidden.dtype or (bias is not None and bias.dtype != hidden.dtype)
        if not _is_ours(hidden, weight, "its operands differ in dtype" if is_mixed else None):
            return theirs(hidden, weight, targets, bias, class_weights, *others)
        reduction, ignore_index = others[:2] if reduces else ("none", others[0])
        with torch.autocast("npu", enabled=False):
            scored = score(hidden, weight, bias, targets, 1.0, Options(ignore_index=ignore_index))
        result = cross_entropy(scored.log_probs, targets, ignore_index, reduction, class_weights)
        return (result.to(hidden.dtype),) if reduces else result.to(hidden.dtype)

    return loss


def _with_apply(theirs: Any, apply: Function) -> type:
    return type(theirs.__name__, (), {"apply": staticmethod(apply)})


def trl_chunked(theirs: Any) -> type:
    signature = inspect.signature(theirs.forward)

    def apply(*args: Any) -> Any:
        given = signature.bind(None, *args)
        given.apply_defaults()
        call = given.arguments
        hidden, weight, bias, targets = args[:4]
        asked, cap = call["outputs"], call["final_logit_softcapping"]
        scaling = _scaling_of(call["logit_scale"], cap, call["temperature"])
        if not _is_ours(hidden, weight, _why_not_trl(call, scaling)):
            return theirs.apply(*args)
        assert scaling is not None
        if (classes := call.get("vocab_size")) not in (None, len(weight)):
            weight, bias = weight[:classes], None if bias is None else bias[:classes]
        if not torch.is_autocast_enabled("npu"):
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        options = Options(scaling.cap_scale, finds_top="is_top1" in asked)
        scored, mean = score(hidden, weight, bias, targets, scaling.factor, options), None
        if "mean_logits" in asked:
            with torch.no_grad():
                mean = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1)
                mean = (mean if bias is None else mean + bias.float().mean()) * scaling.factor
        entropy = scored.entropy if "entropy" in asked else None
        is_top = scored.top == targets if options.finds_top else None
        return scored.log_probs, entropy, None, mean, is_top, None

    return _with_apply(theirs, apply)


def _scaling_of(scale: float, cap: float | None, temperature: float) -> Scaling | None:
    if cap is None:
        return Scaling().times(scale / temperature)
    return Scaling(scale / cap).times(cap / temperature) if scale else None


def _why_not_trl(call: dict[str, Any], scaling: Scaling | None) -> str | None:
    if scaling is None:
        return "TRL scales the logits by a number that is not above 0"
    if asked := [name for name in ("support_ids", "score_ids") if call.get(name) is not None]:
        return f"TRL passes {asked[0]}"
    known = {"log_probs", "entropy", "is_top1", *["mean_logits"] * (not scaling.cap_scale)}
    if unknown := sorted({*call["outputs"]} - known):
        return f"TRL asks for {unknown[0]}"
    if sys.modules["transformers"].integrations.is_deepspeed_zero3_enabled():
        return "under ZeRO-3, only TRL's own backward pass gathers the weight"
    return None


def verl_ppo(theirs: Any) -> type:
    def apply(
        hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Any = 1.0, *others: Any
    ) -> Any:
        if not _is_ours(hidden, weight):
            return theirs.apply(hidden, weight, targets, temperature, *others)
        scored = score(hidden, weight, None, targets, 1 / temperature, Options())
        return scored.log_probs, scored.entropy.to(hidden.dtype)

    return _with_apply(theirs, apply)


def verl_kernel(theirs: Function) -> Function:
    @functools.wraps(theirs)
    def linear_cross_entropy(
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: Any = 1.0,
        reduction: str = "none",
        group: Any = None,
    ) -> Any:
        reduction = reduction.lower()
        if reduction not in ("none", "sum", "mean") or not _is_ours(hidden, weight):
            return theirs(hidden, weight, labels, temperature, reduction, group)
        # verl's callers add up the ranks' gradients of `hidden` themselves.
        options = Options(group=name_of(group), sums_ranks=False)
        rows = hidden.reshape(-1, hidden.shape[-1])
        scored = score(rows, weight, None, labels.reshape(-1), 1 / temperature, options)
        picked = scored.log_probs
        return picked if reduction == "none" else getattr(picked, reduction)(), scored.entropy

    return linear_cross_entropy
