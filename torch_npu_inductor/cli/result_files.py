"""Writes tuning results as CSV, and as a picture."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from catlass_templates import Problem
from catlass_templates.operands import is_transposed
from torch_npu_inductor.cli.tables import shape_of
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.files import write_atomically
from torch_npu_inductor.results import TuningResult

_PICTURE_KINDS = (".png", ".svg", ".pdf")
_MOST_LABELLED = 60
_COLUMNS = "op m n k batch dtype backend kernel time_us aten_time_us simulated source reason"


def check_places(table: Path | None, picture: Path | None, taken: Sequence[Path | None]) -> None:
    """Finds a mistake in the names before the tuning, not after it."""
    if picture and picture.suffix.lower() not in _PICTURE_KINDS:
        raise BadSetting(f"--picture is {picture}. End it in {', '.join(_PICTURE_KINDS)}.")
    for path in filter(None, (table, picture)):
        if path.is_dir() or path.resolve() in [other.resolve() for other in taken if other]:
            raise BadSetting(
                f"{path} is a folder, the shapes or the tuning file. Name another file."
            )


def write_csv(path: Path, problems: Sequence[Problem], results: Sequence[TuningResult]) -> None:
    """The file can be given to `tune` again as its shapes."""
    text, columns = io.StringIO(), _COLUMNS.split()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*columns[:6], "layout", "epilogue", *columns[6:]])
    for problem, result in zip(problems, results, strict=True):
        operands = (problem.a, problem.k), (problem.b, problem.n)
        layout = "".join("NT"[is_transposed(*operand)] for operand in operands)
        cells = [getattr(result, column) for column in columns]
        cells = [f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells]
        writer.writerow([*cells[:6], layout, result.fused, *cells[6:]])
    _write(path, text.getvalue().encode())


def draw(path: Path, results: Sequence[TuningResult]) -> None:
    """For each shape, the best CATLASS kernel's time and ATen's, on a logarithmic scale."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    labelled = len(results) <= _MOST_LABELLED
    figure = Figure(
        figsize=(9, 1.6 + 0.3 * min(len(results), _MOST_LABELLED)), layout="constrained"
    )
    axes = figure.subplots()
    for backend, label, style in ("aten", "ATen", "oC7"), ("catlass", "best CATLASS kernel", "DC0"):
        times = [
            min(
                (c.time_us for c in r.candidates if c.backend == backend and c.time_us),
                default=None,
            )
            for r in results
        ]
        points = [(time, row) for row, time in enumerate(times, 1) if time]
        axes.plot(*zip(*points, strict=True), style, label=label, markersize=6 if labelled else 2)
    if labelled:
        axes.set_yticks(
            range(1, len(results) + 1), [f"{r.op} {shape_of(r)} {r.dtype}" for r in results]
        )
    unit = "simulated µs" if any(result.simulated for result in results) else "µs"
    axes.set(xscale="log", xlabel=f"time ({unit}); left is faster", ylim=(len(results) + 0.7, 0.3))
    shortest, longest = axes.get_xlim()
    axes.set_xlim(shortest / 1.6, longest * 1.6)  # Wide enough to take in two labelled ticks.
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=120)
    _write(path, content.getvalue())


def _write(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise BadSetting(f"Cannot write {path}: {error.strerror}. Name another place.") from None
