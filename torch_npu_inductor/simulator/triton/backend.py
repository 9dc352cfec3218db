"""Puts the interpreter where triton-ascend's compiler would be."""

import importlib
from typing import Any

from torch_npu_inductor.compat import triton_backend
from torch_npu_inductor.simulator.triton import libdevice
from torch_npu_inductor.simulator.triton.driver import Driver


def install() -> None:
    triton_backend.install(libdevice, Driver, _load_kernels)


def _load_kernels() -> Any:
    return importlib.import_module(f"{__package__}.kernels")
