"""Adds nodes to a traced graph."""

from typing import Any

from torch import fx

from torch_npu_inductor.compat.inductor import fake_mode_of
from torch_npu_inductor.inductor.as_eager.nodes import value_of

# They tell the partitioner a node's pass, and whether a checkpoint recomputes it.
_INHERITED = "partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "custom"
STORED_ONCE = "npu_inductor_stored_once"  # Otherwise each operator that reads it computes it.


def add_before(place: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, kwargs)
    node.meta.update({key: place.meta[key] for key in _INHERITED if key in place.meta})
    trace(node, place)
    return node


def add_after(place: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = add_before(place, target, *args, **kwargs)
    place.append(node)
    return node


def trace(node: fx.Node, beside: fx.Node | None = None) -> None:
    """Gives `node` its fake value."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    assert callable(node.target)
    with fake_mode_of(value_of(beside or node)):
        node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)
