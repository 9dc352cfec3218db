"""What starting a kernel costs. One rule serves ours, the vendor's and Triton's."""

from typing import Any, NamedTuple

from catlass_templates import Chip
from torch_npu_inductor.simulator.clock import fitted

GAP_NS = 1000
"""From the end of a task to the start of one that was waiting. Events around both see it; a
profiler's durations do not. It is the median such wait in a profile of MindStudio Insight's."""


class Launch(NamedTuple):
    """`NpuSimLaunchCost` in npu_sim.h, through which the kernels' clock gets these figures."""

    fixed_ns: float
    cube_core_ns: float
    vector_core_ns: float
    mixed_ns: float
    """More for a kernel that starts both kinds of core."""

    def time_ns(self, cube_cores: Any, vector_cores: Any) -> Any:
        cores_ns = cube_cores * self.cube_core_ns + vector_cores * self.vector_core_ns
        return self.fixed_ns + cores_ns + (cube_cores * vector_cores > 0) * self.mixed_ns


class TaskTime(float):
    """A task's nanoseconds, with the cores that it started, which a profile shows."""

    cube_cores: int
    vector_cores: int

    def __new__(cls, time_ns: float, cube_cores: int, vector_cores: int) -> "TaskTime":
        time = super().__new__(cls, time_ns)
        time.cube_cores, time.vector_cores = cube_cores, vector_cores
        return time


def launch_on(chip: Chip) -> Launch:
    return Launch(**fitted.LAUNCH[chip.arch.number])
