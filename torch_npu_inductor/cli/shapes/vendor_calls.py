"""The call that a row of a profile stands for. A row shows operands as they are stored."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from catlass_templates import DType
from catlass_templates.problem import FLOAT_DTYPES, Format, Role
from torch_npu_inductor.cli.shapes.profiles import Task
from torch_npu_inductor.cli.shapes.rows import DTYPES, LARGEST_SIZE, LAYOUTS
from torch_npu_inductor.ops import Call, Operand
from torch_npu_inductor.ops.operands import torch_dtype

_VENDOR_TYPE = re.compile(
    r"(?:(?P<plain>(batch)?matmul)|(?P<quant>quantbatchmatmul)|(?P<grouped>groupedmatmul))(v\d)?",
    re.IGNORECASE,
)
# The vendor's inputs after the two matrices. None is one that no operator of ours takes.
_INPUTS: dict[str, list[Role | None]] = {
    "plain": [Role.BIAS, None],
    "quant": [Role.SCALE, None, Role.BIAS, Role.TOKEN_SCALE],
    "grouped": [Role.BIAS, Role.SCALE, None, None, None, Role.GROUP_LIST, Role.TOKEN_SCALE],
}
_EXTRAS: tuple[Role, ...] = Role.GROUP_LIST, Role.SCALE, Role.TOKEN_SCALE  # In a problem's order.
_SIZES = re.compile(r"[0-9]{1,10}(,[0-9]{1,10}){0,7}")


class Unreadable(Exception):
    """Why a row of a profile is skipped."""


class Reading(NamedTuple):
    """`layouts` are all that fit the row; the first is the one in `call`."""

    call: Call
    out: Operand
    layouts: list[str]
    was_all_fractal: bool


class _Stored(NamedTuple):
    """In FRACTAL_NZ, the last two sizes are rounded up to those of `block`."""

    shape: tuple[int, ...]
    dtype: DType
    block: tuple[int, int] | None = None

    def holds(self, rows: int, columns: int, order: str) -> bool:
        sizes = (columns, rows) if order == "T" else (rows, columns)
        padded = (x + -x % step for x, step in zip(sizes, self.block or (1, 1), strict=True))
        return tuple(padded) == self.shape[-2:]


def read_call(task: Task, layout: str | None) -> Reading:
    """`layout` is taken where the row leaves that open. Raises `Unreadable`."""
    if not (match := _VENDOR_TYPE.fullmatch(task.type)):
        raise Unreadable("no operator of ours stands for that type")
    kind = next(name for name in _INPUTS if match[name])
    inputs = _operands(task.input_shapes, task.input_dtypes, task.input_formats)
    a, b, *others = inputs + [None] * (2 - len(inputs))
    out, *more = _operands(task.output_shapes, task.output_dtypes or "-", task.output_formats, a)
    if not (a and b and out) or any(more) or min(len(x.shape) for x in (a, b, out)) < 2:
        raise Unreadable("its shapes are not those of two matrices and one product")
    if a.dtype not in (*FLOAT_DTYPES, DType.INT8):
        raise Unreadable(f"only a recording gives the problem of a matmul in {a.dtype.value}")
    roles = _roles(kind, others, a, out)
    if kind == "plain" and Role.BIAS in roles:
        # The vendor widens a bias to float32 on its way to the kernel.
        roles[Role.BIAS] = roles[Role.BIAS]._replace(dtype=out.dtype)
    tokens = roles.get(Role.TOKEN_SCALE)
    if (
        kind != "grouped"
        and len(b.shape) == 2
        and not (tokens and tokens.shape == out.shape[-2:-1])
    ):
        a, out = _rows_folded(a, out)

    # Of square operands, a matrix of floats is most often a linear layer's weight.
    is_linear = kind == "plain" and len(out.shape) == 2
    usual = "TN" if kind == "grouped" and len(b.shape) == 2 else "NT" if is_linear else "NN"
    depths = _depths(a, b, out, sorted(LAYOUTS, key=lambda x: (x != layout, x != usual)))
    if kind == "grouped":
        depths = {order: k for order, k in depths.items() if order[0] == usual[0]}
    if not depths:
        raise Unreadable("its operands' shapes do not give its output's")
    (order, k), (m, n) = next(iter(depths.items())), out.shape[-2:]

    def matrices(x: _Stored, rows: int, columns: int, order: str) -> Operand:
        """torch makes one batch axis of several, and expands an operand that has none."""
        count, batch = math.prod(x.shape[:-2]), math.prod(out.shape[:-2])
        shape, steps = (rows, columns), (1, rows) if order == "T" else (columns, 1)
        if len(x.shape) == 2 and (kind != "plain" or len(out.shape) == 2):
            return _operand(shape, steps, x.dtype)
        step = rows * columns * (count > 1 or batch == 1)
        return _operand((max(count, batch), *shape), (step, *steps), x.dtype)

    left, right = matrices(a, m, k, order[0]), matrices(b, k, n, order[1])
    # Models keep only weights in FRACTAL_NZ. With `a` in it too, the vendor has converted both.
    was_all_fractal = bool(a.block or out.block)
    if b.block and not was_all_fractal:
        right = dataclasses.replace(right, format=Format.FRACTAL_NZ)
    given = {role: _contiguous(x) for role, x in roles.items()}
    extras = {role: given[role] for role in _EXTRAS if role in given}
    batch = given[Role.GROUP_LIST].shape[0] if kind == "grouped" else math.prod(out.shape[:-2])
    if max(batch, m, n, k) > LARGEST_SIZE:
        raise Unreadable(f"a size is over {LARGEST_SIZE}")
    call = Call(left, right, given.get(Role.BIAS), extras, batch)
    return Reading(call, matrices(out, m, n, "N"), list(depths), was_all_fractal)


def _operands(
    shapes: str, dtypes: str, formats: str, like: _Stored | None = None
) -> list[_Stored | None]:
    """None for one that is absent. A dtype of `-` is that of `like`."""
    found: list[_Stored | None] = []
    names, layouts = dtypes.replace(" ", "").split(";"), formats.replace(" ", "").split(";")
    for place, text in enumerate(shapes.replace(" ", "").split(";")):
        name = names[place].removeprefix("DT_").lower() if place < len(names) else ""
        layout = layouts[place].removeprefix("FORMAT_") if place < len(layouts) else ""
        if text and not _SIZES.fullmatch(text):
            raise Unreadable("its shapes are not lists of sizes")
        shape = tuple(map(int, text.split(","))) if text else (0,)
        if 0 in shape:
            found.append(None)
            continue
        # torch holds the vendor's encoded scales as int64.
        dtype = like.dtype if like and name == "-" else DTYPES.get(name.replace("uint64", "int64"))
        if dtype is None:
            raise Unreadable(f"there are no kernels for {name or 'an operand without a dtype'}")
        if layout == "FRACTAL_NZ" and len(shape) >= 4:
            *batch, across, down, rows, columns = shape
            found.append(_Stored((*batch, down * rows, across * columns), dtype, (rows, columns)))
        elif layout.startswith("FRACTAL") and layout != "FRACTAL_NZ":
            raise Unreadable(f"there are no kernels for {layout}")
        else:
            found.append(_Stored(shape, dtype, (1, 1) if layout == "FRACTAL_NZ" else None))
    return found


def _roles(
    kind: str, others: Sequence[_Stored | None], a: _Stored, out: _Stored
) -> dict[Role, _Stored]:
    present = [x for x in others if x]
    roles = _INPUTS[kind]
    if kind != "plain" and len(others) == len(present):  # Absent ones may have been left out.
        roles, others = _roles_by_look(kind, present, a, out), present
    found = {role: x for role, x in zip(roles, others, strict=False) if role and x}
    if len(found) < len(present):
        raise Unreadable("it has inputs that no kernel takes, such as an offset")
    if kind == "grouped" and Role.GROUP_LIST not in found:
        raise Unreadable("it has no group list")
    return found


def _roles_by_look(
    kind: str, present: Sequence[_Stored], a: _Stored, out: _Stored
) -> list[Role | None]:
    roles: list[Role | None] = []
    for place, x in enumerate(present):
        is_last, is_vector = place == len(present) - 1, len(x.shape) == 1
        lengths = out.shape[-2], math.prod(out.shape[:-1])
        if kind == "grouped" and x.dtype is DType.INT64 and is_vector:
            roles.append(Role.GROUP_LIST)
        elif x.dtype is DType.INT32 or a.dtype in FLOAT_DTYPES:
            roles.append(Role.BIAS)
        elif Role.SCALE not in roles:
            roles.append(Role.SCALE)
        elif is_last and is_vector and x.dtype is DType.FLOAT32 and x.shape[0] in lengths:
            roles.append(Role.TOKEN_SCALE)
        else:
            roles.append(Role.BIAS if kind == "quant" else None)
    return roles


def _rows_folded(a: _Stored, out: _Stored) -> tuple[_Stored, _Stored]:
    """As torch does with a batch that meets one matrix."""
    if len(a.shape) == 2 or a.shape[:-1] != out.shape[:-1]:
        return a, out
    rows = math.prod(a.shape[:-1])
    return a._replace(shape=(rows, a.shape[-1])), out._replace(shape=(rows, out.shape[-1]))


def _depths(a: _Stored, b: _Stored, out: _Stored, layouts: Sequence[str]) -> dict[str, int]:
    """k in each layout that gives the output's shape."""
    (m, n), depths = out.shape[-2:], {}
    for layout in layouts:
        k = a.shape[-2 if layout[0] == "T" else -1]
        if a.block and not b.block:
            k = b.shape[-1 if layout[1] == "T" else -2]
        if a.holds(m, k, layout[0]) and b.holds(k, n, layout[1]):
            depths[layout] = k
    return depths


def _operand(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Operand:
    return Operand(shape, strides, torch_dtype(dtype), torch.device("meta"))


def _contiguous(x: _Stored) -> Operand:
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    return _operand(x.shape, strides, x.dtype)
