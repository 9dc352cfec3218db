"""Searches one problem's space on the device."""

import contextlib
import itertools
import logging
import math
import sys
import time
from collections.abc import Iterator, Sequence

from catlass_templates import KernelConfig
from torch_npu_inductor.device import masks
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.measure.bench import Trial
from torch_npu_inductor.tuning.measure.benchmark import Benchmark, Isolation
from torch_npu_inductor.tuning.measurements import Measurements
from torch_npu_inductor.tuning.search import Search
from torch_npu_inductor.tuning.tunable import Tunable

log = logging.getLogger(__name__)
_LOADED_AT_ONCE = 16
_MOST_REJECTED = 8


def measure(
    tunable: Tunable,
    first: Sequence[Choice],
    settings: Settings,
    isolation: Isolation | None,
    verify: bool,
) -> tuple[Measurements, bool]:
    """Races `first`, ATen leading, and the templates' kernels. True if the result would last."""
    problem, manager = tunable.problem, tunable.manager
    masks.warn_of_dropped_devices(manager.count())
    log.info("Tuning %s", problem.label)
    deadline = time.monotonic() + (settings.time_budget_s or math.inf)
    benchmark = Benchmark(
        Trial(problem, settings.warm_l2, verify), manager, isolation, tunable.policy
    )
    with contextlib.closing(benchmark), _progress_line(f"Tuning {problem.label}"):
        batches = _batches(tunable, settings, benchmark)
        for batch in itertools.chain([next(batches, [])], batches):
            fresh = {each.name: each for each in (*first, *map(tunable.catlass, batch))}
            benchmark.round(list(fresh.values()))
            first = ()
            if time.monotonic() > deadline:
                break
        return benchmark.measurements(tunable.vendor, tunable.offered), benchmark.is_lasting


def _batches(
    tunable: Tunable, settings: Settings, benchmark: Benchmark
) -> Iterator[list[KernelConfig]]:
    configs = list(tunable.configs.values())
    if settings.exhaustive or not configs:
        for start in range(0, len(configs), _LOADED_AT_ONCE):
            yield configs[start : start + _LOADED_AT_ONCE]
        return
    search = Search(tunable.problem, tunable.manager.chip, configs, settings.max_candidates)
    while True:
        times_us = {name: us for name, us in benchmark.times_us.items() if name in tunable.configs}
        batch = search.next_batch(times_us)
        # Kernels share their code, so this many failures speak for the rest, which may each hang.
        if not batch or list(times_us.values()).count(None) >= _MOST_REJECTED:
            return
        yield batch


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
