"""Tells the vendor's attention which keys a mask hides on every call, so that it skips them."""

import functools
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.fusion.matmuls import are_same
from torch_npu_inductor.inductor.joint.attention.calls import AttentionCall
from torch_npu_inductor.inductor.joint.attention.formulas import Formulas, number, position
from torch_npu_inductor.inductor.joint.new_nodes import STORED_ONCE, add_before

aten = torch.ops.aten
# The operator's `sparse_mode`s. The causal one takes a triangle of a fixed size for any length.
BY_MASK, CAUSAL = 0, 2
TRIANGLE = 2048
UNLIMITED = 2**31 - 1
_QUERY, _KEY = position("query"), position("key")


@dataclass(frozen=True)
class Band:
    """No query sees a key more than `behind` places before its own, or `ahead` after it.

    If it `is_exact`, it sees all the others.
    """

    behind: int = UNLIMITED
    ahead: int = UNLIMITED
    is_exact: bool = False


class Masks:
    def __init__(self) -> None:
        self._band = functools.cache(functools.partial(band_of, formulas=Formulas()))
        self._negations: dict[Any, fx.Node] = {}
        self._triangles: dict[torch.device, fx.Node] = {}

    def simplify(self, call: AttentionCall) -> None:
        mask = call["atten_mask"]
        if mask is None or value_of(mask).dtype != torch.bool or value_of(mask).dim() < 2:
            return
        if mask.target is aten.logical_not.default:  # Each layer makes its own.
            mask = self._negations.setdefault(mask.args[0], mask)
            mask.meta[STORED_ONCE] = True
            call.update(atten_mask=mask)
        band, mode = self._band(mask), call["sparse_mode"]
        lengths = [value_of(call[name]).shape[2] for name in ("query", "key")]
        is_whole = (
            mode == BY_MASK
            and call["pre_tockens"] == call["next_tockens"] == UNLIMITED
            and are_same(value_of(mask).shape[-2:], lengths)
        )
        if band == Band(ahead=0, is_exact=True) and (is_whole or mode == CAUSAL):
            triangle = self._triangle(call.node, value_of(mask).device)
            call.update(atten_mask=triangle, sparse_mode=CAUSAL, next_tockens=0, inner_precise=0)
        elif is_whole and band == Band(is_exact=True):
            call.update(atten_mask=None, inner_precise=0)
        elif is_whole:
            call.update(pre_tockens=band.behind, next_tockens=band.ahead)

    def _triangle(self, first_user: fx.Node, device: torch.device) -> fx.Node:
        if device not in self._triangles:
            add = functools.partial(add_before, first_user)
            options = {"start": 0, "step": 1, "dtype": torch.int32, "requires_grad": False}
            places = add(torch.ops.prims.iota.default, TRIANGLE, device=device, **options)
            keys, queries = (add(aten.unsqueeze.default, places, axis) for axis in (0, 1))
            self._triangles[device] = add(aten.gt.Tensor, keys, queries)
            self._triangles[device].meta[STORED_ONCE] = True
        return self._triangles[device]


def band_of(mask: fx.Node, formulas: Formulas) -> Band:
    """Of a mask that is true where a key is hidden."""
    *others, queries, keys = value_of(mask).shape
    index = *(position(str(axis)) for axis in range(len(others))), _QUERY, _KEY
    is_visible = sympy.Not(formulas.at(mask, index))
    if isinstance(is_visible, sympy.Not) and isinstance(is_visible.args[0], sympy.Or):
        is_visible = sympy.And(*map(sympy.Not, is_visible.args[0].args))
    behind, ahead, is_exact = UNLIMITED, UNLIMITED, True
    for condition in set(sympy.And.make_args(is_visible)) - {sympy.true}:
        if (reach := _reach(condition, _QUERY - _KEY, queries)) is not None:
            behind = min(behind, reach)
        elif (reach := _reach(condition, _KEY - _QUERY, keys)) is not None:
            ahead = min(ahead, reach)
        else:
            is_exact = False
    return Band(behind, ahead, is_exact)


def _reach(condition: Any, distance: sympy.Expr, length: Any) -> int | None:
    """The number n, if the condition is `distance <= n`. The distance is less than `length`."""
    if not isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
        return None
    is_strict = isinstance(condition, sympy.Lt | sympy.Gt)
    reach = condition.gts - condition.lts - int(is_strict) + distance
    if not (reach.is_Integer and reach >= 0):
        return None
    return UNLIMITED if reach > 0 and (reach + 1 - number(length)).is_nonnegative else int(reach)
