"""Finds `x * cos + rotate_half(x) * sin` in a graph, and the gradient that autograd makes of it."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.casts import CAST
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, value_of
from torch_npu_inductor.inductor.fusion.matmuls import FLOATS, are_same

aten = torch.ops.aten
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default
Crossing = tuple[int, bool]


class Half(NamedTuple):
    """The first (0) or second (1) half of the last axis of `whole`."""

    whole: fx.Node
    which: int
    is_negated: bool


class Rotation(NamedTuple):
    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    crossings: tuple[Crossing, ...]
    """Each half of the result takes in the other half of `x`: by which sines, and if negated."""


def rotation_of(total: fx.Node) -> Rotation | None:
    terms = _operands_of(total, aten.add.Tensor)
    if not (terms and is_on_npu(total)):
        return None
    found = (*_readings(*terms), *_readings(*reversed(terms)))
    return next((rotation for rotation in found if _fits(rotation, total)), None)


def _readings(straight: fx.Node, crossed: fx.Node) -> Iterator[Rotation]:
    """`x * cos` with `swapped(x) * sin` or, in a gradient, with `swapped(x * sin)`."""
    cos_of = _factors_of(straight)
    for factor, sin in _factors_of(crossed).items():
        if (halves := _swapped_halves(factor)) and (x := halves[0].whole) in cos_of:
            crossings = tuple((place, half.is_negated) for place, half in enumerate(halves))
            yield Rotation(x, cos_of[x], sin, crossings)
    if halves := _swapped_halves(crossed):
        crossings = tuple((half.which, half.is_negated) for half in halves)
        for x, sin in _factors_of(halves[0].whole).items():
            if x in cos_of:
                yield Rotation(x, cos_of[x], sin, crossings)


def _fits(rotation: Rotation, total: fx.Node) -> bool:
    x, cos, sin, result = map(value_of, (*rotation[:3], total))
    return (
        all(each.dtype in FLOATS and each.device == result.device for each in (x, cos, sin))
        and cos.dtype == sin.dtype
        and all(value_of(term).dtype == result.dtype for term in total.all_input_nodes)
        and are_same(x.shape, result.shape)
        and all(are_same(each.shape[-1:], x.shape[-1:]) for each in (cos, sin))
    )


def _operands_of(node: fx.Node, target: Any) -> list[fx.Node]:
    """Of a call of `target` on two tensors and nothing else."""
    is_plain = node.target is target and not node.kwargs
    operands = [x for x in node.all_input_nodes if is_plain and torch.is_tensor(value_of(x))]
    return operands if len(operands) == 2 else []


def _factors_of(node: fx.Node) -> dict[fx.Node, fx.Node]:
    """Each with the other one. Under autocast, a gradient's products are cast."""
    factors = _operands_of(
        node.all_input_nodes[0] if node.target is CAST else node, aten.mul.Tensor
    )
    return dict(zip(factors, reversed(factors), strict=True))


def _swapped_halves(node: fx.Node) -> list[Half]:
    """The two, if `node` is the second half of some tensor and then its first, with any signs."""
    parts: Any = []
    if node.target is aten.cat.default and _is_last_axis(node, *node.args[1:] or [0]):
        parts = node.args[0]
    elif padded := _operands_of(node, aten.add.Tensor):
        places = {_place_among_zeros(x): x for x in padded}
        parts = [places[i].args[0] for i in (0, 1)] if places.keys() == {0, 1} else []
    halves = list(filter(None, map(_half_of, parts)))
    is_swap = len(parts) == 2 and [half.which for half in halves] == [1, 0]
    return halves if is_swap and halves[0].whole is halves[1].whole else []


def _place_among_zeros(node: fx.Node) -> int | None:
    is_padding = node.target is aten.slice_backward.default
    return _which_half(node, *node.args[2:]) if is_padding else None


def _half_of(node: fx.Node) -> Half | None:
    is_negated = node.target is aten.neg.default
    part = node.all_input_nodes[0] if is_negated else node
    whole = next(iter(part.all_input_nodes), part)
    which: Any = None
    if part.target is aten.slice.Tensor and not part.kwargs:
        which = _which_half(whole, *part.args[1:])
    elif part.target is operator.getitem and whole.target in _SPLITS and not whole.kwargs:
        split, whole = whole, whole.all_input_nodes[0]
        sizes = [x.shape[-1] for x in value_of(split)]
        if _is_last_axis(whole, *split.args[2:] or [0]) and are_same(sizes, [_middle(whole)] * 2):
            which = part.args[1]
    return Half(whole, which, is_negated) if which in (0, 1) else None


def _which_half(
    whole: fx.Node, axis: Any = 0, start: Any = None, end: Any = None, step: Any = 1
) -> int | None:
    bounds, middle = slice(start, end, step), _middle(whole)
    if not (middle and _is_last_axis(whole, axis)):
        return None
    if any(isinstance(x, fx.Node) for x in (start, end, step)):
        return None
    halves = [(0, middle, 1), (middle, 2 * middle, 1)]
    taken = bounds.indices(2 * middle)
    return halves.index(taken) if taken in halves else None


def _is_last_axis(node: fx.Node, axis: Any) -> bool:
    return axis in (-1, value_of(node).dim() - 1)


def _middle(node: fx.Node) -> int:
    """Half the size of the last axis, or 0 if that is odd or changes."""
    size = value_of(node).shape[-1]
    return size // 2 if isinstance(size, int) and size % 2 == 0 else 0
