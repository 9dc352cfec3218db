"""Finds the work that one kernel could do around several matmuls of the same left operand."""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from catlass_templates.gemm.form import MOST_OPERANDS, MOST_WEIGHTS
from catlass_templates.problem import Role
from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.inductor.fusion import order
from torch_npu_inductor.inductor.fusion.match import Epilogue, longest_epilogue
from torch_npu_inductor.inductor.fusion.matmuls import (
    Matmul,
    are_same,
    before_reshapes,
    item_of,
    users_past_reshapes,
)

# Beyond this the vendor's quantiser is as good: its launch no longer counts.
MOST_QUANTISED_ROWS = 128
_FARTHEST_PARTNER = 3
_FARTHEST_SIBLING = 16
_QUANTISER = torch.ops.npu.npu_dynamic_quant.default


@dataclass
class Group:
    """With no `epilogue`, each product is an output. `quantiser` makes only their `a`.

    Those that `are_apart` each have an `a` of their own.
    """

    matmuls: Sequence[Matmul]
    epilogue: Epilogue | None = None
    quantiser: fx.Node | None = None
    are_apart: bool = False


def find_groups(
    matmuls: Sequence[Matmul], epilogues: dict[fx.Node, Epilogue]
) -> dict[fx.Node, Group]:
    """Each by its first matmul, before which all its inputs are moved.

    `epilogues` are those that plain matmuls have by themselves, which serve if a group loses.
    """
    alike: dict[Hashable, list[Matmul]] = defaultdict(list)
    for matmul in sorted(matmuls, key=lambda each: each.node):
        alike[matmul.left_side].append(matmul)
    finder = _Finder(epilogues)
    groups = [group for siblings in alike.values() for group in finder.groups_among(siblings)]
    return {group.matmuls[0].node: group for group in groups}


class _Finder:
    def __init__(self, epilogues: dict[fx.Node, Epilogue]) -> None:
        self._epilogues = epilogues
        self._owners = {node: first for first, each in epilogues.items() for node in each.all_nodes}
        self._claimed: set[fx.Node] = set()

    def groups_among(self, siblings: list[Matmul]) -> Iterator[Group]:
        left = [matmul for matmul in siblings if matmul.has_a_row_of_bias_at_most]
        taken = set[Matmul]()
        for members in (*_pairs(left), *([matmul] for matmul in left)):
            if taken.isdisjoint(members) and (group := self._with_epilogue(members)):
                taken.update(members)
                yield group
        bare = deque(x for x in left if x not in taken and x.node not in self._epilogues)
        while bare:
            members = self._side_by_side(bare)
            quantiser = _own_quantiser(members)
            if len(members) > 1 or quantiser or members[0].term:
                yield Group(members, quantiser=quantiser)

    def _with_epilogue(self, members: list[Matmul]) -> Group | None:
        own = {matmul.node for matmul in members}

        def is_free(node: fx.Node) -> bool:
            owner = self._owners.get(node)
            return node not in self._claimed and (owner is None or owner in own)

        epilogue = longest_epilogue(members, is_free, in_halves=len(members) == 1)
        was_asked = members[0].is_plain and not members[0].term
        if epilogue is None and len(members) == 1 and not was_asked:
            epilogue = longest_epilogue(members, is_free)
        if epilogue is None or not self._gather(
            members, list(epilogue.extras), epilogue.all_nodes[-1]
        ):
            return None
        self._claimed.update(epilogue.all_nodes)
        return Group(members, epilogue, _own_quantiser(members))

    def _side_by_side(self, siblings: deque[Matmul]) -> list[Matmul]:
        """Takes the first of them, with as many as can join it."""
        members, others = [siblings.popleft()], list[Matmul]()
        # The first's scale or factors, and what a kernel needs for the tokens' scales.
        operands = 3 * (not members[0].is_plain) + 2 * bool(members[0].term)
        most = 1 if Role.GROUP_LIST in members[0].call.extras else MOST_WEIGHTS
        while siblings and len(others) < _FARTHEST_SIBLING:
            matmul = siblings.popleft()
            more = operands + len(matmul.own_operands) + 1
            has_room = len(members) < most and more <= MOST_OPERANDS
            if has_room and self._gather([members[0], matmul], [], matmul.node):
                members, operands = [*members, matmul], more
            else:
                others.append(matmul)
        siblings.extendleft(reversed(others))
        return members

    def _gather(self, members: list[Matmul], extras: list[fx.Node], last: fx.Node) -> bool:
        first, *others = members
        inputs = [*extras, *(operand for matmul in others for operand in matmul.own_operands)]
        return first.is_quiet_until(last) and order.put_before(first.node, inputs, self._may_move)

    def _may_move(self, node: fx.Node) -> bool:
        return order.is_light(node) and node not in self._claimed and node not in self._owners


def _pairs(siblings: list[Matmul]) -> Iterator[list[Matmul]]:
    for index, first in enumerate(siblings):
        for second in itertools.islice(siblings, index + 1, index + 1 + _FARTHEST_PARTNER):
            if are_same(first.shape, second.shape):
                yield [first, second]


def _own_quantiser(members: list[Matmul]) -> fx.Node | None:
    """The npu_dynamic_quant whose values and scales go to these matmuls and nowhere else."""
    call = members[0].call
    tokens = call.extras.get(Role.TOKEN_SCALE)
    if not tokens or call.a.rank != 2 or call.b.rank != 2 or call.a.shape[0] > MOST_QUANTISED_ROWS:
        return None
    values, scales = (before_reshapes(operand.value) for operand in (call.a, tokens))
    if (item_of(values), item_of(scales)) != (0, 1) or values.args[0] is not scales.args[0]:
        return None
    (quantiser,) = values.all_input_nodes
    if quantiser.target is not _QUANTISER or len(quantiser.args) != 1:
        return None
    defaults = {each.name: each.default_value for each in schema_of(_QUANTISER).arguments}
    is_usual = all(
        value == defaults[name] or name == "dst_type" for name, value in quantiser.kwargs.items()
    )
    rows = quantiser.all_input_nodes[0].meta["val"]
    keeps_rows = are_same(rows.shape[-1:], call.a.value.meta["val"].shape[-1:])
    users = {user for item in quantiser.users for user in users_past_reshapes(item)}
    is_own = users == {matmul.node for matmul in members}
    is_quiet = members[0].is_quiet_until(quantiser)
    return quantiser if is_usual and keeps_rows and is_own and is_quiet else None
