"""Every change made to torch or torch_npu, and their undoing."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack

import torch

from _torch_npu_inductor_hook import after_import, before_import
from torch_npu_inductor import settings
from torch_npu_inductor.device.masks import MaskWarning, cuda_mask_problem
from torch_npu_inductor.installation import compile_problem, python_headers
from torch_npu_inductor.native import builder
from torch_npu_inductor.patches import libraries
from torch_npu_inductor.patches.patch import LOCK, Patch, PatchMismatch, takes

_BACKEND = "torch_npu._inductor"
_undo: ExitStack | None = None
_undo_eager = ExitStack()


def enable(new_settings: settings.Settings) -> None:
    with _between_compiles():
        if _undo is not None and new_settings == settings.current():
            return
        if (problem := compile_problem()) and not new_settings.eager:
            raise PatchMismatch(problem)
        if new_settings.eager:  # Its launcher is built later, where an error would be less clear.
            builder.host_compiler()
            python_headers()
        if problem := cuda_mask_problem():
            warnings.warn(problem, MaskWarning, stacklevel=3)
        if new_settings.tuning_file:
            _check_tuning_file(new_settings.tuning_file, new_settings.mode)
        if _undo is None:
            _forget_earlier_modes()
        # Eager mode does without Inductor, which is then patched once torch.compile has loaded it.
        _apply(
            patches=not new_settings.eager or (_BACKEND in sys.modules and not compile_problem())
        )
        _write_out_tuning_file()
        settings.use(new_settings)
        _watch_backend()
        _forget_compiled_code()
        _undo_eager.close()
        from torch_npu_inductor import eager
        from torch_npu_inductor.decoding import operators  # noqa: F401  It defines them.
        from torch_npu_inductor.eager import custom_operators  # noqa: F401  So does this.

        eager.start(new_settings, _undo_eager)


def disable() -> None:
    with _between_compiles():
        if _undo is None:
            return
        _remove()
        _undo_eager.close()
        _write_out_tuning_file()
        settings.use(None)
        _forget_compiled_code()
        if workers := sys.modules.get("torch_npu_inductor.tuning.measure.workers"):
            workers.stop_workers()


def is_enabled() -> bool:
    return _undo is not None


def declared() -> tuple[Patch, ...]:
    from torch_npu_inductor.patches import table  # Inductor takes seconds to import.

    patches = (*table.PATCHES, *table.backend_patches(), *_of_libraries())
    if _BACKEND not in sys.modules:
        return patches
    reload_patch = Patch(
        f"{_BACKEND}._load_backend",
        lambda: sys.modules[_BACKEND],
        "_load_backend",
        _then_reapply,
        looks_right=takes(),
        why="each load of torch_npu's backend writes over some of our patches",
    )
    return (*patches, reload_patch)


def _of_libraries(modules: Collection[str] = libraries.MODULES) -> list[Patch]:
    # The losses need no compiler, and so take any release that eager mode does.
    return libraries.patches({*modules} - {libraries.GENERATION} if compile_problem() else modules)


@contextlib.contextmanager
def _between_compiles() -> Iterator[None]:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    with getattr(frames, "compile_lock", contextlib.nullcontext()), LOCK:  # A compile's order.
        yield


def _forget_earlier_modes() -> None:
    """A compile with mode="max-autotune" before `enable()` leaves that switch set to off."""
    if "torch._inductor.config" in sys.modules and not compile_problem():
        from torch_npu_inductor.compat.config import config, unset

        if not config.max_autotune and "TORCHINDUCTOR_MAX_AUTOTUNE" not in os.environ:
            unset("max_autotune")


def _check_tuning_file(path: str | os.PathLike[str], mode: settings.Mode) -> None:
    """A bad file is an error here, not in the middle of a compilation."""
    from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file

    file = open_tuning_file(path)
    file.reload(is_only_read=mode not in ("tune", "record"))
    if file.is_empty() and mode in ("replay", "strict"):
        message = f"{file.path} is missing or empty, so {mode} mode has no winners."
        warnings.warn(message, stacklevel=4)


def _write_out_tuning_file() -> None:
    """Whoever changes the settings may go on to read the file."""
    if store := sys.modules.get("torch_npu_inductor.tuning.store.tuning_file"):
        store.write_out_all()


def _apply(patches: bool = True) -> None:
    global _undo
    _remove()
    with ExitStack() as undo:  # A mismatch half-way leaves nothing patched.
        for patch in declared() if patches else _of_libraries():
            patch.apply(undo)
        _undo = undo.pop_all()


def _remove() -> None:
    global _undo
    if _undo is not None:
        _undo.close()
    _undo = None


def _reapply() -> None:
    with LOCK:
        if _undo is not None and not compile_problem():
            _apply()
            torch._inductor.decomposition.fast_random_decomps.cache_clear()


def _then_reapply(load_backend: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(load_backend)
    def load() -> None:
        load_backend()
        _reapply()

    return load


@functools.cache
def _watch_backend() -> None:
    # Importing torch_npu's backend initialises the device, so wait for torch.compile to do it.
    after_import(_BACKEND, _reapply)
    before_import(_BACKEND, _warn_of_version)
    for module in libraries.MODULES:
        if module not in sys.modules:
            after_import(module, functools.partial(_patch_library, module))


def _patch_library(module: str) -> None:
    with LOCK:
        for patch in _of_libraries([module]) if _undo is not None else ():
            assert _undo is not None
            patch.apply(_undo)


def _warn_of_version() -> None:
    """torch_npu's own backend goes on working on a release that our patches do not fit."""
    if _undo is not None and (problem := compile_problem()):
        warnings.warn(problem, stacklevel=1)


def _forget_compiled_code() -> None:
    """Makes functions that were compiled before go through Inductor, or its caches, again."""
    if "torch._inductor.decomposition" in sys.modules:
        torch._inductor.decomposition.fast_random_decomps.cache_clear()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
