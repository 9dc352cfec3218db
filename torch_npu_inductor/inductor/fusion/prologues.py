"""Finds what a group's kernel could do before its matmuls: an RMS norm, and a quantiser."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from catlass_templates.problem import Role
from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.inductor.as_eager import casts
from torch_npu_inductor.inductor.as_eager.nodes import base_of, value_of
from torch_npu_inductor.inductor.fusion.match import fuses_with_producer
from torch_npu_inductor.inductor.fusion.matmuls import (
    RESHAPES,
    Matmul,
    are_same,
    before_reshapes,
    fills,
    item_of,
    origin_of,
    users_past_reshapes,
)
from torch_npu_inductor.inductor.fusion.order import stretches
from torch_npu_inductor.inductor.joint.new_nodes import STORED_ONCE
from torch_npu_inductor.inductor.rms_norms import Found, norm_ending_in
from torch_npu_inductor.ops import operators_by_target

# Beyond this a kernel of its own is as good: its launch no longer counts.
MOST_ROWS = 128
_QUANTISERS = torch.ops.npu.npu_dynamic_quant.default, torch.ops.npu.npu_dynamic_mx_quant.default
IsStored = Callable[[fx.Node], bool]


class Before(NamedTuple):
    """The kernel reads `rows`, applies any `norm`, and quantises them for 8-bit matmuls."""

    rows: fx.Node
    norm: Found | None = None

    @property
    def inputs(self) -> list[fx.Node]:
        found = self.norm
        return [*filter(None, (self.rows, found and found.weight, found and found.residual))]


def share_quantisers(graph: fx.Graph) -> None:
    """Each quantised linear layer calls its own, also where several have one input."""
    found = [
        x for target in _QUANTISERS for x in graph.find_nodes(op="call_function", target=target)
    ]
    stretch, first = stretches(graph) if found else {}, dict[object, fx.Node]()
    for node in sorted(found):
        items = list(node.users)
        readers = (user for item in items for user in users_past_reshapes(item))
        if len(node.all_input_nodes) > 1 or any(
            x.target not in operators_by_target() for x in readers
        ):
            continue
        rows = origin_of(node.all_input_nodes[0], stretch)
        key = node.target, rows, str((node.args[1:], node.kwargs)), stretch[node]
        if (earlier := first.setdefault(key, node)) is not node:
            own = {item_of(item): item for item in earlier.users}
            for item in (item for item in items if item_of(item) in own):
                item.replace_all_uses_with(own[item_of(item)])
                graph.erase_node(item)
            if not node.users:
                views = node.all_input_nodes[0]
                graph.erase_node(node)
                if views.target in RESHAPES and not views.users:
                    graph.erase_node(views)


def prologues_of(members: Sequence[Matmul], is_stored: IsStored) -> Iterator[Before]:
    """The longest comes first. `is_stored` says which nodes an epilogue may compute."""
    call = members[0].call
    has_groups = Role.GROUP_LIST in call.extras and call.a.dtype == torch.int8
    if call.a.rank != 2 or call.b.rank != 2 + has_groups or call.a.shape[0] > MOST_ROWS:
        return
    quantiser = _own_quantiser(members)
    rows = quantiser.all_input_nodes[0] if quantiser else call.a.value
    readers = {quantiser} if quantiser else {matmul.node for matmul in members}
    normed = before_reshapes(rows)
    is_own = not has_groups and {*users_past_reshapes(normed)} == readers
    if is_own and (found := norm_ending_in(normed)):
        found = _with_its_residual(found, is_stored)
        before = Before(found.x, found)
        steps = *found.steps, *filter(None, [found.total])
        if (
            are_same(value_of(normed).shape[-1:], value_of(call.a.value).shape[-1:])
            and all(_is_stored_anyway(x, is_stored) for x in before.inputs)
            and all(map(members[0].is_quiet_until, steps))
            and not casts.rounds_each_step(value_of(normed).dtype)
            and not _is_read_before(found, members[0].node)
        ):
            yield before
    if quantiser:
        yield Before(rows)


def _with_its_residual(found: Found, is_stored: IsStored) -> Found:
    total = found.x
    if found.residual or total.target is not torch.ops.aten.add.Tensor or is_stored(total):
        return found
    terms, value = total.all_input_nodes, value_of(total)
    are_alike = all(
        torch.is_tensor(x) and x.dtype == value.dtype and fills(x.shape, value.shape)
        for x in map(value_of, terms)
    )
    if len(terms) != 2 or total.kwargs or not are_alike:
        return found
    norm = dataclasses.replace(found.norm, residual=True)
    return found._replace(x=terms[1], norm=norm, residual=terms[0], total=total)


def _is_read_before(found: Found, matmul: fx.Node) -> bool:
    """Whether something needs the sum before the kernel has stored it."""
    users = found.total.users if found.total else ()
    return any(user < matmul and user not in found.steps for user in users)


def _is_stored_anyway(node: fx.Node, is_stored: IsStored) -> bool:
    """Otherwise a Triton kernel must run first, and does the norm for nothing."""
    base = base_of(node)
    return not fuses_with_producer(base) or STORED_ONCE in base.meta or is_stored(base)


def _own_quantiser(members: Sequence[Matmul]) -> fx.Node | None:
    """The vendor's quantiser whose values and scales go to these matmuls and nowhere else."""
    call = members[0].call
    tokens = call.extras.get(Role.TOKEN_SCALE)
    if not tokens:
        return None
    values, scales = (before_reshapes(operand.value) for operand in (call.a, tokens))
    if (item_of(values), item_of(scales)) != (0, 1) or values.args[0] is not scales.args[0]:
        return None
    (quantiser,) = values.all_input_nodes
    if quantiser.target not in _QUANTISERS or len(quantiser.args) != 1:
        return None
    defaults = {each.name: each.default_value for each in schema_of(quantiser.target).arguments}
    is_usual = all(
        value == defaults[name] or name == "dst_type" for name, value in quantiser.kwargs.items()
    )
    rows = quantiser.all_input_nodes[0].meta["val"]
    keeps_rows = are_same(rows.shape[-1:], call.a.value.meta["val"].shape[-1:])
    users = {user for item in quantiser.users for user in users_past_reshapes(item)}
    is_own = users == {matmul.node for matmul in members}
    is_quiet = members[0].is_quiet_until(quantiser)
    is_usual &= (quantiser.target is _QUANTISERS[0]) == (call.a.dtype == torch.int8)
    return quantiser if is_usual and keeps_rows and is_own and is_quiet else None
