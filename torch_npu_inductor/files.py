"""Writing files so that no reader, and no crash, ever sees half of one."""

import contextlib
import glob
import os
import shutil
import uuid
import warnings
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()  # A symbolic link stays one.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
