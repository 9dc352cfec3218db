"""Tuning results as a table, and progress while they are found."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column, Table

from catlass_templates import Problem
from catlass_templates.problem import Format
from torch_npu_inductor.cli.shapes.profiles import Profiled
from torch_npu_inductor.cli.shapes.rows import layout_of
from torch_npu_inductor.results import TuningResult

_PIPED_WIDTH = 160
_NARROW = 140


def wide_console() -> Console:
    """Standard output. In a pipe or a log, rows stay on one line."""
    # Not `Console.is_terminal`, which FORCE_COLOR turns on in a log too.
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)  # Names are text.


def shape_of(result: TuningResult) -> str:
    batch = f"{result.batch} of " if result.batch > 1 else ""
    return result.arguments or f"{batch}{result.m}×{result.n}×{result.k}"


def microseconds(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us:.1f}"


def print_results(
    results: Sequence[TuningResult],
    profiled: Mapping[Problem, Profiled] | None = None,
    before_us: Sequence[float | None] = (),
) -> None:
    """Each matmul, its winner, and the winner's time beside ATen's. Equal rows are counted.

    `profiled` has what a profile says of each result, and `before_us` its earlier winner's time.
    """
    folded: dict[object, list[TuningResult]] = {}
    for place, result in enumerate(results):
        key = (
            place
            if profiled or before_us
            else (*_cells(result.as_cached()).values(), result.reason)
        )
        folded.setdefault(key, []).append(result)
    rows = [_cells(first) | {"count": str(1 + len(rest))} for first, *rest in folded.values()]
    unit = _unit(any(result.simulated for result in results))
    titles = {"winner_us": f"winner\n{unit}", "aten_us": f"ATen\n{unit}", "gain": "ATen ÷\nwinner"}
    texts = ["op", "m×n×k", "dtype", "winner", "fused"]
    numbers = ["count"] * (len(rows) < len(results)) + list(titles)
    if profiled:
        texts[3:], numbers[:0] = ["layout", "winner"], ["calls", "profile_us"]
        titles["profile_us"] = f"profile\n{_unit(any(x.simulated for x in profiled.values()))}"
        for row, (problem, calls) in zip(rows, profiled.items(), strict=True):
            row["layout"] = layout_of(problem) + " NZ" * (problem.b_format is Format.FRACTAL_NZ)
            row |= {"calls": str(calls.calls), "profile_us": microseconds(calls.time_us)}
    if before_us:
        numbers[:0], titles["before_us"] = ["before_us"], f"before\n{unit}"
        for row, time_us in zip(rows, before_us, strict=True):
            row["before_us"] = microseconds(time_us)

    console = wide_console()
    if console.width < _NARROW:  # The texts share a column, so that no number is broken.
        titles = {name: title.replace(" µs", "\nµs") for name, title in titles.items()}
        for row in rows:
            matmul = " ".join(row[name] for name in texts if name != "winner" and row[name])
            row["matmul and winner"] = f"{matmul}\n{row['winner']}"
        texts = ["matmul and winner"]

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("#", justify="right", no_wrap=True)
    for name in texts:
        table.add_column(name, overflow="fold")
    for name in numbers:
        table.add_column(titles.get(name, name), justify="right", no_wrap=True)
    table.add_column("source", no_wrap=True)
    reasons: dict[tuple[str, str], list[str]] = {}
    for number, (row, (result, *_)) in enumerate(zip(rows, folded.values(), strict=True), 1):
        table.add_row(str(number), *(row[name] for name in (*texts, *numbers, "source")))
        if result.reason:
            runner = "An untuned config" if result.backend == "ascendc" else "ATen"
            reasons.setdefault((runner, result.reason), []).append(str(number))
    console.print(table)
    for (runner, reason), places in reasons.items():
        console.print(f"{runner} runs {', '.join(places)}: {reason}", markup=False)


def _unit(simulated: bool) -> str:
    return "simulated µs" if simulated else "µs"


def _cells(result: TuningResult) -> dict[str, str]:
    time_us, aten_us = result.time_us, result.aten_time_us
    return {
        "op": result.op,
        "m×n×k": shape_of(result),
        "dtype": result.dtype,
        "winner": result.kernel,
        "fused": result.fused,
        "winner_us": microseconds(time_us),
        "aten_us": microseconds(aten_us),
        "gain": f"{aten_us / time_us:.2f}" if time_us and aten_us else "-",
        "source": result.source,
    }


class _StepHandler(logging.Handler):
    """On a terminal a step takes the place of the one before. In a log it has its own line."""

    def __init__(self, progress: Progress, on_terminal: bool) -> None:
        super().__init__()
        self._progress, self._on_terminal = progress, on_terminal

    def emit(self, record: logging.LogRecord) -> None:
        (task,) = self._progress.tasks
        if self._on_terminal and record.levelno < logging.WARNING:
            self._progress.update(task.id, step=record.getMessage())
            return
        count = f"[{task.completed + 1:.0f}/{task.total:.0f}] " if task.total else ""
        text = count + record.getMessage()
        self._progress.console.print(text, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def progress(
    activity: str, total: int | None = None, animated: bool = True
) -> Iterator[Callable[[], None]]:
    """Shows `activity` and the tuner's steps on standard error. Yields a call to count one.

    On a terminal that is one line, which is not redrawn unless it is `animated`.
    """
    console, on_terminal = Console(stderr=True, emoji=False), sys.stderr.isatty()
    animated = animated and on_terminal and console.is_interactive
    counted = (BarColumn(bar_width=12), MofNCompleteColumn()) if total else ()
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *counted,
        TimeElapsedColumn(),
        TextColumn("{task.fields[step]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=console,
        redirect_stdout=False,
        expand=True,
        refresh_per_second=4,
    )
    task = display.add_task(activity, total=total, step="")
    logger, handler = logging.getLogger("torch_npu_inductor"), _StepHandler(display, on_terminal)
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not animated:
        console.print(activity, markup=False, highlight=False, soft_wrap=True)
    try:
        with display if animated else contextlib.nullcontext():
            yield lambda: display.advance(task)
            display.update(task, step="")
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
