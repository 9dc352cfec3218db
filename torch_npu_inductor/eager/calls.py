"""Reads one call on real tensors, finds its winner, and launches that."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from catlass_templates import Problem
from catlass_templates.graph.fusion import Computation
from catlass_templates.problem import Format, Role
from torch_npu_inductor import toolchain
from torch_npu_inductor.eager.winners import Winner, Winners
from torch_npu_inductor.ops import Call, Operand, Operator, Tensors, operators_by_target
from torch_npu_inductor.toolchain import dispatch

# What torch's and torch_npu's shape functions raise.
_BAD_CALL = RuntimeError, ValueError, TypeError, IndexError, AssertionError


class Argument(NamedTuple):
    """A tensor that starts where the call's tensor number `place` does."""

    place: int
    tensor: Tensor


@dataclass
class Reading:
    """A call of a registry's `target`. `like` is its result, without any memory."""

    operator: Operator
    call: Call
    like: Tensor
    tensors: list[Tensor]
    has_copies: bool


class Unreadable(Exception):
    """The operator's own shape function refuses the call. So, most likely, will the vendor."""


def read(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Reading:
    try:
        on_meta = each_tensor(_without_memory, args, kwargs)
        like = target(*on_meta[0], **on_meta[1])
    except _BAD_CALL as error:
        raise Unreadable(str(error).partition("\n")[0]) from None
    operator, call, tensors = read_call(target, args, kwargs)
    has_copies = False
    if call.folds_rows and not call.why_no_problem():
        place, whole = call.a.value
        rows = whole.flatten(0, -2)
        has_copies, tensors[place] = rows.data_ptr() != whole.data_ptr(), rows
        call = dataclasses.replace(call, a=operand(place, rows))
    return Reading(operator, call, like[0] if operator.returns_list else like, tensors, has_copies)


def read_call(
    target: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Operator, Call, list[Tensor]]:
    operator, (tensors, *numbered) = operators_by_target()[target], as_operands(args, kwargs)
    return operator, operator.read_call(target, *numbered), tensors


def as_operands(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Tensor], Any, Any]:
    """A call's tensors, and then its arguments with an `Operand` in the place of each."""
    tensors: list[Tensor] = []

    def numbered(tensor: Tensor) -> Operand:
        tensors.append(tensor)
        return operand(len(tensors) - 1, tensor)

    return tensors, *each_tensor(numbered, args, kwargs)


def winner_of(
    reading: Reading, out: Tensor | None, winners: Winners
) -> tuple[Problem, Winner] | None:
    """None if the call makes no problem. `out` is the caller's, in the shape of `reading.like`."""
    operator, call = reading.operator, reading.call
    result = Operand.of(as_kernels_see(reading, _dense(reading.like) if out is None else out))
    problem: Problem | str = "its output is in a private format"
    if result.format is Format.ND:
        problem = operator.read_problem(call, result)
    if isinstance(problem, str):
        winners.leave_to_vendor(operator.untuned(call, problem))
        return None
    return problem, winners.find(problem, call.a.device)


def launch(
    problem: Computation,
    winner: Winner,
    in_order: Sequence[Argument],
    given: Sequence[Tensor],
    results: Sequence[Tensor],
) -> tuple[Any, bool]:
    """The packed launch, if there can be one, and whether the kernel took it.

    Places count the tensors that the call was `given`, and then the `results` that it allocates.
    """
    kernel, launcher, packed = winner.kernel, winner.launcher, None
    assert kernel and launcher
    operands = Tensors.of(problem, [each.tensor for each in in_order]).for_kernel(problem)
    try:
        packed = kernel.pack(*operands, places=[each.place for each in in_order], results=results)
        if not dispatch.launches().enqueue(packed, *given, *results):
            raise kernel.refusal(*operands)
    except toolchain.KernelRefused as refusal:
        launcher.note(refusal)
        return packed, False
    return packed, True


def arguments_of(call: Call) -> Mapping[Role, Argument]:
    return {role: each.value for role, each in call.by_role.items()}


def as_kernels_see(reading: Reading, out: Tensor) -> Tensor:
    return out.view(-1, out.shape[-1]) if reading.call.folds_rows and out.numel() else out


def operand(place: int, tensor: Tensor) -> Operand:
    return dataclasses.replace(Operand.of(tensor), value=Argument(place, tensor))


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _dense(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def each_tensor(
    change: Callable[[Tensor], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """In the order of the schema, in which the dispatcher counts them too."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(changed, value))
        return change(value) if isinstance(value, Tensor) else value

    return changed(args), {name: changed(value) for name, value in kwargs.items()}
