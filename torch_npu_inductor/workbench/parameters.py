"""A kernel's parameters: what its signature says of each, and what `load_kernel` was told."""

import ctypes
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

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
    is_pointer: bool = False
    is_written: bool = False
    is_strided: bool = False
    is_fractal: bool = False

    @property
    def is_structure(self) -> bool:
        return not self.is_pointer and self.dtype is None

    @property
    def is_number(self) -> bool:
        return not self.is_pointer and self.dtype is not None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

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

    def check_type(self, value: object) -> None:
        if self.is_pointer:
            fits = value is None or isinstance(value, torch.Tensor)
            fix = "Pass a tensor, or None for a null pointer."
        elif self.is_structure:
            fits = isinstance(value, (bytes, bytearray, ctypes.Structure))
            fix = "Pass a ctypes.Structure, or bytes."
        elif self.is_float:
            fits, fix = isinstance(value, (float, int, numbers.Real)), "Pass a Python number."
        else:
            fits, fix = isinstance(value, (int, numbers.Integral)), "Pass a Python integer."
        if not fits:
            raise self.refusal(f"a value of type {type(value).__name__}", fix)

    def refusal(self, given: str, fix: str) -> BadArgument:
        return BadArgument(
            f"{self.kernel} takes {self.name} as: {self}. It was given {given}. {fix}"
        )


@dataclass(frozen=True)
class Signature:
    kernel: str
    parameters: tuple[Parameter, ...]

    def __str__(self) -> str:
        return f"{self.kernel}({', '.join(f'{each.name}: {each}' for each in self.parameters)})"

    def of(self, kernel: str) -> "Signature":
        """The same, under another name."""
        return Signature(kernel, tuple(replace(each, kernel=kernel) for each in self.parameters))

    def check_count(self, arguments: Sequence[object], named: Mapping[str, object]) -> None:
        if named:
            raise BadArgument(f"{self} takes no keywords. Pass its arguments in order.")
        if len(arguments) != len(self.parameters):
            raise BadArgument(
                f"{self} takes {len(self.parameters)} arguments, but was given {len(arguments)}."
            )


@dataclass(frozen=True)
class Options:
    """The parameters' names in the source, and those that each option of `load_kernel` lists."""

    names: tuple[str, ...]
    writes: tuple[str | int, ...] | None
    strided: tuple[str | int, ...]
    fractal_nz: tuple[str | int, ...]

    @classmethod
    def of(
        cls, names: Sequence[str], writes: Named | None, strided: Named, fractal_nz: Named
    ) -> "Options":
        written = None if writes is None else listed(writes)
        return cls(tuple(names), written, listed(strided), listed(fractal_nz))


def signature_of(kernel: str, declared: Sequence[Declared], options: Options) -> Signature:
    names, writes = options.names, options.writes
    if len(names) != len(declared):  # A macro stands for several.
        names = ("",) * len(declared)
    keys = [name or place for place, name in enumerate(names)]
    pointers = {place: keys[place] for place, each in enumerate(declared) if each.is_pointer}
    writable = {place for place in pointers if not declared[place].is_const}
    written = writable if writes is None else places_of("writes", writes, pointers, kernel)
    if constant := written - writable:
        raise BadKernel(
            f"writes has {keys[min(constant)]!r}, which {kernel} declares const. Drop either."
        )
    with_strides = places_of("strided", options.strided, pointers, kernel)
    in_fractals = places_of("fractal_nz", options.fractal_nz, pointers, kernel)
    parameters = (
        Parameter(
            *(kernel, keys[place], _dtype_of(each), each.bytes, each.is_pointer),
            is_written=place in written,
            is_strided=place in with_strides,
            is_fractal=place in in_fractals,
        )
        for place, each in enumerate(declared)
    )
    return Signature(kernel, tuple(parameters))


def _dtype_of(declared: Declared) -> torch.dtype | None:
    dtype = _DTYPES.get((declared.kind, declared.bytes))
    return None if declared.is_pointer and dtype is torch.uint8 else dtype


def listed(named: Named) -> tuple[str | int, ...]:
    return tuple(named) if isinstance(named, Iterable) and not isinstance(named, str) else (named,)


def places_of(
    option: str, named: Named, allowed: Mapping[int, str | int], kernel: str, kind: str = "tensor"
) -> set[int]:
    """The positions of what an option lists. It may list only the `allowed`, each a `kind`."""
    places = {key: place for place, name in allowed.items() for key in (place, name)}
    found = set()
    for each in listed(named):
        if isinstance(each, bool) or not isinstance(each, str | int) or each not in places:
            raise BadKernel(
                f"{option} has {each!r}, which is no {kind} of {kernel}. Give a list of names, "
                f"or of positions from 0. Its {kind}s are: {list(allowed.values())}."
            )
        found.add(places[each])
    return found
