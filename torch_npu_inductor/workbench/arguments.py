"""Checks Python values against a kernel's parameters, and packs them as it takes them."""

import ctypes
import numbers
import struct
from typing import cast

import torch
import torch_npu

from torch_npu_inductor.errors import Error

_DTYPES = {
    (b"F", 2): torch.float16,
    (b"F", 4): torch.float32,
    (b"F", 8): torch.float64,
    (b"B", 2): torch.bfloat16,
    (b"T", 1): torch.bool,
    **{(b"S", bits // 8): getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(b"U", bits // 8): getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_ADDRESS = struct.Struct("=Q")


class BadArgument(Error, TypeError):
    """A kernel cannot take these arguments. Nothing was launched."""


class Parameter(ctypes.Structure):
    """Mirrors csrc/workbench/export.h. A pointer tells of what it points to."""

    _fields_ = (
        ("kind", ctypes.c_char),
        ("is_pointer", ctypes.c_bool),
        ("is_const", ctypes.c_bool),
        ("bytes", ctypes.c_uint32),
    )

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a structure, and for GM_ADDR and `void*`, which take any tensor."""
        dtype = _DTYPES.get((self.kind, self.bytes))
        return None if self.is_pointer and dtype is torch.uint8 else dtype

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        if self.is_pointer:
            return f"tensor of {dtype}" if self.dtype else "tensor"
        return dtype if self.dtype else f"structure of {self.bytes} bytes"


class Argument(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("tensor_bytes", ctypes.c_uint64),
    )


def pack(value: object, parameter: Parameter, name: str, kernel: str) -> Argument:
    def refuse(what: str, fix: str) -> BadArgument:
        return BadArgument(f"{kernel} takes {name} as: {parameter}. It was given {what}. {fix}")

    what, dtype = f"a value of type {type(value).__name__}", parameter.dtype
    if parameter.is_pointer:
        if value is None:
            return Argument(bytes(_ADDRESS.size), name.encode(), 0)
        if not isinstance(value, torch.Tensor):
            raise refuse(what, "Pass a tensor, or None for a null pointer.")
        if value.device.type != "npu":
            raise refuse(f"a tensor on {value.device}", "Move it with .to('npu').")
        if dtype not in (None, value.dtype):
            raise refuse(f"a tensor of {value.dtype}", f"Convert it with .to({dtype}).")
        return Argument(_ADDRESS.pack(value.data_ptr()), name.encode(), _span_bytes(value))
    if dtype is None:
        if not isinstance(value, bytes | bytearray | ctypes.Structure):
            raise refuse(what, "Pass a ctypes.Structure, or bytes.")
        packed = bytes(value)
        if len(packed) != parameter.bytes:
            raise refuse(f"{len(packed)} bytes", "Make the two layouts agree.")
    elif dtype.is_floating_point:
        if not isinstance(value, numbers.Real):
            raise refuse(what, "Pass a Python number.")
        if torch.finfo(dtype).max < abs(cast(float, value)) < float("inf"):
            raise refuse(str(value), "That is out of its range.")
        number = torch.tensor([float(value)], dtype=dtype, device="cpu")
        packed = bytes(number.view(torch.uint8).tolist())
    else:
        if not isinstance(value, numbers.Integral):
            raise refuse(what, "Pass a Python integer.")
        least, most = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        if not least <= int(value) <= most:
            raise refuse(str(value), f"It must be from {least} to {most}.")
        packed = int(value).to_bytes(parameter.bytes, "little", signed=least < 0)
    # A kernel's library may read a pointer's worth of any argument.
    return Argument(packed.ljust(_ADDRESS.size, b"\0"), name.encode(), 0)


def _span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to its last."""
    if tensor.numel() == 0:
        return 0
    if torch_npu.get_npu_format(tensor) == torch_npu.Format.FRACTAL_NZ:
        return tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
