"""Has a norm store the residual that it adds up.

Otherwise each later norm adds all of the terms again, and they are kept until then.
"""

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.casts import CAST
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, must_own_its_memory, value_of
from torch_npu_inductor.inductor.fusion.matmuls import are_same
from torch_npu_inductor.inductor.joint.new_nodes import STORED_ONCE

aten = torch.ops.aten


def store_at_each_norm(graph: fx.Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _drop_idle_views(total)
        goes_on = any(user.target is aten.add.Tensor for user in total.users)
        if goes_on and _is_squared(total) and is_on_npu(total):
            total.meta[STORED_ONCE] = True


def _drop_idle_views(total: fx.Node) -> None:
    """At a batch of one token, torch_npu moves the view of a term to after the sum."""
    for view in [x for x in total.users if x.target is aten.reshape.default]:
        if are_same(value_of(view).shape, value_of(total).shape) and not must_own_its_memory(view):
            view.replace_all_uses_with(total)
            total.graph.erase_node(view)


def _is_squared(node: fx.Node) -> bool:
    return any(
        _is_squared(user) if user.target is CAST else user.target is aten.pow.Tensor_Scalar
        for user in node.users
    )
