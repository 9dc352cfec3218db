"""Makes one kernel of all that lies between a layer's projections and its static cache.

The writes have been made in place by now, so whatever moves must pass no other write or reader.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from catlass_templates.graph.fusion import Norm
from torch_npu_inductor.decoding import operators, rotary  # noqa: F401  The first defines them.
from torch_npu_inductor.inductor import switches
from torch_npu_inductor.inductor.as_eager import casts
from torch_npu_inductor.inductor.as_eager.nodes import base_of, is_on_npu, value_of
from torch_npu_inductor.inductor.fusion.match import fuses_with_producer
from torch_npu_inductor.inductor.fusion.matmuls import are_same
from torch_npu_inductor.inductor.fusion.order import stretches
from torch_npu_inductor.inductor.joint.new_nodes import add_before
from torch_npu_inductor.inductor.rms_norms import norm_ending_in
from torch_npu_inductor.inductor.rotary.match import Rotation, rotation_of

aten, ours = torch.ops.aten, torch.ops.npu_inductor
_FORWARD = (0, True), (1, False)
_SWAP = [0, 2, 1, 3]


class _Heads(NamedTuple):
    """`source` is [batch, heads, tokens, size], or has tokens first if `is_swapped`."""

    source: fx.Node
    is_swapped: bool = False
    weight: fx.Node | None = None
    norm: Norm | None = None


def join_in(graph: fx.Graph) -> None:
    if switches.why_stand_aside() or not switches.fuses_epilogues():
        return
    stretch, counters = stretches(graph), set[fx.Node]()
    writes = [x for x in graph.nodes if x.target is aten.index_put_.default and is_on_npu(x)]
    for of_keys, of_values in itertools.pairwise(writes):
        if of_keys in stretch and (slots := _join(graph, of_keys, of_values, stretch)):
            counters.add(slots)
            del stretch[of_values]
    _advance_together(graph, counters)


def _join(
    graph: fx.Graph, of_keys: fx.Node, of_values: fx.Node, stretch: Mapping[fx.Node, int]
) -> fx.Node | None:
    """Gives the kernel's slots, if it joins them."""
    slots = _slots_of(of_keys)
    if not slots or slots is not _slots_of(of_values) or stretch[of_values] > stretch[of_keys] + 1:
        return None
    keys, k, values, v = (x.args[place] for x in (of_keys, of_values) for place in (0, 2))
    assert isinstance(keys, fx.Node) and isinstance(k, fx.Node) and isinstance(v, fx.Node)
    turned = rotation_of(k)
    if not turned or keys is values or not are_same(value_of(keys).shape, value_of(values).shape):
        return None
    q, k_heads = next(_others_turned_alike(turned, k), None), _heads_of(turned.x)
    q_heads = _heads_of(q[1].x) if q else None
    if not (q and q_heads and k_heads) or q_heads.norm != k_heads.norm or len(k.users) > 1:
        return None
    first = _first_of(slots)
    given = q_heads.source, k_heads.source, v, turned.cos, turned.sin
    read = {*given, first or slots, *filter(None, (q_heads.weight, k_heads.weight))}
    replaced = _steps_to([q[0], k, slots], read)
    readers = *q[0].users, *of_keys.users, *(x for x in keys.users if x > of_keys)
    if (
        not _fits(*map(value_of, (q[0], k, v, turned.cos, turned.sin, keys, slots)))
        or any(stretch.get(x, -1) < stretch[of_keys] - 1 for x in replaced if _reads(x, read))
        or any(x < of_values or x is of_values for x in readers)
        or any(base_of(x) in (keys, values, of_keys) for x in read)
    ):
        return None

    def heads_first(x: fx.Node) -> fx.Node:
        return add_before(of_values, aten.permute.default, x, _SWAP)

    heads = (heads_first(x.source) if x.is_swapped else x.source for x in (q_heads, k_heads))
    norm = q_heads.norm or Norm(0.0)
    joined = add_before(
        of_values,
        ours._rotary_static_cache.default,
        *(*heads, *given[2:], keys, values, first or slots, q_heads.weight, k_heads.weight),
        *(norm.epsilon, norm.rounds, norm.adds_one),
    )
    q[0].replace_all_uses_with(heads_first(joined))
    for write in of_keys, of_values:
        write.replace_all_uses_with(write.all_input_nodes[0])
        graph.erase_node(write)
    _erase_unused(graph, replaced)
    return first or slots


def _slots_of(write: fx.Node) -> fx.Node | None:
    """Of `cache[:, :, slots] = x`, where the cache is an input of the graph."""
    cache, indices, _, *accumulates = write.args
    if any(accumulates) or write.kwargs or getattr(cache, "op", None) != "placeholder":
        return None
    assert isinstance(indices, list | tuple)
    *before, slots = indices
    return slots if before == [None, None] and isinstance(slots, fx.Node) else None


def _others_turned_alike(turned: Rotation, own: fx.Node) -> Iterator[tuple[fx.Node, Rotation]]:
    for total in (total for product in turned.cos.users for total in product.users):
        other = rotation_of(total) if total is not own else None
        if other and other[1:] == turned[1:] and turned.crossings == _FORWARD:
            yield total, other


def _heads_of(x: fx.Node) -> _Heads | None:
    """None if a Triton kernel has to compute them, and could then turn them as well."""
    is_swapped = x.target is aten.permute.default and x.args[1] == _SWAP
    source = x.all_input_nodes[0] if is_swapped else x
    heads, found = _Heads(source, is_swapped), norm_ending_in(source)
    if (
        found
        and not found.residual
        and len(x.users) <= 3
        and (source is x or len(source.users) == 1)
    ):
        heads = _Heads(found.x, is_swapped, found.weight, found.norm)
    return None if fuses_with_producer(base_of(heads.source)) else heads


def _fits(q: Any, k: Any, v: Any, cos: Any, sin: Any, cache: Any, slots: Any) -> bool:
    if any(x.dim() != 4 or x.dtype != q.dtype for x in (q, k, v, cos, sin, cache)):
        return False
    batch, heads, tokens, size = k.shape
    return (
        q.dtype in rotary.DTYPES
        and not casts.rounds_each_step(q.dtype)
        and size in rotary.HEAD_SIZES
        and are_same(v.shape, k.shape)
        and are_same(q.shape[::2], k.shape[::2])
        and are_same((*cache.shape[:2], cache.shape[3]), (batch, heads, size))
        and any(are_same(cos.shape, (rows, 1, tokens, size)) for rows in (1, batch))
        and are_same(sin.shape, cos.shape)
        and are_same(slots.shape, [tokens])
        and slots.dtype in (torch.int32, torch.int64)
        and slots.device == q.device
    )


def _first_of(slots: fx.Node) -> fx.Node | None:
    """Where they are `arange(tokens) + first`, and that is one int64 on the device."""
    if slots.target is not aten.add.Tensor or slots.kwargs or len(slots.all_input_nodes) != 2:
        return None
    for steps, first in slots.all_input_nodes, reversed(slots.all_input_nodes):
        is_range = steps.target is torch.ops.prims.iota.default
        value = value_of(first)
        is_number = torch.is_tensor(value) and (value.dim(), value.dtype) == (0, torch.int64)
        if is_range and (steps.kwargs["start"], steps.kwargs["step"]) == (0, 1) and is_number:
            return first if is_on_npu(first) else None
    return None


def _advance_together(graph: fx.Graph, counters: set[fx.Node]) -> None:
    """Each layer's `length.add_(tokens)` would be a launch. Those writes end the graph."""
    by_step = defaultdict[Any, list[fx.Node]](list)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, total = write.args[:2]
        if counter not in counters or value_of(counter).dim() or write.users:
            continue
        is_step = total.target is aten.add.Tensor and total.args[0] is counter and not total.kwargs
        is_last = len(total.users) == 1 and max(counter.users) is write
        if is_step and is_last and isinstance(value_of(total.args[1]), int | torch.SymInt):
            by_step[total.args[1], value_of(counter).device].append(write)
    for (step, _), writes in by_step.items():
        if len(writes) > 1:
            add_before(
                max(writes), ours._advance_counters.default, [x.args[0] for x in writes], step
            )
            for write in writes:
                total = write.all_input_nodes[1]
                graph.erase_node(write)
                graph.erase_node(total)


def _steps_to(results: list[fx.Node], given: set[fx.Node]) -> set[fx.Node]:
    steps, waiting = set[fx.Node](), list(results)
    while waiting:
        node = waiting.pop()
        if node not in steps and node not in given and node.op == "call_function":
            steps.add(node)
            waiting += (x for x in node.all_input_nodes if torch.is_tensor(value_of(x)))
    return steps


def _reads(node: fx.Node, given: set[fx.Node]) -> bool:
    return not given.isdisjoint(node.all_input_nodes)


def _erase_unused(graph: fx.Graph, steps: set[fx.Node]) -> None:
    for step in sorted(steps, reverse=True):
        if not step.users:
            graph.erase_node(step)
