"""Keeps ReLU's mask out of memory where its result is saved for a weight's gradient anyway."""

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu
from torch_npu_inductor.inductor.fusion.order import is_view

aten = torch.ops.aten


def mask_in_the_backward_pass(graph: fx.Graph) -> None:
    """The backward matmul's epilogue then compares. A saved mask takes a kernel in each pass."""
    for mask in graph.find_nodes(op="call_function", target=aten.le.Scalar):
        result = mask.all_input_nodes[0]
        while is_view(result):
            result = result.all_input_nodes[0]
        is_relus = result.target is aten.relu.default and is_on_npu(result)
        if is_relus and _is_backward(mask) and _is_multiplied_backward(result):
            mask.meta["partitioner_tag"] = "must_be_in_backward"


def _is_multiplied_backward(node: fx.Node) -> bool:
    return any(
        _is_multiplied_backward(user)
        if is_view(user)
        else user.target is aten.mm.default and _is_backward(user)
        for user in node.users
    )


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"
