"""A kernel gets only a tensor's address. This refuses tensors that it would then misread."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from catlass_templates.problem import Format
from torch_npu_inductor.compat import npu
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.workbench.parameters import Parameter

_NO_MEMORY = "Pass a plain tensor that holds its own values, outside torch.func's transforms."


class Memory(NamedTuple):
    """From a tensor's first element to its last."""

    parameter: Parameter
    tensor: Tensor
    address: int
    bytes: int


def memory_of(tensor: Tensor, parameter: Parameter) -> Memory:
    """Raises `BadArgument` unless the kernel would find the tensor's values there."""
    if tensor.device.type != "npu":
        raise parameter.refusal(f"a tensor on {tensor.device}", "Move it with .to('npu').")
    if parameter.dtype not in (None, tensor.dtype):
        fix = f"Convert it with .to({parameter.dtype})."
        raise parameter.refusal(f"a tensor of {tensor.dtype}", fix)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise parameter.refusal(f"a {type(tensor).__name__}", _NO_MEMORY)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise parameter.refusal("a sparse or nested tensor", _NO_MEMORY)
    if tensor.is_neg() or tensor.is_conj():
        fix = "Call .resolve_neg().resolve_conj() on it."
        raise parameter.refusal("a lazily negated or conjugated tensor", fix)
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        stored = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        raise parameter.refusal("a tensor with no memory", _NO_MEMORY) from None
    if tensor.numel() == 0:
        return Memory(parameter, tensor, address, 0)
    span = tensor.nbytes if tensor.is_contiguous() else _strided_span(tensor, parameter)
    if int(tensor.storage_offset()) * tensor.itemsize + span > stored:
        raise parameter.refusal("a tensor whose memory was freed or never allocated", _NO_MEMORY)
    _check_format(tensor, parameter)
    return Memory(parameter, tensor, address, stored if parameter.is_fractal else span)


def check_overlaps(memories: Sequence[Memory]) -> None:
    """As in torch, a written tensor may be another argument, but not overlap one in part."""
    for written in (each for each in memories if each.parameter.is_written):
        for other in memories:
            if other is not written and _overlap_in_part(written, other):
                raise written.parameter.refusal(
                    f"a tensor that overlaps {other.parameter.name}",
                    f"Clone one of them. {written.parameter.if_only_read}",
                )


def _check_format(tensor: Tensor, parameter: Parameter) -> None:
    found = format_of(tensor)
    if not parameter.is_fractal:
        if found is not Format.ND:
            raise parameter.refusal(
                f"a tensor in {found.value if found else 'a private format'}",
                "Cast it with torch_npu.npu_format_cast(x, 2). If the kernel takes FRACTAL_NZ, "
                f"give load_kernel fractal_nz=[{parameter.key!r}].",
            )
        return
    fix = "Pass all of what torch_npu.npu_format_cast(x, 29) gives."
    if found is not Format.FRACTAL_NZ:
        raise parameter.refusal(
            "a tensor in another format",
            f"{fix} Atlas A2 and A3 need torch.npu.config.allow_internal_format.",
        )
    whole = npu.whole_tensor(tensor)
    views = [(x.dtype, 0, x.shape, x.stride()) for x in (whole, whole.mT)]
    if (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()) not in views:
        raise parameter.refusal("a part or a reshape of a tensor in FRACTAL_NZ", fix)


def _strided_span(tensor: Tensor, parameter: Parameter) -> int:
    if not parameter.is_strided:
        raise parameter.refusal(
            f"a tensor that is not contiguous (its strides are {tensor.stride()})",
            "Call .contiguous() on it. If the kernel takes its strides, "
            f"give load_kernel strided=[{parameter.key!r}].",
        )
    last = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if parameter.is_written and size > 1 and step <= last:
            raise parameter.refusal(
                "a tensor whose elements may share memory, as an expanded one's do",
                f"Call .contiguous() on it. {parameter.if_only_read}",
            )
        last += (size - 1) * step
    return (last + 1) * tensor.itemsize


def _overlap_in_part(a: Memory, b: Memory) -> bool:
    if max(a.address, b.address) >= min(a.address + a.bytes, b.address + b.bytes):
        return False
    if a.bytes > a.tensor.nbytes or b.bytes > b.tensor.nbytes:
        return False  # One may lie in the other's gaps, as the halves of a matrix's rows do.
    in_order = a.tensor.is_contiguous() and b.tensor.is_contiguous()
    is_alike = in_order or a.tensor.stride() == b.tensor.stride()
    return not (is_alike and (a.address, a.bytes) == (b.address, b.bytes))
