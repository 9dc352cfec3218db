"""Makes problems of what a file says, by asking the registry of operators. It imports torch."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from catlass_templates import DType, Problem
from catlass_templates.graph.fusion import Computation, Fusion, first_matmul
from catlass_templates.problem import FLOAT_DTYPES, Role
from torch_npu_inductor.cli.shapes import profiles, vendor_calls
from torch_npu_inductor.cli.shapes.profiles import Profiled, Task
from torch_npu_inductor.cli.shapes.rows import Row, Shape, some_of
from torch_npu_inductor.cli.shapes.vendor_calls import Reading, Unreadable
from torch_npu_inductor.files.sheets import BadShapes
from torch_npu_inductor.ops import Operator, operator_for, operators

MOST_OPERAND_BYTES = 64 << 30
MOST_PRODUCTS_LOG2 = 46
_NAMESPACES = re.compile(r"^((torch|torch_npu|ops|aten|npu)(\.|::))*|\.default$")


def problem_of(said: Shape | Computation, where: str) -> Computation:
    """Raises `BadShapes` unless an operator takes it and it is within the limits."""
    problem = _typed(said, where) if isinstance(said, Shape) else said
    if (op := first_matmul(problem).op) not in operators():
        raise _unknown(op, where)
    if reason := operator_for(problem).why_not(problem):
        raise BadShapes(f"{where}: for {problem.label}, {reason}. Mend that entry, or remove it.")
    for matmul in problem.parts if isinstance(problem, Fusion) else [problem]:
        if limit := _limit_passed(matmul):
            sizes = f"{matmul.m}x{matmul.n}x{matmul.k}"
            raise BadShapes(f"{where}: for {sizes}, {limit}, which is the limit. Check the sizes.")
    return problem


def without_labels(
    rows: list[Row], op_may_be_label: bool, defaults: Mapping[str, str], notes: list[str]
) -> list[Row]:
    """A column `op` that names no operator holds labels. In one that does, # starts a comment."""
    usual = defaults.get("op", "")
    texts = {(x if isinstance(x, Shape) else first_matmul(x)).op for _, x in rows} - {"", usual}
    if op_may_be_label and texts and not any(_named(text.lstrip("# ")) for text in texts):
        notes.append("Skipped the column op: it names no operator.")
        return [
            (where, dataclasses.replace(said, op=usual) if isinstance(said, Shape) else said)
            for where, said in rows
        ]
    return [row for row in rows if not (isinstance(row[1], Shape) and row[1].op.startswith("#"))]


def _named(op: str) -> Operator | None:
    return operators().get(_NAMESPACES.sub("", op.lower()))


def _unknown(op: str, where: str, otherwise: str = "") -> BadShapes:
    return BadShapes(f"{where}: op is {op!r}. Use one of {', '.join(operators())}{otherwise}.")


def _typed(shape: Shape, where: str) -> Problem:
    named = _named(shape.op)
    if shape.op and named is None:
        raise _unknown(shape.op, where, ", or rename the column if it holds labels")
    if named and isinstance(as_named := _example(named, shape), Problem):
        return as_named
    usual = next((problem for _, problem in _examples(shape)), None)
    if named:
        fix = f"Use {usual.op}, or change the other values" if usual else "Change one of them"
        raise BadShapes(f"{where}: {as_named}. {fix}.")
    if usual is None:
        wanted = [shape.dtype.value] + ["with a batch"] * (shape.batch > 1)
        wanted += ["with a bias"] * bool(shape.bias)
        wanted += [f"to {shape.out_dtype.value}"] if shape.out_dtype else []
        raise BadShapes(
            f"{where}: no operator takes {' '.join(wanted)}. Change the row or --dtype."
        )
    return usual


def _examples(shape: Shape) -> Iterator[tuple[Operator, Problem]]:
    """Each operator that takes `shape`, with its problem, from the plainest call on."""
    found = [(operator, _example(operator, shape)) for operator in operators().values()]
    taken = [(operator, made) for operator, made in found if isinstance(made, Problem)]
    return iter(sorted(taken, key=lambda pair: _oddity(*pair)))


def _oddity(operator: Operator, problem: Problem) -> tuple[int, ...]:
    return (
        (problem.out_dtype or problem.dtype) not in FLOAT_DTYPES,
        bool(problem.grouped_along),
        operator.why_vendor_may_not_win is not None,
        bool(problem.out_dtype),
        problem.out.batch > 0,
        problem.bias is not None,
        operator.name != operator.reported_as,
    )


def _example(operator: Operator, shape: Shape) -> Problem | str:
    """The operator's usual call, changed in what `shape` names, or why it takes no such call."""
    m, n, k, dtype = shape.m, shape.n, shape.k, shape.dtype
    problem = operator.example(m, n, k, dtype, shape.layout, shape.batch)
    change: dict[str, object] = {"b_format": shape.b_format}
    if problem.grouped_along:
        if shape.is_stacked and not shape.op:
            return f"{operator.name} has groups, not a batch"
        change["lists_sizes"] = shape.lists_sizes
    elif shape.is_stacked and shape.batch > 1:
        for name, step in ("a", m * k), ("b", k * n), ("out", m * n):
            change[name] = getattr(problem, name)._replace(batch=step)
    out_dtype = problem.out_dtype or dtype
    if shape.out_dtype not in (None, out_dtype):
        # A quantised product is scaled, and so may be rounded to any float.
        if dtype in FLOAT_DTYPES or not {out_dtype, shape.out_dtype} <= {*FLOAT_DTYPES}:
            return f"{operator.name} does not give {shape.out_dtype and shape.out_dtype.value}"
        change["out_dtype"] = out_dtype = shape.out_dtype or out_dtype
    if shape.bias is False:
        change |= {"bias": None, "bias_dtype": None}
    elif shape.bias and problem.bias is None:
        change["bias"] = problem.out._replace(batch=n * (problem.grouped_along == "m"), row=0)
        if dtype is DType.INT8:
            change["bias_dtype"] = DType.INT32 if problem.grouped_along else out_dtype
    problem = dataclasses.replace(problem, **change)  # type: ignore[arg-type]
    return operator.why_not(problem) or problem


def _limit_passed(problem: Problem) -> str | None:
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    # Groups share the rows of one `a` and one output, or the k of one `a` and one `b`.
    shared = 1 if problem.grouped_along else batch
    b, out = (batch if problem.grouped_along == axis else shared for axis in "mk")
    if (shared * m * k + b * k * n + out * m * n) * problem.dtype.itemsize > MOST_OPERAND_BYTES:
        return f"the operands take over {MOST_OPERAND_BYTES >> 30} GiB"
    if shared * m * n * k > 1 << MOST_PRODUCTS_LOG2:
        return f"batch×m×n×k is over 2^{MOST_PRODUCTS_LOG2}"
    return None


class Assumed(NamedTuple):
    """What the command line says of the things that a profile leaves open."""

    layout: str | None
    lists_sizes: bool


def profiled_problems(
    tasks: Mapping[Task, Profiled], assumed: Assumed, notes: list[str]
) -> dict[Problem, Profiled]:
    """Each distinct matmul, costliest first. What is skipped or assumed is added to `notes`."""
    found: dict[Problem, Profiled] = {}
    skipped: dict[tuple[str, str], list[Profiled]] = {}
    assumptions: dict[str, dict[str, None]] = {}
    for task, profiled in sorted(tasks.items(), key=lambda pair: -pair[1].total_us):
        try:
            reading = vendor_calls.read_call(task, assumed.layout)
            reading.call.lists_sizes = (
                assumed.lists_sizes and Role.GROUP_LIST in reading.call.extras
            )
            problem = _called(reading)
        except Unreadable as why:
            skipped.setdefault((task.type, str(why)), []).append(profiled)
            continue
        hf32 = problem.dtype is DType.FLOAT32 and task.hf32 in ("YES", "TRUE", "Y", "1")
        problem = dataclasses.replace(problem, allow_hf32=hf32)
        together = found.setdefault(problem, Profiled(profiled.line, profiled.simulated))
        together.times_us += profiled.times_us
        for assumption in _assumptions(reading):
            assumptions.setdefault(assumption, {})[f"{problem.m}x{problem.n}x{problem.k}"] = None
    for (kind, reason), parts in skipped.items():
        count, line = sum(x.calls for x in parts), min(x.line for x in parts)
        notes.append(f"Skipped {profiles.calls(count)} of {kind}, from line {line}: {reason}.")
    notes += [text.format(some_of(list(sizes))) for text, sizes in assumptions.items()]
    return dict(sorted(found.items(), key=lambda pair: -pair[1].total_us))


def _called(reading: Reading) -> Problem:
    """The problem that the operator which takes such operands makes of them in a model."""
    call, out = reading.call, reading.out
    if reason := call.why_no_problem():
        raise Unreadable(reason)
    m, n, k, batch = call.sizes
    is_grouped, is_scaled = Role.GROUP_LIST in call.extras, Role.SCALE in call.extras
    shape = Shape(m, n, k, call.a.element, batch, not is_grouped, reading.layouts[0])
    shape = dataclasses.replace(shape, bias=bool(call.bias), out_dtype=out.element)
    for operator, usual in _examples(shape):
        form = bool(usual.grouped_along), bool(usual.extra(Role.SCALE))
        has_axes = is_scaled or (usual.out.batch > 0) == (out.rank == 3)
        if form != (is_grouped, is_scaled) or not has_axes:
            continue
        problem = operator.read_problem(call, out)
        if isinstance(problem, Problem) and not operator.why_not(problem):
            if limit := _limit_passed(problem):
                raise Unreadable(limit)
            return problem
    scaled = " with a scale" if is_scaled else ""
    raise Unreadable(f"no operator takes {shape.dtype.value} to {out.element.value}{scaled}")


def _assumptions(reading: Reading) -> Iterator[str]:
    """Each has a place for the sizes of the matmuls that it was made for."""
    layout, *others = reading.layouts
    if others:
        yield (
            f"Assumed {layout} for {{}}: a profile does not show whether a square operand is "
            f"transposed. --layout picks {' or '.join(others)}."
        )
    if reading.was_all_fractal:
        yield (
            "Assumed that the model gives {} in ND, with no padding: all that is in FRACTAL_NZ "
            "there, the vendor may have converted."
        )
    if Role.GROUP_LIST in reading.call.extras:
        taken, other = ("sizes", "ends") if reading.call.lists_sizes else ("ends", "sizes")
        yield (
            f"Assumed that the group list of {{}} holds {taken}: a profile does not show "
            f"group_list_type. --group-list picks {other}."
        )
