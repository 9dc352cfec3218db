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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.native import header_lists, library_cache, private_folders, processes
from torch_npu_inductor.native.processes import Command

DEFAULT_TIMEOUT_S = 1800.0
_VERSION_TIMEOUT_S = 60
_SOURCE_SUFFIXES = (".h", ".hpp", ".cpp", ".inc")
_PLACE_IN_WORD = re.compile(r"^(-I|-L|-rpath=|)/.*", re.DOTALL)
_PLACE_IN_VERSION = re.compile(r"^(InstalledDir: |)/.*", re.MULTILINE)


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
        lines = [[_PLACE_IN_WORD.sub(r"\1", word) for word in line] for line in self.commands]
        lines.append([_PLACE_IN_VERSION.sub(r"\1", each) for each in self.inputs])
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
    return build_any([recipe], cache, on_compile, timeout_s)


def build_any(
    recipes: Sequence[Recipe], cache: Path, on_compile: Callable[[], None], timeout_s: float
) -> Path:
    """The library of a recipe that has been built, else of the first that compiles."""

    def built(folder: Path) -> Path | None:
        return next(filter(None, (_built(recipe, folder) for recipe in recipes)), None)

    def build_in(folder: Path) -> Path:
        if library := built(folder):
            return library
        with _locked(recipes[0], folder, timeout_s):
            if library := built(folder):
                return library
            on_compile()
            return _compile_any(recipes, folder, timeout_s)

    return library_cache.in_private_folder(cache, build_in)


@contextlib.contextmanager
def _locked(recipe: Recipe, cache: Path, timeout_s: float) -> Iterator[None]:
    lock = filelock.FileLock(cache / f"{recipe.key}.lock", mode=0o600)
    if not processes.wait_until(lambda: _acquire(lock), time.monotonic() + timeout_s):
        waited = f"another process has been building it for over {timeout_s:g} s"
        raise CompileTimeout(recipe.name, cache, waited)
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: filelock.BaseFileLock) -> bool:
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(blocking=False)
    return lock.is_locked


def _built(recipe: Recipe, cache: Path) -> Path | None:
    key = recipe.key
    if recipe.lists_headers:
        listing = cache / f"{key}.headers"
        try:
            private_folders.check(listing)  # It chooses the library.
            key = recipe.binary_key(os.fsdecode(listing.read_bytes()).split("\0"))
        except OSError:
            return None
    library = cache / key / recipe.output
    return library if library_cache.is_loadable(library) else None


def _compile_any(recipes: Sequence[Recipe], cache: Path, timeout_s: float) -> Path:
    errors = []
    for recipe in recipes:
        try:
            return _compile(recipe, cache, timeout_s)
        except CompileTimeout:
            raise
        except CompileError as error:
            errors.append(error)
    first, *others = errors
    also = [f"\nThe other way to build it, in {each.folder}:\n{each.output}" for each in others]
    raise CompileError(first.name, first.folder, "".join([first.output, *also]))


def _compile(recipe: Recipe, cache: Path, timeout_s: float) -> Path:
    deadline = time.monotonic() + timeout_s
    folders = [word[2:] for line in recipe.commands for word in line if word.startswith("-I")]
    with tempfile.TemporaryDirectory(dir=cache, prefix="building-") as scratch:
        work = Path(scratch) / "work"
        work.mkdir(private_folders.FOLDER_MODE)
        while True:
            start = time.time_ns()
            if failure := _run(recipe, work, deadline, timeout_s):
                kind, output = failure
                _write_text(work / "output.txt", output)
                kept = cache / f"{recipe.key}.failed"
                library_cache.keep_failure(work, kept)
                raise kind(recipe.name, kept, output)
            if not recipe.lists_headers:
                return library_cache.publish(work, cache / recipe.key / recipe.output)
            headers = header_lists.read_by_compiler(work, list(dict.fromkeys(folders)))
            key = recipe.binary_key(headers)
            if not header_lists.edited_since(headers, start):
                listing = os.fsencode("\0".join(headers))
                library_cache.write(cache, cache / f"{recipe.key}.headers", listing)
                return library_cache.publish(work, cache / key / recipe.output)


def _run(
    recipe: Recipe, work: Path, deadline: float, timeout_s: float
) -> tuple[type[CompileError], str] | None:
    """Runs the recipe in `work`. Returns how it failed, if it did."""
    for name, text in recipe.files.items():
        _write_text(work / name, text)
    _write_text(work / "command.sh", "\n".join(["set -e", *map(shlex.join, recipe.commands), ""]))
    for stage in recipe.stages:
        ends = processes.run(stage, work, deadline, temporary=work.parent)
        if ends is None:
            return CompileTimeout, f"{stage[0][0]} timed out after {timeout_s:g} s"
        for status, output in ends:
            if status != 0:
                return CompileError, recipe.explain(output) or f"exit status {status}"
    if recipe.lists_headers and not any(work.glob("*.d")):
        return CompileError, "error: the compiler ignored -MD, so its headers are not known"
    return None


def _write_text(path: Path, text: str) -> None:
    """A path in the text keeps its bytes, even if they are not UTF-8."""
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
