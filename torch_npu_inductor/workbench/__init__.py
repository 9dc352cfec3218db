"""Builds and launches any Ascend C kernel from Python, on a card or on the simulator."""

from torch_npu_inductor.workbench.arguments import BadArgument
from torch_npu_inductor.workbench.kernel import LoadedKernel, load_kernel
from torch_npu_inductor.workbench.source import BadKernel

__all__ = ["BadArgument", "BadKernel", "LoadedKernel", "load_kernel"]
