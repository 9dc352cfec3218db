"""Translates elementwise ATen operators into the nodes of an epilogue tree."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from catlass_templates.epilogue_tree import Node
from torch_npu_inductor.ops.operands import dtype_name

aten = torch.ops.aten
_ONE = Node("constant", value=1.0)
_SAME_IN_A_TREE = {
    **{getattr(aten, op).default: op for op in ("neg", "abs", "exp", "relu", "silu", "sigmoid")},
    **{getattr(aten, op).default: op for op in ("tanh", "maximum", "minimum")},
    **{getattr(aten, op).Tensor: op for op in ("add", "sub", "mul", "div")},
    **{getattr(aten, op).Scalar: op for op in ("add", "sub", "mul", "div")},
    **dict.fromkeys((aten.clamp_min.default, aten.clamp_min.Tensor), "maximum"),
    **dict.fromkeys((aten.clamp_max.default, aten.clamp_max.Tensor), "minimum"),
}


def is_cast(node: fx.Node) -> bool:
    return node.target is torch.ops.prims.convert_element_type.default


def tree_of(node: fx.Node, operand: Callable[[Any], Node | None]) -> Node | None:
    """The tree for `node`, given that of each argument, or None if there is none."""
    if is_cast(node):
        value, dtype = operand(node.args[0]), node.meta["val"].dtype
        if value is None or dtype == torch.float32:
            return value
        return Node("cast", (value,), dtype_name(dtype))
    if node.target is aten.gelu.default:
        value = operand(node.args[0])
        return value and Node("gelu_tanh" if _is_tanh_gelu(node) else "gelu", (value,))
    if node.target is aten.reciprocal.default:
        value = operand(node.args[0])
        return value and Node("div", (_ONE, value))
    op = _SAME_IN_A_TREE.get(node.target)
    if op is None or node.kwargs.keys() - {"alpha"}:
        return None
    found = [operand(argument) for argument in (*node.args, *node.kwargs.values())]
    arguments = [argument for argument in found if argument]
    if len(arguments) < len(found):
        return None
    if len(arguments) == 3:  # add and sub scale their second argument by alpha.
        arguments[1:] = [Node("mul", tuple(arguments[1:]))]
    return _as_silu(Node(op, tuple(arguments)))


def names_of(nodes: Sequence[fx.Node]) -> tuple[str, ...]:
    """The operators that `nodes` were decomposed from, in order."""

    def origin(node: fx.Node) -> tuple[str, Any]:
        operator = node.meta.get("original_aten", node.target)
        name = getattr(getattr(operator, "overloadpacket", None), "__name__", str(operator))
        sources = node.meta.get("from_node")
        if name in ("_to_copy", "convert_element_type"):
            name = "cast"
        elif node.target is aten.gelu.default and _is_tanh_gelu(node):
            name = "gelu_tanh"
        return name, sources[0].name if sources else node

    return tuple(name for (name, _), _ in itertools.groupby(map(origin, nodes)))


def _is_tanh_gelu(node: fx.Node) -> bool:
    return node.kwargs.get("approximate") == "tanh"


def _as_silu(tree: Node) -> Node:
    """Inductor spells silu out as x / (1 + exp(-x))."""
    x = tree.args[0]
    decay = Node("exp", (Node("neg", (x,)),))
    spellings = (Node("div", (x, Node("add", terms))) for terms in ((decay, _ONE), (_ONE, decay)))
    return Node("silu", (x,)) if tree in spellings else tree
