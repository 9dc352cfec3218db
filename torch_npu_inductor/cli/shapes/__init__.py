"""Reads the problems that a user lists: `MxNxK`, a CSV file, a profile or a tuning file.

Reading takes two steps, since operators import torch, which is slow and fixes the simulated chip.
`read_listing` finds every mistake that needs no operator, and `Listing.problems` the others.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from catlass_templates import Problem
from catlass_templates.graph.fusion import Computation, first_matmul
from torch_npu_inductor.cli.shapes import lists, profiles
from torch_npu_inductor.cli.shapes.profiles import Profiled, Task
from torch_npu_inductor.cli.shapes.rows import MOST_SHAPES, Row, shape_from_fields
from torch_npu_inductor.files import sheets
from torch_npu_inductor.files.sheets import BadShapes, Table
from torch_npu_inductor.tuning.store import file_format
from torch_npu_inductor.tuning.store.coverage import EVERYTHING, OF_PROFILES, Coverage
from torch_npu_inductor.tuning.store.kernel_call import ONLY_ITS_PROGRAM_TUNES, KernelCall

__all__ = ["BadShapes", "Listed", "Listing", "problem_from_fields", "read_listing", "read_problems"]

MOST_FILE_BYTES = 16 << 20
_SHAPE = re.compile(r"([^x×*/\\]+)[x×*]([^x×*/\\]+)[x×*]([^x×*/\\]+)", re.IGNORECASE)
_ANY_SIZES = {"m": "1", "n": "1", "k": "1"}


class Listed(NamedTuple):
    """`notes` say what was skipped or assumed. Only a profile fills `profiled`."""

    problems: list[Computation]
    profiled: Mapping[Problem, Profiled]
    notes: list[str]


@dataclass
class Listing:
    name: str
    defaults: Mapping[str, str]
    rows: list[Row] = field(default_factory=list)
    tasks: Mapping[Task, Profiled] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    op_may_be_label: bool = False
    covers: Coverage = EVERYTHING
    """What its source could have listed."""

    def problems(self) -> Listed:
        """It imports torch."""
        from torch_npu_inductor.cli.shapes import problems

        notes, usual = list(self.notes), shape_from_fields({**self.defaults, **_ANY_SIZES}, "")
        layout = usual.layout if self.defaults.get("layout") else None
        assumed = problems.Assumed(layout, usual.lists_sizes)
        profiled = problems.profiled_problems(self.tasks, assumed, notes)
        made: dict[object, Computation] = {}
        rows = problems.without_labels(self.rows, self.op_may_be_label, self.defaults, notes)
        for where, said in rows:
            if said not in made:
                made[said] = problems.problem_of(said, where)
        if not (made or profiled):
            raise _nothing_in(self.name, notes)
        return Listed([*profiled, *(made[said] for _, said in rows)], profiled, notes)


def read_listing(argument: str, dtype: str = "float16", **defaults: str) -> Listing:
    """The file `argument` if there is one, else the shape that it spells as `MxNxK`.

    `dtype` and `defaults` fill the columns that a shape leaves empty.
    """
    listing, path = Listing(argument, {"dtype": dtype, **defaults}), Path(argument)
    for name, value in listing.defaults.items():
        shape_from_fields({**_ANY_SIZES, name: value}, f"--{name.replace('_', '-')}")
    shape = _SHAPE.fullmatch(argument)
    if shape and not path.suffix[1:].isalpha() and not os.path.exists(path):  # noqa: PTH110
        sizes = dict(zip("mnk", shape.groups(), strict=True))
        listing.rows = [(argument, shape_from_fields({**listing.defaults, **sizes}, argument))]
        return listing
    with sheets.opened(path) as source:
        if file_format.is_tuning_file(source.head):
            contents = file_format.parse(source.whole(file_format.MOST_BYTES), path)
            listing.rows, listing.covers = _entries(path, contents, listing.notes), contents.covers
        elif (table := Table.find(source, _most_bytes_under)) is None:
            raise BadShapes(
                f"{path} has no header with the columns m, n and k. Add one, such as `m,n,k`, "
                "or give a profiler's kernel_details.csv or op_summary_*.csv."
            )
        elif lists.is_header(set(table.columns)):
            listing.rows, listing.op_may_be_label = lists.read(
                table, listing.defaults, listing.notes
            )
        else:
            listing.tasks, listing.covers = profiles.read_tasks(table, listing.notes), OF_PROFILES
    if not (listing.rows or listing.tasks):
        raise _nothing_in(argument, listing.notes)
    return listing


def read_problems(argument: str, dtype: str = "float16", **defaults: str) -> list[Computation]:
    """Both steps at once."""
    return read_listing(argument, dtype, **defaults).problems().problems


def problem_from_fields(row: Mapping[str, str], where: str) -> Problem:
    """It imports torch, unless a cell is bad."""
    listing = Listing(where, {}, [(where, shape_from_fields(row, where))])
    return first_matmul(listing.problems().problems[0])


def _most_bytes_under(columns: set[str]) -> int | None:
    if lists.is_header(columns):
        return MOST_FILE_BYTES
    return profiles.MOST_BYTES if profiles.is_header(columns) else None


def _entries(path: Path, contents: file_format.Contents, notes: list[str]) -> list[Row]:
    found: dict[Computation, None] = {}
    for entry in file_format.entries_in(contents):
        if isinstance(entry.problem, KernelCall):
            note = f"{entry.problem.kernel} is left out: {ONLY_ITS_PROGRAM_TUNES}."
            notes += [note] * (note not in notes)
            continue
        found[entry.problem] = None
        if len(found) > MOST_SHAPES:
            raise BadShapes(f"{path} has over {MOST_SHAPES:,} shapes. Split it.")
    return [(str(path), problem) for problem in found]


def _nothing_in(name: str, notes: list[str]) -> BadShapes:
    fix = " ".join(notes) or "Add a row for each matmul, or record some."
    return BadShapes(f"{name} has no shapes to tune. {fix}")
