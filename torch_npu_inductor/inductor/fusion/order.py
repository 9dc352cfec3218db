"""Reorders a graph so that a fused kernel's inputs are lowered before it is."""

from collections.abc import Callable, Sequence

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import HigherOrderOperator
from torch_npu_inductor.inductor.fusion import translate

_MOST_MOVED = 64


def stretches(graph: fx.Graph) -> dict[fx.Node, int]:
    """Numbers the runs of nodes within which nothing writes to a tensor or changes the stream.

    Fusion moves nodes only within their runs, so the numbers stay true.
    """
    numbers, number, last_stream = {}, 0, None
    for node in graph.nodes:
        stream: object = node.meta.get("custom", {}).get("stream")
        number += _may_write(node) or stream != last_stream
        numbers[node], last_stream = number, stream
    return numbers


def _may_write(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) or node.is_impure(impure_random=False)


def put_after(anchor: fx.Node, nodes: Sequence[fx.Node]) -> None:
    """Moves those of `nodes` that come before `anchor`, which must not depend on them."""
    for node in reversed([node for node in nodes if node < anchor]):
        anchor.append(node)


def put_before(
    anchor: fx.Node,
    nodes: Sequence[fx.Node],
    may_move: Callable[[fx.Node], bool],
    most: int = _MOST_MOVED,
) -> bool:
    """Moves `nodes` and what they depend on, if all that may move."""
    late: set[fx.Node] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node < anchor or node in late:
            continue
        if node is anchor or len(late) == most or not may_move(node):
            return False
        late.add(node)
        waiting += node.all_input_nodes
    for node in sorted(late):
        anchor.prepend(node)
    return True


def is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def is_light(node: fx.Node) -> bool:
    """Whether it is a view or elementwise."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return node.op == "get_attr" or is_view(node) or is_pointwise or translate.is_cast(node)
