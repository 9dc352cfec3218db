"""FRACTAL_NZ, the private layout in which weights can be kept for the cube units."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from catlass_templates.chips import ASCEND_950
from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.clock import operator_clock
from torch_npu_inductor.simulator.operands import Operand
from torch_npu_inductor.simulator.runtime import NotSimulated

ND, FRACTAL_NZ = 2, 29
_PLAIN_FORMATS = (0, 1, ND, 30)  # NCHW, NHWC, ND and NCDHW only name an ordinary layout.
_FRACTAL_ROWS = 16
_NAMES_OF_E4M3 = (24,), (292,)  # c10's number, and CANN's with torch_npu's offset.


@dataclass(slots=True)
class FractalOperand(Operand):
    """A view, as if of the plain matrices, of a storage in FRACTAL_NZ at `address`."""

    matrices: tuple[int, ...] = ()
    offset: int = 0

    def on_host(self) -> Tensor:
        """A plain copy."""
        return self._unpacked().as_strided(self.shape, self.strides, self.offset)

    def write(self, value: Tensor) -> None:
        plain = self._unpacked()
        plain.as_strided(self.shape, self.strides, self.offset).copy_(value)
        fractals = self._fractals()
        padded = fractals.new_zeros(fractals.shape).flatten(-2)
        padded[..., : plain.shape[-2], : plain.shape[-1]] = plain
        fractals.copy_(padded.view(fractals.shape))

    @property
    def storage_shape(self) -> tuple[int, ...]:
        """As CANN gives it: strips, fractals in a strip, and a fractal's rows and columns."""
        *batch, rows, columns = self.matrices
        width = 32 if self.dtype.itemsize == 1 else 16
        return *batch, -(-columns // width), -(-rows // _FRACTAL_ROWS), _FRACTAL_ROWS, width

    def _fractals(self) -> Tensor:
        """The storage as (..., row, strip, column): it holds one strip of columns after another."""
        *strips, fractals, rows, width = self.storage_shape
        shape = (*strips, fractals * rows, width)
        strides = torch.empty(shape, device="meta").stride()
        return Operand(self.address, self.dtype, shape, strides).on_host().transpose(-3, -2)

    def _unpacked(self) -> Tensor:
        rows, columns = self.matrices[-2:]
        plain = self._fractals().flatten(-2)[..., :rows, :columns]
        return plain.clone(memory_format=torch.contiguous_format)


def is_fractal(tensor: Tensor) -> bool:
    # Asking about a lazily conjugated or negated tensor would copy it first.
    lazy = tensor.is_conj() or tensor.is_neg()
    return not lazy and torch.ops.npu.get_npu_format.default(tensor) == FRACTAL_NZ


def operand(tensor: Tensor) -> Operand:
    """`tensor` for a task, whichever format it is in."""
    if not is_fractal(tensor):
        return Operand.of(tensor)
    whole = dispatcher.tensor_of_whole_storage(tensor.untyped_storage())
    address, matrices, offset = whole.data_ptr(), whole.shape, int(tensor.storage_offset())
    return FractalOperand(
        address, tensor.dtype, tensor.shape, tensor.stride(), matrices=matrices, offset=offset
    )


def check_copy(target: Tensor, source: Tensor) -> None:
    """On Ascend 950, torch_npu's `copy_` takes a private format only on its way to the host."""
    if not _is_950() or target.is_cpu or target.numel() == 0:
        return
    if is_fractal(target) or (not source.is_cpu and is_fractal(source)):
        raise RuntimeError(
            "copy_ to a device is not supported on Ascend950 for a tensor in an internal format. "
            "Copy in ND, and call torch_npu.npu_format_cast before or after."
        )


def _is_950() -> bool:
    return runtime.chip().arch == ASCEND_950


def _check_cast(tensor: Tensor) -> None:
    if _is_950() and not tensor.is_contiguous() and is_fractal(tensor):
        raise RuntimeError(
            "Ascend950 cannot cast or download a non-contiguous tensor in an internal format. "
            "Cast the whole tensor with torch_npu.npu_format_cast, and then take the view."
        )


def cast(tensor: Tensor, acl_format: int, *dtypes: Any) -> Tensor:
    """The kernel of `npu::_npu_format_cast`."""
    # A custom dtype sets a fractal's width. float8's is that of any byte.
    is_own = tensor.dtype == torch.float8_e4m3fn and dtypes[:1] in _NAMES_OF_E4M3 and _is_950()
    if any(each is not None for each in dtypes[is_own:]) or acl_format not in (
        *_PLAIN_FORMATS,
        FRACTAL_NZ,
    ):
        raise NotSimulated(
            f"Casting to format {acl_format}, or with a custom dtype, is not simulated. "
            "Use ND or FRACTAL_NZ, or run this on a card."
        )
    _check_cast(tensor)
    if acl_format == FRACTAL_NZ and tensor.dim() < 2:
        acl_format = ND
    # Unless internal formats are allowed, torch_npu warns and gives a plain tensor. Ascend 950
    # never allows them, and its cast does not ask.
    result = torch.ops.npu.unsafe_empty_with_format(
        tensor.shape,
        dtype=tensor.dtype,
        device=tensor.device,
        acl_format=acl_format,
        keep_format=acl_format != FRACTAL_NZ or _is_950(),
    )
    source, target = operand(tensor), operand(result)

    def body(run: tasks.Run) -> float:
        target.write(source.on_host())
        ranges = [(part.address, part.bytes) for part in (source, target)]
        return operator_clock.streaming_ns(run.device, ranges)

    tasks.launch("npu::npu_format_cast", tensor.device.index, body, call=(source, target))
    return result


def cast_in_place(tensor: Tensor, acl_format: int, **dtypes: Any) -> Tensor:
    """The kernel of `npu::npu_format_cast_.acl_format`."""
    if torch.ops.npu.get_npu_format(tensor) == acl_format:
        return tensor
    result = cast(tensor, acl_format, *(dtype for dtype in dtypes.values() if dtype is not None))
    return tensor.set_(result.untyped_storage(), 0, result.shape, result.stride())
