"""Lowers a rotary embedding, or its gradient, as elementwise work that joins the norm beside it.

`rotate_half` is a `cat`, and its gradient is two halves copied into zeros. torch_npu leaves both to
the vendor, so each cuts the kernel in two. Here each half of a head is broadcast over both halves
of the result, and multiplied by the cosines in one and by the sines in the other. Those are the
products that the program wrote, and every load stays contiguous.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_npu_inductor.compat.inductor import UNSAFE_VIEW, as_lowering, lowering
from torch_npu_inductor.inductor import switches
from torch_npu_inductor.inductor.as_eager.casts import CAST, SHORT_FLOATS, rounded
from torch_npu_inductor.inductor.as_eager.nodes import base_of, is_view, value_of
from torch_npu_inductor.inductor.fusion.order import stretches
from torch_npu_inductor.inductor.joint.new_nodes import STORED_ONCE
from torch_npu_inductor.inductor.rotary.match import Crossing, rotation_of

aten = torch.ops.aten


def join_in(graph: fx.Graph) -> None:
    if switches.npu_backend() != "default":
        return
    stretch = stretches(graph)
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if not (rotation := rotation_of(total)):
            continue
        x, cos, sin, crossings = rotation
        steps = _steps_to(total, {x, cos, sin})
        if any(stretch[step] != stretch[total] for step in steps):
            continue  # It would read its operands after a write, or on another stream.
        total.target, total.args = _rotate, (x, cos, sin, crossings, value_of(total).dtype)
        for step in sorted(steps, reverse=True):
            if not step.users:
                graph.erase_node(step)
        for table in filter(_is_trigonometric, map(base_of, (cos, sin))):
            table.meta[STORED_ONCE] = True  # Or each head would compute it again.
        _store_before_heads_merge(total)


def _store_before_heads_merge(node: fx.Node) -> None:
    """torch_npu's tiling fails on the halves of a head within a row of all heads."""
    for user in node.users:
        if not (is_view(user) or user.target in (aten.clone.default, aten.add.Tensor, CAST)):
            continue
        if user.target in (aten.reshape.default, aten.view.default, UNSAFE_VIEW) and (
            value_of(user).dim() < value_of(node).dim()
            and not statically_known_true(value_of(user).shape[-1] == value_of(node).shape[-1])
        ):
            base_of(node).meta[STORED_ONCE] = True
        elif isinstance(value_of(user), torch.Tensor):
            _store_before_heads_merge(user)


def _steps_to(node: fx.Node, operands: set[fx.Node]) -> set[fx.Node]:
    steps = {x for x in node.all_input_nodes if x not in operands and not _is_size(x)}
    return steps.union(*(_steps_to(step, operands) for step in steps))


def _is_size(node: fx.Node) -> bool:
    return isinstance(value_of(node), int | torch.SymInt)


def _is_trigonometric(node: fx.Node) -> bool:
    if node.target in (CAST, aten.mul.Tensor):
        return any(map(_is_trigonometric, map(base_of, node.all_input_nodes)))
    return node.target in (aten.cos.default, aten.sin.default)


@as_lowering
def _rotate(x: Any, cos: Any, sin: Any, crossings: tuple[Crossing, ...], dtype: torch.dtype) -> Any:
    *rows, width = x.get_size()
    middle = width // 2

    def spread(whole: Any, which: int, is_negated: bool = False) -> Any:
        half = lowering.slice_(whole, -1, which * middle, (which + 1) * middle)
        half = lowering.unsqueeze(half, -2)
        return lowering.neg(half) if is_negated else half

    options = {"start": 0, "step": 1, "dtype": torch.int32, "requires_grad": False}
    places = lowering.unsqueeze(lowering.iota(2, device=x.get_device(), **options), 1)
    by_half = functools.partial(lowering.where, lowering.lowerings[aten.lt](places, 1))
    into_first, into_second = (spread(sin, *crossing) for crossing in crossings)
    tables = by_half(spread(cos, 0), into_second), by_half(into_first, spread(cos, 1))
    products = (lowering.mul(spread(x, which), table) for which, table in enumerate(tables))
    total = lowering.add(*(_cast(each, dtype) for each in products))
    # Should Inductor store it, the copy gives it the shape of the norm's loops.
    return lowering.clone(lowering.view(total, [*rows, width]))


def _cast(product: Any, dtype: torch.dtype) -> Any:
    rounds = dtype in SHORT_FLOATS and product.get_dtype() != dtype
    return rounded(product, dtype) if rounds else lowering.to_dtype(product, dtype)
