"""Gives the vendor's attention the operands that eager mode gives it.

While it is traced, a library cannot look at its masks, so it repeats K and V for each query head
and passes a dense mask. This pass undoes both in the joint graph, forward and backward.
"""

from torch import fx

from torch_npu_inductor.inductor.joint.attention.calls import attention_calls
from torch_npu_inductor.inductor.joint.attention.heads import Heads
from torch_npu_inductor.inductor.joint.attention.masks import Masks


def simplify_operands(graph: fx.Graph) -> None:
    heads, masks = Heads(), Masks()
    for call in attention_calls(graph):
        heads.group(call)
        masks.simplify(call)
