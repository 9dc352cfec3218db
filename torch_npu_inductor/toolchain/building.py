"""Chooses the toolchain, and builds kernels into Inductor's cache directory."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import Protocol

from catlass_templates import Architecture, Chip, KernelSource
from torch_npu_inductor import installation, stand_in
from torch_npu_inductor.compat.config import cache_dir, config
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native import builder, processes
from torch_npu_inductor.native.builder import CompileError, CompileTimeout
from torch_npu_inductor.toolchain import headers
from torch_npu_inductor.toolchain.bisheng import Bisheng
from torch_npu_inductor.toolchain.builders import Builders
from torch_npu_inductor.toolchain.sources import Source, own_headers

LIBRARY = "kernel.so"
_locks: dict[str, threading.Lock] = {}
# For each source that failed: the circumstances, and the error.
_refused: dict[Path, tuple[object, type[CompileError], Path, str]] = {}
os.register_at_fork(after_in_child=_locks.clear)


class Compiler(Protocol):
    may_unload: bool

    def is_device(self, chip: Chip) -> bool: ...

    def compiler(self) -> str: ...

    def identity(self) -> str: ...

    def has_cann(self, release: tuple[int, int]) -> bool: ...

    def runtime_version(self) -> str: ...

    def recipes(
        self, source: Source, arch: Architecture, flags: Sequence[str], inputs: Sequence[str]
    ) -> list[builder.Recipe]: ...

    def prepare_to_load(self) -> None: ...


def current() -> Compiler:
    return stand_in.current.compiler() if installation.is_simulated() else Bisheng()


def compiler() -> str:
    """The path of the compiler that builds kernels."""
    return current().compiler()


def identity() -> str:
    """All that a kernel's binary and speed depend on, beside its own source and the chip."""
    version = builder.compiler_version(compiler()).partition("\n")[0]
    return f"{current().identity()}; {version}; headers {headers.digest()[:16]}"


def runtime_version() -> str:
    """CANN's version, or the simulator's. Unlike `identity`, it is the same in every place."""
    return current().runtime_version()


def has_cann(release: tuple[int, int]) -> bool:
    """Whether kernels may use what came with that release of CANN."""
    return current().has_cann(release)


def prepare_to_load() -> None:
    """Builds and loads whatever kernels' libraries need. Thread-safe."""
    with _alone(""):
        current().prepare_to_load()


def recipes(source: Source, chip: Chip) -> list[builder.Recipe]:
    """The ways to build it, in the order in which they are tried."""
    own = [Path(folder).resolve() for folder in source.include_dirs]
    for folder in own:
        if not folder.is_dir():
            raise SetupError(
                f"{source.name} takes headers from {folder}, which is not there. "
                "Put the template back, or correct its include_dirs."
            )
    flags = [f"-I{folder}" for folder in (*own, installation.CSRC, headers.catlass_include())]
    # A wrapper that adds flags has the version of the compiler behind it.
    program = f"a compiler of {Path(compiler()).stat().st_size} bytes"
    return current().recipes(source, chip.arch, flags, [program])


def cache() -> Path:
    return Path(cache_dir()) / "npu_kernels"


def build(source: Source, chip: Chip, on_compile: Callable[[], None] = lambda: None) -> Path:
    """The kernel's library. `on_compile` is called if it must be compiled. Thread-safe."""
    ways, timeout_s = recipes(source, chip), _timeout_s()
    place = cache() / ways[0].key

    # Many candidates share a source, and a compiler that has failed on it would only do so again.
    with _alone(place.name):
        now = timeout_s, own_headers(source)
        if (refused := _refused.get(place)) and refused[0] == now:
            _, kind, folder, output = refused
            raise kind(source.name, folder, output)
        try:
            return builder.build_any(ways, place.parent, on_compile, timeout_s)
        except CompileTimeout as error:
            output = f"{error.output} (Inductor's precompilation_timeout_seconds)"
            _refused[place] = now, CompileTimeout, error.folder, output
            raise CompileTimeout(source.name, error.folder, output) from None
        except CompileError as error:
            if "error:" in error.output:
                _refused[place] = now, CompileError, error.folder, error.output
            raise


def build_all(
    sources: Iterable[KernelSource], chip: Chip, on_compile: Callable[[], None] = lambda: None
) -> list[Path]:
    """Builds in parallel. A failure is raised once the others have ended."""
    with contextlib.closing(Builders()) as builders:
        builds = [builders.submit(functools.partial(build, s, chip, on_compile)) for s in sources]
        wait(builds)
    return [done.result() for done in builds]


def _timeout_s() -> float:
    """To Inductor, 0 means that it compiles nothing ahead, and not that no compile has time."""
    seconds = config.precompilation_timeout_seconds
    return seconds if seconds and seconds > 0 else builder.DEFAULT_TIMEOUT_S


@contextlib.contextmanager
def _alone(name: str) -> Iterator[None]:
    lock = _locks.setdefault(name, threading.Lock())
    processes.wait_until(lambda: lock.acquire(blocking=False), math.inf)  # Its holder has a limit.
    try:
        yield
    finally:
        lock.release()
