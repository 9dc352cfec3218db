"""The calls of torch_npu's fused attention in a graph."""

from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.joint.new_nodes import trace

npu = torch.ops.npu
_FORWARD = npu.npu_fusion_attention.default, npu.npu_fusion_attention_v3.default
_BACKWARD = npu.npu_fusion_attention_grad.default, npu.npu_fusion_attention_grad_v3.default
_BEYOND_SDPA = "pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen", "sink"


class AttentionCall:
    """A node's arguments by name."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self.is_backward = node.target in _BACKWARD
        self._schema = {each.name: each for each in schema_of(node.target).arguments}

    def __getitem__(self, name: str) -> Any:
        given = dict(zip(self._schema, self.node.args, strict=False), **self.node.kwargs)
        return given.get(name, self._schema[name].default_value)

    def update(self, **changes: Any) -> None:
        """Inductor needs the form that tracing gives: defaults are left out where they can be."""
        values = {name: changes.get(name, self[name]) for name in self._schema}
        given = [name for name, x in self._schema.items() if values[name] != x.default_value]
        positional = [name for name, x in self._schema.items() if not x.kwarg_only]
        count = 1 + max(positional.index(name) for name in given if name in positional)
        self.node.args = tuple(values[name] for name in positional[:count])
        self.node.kwargs = {name: values[name] for name in given if name not in positional}
        # Inductor copies each operand into the strides that this has for it.
        self.node.meta["eager_input_vals"] = fx.map_arg(
            (self.node.args, self.node.kwargs), value_of
        )

    def retrace(self) -> None:
        """For when its results have other shapes than before."""
        trace(self.node)
        for user in self.node.users:
            user.meta.pop("tensor_meta", None)
            user.meta["val"] = value_of(self.node)[user.args[1]]


def attention_calls(graph: fx.Graph) -> list[AttentionCall]:
    """Those of the form that `scaled_dot_product_attention` makes, in the graph's order."""
    calls = (AttentionCall(node) for node in graph.nodes if node.target in _FORWARD + _BACKWARD)
    return [
        call
        for call in calls
        if call["input_layout"] == "BNSD" and all(call[name] is None for name in _BEYOND_SDPA)
    ]
