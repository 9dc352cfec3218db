"""torch_npu's storage formats. A tensor's sizes and strides do not show which one it is in."""

import contextlib

import torch
from torch import Tensor

from catlass_templates.problem import Format
from torch_npu_inductor.compat import formats as npu
from torch_npu_inductor.errors import Error

_ND, _FRACTAL_NZ = 2, 29
# Under NCHW, NHWC, ND and NCDHW, storage is laid out as its strides say.
_FORMATS = {**dict.fromkeys((0, 1, _ND, 30), Format.ND), _FRACTAL_NZ: Format.FRACTAL_NZ}


class CannotWrite(Error, RuntimeError):
    """A tensor's format is not one that a cast gives back."""


def format_of(tensor: Tensor) -> Format | None:
    """None for a private format other than FRACTAL_NZ."""
    return Format.ND if tensor.is_cpu else _FORMATS.get(npu.acl_format_of(tensor))


def in_fractals(tensor: Tensor) -> Tensor:
    """A copy in FRACTAL_NZ, whether or not the user has allowed private formats."""
    return _cast(tensor, _FRACTAL_NZ)


def in_plain_format(tensor: Tensor) -> Tensor:
    """`tensor` if its storage is as its strides say, else a copy of which that is true."""
    if format_of(tensor) is Format.ND:
        return tensor
    whole = torch.ops.npu.npu_format_cast(npu.whole_tensor(tensor.untyped_storage()), _ND)
    return (
        whole.view(-1)
        .view(tensor.dtype)
        .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    )


def written_back(tensor: Tensor, plain: Tensor) -> Tensor:
    """`tensor`, at the same address, with the values of `plain`, such as its `in_plain_format`.

    On Ascend 950 `copy_` takes no private format, so this casts, and then copies the bytes.
    """
    if plain is tensor:
        return tensor
    whole = npu.whole_tensor(tensor.untyped_storage())
    if _geometry(tensor) == _geometry(whole) == _geometry(plain):
        values = plain
    else:
        values = in_plain_format(whole)
        values.as_strided(*_geometry(tensor)).copy_(plain)
    cast = _cast(values, npu.acl_format_of(whole))
    if _storage_layout(cast) != _storage_layout(whole):
        raise CannotWrite(
            "A tensor whose private format has a custom dtype cannot be updated in place. "
            "Update it in ND, and then call torch_npu.npu_format_cast."
        )
    torch.ops.npu.copy_memory_(whole, cast, True)
    return tensor


def _cast(tensor: Tensor, acl_format: int) -> Tensor:
    # Ascend 950 casts without leave, and warns of any attempt to give it.
    is_950 = torch.get_device_module("npu").get_device_name(tensor.device).startswith("Ascend950")
    with contextlib.nullcontext() if is_950 else npu.internal_formats_allowed():
        return torch.ops.npu.npu_format_cast(tensor, acl_format)


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _storage_layout(tensor: Tensor) -> tuple[int, int]:
    return npu.acl_format_of(tensor), torch.ops.npu.get_storage_size(tensor)
