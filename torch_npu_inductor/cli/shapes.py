"""Reads the problems that a user lists: `MxNxK`, a CSV file or a tuning file."""

import codecs
import csv
import io
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from catlass_templates import DType, Problem
from catlass_templates.families import quant_grouped
from catlass_templates.families.quant_grouped import GROUPED_MATMUL, QUANT_MATMUL
from torch_npu_inductor.errors import Error
from torch_npu_inductor.tuning.store import file_format

MOST_FILE_BYTES = 16 << 20
MOST_SHAPES = 20_000
MOST_OPERAND_BYTES = 64 << 30
MOST_PRODUCTS_LOG2 = 46
LARGEST_SIZE = 2**31 - 1
OPS = ("mm", "addmm", "bmm", "baddbmm", *quant_grouped.OPS)
_INT8_OPS = (QUANT_MATMUL, GROUPED_MATMUL)
LAYOUTS = ("NN", "NT", "TN", "TT")
_COLUMNS = ("m", "n", "k", "op", "batch", "dtype", "layout")
_DTYPES = {
    spelling: dtype
    for dtype, spellings in (
        (DType.FLOAT16, "float16 fp16 f16 half"),
        (DType.BFLOAT16, "bfloat16 bf16"),
        (DType.FLOAT32, "float32 fp32 f32 float"),
        (DType.INT8, "int8 i8"),
    )
    for spelling in spellings.split()
}
_SHAPE = re.compile(r"([^x×*/\\]+)[x×*]([^x×*/\\]+)[x×*]([^x×*/\\]+)", re.IGNORECASE)
# Spreadsheets group thousands, and pandas writes 4096.0.
_WHOLE_NUMBER = re.compile(r"([0-9]{1,20}|[0-9]{1,3}(?:[, _'\u2019][0-9]{3})+)(?:[.,]0{1,2})?")
_CELL_ERROR = re.compile(r"#N/A|#[A-Z0-9/]+[!?]|#{3,}")  # A spreadsheet's, not a comment.
# Chinese input methods type digits, letters and commas at full width.
_HALF_WIDTH = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}


class BadShapes(Error, ValueError):
    """A shape, or a file of them, cannot be read."""


def read_problems(argument: str, dtype: str = "float16", **defaults: str) -> list[Problem]:
    """The problems of the file `argument` if there is one, else the one it spells as `MxNxK`.

    `dtype` and `defaults` fill the columns that a shape leaves empty.
    """
    problem_from_fields({"m": "1", "n": "1", "k": "1", "dtype": dtype}, "--dtype")

    def problem(row: Mapping[str, str], where: str) -> Problem:
        given = {column: text for column, text in row.items() if text}
        return _within_limits(
            problem_from_fields({"dtype": dtype, **defaults, **given}, where), where
        )

    path = Path(argument)
    shape = _SHAPE.fullmatch(argument)
    if shape and not path.suffix[1:].isalpha() and not os.path.exists(path):  # noqa: PTH110
        return [problem(dict(zip("mnk", shape.groups(), strict=True)), argument)]
    content = _read(path)
    if file_format.is_tuning_file(content):
        listed = dict.fromkeys(
            entry.problem for entry in file_format.entries_in(file_format.parse(content, path))
        )
        problems = [_within_limits(each, str(path)) for each in listed]
    else:
        rows = itertools.islice(
            _rows(path, _decode(path, content).translate(_HALF_WIDTH)), MOST_SHAPES + 1
        )
        problems = [problem(row, f"{path}, line {line}") for line, row in rows]
    if not problems:
        raise BadShapes(f"{path} has no shapes. Add a row for each matmul, or record some.")
    if len(problems) > MOST_SHAPES:
        raise BadShapes(f"{path} has over {MOST_SHAPES:,} shapes. Split it.")
    return problems


def _within_limits(problem: Problem, where: str) -> Problem:
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    # Groups share the rows of one `a` and one output, or the k of one `a` and one `b`.
    shared = 1 if problem.grouped_along else batch
    b, out = (batch if problem.grouped_along == axis else shared for axis in "mk")
    if (shared * m * k + b * k * n + out * m * n) * problem.dtype.itemsize > MOST_OPERAND_BYTES:
        limit = f"the operands take over {MOST_OPERAND_BYTES >> 30} GiB"
    elif shared * m * n * k > 1 << MOST_PRODUCTS_LOG2:
        limit = f"batch×m×n×k is over 2^{MOST_PRODUCTS_LOG2}"
    else:
        return problem
    raise BadShapes(f"{where}: for {m}x{n}x{k}, {limit}, which is the limit. Check the sizes.")


def _rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = ([" ".join(cell.split()).strip('"') for cell in row] for row in reader)
        try:
            lowered = ([cell.lower() for cell in row] for row in rows)
            header = next((row for row in lowered if {"m", "n", "k"} <= set(row)), None)
            if header is None:
                continue
            if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                raise BadShapes(f"{path} has two columns named {twice[0]}. Keep one.")
            for row in rows:
                if _is_blank(row) or [cell.lower() for cell in row] == header:
                    continue
                if any(row[len(header) :]):
                    raise BadShapes(
                        f"{path}, line {reader.line_num} has more cells than the header. "
                        f"Remove the extra ones, or quote any value that holds {delimiter!r}."
                    )
                yield reader.line_num, dict(zip(header, row, strict=False))
        except csv.Error as error:
            raise BadShapes(f"{path}, line {reader.line_num} is not CSV: {error}.") from None
        return
    raise BadShapes(f"{path} has no header with the columns m, n and k. Add one, such as `m,n,k`.")


def _is_blank(row: list[str]) -> bool:
    return not any(row) or (row[0].startswith("#") and not _CELL_ERROR.fullmatch(row[0]))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise BadShapes(
            f"Cannot read {path}: {error.strerror}. "
            "Give a CSV file, or sizes as MxNxK, such as 4096x4096x1024."
        ) from None
    if len(content) > MOST_FILE_BYTES:
        raise BadShapes(f"{path} is over {MOST_FILE_BYTES >> 20} MiB. Split it.")
    return content


def _decode(path: Path, content: bytes) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise BadShapes(f"{path} is a workbook. Save it as CSV.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    for encoding in ("utf-8-sig", "gb18030"):
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            continue
    return content.decode("latin-1")  # All that is read from the file is ASCII.


def problem_from_fields(row: Mapping[str, str], where: str) -> Problem:
    def size(column: str, default: str = "") -> int:
        text = row.get(column, "").strip() or default
        number = _WHOLE_NUMBER.fullmatch(text)
        value = int(re.sub("[^0-9]", "", number[1])) if number else 0
        if not 1 <= value <= LARGEST_SIZE:
            raise BadShapes(
                f"{where}: {column} is {repr(text) if text else 'missing'}. "
                f"Give a whole number from 1 to {LARGEST_SIZE}."
            )
        return value

    def choice(column: str, spellings: Mapping[str, str], default: str) -> str:
        text = row.get(column) or default
        found = spellings.get(text.lower().removeprefix("torch.").removeprefix("aten."))
        if found is None:
            known = ", ".join(dict.fromkeys(spellings.values()))
            raise BadShapes(f"{where}: {column} is {text!r}. Use one of {known}.")
        return found

    m, n, k, batch = size("m"), size("n"), size("k"), size("batch", "1")
    dtypes = {name: dtype.value for name, dtype in _DTYPES.items()}
    dtype = DType(choice("dtype", dtypes, "float16"))
    usual = _INT8_OPS if dtype is DType.INT8 else ("mm", "bmm")
    op = choice("op", {op: op for op in OPS}, usual[batch > 1])
    if batch > 1 and op in ("mm", "addmm", QUANT_MATMUL):
        raise BadShapes(
            f"{where}: {op} has no batch, but batch is {batch}. Use {usual[1]}, or batch 1."
        )
    if op not in _INT8_OPS if dtype is DType.INT8 else op == QUANT_MATMUL:
        raise BadShapes(f"{where}: {op} does not take {dtype.value}. Use {usual[batch > 1]}.")
    layout = choice("layout", {layout.lower(): layout for layout in LAYOUTS}, "NN")
    if op in quant_grouped.OPS:
        return quant_grouped.dense_problem(op, m, n, k, dtype, layout, batch)
    return Problem.dense(m, n, k, dtype, layout, op, batch)
