"""An element of an integer or boolean tensor, as a formula in its index that holds on every call.

What depends on a tensor's values, or on an operator that is not followed, is a `Dummy`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.casts import CAST
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.fusion.matmuls import RESHAPES, are_same

aten = torch.ops.aten
Index = tuple[Any, ...]
_LARGEST = 2**40  # A few such numbers add up without overflow.
_DEEPEST = 100
_ZERO = sympy.Integer(0)
_OF_INTEGERS: dict[Any, Callable[..., Any]] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.eq: sympy.Eq,
    aten.ne: sympy.Ne,
    aten.le: sympy.Le,
    aten.lt: sympy.Lt,
    aten.ge: sympy.Ge,
    aten.gt: sympy.Gt,
}
_OF_TRUTHS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.logical_and, aten.bitwise_and), sympy.And),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or), sympy.Or),
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), sympy.Not),
}
_BROADCASTS = aten.expand.default, aten.clone.default, aten.alias.default, CAST
_CHANGES_OF_RANK = *RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims


def position(name: str) -> sympy.Symbol:
    return sympy.Symbol(f"index_{name}", integer=True, nonnegative=True)


def number(value: Any) -> Any:
    """A number or a size as a formula, or None."""
    value = value_of(value)
    if isinstance(value, torch.SymInt):
        return value.node.expr
    return sympy.sympify(value) if isinstance(value, int) and abs(value) < _LARGEST else None


class Formulas:
    def __init__(self) -> None:
        self.at = functools.cache(self._at)
        self._depth = 0

    def _at(self, node: fx.Node, index: Index) -> Any:
        dtype = value_of(node).dtype
        is_followed = dtype in (torch.int64, torch.bool) and self._depth < _DEEPEST
        self._depth += 1
        found = self._follow(node, index) if is_followed else None
        self._depth -= 1
        if found is not None:
            return found
        return sympy.Dummy() if dtype == torch.bool else sympy.Dummy(integer=True)

    def _follow(self, node: fx.Node, index: Index) -> Any:
        target, dtype = node.target, value_of(node).dtype
        if target is torch.ops.prims.iota.default:
            start, step = number(node.kwargs["start"]), number(node.kwargs["step"])
            return None if None in (start, step) else start + step * index[0]
        if target is aten.full.default:
            fill = node.args[1]
            return number(fill) if isinstance(fill, bool) == (dtype == torch.bool) else None
        if target in _BROADCASTS:
            return self._operand(node.args[0], index, dtype)
        if target in _CHANGES_OF_RANK:
            return self._with_other_rank(node, index)
        special: dict[Any, Callable[..., Any]] = {
            aten.slice.Tensor: self._slice,
            aten.cat.default: self._cat,
            aten.cumsum.default: self._cumsum,
            aten.index.Tensor: self._gather,
        }
        if target in special:
            return None if node.kwargs else special[target](index, *node.args)
        return self._pointwise(node, index)

    def _operand(self, operand: Any, index: Index, dtype: torch.dtype) -> Any:
        """Its element where it is broadcast to `index`, if it has that dtype."""
        value = value_of(operand)
        if not isinstance(value, torch.Tensor):
            return number(value) if isinstance(value, bool) == (dtype == torch.bool) else None
        if value.dtype != dtype:
            return None
        own = zip(index[len(index) - value.dim() :], value.shape, strict=True)
        return self.at(operand, tuple(_ZERO if _is_one(size) else i for i, size in own))

    def _pointwise(self, node: fx.Node, index: Index) -> Any:
        packet = getattr(node.target, "overloadpacket", None)
        for table, dtype in (_OF_INTEGERS, torch.int64), (_OF_TRUTHS, torch.bool):
            if packet in table and not node.kwargs and len(node.args) <= 2:
                operands = [self._operand(each, index, dtype) for each in node.args]
                return None if None in operands else table[packet](*operands)
        return None

    def _with_other_rank(self, node: fx.Node, index: Index) -> Any:
        source = node.all_input_nodes[0]
        before, after = value_of(source).shape, value_of(node).shape
        if not are_same(*([x for x in shape if not _is_one(x)] for shape in (before, after))):
            return None
        kept = (i for i, size in zip(index, after, strict=True) if not _is_one(size))
        return self.at(source, tuple(_ZERO if _is_one(size) else next(kept) for size in before))

    def _slice(
        self, index: Index, x: fx.Node, axis: int = 0, start: Any = 0, _: Any = None, step: Any = 1
    ) -> Any:
        start, step = number(start or 0), number(step)
        if None in (start, step) or not start.is_nonnegative:
            return None
        return self.at(x, _with(index, axis, start + step * index[axis]))

    def _cat(self, index: Index, parts: list[fx.Node], axis: int = 0) -> Any:
        """Only where one element is put before a sequence that it extends, as `diff` does."""
        dtypes, ranks = {value_of(x).dtype for x in parts}, {value_of(x).dim() for x in parts}
        if len(parts) != 2 or len(dtypes) > 1 or ranks != {len(index)}:
            return None
        along, rest = self._along(parts[1], index, axis)
        first = self.at(parts[0], _with(index, axis, _ZERO))
        is_extended = _is_one(value_of(parts[0]).shape[axis]) and rest.subs(along, -1) == first
        is_formula = isinstance(rest, sympy.Expr) and not rest.atoms(sympy.Dummy)
        return rest.subs(along, index[axis] - 1) if is_extended and is_formula else None

    def _cumsum(self, index: Index, x: fx.Node, axis: int) -> Any:
        term = self._along(x, index, axis)[1] if index else None
        return _ZERO if term in (sympy.false, _ZERO) else None

    def _gather(self, index: Index, x: fx.Node, positions: list[fx.Node | None]) -> Any:
        found = [self._operand(each, index, torch.int64) for each in positions]
        if len(found) != value_of(x).dim() or None in found:
            return None
        return self.at(x, tuple(found)) if all(each.is_nonnegative for each in found) else None

    def _along(self, x: fx.Node, index: Index, axis: int) -> tuple[sympy.Symbol, Any]:
        """A new symbol, and the element at that place along an axis."""
        along = position(f"along_{self._depth}")
        return along, self.at(x, _with(index, axis, along))


def _is_one(size: Any) -> bool:
    return are_same([size], [1])


def _with(index: Index, axis: int, value: Any) -> Index:
    changed = list(index)
    changed[axis] = value
    return tuple(changed)
