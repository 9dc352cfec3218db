"""The backward passes of the linear custom operators. They are differentiable in their turn."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


class Linears(torch.autograd.Function):
    """`multi_linear` of `x`, its weights and then its biases.

    torch's own wrapper does not look into a list that holds None.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        weights, biases = others[: len(others) // 2], others[len(others) // 2 :]
        ctx.save_for_backward(x, *weights)
        return tuple(torch.ops.npu_inductor.multi_linear(x, weights, biases))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        x, *weights = ctx.saved_tensors
        of_x, of_weights = _of_factors(x, weights, gradients)
        return of_x, *of_weights, *_of_biases(gradients, ctx.needs_input_grad[-len(weights) :])


def save_gated(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    x, weight, up_weight, _, _, ctx.activation = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, up_weight, *output[1:])


def of_gated(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The gate and the up projection have gradients of their own only in a second derivative."""
    x, weight, up_weight, gate, up = ctx.saved_tensors
    of_result, *own = gradients
    of_result = torch.zeros_like(gate) if of_result is None else of_result
    through = _through_gate(ctx.activation, of_result, gate, up)
    parts = [a if b is None else a + b for a, b in zip(through, own, strict=True)]
    if up_weight is None:
        parts = [torch.cat(parts, -1)]
    of_x, of_weights = _of_factors(x, [weight, up_weight][: len(parts)], parts)
    of_biases = _of_biases(parts, ctx.needs_input_grad[3:])
    return of_x, *(*of_weights, None)[:2], *(*of_biases, None)[:2], None


def _through_gate(activation: str, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if activation in _APPROXIMATIONS:
        kind = {"approximate": _APPROXIMATIONS[activation]}
        return aten.gelu_backward(dy * up, gate, **kind), dy * functional.gelu(gate, **kind)
    if not torch.is_grad_enabled():
        return aten.silu_backward(dy * up, gate), dy * functional.silu(gate)
    sigmoid = gate.sigmoid()  # `silu_backward` has no derivative.
    return dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid


def _of_factors(
    x: Tensor, weights: Sequence[Tensor], gradients: Sequence[Tensor]
) -> tuple[Tensor | None, list[Tensor | None]]:
    pairs = list(zip(map(_rows, gradients), weights, strict=True))
    of_weights = [dy.t().mm(_rows(x)) if w.requires_grad else None for dy, w in pairs]
    if not x.requires_grad:
        return None, of_weights
    first = torch.mm(*pairs[0])
    total = functools.reduce(lambda sum_, pair: sum_.addmm(*pair), pairs[1:], first)
    return total.view(x.shape), of_weights


def _of_biases(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    pairs = zip(gradients, wanted, strict=False)
    return [_rows(dy).sum(0) if is_wanted else None for dy, is_wanted in pairs]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
