"""Finds an RMS norm of 16-bit values in a post-grad graph, as libraries spell it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from catlass_templates.graph.fusion import Norm
from torch_npu_inductor.inductor.as_eager import casts
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.fusion.matmuls import are_same, item_of

aten, npu = torch.ops.aten, torch.ops.npu
_ADDS = aten.add.Tensor, aten.add.Scalar


class Found(NamedTuple):
    """`steps` lead from `x` to the result, and nothing else reads them.

    With a `residual`, `total` is its sum with `x`, if the graph uses that.
    """

    x: fx.Node
    weight: fx.Node
    norm: Norm
    steps: list[fx.Node]
    residual: fx.Node | None = None
    total: fx.Node | None = None


def norm_ending_in(result: fx.Node) -> Found | None:
    value = value_of(result)
    if getattr(value, "dtype", None) not in casts.SHORT_FLOATS:
        return None
    for found in (*_spelled_out(result), *_of_the_vendor(result)):
        x, weight = value_of(found.x), value_of(found.weight)
        users = {user for step in found.steps for user in step.users}
        if (
            users <= {*found.steps, result, found.total}
            and x.dtype == weight.dtype == value.dtype
            and are_same(x.shape, value.shape)
            and are_same(weight.shape, x.shape[-1:])
        ):
            return found
    return None


def _of_the_vendor(result: fx.Node) -> Iterator[Found]:
    call = result.all_input_nodes[0] if item_of(result) == 0 else result
    if call.target in (npu.npu_rms_norm.default, npu.npu_add_rms_norm.default):
        x, *residual, weight = (each for each in call.args if isinstance(each, fx.Node))
        given: Any = call.normalized_arguments(None, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
        total = next((user for user in call.users if item_of(user) == 2), None)
        norm = Norm(float(given.kwargs["epsilon"]), residual=bool(residual))
        yield Found(x, weight, norm, [call], next(iter(residual), None), total)


def _spelled_out(result: fx.Node) -> Iterator[Found]:
    for weight, rounded in _factors(result):
        if scaled := _cast_from(rounded):
            for x, epsilon, steps in _scaled(scaled):
                yield Found(x, weight, Norm(epsilon, rounds=True), [*steps, rounded])
    weighed = _cast_from(result)
    for weight, scaled in _factors(weighed) if weighed else ():
        before, number = _plus_number(weight)
        adds_one = before is not None and number == 1 and value_of(before).dtype == torch.float32
        weight = before if adds_one and before else weight
        for x, epsilon, steps in _scaled(scaled):
            norm = Norm(epsilon, adds_one=adds_one)
            yield Found(x, _cast_from(weight) or weight, norm, [*steps, *filter(None, [weighed])])


def _scaled(node: fx.Node) -> Iterator[tuple[fx.Node, float, list[fx.Node]]]:
    """Where `node` is `x * rsqrt(mean(x ** 2) + epsilon)` in float32."""
    for wide, root in _factors(node):
        if root.target is not aten.rsqrt.default or value_of(wide).dtype != torch.float32:
            continue
        (shifted,) = root.all_input_nodes
        mean, epsilon = _plus_number(shifted)
        if not (mean and mean.target is aten.mean.dim and not mean.kwargs):
            continue
        square, last = mean.all_input_nodes[0], value_of(wide).dim() - 1
        is_of_rows = mean.args[1:] in (([-1], True), ([last], True))
        is_square = square.target is aten.pow.Tensor_Scalar and square.args == (wide, 2)
        if is_of_rows and is_square and (x := _cast_from(wide)):
            yield x, epsilon, [wide, square, mean, shifted, root, node]


def _factors(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """In both orders."""
    factors = [x for x in node.all_input_nodes if torch.is_tensor(value_of(x))]
    if node.target is not aten.mul.Tensor or len(factors) != 2:
        return []
    return [(factors[0], factors[1]), (factors[1], factors[0])]


def _plus_number(node: fx.Node) -> tuple[fx.Node | None, float]:
    if node.target in _ADDS and len(node.args) == 2 and not node.kwargs:
        x, number = node.args
        if isinstance(x, fx.Node) and isinstance(number, int | float):
            return x, float(number)
    return None, 0.0


def _cast_from(node: fx.Node) -> fx.Node | None:
    """What `node` is a cast of, between float32 and 16 bits."""
    if node.target is not casts.CAST:
        return None
    dtypes = {value_of(x).dtype for x in (node, *node.all_input_nodes)}
    is_between = torch.float32 in dtypes and not dtypes.isdisjoint(casts.SHORT_FLOATS)
    return node.all_input_nodes[0] if is_between else None
