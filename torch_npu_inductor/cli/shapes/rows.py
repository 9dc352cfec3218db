"""What one row of a list says, as people type it. Nothing here knows an operator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from catlass_templates import DType, Problem
from catlass_templates.graph.fusion import Computation, Fusion, first_matmul
from catlass_templates.operands import is_transposed
from catlass_templates.problem import Format
from torch_npu_inductor.files.sheets import BadShapes, whole_number
from torch_npu_inductor.tuning.store import file_format

MOST_SHAPES = 20_000
LARGEST_SIZE = 2**31 - 1
LAYOUTS = ("NN", "NT", "TN", "TT")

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
TRUTHS = _spelled(
    (True, "true yes y 1 1.0 是 wahr vrai"), (False, "false no n 0 0.0 否 falsch faux")
)
_FORMATS = _spelled((Format.ND, "nd"), (Format.FRACTAL_NZ, "fractal_nz nz"))
_LISTS_SIZES = {"ends": False, "sizes": True}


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


Row = tuple[str, Shape | Computation]
"""Where it stands, and what it says."""


def some_of(values: list[int] | list[str], most: int = 5) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(str, values[:most])) + more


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
        bias=choice("bias", TRUTHS, "True, False"),
        out_dtype=choice("out_dtype", DTYPES, dtypes),
        b_format=choice("b_format", _FORMATS, "ND, FRACTAL_NZ") or Format.ND,
        lists_sizes=bool(choice("group_list", _LISTS_SIZES, "ends, sizes")),
    )


def layout_of(problem: Problem) -> str:
    operands = (problem.a, problem.k), (problem.b, problem.n)
    return "".join("NT"[is_transposed(*operand)] for operand in operands)


def fields_of(whole: Computation) -> dict[str, str]:
    """As much of it as a row's cells can say."""
    problem = first_matmul(whole)
    sizes = {name: str(getattr(problem, name)) for name in ("m", "n", "k", "batch")}
    return {
        "op": problem.op,
        **sizes,
        "dtype": problem.dtype.value,
        "layout": layout_of(problem),
        "out_dtype": Fusion.of(whole).stores[0].dtype.value,
        "b_format": problem.b_format.value,
    }


def exact_problem(given: Mapping[str, str], where: str) -> Computation:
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
