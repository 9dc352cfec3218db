"""Reading files within a limit, and writing them so that no reader or crash sees half of one."""

import contextlib
import errno
import fcntl
import glob
import io
import os
import stat
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

CHUNK_BYTES = 1 << 20


def read_at_most(file: BinaryIO, most: int, start: bytes = b"") -> bytes:
    """`start`, then more of the file. Unlike `file.read(most)`, it reserves only what it gets."""
    content = io.BytesIO()
    content.write(start)
    while chunk := file.read(max(0, min(CHUNK_BYTES, most - content.tell()))):
        content.write(chunk)
    return content.getvalue()


def write_atomically(
    path: Path, content: bytes, before_replacing: Callable[[], None] = lambda: None
) -> None:
    """A file keeps its owner, group, mode and attributes. A device or a pipe is written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))  # A symbolic link stays one.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, is_new = _draft_of(path), not os.path.lexists(path)
    try:
        created = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if is_new else 0o600)
        with os.fdopen(created, "wb") as file:
            _fill(file, content)
            is_alike = is_new or _copy_access(path, file.fileno())
        before_replacing()
        if is_alike:
            draft.replace(path)
        else:
            _refill(path, draft, content)
    finally:
        draft.unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")


def _fill(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.truncate()
    file.flush()
    os.fsync(file.fileno())


def _copy_access(path: Path, draft: int) -> bool:
    """Gives the draft all that this user may, and says whether it now differs in nothing."""
    old, attributes = path.stat(), _attributes(path)
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.fchown(draft, owner, group)
    for name in _attributes(draft).keys() - attributes.keys():  # As the folder's default ACL.
        with contextlib.suppress(OSError):
            os.removexattr(draft, name)
    for name, value in attributes.items():
        with contextlib.suppress(OSError):
            os.setxattr(draft, name, value)
    os.fchmod(draft, stat.S_IMODE(old.st_mode))
    new = os.fstat(draft)
    return (new.st_uid, new.st_gid, _attributes(draft)) == (old.st_uid, old.st_gid, attributes)


def _attributes(file: Path | int) -> dict[str, bytes]:
    """The extended ones, of which an ACL is one."""
    try:
        return {name: os.getxattr(file, name) for name in os.listxattr(file)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def _refill(path: Path, draft: Path, content: bytes) -> None:
    """Only root can give a file away, so another user's file is itself written again.

    Meanwhile the finished draft holds its name, which so always leads to a whole file.
    """
    folder = path.parent.stat()
    if folder.st_mode & stat.S_ISVTX and os.geteuid() not in (folder.st_uid, path.stat().st_uid):
        # A link made here could not be removed again.
        raise PermissionError(errno.EPERM, "it is another user's, in a sticky folder", str(path))
    aside = _draft_of(path)
    os.link(path, aside)
    try:
        with aside.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.replace(path)
            _fill(file, content)
            aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those that killed writers left. Call it only under a lock that all writers of `path` take."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.draft"):
        with contextlib.suppress(PermissionError):  # Another user's, in a sticky folder.
            draft.unlink()


def warn_unwritable(place: Path, error: OSError, what: str) -> None:
    warnings.warn(
        f"Cannot write to {place} ({error.strerror}), so {what} will not be kept there. "
        "Make it writable, or free some space.",
        stacklevel=2,
    )
