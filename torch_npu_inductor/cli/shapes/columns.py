"""Which column of a list holds which field. A column of labels may have any title, ours too."""

import re
from collections.abc import Sequence

from torch_npu_inductor.cli.shapes.rows import TRUTHS, some_of
from torch_npu_inductor.files.sheets import BadShapes, Table, column_name, whole_number

SIZES = ("m", "n", "k")
SPELLED_OUT = re.compile(r'\{\s*["}]')  # A problem, as `tune --csv` writes it.
_NUMBER = r"[-+]?[0-9][-+0-9.,_' e]*$"
_DTYPE = r"(torch\.)?((u?int|b?float|[bt]?fp?|[iu]|mxfp|hif(loat)?|[ew])[0-9]|half|float|double)"
# How each field's values start. Wrong ones fit too, so that they are refused and not passed over.
_STARTS = {
    **dict.fromkeys((*SIZES, "batch", "B"), _NUMBER),
    "op": "",  # Only the operators know, and they are imported later.
    "dtype": _DTYPE,
    "layout": r"[ntrc]{1,3}$|row|col|trans",
    "bias": rf"({'|'.join(TRUTHS)})$",
    "out_dtype": _DTYPE,
    "b_format": r"nd$|nz$|fractal",
    "group_list": r"(end|size)s?$",
    "problem": SPELLED_OUT.pattern,
}
# A column's field. AITER's names come last, and give way to ours.
_FIELDS = {column_name(name): name for name in _STARTS} | {"qdtypew": "dtype"}
_COMMON_TITLES_OF_LABELS = ("op", "batch", "B")

Cells = Sequence[str]


def cell(row: Cells, at: int) -> str:
    return row[at] if at < len(row) else ""


def sizes_in(row: Cells, places: dict[str, int]) -> tuple[int, ...] | None:
    sizes = tuple(whole_number(cell(row, places[name])) or 0 for name in SIZES)
    return sizes if all(sizes) else None


def find_places(table: Table, rows: Sequence[Cells], notes: list[str]) -> dict[str, int]:
    """Each field's column."""
    places: dict[str, int] = {}
    for name in SIZES:
        named = [at for at, column in enumerate(table.columns) if column == name]
        numbers = [at for at in named if _has_values(name, _texts(rows, at))]
        places[name] = _only(numbers or named, table)
    rows = [row for row in rows if sizes_in(row, places)]
    for column, name in _FIELDS.items():
        if name in places or (name == "B" and "batch" in places):
            continue
        if found := [
            at
            for at, each in enumerate(table.columns)
            if each == column
            and (_has_values(name, _texts(rows, at)) or not may_be_labels(name, at, rows, places))
        ]:
            places[name] = _only(found, table)
    read = set(places.values())
    if skipped := [title for at, title in enumerate(table.titles) if title and at not in read]:
        notes.append(f"Skipped the column{'s' * (len(skipped) > 1)} {some_of(skipped, 40)}.")
    return places


def may_be_labels(name: str, at: int, rows: Sequence[Cells], places: dict[str, int]) -> bool:
    """Whether a column with none of its field's values holds labels, and not a mistake."""
    texts, is_leading = _texts(rows, at), at < min(places[size] for size in SIZES)
    is_varied = name in _COMMON_TITLES_OF_LABELS and len(texts) > 1
    return bool(texts) and (name == "problem" or is_leading or is_varied)


def _texts(rows: Sequence[Cells], at: int) -> set[str]:
    return {cell(row, at) for row in rows} - {""}


def _has_values(name: str, texts: set[str]) -> bool:
    return any(re.match(_STARTS[name], text, re.IGNORECASE) for text in texts)


def _only(places: list[int], table: Table) -> int:
    if len(places) > 1:
        raise BadShapes(f"{table.path} has two columns named {table.columns[places[0]]}. Keep one.")
    return places[0]
