"""An epilogue in fewer instructions, and what those cost."""

from typing import cast

from catlass_templates.dtypes import DType
from catlass_templates.epilogue_tree import Node, walk
from catlass_templates.graph.fusion import Fusion
from catlass_templates.graph.operations import OPERATIONS


def simplified(fusion: Fusion) -> list[Node]:
    """The node of each store. It rounds wherever the original does.

    Outputs that lie side by side all have the first one's steps.
    """
    done: dict[Node, Node] = {}
    for node in fusion.nodes:
        done[node] = _cheaper(Node(node.op, tuple(done[x] for x in node.args), node.value), fusion)
    stores = fusion.stores[:1] if fusion.is_side_by_side else fusion.stores
    roots = [(done[store.node], store.dtype) for store in stores]
    return [x.args[0] if x.op == "cast" and x.value == dtype else x for x, dtype in roots]


def vector_cycles(fusion: Fusion) -> int:
    """About what a vector core spends on 64 elements: a cycle for each leaf and each output."""
    roots = simplified(fusion)
    nodes = (node for node in walk(roots) if node.op != "constant")
    return len(roots) + sum(OPERATIONS[node.op].cycles if node.args else 1 for node in nodes)


def _cheaper(node: Node, fusion: Fusion) -> Node:
    op, args = node.op, node.args
    if op == "cast" and node.value in (DType.FLOAT32, _holds(args[0], fusion)):
        return args[0]
    if op == "sub" and args[1].op == "constant":
        op, args = "add", (args[0], Node("constant", value=-cast(float, args[1].value)))
    if args and OPERATIONS[op].takes_scalar and args[0].op == "constant":
        args = args[::-1]
    if op == "add" and args[0].op == "tanh" and args[1] == Node("constant", value=1):
        # So GPT-2 spells its GELU. A sigmoid takes a third of the time, and nothing cancels.
        half = Node("sigmoid", (Node("add", args[0].args * 2),))
        return Node("add", (half, half))
    return Node(op, args, node.value)


def _holds(node: Node, fusion: Fusion) -> object:
    """A dtype that holds the node's value exactly."""
    if node.op == "extra":
        return fusion.inputs[node.number].dtype
    if node.op in ("neg", "abs", "relu"):
        return _holds(node.args[0], fusion)
    if node.is_product:
        return fusion.matmuls[0].product_dtype
    return node.value if node.op == "cast" else DType.FLOAT32
