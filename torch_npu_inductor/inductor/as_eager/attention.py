"""Checks what Inductor's attention patterns leave open: they match any axes, sizes and dtypes."""

import math
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import unchecked_arguments
from torch_npu_inductor.inductor.as_eager import casts
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.fusion.matmuls import RESHAPES, are_same

aten = torch.ops.aten
_HEADS_FIRST = [0, 2, 1, 3]


def is_attention(match: Any) -> bool:
    """Whether `scaled_dot_product_attention` computes what was matched, on every call.

    That is never so with a mask. A row that is all masked gives zeros there, and NaN or the mean
    of the values in eager.
    """
    dtype = value_of(match.kwargs["query"]).dtype
    return (
        not casts.rounds_each_step(dtype)
        and _has_only_numbers_beside_its_operands(match)
        and all(node.target is not aten.where.self for node in match.nodes)
        and _has_the_patterns_permutations(match)
        and _keeps_its_matrices_whole(match)
        and _reduces_over_keys(match)
        and _has_true_dropout(match)
        and _keeps_its_precision(match, dtype)
    )


def _nodes(match: Any, *targets: Any) -> list[fx.Node]:
    return [node for node in match.nodes if node.target in targets]


def _has_only_numbers_beside_its_operands(match: Any) -> bool:
    others = (
        value
        for name, value in match.kwargs.items()
        if name not in ("query", "key", "value") and not name.startswith("tangents")
    )
    return all(isinstance(x, int | float) and x != 0 and math.isfinite(x) for x in others)


def _has_the_patterns_permutations(match: Any) -> bool:
    """Some patterns swap tokens and heads on the way in and out. All else is a transpose."""
    permutes = _nodes(match, aten.permute.default)
    operands = [match.kwargs[name] for name in ("query", "key", "value")]
    of_operands = [node for node in permutes if node.args[0] in operands]
    swaps_heads = len(of_operands) == len(operands)
    for node in permutes:
        rank = value_of(node).dim()
        is_outermost = node in of_operands or node in match.output_nodes()
        transpose = [*range(rank - 2), rank - 1, rank - 2]
        wanted = _HEADS_FIRST if swaps_heads and is_outermost else transpose
        if [axis % rank for axis in value_of(node.args[1])] != wanted:
            return False
    return True


def _keeps_its_matrices_whole(match: Any) -> bool:
    """Views only merge the batch and the heads, or part them again, and nothing is broadcast."""
    expands = _nodes(match, aten.expand.default)
    batch = value_of(expands[0]).shape[:-2] if expands else ()
    for node in *expands, *_nodes(match, *RESHAPES):
        before, after = value_of(node.args[0]).shape, value_of(node).shape
        allowed = [batch] if node in expands else [batch, [math.prod(batch)]]
        has_batch = (any(are_same(x[:-2], each) for each in allowed) for x in (before, after))
        if not (are_same(before[-2:], after[-2:]) and all(has_batch)):
            return False
    return True


def _reduces_over_keys(match: Any) -> bool:
    reductions = _nodes(match, aten.amax.default, aten.sum.dim_IntList)
    return all(node.args[1] in ([-1], [value_of(node).dim() - 1]) for node in reductions)


def _has_true_dropout(match: Any) -> bool:
    """Each weight is drawn for itself, and what is kept is scaled by 1 / (1 - p)."""
    kept = 1 - match.kwargs.get("dropout_p", 0)
    scales = unchecked_arguments(match, (aten.mul.Tensor, aten.div.Tensor))
    weights = value_of(_nodes(match, aten.exp.default)[0])
    draws = map(value_of, _nodes(match, aten.gt.Scalar))
    return all(isinstance(x, float) and math.isclose(x * kept, 1) for x in scales) and all(
        are_same(draw.shape, weights.shape) for draw in draws
    )


def _keeps_its_precision(match: Any, dtype: torch.dtype) -> bool:
    allowed = dtype, torch.promote_types(dtype, torch.float32)
    products = map(value_of, _nodes(match, aten.bmm.default))
    return all(product.dtype == dtype for product in products) and all(
        value_of(node).dtype in allowed for node in _nodes(match, casts.CAST)
    )
