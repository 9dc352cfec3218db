"""Gives the vendor's attention the operands that eager mode gives it.

While it is traced, a library cannot look at its masks, so it repeats K and V for each query head
and passes a dense mask. This pass undoes both in the joint graph, forward and backward. It then
spares the copies between the layout of attention and that of the matmuls around it.
"""

from torch import fx

from torch_npu_inductor.inductor.joint.attention.calls import attention_calls
from torch_npu_inductor.inductor.joint.attention.heads import Heads, copy_whole_slices
from torch_npu_inductor.inductor.joint.attention.layouts import Layouts
from torch_npu_inductor.inductor.joint.attention.masks import Masks


def simplify_operands(graph: fx.Graph) -> None:
    copy_whole_slices(graph)
    heads, masks, layouts = Heads(), Masks(), Layouts()
    for call in attention_calls(graph):
        heads.group(call)
        masks.simplify(call)
        layouts.take_tokens_first(call)
