"""The head as one differentiable operator: what it does for each token, around `chunks`.

A token's scores are its logits z, or tanh(z * cap_scale) under a soft cap, times its factor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_inductor import settings
from torch_npu_inductor.errors import Error
from torch_npu_inductor.loss import chunks
from torch_npu_inductor.loss.logit_gradients import LOWEST_LOG

_library = torch.library.Library("npu_inductor", "FRAGMENT")
_library.define(
    "head(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, Tensor? factors, "
    "float cap_scale, int? ignore_index, int budget, bool returns_logits, bool finds_top, "
    "str? group, bool sums_ranks, bool detaches_logits) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


class NoSecondDerivative(Error, NotImplementedError):
    """A graph of the head's backward pass was asked for."""


class Options(NamedTuple):
    """With `sums_ranks`, each rank of `group` gets the whole gradient of `hidden`."""

    cap_scale: float = 0.0
    ignore_index: int | None = None
    budget: int = 0
    returns_logits: bool = False
    finds_top: bool = False
    group: str | None = None
    sums_ranks: bool = True
    detaches_logits: bool = False


class Scored(NamedTuple):
    """Only `log_probs` is 0 for an ignored target. The last two are empty unless asked for."""

    log_probs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    logits: Tensor
    top: Tensor


@torch.compiler.assume_constant_result
def budget() -> int:
    return int(settings.current().logits_budget_gib * 2**30)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        factors: Tensor | None,
        options: Options,
        is_training: bool,
    ) -> tuple[Tensor, ...]:
        (tokens, features), classes, itemsize = hidden.shape, weight.shape[0], hidden.itemsize
        width = chunks.width_for(tokens, int(classes), int(features), itemsize, options.budget)
        keeps = options.returns_logits or (
            is_training and bool(tokens * classes * itemsize <= options.budget)
        )
        logits, (shift, log_sum, entropy), scores, top, own = chunks.forward(
            *(hidden, weight, bias, targets, factors, options.cap_scale, options.ignore_index),
            *(width, keeps, options.finds_top, options.group),
        )
        scores = (scores.float() * options.cap_scale).tanh() if options.cap_scale else scores
        scores = scores if factors is None else scores * factors
        log_probs = (scores - shift).clamp(max=0) - log_sum
        if not options.group:  # Only in a captured graph does a bad target come this far.
            log_probs = torch.where((targets < 0) | (targets >= classes), torch.nan, log_probs)
        own, is_ignored = own if options.group else targets, None
        if options.ignore_index is not None:
            is_ignored = targets == options.ignore_index
        ctx.save_for_backward(
            *(hidden, weight, bias, logits if keeps else None, own, is_ignored, factors),
            *(shift, log_sum, entropy, log_probs),
        )
        ctx.options, ctx.width = options, width
        ctx.set_materialize_grads(False)
        returned = logits if options.returns_logits else logits.new_empty(0)
        is_constant = options.detaches_logits or not options.returns_logits
        ctx.mark_non_differentiable(top, *[returned] * is_constant)
        counted = log_probs.clone() if is_ignored is None else log_probs.masked_fill(is_ignored, 0)
        return counted, entropy.clone(), shift + log_sum, returned, top

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NoSecondDerivative(
                "The fused head has no second derivative. Drop create_graph=True, or write the "
                "loss with F.linear and F.cross_entropy outside torch.compile."
            )
        hidden, weight, bias, logits, targets, is_ignored, factors, *saved = ctx.saved_tensors
        (shift, log_sum, entropy, log_probs), options = saved, ctx.options
        of_log_probs, of_entropy, of_logsumexp, of_logits, _ = grads
        of_log_probs = torch.zeros_like(shift) if of_log_probs is None else of_log_probs
        if is_ignored is not None:
            of_log_probs = of_log_probs.masked_fill(is_ignored, 0)
            targets = targets.masked_fill(is_ignored, -1)
        # A score's gradient is p * (base + slope * (score - shift)), but for the target's.
        bases, at_targets, slopes = -of_log_probs, -of_log_probs * log_probs.expm1(), None
        if of_logsumexp is not None:
            bases, at_targets = bases + of_logsumexp, at_targets + of_logsumexp * log_probs.exp()
        if of_entropy is not None:
            slopes, bases = -of_entropy, bases - of_entropy * (entropy - log_sum)
            centred = log_probs.clamp(min=LOWEST_LOG) + entropy
            at_targets = at_targets + slopes * log_probs.exp() * centred
        scale = (-log_sum).exp()
        if factors is not None:
            scale, at_targets = scale * factors, at_targets * factors
        slopes = slopes if slopes is None else slopes * scale
        tokens = [targets, factors, shift, bases * scale, slopes, at_targets]
        needed = (
            list(ctx.needs_input_grad[:3])
            if bias is not None
            else [*ctx.needs_input_grad[:2], False]
        )
        found = chunks.backward(
            *(hidden, weight, bias, logits, of_logits, tokens),
            *(options.cap_scale, ctx.width, needed, options.group if options.sums_ranks else None),
        )
        rounded = (
            x.to(hidden.dtype) if is_needed else None
            for x, is_needed in zip(found, needed, strict=True)
        )
        return *rounded, None, None, None, None


def _head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    factors: Tensor | None,
    *options: Any,
) -> tuple[Tensor, ...]:
    operands = hidden, weight, bias
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    return _Head.apply(*operands, targets, factors, Options(*options), learns)


# As a composite, a compiler sees all but `chunks`, and fuses the work for each token.
_library.impl("head", _head, "CompositeImplicitAutograd")
HEAD = torch.ops.npu_inductor.head.default
