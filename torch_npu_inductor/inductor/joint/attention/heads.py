"""Folds keys and values that are repeated for each query head into grouped attention."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.casts import CAST
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, value_of
from torch_npu_inductor.inductor.fusion.matmuls import RESHAPES, are_same
from torch_npu_inductor.inductor.joint.attention.calls import AttentionCall
from torch_npu_inductor.inductor.joint.new_nodes import add_before

aten = torch.ops.aten
_COPIES = aten.clone.default, aten.alias.default
_MOST_HEADS = 256  # Of the query, where the operator's manual allows grouping.
_OPERANDS = {"key": 1, "value": 2}  # With the place of each one's gradient among the results.


class Repeat(NamedTuple):
    """`source` is [batch, groups, 1, tokens, features], or has no groups if there is just one."""

    source: fx.Node
    groups: int
    casts: tuple[fx.Node, ...]


class Heads:
    def __init__(self) -> None:
        self._grouped: dict[fx.Node, fx.Node] = {}

    def group(self, call: AttentionCall) -> None:
        repeats = {name: repeat for name in _OPERANDS if (repeat := _repeat_of(call[name]))}
        if len(repeats) < len(_OPERANDS) or call["head_num"] > _MOST_HEADS:
            return
        if (groups := repeats["key"].groups) != repeats["value"].groups:
            return
        results = [x for x in call.node.users if call.is_backward and x.args[1] in (1, 2)]
        sums = {result: list(_sums_over_groups(result, groups)) for result in results}
        if any(None in each for each in sums.values()):
            return
        call.update(**{name: self._unrepeated(call[name], x) for name, x in repeats.items()})
        if call.is_backward:
            call.retrace()
        for result, each in sums.items():
            for total in filter(None, each):
                _replace_sum(total, result)

    def _unrepeated(self, operand: fx.Node, repeat: Repeat) -> fx.Node:
        if operand not in self._grouped:
            node = repeat.source
            if value_of(node).dim() == 5:
                node = add_before(operand, aten.squeeze.dim, node, 2)
            for cast in repeat.casts:
                node = add_before(operand, CAST, node, value_of(cast).dtype)
            self._grouped[operand] = node
        return self._grouped[operand]


def copy_whole_slices(graph: fx.Graph) -> None:
    """With a dynamic length, the gradient of `repeat_kv`'s `[:]` is a copy into zeros."""
    for node in graph.find_nodes(op="call_function", target=aten.slice_backward.default):
        part = node.args[0]
        if is_on_npu(node) and are_same(value_of(part).shape, value_of(node).shape):
            in_order = {"memory_format": torch.contiguous_format}
            node.replace_all_uses_with(add_before(node, aten.clone.default, part, **in_order))
            graph.erase_node(node)


def _repeat_of(operand: fx.Node) -> Repeat | None:
    batch, heads, *matrix = value_of(operand).shape
    node, casts = operand, list[fx.Node]()
    while node.target in (CAST, *_COPIES, *RESHAPES):
        casts[:0] = [node] * (node.target is CAST)
        node = node.all_input_nodes[0]
    if node.target is not aten.expand.default:
        return None
    source = node.all_input_nodes[0]
    before, after = value_of(source).shape, value_of(node).shape
    # The operator takes the number of heads as a constant in any case.
    heads, groups = int(heads), int(before[1]) if len(before) == 5 else 1
    if not 0 < groups < heads:
        return None
    lead = [batch, groups] if len(before) == 5 else [batch]
    is_repeat = are_same(before, [*lead, 1, *matrix]) and are_same(
        after, [*lead, heads // groups, *matrix]
    )
    return Repeat(source, groups, tuple(casts)) if is_repeat else None


def _sums_over_groups(gradient: fx.Node, groups: int) -> Iterator[fx.Node | None]:
    """Each use of it that adds up the heads of each group, and None for any other use."""
    batch, heads, *matrix = value_of(gradient).shape
    shapes = [[batch, groups, heads // groups, *matrix], *[[batch, heads, *matrix]] * (groups == 1)]

    def uses(node: fx.Node) -> Iterator[fx.Node | None]:
        shape = value_of(node).shape
        for user in node.users:
            if user.target in (CAST, *_COPIES, *RESHAPES):
                yield from uses(user)
            elif user.target is aten.sum.dim_IntList and any(are_same(shape, x) for x in shapes):
                yield user if user.args[1] in ([-3], [len(shape) - 3]) else None
            else:
                yield None

    return uses(gradient)


def _replace_sum(total: fx.Node, gradient: fx.Node) -> None:
    wanted = value_of(total)
    if wanted.dtype != value_of(gradient).dtype:
        gradient = add_before(total, CAST, gradient, wanted.dtype)
    if wanted.dim() == 5:
        gradient = add_before(total, aten.unsqueeze.default, gradient, 2)
    elif wanted.dim() == 3:
        gradient = add_before(total, aten.squeeze.dim, gradient, 1)
    total.replace_all_uses_with(gradient)
