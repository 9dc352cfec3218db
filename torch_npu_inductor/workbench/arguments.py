"""Checks Python values against a kernel's parameters, and packs them as it takes them."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from catlass_templates.tiling import round_up
from torch_npu_inductor.toolchain.library import Addresses, lasting
from torch_npu_inductor.workbench.parameters import Parameter
from torch_npu_inductor.workbench.tensors import Memory, memory_of

# These two mirror csrc/workbench/export.h.
CALL, _ARGUMENT = struct.Struct("=QIi"), struct.Struct("=QQII")
_ADDRESS = struct.Struct("=Q")
_FLOATS = {torch.float32: struct.Struct("=f"), torch.float64: struct.Struct("=d")}


class Packed(NamedTuple):
    """What follows `CALL`, and the memory of each tensor in it."""

    arguments: bytes
    addresses: Addresses
    memories: list[Memory]


def pack(values: Sequence[object], parameters: Sequence[Parameter]) -> Packed:
    table, data, memories = b"", b"", dict[int, Memory]()
    for value, parameter in zip(values, parameters, strict=True):
        parameter.check_type(value)
        span, offset = 0, CALL.size + len(parameters) * _ARGUMENT.size + len(data)
        if not parameter.is_pointer:
            packed = _by_value(value, parameter)
        elif isinstance(value, torch.Tensor):
            memory = memories[offset] = memory_of(value, parameter)
            packed, span = _ADDRESS.pack(memory.address), memory.bytes
        else:
            packed = _ADDRESS.pack(0)
        table += _ARGUMENT.pack(lasting(parameter.name), span, offset, parameter.is_written)
        # A kernel's library may read a pointer's worth of any argument.
        data += packed.ljust(round_up(len(packed), _ADDRESS.size), b"\0")
    written = [offset for offset, memory in memories.items() if memory.parameter.is_written]
    offsets = [*written, *(offset for offset in memories if offset not in written)]
    addresses = Addresses(offsets, [*map([*memories].index, offsets)], len(written))
    return Packed(table + data, addresses, [*memories.values()])


def _by_value(value: Any, parameter: Parameter) -> bytes:
    dtype, refuse = parameter.dtype, parameter.refusal
    if dtype is None:
        packed = bytes(value)
        if len(packed) != parameter.bytes:
            raise refuse(f"{len(packed)} bytes", "Make the two layouts agree.")
    elif dtype.is_floating_point:
        if torch.finfo(dtype).max < abs(value) < float("inf"):
            raise refuse(str(value), "That is out of its range.")
        if dtype in _FLOATS:
            packed = _FLOATS[dtype].pack(value)
        else:
            number = torch.tensor([float(value)], dtype=dtype, device="cpu")
            packed = bytes(number.view(torch.uint8).tolist())
    else:
        least, most = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        if not least <= int(value) <= most:
            raise refuse(str(value), f"It must be from {least} to {most}.")
        packed = int(value).to_bytes(parameter.bytes, "little", signed=least < 0)
    return packed
