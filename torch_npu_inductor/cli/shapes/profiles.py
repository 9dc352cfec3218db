"""The matmuls in a profiler's table: torch_npu's kernel_details.csv, or msprof's op_summary."""

import functools
import operator
import re
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_npu_inductor.cli.shapes.rows import MOST_SHAPES, some_of
from torch_npu_inductor.files.sheets import BadShapes, Table, clean, column_name

MOST_BYTES = 2 << 30
MOST_LINES = 5_000_000
# Each column's title in kernel_details.csv, then any other that it has.
_NAME, _TYPE = ("Name", "Op Name"), ("Type", "OP Type")
_DURATION = ("Duration(us)", "Task Duration(us)")
_OPERANDS = [
    (f"{side} {what}",)
    for side in ("Input", "Output")
    for what in ("Shapes", "Data Types", "Formats")
]
_HF32, _SOURCE = ("HF32 Eligible",), ("Time Source",)
_NUMBER = re.compile(r"\+?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_ABSENT = ("", "N/A")
_NEEDS_SHAPES = (
    "Profile with record_shapes=True and profiler_level=ProfilerLevel.Level1, "
    "or run msprof with --task-time=l1."
)


class Task(NamedTuple):
    """A row's cells, but for those that differ from call to call."""

    type: str
    input_shapes: str
    input_dtypes: str
    input_formats: str
    output_shapes: str
    output_dtypes: str
    output_formats: str
    hf32: str


@dataclass
class Profiled:
    """The calls of one matmul in a profile. `line` has the first."""

    line: int
    simulated: bool = False
    times_us: list[float] = field(default_factory=list)

    @property
    def calls(self) -> int:
        return len(self.times_us)

    @property
    def time_us(self) -> float:
        return statistics.median(self.times_us)

    @property
    def total_us(self) -> float:
        return sum(self.times_us)

    def to_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("calls", "time_us", "total_us", "simulated")}


def is_header(columns: set[str]) -> bool:
    return all(columns & set(map(column_name, titles)) for titles in (_TYPE, _DURATION))


def read_tasks(table: Table, notes: list[str]) -> dict[Task, Profiled]:
    """The vendor's matmuls, of whatever type. What is left out is added to `notes`."""
    header = table.columns

    def place(titles: tuple[str, ...]) -> int:
        return next((header.index(x) for x in map(column_name, titles) if x in header), len(header))

    name_at, type_at, time_at, source_at = map(place, (_NAME, _TYPE, _DURATION, _SOURCE))
    places = [*map(place, _OPERANDS), place(_HF32)]
    if missing := [_OPERANDS[at][0] for at in (0, 1, 3) if places[at] == len(header)]:
        raise BadShapes(f"{table.path} is a profile without {missing[0]}. {_NEEDS_SHAPES}")
    cells_of = operator.itemgetter(*places)
    tasks: dict[Task, Profiled] = {}
    ours: dict[str, int] = {}
    shapeless = 0
    for line, row in table.rows(MOST_LINES):
        row[len(header) :] = [""] * max(1, len(header) + 1 - len(row))  # An absent column is empty.
        name, kind = row[name_at].strip(), row[type_at].strip()
        if kind.upper() in _ABSENT:  # As at the lowest level of detail.
            kind = name.rpartition("_")[2]
        if name.startswith("catlass_") or "npu_inductor" in name:  # A card shows the C++ symbol.
            ours[name] = ours.get(name, 0) + 1
        elif name.startswith("triton_"):  # Those are named after the operators around them too.
            continue
        elif "matmul" in kind.lower() or "gemm" in kind.lower():
            task = _task(kind, *cells_of(row))
            if task.input_shapes in _ABSENT:
                shapeless += 1
                continue
            if task not in tasks:
                if len(tasks) == MOST_SHAPES:
                    raise BadShapes(f"{table.path} has over {MOST_SHAPES:,} shapes. Split it.")
                tasks[task] = Profiled(line, "simulated" in row[source_at].lower())
            tasks[task].times_us.append(_microseconds(row[time_at], table, line))
    if ours:
        notes.append(
            f"Skipped {calls(sum(ours.values()))} of {some_of(list(ours), 3)}: a profile has no "
            "shapes for CATLASS kernels. To tune those again, profile without enable()."
        )
    if shapeless:
        notes.append(f"Skipped {calls(shapeless)} of matmuls without shapes. {_NEEDS_SHAPES}")
    return tasks


@functools.lru_cache(4096)
def _task(kind: str, *cells: str) -> Task:
    return Task(clean(kind), *(clean(cell).upper() for cell in cells))


def calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"


def _microseconds(cell: str, table: Table, line: int) -> float:
    if _NUMBER.fullmatch(cell):
        return float(cell)
    text = re.sub("[ '\u2019]", "", clean(cell))
    # Spreadsheets that part cells with semicolons write a decimal comma.
    is_grouping = table.delimiter == "," and re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+", text)
    if text.rfind(",") > text.rfind(".") and not is_grouping:
        text = text.replace(".", "").replace(",", ".")
    text = text.replace(",", "")
    if not _NUMBER.fullmatch(text):
        raise BadShapes(
            f"{table.where(line)}: the duration is {cell!r}. Give microseconds, or remove the row."
        )
    return float(text)
