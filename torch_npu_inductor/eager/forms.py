"""The ways in which eager code reaches the operators of the registry."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.compat.overrides import can_override
from torch_npu_inductor.ops import operators

aten = torch.ops.aten
DOUBLE_BACKWARD = torch.ops.npu.matmul_double_backward.default


@dataclass(frozen=True)
class Form:
    """`overload` does what `target` does. It writes to its last argument, its first or neither.

    One of our own operators has a function that can `describe` a call as a `Layer`.
    """

    overload: Any
    target: Any
    writes: Literal["out", "self"] | None = None
    describe: Callable[..., Any] | None = None
    gates_experts: bool = False


def forms() -> list[Form]:
    """torch_npu hands `matmul` and its derivatives to CANN whole, so they never reach `mm`.

    `linear` needs no form, and would lose its derivative if it had one.
    """
    targets = [target for operator in operators().values() for target in operator.targets]
    targets += [aten.matmul.default, aten.matmul_backward.default, DOUBLE_BACKWARD]
    found = (form for target in targets for form in _forms_of(target))
    return [form for form in found if can_override(form.overload)]


def of_gated_experts(namespace: str, name: str) -> list[Form]:
    """None unless it is defined, which vllm-ascend's is only once its extension has loaded."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return [Form(packet.default, packet.default, gates_experts=True)] if packet else []


def _forms_of(target: Any) -> Iterator[Form]:
    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema_of(overload).arguments]

    def overloads(name: str) -> list[Any]:
        packet = getattr(getattr(torch.ops, target.namespace), name, None)
        return [getattr(packet, each) for each in packet.overloads()] if packet else []

    yield Form(target, target)
    name = target.overloadpacket.__name__
    for overload in overloads(name):
        if parameters(overload) == [*parameters(target), ("out", "Tensor")]:
            yield Form(overload, target, "out")
    for overload in overloads(f"{name}_"):
        if parameters(overload) == parameters(target):
            yield Form(overload, target, "self")


class Product(NamedTuple):
    """A `matmul` as `target(a, b)`, whose result is then viewed as `shape`."""

    target: Any
    a: Tensor
    b: Tensor
    shape: tuple[int, ...]


def as_product(a: Tensor, b: Tensor) -> Product | None:
    """Operands are viewed where they can be, and else copied. None if they make no matmul."""
    if not (a.dim() and b.dim()):
        return None
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.dim() > 1 else ()
    a, b = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
    rank = max(a.dim(), b.dim())
    pairs = list(zip(*((1,) * (rank - x.dim()) + x.shape[:-2] for x in (a, b)), strict=True))
    if a.shape[-1] != b.shape[-2] or any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    batch = [y if x == 1 else x for x, y in pairs]
    shape = *batch, *rows, *columns
    if b.dim() == 2:
        return Product(aten.mm.default, a.flatten(0, -2), b, shape)

    def matrices(x: Tensor) -> Tensor:
        wanted = math.prod(batch), *x.shape[-2:]
        return x if x.shape == wanted else x.expand(*batch, -1, -1).reshape(wanted)

    return Product(aten.bmm.default, matrices(a), matrices(b), shape)


def double_backward(
    matmul: Any,
    backward: Any,
    of_a: Tensor | None,
    of_b: Tensor | None,
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """torch_npu's `matmul_double_backward`, made of `matmul` and its `backward`."""
    left = a if of_a is None else of_a.reshape(a.shape)
    right = b if of_b is None else of_b.reshape(b.shape)
    pairs = [(left, b)] * (of_a is not None) + [(a, right)] * (of_b is not None)
    terms = (matmul(x, y) for x, y in pairs)
    total = functools.reduce(torch.add, terms) if pairs and wanted[0] else None
    reached = [wanted[1] and of_b is not None, wanted[2] and of_a is not None]
    return total, *backward(grad, left, right, reached)


def backward_products(
    grad: Tensor, a: Tensor, b: Tensor, wanted: list[bool]
) -> list[tuple[Tensor, Tensor, tuple[int, ...]] | None]:
    """For each gradient of `a @ b` that is wanted: two factors, and the shape to sum theirs to."""
    if b.dim() == 1:
        b, grad = b.unsqueeze(1), grad.unsqueeze(-1)
    if a.dim() == 1:
        a, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    shape = tuple(a.shape)
    if b.dim() == 2 and wanted[1]:  # A weight's gradient sums over all rows at once.
        for_b = a.flatten(0, -2).mT, grad.flatten(0, -2), tuple(b.shape)
    else:
        for_b = a.mT, grad, tuple(b.shape)
    return [(grad, b.mT, shape) if wanted[0] else None, for_b if wanted[1] else None]
