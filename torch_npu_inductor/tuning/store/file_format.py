"""The text of a tuning file: JSON with one entry on each line, in a fixed order.

All entries are checked when a file is read, but stay text until they are asked for.
"""

import dataclasses
import json
import math
from collections.abc import Iterable
from enum import Enum
from typing import Annotated, Any

import msgspec

from catlass_templates import Problem
from torch_npu_inductor.errors import Error
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements
from torch_npu_inductor.tuning.store import HARD_KEYS, ORIGIN, Entry, Platform, format_1

FORMAT = 2
MOST_BYTES = 256 << 20
_MARK = "torch_npu_inductor_tuning_format"
_LOSERS_KEPT = 8
_FIX = "Restore it, or name another file; it has not been changed."

Line = bytes | msgspec.Raw
Section = tuple[tuple[str, str], ...]  # Its `valid_for`; empty for problems only recorded.
Sections = dict[Section, dict[int, list[Line]]]  # Lines go by their problem's `shelf`.


class BadTuningFile(Error, ValueError):
    """A tuning file cannot be used. It has been left as it is."""


def _has_strides(problem: Any) -> None:
    others = (*problem.extras, *problem.more_outputs)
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
# As `Problem`, but with bounds, with no unknown fields, and several times as fast to make.
_CheckedProblem: Any = msgspec.defstruct(
    "problem",
    [
        (each.name, _BOUNDED.get(each.name, each.type))
        + (each.default,) * (each.default is not dataclasses.MISSING)
        for each in dataclasses.fields(Problem)
    ],
    namespace={"__post_init__": _has_strides},
    forbid_unknown_fields=True,
)


class _CheckedEntry(msgspec.Struct, forbid_unknown_fields=True):
    problem: _CheckedProblem
    outcome: Measurements


class _Tuned(msgspec.Struct):
    problem: Problem
    outcome: Measurements


class _Section(msgspec.Struct, forbid_unknown_fields=True):
    valid_for: dict[str, str]
    entries: list[msgspec.Raw]


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    torch_npu_inductor_tuning_format: int
    recorded: list[msgspec.Raw]
    tuned: list[_Section]


def is_tuning_file(content: bytes) -> bool:
    start = content[:4096]
    text = start.decode(json.detect_encoding(start), "ignore")
    return text.lstrip().startswith("{") or f'"{_MARK}"' in text


def shelf(problem: Any) -> int:
    """Shared by few problems, and quick to find."""
    return hash((problem.op, problem.m, problem.n, problem.k, problem.batch))


def section_of(platform: Platform) -> Section:
    return tuple(sorted(platform.items()))


def parse(content: bytes, name: object) -> Sections:
    """The lines of the file `name`. An empty file has none."""
    if not content or content.isspace():
        return {}
    document, sections = _document(content, name), Sections()
    places = [("recorded", (), document.recorded)]
    for number, section in enumerate(document.tuned):
        if missing := [key for key in HARD_KEYS if key not in section.valid_for]:
            place = f"tuned.{number}.valid_for"
            raise BadTuningFile(f"{name} is damaged at {place}: it has no {missing[0]}. {_FIX}")
        if document.torch_npu_inductor_tuning_format == 1:
            section.valid_for[ORIGIN] = format_1.ORIGIN
        places.append((f"tuned.{number}.entries", section_of(section.valid_for), section.entries))  # type: ignore[arg-type]
    for place, key, lines in places:
        shelves = sections.setdefault(key, {})
        check = msgspec.json.Decoder(_CheckedEntry if key else _CheckedProblem).decode
        for number, line in enumerate(lines):
            try:
                checked = check(line)
            except (ValueError, RecursionError) as error:
                raise BadTuningFile(
                    f"{name} is damaged at {place}.{number}: {error}. {_FIX}"
                ) from None
            shelves.setdefault(shelf(checked.problem if key else checked), []).append(line)
    return sections


def _document(content: bytes, name: object) -> _Document:
    try:
        if (encoding := json.detect_encoding(content)) != "utf-8":
            content = content.decode(encoding).encode()
        content = format_1.as_json(content)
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
        return Entry(msgspec.json.decode(line, type=Problem))
    tuned = msgspec.json.decode(line, type=_Tuned)
    stored, times_us = tuned.outcome.choices, tuned.outcome.times_us
    names = tuned.outcome.kernel, *stored, *sorted(times_us, key=times_us.__getitem__)
    names += tuple(tuned.outcome.rejected)
    choices = {name: stored.get(name) or format_1.fields_of(name) for name in names}
    return Entry(
        tuned.problem, dict(section), msgspec.structs.replace(tuned.outcome, choices=choices)
    )


def problem_in(text: str) -> Problem:
    """One that is spelled as in a file. Raises ValueError."""
    msgspec.json.decode(text, type=_CheckedProblem)
    return msgspec.json.decode(text, type=Problem)


def entries_in(sections: Sections) -> Iterable[Entry]:
    for section, shelves in sections.items():
        for lines in shelves.values():
            yield from (entry_of(section, line) for line in lines)


def line_of(entry: Entry) -> bytes:
    fields = problem_fields(entry.problem)
    if entry.measurements:
        fields = {"problem": fields, "outcome": msgspec.to_builtins(_abridged(entry.measurements))}
    return json.dumps(fields).encode()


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


def render(sections: Sections) -> bytes:
    def listed(items: Iterable[bytes], indent: bytes) -> bytes:
        return b"[" + b",".join(b"\n%s  %s" % (indent, item) for item in items) + b"\n%s]" % indent

    def lines(section: Section) -> list[bytes]:
        shelves = sections.get(section, {}).values()
        return sorted(msgspec.json.format(line, indent=0) for each in shelves for line in each)

    tuned = (
        b'{"valid_for": %s,\n     "entries": %s}'
        % (json.dumps(dict(section)).encode(), listed(entries, b"    "))
        for section in sorted(sections)
        if section and (entries := lines(section))
    )
    parts = _MARK.encode(), FORMAT, listed(lines(()), b"  "), listed(tuned, b"  ")
    return b'{\n  "%s": %d,\n  "recorded": %s,\n  "tuned": %s\n}\n' % parts
