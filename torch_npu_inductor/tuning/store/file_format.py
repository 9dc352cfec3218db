"""The text of a tuning file: JSON with one entry on each line, in a fixed order.

All entries are checked when a file is read, but stay text until they are asked for.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from catlass_templates import Problem
from catlass_templates.graph.fusion import Computation, Fusion, Input, Store
from torch_npu_inductor.errors import Error
from torch_npu_inductor.files.outputs import TUNING_FILE_MARK as _MARK
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements, ranked
from torch_npu_inductor.tuning.store import HARD_KEYS, Entry, Platform, kernel_names, old_formats
from torch_npu_inductor.tuning.store.coverage import EVERYTHING, Coverage
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem, KernelCall

FORMAT = 3
MOST_BYTES = 256 << 20
_LOSERS_KEPT = 8
_FIX = "Restore it, or name another file; it has not been changed."

Line = bytes | msgspec.Raw | old_formats.InFractals
Section = tuple[tuple[str, str], ...]  # Its `valid_for`; empty for problems only recorded.


class BadTuningFile(Error, ValueError):
    """A tuning file cannot be used. It has been left as it is."""


@dataclasses.dataclass
class Contents:
    """What a file holds. In each section, the lines go by their problem's `shelf`."""

    sections: dict[Section, dict[int, list[Line]]] = dataclasses.field(default_factory=dict)
    covers: Coverage = EVERYTHING

    def lines_near(self, section: Section, problem: Any) -> list[Line]:
        return self.sections.setdefault(section, {}).setdefault(shelf(problem), [])

    def find(self, section: Section, problem: AnyProblem) -> Entry | None:
        lines = self.sections.get(section, {}).get(shelf(problem), ())
        entries = (entry_of(section, line) for line in reversed(lines))
        return next((entry for entry in entries if entry.problem == problem), None)

    def put(self, entry: Entry) -> None:
        """It replaces the entry for its problem and platform."""
        self.remove(entry)
        self.lines_near(section_of(entry.valid_for), entry.problem).append(line_of(entry))

    def remove(self, entry: Entry) -> None:
        section = section_of(entry.valid_for)
        lines = self.lines_near(section, entry.problem)
        lines[:] = [each for each in lines if entry_of(section, each).problem != entry.problem]


def _has_strides(problem: Any) -> None:
    others = getattr(problem, "extras", None)
    if others is None:
        others = *problem.stores, *problem.inputs, *filter(None, [problem.prologue])
        counts = *(x.rows for x in problem.stores), *(x.blocks for x in problem.inputs)
        if not all(0 <= count < 2**31 for count in counts):
            raise ValueError("rows and blocks must be from 0 to 2**31 - 1")
    if others and not all(0 <= step < 2**62 for each in others for step in each.strides):
        raise ValueError("strides must be from 0 to 2**62 - 1")


_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Step = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Steps = tuple[_Step, _Step, _Step]
_BOUNDED: dict[str, Any] = {
    **dict.fromkeys(("m", "n", "k", "batch"), _Size),
    **dict.fromkeys(("a", "b", "out"), _Steps),
    "bias": _Steps | None,
}


def _checked_form(
    kind: Any, bounded: dict[str, Any], without: str = "", ignored: Iterable[str] = ()
) -> Any:
    """As `kind`, but with bounds, with no unknown fields, and several times as fast to make."""
    fields: Any = [
        (each.name, bounded.get(each.name, each.type))
        + (each.default,) * (each.default is not dataclasses.MISSING)
        for each in dataclasses.fields(kind)
        if each.name != without
    ]
    fields += [(name, Any, None) for name in ignored]
    checks = {"__post_init__": _has_strides} if bounded else {}
    return msgspec.defstruct(kind.__name__, fields, namespace=checks, forbid_unknown_fields=True)


_SOME = msgspec.Meta(min_length=1)
_CheckedProblem = _checked_form(Problem, _BOUNDED, without="epilogue")
_CheckedStore, _CheckedInput = _checked_form(Store, {}), _checked_form(Input, {})
_PARTS: dict[str, Any] = {
    "matmuls": Annotated[list[_CheckedProblem], _SOME],  # type: ignore[valid-type]
    "stores": Annotated[list[_CheckedStore], _SOME],  # type: ignore[valid-type]
    "terms": tuple[_CheckedProblem | None, ...],  # type: ignore[valid-type]
    "inputs": tuple[_CheckedInput, ...],  # type: ignore[valid-type]
}
_SUMMARY = "op", "m", "n", "k", "epilogue"
_CheckedFusion = _checked_form(Fusion, _PARTS, ignored=_SUMMARY)
_CheckedCall = _checked_form(KernelCall, {})
_CHECKED = {Problem: _CheckedProblem, Fusion: _CheckedFusion, KernelCall: _CheckedCall}
_Kind = TypeVar("_Kind")


class _Tuned(msgspec.Struct, Generic[_Kind], forbid_unknown_fields=True):
    problem: _Kind
    outcome: Measurements


class _Section(msgspec.Struct, forbid_unknown_fields=True):
    valid_for: dict[str, str]
    entries: list[msgspec.Raw]


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    torch_npu_inductor_tuning_format: int
    recorded: list[msgspec.Raw]
    tuned: list[_Section]
    covers: Coverage | None = None


def is_tuning_file(content: bytes) -> bool:
    start = content[:4096]
    text = start.decode(json.detect_encoding(start), "ignore")
    return text.lstrip().startswith("{") or f'"{_MARK}"' in text


def shelf(problem: Any) -> int:
    """Quick to find, and shared only by problems that differ in a dtype, a format or a flag."""
    if hasattr(problem, "tensors"):
        return hash((problem.kernel, problem.tensors, problem.key))
    if hasattr(problem, "matmuls"):
        stored = ((each.node, each.strides) for each in problem.stores)
        return hash((*map(shelf, problem.matmuls), *stored, *(x.strides for x in problem.inputs)))
    sizes = problem.op, problem.m, problem.n, problem.k, problem.batch
    strides = problem.a, problem.b, problem.out, problem.bias, *(x.strides for x in problem.extras)
    return hash((sizes, strides, problem.alpha, problem.beta))


def section_of(platform: Platform) -> Section:
    return tuple(sorted(platform.items()))


def parse(content: bytes, name: object) -> Contents:
    """The file `name`, in today's form whatever its format. An empty file has no entries."""
    if not content or content.isspace():
        return Contents()
    document = _document(content, name)
    version = document.torch_npu_inductor_tuning_format
    contents = Contents(covers=document.covers or EVERYTHING)
    upgrade = old_formats.Upgrade(version, shelf)
    for line, problem in _checked(document.recorded, False, name, "recorded"):
        contents.lines_near((), problem).append(upgrade.with_roles(problem, line))
    for number, section in enumerate(document.tuned):
        if missing := [key for key in HARD_KEYS if key not in section.valid_for]:
            place = f"tuned.{number}.valid_for"
            raise BadTuningFile(f"{name} is damaged at {place}: it has no {missing[0]}. {_FIX}")
        key = section_of(upgrade.begin(section.valid_for))
        for line, problem in _checked(section.entries, True, name, f"tuned.{number}.entries"):
            line = upgrade.with_roles(problem, line)
            contents.lines_near(key, problem).append(line)
            if not isinstance(problem, _CheckedCall):
                upgrade.note(problem, line)
    for platform, place_in_section, implied in upgrade.implied_entries():
        contents.sections[section_of(platform)][place_in_section].append(implied)
    contents.covers &= upgrade.covers
    return contents


def _checked(
    lines: list[msgspec.Raw], is_tuned: bool, name: object, place: str
) -> Iterator[tuple[msgspec.Raw, Any]]:
    """Each line in today's form, with its problem."""
    for number, line in enumerate(lines):
        try:
            yield _check(line, is_tuned)
        except (ValueError, RecursionError) as error:
            raise BadTuningFile(f"{name} is damaged at {place}.{number}: {error}. {_FIX}") from None


def _check(line: msgspec.Raw, is_tuned: bool) -> tuple[msgspec.Raw, Any]:
    try:
        found = _decoder(_CheckedProblem, is_tuned)(line)
    except msgspec.ValidationError:
        line = old_formats.with_fusion(line, is_tuned, problem_fields)
        found = _decoder(_CHECKED[_kind_of(line, is_tuned)], is_tuned)(line)
    return line, found.problem if is_tuned else found


@functools.cache
def _decoder(kind: Any, is_tuned: bool) -> Callable[[Any], Any]:
    return msgspec.json.Decoder(_Tuned[kind] if is_tuned else kind).decode


def _kind_of(line: bytes | msgspec.Raw, is_tuned: bool) -> type:
    fields = _decoder(dict, False)(line)
    problem = fields.get("problem") if is_tuned else fields
    names = problem if isinstance(problem, dict) else {}
    return Fusion if "matmuls" in names else KernelCall if "tensors" in names else Problem


def _decoded(line: bytes, is_tuned: bool) -> Any:
    try:
        return _decoder(Problem, is_tuned)(line)
    except msgspec.ValidationError:
        return _decoder(_kind_of(line, is_tuned), is_tuned)(line)


def _document(content: bytes, name: object) -> _Document:
    try:
        if (encoding := json.detect_encoding(content)) != "utf-8":
            content = content.decode(encoding).encode()
        content = old_formats.as_json(content)
        try:
            document = msgspec.json.decode(content, type=_Document)
        except msgspec.ValidationError:  # Its version may explain that.
            fields = msgspec.json.decode(content)
            _check_version(fields.get(_MARK) if isinstance(fields, dict) else None, name)
            raise
    except BadTuningFile:
        raise
    except (ValueError, RecursionError) as error:
        raise BadTuningFile(
            f"{name} is damaged, or is not a tuning file: {error}. {_FIX}"
        ) from None
    _check_version(document.torch_npu_inductor_tuning_format, name)
    return document


def _check_version(version: object, name: object) -> None:
    if type(version) is not int or version < 1:
        fault = f"it has no {_MARK}" if version is None else f"its {_MARK} is {version!r:.40}"
        raise BadTuningFile(f"{name} is not a tuning file: {fault}. {_FIX}")
    if version > FORMAT:
        raise BadTuningFile(
            f"{name} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade torch-npu-inductor; the file has not been changed."
        )


def entry_of(section: Section, line: Line) -> Entry:
    if not section:
        return Entry(_decoded(bytes(line), False))
    tuned = _decoded(bytes(line), True)
    outcome = tuned.outcome
    # JSON gives keys no order, and tools sort them.
    times_us = dict(sorted(outcome.times_us.items(), key=lambda pair: pair[::-1]))
    rejected = dict(sorted(outcome.rejected.items()))
    names = outcome.kernel, *ranked(outcome.choices, times_us), *times_us, *rejected
    unlisted = _of_a_user if isinstance(tuned.problem, KernelCall) else kernel_names.fields_of
    choices = {name: outcome.choices.get(name) or unlisted(name) for name in names}
    choices = {name: old_formats.with_template(name, each) for name, each in choices.items()}
    in_order = msgspec.structs.replace(
        outcome, times_us=times_us, rejected=rejected, choices=choices
    )
    return Entry(tuned.problem, dict(section), in_order)


def _of_a_user(name: str) -> ChoiceFields:
    return ChoiceFields("ascendc")


def problem_in(text: str | bytes) -> Computation:
    """A matmul or a fusion that is spelled as in a file. Raises ValueError."""
    line, problem = _check(msgspec.Raw(text), False)
    if isinstance(problem, _CheckedCall):
        raise ValueError("it is no matmul")
    return _decoded(bytes(line), False)


def entries_in(contents: Contents) -> Iterable[Entry]:
    for section, shelves in contents.sections.items():
        for lines in shelves.values():
            yield from (entry_of(section, line) for line in lines)


def line_of(entry: Entry) -> bytes:
    fields = _summary(entry.problem) | problem_fields(entry.problem)
    if entry.measurements:
        fields = {"problem": fields, "outcome": msgspec.to_builtins(_abridged(entry.measurements))}
    return json.dumps(fields).encode()


def _summary(problem: AnyProblem) -> dict[str, Any]:
    """For people and their scripts, a fusion's line starts as a matmul's does. It is never read."""
    if not isinstance(problem, Fusion):
        return {}
    first, n = problem.matmuls[0], sum(matmul.n for matmul in problem.matmuls)
    return dict(zip(_SUMMARY, (first.op, first.m, n, first.k, problem.names), strict=True))


def _abridged(measurements: Measurements) -> Measurements:
    """What is worth reading and diffing: the best of each kind, and a few more times, to 10 ns."""
    times_us, best = measurements.times_us, dict[object, tuple[str, ChoiceFields]]()
    for name, fields in measurements.choices.items():
        if name in times_us or name == measurements.kernel:
            best.setdefault((fields.backend, fields.unfused), (name, fields))
    choices, by_time = dict(best.values()), sorted(times_us, key=times_us.__getitem__)
    kept = {*choices, *by_time[: _LOSERS_KEPT + 1]}
    times = {name: round(times_us[name], 2) for name in by_time if name in kept}
    return msgspec.structs.replace(measurements, times_us=times, choices=choices, launches={})


def problem_fields(value: Any) -> Any:
    """A problem, or a part of one, as JSON values. Defaults are left out."""
    if dataclasses.is_dataclass(value):
        pairs = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
        return {each.name: problem_fields(part) for each, part in pairs if part != each.default}
    if isinstance(value, tuple):
        return list(map(problem_fields, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.value if isinstance(value, Enum) else value


def render(contents: Contents) -> bytes:
    sections = contents.sections

    def listed(items: Iterable[bytes], indent: bytes) -> bytes:
        return b"[" + b",".join(b"\n%s  %s" % (indent, item) for item in items) + b"\n%s]" % indent

    def lines(section: Section) -> list[bytes]:
        shelves = sections.get(section, {}).values()
        return sorted(msgspec.json.format(bytes(x), indent=0) for each in shelves for x in each)

    tuned = (
        b'{"valid_for": %s,\n     "entries": %s}'
        % (json.dumps(dict(section)).encode(), listed(entries, b"    "))
        for section in sorted(sections)
        if section and (entries := lines(section))
    )
    covers = json.dumps(msgspec.to_builtins(contents.covers)).encode()
    parts = _MARK.encode(), FORMAT, covers, listed(lines(()), b"  "), listed(tuned, b"  ")
    return b'{\n  "%s": %d,\n  "covers": %s,\n  "recorded": %s,\n  "tuned": %s\n}\n' % parts
