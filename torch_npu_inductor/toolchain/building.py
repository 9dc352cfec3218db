"""Chooses the toolchain, and builds kernels into Inductor's cache directory."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from torch._inductor.runtime.cache_dir_utils import cache_dir

from catlass_templates import Chip, KernelSource
from torch_npu_inductor import installation, native_build
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.toolchain import headers
from torch_npu_inductor.toolchain.bisheng import Bisheng

if TYPE_CHECKING:
    from torch_npu_inductor.toolchain.host import HostCompiler

Built = TypeVar("Built")
_locks: dict[str, threading.Lock] = {}
_refused: dict[Path, tuple[Path, str]] = {}
os.register_at_fork(after_in_child=_locks.clear)


def current() -> "Bisheng | HostCompiler":
    if not installation.is_simulated():
        return Bisheng()
    from torch_npu_inductor.toolchain.host import HostCompiler  # A card never loads the simulator.

    return HostCompiler()


def compiler() -> str:
    """The path of the compiler that builds kernels."""
    return current().compiler()


def identity() -> str:
    """All that a kernel's binary and speed depend on, beside its own source and the chip."""
    version = native_build.compiler_version(compiler()).partition("\n")[0]
    return f"{current().identity()}; {version}; headers {headers.digest()[:16]}"


def runtime_version() -> str:
    """CANN's version, or the simulator's. Unlike `identity`, it is the same in every place."""
    return current().runtime_version()


def prepare_to_load() -> None:
    """Builds and loads whatever kernels' libraries need. Thread-safe."""
    with _locks.setdefault("", threading.Lock()):
        current().prepare_to_load()


def recipe(source: KernelSource, chip: Chip) -> native_build.Recipe:
    own = [Path(folder).resolve() for folder in source.include_dirs]
    for folder in own:
        if not folder.is_dir():
            raise SetupError(
                f"{source.name} takes headers from {folder}, which is not there. "
                "Put the template back, or correct its include_dirs."
            )
    flags = [f"-I{folder}" for folder in (*own, installation.CSRC, headers.catlass_include())]
    inputs = [headers.digest(), native_build.digest_sources(own)]
    return current().recipe(source, chip.arch, flags, inputs)


def build(source: KernelSource, chip: Chip, on_compile: Callable[[], None] = lambda: None) -> Path:
    """The kernel's library. `on_compile` is called if it must be compiled. Thread-safe."""
    steps, cache = recipe(source, chip), Path(cache_dir()) / "npu_kernels"
    # Many candidates share a source, and a compiler that has refused it would only do so again.
    with _locks.setdefault(steps.key, threading.Lock()):
        if refused := _refused.get(cache / steps.key):
            raise native_build.CompileError(source.name, *refused)
        try:
            return native_build.build(steps, cache, on_compile)
        except native_build.CompileError as error:
            if "error:" in error.output:
                _refused[cache / steps.key] = error.folder, error.output
            raise


class Builders:
    """Threads that build kernels under their maker's settings. Closing ends what is left."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def submit(self, build: Callable[[], Built]) -> Future[Built]:
        return self._pool.submit(contextvars.copy_context().run, build)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def build_all(
    sources: Iterable[KernelSource], chip: Chip, on_compile: Callable[[], None] = lambda: None
) -> list[Path]:
    """Builds in parallel. A failure is raised once the others have ended."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        builds = [pool.submit(build, source, chip, on_compile) for source in sources]
    return [done.result() for done in builds]
