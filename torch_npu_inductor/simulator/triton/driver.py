"""What Triton asks of a device. It imports no Triton."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch_npu

from torch_npu_inductor.simulator import control, runtime


class Driver:
    """Stands where triton-ascend's driver would be, and answers by the same names."""

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=_properties)

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_device(self) -> int:
        return int(torch_npu.npu.current_device())

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", self.get_current_device())

    def get_current_target(self) -> Any:
        return SimpleNamespace(backend="npu", arch=runtime.chip().name, warp_size=0)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _milliseconds

    def get_device_interface(self) -> Any:
        return torch_npu.npu

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        """Writing twice the L2's size leaves nothing else in it."""
        device = self.get_active_torch_device()
        size = 2 * torch_npu.npu.get_device_properties(device).L2_cache_size
        return torch.empty(size // torch.int32.itemsize, dtype=torch.int32, device=device)

    def clear_cache(self, cache: torch.Tensor) -> None:
        with control.results_unused():  # It takes its simulated time, and none of the host's.
            cache.zero_()


def _properties(device: int) -> dict[str, int]:
    chip = runtime.chip()
    return {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


def _milliseconds(launch: Callable[[], Any], quantiles: Sequence[float]) -> list[float]:
    """For `triton.autotune`. Simulated times do not vary, so one run gives every quantile."""
    start, end = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    launch()
    end.record()
    return [start.elapsed_time(end)] * len(quantiles)
