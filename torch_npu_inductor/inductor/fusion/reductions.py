"""Finds the reductions of a value that the kernel which makes it could do on the way."""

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
            yield Reduction(_NAMES[user.target], reduced, _with_its_cast([user]))


def _widens(node: fx.Node) -> bool:
    return translate.is_cast(node) and node.meta["val"].dtype == torch.float32


def _axis_of(node: Any, shape: Sequence[Any]) -> int | None:
    given, result = node.args[0].meta["val"], node.meta["val"]
    is_exact = result.dtype in FLOATS and result.dtype in (given.dtype, torch.float32)
    if len(node.args) < 2 or not is_exact or not are_same(given.shape[-1:], shape[-1:]):
        return None
    axes = sorted(axis % given.dim() - given.dim() for axis in node.args[1] or ())
    if len(shape) == 3 and not are_same(given.shape[-2:], shape[-2:]):
        return -1 if axes == [-1] else None
    rows = [-2] if len(shape) == 3 else list(range(-given.dim(), -1))
    return -1 if axes == [-1] else -2 if rows and axes == rows else None


def _with_its_cast(nodes: list[fx.Node]) -> list[fx.Node]:
    """The kernel rounds its float32 result once."""
    user, *others = nodes[-1].users or nodes[-1:]
    is_cast = translate.is_cast(user) and user.meta["val"].dtype in FLOATS and not others
    return [*nodes, user] if is_cast and nodes[-1].meta["val"].dtype == torch.float32 else nodes
