"""Turns transformers' loop over experts, which reads its offsets on the host, into one matmul.

It takes that loop wherever `torch._grouped_mm` cannot be traced, as in float16.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

from torch_npu_inductor.compat.inductor import replace_by_tracing
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, value_of
from torch_npu_inductor.inductor.fusion.matmuls import FLOATS
from torch_npu_inductor.ops.grouped_matmul import MOST_GROUPS
from torch_npu_inductor.ops.scaled import LONGEST_LINE


def group_matmuls(graph: fx.Graph) -> bool:
    """Whether there were any."""
    loops = [node for node in graph.nodes if str(node.target) in _REWRITES and _fits(node)]
    for node in loops:
        replace_by_tracing(node, _REWRITES[str(node.target)], node.args)
    return bool(loops)


def _fits(node: fx.Node) -> bool:
    rows, weights = map(value_of, node.args[:2])
    return (
        is_on_npu(node)
        and rows.dtype == weights.dtype in FLOATS
        and 0 < weights.shape[0] <= MOST_GROUPS
        and max(weights.shape[1:]) <= LONGEST_LINE
        and (weights.is_contiguous() or weights.mT.is_contiguous())
    )


def _forward(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    ends = _ends(offsets, rows)
    is_in_a_group = torch.arange(rows.shape[0], device=rows.device) < ends[-1]
    return torch.where(is_in_a_group[:, None], _grouped(0, ends, rows.contiguous(), weights), 0)


def _backward(rows: Tensor, weights: Tensor, offsets: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    rows, grad = rows.contiguous(), grad.contiguous()
    along_k = functools.partial(_grouped, 2, _ends(offsets, rows))
    of_weights = along_k(rows.T, grad) if weights.is_contiguous() else along_k(grad.T, rows).mT
    return _forward(grad, weights.mT, offsets), of_weights


def _ends(offsets: Tensor, rows: Tensor) -> Tensor:
    return offsets.long().clamp_max(rows.shape[0])


def _grouped(group_type: int, ends: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul.default(
        [a], [b], group_list=ends, split_item=2, group_type=group_type, group_list_type=0
    )[0]


_REWRITES: dict[str, Callable[..., object]] = {
    "transformers.grouped_mm_fallback.default": _forward,
    "transformers.grouped_mm_fallback_backward.default": _backward,
}
