"""What a launch needs of torch_npu beyond its public interface."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch_npu
import torch_npu.version
from torch_npu import _C

current_device = _C._npu_getDeviceWithoutSet
# Both take a device's index. The first waits until the task queue has issued all that it holds.
drained_stream = _C._npu_getCurrentRawStream
current_stream = _C._npu_getCurrentRawStreamNoWait
matmul_settings = torch_npu.npu.matmul

FOLDER = Path(torch_npu.__file__).parent
INCLUDES = FOLDER / "include", FOLDER / "include/third_party/acl/inc"
# conda's torch keeps its headers and libraries in the environment's own folders.
_WHEEL = Path(torch.__file__).parent
TORCH_FOLDERS = [_WHEEL] if (_WHEEL / "include/ATen").is_dir() else [_WHEEL, Path(sys.base_prefix)]
CPP_STANDARD = "c++20" if torch.__version__ >= "2.12" else "c++17"
_RELAXED = 2  # ACL_MODEL_RI_CAPTURE_MODE_RELAXED
BUILDS = [f"{each.__version__} {each.git_version}" for each in (torch.version, torch_npu.version)]


@contextlib.contextmanager
def real_tensor() -> Iterator[tuple[torch.Tensor, int]]:
    """A plain tensor, whatever modes are on, and the address of its TensorImpl."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty(0, device="cpu")
        yield tensor, tensor._cdata


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Lets this thread copy to the host while another captures a graph in the global mode."""
    mode = ctypes.c_int(_RELAXED)
    has_changed = _exchange_capture_mode()(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if has_changed:
            _exchange_capture_mode()(ctypes.byref(mode))


@functools.cache
def _exchange_capture_mode() -> Any:
    return ctypes.CDLL("libascendcl.so").aclmdlRICaptureThreadExchangeMode


def has_attention_v3() -> bool:
    """Whether `scaled_dot_product_attention` takes that operator, whose seed is a tensor."""
    from torch_npu.op_plugin.meta._meta_registrations import _ASCEND950_SOC_VERSION

    return bool(_C._npu_get_soc_version() < _ASCEND950_SOC_VERSION)


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that its storage was made for, with the sizes that a private format goes by."""
    return _C._tensor_construct_from_storage(tensor.untyped_storage())
