"""Epilogue trees in eager torch: their value, and how far rounding may move it."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from catlass_templates.epilogue_tree import Node, product_index

# What one float32 operation may add, relative to 1 + its value. The vector unit's exp and
# division are not correctly rounded, and activations are made of several.
_OPERATION_ERROR = 16 * torch.finfo(torch.float32).eps
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def evaluate(tree: Node, products: Sequence[Tensor], extras: Sequence[Tensor]) -> Tensor:
    """The tree's value in float32."""
    return _values(tree, products, extras)[tree]


def as_written(tree: Node, products: Sequence[Tensor], extras: Sequence[Tensor]) -> Tensor:
    """The tree as a model would spell it: in its operands' own dtypes."""
    values: dict[Node, Tensor] = {}
    for node in tree.walk():
        arguments = [values[argument] for argument in node.args]
        if node.op in ("product", "extra"):
            values[node] = _leaf(node, products, extras)
        elif node.op == "constant":
            values[node] = _constant(node, products[0], ())
        else:
            values[node] = (
                arguments[0].to(_dtype(node)) if node.op == "cast" else _apply(node, arguments)
            )
    return values[tree]


def error_bound(
    tree: Node, products: Sequence[Tensor], off_by: Sequence[Tensor], extras: Sequence[Tensor]
) -> Tensor:
    """How far a correct result may be from `evaluate`'s, if its products are `off_by` these."""
    values = _values(tree, products, extras)
    errors: dict[Node, Tensor] = {}
    for node, value in values.items():
        if not node.args:
            is_product = node.op == "product"
            errors[node] = off_by[product_index(node)] if is_product else torch.zeros_like(value)
            continue
        rounding = torch.finfo(_dtype(node)).eps if node.op == "cast" else 0.0
        errors[node] = value.abs() * (rounding + _OPERATION_ERROR) + _OPERATION_ERROR
        for place, argument in enumerate(node.args):
            if argument.args or argument.op == "product":
                moved = [values[each] for each in node.args]
                ends = []
                for sign in (-1, 1):
                    moved[place] = values[argument] + sign * errors[argument]
                    ends.append((_apply(node, moved) - value).abs())
                errors[node] = errors[node] + torch.maximum(*ends)
    return errors[tree]


def _values(tree: Node, products: Sequence[Tensor], extras: Sequence[Tensor]) -> dict[Node, Tensor]:
    values: dict[Node, Tensor] = {}
    for node in tree.walk():
        if node.op in ("product", "extra"):
            values[node] = _leaf(node, products, extras).float()
        elif node.op == "constant":
            values[node] = _constant(node, products[0], (1,))
        else:
            values[node] = _apply(node, [values[argument] for argument in node.args])
    return values


def _leaf(node: Node, products: Sequence[Tensor], extras: Sequence[Tensor]) -> Tensor:
    return products[product_index(node)] if node.op == "product" else extras[int(node.value or 0)]


def _constant(node: Node, beside: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Through float32 first: a number beyond its range is then infinite, as it is in eager.
    value = ctypes.c_float(cast(float, node.value)).value
    return beside.new_full(shape, value, dtype=torch.float32)


def _apply(node: Node, arguments: Sequence[Tensor]) -> Tensor:
    if node.op == "cast":
        return arguments[0].to(_dtype(node)).float()
    return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*arguments)


def _dtype(node: Node) -> torch.dtype:
    return getattr(torch, str(node.value))
