"""A kernel's parameters: what its signature says of each, and what `load_kernel` was told."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torch_npu_inductor.errors import Error
from torch_npu_inductor.workbench.source import BadKernel

# Parameters by their names, or by their positions from 0.
Named = str | Iterable[str | int]

_DTYPES = {
    (b"F", 2): torch.float16,
    (b"F", 4): torch.float32,
    (b"F", 8): torch.float64,
    (b"B", 2): torch.bfloat16,
    (b"T", 1): torch.bool,
    **{(b"S", bits // 8): getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(b"U", bits // 8): getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class BadArgument(Error, TypeError):
    """A kernel cannot take these arguments. Nothing was launched."""


class Declared(ctypes.Structure):
    """Mirrors `Parameter` in csrc/workbench/export.h. A pointer tells of what it points to."""

    _fields_ = (
        ("kind", ctypes.c_char),
        ("is_pointer", ctypes.c_bool),
        ("is_const", ctypes.c_bool),
        ("bytes", ctypes.c_uint32),
    )


@dataclass(frozen=True)
class Parameter:
    """`dtype` is None for a structure, and for GM_ADDR and `void*`, which take any tensor."""

    kernel: str
    key: str | int  # Its name, or its position if it has none.
    dtype: torch.dtype | None
    bytes: int
    is_pointer: bool
    is_written: bool
    is_strided: bool
    is_fractal: bool

    @property
    def name(self) -> str:
        return self.key if isinstance(self.key, str) else f"argument {self.key}"

    @property
    def if_only_read(self) -> str:
        return (
            f"If the kernel only reads {self.name}, declare it const, "
            "or leave it out of load_kernel's writes=[...]."
        )

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        if self.is_pointer:
            tensor = f"tensor of {dtype}" if self.dtype else "tensor"
            return f"{tensor} in FRACTAL_NZ" if self.is_fractal else tensor
        return dtype if self.dtype else f"structure of {self.bytes} bytes"

    def refusal(self, given: str, fix: str) -> BadArgument:
        return BadArgument(
            f"{self.kernel} takes {self.name} as: {self}. It was given {given}. {fix}"
        )


def parameters_of(
    kernel: str,
    declared: Sequence[Declared],
    names: Sequence[str],
    writes: Named | None,
    strided: Named,
    fractal_nz: Named,
) -> list[Parameter]:
    if len(names) != len(declared):  # A macro stands for several.
        names = [""] * len(declared)
    keys = [name or place for place, name in enumerate(names)]
    pointers = {place: keys[place] for place, each in enumerate(declared) if each.is_pointer}
    writable = {place for place in pointers if not declared[place].is_const}
    written = writable if writes is None else _places("writes", writes, pointers, kernel)
    if constant := written - writable:
        raise BadKernel(
            f"writes has {keys[min(constant)]!r}, which {kernel} declares const. Drop either."
        )
    with_strides = _places("strided", strided, pointers, kernel)
    in_fractals = _places("fractal_nz", fractal_nz, pointers, kernel)
    return [
        Parameter(
            *(kernel, keys[place], _dtype_of(each), each.bytes, each.is_pointer),
            is_written=place in written,
            is_strided=place in with_strides,
            is_fractal=place in in_fractals,
        )
        for place, each in enumerate(declared)
    ]


def _dtype_of(declared: Declared) -> torch.dtype | None:
    dtype = _DTYPES.get((declared.kind, declared.bytes))
    return None if declared.is_pointer and dtype is torch.uint8 else dtype


def _places(option: str, named: Named, pointers: dict[int, str | int], kernel: str) -> set[int]:
    places = {key: place for place, name in pointers.items() for key in (place, name)}
    listed = list(named) if isinstance(named, Iterable) and not isinstance(named, str) else [named]
    found = set()
    for each in listed:
        if isinstance(each, bool) or not isinstance(each, str | int) or each not in places:
            raise BadKernel(
                f"{option} has {each!r}, which is no tensor of {kernel}. Give a list of names, "
                f"or of positions from 0. Its tensors are: {list(pointers.values())}."
            )
        found.add(places[each])
    return found
