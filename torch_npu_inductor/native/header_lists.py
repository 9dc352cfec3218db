"""The files that a compiler read, from the dependency files that -MD has it write."""

import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

# File times tick coarsely, so a file this young may change again and keep its time.
_SETTLED_NS = 2 * 10**9
# Compilers escape a space in a name. They leave a line break, and any other white space, as it is.
_BETWEEN_NAMES = re.compile(r"(?<!\\) +(?:\\\n +)?")
_ESCAPES = re.compile(r"(\\*)\1\\([ \t])|\\(#)|\$(\$)")


def read_by_compiler(work: Path, include_dirs: Sequence[str]) -> list[str]:
    """The headers in the dependency files of `work`, and the paths where one would hide them."""
    names = (name for rule in sorted(work.glob("*.d")) for name in _prerequisites(rule))
    read = []
    for name in dict.fromkeys(names):
        if name.startswith("/"):
            read += _files_written_as(name)
        elif not (path := (work / name).resolve()).is_relative_to(work.resolve()):
            read.append(
                str(path)
            )  # `#include "../../x.h"` may find a file from the build's folder.
    hiding = [
        f"{earlier}{path.removeprefix(folder)}"
        for path in read
        for place, folder in enumerate(include_dirs)
        if path.startswith(f"{folder}/")
        for earlier in include_dirs[:place]
    ]
    return list(dict.fromkeys([*read, *(path for path in hiding if not Path(path).exists())]))


def contents(paths: Iterable[str]) -> list[tuple[str, str]]:
    """The name, without its folder, and a hash of each file that is there."""
    found, now = [], time.time_ns()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (there are hundreds, and Path is slow)
            digest = _digest if now - status.st_ctime_ns > _SETTLED_NS else _digest.__wrapped__
            found.append((path.rpartition("/")[2], digest(path, status.st_ino, status.st_ctime_ns)))
        except OSError:
            continue
    return found


def edited_since(paths: Iterable[str], start_ns: int) -> bool:
    files = (path for path in map(Path, paths) if path.exists())
    return any(start_ns < path.stat().st_mtime_ns <= time.time_ns() for path in files)


def _prerequisites(rule: Path) -> list[str]:
    _, *words = _BETWEEN_NAMES.split(os.fsdecode(rule.read_bytes()).removesuffix("\n"))
    # Only some releases of g++ escape a colon, so there both readings count.
    readings = (each for word in words for each in (word, word.replace("\\:", ":")))
    return [_ESCAPES.sub(r"\1\2\3\4", each) for each in readings]


def _files_written_as(name: str) -> list[str]:
    """clang, and so bisheng, writes each backslash of a name as a slash."""
    first, *parts = name.split("/")
    paths = [first]
    for part in parts:
        longer = [f"{path}/{part}" for path in paths if os.path.isdir(f"{path}/")]  # noqa: PTH112
        paths = longer + [f"{path}\\{part}" for path in paths if path]
    return list(filter(os.path.isfile, paths))


@functools.lru_cache(maxsize=8192)
def _digest(path: str, *version: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
