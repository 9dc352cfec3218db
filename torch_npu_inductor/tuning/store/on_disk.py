"""Reading and locking the file behind a `TuningFile`."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from torch_npu_inductor.files import read_at_most
from torch_npu_inductor.tuning.store import file_format
from torch_npu_inductor.tuning.store.file_format import BadTuningFile

MISSING = "missing"
_LOCK_TIMEOUT_S = 120


def stamp_of(path: Path) -> str:
    """Changes whenever the file does."""
    try:
        return _stamp(path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return MISSING


def read_if_changed(path: Path, seen: str | None, may_wait: bool) -> tuple[str, bytes] | None:
    """Its stamp and content. Unless this `may_wait`, a pipe that no one writes to is empty."""
    flags, most = os.O_RDONLY | (0 if may_wait else os.O_NONBLOCK), file_format.MOST_BYTES
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, flags)) as file:
            status = os.fstat(file.fileno())
            if _stamp(status) == seen:
                return None
            os.set_blocking(file.fileno(), True)
            if status.st_size > most or len(content := read_at_most(file, most + 1)) > most:
                raise BadTuningFile(f"{path} is over {most >> 20} MiB. Split it.")
            return _stamp(status), content
    except (FileNotFoundError, NotADirectoryError):
        return None if seen == MISSING else (MISSING, b"")
    except OSError as error:
        raise BadTuningFile(
            f"Cannot read {path}: {error.strerror}. Name a tuning file that can be read."
        ) from None


def require_plain_file(path: Path) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise BadTuningFile(
            f"{path} is a device or a pipe, but a tuning file is read and added to. Name a file."
        )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[Path]:
    """Keeps other writers out, and gives the real path. Raises OSError if it is read-only."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A rename would get past the file's own permissions.
    if not all(os.access(each, os.W_OK) for each in (path, path.parent) if each.exists()):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    lock = FileLock(path.with_name(f".{path.name}.lock"), mode=0o666)  # A team may share it.
    try:
        lock.acquire(_LOCK_TIMEOUT_S)
    except TimeoutError:
        raise OSError(errno.EBUSY, f"another process holds {lock.lock_file}") from None
    try:
        yield path
    finally:
        lock.release()


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
