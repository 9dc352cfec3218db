"""What a launch needs of torch_npu beyond its public interface."""

import ctypes
import functools

import torch
import torch_npu
from torch_npu import _C

current_device = _C._npu_getDeviceWithoutSet
# Both take a device's index. The first waits until the task queue has issued all that it holds.
drained_stream = _C._npu_getCurrentRawStream
current_stream = _C._npu_getCurrentRawStreamNoWait
matmul_settings = torch_npu.npu.matmul


@functools.cache
def library() -> ctypes.CDLL:
    """It finds the symbols of torch and of torch_npu."""
    return ctypes.CDLL(_C.__file__)


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that its storage was made for, with the sizes that a private format goes by."""
    return _C._tensor_construct_from_storage(tensor.untyped_storage())
