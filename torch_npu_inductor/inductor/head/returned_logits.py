"""Gives the logits that a graph returns their gradient outside it.

AOTAutograd would pass an output that no one used a gradient of zeros, here as large as the logits.
So the graph returns them detached, with the operands of their matmul.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_npu_inductor.inductor.head.matmuls import Matmul


class Link(NamedTuple):
    """`places` are among the graph's own `outputs`."""

    places: list[int]
    outputs: int
    is_linear: bool

    @classmethod
    def make(cls, matmul: Matmul, logits: fx.Node) -> "Link":
        output = logits.graph.output_node()
        own: Any = output.args[0]
        places = [place for place, node in enumerate(own) if node is matmul.node]
        operands = filter(None, (matmul.hidden, matmul.weight, matmul.bias))
        output.args = ((*(logits if x is matmul.node else x for x in own), *operands),)
        return cls(places, len(own), matmul.is_linear)

    def around(self, compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        @functools.wraps(compiled)
        def run(*inputs: Any) -> Sequence[Any]:
            outputs = list(compiled(*inputs))
            hidden, weight, *bias = outputs[self.outputs :]
            weight = weight if self.is_linear else weight.T
            logits = _Product.apply([outputs[self.places[0]]], hidden, weight, *bias)
            return [logits if i in self.places else outputs[i] for i in range(self.outputs)]

        return run


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, made: list[Tensor], hidden: Tensor, weight: Tensor, *bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return made[0].view(*hidden.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = (x.to(grad.dtype) for x in ctx.saved_tensors)
        _, of_hidden, of_weight, *of_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            None,
            grad @ weight if of_hidden else None,
            rows.T @ hidden.flatten(0, -2) if of_weight else None,
            *(rows.sum(0) if is_needed else None for is_needed in of_bias),
        )
