"""Translates elementwise ATen operators into the nodes of an epilogue tree."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx

from catlass_templates.epilogue_tree import Node
from catlass_templates.graph.operations import OPERATIONS
from torch_npu_inductor.compat.inductor import no_dispatch_modes
from torch_npu_inductor.ops.operands import dtype_name

aten = torch.ops.aten
_ONE = Node("constant", value=1.0)
_BY_CALL: dict[object, str] = {
    (f"aten::{aten_name}", operation.keywords): name
    for name, operation in OPERATIONS.items()
    if not operation.reduces
    for aten_name in operation.aten or [name]
}


def is_cast(node: fx.Node) -> bool:
    return node.target is torch.ops.prims.convert_element_type.default


def number_of(node: fx.Node) -> float | None:
    """Its value, if it is a number made a tensor, as `where` gets them."""
    is_full = node.target is aten.full.default and node.args[0] == []
    if not is_full and node.target is not aten.scalar_tensor.default:
        return None
    number, dtype = node.args[is_full], node.meta["val"].dtype
    is_real = isinstance(number, int | float) and dtype.is_floating_point
    return rounded(cast(float, number), dtype) if is_real else None


def rounded(number: float, dtype: torch.dtype) -> float:
    with no_dispatch_modes():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def operation_of(node: fx.Node) -> str | None:
    """Its row in the table of operations."""
    name = getattr(node.target, "name", str)().partition(".")[0]
    plain = {"alpha": node.kwargs.get("alpha"), "approximate": "none"}
    keywords = tuple(pair for pair in node.kwargs.items() if pair not in plain.items())
    op = _BY_CALL.get((name, keywords)) if all(isinstance(x, str) for _, x in keywords) else None
    return op if op and len(node.args) == OPERATIONS[op].arity else None


def tree_of(node: fx.Node, operand: Callable[[Any], Node | None]) -> Node | None:
    """The tree for `node`, given that of each argument, or None if there is none."""
    if is_cast(node):
        value, dtype = operand(node.args[0]), node.meta["val"].dtype
        if value is None or dtype == torch.float32:
            return value
        return Node("cast", (value,), dtype_name(dtype))
    if node.target is aten.reciprocal.default:
        value = operand(node.args[0])
        return value and Node("div", (_ONE, value))
    if (op := operation_of(node)) is None:
        return None
    alpha = [node.kwargs["alpha"]] if "alpha" in node.kwargs else []
    found = [operand(argument) for argument in (*node.args, *alpha)]
    arguments = [argument for argument in found if argument]
    if len(arguments) < len(found):
        return None
    if alpha:  # add and sub scale their second argument by alpha.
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
        elif operation_of(node) == "gelu_tanh":
            name = "gelu_tanh"
        if name.endswith("_backward"):  # Each of its steps has a source of its own.
            return name, None
        return name, sources[0].name if sources else node

    return tuple(name for (name, _), _ in itertools.groupby(map(origin, nodes)))


def _as_silu(tree: Node) -> Node:
    """Inductor spells silu out as x / (1 + exp(-x))."""
    x = tree.args[0]
    decay = Node("exp", (Node("neg", (x,)),))
    spellings = (Node("div", (x, Node("add", terms))) for terms in ((decay, _ONE), (_ONE, decay)))
    return Node("silu", (x,)) if tree in spellings else tree
