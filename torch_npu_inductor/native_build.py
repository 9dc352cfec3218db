"""Compiles shared libraries into a content-addressed cache. It imports no torch."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from torch_npu_inductor import header_lists, processes
from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.files import warn_unwritable, write_atomically
from torch_npu_inductor.processes import Command

DEFAULT_TIMEOUT_S = 1800.0
_VERSION_TIMEOUT_S = 60
_SOURCE_SUFFIXES = (".h", ".hpp", ".cpp", ".inc")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PLACE = re.compile(r"^(-I|-L|-rpath=|InstalledDir: |)/.*", re.MULTILINE)


class CompileError(Error, RuntimeError):
    """The compiler failed. `folder` keeps the source, `command.sh` and `output.txt`."""

    def __init__(self, name: str, folder: Path, output: str) -> None:
        super().__init__(name, folder, output)  # Raw arguments let it pickle out of a worker.
        self.name, self.folder, self.output = name, folder, output

    def __str__(self) -> str:
        errors = [line for line in self.output.splitlines() if "error:" in line]
        return (
            f"{self.name} did not compile: {(errors or [self.output.strip()])[0]}\n"
            f"The source, command line and full output are in {self.folder}; "
            "run `sh command.sh` there to try again."
        )


class CompileTimeout(CompileError):
    """The compiler was stopped, or another process kept the build to itself for as long."""


@dataclass(frozen=True)
class Recipe:
    """How to make `output`. Commands run in a private folder that holds `files`.

    Stages run in order, and the commands of one stage in parallel. `inputs` stands for whatever
    else the result depends on, such as the compiler's version. A command with -MD need not have
    its headers there: those that it reads become part of the binary's key.
    """

    name: str
    output: str
    stages: Sequence[Sequence[Command]]
    files: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    explain: Callable[[str], str] = str
    """Rewords a failed command's output."""

    @property
    def commands(self) -> list[list[str]]:
        return [list(command) for stage in self.stages for command in stage]

    @property
    def lists_headers(self) -> bool:
        return any("-MD" in command for command in self.commands)

    @property
    def key(self) -> str:
        """Names the recipe on this machine."""
        return self._hash(self.commands, list(self.inputs))

    def binary_key(self, headers: Iterable[str]) -> str:
        """Names what it makes of these headers, wherever they and the compiler are."""
        lines = [
            [_PLACE.sub(r"\1", word) for word in line] for line in (*self.commands, self.inputs)
        ]
        return self._hash(lines, header_lists.contents(headers))

    def _hash(self, *parts: object) -> str:
        content = repr((platform.machine(), self.output, sorted(self.files.items()), parts))
        return hashlib.sha256(content.encode()).hexdigest()[:32]


def host_compiler() -> str:
    """The path of the C++ compiler that CXX names, else of g++ or clang++."""
    named = os.environ.get("CXX")
    for name in [named] if named else ["g++", "clang++"]:
        if path := shutil.which(name):
            return path
    cause = f"CXX names {named!r}, which was not found" if named else "there is no g++ or clang++"
    raise SetupError(
        f"The simulator and eager mode need a C++ compiler, but {cause}. "
        "Install one (`apt install g++`), or set CXX to its path."
    )


@functools.cache
def compiler_version(compiler: str) -> str:
    try:
        done = subprocess.run(
            [compiler, "--version"], capture_output=True, text=True, timeout=_VERSION_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise SetupError(
            f"`{compiler} --version` did not end in {_VERSION_TIMEOUT_S} s. Repair or reinstall it."
        ) from None
    if done.returncode != 0:
        raise SetupError(
            f"`{compiler} --version` failed: {done.stderr.strip()}. Repair or reinstall it."
        )
    return done.stdout.strip()


def digest_sources(folders: Iterable[Path]) -> str:
    """A hash of the names and contents of the C++ files under `folders`."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(f"{path.relative_to(folder)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def build(
    recipe: Recipe,
    cache: Path,
    on_compile: Callable[[], None] = lambda: None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Path:
    """The library, in a folder named by its key. `on_compile` is called if it must be compiled."""
    if library := _built(recipe, cache):
        return library
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(cache / f"{recipe.key}.lock")
        if not processes.wait_until(lambda: _acquire(lock), time.monotonic() + timeout_s):
            waited = f"another process has been building it for over {timeout_s:g} s"
            raise CompileTimeout(recipe.name, cache, waited)
        try:
            if library := _built(recipe, cache):
                return library
            on_compile()
            return _compile(recipe, cache, timeout_s)
        finally:
            lock.release()
    except OSError as error:
        if cache == _spare_cache():
            raise
        warn_unwritable(cache, error, "builds")
        return build(recipe, _spare_cache(), on_compile, timeout_s)


def find(key: str, output: str, cache: Path) -> Path | None:
    """The library with that key, if it is whole."""
    caches = [cache, _spare_cache()] if _spare_folder.cache_info().currsize else [cache]
    return next((each / key / output for each in caches if _is_intact(each / key / output)), None)


def adopt(key: str, output: str, cache: Path, library: bytes) -> None:
    """Keeps a library that was built elsewhere."""
    if find(key, output, cache) is None:
        try:
            write_atomically(cache / key / output, library)
        except OSError as error:
            warn_unwritable(cache, error, "builds")
            write_atomically(_spare_cache() / key / output, library)


def _acquire(lock: filelock.BaseFileLock) -> bool:
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(blocking=False)
    return lock.is_locked


def _built(recipe: Recipe, cache: Path) -> Path | None:
    if not recipe.lists_headers:
        return find(recipe.key, recipe.output, cache)
    try:
        headers = os.fsdecode((cache / f"{recipe.key}.headers").read_bytes()).split("\0")
    except OSError:
        return None
    return find(recipe.binary_key(headers), recipe.output, cache)


def _compile(recipe: Recipe, cache: Path, timeout_s: float) -> Path:
    deadline = time.monotonic() + timeout_s
    folders = [word[2:] for line in recipe.commands for word in line if word.startswith("-I")]
    with tempfile.TemporaryDirectory(dir=cache, prefix="building-") as scratch:
        work = Path(scratch) / "work"
        work.mkdir()
        while True:
            start = time.time_ns()
            if failure := _run(recipe, work, deadline, timeout_s):
                kind, output = failure
                (work / "output.txt").write_text(output)
                kept = cache / f"{recipe.key}.failed"
                shutil.rmtree(kept, ignore_errors=True)
                work.rename(kept)
                raise kind(recipe.name, kept, output)
            if not recipe.lists_headers:
                return _publish(work, cache / recipe.key / recipe.output)
            headers = header_lists.read_by_compiler(work, list(dict.fromkeys(folders)))
            key = recipe.binary_key(headers)
            if not header_lists.edited_since(headers, start):
                write_atomically(cache / f"{recipe.key}.headers", os.fsencode("\0".join(headers)))
                return _publish(work, cache / key / recipe.output)


def _run(
    recipe: Recipe, work: Path, deadline: float, timeout_s: float
) -> tuple[type[CompileError], str] | None:
    """Runs the recipe in `work`. Returns how it failed, if it did."""
    for name, text in recipe.files.items():
        (work / name).write_text(text)
    (work / "command.sh").write_text("\n".join(["set -e", *map(shlex.join, recipe.commands), ""]))
    for stage in recipe.stages:
        ends = processes.run(stage, work, deadline)
        if ends is None:
            return CompileTimeout, f"{stage[0][0]} timed out after {timeout_s:g} s"
        for status, output in ends:
            if status != 0:
                return CompileError, recipe.explain(output) or f"exit status {status}"
    if recipe.lists_headers and not any(work.glob("*.d")):
        return CompileError, "error: the compiler ignored -MD, so its headers are not known"
    return None


def _publish(work: Path, library: Path) -> Path:
    """A library that is there stays, since it may be the one that was verified."""
    if not _is_intact(library):
        built = work / library.name
        content = built.read_bytes()
        # The loader ignores what follows a library's last section.
        built.write_bytes(content + hashlib.sha256(content).digest())
        library.parent.mkdir(exist_ok=True)
        for path in sorted(work.iterdir(), key=lambda path: path == built):
            if path.suffix not in (".o", ".d"):
                path.replace(library.with_name(path.name))
    return library


def _is_intact(library: Path) -> bool:
    # Loading a truncated library kills the process with SIGBUS, so check before trusting it.
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="npu-inductor-")


def _spare_cache() -> Path:
    return Path(_spare_folder().name)
