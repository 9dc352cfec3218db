"""Lets attention read and write heads as the projections around it hold them: token by token.

`scaled_dot_product_attention` takes heads first, so each operand and each result would be copied.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_npu_inductor.compat.config import config
from torch_npu_inductor.inductor.as_eager.nodes import must_own_its_memory, value_of
from torch_npu_inductor.inductor.fusion.matmuls import are_same
from torch_npu_inductor.inductor.joint.attention.calls import AttentionCall
from torch_npu_inductor.inductor.joint.new_nodes import add_after, add_before

aten = torch.ops.aten
SWAP = [0, 2, 1, 3]
_OPERANDS = "query", "key", "value"
_IN_ORDER = {"memory_format": torch.contiguous_format}
_KEEPING_THE_ORDER = (
    aten.alias.default,
    aten.clone.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
)


class Layouts:
    def __init__(self) -> None:
        self._swapped: dict[fx.Node, fx.Node] = {}

    def take_tokens_first(self, call: AttentionCall) -> None:
        """The mask and the softmax's statistics are the same in both layouts."""
        # The manual promises captured graphs only with heads first, and says nothing of which
        # weights are dropped if the two passes differ in layout.
        if config.triton.cudagraphs or call["keep_prob"] != 1:
            return
        if not all(lies_tokens_first(call[name]) for name in _OPERANDS):
            return
        names = _OPERANDS + ("dy", "attention_in") * call.is_backward
        operands = {name: self._swap(call[name], call.node) for name in names if call[name]}
        call.update(**operands, input_layout="BSND")
        call.retrace()
        for result in list(call.node.users):
            if result.args[1] in range(len(_OPERANDS) if call.is_backward else 1):
                self._give_back(result)

    def _swap(self, operand: fx.Node, first_user: fx.Node) -> fx.Node:
        if operand not in self._swapped:
            self._swapped[operand] = add_before(first_user, aten.permute.default, operand, SWAP)
        return self._swapped[operand]

    def _give_back(self, result: fx.Node) -> None:
        """Its users see the strides that they saw. Elementwise ones read through that copy."""
        users = list(result.users)
        turned = add_after(result, aten.permute.default, result, SWAP)
        as_before = add_after(turned, aten.clone.default, turned, **_IN_ORDER)
        for user in users:
            user.replace_input_with(result, as_before)
        self._swapped[as_before] = result
        for copy in list(_copies_with_tokens_first(as_before, value_of(as_before).shape)):
            copy.replace_all_uses_with(result)


def lies_tokens_first(operand: Any) -> bool:
    """A key-value cache does not. With one token there is nothing to gain."""
    value = value_of(operand)
    has_one_head, has_one_token = (are_same([size], [1]) for size in value.shape[1:3])
    by_head, by_token = value.stride()[1:3]
    return not has_one_token and (has_one_head or statically_known_true(by_token > by_head))


def _copies_with_tokens_first(node: fx.Node, shape: torch.Size) -> Iterator[fx.Node]:
    has_its_shape = are_same(value_of(node).shape, shape)
    for user in node.users:
        if user.target in _KEEPING_THE_ORDER:
            yield from _copies_with_tokens_first(user, shape)
        elif user.target is aten.permute.default and user.args[1] == SWAP and has_its_shape:
            copies = (x for x in user.users if x.target is aten.clone.default)
            yield from (x for x in copies if x.kwargs == _IN_ORDER and not must_own_its_memory(x))
