"""Puts the interpreter where triton-ascend's compiler would be."""

import importlib

from torch_npu_inductor.compat import triton_backend
from torch_npu_inductor.simulator.triton import libdevice


def install() -> None:
    triton_backend.install(libdevice, lambda: importlib.import_module(f"{__package__}.kernels"))
