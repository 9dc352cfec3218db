"""Makes a kernel's writes count for autograd, as those of an in-place operator do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_npu_inductor.compat.custom_operators import is_intercepted
from torch_npu_inductor.compat.views import base_of
from torch_npu_inductor.errors import Error
from torch_npu_inductor.workbench.parameters import BadArgument, Parameter

_OWN_DERIVATIVE = "Launch it inside a torch.autograd.Function of your own"


class BadWrite(BadArgument, RuntimeError):
    """torch allows no in-place write to this tensor. Nothing was launched."""


class NoDerivative(Error, NotImplementedError):
    """A gradient would have to pass through a kernel."""


def record_writes(tensors: Sequence[tuple[Parameter, Tensor]]) -> None:
    """Call it just before the launch. It raises for a write that torch would refuse."""
    tracked = []
    for parameter, tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            tracked.append(tensor)
            if parameter.is_written and _is_of_a_leaf(tensor):
                cause = "a leaf that requires grad, or a view of one, allows no in-place write"
                raise _refusal(parameter, f"{cause}. Launch it under torch.no_grad()")
        if parameter.is_written and tensor.is_inference() and not torch.is_inference_mode_enabled():
            cause = "an inference tensor allows no in-place write outside inference mode"
            raise _refusal(parameter, f"{cause}. Clone it first")
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NoDerivative(
                f"{parameter.kernel} has no derivative, but {parameter.name} has a tangent. "
                f"{_OWN_DERIVATIVE}, with a jvp."
            )
    written = [(parameter, tensor) for parameter, tensor in tensors if parameter.is_written]
    if not tracked:
        torch.autograd.graph.increment_version([tensor for _, tensor in written])
        return
    # One at a time, as a Function that writes to a view may return nothing else.
    for parameter, tensor in written:
        try:
            KernelWrite.apply(tensor, parameter, *(x for x in tracked if x is not tensor))
        except RuntimeError as error:  # Such as for one of the views that `unbind` gives.
            raise _refusal(parameter, str(error).rstrip(".")) from None


class KernelWrite(torch.autograd.Function):
    """Stands in the graph for a write, so that a gradient that reaches it raises."""

    @staticmethod
    def forward(context: Any, written: Tensor, parameter: Parameter, *read: Tensor) -> Tensor:
        context.parameter, context.read = parameter, [(x.shape, x.dtype) for x in read]
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parameter = context.parameter
        message = (
            f"{parameter.kernel} wrote to {parameter.name}, and has no derivative. "
            f"{_OWN_DERIVATIVE}, or detach its tensors. {parameter.if_only_read}"
        )
        if not is_intercepted():
            raise NoDerivative(message)
        # A compiler traces the backward pass ahead, whether or not it will ever run.
        zero = torch.ops.npu_inductor.no_derivative(gradient, message)
        read = (zero.to(dtype).expand(shape) for shape, dtype in context.read)
        return zero.expand(gradient.shape), None, *read


def _zero_or_raise(gradient: Tensor, message: str) -> Tensor:
    """A compiled backward pass gives zeros to the outputs that the loss does not use."""
    if gradient.any():
        raise NoDerivative(message)
    return gradient.new_zeros(())


_library = torch.library.Library("npu_inductor", "FRAGMENT")
_library.define(
    "no_derivative(Tensor gradient, str message) -> Tensor", tags=[torch.Tag.cudagraph_unsafe]
)
_library.impl("no_derivative", _zero_or_raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "npu_inductor::no_derivative", lambda gradient, _: gradient.new_empty(()), lib=_library
)


def _refusal(parameter: Parameter, cause_and_fix: str) -> BadWrite:
    return BadWrite(
        f"{parameter.kernel} may write to {parameter.name}, but {cause_and_fix}. "
        f"{parameter.if_only_read}"
    )


def _is_of_a_leaf(tensor: Tensor) -> bool:
    return any(each.is_leaf and each.requires_grad for each in (tensor, base_of(tensor)))
