"""Puts the interpreter where triton-ascend's compiler would be."""

import importlib
from typing import Any

from torch_npu_inductor import installation
from torch_npu_inductor.compat import triton_backend
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.simulator.triton import libdevice
from torch_npu_inductor.simulator.triton.driver import Driver


def install() -> None:
    triton_backend.install(libdevice, Driver, _load_kernels)
    triton_backend.before_inductor_loads(_check_release)


def _check_release() -> None:
    if problem := installation.compile_problem():
        raise SetupError(f"The simulator cannot run this release's Inductor backend. {problem}")


def _load_kernels() -> Any:
    return importlib.import_module(f"{__package__}.kernels")
