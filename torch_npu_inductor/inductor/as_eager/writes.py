"""Puts back the copies that a graph's writes need. Passes remove them as if nothing was written."""

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.nodes import base_of, is_on_npu, value_of

aten = torch.ops.aten


def copy_overwritten_sources(graph: fx.Graph) -> None:
    """For a graph whose only writes are those to its inputs, at its end.

    Every other node sees the inputs as they were given. So must a write that follows another, as
    in a swap.
    """
    writes = sorted(graph.find_nodes(op="call_function", target=aten.copy_.default))
    first_writes = {base_of(write.all_input_nodes[0]): write for write in reversed(writes)}
    for write in filter(is_on_npu, writes):
        source = write.args[1]
        first = first_writes.get(base_of(source)) if isinstance(source, fx.Node) else None
        if not isinstance(source, fx.Node) or first is None or first > write:
            continue
        _hoist(source, first)
        with graph.inserting_before(first):
            copy = graph.call_function(aten.clone.default, (source,))
        copy.meta["val"] = value_of(source).clone()
        write.update_arg(1, copy)


def _hoist(view: fx.Node, before: fx.Node) -> None:
    if view > before:
        for each in view.all_input_nodes:
            _hoist(each, before)
        before.prepend(view)
