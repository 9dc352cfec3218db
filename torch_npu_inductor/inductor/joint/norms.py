"""Takes a norm's mean over heads in the order in which they lie, if they were transposed first.

Its scale would otherwise be stored in another order than they are read, which takes two kernels.
"""

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, value_of
from torch_npu_inductor.inductor.fusion.matmuls import are_same
from torch_npu_inductor.inductor.joint.attention.layouts import SWAP, lies_tokens_first
from torch_npu_inductor.inductor.joint.new_nodes import add_before, trace

aten = torch.ops.aten


def average_heads_as_they_lie(graph: fx.Graph) -> None:
    for mean in graph.find_nodes(op="call_function", target=aten.mean.dim):
        squares, *others = mean.args
        if mean.kwargs or others not in ([[-1], True], [[3], True]) or not is_on_npu(mean):
            continue
        scaling, shape = _steps_to_the_scale(mean), value_of(squares).shape
        has_heads = len(shape) == 4 and not are_same(shape[1:2], [1])
        if scaling and has_heads and lies_tokens_first(squares):
            rows = add_before(mean, aten.permute.default, squares, SWAP)
            of_rows = add_before(mean, aten.mean.dim, rows, *others)
            mean.replace_all_uses_with(add_before(mean, aten.permute.default, of_rows, SWAP))
            for step in scaling:
                trace(step)


def _steps_to_the_scale(mean: fx.Node) -> list[fx.Node]:
    """Those of `rsqrt(mean + epsilon)`, if nothing can tell their strides."""
    steps = [mean]
    for target in aten.add.Tensor, aten.rsqrt.default:
        if [user.target for user in steps[-1].users] != [target]:
            return []
        steps.extend(steps[-1].users)
    return [] if any(map(_shows_strides, steps[-1].users)) else steps[1:]


def _shows_strides(user: fx.Node) -> bool:
    if user.target is aten.alias.default:
        return any(map(_shows_strides, user.users))
    return torch.Tag.pointwise not in getattr(user.target, "tags", ())
