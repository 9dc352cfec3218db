"""Inductor folds arithmetic on an `arange` into its indices, which torch_npu computes in int32."""

import functools
from typing import Any

import sympy
import torch

from torch_npu_inductor.compat.inductor import FloorDiv, ModularIndexing, V

Extents = dict[sympy.Symbol, sympy.Expr]


def in_int64_if_needed(ops: Any, value: Any, extents: Extents) -> Any | None:
    """None if int32 holds Inductor's symbolic `value`. Otherwise it is computed by `ops`."""
    if value.is_constant() or value.dtype == torch.int32 or not value.expr.is_integer:
        return None
    if value.expr.free_symbols.isdisjoint(extents) or _fits(value.expr, extents):
        return None
    return ops.to_dtype(_in_int64(ops, value.expr, extents), value.dtype)


def _fits(expression: sympy.Expr, extents: Extents) -> bool:
    """With dynamic sizes, the graph is guarded on the answer."""
    return bool(V.graph.sizevars.guard_or_false(_largest(expression, extents) < 2**31))


def _largest(expression: sympy.Expr, extents: Extents) -> sympy.Expr:
    """No less than its absolute value."""
    if expression.is_Atom:
        return sympy.sympify(extents.get(expression, abs(expression)))
    parts = [_largest(part, extents) for part in expression.args]
    if isinstance(expression, sympy.Mul | sympy.Pow):
        return expression.func(*parts)
    if isinstance(expression, FloorDiv) and expression.args[1].is_Integer:
        return FloorDiv(*parts) + 1
    return parts[-1] if isinstance(expression, ModularIndexing) else sympy.Add(*parts)


def _in_int64(ops: Any, expression: sympy.Expr, extents: Extents) -> Any:
    if expression.is_Integer:
        return ops.constant(int(expression), torch.int64)
    if not isinstance(expression, sympy.Add | sympy.Mul | sympy.Pow) or _fits(expression, extents):
        return ops.to_dtype(ops.index_expr(expression, torch.int64), torch.int64)
    terms = [expression.base] * int(expression.exp) if expression.is_Pow else expression.args
    combine = ops.add if expression.is_Add else ops.mul
    return functools.reduce(combine, (_in_int64(ops, term, extents) for term in terms))
