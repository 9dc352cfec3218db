"""Keeps built libraries by key, where no other user can change them. It imports no torch."""

import contextlib
import hashlib
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.files import warn_unwritable
from torch_npu_inductor.native import private_folders
from torch_npu_inductor.native.private_folders import NotPrivate

Result = TypeVar("Result")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Python's own filter would not do: torch.compile resets it for each graph.
_warned_of: set[Path] = set()


def find(key: str, output: str, cache: Path) -> Path | None:
    """The library with that key, in the cache or in a folder that stands in for it."""
    try:
        private_folders.check(cache)
    except NotPrivate as error:
        _warn(cache, error)
    except OSError:
        pass  # It has not been made yet.
    libraries = (folder / key / output for folder in _folders(cache))
    return next(filter(is_loadable, libraries), None)


def adopt(key: str, output: str, cache: Path, content: bytes) -> None:
    """Keeps a library that was built elsewhere."""

    def keep(folder: Path) -> None:
        write(folder, _entry(folder / key) / output, content)

    if find(key, output, cache) is None:
        in_private_folder(cache, keep)


def in_private_folder(cache: Path, use: Callable[[Path], Result]) -> Result:
    """`use(cache)`. If that is not private, or `use` raises `OSError`, another folder stands in."""
    failures = []
    for folder in _folders(cache):
        try:
            private_folders.make(folder, private_folders.FOLDER_MODE if folder == cache else 0o700)
            return use(folder)
        except OSError as error:
            failures.append(f"{folder} ({error.strerror})")
            if folder == cache:
                _warn(cache, error)
    raise SetupError(
        f"There is no folder to build in. These were tried: {'; '.join(failures)}. "
        "Set TMPDIR to a folder with free space that only you can write to."
    )


def is_loadable(library: Path) -> bool:
    """Whether it is whole, and no other user can have changed it or the libraries beside it."""
    try:
        private_folders.check(library.parent.parent)
        private_folders.check_contents(library.parent)
        content = library.read_bytes()
    except OSError:
        return False
    # Loading a truncated library kills the process with SIGBUS.
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def publish(work: Path, library: Path) -> Path:
    """Moves a build into place. A library that is there stays: it may be the verified one."""
    if not is_loadable(library):
        built = work / library.name
        content = built.read_bytes()
        # The loader ignores what follows a library's last section.
        built.write_bytes(content + hashlib.sha256(content).digest())
        entry = _entry(library.parent)
        for path in sorted(work.iterdir(), key=lambda path: path == built):
            if path.suffix not in (".o", ".d"):
                private_folders.seal(path)
                path.replace(entry / path.name)
    return library


def keep_failure(work: Path, kept: Path) -> None:
    """The user is told to run its command, so it is as private as a library."""
    for path in work.iterdir():
        private_folders.seal(path)
    _discard(kept)
    work.rename(kept)


def write(cache: Path, path: Path, content: bytes) -> None:
    """Replaces whatever is there in one step, and takes nothing over from it."""
    with tempfile.TemporaryDirectory(dir=cache, prefix="writing-") as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        private_folders.seal(draft)
        draft.replace(path)


def _folders(cache: Path) -> Iterator[Path]:
    yield cache
    yield from private_folders.stand_ins(cache)


def _entry(folder: Path) -> Path:
    """The folder for one key, emptied if another user may have changed any of it."""
    try:
        private_folders.check_contents(folder)
    except (NotPrivate, NotADirectoryError):
        _discard(folder)
    except FileNotFoundError:
        pass
    private_folders.make(folder)
    return folder


def _discard(folder: Path) -> None:
    """We can rename another user's folder in ours, even if we cannot empty it."""
    with contextlib.suppress(FileNotFoundError):
        aside = folder.rename(folder.with_name(f"discarded-{uuid.uuid4().hex}"))
        shutil.rmtree(aside, ignore_errors=True)


def _warn(cache: Path, error: OSError) -> None:
    if cache in _warned_of:
        return
    _warned_of.add(cache)
    if isinstance(error, NotPrivate):
        warnings.warn(advice(cache, error), stacklevel=1)
    else:
        warn_unwritable(cache, error, "builds")


def advice(cache: Path, error: NotPrivate) -> str:
    return (
        f"No native code is loaded from {cache}, because {error.strerror}. It is built in a "
        "private folder instead. Use a cache that belongs to you or to root, and that only its "
        "owner can write to (`chmod go-w`)."
    )
