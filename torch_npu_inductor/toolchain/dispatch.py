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

from torch_npu_inductor import installation, native_build
from torch_npu_inductor.compat import npu
from torch_npu_inductor.errors import SetupError

# Given a call's tensors, floats and flags, it queues the launch that it has for them, if any.
Launches = Callable[..., bool]

_NAME = "npu_inductor_dispatch"
_lock = threading.Lock()
_module: Any = None
_refused: native_build.CompileError | None = None


def module() -> Any:
    """Raises `SetupError` or `CompileError` if it cannot be built."""
    global _module, _refused
    with _lock:
        if _refused:
            raise _refused
        if _module is None:
            try:
                _module = _load(native_build.build(_recipe(), installation.cache_folder()))
            except native_build.CompileError as error:
                _refused = error
                raise
        return _module


def new_launches() -> Launches | None:
    """None on a machine that cannot build the module, such as one that only runs kept kernels."""
    try:
        return module().new_launches()
    except SetupError:
        return None
    except native_build.CompileError as error:
        _warn_once(f"Each launch will wait for torch_npu's task queue, because {error}")
        return None


@contextlib.contextmanager
def vendor_only() -> Iterator[None]:
    """Inside it, this thread's operators pass eager mode by."""
    loaded = _module
    before = loaded and loaded.set_vendor_only(True)
    try:
        yield
    finally:
        if loaded:
            loaded.set_vendor_only(before)


def check_setup() -> None:
    native_build.host_compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise SetupError("Python's headers are missing. Install them (`apt install python3-dev`).")


def _recipe() -> native_build.Recipe:
    check_setup()
    compiler = native_build.host_compiler()
    of_torch, of_npu = Path(torch.__file__).parent, npu.FOLDER
    includes = of_torch / "include", *npu.INCLUDES, sysconfig.get_path("include")
    command = [
        *(compiler, f"-std={npu.CPP_STANDARD}", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
        *(word for folder in includes for word in ("-isystem", str(folder))),
        *("-shared", "module.cpp", "-o", f"{_NAME}.so"),
        *(f"-L{package / 'lib'}" for package in (of_torch, of_npu)),
        *("-lc10", "-ltorch_cpu", "-ltorch_python", "-ltorch_npu"),
    ]
    # The sources are handed over as text, so that every copy of one version shares a build.
    files = {
        path.name: path.read_text().replace('#include "dispatch/', '#include "')
        for path in (installation.CSRC / "dispatch").iterdir()
    }
    versions = [native_build.compiler_version(compiler), *npu.BUILDS]
    abi = str(sysconfig.get_config_var("SOABI"))
    return native_build.Recipe("The launcher", f"{_NAME}.so", [[command]], files, [*versions, abi])


def _load(library: Path) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(_NAME, str(library))
    spec = importlib.util.spec_from_loader(_NAME, loader)
    assert spec is not None
    loaded = importlib.util.module_from_spec(spec)
    with npu.real_tensor() as (tensor, address):
        if loaded.start(tensor) != address:
            raise SetupError(f"The tensors of torch {torch.__version__} are not known here.")
    return loaded


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
