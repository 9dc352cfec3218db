"""The one place that talks to a device. It works for any accelerator of torch's, and the CPU."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from catlass_templates import Chip, chip_named
from torch_npu_inductor import installation, stand_in
from torch_npu_inductor.device import masks
from torch_npu_inductor.errors import Error

# Stands in for a last-level cache whose size torch does not report.
_ASSUMED_CACHE_BYTES = 32 << 20


class NoDevice(Error, RuntimeError):
    """The device asked for is not there."""


class DeviceMismatch(Error, ValueError):
    """The operands of one call are on different devices."""


def common_device(*tensors: torch.Tensor | None) -> torch.device:
    """The device that all of `tensors` are on. None stands for an absent operand."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) != 1:
        found = " and ".join(sorted(map(str, devices))) or "no device"
        raise DeviceMismatch(f"The operands are on {found}. Move them to one device with `.to()`.")
    return devices.pop()


class HostEvent:
    """An event for a device whose work is done when the call returns."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def elapsed_time(self, end: "HostEvent") -> float:
        return (end._seconds - self._seconds) * 1e3


class DeviceManager:
    """One device: `device` if given, else the accelerator's current one, else the CPU."""

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
        if isinstance(device, int):
            device = torch.device(accelerator.type, device)
        self.device = accelerator if device is None else torch.device(device)
        self.is_accelerator = self.device.type != "cpu"
        if not self.is_accelerator:
            return
        if self.device.type != accelerator.type:
            raise NoDevice(f"There is no {self.device}: this torch runs on {accelerator.type}.")
        count = self.count()
        if (self.device.index or 0) >= count:
            hints = masks.environment_problems(count) or [
                f"Visible devices are numbered from 0; check {masks.MASK_VARIABLE}."
            ]
            raise NoDevice(f"There is no {self.device}: {count} visible. {' '.join(hints)}")
        if self.device.index is None:
            self.device = self.current_device()

    def __repr__(self) -> str:
        return f"DeviceManager({str(self.device)!r})"

    def count(self) -> int:
        """How many devices of this kind are visible."""
        return torch.accelerator.device_count() if self.is_accelerator else 1

    def devices(self) -> list[torch.device]:
        """The visible devices of this kind."""
        if not self.is_accelerator:
            return [self.device]
        return [torch.device(self.device.type, index) for index in range(self.count())]

    def current_device(self) -> torch.device:
        """The calling thread's current device of this kind."""
        if not self.is_accelerator:
            return self.device
        return torch.device(self.device.type, torch.accelerator.current_device_index())

    def guard(self) -> AbstractContextManager[object]:
        """Makes this device current, and restores the caller's on the way out."""
        if not self.is_accelerator:
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self.device.index)

    def results_unused(self) -> AbstractContextManager[object]:
        """Says that no one reads what this thread launches inside it. A card ignores that."""
        return stand_in.current.results_unused() if self.simulated else contextlib.nullcontext()

    def results_needed(self) -> AbstractContextManager[object]:
        """Has the work inside it computed, even where the simulator was told only to time work."""
        return stand_in.current.results_needed() if self.simulated else contextlib.nullcontext()

    def findings(self) -> AbstractContextManager[list[str]]:
        """Once it ends, the list has what the simulator's checks found in the kernels inside it."""
        return stand_in.current.findings() if self.simulated else contextlib.nullcontext([])

    def outside_captures(self) -> AbstractContextManager[object]:
        """Frees this thread from what other threads' graph captures forbid."""
        if self.device.type != "npu":
            return contextlib.nullcontext()
        from torch_npu_inductor.compat import npu

        return npu.relaxed_capture_mode()

    def wait_for_stream(self) -> None:
        """Waits for the current stream's work, and for no other."""
        if self.is_accelerator:
            with self.guard():
                self._module.current_stream(self.device).synchronize()

    def synchronize(self) -> None:
        if self.is_accelerator:
            torch.accelerator.synchronize(self.device)

    def stream(self) -> torch.Stream:
        """A new stream on this device."""
        return torch.Stream(self.device)

    def current_stream(self) -> torch.Stream:
        if not self.is_accelerator:
            return self.stream()
        return torch.accelerator.current_stream(self.device)

    def record_event(self) -> Any:
        """A timing event, recorded on this device's current stream."""
        if not self.is_accelerator:
            host_event = HostEvent()
            host_event.record()
            return host_event
        event = torch.Event(self.device, enable_timing=True)
        event.record(self.current_stream())
        return event

    def has_caught_up(self, event: Any) -> bool:
        """Whether the device had passed `event` by the time it was handed all later work.

        If so, it may have stood idle in between. The CPU is never ahead of itself.
        """
        if not self.is_accelerator:
            return False
        # Asking for the handle makes torch_npu hand over the launches that it has queued.
        getattr(self._module.current_stream(self.device), "npu_stream", None)
        return bool(event.query())

    def is_capturing(self) -> bool:
        """Whether the current stream records a graph, so that nothing may wait for the device."""
        if not self.is_accelerator:
            return False
        with self.guard():
            return bool(self._module.is_current_stream_capturing())

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a host tensor on this device, ordered on its current stream."""
        with self.guard():
            return tensor.to(self.device, non_blocking=True, copy=True)

    def empty_cache(self) -> None:
        """Hands the allocator's unused blocks back to the device. It waits for all streams."""
        if self.is_accelerator:
            with self.guard():
                self._module.empty_cache()

    @contextlib.contextmanager
    def keeping_peak(self) -> Iterator[None]:
        """Leaves what is freed again inside it out of the allocator's peak.

        vLLM gives its key-value cache the memory that the peak of a trial run leaves.
        """
        peak = self._module.max_memory_allocated(self.device) if self.is_accelerator else 0
        yield
        if not self.is_accelerator or self._module.max_memory_allocated(self.device) <= peak:
            return
        # A peak can only be reset to the present use, so use as much as before for a moment.
        missing = max(peak - self.memory_allocated(), 0)
        with contextlib.suppress(torch.OutOfMemoryError):  # Too high a peak is the safe one.
            filler = torch.empty(missing, dtype=torch.uint8, device=self.device)
            self._module.reset_peak_memory_stats(self.device)
            del filler

    def memory_allocated(self) -> int:
        """Bytes held by live tensors. torch keeps no such count for the CPU, which gives 0."""
        return self._module.memory_allocated(self.device) if self.is_accelerator else 0

    def memory_reserved(self) -> int:
        """Bytes held by the allocator, in use or not. 0 for the CPU."""
        return self._module.memory_reserved(self.device) if self.is_accelerator else 0

    def memory_available(self) -> int:
        """Bytes that new tensors could have: the free ones, and the allocator's unused ones."""
        return self.memory_info()[0] + self.memory_reserved() - self.memory_allocated()

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""
        if self.is_accelerator:
            return self._module.mem_get_info(self.device)
        page = os.sysconf("SC_PAGE_SIZE")
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page

    @property
    def name(self) -> str:
        """The model of the device; on Ascend, the SoC name."""
        return self._properties().name if self.is_accelerator else self.device.type

    @property
    def chip(self) -> Chip:
        """The Ascend SoC, with the cube cores that this process may use.

        Raises `UnknownChip` for any other device.
        """
        chip = chip_named(self.name)
        with self.guard():  # NPU_DEVICE_LIMIT takes effect when a device is first made current.
            limit = self._module.get_device_limit(self.device.index)
        cores = (
            self._properties().cube_core_num,
            limit["cube_core_num"],
            limit["vector_core_num"] // 2,
        )
        return dataclasses.replace(chip, cube_cores=max(1, min(cores)))

    @property
    def cache_bytes(self) -> int:
        """The size of the last-level cache."""
        reported = getattr(self._properties(), "L2_cache_size", 0) if self.is_accelerator else 0
        return reported or _ASSUMED_CACHE_BYTES

    @property
    def simulated(self) -> bool:
        """Whether times from this device must be labelled simulated."""
        return self.is_accelerator and installation.is_simulated()

    @property
    def _module(self) -> Any:
        """`torch.npu`. Under torch_npu 2.10, `torch.accelerator` knows nothing of its memory."""
        return torch.get_device_module(self.device)

    def _properties(self) -> Any:
        return self._module.get_device_properties(self.device)
