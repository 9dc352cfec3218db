"""Builds kernels with bisheng for a card, or the host compiler for the simulator, and runs them."""

from torch_npu_inductor.toolchain.builders import Builders
from torch_npu_inductor.toolchain.building import (
    build,
    build_all,
    compiler,
    has_cann,
    identity,
    prepare_to_load,
    runtime_version,
)
from torch_npu_inductor.toolchain.deployment import binary_key, kept_binary
from torch_npu_inductor.toolchain.headers import catlass_include
from torch_npu_inductor.toolchain.kernel import Kernel, KernelRefused
from torch_npu_inductor.toolchain.library import LaunchError

__all__ = [
    "Builders",
    "Kernel",
    "KernelRefused",
    "LaunchError",
    "binary_key",
    "build",
    "build_all",
    "catlass_include",
    "compiler",
    "has_cann",
    "identity",
    "kept_binary",
    "prepare_to_load",
    "runtime_version",
]
