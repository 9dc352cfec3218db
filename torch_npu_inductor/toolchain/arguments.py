"""Packs the structures of csrc/kernels/launch.h."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from catlass_templates.dtypes import DType
from catlass_templates.template import MAX_PARAMETERS
from catlass_templates.tiling import round_up
from torch_npu_inductor.compat import npu
from torch_npu_inductor.errors import Error

MAX_EXTRAS = 14
_MOST_GIVEN_EXTRAS = 12  # The built-in kernel uses the others itself.
_OPERAND = struct.Struct("8q")
# Four operands, the rest of `Matmul`, and the rest of `Call`. Short byte strings end in zeros.
CALL = struct.Struct(f"32q qq ff II {4 * MAX_PARAMETERS}s {MAX_EXTRAS * _OPERAND.size}s 8x QQiI")
WORKSPACE_OFFSET = 4 * _OPERAND.size
_EXTRAS_OFFSET = CALL.size - struct.calcsize("8x QQiI") - MAX_EXTRAS * _OPERAND.size
# Of the addresses of `out`, `a`, `b`, `bias` and the extras.
ADDRESS_OFFSETS = (
    *(i * _OPERAND.size for i in range(4)),
    *(_EXTRAS_OFFSET + i * _OPERAND.size for i in range(MAX_EXTRAS)),
)

_ABSENT = (0,) * 8
# An operand's `dtype` and `element_bytes`, which share a word with its `panel`.
_TYPE_WORDS = {getattr(torch, each.value): each.abi_code | each.itemsize << 16 for each in DType}
_SCALE_PAIR = DType.FLOAT8_E8M0FNU.abi_code | 2 << 16
_TYPE_WORDS |= dict.fromkeys((torch.float8_e8m0fnu, torch.uint8), _SCALE_PAIR)
# The aclFormat values under which storage is laid out as its strides say: NCHW, NHWC, ND, NCDHW.
_PLAIN_FORMATS = frozenset((0, 1, 2, 30))
_FRACTAL_NZ = 29
_PANEL_BYTES = 32


class Unusable(Error):
    """No kernel can take this tensor."""


def pack_parameters(parameters: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(parameters)}I", *parameters)


def operands(index: int, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    if index < 0:
        raise Unusable(f"they are on {out.device}")
    if out.dim() < 2 or a.dim() < 2 or b.dim() < 2:
        raise Unusable("out, a and b must have 2 or 3 axes")
    return _fields(index, out) + _fields(index, a) + _fields(index, b, True) + _fields(index, bias)


def extras(index: int, tensors: Sequence[Tensor | None]) -> bytes:
    if len(tensors) > _MOST_GIVEN_EXTRAS:
        raise Unusable(f"there are more than {_MOST_GIVEN_EXTRAS} extras")
    return b"".join([_OPERAND.pack(*_fields(index, tensor, True)) for tensor in tensors])


def workspace(index: int, tensor: Tensor) -> tuple[int, int]:
    if tensor.get_device() != index or not tensor.is_contiguous():
        raise Unusable("the workspace is not contiguous device memory")
    return tensor.data_ptr(), tensor.nbytes


def _fields(index: int, tensor: Tensor | None, may_be_weight: bool = False) -> tuple[int, ...]:
    """An `Operand`, for a tensor on device `index`."""
    if tensor is None:
        return _ABSENT
    if tensor.get_device() != index:
        raise Unusable(f"one is on {tensor.device}")
    if (word := _TYPE_WORDS.get(tensor.dtype)) is None:
        raise Unusable(f"no kernel takes {tensor.dtype}")
    if (acl_format := _format_getter()(tensor)) not in _PLAIN_FORMATS:
        if acl_format != _FRACTAL_NZ or not may_be_weight:
            raise Unusable("one is in a private format, and only weights may be in FRACTAL_NZ")
        return _fractal_fields(tensor, word)
    shape, strides = tuple(tensor.shape), tensor.stride()
    if word == _SCALE_PAIR:
        is_odd = any(step % 2 for step in strides[:-1])
        if is_odd or (shape[-1:], strides[-1:]) != ((2,), (1,)):
            raise Unusable(f"no kernel takes {tensor.dtype}, but for MXFP8's scales in pairs")
        shape, strides = shape[:-1], tuple(step // 2 for step in strides[:-1])
    if len(strides) == 2:
        rows, columns = shape
        return (tensor.data_ptr(), word, 1, rows, columns, 0, strides[0], strides[1])
    missing = 3 - len(strides)
    if missing < 0:
        raise Unusable(f"one has {len(strides)} axes")
    return (tensor.data_ptr(), word, *(1,) * missing, *shape, *(0,) * missing, *strides)


def _fractal_fields(tensor: Tensor, word: int) -> tuple[int, ...]:
    """The tensor's sizes and strides are those of a view of the plain matrices it was cast from."""
    whole = npu.whole_tensor(tensor)
    if tensor.element_size() > 2 or not 2 <= whole.dim() <= 3:
        raise Unusable("b is in FRACTAL_NZ, but is not 8-bit or 16-bit matrices")
    panel = _PANEL_BYTES // tensor.element_size()
    view = tensor.storage_offset(), tensor.shape, tensor.stride()
    if view == (0, whole.shape, whole.stride()):
        strides = panel, 1
    elif view == (0, whole.mT.shape, whole.mT.stride()):
        strides = 1, panel
    else:
        raise Unusable("b is only a part or a reshape of a tensor in FRACTAL_NZ")
    *batch, rows, columns = tensor.shape
    matrix = round_up(whole.shape[-2]) * round_up(whole.shape[-1], panel)
    sizes = *(batch or (1,)), rows, columns
    return (tensor.data_ptr(), word | panel << 32, *sizes, matrix, *strides)


@functools.cache
def _format_getter() -> Callable[[Tensor], int]:
    return torch.ops.npu.get_npu_format.default
