"""Recognises the derivatives of activations, as Inductor spells them out in a backward graph."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

aten = torch.ops.aten
_GRADIENT, _X = "gradient", "x"


class Derivative(NamedTuple):
    """Operation `op` of the `gradient` that comes in and the activation's argument, `x`."""

    op: str
    gradient: Any
    x: Any
    nodes: list[fx.Node]


def _mul(a: Any, b: Any) -> Any:
    return aten.mul.Tensor, a, b


def _add(a: Any, b: Any) -> Any:
    return aten.add.Tensor, a, b


def _spellings() -> Iterator[tuple[str, Any]]:
    square, sigmoid = _mul(_X, _X), (aten.sigmoid.default, _X)
    rising = _add(_mul(_X, (aten.sub.Tensor, 1, sigmoid)), 1)
    yield "silu_backward", _mul(_mul(_GRADIENT, sigmoid), rising)

    below = _mul(_add((aten.erf.default, _mul(_X, math.sqrt(0.5))), 1), 0.5)
    density = _mul((aten.exp.default, _mul(square, -0.5)), 1 / math.sqrt(2 * math.pi))
    yield "gelu_backward", _mul(_GRADIENT, _add(below, _mul(_X, density)))

    scale, bend = math.sqrt(2 / math.pi), 0.044715
    tanh = aten.tanh.default, _mul(_add(_X, _mul(_mul(square, _X), bend)), scale)
    outer = _mul(_mul(_X, 0.5), (aten.sub.Tensor, 1, _mul(tanh, tanh)))
    inner = _mul(_add(_mul(square, 3 * bend), 1), scale)
    yield "gelu_tanh_backward", _mul(_GRADIENT, _add(_mul(_add(tanh, 1), 0.5), _mul(outer, inner)))


_SPELLINGS = dict(_spellings())


def derivative_ending_in(last: fx.Node) -> Derivative | None:
    for op, spelling in _SPELLINGS.items():
        leaves, nodes = dict[str, Any](), list[fx.Node]()
        if _is_spelled(last, spelling, leaves, nodes):
            return Derivative(op, leaves[_GRADIENT], leaves[_X], nodes)
    return None


def _is_spelled(given: Any, spelling: Any, leaves: dict[str, Any], nodes: list[fx.Node]) -> bool:
    if isinstance(spelling, str):
        return leaves.setdefault(spelling, given) is given
    if not isinstance(spelling, tuple):
        return isinstance(given, int | float) and math.isclose(given, spelling, rel_tol=1e-12)
    target, *arguments = spelling
    if not isinstance(given, fx.Node) or given.target is not target or given.kwargs:
        return False
    nodes.append(given)
    pairs = zip(given.args, arguments, strict=True)
    return given.meta["val"].dtype == torch.float32 and all(
        _is_spelled(*pair, leaves, nodes) for pair in pairs
    )
