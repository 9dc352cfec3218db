"""A tuning file on disk, which several processes may read and add to at once."""

import contextlib
import errno
import hashlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from catlass_templates import Problem
from torch_npu_inductor.files import remove_drafts, write_atomically
from torch_npu_inductor.tuning.store import (
    ORIGIN,
    Entry,
    Platform,
    differences,
    file_format,
    format_1,
)
from torch_npu_inductor.tuning.store.file_format import BadTuningFile, Section


class StaleEntryWarning(UserWarning):
    """The tuning file has the problem, but for another chip or for other versions."""


class TuningFile:
    """A `Store`. Every method sees what is on disk now, and a missing file is an empty one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sections: file_format.Sections = {}
        self._seen: object = None
        self._has_warned = False

    def is_empty(self) -> bool:
        self._refresh()
        return not any(self._sections.values())

    def entries(self) -> list[Entry]:
        self._refresh()
        return list(file_format.entries_in(self._sections))

    def entries_of(self, problem: Problem) -> list[Entry]:
        """Its own, and those of format 1 for its ND twin: that format knew no FRACTAL_NZ."""
        self._refresh()
        own = [entry for section in self._sections if (entry := self._find(section, problem))]
        plain = problem.in_plain_formats()
        old = (self._find(section, plain) for section in self._old_sections() if plain != problem)
        return [*own, *filter(None, old)]

    def get(self, problem: Problem, platform: Platform) -> Entry | None:
        """The measured entry that comes nearest to `platform`. It may still be of no use there."""

        def distance(entry: Entry) -> tuple[int, ...]:
            hard, conditions, soft = map(len, differences(entry.valid_for, platform))
            return hard, conditions, entry.problem != problem, soft

        measured = (entry for entry in self.entries_of(problem) if entry.measurements)
        return min(measured, key=distance, default=None)

    def predates(self, problem: Problem) -> bool:
        """Whether a program may have run strictly from it when `problem` was not yet tuned."""
        self._refresh()
        return bool(self._old_sections()) and not format_1.had_to_hold(problem)

    def digest(self, problems: Iterable[Problem]) -> str:
        """Changes with any entry that could serve one of `problems`."""
        found = (entry for problem in problems for entry in self.entries_of(problem))
        texts = sorted(repr((entry.valid_for, file_format.line_of(entry))) for entry in found)
        return hashlib.sha256(repr((texts, bool(self._old_sections()))).encode()).hexdigest()[:32]

    def put(self, entry: Entry) -> None:
        """It replaces the entry for its problem and platform; all others stay. Raises OSError."""
        with self._changing():
            self._replace(entry, entry)

    def merge(self, entries: Iterable[Entry]) -> None:
        """Adds entries. Of two for one problem and platform, the faster one stays."""
        with self._as_command(), self._changing():
            for entry in entries:
                old = self._find(file_format.section_of(entry.valid_for), entry.problem)
                if old is None or _time_then_text(entry) < _time_then_text(old):
                    self._replace(entry, entry)

    def remove(self, entries: Iterable[Entry]) -> None:
        with self._as_command(), self._changing():
            for entry in entries:
                self._replace(entry, None)

    def require_writable(self) -> None:
        """Raises `BadTuningFile` now for a file that could not take hours of results later."""
        self.merge(())

    def warn_of_versions(self, changes: Sequence[str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.path} was tuned with {'; '.join(changes)}. Its winners are verified again "
                f"and used; `npu-inductor refresh {self.path}` also times them again.",
                StaleEntryWarning,
                stacklevel=1,
            )

    def _old_sections(self) -> list[Section]:
        return [section for section in self._sections if (ORIGIN, format_1.ORIGIN) in section]

    def _find(self, section: Section, problem: Problem) -> Entry | None:
        lines = self._sections.get(section, {}).get(file_format.shelf(problem), ())
        entries = (file_format.entry_of(section, line) for line in reversed(lines))
        return next((entry for entry in entries if entry.problem == problem), None)

    def _replace(self, old: Entry, new: Entry | None) -> None:
        section, problem = file_format.section_of(old.valid_for), old.problem
        lines = self._sections.setdefault(section, {}).setdefault(file_format.shelf(problem), [])
        lines[:] = [
            each for each in lines if file_format.entry_of(section, each).problem != problem
        ]
        if new:
            lines.append(file_format.line_of(new))

    @contextlib.contextmanager
    def _as_command(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadTuningFile(
                f"Cannot write {self.path}: {error.strerror}. Name another place, or free space."
            ) from None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        path = self.path.resolve()
        self._refresh()  # Leaves no lock beside something that is no tuning file.
        if path.exists() and not os.access(path, os.W_OK):  # A rename would get past that.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), mode=0o666):  # A team may share it.
            remove_drafts(path)
            self._refresh()
            self._seen = None  # If the write fails, what is in memory is not what is on disk.
            yield
            write_atomically(path, file_format.render(self._sections))
            self._seen = _stamp(path.stat())

    def _refresh(self) -> None:
        try:
            with self.path.open("rb") as file:
                stamp = _stamp(os.fstat(file.fileno()))
                if stamp == self._seen:
                    return
                content = file.read(file_format.MOST_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            stamp, content = None, b""
        except OSError as error:
            raise BadTuningFile(
                f"Cannot read {self.path}: {error.strerror}. Name a tuning file that can be read."
            ) from None
        if len(content) > file_format.MOST_BYTES:
            raise BadTuningFile(
                f"{self.path} is over {file_format.MOST_BYTES >> 20} MiB. Split it."
            )
        self._sections, self._seen = file_format.parse(content, self.path), stamp


def _time_then_text(entry: Entry) -> tuple[float, bytes]:
    found = entry.measurements
    time_us = found.times_us.get(found.kernel, math.inf) if found else math.inf
    return time_us, file_format.line_of(entry)


def _stamp(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


_opened: dict[Path, TuningFile] = {}


def open_tuning_file(path: str | os.PathLike[str]) -> TuningFile:
    """One object for each path, so that the file is parsed again only when it has changed."""
    return _opened.setdefault(Path(path), TuningFile(Path(path)))
