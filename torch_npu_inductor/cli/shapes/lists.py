"""A list of shapes, as people save it and as other tuners write it: which rows are shapes."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch_npu_inductor.cli.shapes import columns
from torch_npu_inductor.cli.shapes.columns import SIZES, Cells, cell
from torch_npu_inductor.cli.shapes.rows import (
    DTYPES,
    MOST_SHAPES,
    Row,
    exact_problem,
    shape_from_fields,
    some_of,
)
from torch_npu_inductor.files.sheets import BadShapes, Table, clean, is_comment, may_be_rounded

_MOST_LINES = 5 * MOST_SHAPES
_ONLY_AITERS = {"qdtypew", "scaleab", "bpreshuffle", "cunum", "kernelid"}
_NARROW_FLOAT = re.compile(r"(torch\.)?(float|fp)[48](?![0-9]).*", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt|mean|average|avg|[合总小]计|总和|平均值?) ?:?",
    re.IGNORECASE,
)


class ShapeList(NamedTuple):
    rows: list[Row]
    op_may_be_label: bool


class _Sums:
    """The sums that a total could show: of all rows so far, and of those since the last total."""

    def __init__(self) -> None:
        self._runs = [(0,) * (1 + len(SIZES))] * 2  # Each starts with its number of rows.

    def add(self, sizes: tuple[int, ...]) -> None:
        self._runs = [tuple(map(sum, zip(run, (1, *sizes), strict=True))) for run in self._runs]

    def start_again(self) -> None:
        self._runs[1] = (0,) * (1 + len(SIZES))

    def __contains__(self, sizes: tuple[int, ...]) -> bool:
        return any(count > 1 and tuple(sums) == sizes for count, *sums in self._runs)


def is_header(names: set[str]) -> bool:
    return set(SIZES) <= names


def read(table: Table, defaults: Mapping[str, str], notes: list[str]) -> ShapeList:
    """`defaults` fill empty cells. What is left out is added to `notes`."""
    lines = {line: list(map(clean, cells)) for line, cells in table.rows(_MOST_LINES)}
    lines = {at: x for at, x in lines.items() if any(x) and not is_header(set(map(str.lower, x)))}
    places = columns.find_places(table, list(lines.values()), notes)
    if _ONLY_AITERS & set(table.columns) and "layout" not in places and not defaults.get("layout"):
        notes.append("The layout is taken as NN. AITER stores weights as n×k: that is --layout NT.")
    rows: dict[int, Row] = {}
    left_out: dict[str, list[int]] = {}
    of_all, of_kept = _Sums(), _Sums()
    for line, cells in lines.items():
        sizes, dtype = columns.sizes_in(cells, places), _given(cells, places).get("dtype", "")
        if is_comment(cells) and not sizes:
            continue
        is_sum = not sizes or sizes in of_all or sizes in of_kept
        if is_sum and _TOTAL.fullmatch(next(filter(None, cells))):
            left_out.setdefault("totals", []).append(line)
            of_all.start_again()
            of_kept.start_again()
            continue
        if _NARROW_FLOAT.fullmatch(dtype) and dtype.lower().removeprefix("torch.") not in DTYPES:
            left_out.setdefault(f"there are no kernels for {dtype}", []).append(line)
        elif row := _row(table, line, cells, places, defaults):
            if len(rows) == MOST_SHAPES:
                raise BadShapes(f"{table.path} has over {MOST_SHAPES:,} shapes. Split it.")
            rows[line] = row
        if sizes:
            for sums in (of_all, of_kept) if line in rows else (of_all,):
                sums.add(sizes)
    notes += _doubts({line: lines[line] for line in rows}, places)
    notes += [f"Skipped {_lines(numbers)}: {why}." for why, numbers in left_out.items()]
    kept = [lines[line] for line in rows]
    op_may_be_label = "op" in places and columns.may_be_labels("op", places["op"], kept, places)
    return ShapeList(list(rows.values()), op_may_be_label)


def _given(cells: Cells, places: dict[str, int]) -> dict[str, str]:
    return {name: cell(cells, at) for name, at in places.items() if cell(cells, at)}


def _row(
    table: Table, line: int, cells: list[str], places: dict[str, int], defaults: Mapping[str, str]
) -> Row | None:
    """None for a comment: a row that starts with # and is no shape."""
    where, given = table.where(line), _given(cells, places)
    try:
        if any(cells[len(table.titles) :]):
            raise BadShapes(
                f"{where} has more cells than the header. "
                f"Remove the extra ones, or quote any value that holds {table.delimiter!r}."
            )
        if columns.SPELLED_OUT.match(given.get("problem", "")):
            return where, exact_problem(given, where)
        return where, shape_from_fields({**defaults, **given}, where)
    except BadShapes:
        if is_comment(cells):
            return None
        raise


def _doubts(kept: dict[int, list[str]], places: dict[str, int]) -> list[str]:
    notes = []
    sizes = (cell(cells, places[name]) for cells in kept.values() for name in SIZES)
    if rounded := list(filter(may_be_rounded, sizes)):
        notes.append(f"Took {some_of(rounded)} as exact, though a spreadsheet may have rounded.")
    marked = [line for line, cells in kept.items() if is_comment(cells)]
    if marked and 0 not in places.values():
        notes.append(f"Took the # in {_lines(marked)} as part of a label, not as a comment.")
    return notes


def _lines(numbers: list[int]) -> str:
    return f"line{'s' * (len(numbers) > 1)} {some_of(numbers)}"
