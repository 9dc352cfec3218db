"""Finds the matmuls whose products go to a loss, in a graph as Dynamo recorded it."""

from typing import Any, NamedTuple

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import FakeTensor
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.head.calls import argument, name_of, tensor_of
from torch_npu_inductor.inductor.head.new_nodes import emitting

_LOSSES = {"cross_entropy", "log_softmax", "logsumexp"}
_MATMULS = {"linear", "matmul", "mm", "addmm"}
_FARTHEST = 32


class Matmul(NamedTuple):
    """`weight` is [classes, features] if `is_linear`, else the other way round."""

    node: fx.Node
    hidden: Any
    weight: Any
    bias: Any
    is_linear: bool

    @property
    def rows_of_weight(self) -> torch.Tensor:
        return value_of(self.weight) if self.is_linear else value_of(self.weight).T


def heads_in(graph: fx.Graph) -> dict[Matmul, set[str]]:
    """Each with the names of the losses that it goes to."""
    found: dict[Matmul, set[str]] = {}
    for node in graph.nodes:
        if name_of(node) in _LOSSES and (matmul := _source_of(node)):
            found.setdefault(matmul, set()).add(name_of(node))
    return found


def split_linear_cross_entropy(graph: fx.Graph) -> None:
    """Writes it as its matmul and its loss. With `options`, it calls the head already."""
    for node in [x for x in graph.nodes if name_of(x) == "linear_cross_entropy"]:
        hidden, weight, targets = (
            argument(node, *x) for x in enumerate(("input", "linear_weight", "target"))
        )
        is_usual = value_of(hidden).dim() == value_of(weight).dim() == 2
        if not is_usual or node.kwargs.get("options") or value_of(hidden).device.type != "npu":
            continue
        names = "weight", "reduction", "ignore_index", "label_smoothing"
        options = {x: node.kwargs[x] for x in names if node.kwargs.get(x) is not None}
        with emitting(node):
            logits = graph.call_function(
                torch.nn.functional.linear, (hidden, weight, node.kwargs.get("linear_bias"))
            )
            loss = graph.call_function(
                torch.nn.functional.cross_entropy, (logits, targets), options
            )
        node.replace_all_uses_with(loss)
        graph.erase_node(node)


def _source_of(node: fx.Node) -> Matmul | None:
    for _ in range(_FARTHEST):
        given = [x for x in node.all_input_nodes if _is_float(x)]
        if not given:
            return None
        node = max(given, key=lambda x: sum(not _is_one(size) for size in value_of(x).shape))
        if name_of(node) in _MATMULS:
            return _read(node)
    return None


def _read(node: fx.Node) -> Matmul | None:
    name, operands = name_of(node), list(node.args)
    if name == "linear":
        operands = [argument(node, *x) for x in enumerate(("input", "weight", "bias"))]
    elif node.kwargs or len(operands) != 2 + (name == "addmm"):
        return None
    else:
        operands = [*operands[-2:], operands[0] if name == "addmm" else None]
    hidden, weight, bias = operands
    value = value_of(node)
    if value_of(weight).dim() != 2 or value.dim() < 2 or value.device.type != "npu":
        return None
    if not all(isinstance(value_of(x), FakeTensor) for x in operands if x):  # A DTensor, say.
        return None
    is_row = bias is None or value_of(bias).shape == value.shape[-1:]
    return Matmul(node, hidden, weight, bias, name == "linear") if is_row else None


def _is_float(node: fx.Node) -> bool:
    value = tensor_of(node)
    return value is not None and value.is_floating_point()


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1
