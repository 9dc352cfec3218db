"""torch_npu's storage formats. A tensor's sizes and strides do not show which one it is in."""

import torch
from torch import Tensor

from catlass_templates.problem import Format
from torch_npu_inductor.compat import formats as npu

_ND, _FRACTAL_NZ = 2, 29
# Under NCHW, NHWC, ND and NCDHW, storage is laid out as its strides say.
_FORMATS = {**dict.fromkeys((0, 1, _ND, 30), Format.ND), _FRACTAL_NZ: Format.FRACTAL_NZ}


def format_of(tensor: Tensor) -> Format | None:
    """None for a private format other than FRACTAL_NZ."""
    return Format.ND if tensor.is_cpu else _FORMATS.get(npu.acl_format_of(tensor))


def in_fractals(tensor: Tensor) -> Tensor:
    """A copy in FRACTAL_NZ, whether or not the user has allowed private formats."""
    with npu.internal_formats_allowed():
        return torch.ops.npu.npu_format_cast(tensor, _FRACTAL_NZ)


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
    """`tensor`, with all that was written to `plain`, its `in_plain_format`."""
    return tensor if plain is tensor else tensor.copy_(plain)
