"""A lazily negated or conjugated tensor has its sign in a flag, which no kernel reads."""

from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import LAZY_VIEWS
from torch_npu_inductor.inductor import arguments
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, is_view, value_of


def compute_in(graph: fx.Graph) -> None:
    """Turns the graph's own lazy views into arithmetic, for each user that reads them."""
    for lazy, computed in LAZY_VIEWS.items():
        for node in filter(is_on_npu, graph.find_nodes(op="call_function", target=lazy)):
            with graph.inserting_after(node):
                twin = graph.call_function(computed, node.args)
            value = value_of(node)
            twin.meta.update(node.meta, val=value.new_empty_strided(value.shape, value.stride()))
            node.replace_all_uses_with(twin, delete_user_cb=_reads)
            if not node.users:
                graph.erase_node(node)


def suspects(graph: fx.Graph) -> list[int]:
    """The inputs that may be lazy. Dynamo guards on the flags, but nothing does for a gradient."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    tensors = ((i, node, x) for i, node in inputs if isinstance(x := value_of(node), torch.Tensor))
    return [
        index
        for index, node, value in tensors
        if value.is_neg() or value.is_conj() or node.name.startswith("tangents")
    ]


def resolve_at_each_call(graph: Any) -> None:
    """Has the module that `graph` generates resolve its suspects first."""
    lazy, wrapper = suspects(graph.graph), graph.wrapper_code
    generate_end = wrapper.generate_end

    def generate(code: Any) -> None:
        generate_end(code)
        inputs = graph.graph.find_nodes(op="placeholder")
        is_written = {index: inputs[index].target in graph.mutated_inputs for index in lazy}
        code.writeline(f"call = {arguments.ALIAS}.with_signs_resolved(call, {is_written})")

    if lazy:
        wrapper.generate_end = generate


def _reads(user: fx.Node) -> bool:
    return any(map(_reads, user.users)) if is_view(user) else user.op != "output"
