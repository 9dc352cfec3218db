"""Brings together thin matmuls that share no operand, as those of LoRA's backward pass are.

Each alone is too small to fill the cores without splitting k, and is mostly its launch.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import fx

from catlass_templates.gemm.form import MOST_WEIGHTS
from torch_npu_inductor.inductor.fusion import order
from torch_npu_inductor.inductor.fusion.match import fuses_with_producer
from torch_npu_inductor.inductor.fusion.matmuls import Matmul, are_same
from torch_npu_inductor.ops import operators_by_target

_THICKEST = 64
# In matmuls. The operands of one that waits stay in memory, so it waits less than a layer.
_LONGEST_WAIT = 17
_MOST_MOVED = 256


def gathered(matmuls: Sequence[Matmul]) -> Iterator[list[Matmul]]:
    """Sets of them that are alike. It puts all operands of each set before its first."""
    places = {matmul: place for place, matmul in enumerate(matmuls)}
    sharers = Counter(matmul.left_side for matmul in matmuls)
    alike: dict[Hashable, list[Matmul]] = defaultdict(list)
    for matmul in matmuls:
        if sharers[matmul.left_side] == 1 and (kind := _kind_of(matmul)):
            alike[kind].append(matmul)
    for waiting in alike.values():
        while waiting:
            members = [waiting.pop(0)]
            while waiting and len(members) < MOST_WEIGHTS:
                is_near = places[waiting[0]] - places[members[0]] <= _LONGEST_WAIT
                if not (is_near and _joins(members, waiting[0])):
                    break
                members.append(waiting.pop(0))
            if len(members) > 1:
                yield members


def _kind_of(matmul: Matmul) -> Hashable:
    """Equal for those that one tiling suits. None for one that is thick, or has other work."""
    if matmul.node.target is not torch.ops.aten.mm.default or matmul.term:
        return None
    a, b = (operand.value.meta["val"] for operand in matmul.call.inputs)
    sides = [isinstance(x, int) and x <= _THICKEST for x in (a.shape[0], b.shape[1])]
    readers = [user for view in _with_views(matmul.node) for user in view.users]
    by_rows = [are_same([x.stride(-1)], [1]) for x in (a, b)]
    is_decoding = sides[0] and by_rows[0]  # Its weight is long, and splitting k suits it.
    if sum(sides) != 1 or is_decoding or any(map(fuses_with_producer, readers)):
        return None
    return str(a.shape), a.dtype, a.device, *sides, *by_rows, _is_only_returned(matmul.node)


def _joins(members: Sequence[Matmul], matmul: Matmul) -> bool:
    first, operands = members[0], [operand.value for operand in matmul.call.inputs]
    if not first.is_quiet_until(matmul.node):
        return False
    if not _is_only_returned(first.node):
        return order.put_before(first.node, operands, _is_free_to_move, _MOST_MOVED)
    order.put_after(max(operands), [x for each in members for x in _with_views(each.node)])
    return True


def _is_free_to_move(node: fx.Node) -> bool:
    """Matmuls keep their order, and so do the operators that draw random numbers."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not is_random and node.target not in operators_by_target()


def _with_views(node: fx.Node) -> list[fx.Node]:
    views = (user for user in node.users if order.is_view(user) and len(user.all_input_nodes) == 1)
    return [node, *(x for view in views for x in _with_views(view))]


def _is_only_returned(node: fx.Node) -> bool:
    views = _with_views(node)
    return all(user.op == "output" or user in views for view in views for user in view.users)
