"""Finds the two halves of a product whose weight is a gate's and an up projection's, merged."""

import torch
from torch import fx

from catlass_templates.epilogue_tree import HALVES, SWIGLU, Node
from torch_npu_inductor.inductor.fusion.matmuls import RESHAPES, are_same, item_of

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_END = 2**63 - 1


def halves_of(whole: fx.Node) -> tuple[list[fx.Node], dict[fx.Node, Node]] | None:
    """The nodes that lead from `whole` to its halves, and the tree of each that they end in."""
    n, between = whole.meta["val"].shape[-1], []
    while len(whole.users) == 1 and (user := next(iter(whole.users))).target in RESHAPES:
        between.append(whole := user)
    value, users = whole.meta["val"], sorted(whole.users)
    targets = [user.target for user in users]

    def is_last_axis(node: fx.Node, place: int, default: int) -> bool:
        axis = node.args[place] if len(node.args) > place else node.kwargs.get("dim", default)
        return axis in (-1, value.dim() - 1)

    if not are_same(value.shape[-1:], [n]):
        return None
    if targets == [torch.ops.npu.npu_swiglu.default] and is_last_axis(users[0], 1, -1):
        trees = {users[0]: SWIGLU}
    elif len(users) == 1 and targets[0] in _SPLITS and is_last_axis(users[0], 2, 0):
        between.append(users[0])
        items = sorted(users[0].users, key=item_of)
        if list(map(item_of, items)) != [0, 1]:
            return None
        trees = dict(zip(items, HALVES, strict=True))
    elif targets == [aten.slice.Tensor] * 2 and all(is_last_axis(x, 1, 0) for x in users):
        first, second = sorted(users, key=lambda user: user.args[2:3] != (0,))
        if first.args[2:3] != (0,) or second.args[3:] not in ((_END,), (n,)) or first.args[4:]:
            return None
        trees = {first: HALVES[0], second: HALVES[1]}
    else:
        return None
    is_half = all(are_same([2 * node.meta["val"].shape[-1]], [n]) for node in trees)
    return (between, trees) if is_half else None
