"""Our measuring, in the shapes that Inductor's autotuner expects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_npu_inductor.compat.config import config
from torch_npu_inductor.device import DeviceManager, common_device
from torch_npu_inductor.device.masks import physical_ids
from torch_npu_inductor.tuning.measure.stopwatch import median_time_us


class NPUDeviceBenchmarkMixin:
    """Takes the place of `GPUDeviceBenchmarkMixin` on Inductor's benchmark requests."""

    def do_bench(
        self,
        fn: Callable[[], object],
        *input_tensors: torch.Tensor | None,
        out: torch.Tensor | None = None,
        output_tensor: torch.Tensor | None = None,
    ) -> float:
        """Median milliseconds of `fn` on the tensors' device. torch_npu says `output_tensor`."""
        tensors = [t for t in (*input_tensors, out, output_tensor) if isinstance(t, torch.Tensor)]
        # Operators may take scalars and lengths from the host beside their device operands.
        operands = [tensor for tensor in tensors if not tensor.is_cpu] or tensors
        return median_time_us(fn, common_device(*operands) if operands else None) / 1e3

    def benchmark(self, *input_tensors: torch.Tensor, out: torch.Tensor | None = None) -> float:
        if out is None and DeviceManager().count() == 1:
            # A masked worker's only device is number 0, whatever the parent calls it.
            move_request(self, DeviceManager().device)
        return super().benchmark(*input_tensors, out=out)  # type: ignore[misc]


def move_request(request: Any, device: torch.device) -> None:
    """Makes a benchmark request use `device` in place of any other of its kind."""

    def moved(meta: Any) -> Any:
        return dataclasses.replace(meta, device=device) if meta.device.type == device.type else meta

    request.input_tensor_meta = [moved(meta) for meta in request.input_tensor_meta]
    if request.output_tensor_meta:
        request.output_tensor_meta = moved(request.output_tensor_meta)


def benchmark_on_current_device(_: object, launch: Callable[[], object], **_budget: Any) -> float:
    """Inductor's benchmarker for `npu`. It stops when the median is known, not after a set time."""
    return median_time_us(launch) / 1e3


def worker_devices() -> Sequence[int | None]:
    """The physical device for each of Inductor's own tuning workers; None leaves one unmasked."""
    if not config.autotune_multi_device:
        return [None]
    return physical_ids(DeviceManager().count())
