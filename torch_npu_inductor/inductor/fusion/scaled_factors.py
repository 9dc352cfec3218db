"""Writes `(t @ b) * s` as `t @ (b * s)`, where `b` is thin: the cube cores cannot scale a term."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.casts import CAST
from torch_npu_inductor.inductor.fusion import translate
from torch_npu_inductor.inductor.fusion.matmuls import Matmul
from torch_npu_inductor.inductor.joint.new_nodes import STORED_ONCE, add_before

aten = torch.ops.aten
Scaled = tuple[Matmul, fx.Node, fx.Node]
"""A matmul, the node that scales its product, and a node before which its factor is needed."""


def can_move(scaling: fx.Node, matmul: Matmul) -> bool:
    """Only where that rounds nothing to 16 bits which the program does not round."""
    number = scaling.args[1] if scaling.target is aten.mul.Tensor else None
    if not isinstance(number, int | float) or not math.isfinite(number):
        return False
    source = (_weight_of(matmul) or matmul.call.b.value).meta["val"].dtype
    is_exact = math.frexp(number)[0] == 0.5 and (source == torch.bfloat16 or number >= 1)
    return source == torch.float32 or is_exact


def move_into_factors(found: Sequence[Scaled]) -> None:
    """Weights that are alike are joined first, so that two launches serve all of a model's."""
    alike: dict[Hashable, list[Scaled]] = defaultdict(list)
    for each in found:
        matmul, scaling, _ = each
        weight, b = _weight_of(matmul), matmul.call.b
        kind = weight and (weight.meta["val"].dtype, b.dtype, b.shape[0], b.device)
        alike[kind or matmul, str(scaling.args[1]), matmul.stretches[scaling]].append(each)
    for group in alike.values():
        for (matmul, scaling, _), factor in zip(group, _factors_of(group), strict=True):
            matmul.node.update_arg(1, factor)
            scaling.replace_all_uses_with(scaling.all_input_nodes[0])
            scaling.graph.erase_node(scaling)


def _factors_of(group: Sequence[Scaled]) -> list[fx.Node]:
    matmul, scaling, _ = group[0]
    weights: list[Any] = [_weight_of(x) for x, _, _ in group]
    if not weights[0]:
        return [add_before(matmul.node, aten.mul.Tensor, matmul.call.b.value, scaling.args[1])]
    place = min(needed for _, _, needed in group)
    joined = add_before(place, aten.cat.default, weights) if weights[1:] else weights[0]
    scaled = add_before(place, aten.mul.Tensor, joined, scaling.args[1])
    if scaled.meta["val"].dtype != matmul.call.b.dtype:
        scaled = add_before(place, CAST, scaled, matmul.call.b.dtype)
    scaled.meta[STORED_ONCE] = True
    factors, end = [], 0
    for weight in weights:
        start, end = end, end + weight.meta["val"].shape[0]
        rows = add_before(place, aten.slice.Tensor, scaled, 0, start, end)
        factors.append(add_before(place, aten.permute.default, rows, [1, 0]))
    return factors


def _weight_of(matmul: Matmul) -> fx.Node | None:
    """The graph's input of which `b` is the transpose, under autocast with a cast."""
    node = matmul.call.b.value
    if node.target is not aten.permute.default or node.args[1] != [1, 0]:
        return None
    (node,) = node.all_input_nodes
    if translate.is_cast(node) and matmul.is_quiet_until(node):
        (node,) = node.all_input_nodes
    value = node.meta["val"]
    is_fixed = all(isinstance(size, int) for size in value.shape) and value.is_contiguous()
    is_input = node.op == "placeholder" and value.is_floating_point()
    return node if is_input and is_fixed else None
