"""What the nodes of an FX graph say about their values, before or after autograd."""

import operator
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import UNSAFE_VIEW, tree_leaves


def value_of(node: Any) -> Any:
    """The fake value that a node was traced with. A constant is its own value."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta.get("val", node.meta.get("example_value"))


def is_on_npu(node: fx.Node) -> bool:
    leaves = tree_leaves(value_of(node))
    return any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in leaves)


def uses_npu(graph: fx.Graph) -> bool:
    return any(map(is_on_npu, graph.nodes))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:  # One part of a split.
        return is_view(node.all_input_nodes[0])
    return node.target is UNSAFE_VIEW or bool(getattr(node.target, "is_view", False))


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def must_own_its_memory(node: fx.Node) -> bool:
    """Whether it or a view of it is returned, is written to, or is the source of a write."""
    return any(
        user.op == "output" or user.is_impure() or (is_view(user) and must_own_its_memory(user))
        for user in node.users
    )


def must_stay_a_copy(node: fx.Node) -> bool:
    """Whether the program could tell if it were replaced by an argument of equal value."""
    bases = map(base_of, node.all_input_nodes)
    return must_own_its_memory(node) and any(
        base.op != "call_function" or must_own_its_memory(base) for base in bases
    )
