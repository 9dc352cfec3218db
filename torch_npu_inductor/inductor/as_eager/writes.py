"""Puts back the copies that a graph's writes need. Passes remove them as if nothing was written."""

from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.compat.inductor import OpOverload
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
        write.update_arg(1, _copy(source, before=first))


def _hoist(view: fx.Node, before: fx.Node) -> None:
    if view > before:
        for each in view.all_input_nodes:
            _hoist(each, before)
        before.prepend(view)


def copy_overlapping_sources(graph: fx.Graph) -> None:
    """For operators that were just made to work in place: `x[rows] = x[:4].clone()`."""
    for write in graph.nodes:
        if not (_writes_its_first_argument(write) and is_on_npu(write)):
            continue
        target, *sources = write.all_input_nodes
        for source in sources:
            if _memory_of(source) is _memory_of(target) and not _is_onto_itself(write):
                write.replace_input_with(source, _copy(source, before=write))


def store_earlier_reads(lowering: Any, node: fx.Node) -> None:
    """Before a write that is left to the vendor. Inductor would put those reads off until after."""
    if node.target is aten.copy_.default or not _writes_its_first_argument(node):
        return
    if is_on_npu(node) and (name := lowering.env[node.args[0]].maybe_get_name()):
        lowering.mark_buffer_mutated(name)


def _writes_its_first_argument(node: fx.Node) -> bool:
    arguments = schema_of(node.target).arguments if isinstance(node.target, OpOverload) else []
    is_written = [bool(x.alias_info and x.alias_info.is_write) for x in arguments]
    return is_written[:1] == [True] and sum(is_written) == 1 and isinstance(node.args[0], fx.Node)


def _is_onto_itself(write: fx.Node) -> bool:
    values = map(value_of, write.all_input_nodes)
    places = (str((x.shape, x.stride(), x.storage_offset())) for x in values)
    return write.target is aten.copy_.default and len(set(places)) == 1


def _memory_of(node: fx.Node) -> fx.Node:
    while _writes_its_first_argument(base := base_of(node)):
        node = base.all_input_nodes[0]
    return base


def _copy(source: fx.Node, before: fx.Node) -> fx.Node:
    with before.graph.inserting_before(before):
        copy = before.graph.call_function(aten.clone.default, (source,))
    copy.meta["val"] = value_of(source).clone()
    return copy
