"""Device time of a single launch."""

import math
from collections.abc import Callable

import torch

from torch_npu_inductor import settings
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.tuning.measure.race import race
from torch_npu_inductor.tuning.measure.turn import turn_on

WARM_UP_US = 2000.0
MOST_FLUSHES_AHEAD = 8


def flush_bytes(manager: DeviceManager) -> int:
    return 2 * manager.cache_bytes


class Stopwatch:
    """Times launches between two events on the device's current stream.

    A kernel can be shorter than the Python call that launches it, so an idle device would time the
    host. Each sample therefore waits behind a fill of twice the cache's size. That empties the
    cache, and keeps the device busy until the launch and both events are in its queue.
    """

    def __init__(self, manager: DeviceManager, warm_cache: bool = False) -> None:
        self._manager = manager
        self._warm_cache = warm_cache
        self._flushes_ahead = 1
        self._warmed_up = False
        words = flush_bytes(manager) // torch.int32.itemsize
        self._flush = torch.empty(words, dtype=torch.int32, device=manager.device)

    def sample(
        self, launch: Callable[[], object], reset: Callable[[], object] = lambda: None
    ) -> float:
        """Microseconds for one call of `launch`, which must have run before.

        `reset` comes ahead of each launch, and is not timed.
        """
        with self._manager.guard():
            if not self._warmed_up:
                self._warm_up()
            while True:
                reset()
                self._fill(self._flushes_ahead)
                if self._warm_cache:
                    launch()
                    reset()
                time_us, waited_for_host = self._time(launch)
                if not waited_for_host or self._flushes_ahead >= MOST_FLUSHES_AHEAD:
                    return time_us
                self._flushes_ahead *= 2

    def _time(self, launch: Callable[[], object]) -> tuple[float, bool]:
        start = self._manager.record_event()
        launch()
        end = self._manager.record_event()
        waited_for_host = self._manager.has_caught_up(start)
        end.synchronize()
        return start.elapsed_time(end) * 1e3, waited_for_host

    def _warm_up(self) -> None:
        """Keeps the device busy for a while, since an idle one may have lowered its clock."""
        flush_us, _ = self._time(self._fill)
        self._fill(math.ceil(WARM_UP_US / max(flush_us, 50.0)) - 1)
        self._warmed_up = True

    def _fill(self, times: int = 1) -> None:
        with self._manager.results_unused():
            for _ in range(times):
                self._flush.zero_()


def median_time_us(launch: Callable[[], object], device: torch.device | str | None = None) -> float:
    """The median device time of `launch`, measured as the tuner measures its candidates."""
    manager = DeviceManager(device)
    with manager.guard():
        launch()  # The first call may load or compile something.
        with turn_on(manager):
            stopwatch = Stopwatch(manager, settings.current().warm_l2)
            time_us = race([launch], stopwatch.sample).times_us[launch]
            del stopwatch  # Its memory is then no part of the peak.
    return time_us
