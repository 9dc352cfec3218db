"""Epilogues in eager torch: their value, and how far rounding may move it."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from catlass_templates.epilogue_tree import Node
from catlass_templates.graph.fusion import Fusion, Store
from catlass_templates.graph.operations import OPERATIONS, SOFTMAX
from torch_npu_inductor.ops.operands import torch_dtype

# What one float32 operation may add, relative to 1 + its value. The vector unit's exp and
# division are not correctly rounded, and activations are made of several.
_OPERATION_ERROR = 16 * torch.finfo(torch.float32).eps
_SLOPE_ERROR = 4e-6

Leaves = Mapping[Node, Tensor]


def leaves(fusion: Fusion, products: Sequence[Tensor], inputs: Sequence[Tensor]) -> Leaves:
    """What its nodes start from, given each matmul's result."""
    parts = products[0].chunk(2, -1) if len(fusion.products) > len(products) else products
    extras = {}
    for number, (each, tensor) in enumerate(zip(fusion.inputs, inputs, strict=True)):
        if each.blocks and tensor.dim() > 1:
            *batch, blocks, n = tensor.shape
            spread = tensor.unsqueeze(-2).expand(*batch, blocks, parts[0].shape[-2] // blocks, n)
            tensor = spread.flatten(-3, -2)
        extras[Node("extra", value=number)] = tensor
    return dict(zip(fusion.products, parts, strict=True)) | extras


def evaluate(tree: Node, given: Leaves) -> Tensor:
    """The tree's value in float32."""
    return _values(tree, given)[tree]


def as_written(tree: Node, given: Leaves) -> Tensor:
    """The tree as a model would spell it: in its operands' own dtypes."""
    return _values(tree, given, widens=False)[tree]


def unfused(fusion: Fusion, *tensors: Tensor) -> list[Tensor]:
    """Its outputs as a model would compute them, given its matmuls' results and then its inputs."""
    given = leaves(fusion, tensors[: len(fusion.matmuls)], tensors[len(fusion.matmuls) :])
    return [as_written(x.node, given).to(torch_dtype(x.dtype)) for x in fusion.stores]


def error_bound(tree: Node, given: Leaves, off_by: Leaves) -> Tensor:
    """How far a correct result may be from `evaluate`'s, if some leaves are `off_by` these."""
    values, errors = _values(tree, given), dict(off_by)
    for node, value in values.items():
        if not node.args:
            continue
        if node.axis:
            off = errors.get(node.args[0], 0.0) + _OPERATION_ERROR * values[node.args[0]].abs()
            errors[node] = reduced_error(node, off) + _OPERATION_ERROR
            continue
        rounding = torch.finfo(_dtype(node)).eps if node.op == "cast" else 0.0
        errors[node] = value.abs() * (rounding + _OPERATION_ERROR) + _OPERATION_ERROR
        if node.op.endswith("_backward"):  # A slope near 0 is as far off as any other.
            errors[node] += _SLOPE_ERROR * values[node.args[0]].abs()
        for place, argument in enumerate(node.args):
            if argument in errors:
                moved, ends = [values[each] for each in node.args], []
                for sign in (-1, 1):
                    moved[place] = values[argument] + sign * errors[argument]
                    ends.append((_apply(node, moved).float() - value).abs())
                errors[node] = errors[node] + torch.maximum(*ends)
    return errors[tree] if tree in errors else torch.zeros_like(values[tree])


def reduced_error(node: Node, errors: Tensor) -> Tensor:
    """Roundings are independent, so in a sum they add as squares do."""
    if node.op == "sum":
        return errors.square().sum(node.number, True).sqrt()
    # All elements may move against the largest. The entropy weighs that by log-probabilities.
    gain = {SOFTMAX[1]: 2, SOFTMAX[2]: 2 * (1 + math.log(errors.shape[-1]))}.get(node.op, 1)
    return gain * errors.amax(node.number, True)


def softmax_statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values of `SOFTMAX` for each row."""
    largest = torch.finfo(torch.float32).max
    shift = x.amax(-1, True).float().clamp(-largest, largest)
    shifted = x - shift
    terms = shifted.exp()
    total = terms.sum(-1, True)
    weighted = (shifted.clamp(min=-largest) * terms).sum(-1, True)
    return shift, total.log(), total.log() - weighted / total


def write(store: Store, value: Tensor, out: Tensor, inputs: Sequence[Tensor]) -> None:
    if store.index is None:
        out.copy_(value)
        return
    places = inputs[store.index].reshape(-1).long()
    out[..., places[places >= 0], :] = value.to(out.dtype)[..., places >= 0, :]


def _values(tree: Node, given: Leaves, widens: bool = True) -> dict[Node, Tensor]:
    values, beside = dict[Node, Tensor](), next(iter(given.values()))
    for node in tree.walk():
        if node.op == "constant":
            # Through float32 first: a number beyond its range is then infinite, as it is in eager.
            number = ctypes.c_float(cast(float, node.value)).value
            value = beside.new_full((1,) * widens, number, dtype=torch.float32)
        else:
            value = _apply(node, [values[x] for x in node.args]) if node.args else given[node]
        values[node] = value.float() if widens else value
    return values


def _apply(node: Node, arguments: Sequence[Tensor]) -> Tensor:
    if node.op == "cast":
        return arguments[0].to(_dtype(node))
    if node.op in SOFTMAX:
        return softmax_statistics(arguments[0])[SOFTMAX.index(node.op)]
    operation = OPERATIONS[node.op]
    function = getattr(torch.ops.aten, (*operation.aten, node.op)[0])
    if node.axis:
        return function(*arguments, [node.axis], True)
    if node.op == "where":
        arguments = [arguments[0] != 0, *arguments[1:]]
    return function(*arguments, **dict(operation.keywords))


def _dtype(node: Node) -> torch.dtype:
    return getattr(torch, str(node.value))
