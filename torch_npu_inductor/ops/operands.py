"""Seeded operands for a problem, laid out with its strides inside poisoned storage."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from catlass_templates import DType, Problem, Strides
from catlass_templates.graph.fusion import WRITTEN, Computation, Fusion, first_matmul
from catlass_templates.problem import FLOAT_DTYPES, Format, Role
from torch_npu_inductor.device import formats

GUARD_ELEMENTS = 4096
_SEED = 0x5EED


class Tensors(NamedTuple):
    """The tensors of one call, shaped as the vendor's operator takes them."""

    out: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None = None
    extras: tuple[torch.Tensor, ...] = ()

    @classmethod
    def of(cls, problem: Computation, values: Sequence[Any]) -> "Tensors":
        """From those that there are, in the order of a launch."""
        out, a, b, *more = values
        return cls(out, a, b, more.pop(0) if first_matmul(problem).bias else None, tuple(more))

    @property
    def in_order(self) -> list[torch.Tensor]:
        return [x for x in (self.out, self.a, self.b, self.bias, *self.extras) if x is not None]

    @property
    def aten_inputs(self) -> tuple[torch.Tensor, ...]:
        return (self.a, self.b) if self.bias is None else (self.bias, self.a, self.b)

    def by_role(self, problem: Problem) -> dict[Role, torch.Tensor]:
        return {extra.role: x for extra, x in zip(problem.extras, self.extras, strict=True)}

    def for_kernel(self, problem: Computation) -> tuple[Any, Any, Any, Any, float, float, Any]:
        """The arguments of `toolchain.Kernel.run`."""
        first = first_matmul(problem)
        return self.out, self.a, self.b, self.bias, first.alpha, first.beta, self.extras

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Tensors":
        bias = None if self.bias is None else change(self.bias)
        extras = tuple(map(change, self.extras))
        return Tensors(change(self.out), change(self.a), change(self.b), bias, extras)

    def on_host(self) -> "Tensors":
        """Ascend 950 cannot download a transposed view of a private format as it is."""
        return self.map(lambda tensor: formats.in_plain_format(tensor).cpu())


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def poison_of(tensor: torch.Tensor) -> float:
    return math.nan if tensor.is_floating_point() else 127


class Fenced:
    """A strided tensor whose storage has guard bands at both ends.

    As an input, its values are uniform within ±`scale`. With `rows_to_pick`, they are distinct
    numbers of rows instead, and -1 once those run out.
    """

    rows_to_pick = 0

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        device: torch.device,
        scale: float = 1.0,
    ) -> None:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        length = 2 * GUARD_ELEMENTS + extent + -extent % 4  # So that it reads as int32.
        self.storage = torch.empty(length, dtype=torch_dtype(dtype), device=device)
        self.tensor = self.storage.as_strided(shape, strides, GUARD_ELEMENTS)
        self.scale = scale

    def poison(self) -> None:
        self.storage.fill_(poison_of(self.storage))

    def fill(self, generator: torch.Generator) -> None:
        self.poison()
        distinct = self.tensor[tuple(slice(None if step else 1) for step in self.tensor.stride())]
        dtype = distinct.dtype if distinct.is_floating_point() else torch.float32
        values = torch.empty(distinct.shape, dtype=dtype, device=distinct.device)
        values.uniform_(-self.scale, self.scale, generator=generator)
        if self.rows_to_pick:
            last = self.rows_to_pick - 1
            values = (last - torch.arange(values.numel())).clamp(min=-1).view(values.shape)
        distinct.copy_(values)

    def checksum(self) -> int:
        return int(self.storage.view(torch.int32).sum(dtype=torch.int32))


class InFractals(Fenced):
    """Whole matrices in FRACTAL_NZ, or their transposes. Such a storage has no room for guards."""

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        device: torch.device,
        scale: float = 1.0,
    ) -> None:
        transposed = strides[-1] != 1
        stored = (*shape[:-2], *shape[:-3:-1]) if transposed else shape
        plain = torch.empty(stored, dtype=torch_dtype(dtype), device=device)
        plain.view(torch.int8).zero_()  # Few operators take float8.
        self.storage = formats.in_fractals(plain)
        self.tensor = self.storage.mT if transposed else self.storage
        self.scale = scale

    def fill(self, generator: torch.Generator) -> None:
        formats.written_back(self.storage, self.values(generator))

    def values(self, generator: torch.Generator) -> torch.Tensor:
        values = torch.empty(self.storage.shape, dtype=torch.float32, device=self.storage.device)
        values.uniform_(-self.scale, self.scale, generator=generator)
        return values.to(self.storage.dtype)

    def checksum(self) -> int:
        return int(formats.in_plain_format(self.storage).view(torch.int8).sum(dtype=torch.int32))


def broadcast(
    sizes: tuple[int, int, int], dtype: DType, strides: Strides, device: torch.device
) -> Fenced:
    """ATen is faster with a vector than with its expansion, so broadcast axes stay short."""
    axes = [(size if step else 1, step or 1) for size, step in zip(sizes, strides, strict=True)]
    while len(axes) > 1 and axes[0][0] == 1:
        del axes[0]
    shape, steps = zip(*axes, strict=True)
    return Fenced(shape, steps, dtype, device, 1.0 if dtype in FLOAT_DTYPES else 4.0)


def fenced_b(problem: Problem) -> type[Fenced]:
    return InFractals if problem.b_format is Format.FRACTAL_NZ else Fenced


class Operands:
    """A problem's tensors. `fill` puts NaN around each input, so a stray read shows in the output.

    `typical_product` is about the root mean square of the product, before any epilogue.
    """

    def __init__(
        self,
        problem: Computation,
        out: Fenced,
        a: Fenced,
        b: Fenced,
        bias: Fenced | None = None,
        extras: tuple[Fenced, ...] = (),
        typical_product: float = 1.0,
    ) -> None:
        self.problem, self.typical_product = problem, typical_product
        self.fenced = [each for each in (out, a, b, bias, *extras) if each]
        slots = zip(Fusion.of(problem).slots, self.fenced, strict=True)
        self.fenced_outputs = [each for slot, each in slots if slot.role in WRITTEN]
        self.tensors = Tensors.of(problem, [each.tensor for each in self.fenced])
        self._inputs = [each for each in self.fenced if each not in self.fenced_outputs]

    def fill(self) -> None:
        """Gives the inputs their values, the same each time, without touching the user's RNG."""
        generator = torch.Generator(self.tensors.out.device).manual_seed(_SEED)
        for fenced in self._inputs:
            fenced.fill(generator)
        self._checksums = self._input_checksums()

    def inputs_are_intact(self) -> bool:
        return self._input_checksums() == self._checksums

    def _input_checksums(self) -> list[int]:
        return [fenced.checksum() for fenced in self._inputs]
