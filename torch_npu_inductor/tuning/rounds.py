"""Searches one problem's space on the device."""

import contextlib
import dataclasses
import itertools
import logging
import math
import sys
import time
from collections.abc import Sequence

from torch_npu_inductor.device import masks
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.measure.benchmark import Benchmark, Isolation
from torch_npu_inductor.tuning.measurements import Measurements
from torch_npu_inductor.tuning.tunable import Tunable

log = logging.getLogger(__name__)


def measure(
    tunable: Tunable,
    first: Sequence[Choice],
    settings: Settings,
    isolation: Isolation | None,
    verify: bool,
) -> tuple[Measurements, bool]:
    """Races `first`, ATen leading, and its batches of choices. True if the result would last."""
    problem, manager = tunable.problem, tunable.manager
    masks.warn_of_dropped_devices(manager.count())
    log.info("Tuning %s", problem.label)
    deadline = time.monotonic() + (settings.time_budget_s or math.inf)
    trial = dataclasses.replace(tunable.trial(), warm_l2=settings.warm_l2, verify=verify)
    benchmark = Benchmark(trial, manager, isolation, tunable.policy)
    with contextlib.closing(benchmark), _progress_line(f"Tuning {problem.label}"):
        batches = tunable.batches(settings, benchmark.times_us)
        for batch in itertools.chain([next(batches, [])], batches):
            fresh = {each.name: each for each in (*first, *batch)}
            benchmark.round(list(fresh.values()))
            first = ()
            if time.monotonic() > deadline and any(
                x is not None for x in benchmark.times_us.values()
            ):
                break
        measurements = benchmark.measurements(tunable.fallback, tunable.offered)
    return tunable.concluded(measurements), benchmark.is_lasting


def _progress_line(text: str) -> contextlib.AbstractContextManager[object]:
    """On a terminal, unless the log is already being shown."""
    if not sys.stderr.isatty() or log.isEnabledFor(logging.INFO):
        return contextlib.nullcontext()
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner, console = Spinner("dots", Text(text)), Console(stderr=True)
    return Live(spinner, console=console, transient=True, redirect_stdout=False)
