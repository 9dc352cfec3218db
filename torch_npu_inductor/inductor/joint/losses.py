"""Writes the gradient of a cross-entropy as one pass over the logits.

torch_npu leaves its two halves to the vendor, and each of them stores a float32 copy of that size.
"""

import torch
from torch import Tensor, fx

from torch_npu_inductor.compat.inductor import replace_by_tracing
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, value_of

aten = torch.ops.aten
_MEAN = 1  # Of the `reduction`s.


def join_backward_of_cross_entropy(graph: fx.Graph) -> None:
    for node in graph.find_nodes(
        op="call_function", target=aten._log_softmax_backward_data.default
    ):
        picking, log_probs, axis, dtype = node.args
        assert isinstance(picking, fx.Node)
        if picking.target is not aten.nll_loss_backward.default or not is_on_npu(node):
            continue
        grad, _, targets, class_weights, *others = picking.args
        value = value_of(log_probs)
        if class_weights is None and value.dim() == 2 and axis in (1, -1) and dtype == value.dtype:
            replace_by_tracing(node, _gradient, (grad, log_probs, targets, *others))


def _gradient(
    grad: Tensor, log_probs: Tensor, targets: Tensor, reduction: int, ignored: int, count: Tensor
) -> Tensor:
    wide = torch.promote_types(grad.dtype, torch.float32)
    of_row = grad.to(wide) / count if reduction == _MEAN else grad.to(wide)
    of_row = torch.where(targets.long() != ignored, of_row, 0)[:, None]
    classes = torch.arange(log_probs.shape[1], dtype=torch.int32, device=targets.device)
    picked = torch.where(classes == targets.int()[:, None], of_row, 0)
    return (log_probs.to(wide).exp() * of_row - picked).to(log_probs.dtype)
