"""Makes a `Fusion` of the one problem that formats 1 and 2 wrote for it."""

from dataclasses import replace
from typing import Any

import msgspec

from catlass_templates.epilogue_tree import HALVES, PRODUCT, Node, product
from catlass_templates.graph.fusion import Computation, Fusion, Input, Prologue, Store
from catlass_templates.problem import DType, Extra, Problem, Role, Strides

_WITH_BIAS = {"mm": "addmm", "bmm": "baddbmm"}
_WITHOUT_BIAS = {with_bias: op for op, with_bias in _WITH_BIAS.items()}


class _Added(msgspec.Struct):
    epilogue: Node | None = None
    more_outputs: list[tuple[Node, DType, int, Strides]] = []
    merged: bool = False
    a_dtype: DType | None = None
    product_dtype: DType | None = None
    b_dtype: None = None


FIELDS = frozenset(_Added.__struct_fields__)


def upgraded(fields: dict[str, Any]) -> Computation:
    """Raises ValueError for one that is damaged."""
    added = msgspec.convert(fields, _Added)
    own = {name: value for name, value in fields.items() if name not in FIELDS}
    flat = msgspec.convert(own, Problem)
    if unknown := own.keys() - vars(flat).keys():
        raise ValueError(f"Object contains unknown field `{min(unknown)}`")
    if not (added.epilogue or added.more_outputs or added.a_dtype):
        return flat
    places = [place for place, extra in enumerate(flat.extras) if extra.role is Role.INPUT]

    def renumbered(node: Node) -> Node:
        if node.op == "product":  # Further weights counted from 0.
            number = 0 if node.value is None else node.number + 1
            return HALVES[min(number, 1)] if added.merged else product(number)
        value = places.index(node.number) if node.op == "extra" else node.value
        return Node(node.op, tuple(map(renumbered, node.args)), value)

    outputs = [(added.epilogue or PRODUCT, flat.product_dtype, 0, flat.out), *added.more_outputs]
    return Fusion(
        tuple(_matmuls(flat, added)),
        tuple(Store(renumbered(node), dtype, strides) for node, dtype, _, strides in outputs),
        tuple(Input(*flat.extras[place][:2]) for place in places),
        Prologue(added.a_dtype, flat.a) if added.a_dtype else None,
    )


def _matmuls(flat: Problem, added: _Added) -> list[Problem]:
    """A weight was an extra, with its bias and scale after it."""
    extras, matmuls = {extra.role: extra for extra in reversed(flat.extras)}, list[Problem]()
    rounded = (added.product_dtype or flat.out_dtype) if flat.dtype is DType.INT8 else None
    first = replace(flat, out_dtype=rounded)
    if added.merged:
        first = replace(first, out=Strides(2 * flat.out.batch, 2 * flat.out.row, flat.out.column))
    if added.a_dtype:
        first = replace(first, a=Strides(0, flat.k, 1))
        extras[Role.TOKEN_SCALE] = Extra(DType.FLOAT32, Strides(0, 1, 0), Role.TOKEN_SCALE)
    beside = iter(() if added.epilogue else added.more_outputs)
    matmul, roles = first, (Role.GROUP_LIST, Role.SCALE, Role.TOKEN_SCALE)
    for extra in (*flat.extras, None):
        if extra is None or extra.role is Role.WEIGHT:
            op = (_WITH_BIAS if matmul.bias else _WITHOUT_BIAS).get(flat.op, flat.op)
            own = tuple(extras[role] for role in roles if role in extras)
            matmuls.append(replace(matmul, op=op, extras=own))
        if extra and extra.role is Role.WEIGHT:
            *_, n, out = next(beside, (first.n, first.out))
            matmul = replace(first, n=n, out=out, b=extra.strides, b_format=extra.format)
            matmul = replace(matmul, bias=None, bias_dtype=None)
        elif extra and extra.role is Role.BIAS:
            dtype = None if extra.dtype is flat.dtype else extra.dtype
            matmul = replace(matmul, bias=extra.strides, bias_dtype=dtype)
        elif extra:
            extras[extra.role] = extra
    return matmuls
