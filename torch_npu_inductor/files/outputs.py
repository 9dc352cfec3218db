"""The files that commands and functions write for users. None may replace a tuning file."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.files import CHUNK_BYTES, write_atomically

TUNING_FILE_MARK = "torch_npu_inductor_tuning_format"


def check_outputs(outputs: Iterable[Path | None], taken: Iterable[Path | None] = ()) -> None:
    """Finds a bad name before the work, not after it. `taken` are the command's other files."""
    others = list(filter(None, taken))
    for path in filter(None, outputs):
        try:
            reason = _why_not(path, others)
        except OSError as error:
            reason = error.strerror
        if reason:
            raise _refusal(path, reason)
        others.append(path)


def write_output(path: Path, content: bytes) -> None:
    check_outputs([path])  # The work may have put a tuning file there.
    try:
        if descriptor := _own_descriptor(path):
            sys.stdout.flush()
            with os.fdopen(descriptor, "wb", closefd=False) as stream:
                stream.write(content)
        else:
            write_atomically(path, content)
    except OSError as error:
        raise _refusal(path, error.strerror) from None


def is_stream(path: Path) -> bool:
    """Whether a second write would follow the first, and not take its place."""
    return path.exists() and (not path.is_file() or _own_descriptor(path) is not None)


def _refusal(path: Path, reason: str | None) -> BadSetting:
    return BadSetting(f"Cannot write {path}: {reason}. Name another file.")


def _why_not(path: Path, others: list[Path]) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if path.is_file() and _is_tuning_file(path):
        return "it is a tuning file, whose winners would be lost"
    if path.exists() and not os.access(path, os.W_OK):
        return "it is read-only"
    if path.exists() and not path.is_file():
        return None
    if same := next((other for other in others if _identity(other) == _identity(path)), None):
        return f"this command also reads or writes that file, as {same}"
    folder = next(filter(Path.exists, Path(os.path.realpath(path)).parents))
    if not is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        return f"{folder} is not a folder that you can write to"
    return None


def _identity(path: Path) -> object:
    """Equal for all names of one file, also of one that is not there yet."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)


def _is_tuning_file(path: Path) -> bool:
    """A damaged one counts too, and the mark may stand anywhere: editors sort keys."""
    mark, seen = f'"{TUNING_FILE_MARK}"'.encode(), b""
    with path.open("rb") as file:
        while mark not in seen and (chunk := file.read(CHUNK_BYTES)):
            seen = seen[-len(mark) :] + chunk.replace(b"\0", b"")  # UTF-16 has those in between.
    return mark in seen


def _own_descriptor(path: Path) -> int | None:
    """/dev/stdout may lead to a plain file, which holds what has been printed."""
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
