"""Writes tuning results as JSON, as CSV and as a picture."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catlass_templates import Problem
from catlass_templates.graph.fusion import Computation
from torch_npu_inductor.cli.shapes import BadShapes, Listed, problem_from_fields
from torch_npu_inductor.cli.shapes.rows import fields_of
from torch_npu_inductor.cli.tables import shape_of
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.files.csv_text import as_csv
from torch_npu_inductor.files.outputs import check_outputs, write_output
from torch_npu_inductor.files.pictures import drawing
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.tuning.store.file_format import problem_fields

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURE_KINDS = (".png", ".svg", ".pdf")
_MOST_LABELLED = 60
_COLUMNS = "backend kernel time_us aten_time_us simulated source reason"


def check_places(table: Path | None, picture: Path | None, taken: Sequence[Path | None]) -> None:
    """Finds a mistake in the names before the tuning, not after it."""
    if picture and picture.suffix.lower() not in _PICTURE_KINDS:
        raise BadSetting(f"--picture is {picture}. End it in {', '.join(_PICTURE_KINDS)}.")
    check_outputs([table, picture], taken)


def as_dicts(listed: Listed, results: Sequence[TuningResult]) -> list[dict[str, Any]]:
    found = [result.to_dict() for result in results]
    for fields, profiled in zip(found, listed.profiled.values(), strict=False):
        fields["profile"] = profiled.to_dict()
    return found


def write_csv(path: Path, listed: Listed, results: Sequence[TuningResult]) -> None:
    """The file can be given to `tune` again as its shapes."""
    rows = []
    for problem, result in zip(listed.problems, results, strict=True):
        row: dict[str, Any] = fields_of(problem)
        last = {name: row.pop(name) for name in ("out_dtype", "b_format")}
        row["epilogue"] = result.fused
        row |= {column: getattr(result, column) for column in _COLUMNS.split()} | last
        if profiled := isinstance(problem, Problem) and listed.profiled.get(problem):
            row |= {f"profile_{name}": value for name, value in profiled.to_dict().items()}
        row["problem"] = "" if _cells_say_all(problem) else json.dumps(problem_fields(problem))
        rows.append({column: _cell(value) for column, value in row.items()})
    write_output(path, as_csv(rows, "\n"))


def _cells_say_all(problem: Computation) -> bool:
    try:
        return problem_from_fields(fields_of(problem), "") == problem
    except BadShapes:
        return False


def _cell(value: Any) -> Any:
    return f"{value:.2f}" if isinstance(value, float) else value


def draw(path: Path, results: Sequence[TuningResult]) -> None:
    """For each shape, the best CATLASS kernel's time and ATen's, on a logarithmic scale."""
    with drawing(path, (9, 1.6 + 0.3 * min(len(results), _MOST_LABELLED)), dpi=120) as figure:
        _draw_times(figure, results)


def _draw_times(figure: "Figure", results: Sequence[TuningResult]) -> None:
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    labelled = len(results) <= _MOST_LABELLED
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
