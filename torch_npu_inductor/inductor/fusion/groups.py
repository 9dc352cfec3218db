"""Finds the work that one kernel could do around several matmuls of the same left operand."""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx

from catlass_templates.gemm.form import MOST_OPERANDS, MOST_WEIGHTS
from catlass_templates.problem import Role
from torch_npu_inductor.inductor.fusion import order
from torch_npu_inductor.inductor.fusion.match import Epilogue, longest_epilogue
from torch_npu_inductor.inductor.fusion.matmuls import Matmul, are_same
from torch_npu_inductor.inductor.fusion.prologues import Before, prologues_of

_FARTHEST_PARTNER = 3
_FARTHEST_SIBLING = 16


@dataclass
class Group:
    """With no `epilogue`, each product is an output. Each of `prologues` makes only their `a`.

    Those that `are_apart` each have an `a` of their own.
    """

    matmuls: Sequence[Matmul]
    epilogue: Epilogue | None = None
    prologues: Sequence[Before] = ()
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
            # A norm alone does not pay for starting the vector cores.
            prologues = [] if members[0].is_plain else self._prologues(members)
            if len(members) > 1 or prologues or members[0].term:
                yield Group(members, prologues=prologues)

    def _prologues(self, members: list[Matmul]) -> list[Before]:
        return list(prologues_of(members, lambda x: x in self._owners or x in self._claimed))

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
        return Group(members, epilogue, self._prologues(members))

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
