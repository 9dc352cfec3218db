"""Runs a step under torch_npu's profiler, first with torch_npu alone and then with this package."""

import csv
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch_npu

import torch_npu_inductor
from torch_npu_inductor import installation, patches, settings
from torch_npu_inductor.comparison.kernel_details import Row, gaps_us, kernel_times, untuned_matmuls
from torch_npu_inductor.comparison.result import Comparison
from torch_npu_inductor.compat import profiler
from torch_npu_inductor.compat.baseline import able_to_compile
from torch_npu_inductor.errors import BadSetting, Error

# The first call compiles, the second captures a graph, and the third replays it.
_WARM_UP_STEPS = 3
_ATTEMPTS = 3
_OUTPUT = "*/ASCEND_PROFILER_OUTPUT"


class CannotCompare(Error, RuntimeError):
    """The step gave no steady time to compare."""


def compare(step: Callable[[], object], *, steps: int = 3) -> Comparison:
    """Times `step()` on the device without this package and with it, by the settings in force.

    Each run calls it three times to warm up, and takes the mean of `steps` more calls. Whatever
    is under `torch.compile` is compiled again for each run.
    """
    if not callable(step):
        raise BadSetting(
            f"compare() needs a function of no arguments, not a {type(step).__name__}. "
            "Write compare(lambda: model(x))."
        )
    if type(steps) is not int or steps < 1:
        raise BadSetting(f"steps is {steps!r}. Give a whole number, 1 or more.")
    chosen, was_enabled = vars(settings.current()), patches.is_enabled()
    try:
        torch_npu_inductor.disable()
        with able_to_compile():
            baseline, baseline_peak = profile(step, steps)
        _refuse_our_kernels(baseline)
        first = len(torch_npu_inductor.report())
        torch_npu_inductor.enable(**chosen)
        tuned, peak = profile(step, steps)
    finally:
        if was_enabled:
            torch_npu_inductor.enable(**chosen)
        else:
            torch_npu_inductor.disable()
    buckets = chosen["dynamic_m"] if chosen["eager"] else ()
    return Comparison(
        simulated=installation.is_simulated(),
        kernels=kernel_times(tuned, steps),
        baseline_kernels=kernel_times(baseline, steps),
        untuned=untuned_matmuls(tuned, steps, torch_npu_inductor.report()[first:], buckets),
        gaps_us=gaps_us(tuned, steps),
        baseline_gaps_us=gaps_us(baseline, steps),
        peak_bytes=peak,
        baseline_peak_bytes=baseline_peak,
    )


def _refuse_our_kernels(baseline: list[Row]) -> None:
    results = (part for each in torch_npu_inductor.report() for part in (each, *each.ranges))
    winners = {result.kernel for result in results if result.backend == "catlass"}
    # A card shows a kernel by its C++ symbol, which holds our namespace.
    if any(row["Name"] in winners or "npu_inductor" in row["Name"] for row in baseline):
        raise CannotCompare(
            "The step runs our kernels even when this package is disabled, as a graph that was "
            "captured with it does. Give compare() the step that the graph captured."
        )


def profile(step: Callable[[], object], steps: int) -> tuple[list[Row], int]:
    """The kernels of `steps` calls in which nothing was tuned, and the peak of memory.

    Tuning launches kernels too. The peak includes a graph's capture, as a replay allocates nothing.
    """
    step()
    gc.collect()  # Compiling leaves tensors in cycles.
    torch_npu.npu.reset_peak_memory_stats()
    for _ in range(_WARM_UP_STEPS - 2):
        step()
    for _ in range(_ATTEMPTS):
        rows, tuned_meanwhile = _profile_once(step, steps)
        if not tuned_meanwhile:
            break
    else:
        raise CannotCompare(
            "The step meets new matmuls at every call, so it has no steady time. "
            "Give it inputs of the same shapes each time."
        )
    if not rows:
        raise CannotCompare(
            "torch_npu's profiler saw no kernel. Check that the step computes on npu, "
            "and that the profiler printed no error above."
        )
    return rows, torch_npu.npu.max_memory_allocated()


def _profile_once(step: Callable[[], object], steps: int) -> tuple[list[Row], bool]:
    tools = torch_npu.profiler
    with tempfile.TemporaryDirectory(prefix="npu-inductor-profile-") as folder:
        with tools.profile(
            activities=[tools.ProfilerActivity.NPU],
            schedule=tools.schedule(wait=0, warmup=1, active=steps, repeat=1),
            on_trace_ready=profiler.able_to_parse()(tools.tensorboard_trace_handler(folder)),
            experimental_config=profiler.with_shapes(),
        ) as session:
            reported = []
            for _ in range(1 + steps):
                step()
                torch.accelerator.synchronize()
                reported.append(len(torch_npu_inductor.report()))
                session.step()
        if not any(Path(folder).glob(_OUTPUT)):
            raise CannotCompare(
                "torch_npu's profiler parsed nothing; its own messages above say why. Check that "
                "no other profiler is running, and that CANN's set_env.sh has been sourced."
            )
        rows: list[Row] = []
        for path in Path(folder).glob(f"{_OUTPUT}/kernel_details.csv"):
            with path.open(newline="", encoding="utf-8-sig") as file:
                rows += csv.DictReader(file)
    # Communication overlaps the kernels, and its time includes waiting for other ranks.
    kernels = [row for row in rows if row["Accelerator Core"] not in ("COMMUNICATION", "HCCL")]
    return kernels, reported[-1] > reported[0]
