"""Builds, tunes and launches any Ascend C kernel from Python, on a card or on the simulator."""

from torch_npu_inductor.workbench.kernel import LoadedKernel, load_kernel
from torch_npu_inductor.workbench.parameters import BadArgument
from torch_npu_inductor.workbench.source import BadKernel
from torch_npu_inductor.workbench.tuned.kernel import TunedKernel, autotune
from torch_npu_inductor.workbench.tuned.tunable import NoConfig
from torch_npu_inductor.workbench.writes import BadWrite, NoDerivative

__all__ = [
    "BadArgument",
    "BadKernel",
    "BadWrite",
    "LoadedKernel",
    "NoConfig",
    "NoDerivative",
    "TunedKernel",
    "autotune",
    "load_kernel",
]
