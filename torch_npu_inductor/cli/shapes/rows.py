"""Shapes as people type them, and as other tuners list them. Nothing here knows an operator."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from catlass_templates import DType, Problem
from catlass_templates.operands import is_transposed
from catlass_templates.problem import Format
from torch_npu_inductor.sheets import (
    BadShapes,
    Table,
    clean,
    column_name,
    is_blank,
    may_be_rounded,
    whole_number,
)
from torch_npu_inductor.tuning.store import file_format

MOST_SHAPES = 20_000
LARGEST_SIZE = 2**31 - 1
LAYOUTS = ("NN", "NT", "TN", "TT")
_MOST_LINES = 5 * MOST_SHAPES
_FIELDS = "m n k op batch dtype layout bias out_dtype b_format group_list problem"
# A column's field. AITER's names come last, and give way to ours.
_COLUMNS = {column_name(name): name for name in _FIELDS.split()} | {"b": "B", "qdtypew": "dtype"}
_ONLY_AITERS = {"qdtypew", "scaleab", "bpreshuffle", "cunum", "kernelid"}

Value = TypeVar("Value")


def _spelled(*spellings: tuple[Value, str]) -> dict[str, Value]:
    return {word: value for value, words in spellings for word in words.split()}


DTYPES = {dtype.value: dtype for dtype in DType} | _spelled(
    (DType.FLOAT16, "fp16 f16 half"),
    (DType.BFLOAT16, "bf16"),
    (DType.FLOAT32, "fp32 f32 float"),
    (DType.INT8, "i8"),
    (DType.INT32, "i32"),
)
_TRUTHS = _spelled(
    (True, "true yes y 1 1.0 是 wahr vrai"), (False, "false no n 0 0.0 否 falsch faux")
)
_FORMATS = _spelled((Format.ND, "nd"), (Format.FRACTAL_NZ, "fractal_nz nz"))
_LISTS_SIZES = {"ends": False, "sizes": True}
_NARROW_FLOAT = re.compile(r"(torch\.)?(float|fp)[48](?![0-9]).*", re.IGNORECASE)
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|[合总小]计|总和) ?:?", re.IGNORECASE)


@dataclass(frozen=True)
class Shape:
    """What a row says. None, or an empty `op`, leaves the choice to the operator's usual call.

    A `batch` that `is_stacked` is one of whole products, and never a number of groups.
    """

    m: int
    n: int
    k: int
    dtype: DType
    batch: int = 1
    is_stacked: bool = False
    layout: str = "NN"
    op: str = ""
    bias: bool | None = None
    out_dtype: DType | None = None
    b_format: Format = Format.ND
    lists_sizes: bool = False


Row = tuple[str, Shape | Problem]
"""Where it stands, and what it says."""


def is_header(columns: set[str]) -> bool:
    return {"m", "n", "k"} <= columns


def read_rows(table: Table, defaults: Mapping[str, str], notes: list[str]) -> list[Row]:
    """`defaults` fill empty cells. What is left out is added to `notes`."""
    places, header = _places(table, notes), table.columns
    if _ONLY_AITERS & set(header) and "layout" not in places and not defaults.get("layout"):
        notes.append("The layout is taken as NN. AITER stores weights as n×k: that is --layout NT.")
    rows: list[Row] = []
    rounded: list[str] = []
    left_out: dict[str, list[int]] = {}
    for line, cells in table.rows(_MOST_LINES):
        cells, where = list(map(clean, cells)), table.where(line)
        if is_blank(cells) or is_header({cell.lower() for cell in cells}):
            continue
        given = {name: cells[at] for name, at in places.items() if at < len(cells) and cells[at]}
        if _TOTAL.fullmatch(next(filter(None, cells))):
            left_out.setdefault("totals", []).append(line)
        elif _NARROW_FLOAT.fullmatch(given.get("dtype", "")) and not _dtype(given["dtype"]):
            left_out.setdefault(f"there are no kernels for {given['dtype']}", []).append(line)
        elif any(cells[len(header) :]):
            raise BadShapes(
                f"{where} has more cells than the header. "
                f"Remove the extra ones, or quote any value that holds {table.delimiter!r}."
            )
        elif len(rows) == MOST_SHAPES:
            raise BadShapes(f"{table.path} has over {MOST_SHAPES:,} shapes. Split it.")
        elif "problem" in given:
            rows.append((where, _exact(given, where)))
        else:
            rows.append((where, shape_from_fields({**defaults, **given}, where)))
            rounded += filter(may_be_rounded, (given[name] for name in "mnk"))
    if rounded:
        notes.append(f"Took {some_of(rounded)} as exact, though a spreadsheet may have rounded.")
    for why, lines in left_out.items():
        notes.append(f"Skipped line{'s' * (len(lines) > 1)} {some_of(lines)}: {why}.")
    return rows


def some_of(values: list[int] | list[str], most: int = 5) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(str, values[:most])) + more


def _places(table: Table, notes: list[str]) -> dict[str, int]:
    """Each field's column."""
    header, places = table.columns, dict[str, int]()
    for column, name in _COLUMNS.items():
        if header.count(column) > 1:
            raise BadShapes(f"{table.path} has two columns named {column}. Keep one.")
        if column in header and not (name == "B" and "batch" in places):
            places.setdefault(name, header.index(column))
    read = set(places.values())
    if skipped := [title for at, title in enumerate(table.titles) if title and at not in read]:
        notes.append(f"Skipped the column{'s' * (len(skipped) > 1)} {some_of(skipped, 40)}.")
    return places


def _dtype(text: str) -> DType | None:
    return DTYPES.get(text.lower().removeprefix("torch."))


def shape_from_fields(row: Mapping[str, str], where: str) -> Shape:
    def size(column: str, default: str = "") -> int:
        text = row.get(column, "").strip() or default
        value = whole_number(text) or 0
        if not 1 <= value <= LARGEST_SIZE:
            raise BadShapes(
                f"{where}: {column} is {repr(text) if text else 'missing'}. "
                f"Give a whole number from 1 to {LARGEST_SIZE}."
            )
        return value

    def choice(column: str, spellings: Mapping[str, Value], known: str) -> Value | None:
        if not (text := row.get(column)):
            return None
        if (found := spellings.get(text.lower().removeprefix("torch."))) is None:
            raise BadShapes(f"{where}: {column} is {text!r}. Use one of {known}.")
        return found

    dtypes = ", ".join(dtype.value for dtype in DType)
    return Shape(
        *(size("m"), size("n"), size("k")),
        dtype=choice("dtype", DTYPES, dtypes) or DType.FLOAT16,
        batch=size("B" if "B" in row else "batch", "1"),
        is_stacked="B" in row,
        layout=choice("layout", {x.lower(): x for x in LAYOUTS}, ", ".join(LAYOUTS)) or "NN",
        op=row.get("op", ""),
        bias=choice("bias", _TRUTHS, "True, False"),
        out_dtype=choice("out_dtype", DTYPES, dtypes),
        b_format=choice("b_format", _FORMATS, "ND, FRACTAL_NZ") or Format.ND,
        lists_sizes=bool(choice("group_list", _LISTS_SIZES, "ends, sizes")),
    )


def layout_of(problem: Problem) -> str:
    operands = (problem.a, problem.k), (problem.b, problem.n)
    return "".join("NT"[is_transposed(*operand)] for operand in operands)


def fields_of(problem: Problem) -> dict[str, str]:
    """As much of it as a row's cells can say."""
    sizes = {name: str(getattr(problem, name)) for name in ("m", "n", "k", "batch")}
    return {
        "op": problem.op,
        **sizes,
        "dtype": problem.dtype.value,
        "layout": layout_of(problem),
        "out_dtype": (problem.out_dtype or problem.dtype).value,
        "b_format": problem.b_format.value,
    }


def _exact(given: Mapping[str, str], where: str) -> Problem:
    """The problem that a results file spells out, unless the cells beside it have been edited."""
    fix = "Empty that cell to tune what the others say."
    try:
        problem = file_format.problem_in(given["problem"])
    except (ValueError, RecursionError) as error:
        raise BadShapes(f"{where}: problem is damaged: {error}. {fix}") from None
    fields = fields_of(problem)
    edited = fields | {name: text for name, text in given.items() if name in fields}
    if shape_from_fields(edited, where) != shape_from_fields(fields, where):
        raise BadShapes(f"{where}: problem is {problem.label}, unlike the other cells. {fix}")
    return problem
