"""Puts back the copies that a graph's writes need. Passes remove them as if nothing was written."""

from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.compat.inductor import OpOverload, tree_leaves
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
    if node.target is aten.copy_.default:
        return
    for written in filter(is_on_npu, _written_by(node)):
        if name := lowering.env[written].maybe_get_name():
            lowering.mark_buffer_mutated(name)


def _written_by(node: fx.Node) -> list[fx.Node]:
    arguments = schema_of(node.target).arguments if isinstance(node.target, OpOverload) else []
    given = dict(zip((x.name for x in arguments), node.args, strict=False)) | dict(node.kwargs)
    written = [given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, fx.Node)]


def _writes_its_first_argument(node: fx.Node) -> bool:
    return bool(node.args) and _written_by(node) == [node.args[0]]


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
