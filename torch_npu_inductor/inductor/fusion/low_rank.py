"""Finds the thin products that are added to a matmul's, as a LoRA adapter's are in both passes.

The cube cores can add such a term to their sums, so that it is never in memory.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from torch_npu_inductor import settings
from torch_npu_inductor.inductor.as_eager import casts
from torch_npu_inductor.inductor.fusion import order, scaled_factors, translate
from torch_npu_inductor.inductor.fusion.matmuls import (
    RESHAPES,
    Matmul,
    Term,
    are_same,
    before_reshapes,
    fusible_matmuls,
    is_recomputed,
)
from torch_npu_inductor.inductor.joint.new_nodes import add_before
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file

aten = torch.ops.aten
_MOST_RANK_BYTES = 256  # Deeper factors leave the main loop too little of L1.


@dataclass
class _Sum:
    """`nodes` lead from the two products to their sum, which is the last of them.

    `scaling` multiplies the thin one by a number. `earlier` adds it to something else first.
    """

    base: Matmul
    thin: Matmul
    nodes: list[fx.Node]
    scaling: fx.Node | None
    earlier: fx.Node | None


def with_terms(graph: fx.Graph, matmuls: list[Matmul]) -> list[Matmul]:
    """The graph's matmuls, with each thin one as the term of another. It rewrites the graph."""
    sums = list(_sums_among(matmuls))
    if not sums or not _can_have_winners():
        return matmuls
    scaled_factors.move_into_factors(
        [(x.thin, x.scaling, min(x.base.node, x.thin.node)) for x in sums if x.scaling]
    )
    for each in sums:
        if each.earlier:
            _add_the_products_first(each.earlier)
    matmuls = list(fusible_matmuls(graph))
    sums = [x for x in _sums_among(matmuls) if not (x.scaling or x.earlier)]
    _put_factors_first(sums, matmuls)
    thin, totals = {x.thin for x in sums}, {x.nodes[-1] for x in sums}
    for each in sums:
        each.base.product, each.base.term = each.nodes[-1], Term(each.thin, each.nodes)
    kept = (replace(x, totals=totals) for x in matmuls if x not in thin)
    return sorted(kept, key=lambda each: each.node)


def _can_have_winners() -> bool:
    """A file that has no term may hold fusions of the separate products, which should still run."""
    chosen = settings.current()
    if chosen.mode not in ("replay", "strict") or not chosen.tuning_file:
        return True
    return any(fusion.terms for fusion in open_tuning_file(chosen.tuning_file).fusions())


def _sums_among(matmuls: Sequence[Matmul]) -> Iterator[_Sum]:
    bases = {
        x.node: x
        for x in matmuls
        if x.node.target in (aten.mm.default, aten.addmm.default)
        and x.has_a_row_of_bias_at_most
        and _value(x.node).dtype == x.call.a.dtype
        and not casts.rounds_each_step(x.call.a.dtype)
    }
    for thin in bases.values():
        depth = _value(thin.call.b.value).shape[0]
        is_thin = isinstance(depth, int) and depth * thin.call.a.dtype.itemsize <= _MOST_RANK_BYTES
        if is_thin and not thin.call.bias and (found := _sum_with(thin, bases)):
            yield found


def _sum_with(thin: Matmul, bases: dict[fx.Node, Matmul]) -> _Sum | None:
    nodes = _followed(thin.node)
    scaling = _only_user(nodes[-1])
    if scaling and scaled_factors.can_move(scaling, thin):
        nodes += _followed(scaling)
    else:
        scaling = None
    if (cast := _only_user(nodes[-1])) and translate.is_cast(cast):
        nodes += _followed(cast)
    added, add, earlier = nodes[-1], _only_user(nodes[-1]), None
    from_base = _from_a_product(add, added)
    if add and from_base and from_base[0] not in bases:
        if add.args[1] is not added:
            return None
        earlier, add = add, _only_user(add)
        from_base = _from_a_product(add, earlier)
    if not (add and from_base and (base := bases.get(from_base[0]))):
        return None
    dtype, last = base.call.a.dtype, [add]
    if _value(add).dtype != dtype and not earlier:  # peft adds in its adapters' dtype.
        last = _followed(add)
        if not ((narrowed := _only_user(last[-1])) and translate.is_cast(narrowed)):
            return None
        last.append(narrowed)
    whole, steps = _value(base.node), [*nodes, *from_base[1:], *last]
    is_its_term = (
        base.call.sizes[2] > thin.call.sizes[2]
        and are_same(whole.shape, _value(thin.node).shape)
        and are_same(whole.shape[-1:], _value(last[-1]).shape[-1:])
        and all(are_same([_value(x).numel()], [whole.numel()]) for x in steps)
        and all(_value(x).dtype in (dtype, torch.float32) for x in steps)
        and _value(last[-1]).dtype == dtype
        and all(base.is_quiet_until(x) and not is_recomputed(x) for x in steps)
    )
    return _Sum(base, thin, sorted(steps), scaling, earlier) if is_its_term else None


def _followed(node: fx.Node) -> list[fx.Node]:
    """`node`, and the reshapes that are all that reads it."""
    user = _only_user(node)
    return [node, *(_followed(user) if user and user.target in RESHAPES else ())]


def _from_a_product(add: fx.Node | None, other: fx.Node) -> list[fx.Node]:
    """What `add` adds to `other`, from before the reshapes that only it reads."""
    if not add or add.target is not aten.add.Tensor or add.kwargs or len(add.all_input_nodes) != 2:
        return []
    (addend,) = {*add.all_input_nodes} - {other}
    if not isinstance(_value(addend), torch.Tensor):
        return []
    nodes = _followed(before_reshapes(addend))
    return nodes if _only_user(nodes[-1]) is add else [add]


def _add_the_products_first(earlier: fx.Node) -> None:
    """Autograd sums a gradient as `(others + thin) + base`."""
    (later,) = earlier.users
    others, thin = earlier.args
    (base,) = {*later.all_input_nodes} - {earlier}
    later.args = others, add_before(later, aten.add.Tensor, thin, base)
    earlier.graph.erase_node(earlier)


def _put_factors_first(sums: Sequence[_Sum], matmuls: Sequence[Matmul]) -> None:
    """They go before all of their matmul's siblings if they can, so that those share a kernel."""
    siblings: dict[Hashable, list[Matmul]] = defaultdict(list)
    for matmul in matmuls:
        siblings[matmul.left_side].append(matmul)
    products = {x.node for x in matmuls}
    for each in sums:
        base, factors = each.base, [each.thin.call.a.value, each.thin.call.b.value]
        first = min(x.node for x in siblings[base.left_side] if base.is_quiet_until(x.node))
        projection = products & {before_reshapes(factors[0])}
        if not order.put_before(first, factors, functools.partial(_may_move, projection)):
            order.put_after(max(factors), [base.node, *each.nodes])
        order.put_after(base.node, each.nodes)


def _may_move(matmuls: Container[fx.Node], node: fx.Node) -> bool:
    return node in matmuls or order.is_light(node)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _value(node: fx.Node) -> Any:
    return node.meta.get("val")
