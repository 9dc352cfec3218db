"""A tuning file on disk, which several processes and threads may read and add to at once."""

import contextlib
import hashlib
import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from catlass_templates.graph.fusion import Fusion
from torch_npu_inductor.files import remove_drafts, write_atomically
from torch_npu_inductor.tuning.store import Entry, Platform, differences, file_format, on_disk
from torch_npu_inductor.tuning.store.coverage import EVERYTHING, Coverage
from torch_npu_inductor.tuning.store.file_format import BadTuningFile, Contents
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem, KernelCall

# A larger file is written in batches, so that adding to it costs the same whatever its size.
_WRITTEN_AT_ONCE_BYTES = 64 << 10
_LEAST_DELAY_S, _MOST_DELAY_S, _DELAY_IN_WRITES = 1.0, 10.0, 20


class StaleEntryWarning(UserWarning):
    """The tuning file has the problem, but for another chip or for other versions."""


class _Overtaken(BadTuningFile):
    """A program that takes no lock, such as `cp`, has written to the file meanwhile."""


class TuningFile:
    """A `Store`. Every method sees what is on disk now, and a missing file is an empty one.

    One that `is_serving` goes on with what it has loaded while the file cannot be read, as when
    it is being copied over, and writes nothing until it can.
    """

    def __init__(self, path: Path, is_serving: bool = False) -> None:
        self.path, self._is_serving = path, is_serving
        self._contents, self._size, self._delay_s = Contents(), 0, _LEAST_DELAY_S
        self._seen: str | None = None
        self._fault: str | None = None
        self._is_only_read = self._has_warned = False
        self._leave_writing_to_others()
        _files.add(self)

    def __del__(self) -> None:
        self._try_to_write(is_last=True)

    def reload(self, is_only_read: bool = False) -> None:
        """Takes the file as it is, or raises. If it `is_only_read`, its removal is a fault too."""
        with self._lock:
            self._is_only_read = is_only_read
            if self._fault:
                self._seen = ""
            try:
                self._load(takes_nothing=True)
            except BadTuningFile as error:
                self._fault = str(error)
                raise

    def is_empty(self) -> bool:
        with self._current() as contents:
            return not any(any(shelves.values()) for shelves in contents.sections.values())

    @property
    def covers(self) -> Coverage:
        with self._current() as contents:
            return contents.covers

    def entries(self) -> list[Entry]:
        return self.whole()[0]

    def fusions(self) -> list[Fusion]:
        """Every entry's problem as a fusion, but for the calls of users' kernels."""
        problems = (entry.problem for entry in self.entries())
        return [Fusion.of(each) for each in problems if not isinstance(each, KernelCall)]

    def whole(self) -> tuple[list[Entry], Coverage]:
        """From one reading, which is all that a pipe allows."""
        with self._current() as contents:
            return list(file_format.entries_in(contents)), contents.covers

    def entries_of(self, problem: AnyProblem) -> list[Entry]:
        with self._current() as contents:
            return list(filter(None, (contents.find(each, problem) for each in contents.sections)))

    def get(self, problem: AnyProblem, platform: Platform) -> Entry | None:
        """The measured entry that comes nearest to `platform`. It may still be of no use there."""

        def distance(entry: Entry) -> tuple[object, ...]:
            counts = map(len, differences(entry.valid_for, platform))
            return *counts, file_format.section_of(entry.valid_for)

        measured = (entry for entry in self.entries_of(problem) if entry.measurements)
        return min(measured, key=distance, default=None)

    def digest(self, problems: Iterable[AnyProblem]) -> str:
        """Changes with any entry that could serve one of `problems`."""
        found = (entry for problem in problems for entry in self.entries_of(problem))
        texts = sorted(repr((entry.valid_for, file_format.line_of(entry))) for entry in found)
        return hashlib.sha256(repr((texts, self.covers)).encode()).hexdigest()[:32]

    def put(self, entry: Entry) -> None:
        """It replaces the entry for its problem and platform, on disk within seconds.

        Raises OSError or `BadTuningFile`.
        """
        with self._current() as contents:
            is_small = self._size <= _WRITTEN_AT_ONCE_BYTES and not self._fault
            if is_small or not threading.main_thread().is_alive():
                with contextlib.suppress(_Overtaken):
                    with self._changing() as contents:
                        contents.put(entry)
                    return
            contents.put(entry)
            self._unwritten.append(entry)
            self._write_later()

    def flush(self) -> None:
        """Writes now what `put` has left for later. Raises `BadTuningFile`."""
        with self._lock:
            if self._unwritten:
                with self._as_command(), self._changing():
                    pass

    def merge(self, entries: Iterable[Entry], covers: Coverage = EVERYTHING) -> None:
        """Adds entries whose source `covers` that much. Of two in one place, the faster stays."""
        with self._as_command(), self._changing() as contents:
            contents.covers &= covers
            for entry in entries:
                old = contents.find(file_format.section_of(entry.valid_for), entry.problem)
                faster, *slower = sorted(filter(None, (entry, old)), key=_time_then_text)
                if (both := faster.with_unasked(*slower)) != old:
                    contents.put(both)

    def remove(self, entries: Sequence[Entry]) -> None:
        if entries:
            with self._as_command(), self._changing() as contents:
                for entry in entries:
                    contents.remove(entry)

    def require_writable(self) -> None:
        """Raises `BadTuningFile` now for a file that could not take hours of results later."""
        with self._as_command(), self._lock:
            on_disk.require_plain_file(self.path)
            self.reload()
            with on_disk.locked(self.path):
                pass

    def warn_of_versions(self, changes: Sequence[str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.path} was tuned with {'; '.join(changes)}. Its winners are verified again "
                f"and used; `npu-inductor refresh {self.path}` also times them again.",
                StaleEntryWarning,
                stacklevel=1,
            )

    def _leave_writing_to_others(self) -> None:
        """A forked child has neither its parent's threads, nor the duty to write its entries."""
        self._lock = threading.RLock()
        self._unwritten: list[Entry] = []
        self._writer: threading.Thread | None = None

    def _write_later(self) -> None:
        if not (self._writer and self._writer.is_alive()):
            # Python waits for this thread, also where it runs no exit handler.
            waiting = weakref.WeakMethod(self._try_to_write), self._delay_s
            self._writer = threading.Thread(target=_keep_trying, args=waiting, daemon=False)
            self._writer.start()

    def _try_to_write(self, is_last: bool) -> bool:
        """Whether nothing is left to write."""
        with self._lock:
            try:
                self.flush()
            except BadTuningFile as error:
                if is_last or not self._fault:  # Of a fault it has warned already.
                    warnings.warn(f"New entries are not written. {error}", stacklevel=1)
                return False
            self._writer = None
            return True

    @contextlib.contextmanager
    def _as_command(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadTuningFile(
                f"Cannot write {self.path}: {error.strerror}. Name another place, or free space."
            ) from None

    @contextlib.contextmanager
    def _current(self) -> Iterator[Contents]:
        with self._lock:
            try:
                self._load(takes_nothing=not (self._is_serving or self._unwritten))
            except BadTuningFile as error:
                if not self._is_serving or self._seen is None:
                    raise
                if self._fault is None:
                    message = f"The winners that were loaded stay in use. {error}"
                    warnings.warn(message, StaleEntryWarning, stacklevel=1)
                self._fault = str(error)
            yield self._contents

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Contents]:
        on_disk.require_plain_file(self.path)
        # The first reading leaves no lock beside something that is no tuning file.
        with self._current(), on_disk.locked(self.path) as path, self._current() as contents:
            if self._fault:
                raise BadTuningFile(self._fault)
            remove_drafts(path)
            # If the write fails, what is in memory is not what is on disk.
            start, seen, self._seen = time.monotonic(), self._seen, ""
            yield contents
            text = file_format.render(contents)
            if len(text) > file_format.MOST_BYTES:
                raise BadTuningFile(
                    f"{self.path} would be over {file_format.MOST_BYTES >> 20} MiB, which cannot "
                    "be read. Keep the entries in several files; it has not been changed."
                )

            def require_unchanged() -> None:
                if on_disk.stamp_of(path) != seen:
                    raise _Overtaken(f"{self.path} was changed by another program. Try again.")

            write_atomically(path, text, before_replacing=require_unchanged)
            self._seen, self._size, self._unwritten = on_disk.stamp_of(path), len(text), []
            delay_s = _DELAY_IN_WRITES * (time.monotonic() - start)
            self._delay_s = min(max(delay_s, _LEAST_DELAY_S), _MOST_DELAY_S)

    def _load(self, takes_nothing: bool) -> None:
        """Unless it `takes_nothing`, a file that has lost all its content is a damaged one."""
        seen, self._seen = self._seen, self._seen and ""  # If it cannot be read, try again.
        found = on_disk.read_if_changed(self.path, seen, may_wait=not self._is_serving)
        self._seen = seen
        if found is None:
            return
        stamp, content = found
        if self._is_serving and seen is not None:  # A damaged one is not parsed a second time.
            self._seen = stamp
        takes_nothing |= stamp == on_disk.MISSING and not self._is_only_read
        if self._size and not (content or takes_nothing):
            raise BadTuningFile(f"{self.path} is missing or empty. Restore it.")
        contents = file_format.parse(content, self.path)
        for entry in self._unwritten:
            contents.put(entry)
        self._contents, self._size, self._seen, self._fault = contents, len(content), stamp, None


def _keep_trying(write: "weakref.WeakMethod[Callable[[bool], bool]]", delay_s: float) -> None:
    """Until it succeeds, the file object is gone, or the main thread ends."""
    main, is_done = threading.main_thread(), False
    while not is_done:
        main.join(delay_s)
        is_last, attempt = not main.is_alive(), write()
        is_done = attempt is None or attempt(is_last) or is_last
        delay_s, attempt = min(2 * delay_s, _MOST_DELAY_S), None


def _time_then_text(entry: Entry) -> tuple[float, bytes]:
    found = entry.measurements
    time_us = found.times_us.get(found.kernel, math.inf) if found else math.inf
    return time_us, file_format.line_of(entry)


_files: weakref.WeakSet[TuningFile] = weakref.WeakSet()
_opened: dict[Path, TuningFile] = {}


def open_tuning_file(path: str | os.PathLike[str]) -> TuningFile:
    """One object for each path, so that the file is parsed again only when it has changed."""
    path = Path(path)
    return _opened.get(path) or _opened.setdefault(path, TuningFile(path, is_serving=True))


def write_out_all() -> None:
    """Writes now what has been left for later. What fails is tried again, with a warning."""
    for file in list(_opened.values()):
        with contextlib.suppress(BadTuningFile):
            file.flush()


def _after_fork() -> None:
    for file in _files:
        file._leave_writing_to_others()


os.register_at_fork(after_in_child=_after_fork)
