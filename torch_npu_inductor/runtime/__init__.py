"""What runs once a matmul has been tuned: its `Plan`, and the launch of it."""

from torch_npu_inductor.runtime.launcher import Launcher
from torch_npu_inductor.runtime.plan import Binary, Plan

__all__ = ["Binary", "Launcher", "Plan"]
