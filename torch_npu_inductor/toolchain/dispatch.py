"""Builds and loads csrc/dispatch, which repeats a launch without Python.

A launch is packed once for each signature: the dtypes, sizes, strides and formats of a call's
tensors, its other arguments and its stream. After that only addresses are filled in.
"""

import contextlib
import functools
import importlib.machinery
import importlib.util
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torch_npu_inductor import installation
from torch_npu_inductor.compat import npu
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native import builder

# Given a call's tensors, floats and flags, it queues the launch that it has for them, if any.
Launches = Callable[..., bool]

_lock = threading.Lock()
_modules: dict[str, Any] = {}
_refused: dict[str, builder.CompileError] = {}


def launches() -> Any:
    """The module of launches.cpp. Raises `SetupError` or `CompileError` if it cannot be built."""
    return _modules.get("launches") or _module("launches")


def overrides() -> Any:
    """The same for overrides.cpp."""
    return _modules.get("overrides") or _module("overrides")


def new_launches() -> Launches | None:
    return launches().new_launches() if has_launcher() else None


def has_launcher() -> bool:
    """False on a machine that cannot build the module, such as one that only runs kept kernels."""
    try:
        return bool(launches())
    except SetupError:
        return False
    except builder.CompileError as error:
        _warn_once(f"Each launch will wait for torch_npu's task queue, because {error}")
        return False


@contextlib.contextmanager
def vendor_only() -> Iterator[None]:
    """Inside it, this thread's operators pass eager mode by."""
    loaded = _modules.get("overrides")
    before = loaded and loaded.set_vendor_only(True)
    try:
        yield
    finally:
        if loaded:
            loaded.set_vendor_only(before)


def _module(part: str) -> Any:
    with _lock:
        if part in _refused:
            raise _refused[part]
        if part not in _modules:
            try:
                loaded = _load(builder.build(_recipe(part), installation.cache_folder()))
            except builder.CompileError as error:
                _refused[part] = error
                raise
            with npu.real_tensor() as (tensor, address):
                if part == "launches" and loaded.start(tensor) != address:
                    raise SetupError(
                        f"The tensors of torch {torch.__version__} are not known here."
                    )
            _modules[part] = loaded
        return _modules[part]


def _recipe(part: str) -> builder.Recipe:
    compiler, library = builder.host_compiler(), f"npu_inductor_{part}.so"
    of_torch = [folder / "include" for folder in npu.TORCH_FOLDERS]
    includes = *of_torch, *npu.INCLUDES, installation.python_headers()
    command = [
        *(compiler, f"-std={npu.CPP_STANDARD}", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
        *(word for folder in includes for word in ("-isystem", str(folder))),
        *("-shared", f"{part}.cpp", "-o", library),
        *(f"-L{package / 'lib'}" for package in (*npu.TORCH_FOLDERS, npu.FOLDER)),
        *("-lc10", "-ltorch_cpu", "-ltorch_python", "-ltorch_npu"),
    ]
    # The sources are handed over as text, so that every copy of one version shares a build.
    files = {
        path.name: path.read_text().replace('#include "dispatch/', '#include "')
        for path in (installation.CSRC / "dispatch").iterdir()
    }
    versions = [builder.compiler_version(compiler), *npu.BUILDS]
    abi = str(sysconfig.get_config_var("SOABI"))
    return builder.Recipe("The launcher", library, [[command]], files, [*versions, abi])


def _load(library: Path) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(library.stem, str(library))
    spec = importlib.util.spec_from_loader(library.stem, loader)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
