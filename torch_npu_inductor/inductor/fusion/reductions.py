"""Finds the reductions of a value that the kernel which makes it could do on the way."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_npu_inductor.inductor.fusion import translate
from torch_npu_inductor.inductor.fusion.matmuls import FLOATS, RESHAPES, are_same

aten = torch.ops.aten
_NAMES = {aten.sum.dim_IntList: "sum", aten.amax.default: "amax"}


class Reduction(NamedTuple):
    """`nodes` lead from the value to the result, which is the last of them."""

    name: str
    axis: int
    nodes: Sequence[fx.Node]


def reductions_of(value: fx.Node, shape: Sequence[Any]) -> Iterator[Reduction]:
    """`shape` is the value's, as kernels see it."""
    for user in value.users:
        if user.target in RESHAPES or _widens(user):
            for name, axis, nodes in reductions_of(user, shape):
                yield Reduction(name, axis, [user, *nodes])
        elif user.target in _NAMES and (reduced := _axis_of(user, shape)):
            steps = _logsumexp_from(user)
            name = "logsumexp" if steps else _NAMES[user.target]
            yield Reduction(name, reduced, _with_its_cast(steps or [user]))


def _logsumexp_from(largest: fx.Node) -> list[fx.Node] | None:
    """Its nodes, as Inductor spells it out, if this is the maximum that it starts with."""
    steps = [largest]

    def step(target: Any, *args: Any) -> Any:
        users = args[0].users if isinstance(args[0], fx.Node) else ()
        found = next(
            (
                x
                for x in users
                if x.target is target and not x.kwargs and x.args[: len(args)] == args
            ),
            None,
        )
        steps.extend(filter(None, [found]))
        return found

    if largest.target is not aten.amax.default or largest.args[2:] != (True,):
        return None
    value, axes = largest.args[:2]
    shift = step(aten.where.self, step(aten.eq.Scalar, step(aten.abs.default, largest), math.inf))
    if not shift or shift.args[2] is not largest or translate.number_of(shift.args[1]) != 0:
        return None
    total = step(
        aten.sum.dim_IntList, step(aten.exp.default, step(aten.sub.Tensor, value, shift)), axes
    )
    keeps_axes = total and total.args[2:] == (True,)
    added = shift if keeps_axes else step(aten.squeeze.dims, shift, axes)
    return steps if step(aten.add.Tensor, step(aten.log.default, total), added) else None


def _widens(node: fx.Node) -> bool:
    return translate.is_cast(node) and node.meta["val"].dtype == torch.float32


def _axis_of(node: Any, shape: Sequence[Any]) -> int | None:
    given, result = node.args[0].meta["val"], node.meta["val"]
    is_exact = result.dtype in FLOATS and result.dtype in (given.dtype, torch.float32)
    if len(node.args) < 2 or not is_exact or not are_same(given.shape[-1:], shape[-1:]):
        return None
    axes = sorted(axis % given.dim() - given.dim() for axis in node.args[1] or ())
    if axes == [-1]:
        return -1
    if len(shape) == 3:
        return -2 if axes == [-2] and are_same(given.shape[-2:], shape[-2:]) else None
    return -2 if axes and axes == list(range(-given.dim(), -1)) else None


def _with_its_cast(nodes: list[fx.Node]) -> list[fx.Node]:
    """The kernel rounds its float32 result once."""
    user, *others = nodes[-1].users or nodes[-1:]
    is_cast = translate.is_cast(user) and user.meta["val"].dtype in FLOATS and not others
    return [*nodes, user] if is_cast and nodes[-1].meta["val"].dtype == torch.float32 else nodes
