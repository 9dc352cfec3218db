"""What torch_npu's profiler keeps private: its options, and where it calls CANN."""

import contextlib
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch_npu
from torch_npu.profiler import profiler_interface
from torch_npu.profiler.analysis._npu_profiler import NpuProfiler
from torch_npu.profiler.analysis.prof_common_func._constant import Constant


class Collector(Protocol):
    def start(self) -> None: ...
    def begin_step(self, number: int | None) -> None: ...
    def stop(self, folder: Path) -> None: ...
    def analyse(self, folder: Path, trace: Path | None) -> None: ...


def with_shapes() -> Any:
    """The `experimental_config` of the lowest level that lists operands, with no counters."""
    profiler = torch_npu.profiler
    return profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1, aic_metrics=profiler.AiCMetrics.AiCoreNone
    )


@contextlib.contextmanager
def able_to_parse() -> Iterator[None]:
    """torch_npu parses nothing in a daemon process, and leaves the start method set to `fork`.

    A daemon may have no children, lest they outlive it. The parser's have ended when it returns.
    """
    process, method = multiprocessing.current_process(), multiprocessing.get_start_method(True)
    is_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = is_daemon
        multiprocessing.set_start_method(method, force=True)


def replace_cann(collector: Collector) -> None:
    """Has `collector` do the work of CANN's libmsprofiler.so and of the msprof program."""
    interface, profile = profiler_interface._ProfInterface, torch_npu.profiler.profile
    start_profile, next_step = profile.start, profile.step

    def on_device(self: Any) -> bool:
        return self._is_env_valid and torch_npu.profiler.ProfilerActivity.NPU in self.activities

    def start_trace(self: Any) -> None:
        if on_device(self):
            collector.start()

    def stop_trace(self: Any) -> None:
        if on_device(self):
            torch_npu.npu.synchronize()
            collector.stop(Path(self.prof_path))

    def start(self: Any) -> None:
        collector.begin_step(self.step_num if self.record_steps else None)
        start_profile(self)

    def step(self: Any) -> None:
        collector.begin_step(self.step_num + 1 if self.record_steps else None)
        next_step(self)

    def analyse(
        folder: str, kind: str = Constant.TENSORBOARD_TRACE_HANDLER, path: str = "", **_: Any
    ) -> None:
        if kind not in (Constant.TENSORBOARD_TRACE_HANDLER, Constant.EXPORT_CHROME_TRACE):
            raise NotImplementedError("Stacks and memory are not simulated. Profile on a card.")
        if multiprocessing.current_process().daemon:
            print("As on a card, a daemon process parses no profile.", file=sys.stderr)
            return
        multiprocessing.set_start_method("fork", force=True)  # As torch_npu's own does.
        collector.analyse(Path(folder), Path(path) if path else None)

    for name in ("_init_profiler", "_warmup_profiler", "_finalize_profiler"):
        setattr(profiler_interface, name, lambda *args: None)
    interface.start_trace, interface.stop_trace = start_trace, stop_trace
    profile.start, profile.step = start, step
    NpuProfiler.analyse = staticmethod(analyse)
