"""Tuning results as a table, and progress while they are found."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table

from torch_npu_inductor.results import TuningResult

_PIPED_WIDTH = 160


def wide_console() -> Console:
    """Standard output. In a pipe or a log, rows stay on one line."""
    # Not `Console.is_terminal`, which FORCE_COLOR turns on in a log too.
    return Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def shape_of(result: TuningResult) -> str:
    batch = f"{result.batch} of " if result.batch > 1 else ""
    return f"{batch}{result.m}×{result.n}×{result.k}"


def microseconds(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us:.1f}"


def print_results(results: Sequence[TuningResult]) -> None:
    """Each matmul, its winner, and the winner's time beside ATen's."""
    unit = "simulated µs" if any(result.simulated for result in results) else "µs"
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("#", justify="right")
    for title in ("op", "m×n×k", "dtype", "winner", "fused"):
        table.add_column(title, overflow="fold")
    for title in (f"winner\n{unit}", f"ATen\n{unit}", "ATen ÷\nwinner"):
        table.add_column(title, justify="right")
    table.add_column("source")

    reasons: dict[str, list[str]] = {}
    for number, result in enumerate(results, 1):
        time_us, aten_us = result.time_us, result.aten_time_us
        table.add_row(
            str(number),
            result.op,
            shape_of(result),
            result.dtype,
            escape(result.kernel),
            result.fused,
            *map(microseconds, (time_us, aten_us)),
            f"{aten_us / time_us:.2f}" if time_us and aten_us else "-",
            result.source,
        )
        if result.reason:
            reasons.setdefault(result.reason, []).append(str(number))
    console = wide_console()
    console.print(table)
    for reason, numbers in reasons.items():
        console.print(f"ATen runs {', '.join(numbers)}: {reason}", markup=False)


class _StepHandler(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def emit(self, record: logging.LogRecord) -> None:
        (task,) = self._progress.tasks
        count = f"[{task.completed + 1:.0f}/{task.total:.0f}] " if task.total else ""
        text = count + record.getMessage()
        self._progress.console.print(text, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def progress(
    activity: str, total: int | None = None, animated: bool = True
) -> Iterator[Callable[[], None]]:
    """Shows `activity` and each step of the tuner on standard error. Yields a call to count one."""
    console = Console(stderr=True)
    animated = animated and console.is_terminal
    counted = (BarColumn(), MofNCompleteColumn()) if total else ()
    columns = SpinnerColumn(), TextColumn("{task.description}"), *counted, TimeElapsedColumn()
    display = Progress(*columns, console=console, redirect_stdout=False)
    task = display.add_task(escape(activity), total=total)
    logger, handler = logging.getLogger("torch_npu_inductor"), _StepHandler(display)
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not animated:
        console.print(activity, markup=False, highlight=False, soft_wrap=True)
    try:
        with display if animated else contextlib.nullcontext():
            yield lambda: display.advance(task)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
