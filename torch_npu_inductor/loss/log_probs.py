"""`linear_log_probs`, and the checks and casts that all ways into the head share."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.compat import overrides
from torch_npu_inductor.errors import Error
from torch_npu_inductor.loss import head
from torch_npu_inductor.loss import targets as target_checks
from torch_npu_inductor.loss.head import HEAD, Options, Scored

FLOATS = torch.float16, torch.bfloat16, torch.float32
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class BadHead(Error, ValueError):
    """These arguments make no output head."""


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and each token's entropy, in float32 and shaped as `targets`.

    The logits are `hidden @ weight.T + bias`, then `softcap * tanh(logits / softcap)`, then divided
    by `temperature`: a number, or a tensor that broadcasts to `targets`. An ignored target gives 0
    in both. With a process `group`, each rank has some rows of `weight`, in the order of the ranks,
    and the same `hidden` and `targets`.
    """
    _require(softcap is None or 0 < softcap < math.inf, "softcap must be a number above 0, or None")
    if not isinstance(temperature, Tensor):
        _require(0 < temperature < math.inf, "temperature must be above 0")
    elif temperature.requires_grad and torch.is_grad_enabled():
        raise BadHead("The temperature gets no gradient. Detach it, or divide `hidden` by it.")
    factor = (softcap or 1.0) / (
        temperature.float() if isinstance(temperature, Tensor) else temperature
    )
    options = Options(1 / softcap if softcap else 0.0, ignore_index, group=name_of(group))
    scored = score(hidden, weight, bias, targets, factor, options)
    return scored.log_probs, scored.entropy.masked_fill(targets == ignore_index, 0)


def name_of(group: Any) -> str | None:
    return None if group is None or group.size() == 1 else group.group_name


def score(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    factor: float | Tensor,
    options: Options,
) -> Scored:
    """`hidden` may have any leading axes, which `targets` and the results then have too."""
    device, shape = hidden.device, targets.shape
    if torch.is_autocast_enabled(device.type) and hidden.dtype in FLOATS:
        dtype = torch.get_autocast_dtype(device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    _check(hidden, weight, bias, targets, factor)
    factors = None
    if isinstance(factor, Tensor):
        factors = factor.to(device).expand(shape).reshape(-1)
    elif factor != 1:
        factors = torch.full((targets.numel(),), factor, dtype=torch.float32, device=device)
    rows = (
        hidden.reshape(targets.numel(), hidden.shape[-1]),
        weight,
        bias,
        targets.reshape(-1).long(),
    )
    is_ours = device.type == "npu" and hidden.dtype in FLOATS and not overrides.is_transformed()
    if is_ours and hidden.numel():
        found = HEAD(*rows, factors, *options._replace(budget=head.budget()))
    else:
        found = _unfused(*rows, factors, options)
    log_probs, entropy, logsumexp, logits, top = found
    return Scored(
        log_probs.view(shape),
        entropy.view(shape),
        logsumexp.view(shape),
        logits.view(*shape, weight.shape[0]) if options.returns_logits else logits,
        top.view(shape) if options.finds_top else top,
    )


def cross_entropy(
    log_probs: Tensor,
    targets: Tensor,
    ignore_index: int,
    reduction: str,
    class_weights: Tensor | None = None,
) -> Tensor:
    """As torch reduces it. The mean of no tokens is NaN, with gradients of 0."""
    counts = targets != ignore_index
    if class_weights is not None:
        counts = class_weights[targets.clamp(0, class_weights.shape[0] - 1)] * counts
        log_probs = log_probs * counts
    if reduction == "none":
        return -log_probs
    return (
        -log_probs.sum() / counts.sum(dtype=log_probs.dtype)
        if reduction == "mean"
        else -log_probs.sum()
    )


def _check(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, factor: float | Tensor
) -> None:
    operands = (hidden, weight) if bias is None else (hidden, weight, bias)
    if weight.dim() != 2 or hidden.dim() == 0 or weight.shape[1] != hidden.shape[-1]:
        raise BadHead(
            f"hidden is {tuple(hidden.shape)} and weight {tuple(weight.shape)}. "
            "Give [..., features] and [classes, features]."
        )
    _require(weight.shape[0] > 0, "weight has no rows. Give one for each class")
    _require(bias is None or bias.shape == weight.shape[:1], "bias needs one value for each class")
    if targets.shape != hidden.shape[:-1] or targets.dtype not in _INTEGERS:
        raise BadHead(
            f"targets are {targets.dtype} of shape {tuple(targets.shape)}. "
            f"Give integers of shape {tuple(hidden.shape[:-1])}, one for each token."
        )
    if not hidden.is_floating_point() or any(x.dtype != hidden.dtype for x in operands):
        raise BadHead(
            f"hidden, weight and any bias are {[x.dtype for x in operands]}. "
            "Give them one floating-point dtype, or use autocast."
        )
    are_together = all(x.device == hidden.device for x in (*operands, targets))
    _require(are_together, "hidden, weight, bias and targets must be on one device")
    is_sharded = any(hasattr(x, "placements") for x in operands)
    _require(
        not is_sharded, "A DTensor is not taken. Give its full_tensor(), or to_local() and group"
    )
    if isinstance(factor, Tensor):
        pairs = zip(reversed(factor.shape), reversed(targets.shape), strict=False)
        fits = factor.dim() <= targets.dim() and all(x == 1 or x == y for x, y in pairs)
        _require(fits, "temperature must be a number, or broadcast to the shape of targets")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BadHead(f"{otherwise}.")


def _unfused(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    factors: Tensor | None,
    options: Options,
) -> tuple[Tensor, ...]:
    """For other devices, float64, torch.func, and no tokens."""
    if hidden.numel():
        _require(not options.group, "A sharded vocabulary needs 16-bit or float32 tensors on npu")
    if not (torch.compiler.is_compiling() or overrides.is_transformed()):
        target_checks.check(targets, weight.shape[0], options.ignore_index)
    logits = torch.nn.functional.linear(hidden, weight, bias)
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = (scores * options.cap_scale).tanh() if options.cap_scale else scores
    scores = scores if factors is None else scores * factors[:, None]
    logs, ignored = scores.log_softmax(-1), options.ignore_index
    losses = torch.nn.functional.nll_loss(
        logs, targets, ignore_index=-1 if ignored is None else ignored, reduction="none"
    )
    entropy = -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)
    return -losses, entropy, scores.logsumexp(-1), logits, scores.argmax(-1)
