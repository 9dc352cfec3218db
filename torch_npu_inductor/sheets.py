"""A file's bytes as the rows of a table, however it was saved."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import charset_normalizer

from torch_npu_inductor.errors import Error

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "gb18030", "latin_1"]
_DELIMITERS = ",;\t|"
_HEAD_BYTES = 16 << 20
_HEAD_LINES = 1000
_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\n\t ,;|]")
# Chinese input methods type digits, letters and commas at full width.
_HALF_WIDTH = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
# Spreadsheets group thousands, and pandas writes 4096.0.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,20}|[0-9]{1,3}(?:[, _'\u2019][0-9]{3})+)(?:[.,]0{1,2})?")
_EXPONENT = re.compile(r"[0-9]([.,][0-9]{1,20})?[eE]\+?[0-9]{1,2}")
_CELL_ERROR = re.compile(r"#N/A|#[A-Z0-9/]+[!?]|#{3,}")  # A spreadsheet's, not a comment.


class BadShapes(Error, ValueError):
    """A shape, or a file of them, cannot be read."""


def read_bytes(path: Path, most: int) -> bytes:
    try:
        require_size(path, path.stat().st_size, most)
        with path.open("rb") as file:
            content = file.read(most + 1)  # A pipe has no size.
    except OSError as error:
        raise BadShapes(
            f"Cannot read {path}: {error.strerror}. "
            "Give a CSV file, or sizes as MxNxK, such as 4096x4096x1024."
        ) from None
    require_size(path, len(content), most)
    return content


def require_size(path: Path, size: int, most: int) -> None:
    if size > most:
        raise BadShapes(f"{path} is over {most >> 20:,} MiB. Split it.")


def clean(cell: str) -> str:
    """Without stray spaces and quotes, such as the apostrophe with which a cell is kept as text."""
    return " ".join(cell.split()).strip("\"'\u2018\u2019\u201c\u201d\u200b\ufeff ")


def column_name(title: str) -> str:
    """`Out dtype`, `out_dtype` and `outdtype` are one column."""
    return re.sub(r"[\s_-]|[:*]$", "", clean(title).lower())


def is_blank(row: list[str]) -> bool:
    return not any(row) or (row[0].startswith(("#", "```")) and not _CELL_ERROR.fullmatch(row[0]))


def _with_exponent(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _EXPONENT.fullmatch(text) else None


def may_be_rounded(text: str) -> bool:
    """A spreadsheet saves 151936 as it shows it, which may be 1.52E+05."""
    number = _with_exponent(text)
    return number is not None and int(number.as_tuple().exponent) > 0


def whole_number(text: str) -> int | None:
    if number := _WHOLE_NUMBER.fullmatch(text):
        return int(re.sub("[^0-9]", "", number[1]))
    exact = _with_exponent(text)
    return int(exact) if exact is not None and exact == int(exact) else None


@dataclass(frozen=True)
class Table:
    path: Path
    content: bytes
    encoding: str
    delimiter: str
    titles: list[str]
    header_line: int

    @classmethod
    def find(
        cls, path: Path, content: bytes, is_header: Callable[[set[str]], bool]
    ) -> "Table | None":
        """The table under the first line whose column names pass `is_header`."""
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise BadShapes(f"{path} is a workbook. Save it as CSV.")
        encoding = _encoding(path, content)
        for number, line in itertools.islice(_lines(content[:_HEAD_BYTES], encoding), _HEAD_LINES):
            for delimiter in _DELIMITERS if len(line) < csv.field_size_limit() else "":
                titles = next(csv.reader([line.replace("\0", "")], delimiter=delimiter))
                if is_header(set(map(column_name, titles))):
                    return cls(path, content, encoding, delimiter, [*map(clean, titles)], number)
        return None

    @property
    def columns(self) -> list[str]:
        return list(map(column_name, self.titles))

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def rows(self, most_lines: int) -> Iterator[tuple[int, list[str]]]:
        """Each row under the header, as it is, with the number of its last line."""
        number = 0

        def lines() -> Iterator[str]:
            nonlocal number
            below = (x for x in _lines(self.content, self.encoding) if x[0] > self.header_line)
            for count, numbered in enumerate(below):
                if count == most_lines:
                    raise BadShapes(f"{self.path} has over {most_lines:,} lines. Split it.")
                number, line = numbered
                yield line

        try:
            for row in csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True):
                yield number, row
        except csv.Error as error:
            raise BadShapes(f"{self.where(number)} is not CSV: {error}.") from None


def _encoding(path: Path, content: bytes) -> str:
    # The header decides: any other text that is read is ASCII, or typed at full width like it.
    sample = content if len(content) <= 4 * _CHUNK else content[:4096]
    found = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if found is None:
        raise BadShapes(f"{path} is not text. Save it as CSV, in UTF-8.")
    return found.encoding


def _lines(content: bytes, encoding: str) -> Iterator[tuple[int, str]]:
    """The lines that have more than delimiters, numbered. A run of others is passed in one step."""
    text, number = io.TextIOWrapper(io.BytesIO(content), encoding, errors="replace"), 1
    while chunk := text.read(_CHUNK) + text.readline():
        done, is_empty = 0, chunk.isspace()
        while not is_empty and (found := _CONTENT.search(chunk, done)):
            start = chunk.rfind("\n", done, found.start()) + 1 or done
            number += chunk.count("\n", done, start)
            done = chunk.find("\n", start) + 1 or len(chunk)
            line = chunk[start:done]
            yield number, line if line.isascii() else line.translate(_HALF_WIDTH).lstrip("\ufeff")
            number += 1
        number += chunk.count("\n", done)
