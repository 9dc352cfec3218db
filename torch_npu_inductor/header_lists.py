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


def read_by_compiler(work: Path, include_dirs: Sequence[str]) -> list[str]:
    """The headers in the dependency files of `work`, and the paths where one would hide them."""
    read = []
    for rules in sorted(work.glob("*.d")):
        words = re.findall(r"(?:\\[ #]|\S)+", os.fsdecode(rules.read_bytes()))
        names = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
        read += [name for name in names if name.startswith("/")]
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


@functools.lru_cache(maxsize=8192)
def _digest(path: str, *version: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
