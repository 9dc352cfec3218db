"""Folders that only this user and root can change. Native code is loaded from no other."""

import errno
import functools
import grp
import hashlib
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path

from torch_npu_inductor import installation

# Others may read, if the umask lets them: root builds an image's cache for another user to run.
FOLDER_MODE = 0o755
_NAMES_TO_TRY = 16
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_ACCESS_LIST = "system.posix_acl_access"


class NotPrivate(PermissionError):
    """Another user can change a file or folder, or put another in its place."""

    def __init__(self, reason: str) -> None:
        super().__init__(errno.EACCES, reason)


def check(path: Path) -> None:
    """Raises `NotPrivate` for it or a folder above it, and another `OSError` if it is not there."""
    for step in _steps(path):
        _check_step(step, is_last=step == path.absolute())


def check_contents(folder: Path) -> None:
    """The same for a folder and each entry of it."""
    check(folder)
    for path in folder.iterdir():
        _check_step(path, is_last=True)


def make(folder: Path, mode: int = FOLDER_MODE) -> None:
    """Makes what is missing of it, whatever the umask, and raises as `check` does."""
    for step in _steps(folder):
        if not step.exists():
            step.mkdir(mode, exist_ok=True)
        _check_step(step, is_last=step == folder.absolute())


def seal(path: Path) -> None:
    """Takes the right to write from all but its owner."""
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_OTHERS_WRITE)


def stand_ins(cache: Path) -> Iterator[Path]:
    """Folders to use in the place of `cache`, best first. They may not be there yet.

    Nothing in their names is random, so workers and later runs find what this process builds.
    """
    name = hashlib.sha256(os.fsencode(cache.absolute())).hexdigest()[:16]
    roots = os.environ.get("TMPDIR") or "/tmp", "/tmp", installation.cache_folder(), "/var/tmp"
    for root in dict.fromkeys(Path(each).absolute() for each in roots):
        for number in range(_NAMES_TO_TRY):
            if not _is_taken(home := root / f"npu-inductor-{os.geteuid()}-{number}"):
                yield home / name
                break


def _is_taken(path: Path) -> bool:
    """Anyone can take a name in /tmp first."""
    try:
        _check_step(path, is_last=True)
    except OSError as error:
        return isinstance(error, NotPrivate)
    return not path.is_dir()


def _steps(path: Path) -> list[Path]:
    """From the top down, but for `/`: whoever can change that can replace Python too."""
    path = path.absolute()
    return [*reversed(path.parents), path][1:]


def _check_step(path: Path, is_last: bool) -> None:
    status = path.lstat()
    if status.st_uid not in (os.geteuid(), 0, _owner_of_the_system()):
        raise NotPrivate(f"{path} belongs to user {status.st_uid}")
    if stat.S_ISLNK(status.st_mode):
        path.stat()  # It raises for a loop.
        target = path.parent / path.readlink()
        for step in _steps(target):
            _check_step(step, is_last and step == target.absolute())
    elif is_last or not status.st_mode & stat.S_ISVTX:  # In a sticky folder, an entry stays ours.
        if status.st_mode & stat.S_IWOTH:
            raise NotPrivate(f"every user can write to {path}")
        if status.st_mode & stat.S_IWGRP and _is_shared(path, status):
            raise NotPrivate(f"other users can write to {path}, by its group or its access list")


@functools.cache
def _owner_of_the_system() -> int:
    """In a container without root, root's files show another owner."""
    return Path("/").stat().st_uid


def _is_shared(path: Path, status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    try:
        owner, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return True
    if group.gr_gid != owner.pw_gid or {group.gr_name, *group.gr_mem} != {owner.pw_name}:
        return True
    try:
        return _ACCESS_LIST in os.listxattr(path)
    except OSError as error:
        return error.errno != errno.ENOTSUP
