"""How every CSV file is written: a spreadsheet must show a name, and never run it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

# The apostrophes in it keep a name that has its own apart from one that was guarded.
_FORMULA = re.compile(r"'*(\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n])")


def as_csv(rows: Sequence[Mapping[str, object]], line_end: str) -> bytes:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [_line(columns), *(_line(map(row.get, columns)) for row in rows)]
    return "".join(line + line_end for line in lines).encode(errors="backslashreplace")


def unguarded(cell: str) -> str:
    """The text that `as_csv` was given."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    # The writer quotes only those line breaks that are in its own line end, so that has both.
    csv.writer(text, lineterminator="\r\n").writerow(map(_guarded, cells))
    return text.getvalue().removesuffix("\r\n")


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
