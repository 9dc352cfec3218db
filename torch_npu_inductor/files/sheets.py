"""A file's bytes as the rows of a table, however it was saved."""

import contextlib
import csv
import dataclasses
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from torch_npu_inductor.errors import Error
from torch_npu_inductor.files import CHUNK_BYTES, read_at_most

_ENCODINGS = ["utf_8", "utf_16", "gb18030", "latin_1"]
_DELIMITERS = ",;\t|"
_HEAD_BYTES = 16 << 20
_HEAD_LINES = 1000
_CONTENT = re.compile(r"[^\n\t ,;|]")
# Chinese input methods type digits, letters and commas at full width.
_WIDENING = 0xFEE0
_HALF_WIDTH = {wide: wide - _WIDENING for wide in range(0xFF01, 0xFF5F)}
# Spreadsheets group thousands, and pandas writes 4096.0.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,20}|[0-9]{1,3}(?:[, _'\u2019][0-9]{3})+)(?:[.,]0{1,2})?")
_EXPONENT = re.compile(r"[0-9]([.,][0-9]{1,20})?[eE]\+?[0-9]{1,2}")
_CELL_ERROR = re.compile(r"#N/A|#[A-Z0-9/]+[!?]|#{3,}")  # A spreadsheet's, not a comment.


class BadShapes(Error, ValueError):
    """A shape, or a file of them, cannot be read."""


class Source:
    """An open file. Its head tells what kind it is, and so how large it may be."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.head = read_at_most(file, _HEAD_BYTES)

    def whole(self, most: int) -> bytes:
        size = os.fstat(self._file.fileno()).st_size  # A pipe has none.
        content = read_at_most(self._file, most + 1, self.head) if size <= most else b""
        if max(size, len(content)) > most:
            raise BadShapes(f"{self.path} is over {most >> 20:,} MiB. Split it.")
        return content


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Source]:
    try:
        with path.open("rb") as file:
            yield Source(path, file)
    except OSError as error:
        raise BadShapes(
            f"Cannot read {path}: {error.strerror}. "
            "Give a CSV file, or sizes as MxNxK, such as 4096x4096x1024."
        ) from None


def clean(cell: str) -> str:
    """Without stray spaces and quotes, such as the apostrophe with which a cell is kept as text."""
    return " ".join(cell.split()).strip("\"'\u2018\u2019\u201c\u201d\u200b\ufeff ")


def column_name(title: str) -> str:
    """`Out dtype`, `out_dtype` and `outdtype` are one column."""
    return re.sub(r"[\s_-]|[:*]$", "", clean(title).lower())


def is_comment(row: list[str]) -> bool:
    return row[0].startswith(("#", "```")) and not _CELL_ERROR.fullmatch(row[0])


def is_blank(row: list[str]) -> bool:
    return not any(row) or is_comment(row)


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


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    content: bytes
    encoding: str
    delimiter: str
    titles: list[str]
    header_line: int

    @classmethod
    def find(
        cls, source: Source, most_bytes_under: Callable[[set[str]], int | None]
    ) -> "Table | None":
        """The table under the first header: a line for whose column names there is a size limit."""
        path, head = source.path, source.head
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise BadShapes(f"{path} is a workbook. Save it as CSV.")
        encoding = _encoding(path, head)
        for number, line in itertools.islice(_lines(head, encoding), _HEAD_LINES):
            for delimiter, titles in _splits(line.replace("\0", "")):
                if most := most_bytes_under(set(map(column_name, titles))):
                    content, titles = source.whole(most), [*map(clean, titles)]
                    if "\0" in line:
                        raise _unclear(path, "holds zero bytes, as UTF-16 without its mark does")
                    if delimiter == "|":
                        _require_all_bars(path, head, encoding)
                    return cls(path, content, encoding, delimiter, titles, number)
        _require_all_bars(path, head, encoding)
        return None

    @property
    def columns(self) -> list[str]:
        return list(map(column_name, self.titles))

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def rows(self, most_lines: int) -> Iterator[tuple[int, list[str]]]:
        """Each row under the header, as it is, with the number of its last line."""
        number, first, has_ended = 0, 0, False

        def lines() -> Iterator[str]:
            nonlocal number, first, has_ended
            below = (x for x in _lines(self.content, self.encoding) if x[0] > self.header_line)
            for count, numbered in enumerate(below):
                if count == most_lines:
                    raise BadShapes(f"{self.path} has over {most_lines:,} lines. Split it.")
                number, line = numbered
                first = first or number
                is_complete = line.count(self.delimiter) >= len(self.titles) - 1
                yield _at_half_width(line, self.delimiter, is_complete)
            has_ended = True

        try:
            for row in csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True):
                if has_ended and first < number:
                    raise BadShapes(f"{self.where(first)} opens a quote that never ends. Close it.")
                first = 0
                yield number, row
        except csv.Error as error:
            raise BadShapes(f"{self.where(number)} is not CSV: {error}.") from None


def _splits(line: str) -> Iterator[tuple[str, list[str]]]:
    """Each way to read a line as titles, with its delimiter."""
    for delimiter in _DELIMITERS if len(line) < csv.field_size_limit() else "":
        for text in dict.fromkeys(_at_half_width(line, delimiter, x) for x in (True, False)):
            yield delimiter, next(csv.reader([text], delimiter=delimiter), [])


def _at_half_width(line: str, delimiter: str, is_complete: bool) -> str:
    """In a line that has all its delimiters, one at full width belongs to a label."""
    if line.isascii():
        return line
    wide = chr(ord(delimiter) + _WIDENING)
    return (line.replace(wide, " ") if is_complete else line).translate(_HALF_WIDTH)


def _encoding(path: Path, head: bytes) -> str:
    # A few labels are too little to judge a language by. With one character judged and no limit to
    # its oddness, a byte order mark decides, or else the first of the encodings that fits.
    found = charset_normalizer.from_bytes(
        head if len(head) < _HEAD_BYTES else head[:4096],
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if found is None:
        raise _unclear(path, "is not text")
    return found.encoding


def _require_all_bars(path: Path, head: bytes, encoding: str) -> None:
    """Of the delimiters, only | can also be the second half of a character in GBK."""
    if encoding == "gb18030" and head.count(b"|") > head.decode(encoding, "replace").count("|"):
        raise _unclear(path, "has other columns as Latin-1 than as GBK")


def _unclear(path: Path, why: str) -> BadShapes:
    return BadShapes(f"{path} {why}. Save it as CSV, in UTF-8.")


def _lines(content: bytes, encoding: str) -> Iterator[tuple[int, str]]:
    """The lines that have more than delimiters, numbered. A run of others is passed in one step."""
    text, number = io.TextIOWrapper(io.BytesIO(content), encoding, errors="replace"), 1
    while chunk := text.read(CHUNK_BYTES) + text.readline():
        done, is_empty = 0, chunk.isspace()
        while not is_empty and (found := _CONTENT.search(chunk, done)):
            start = chunk.rfind("\n", done, found.start()) + 1 or done
            number += chunk.count("\n", done, start)
            done = chunk.find("\n", start) + 1 or len(chunk)
            yield number, chunk[start:done].lstrip("\ufeff")
            number += 1
        number += chunk.count("\n", done)
