"""What this machine has installed, and so whether the device is a card or the simulator.

This runs before torch_npu loads, so it imports neither torch nor torch_npu.
"""

import ctypes
import functools
import importlib.util
import os
import sysconfig
from importlib import metadata
from pathlib import Path

from torch_npu_inductor.errors import BadSetting, SetupError

_PACKAGE = Path(__file__).parent
# A wheel carries csrc inside the package; a checkout has it beside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# Our patches of Inductor fit these. Eager mode and the command line try any release.
COMPILED_RELEASES = ("2.13", "2.14")
TESTED_RELEASES = ("2.10", *COMPILED_RELEASES)
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
CANN_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
CANN_PLACES = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")
DRIVER_PLACES = ("/dev/davinci_manager", "/usr/local/Ascend/driver")


def cann_home() -> Path | None:
    """The CANN toolkit that the environment names, else one in a standard place."""
    named = [os.environ[name] for name in CANN_VARIABLES if os.environ.get(name)]
    if named:
        return Path(named[0])
    return next((Path(place) for place in CANN_PLACES if Path(place).is_dir()), None)


def driver_path() -> Path | None:
    return next((Path(place) for place in DRIVER_PLACES if Path(place).exists()), None)


def cann_runtime_loads() -> bool:
    """Whether the dynamic loader finds a real libascendcl.so."""
    try:
        library = ctypes.CDLL("libascendcl.so")
    except OSError:
        return False
    return not hasattr(library, "npuSimLaunch")


@functools.cache
def is_simulated() -> bool:
    """Whether `npu` is the simulator. It is decided once for a process."""
    choice = os.environ.get("NPU_INDUCTOR_SIMULATOR", "").strip().lower() or "auto"
    if choice not in ("auto", "on", "off"):
        raise BadSetting(f"NPU_INDUCTOR_SIMULATOR is {choice!r}. Set it to auto, on or off.")
    if choice == "auto":
        return not (cann_home() or driver_path() or cann_runtime_loads())
    return choice == "on"


def cache_folder() -> Path:
    """Where the package's own libraries are built. Inductor's cache setting does not move it."""
    root = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(root).absolute() / "torch_npu_inductor"


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise SetupError(
            f"Eager mode needs Python's headers, which are not in {folder}. "
            "Install them (`apt install python3-dev`)."
        )
    return folder


def package_path(distribution: str, relative: str) -> Path:
    """A path inside an installed distribution, found without importing it."""
    try:
        return Path(str(metadata.distribution(distribution).locate_file(relative)))
    except metadata.PackageNotFoundError:
        raise SetupError(
            f"{distribution} is not installed. Run `pip install {distribution}`."
        ) from None


def acl_headers() -> Path:
    """CANN's declarations, in the one place where every release of torch_npu ships them."""
    return package_path("torch-npu", "torch_npu/include/third_party/acl/inc")


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def gpu_build_problem() -> str | None:
    """A message with the fix if torch is built for a GPU, as the one on PyPI is.

    Both it and torch_npu register the allocator's options, and the second aborts the process.
    """
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin):
        return None
    libraries = Path(torch.origin).with_name("lib")
    if not any((libraries / f"libc10_{gpu}.so").exists() for gpu in ("cuda", "hip")):
        return None
    return (
        f"torch_npu needs the CPU build of torch, but a GPU build is installed. {_fix_of_torch()}"
    )


def release(distribution: str) -> str | None:
    """Such as "2.13"."""
    version = installed_version(distribution)
    return version and ".".join(version.split(".")[:2])


def stack_problem() -> str | None:
    """A message with the fix if torch and torch_npu are missing, or do not go together."""
    torch, npu = release("torch"), release("torch-npu")
    if torch is None:
        return f"torch is not installed. {_fix_of_torch()}"
    if npu == torch:
        return gpu_build_problem()
    found = f"torch-npu {npu} is installed" if npu else "torch-npu is not installed"
    return f"{found}, and torch is {torch}. Run `pip install 'torch-npu=={torch}.*'`."


def compile_problem() -> str | None:
    """A message with the fix if matmuls cannot be tuned under torch.compile."""
    if problem := stack_problem():
        return problem
    if release("torch") in COMPILED_RELEASES:
        return None
    return (
        "To tune matmuls under torch.compile, torch-npu-inductor needs torch and torch-npu "
        f"{' or '.join(COMPILED_RELEASES)}, but {release('torch')} is installed. Change to one of "
        "those, or use eager mode: enable(eager=True), or NPU_INDUCTOR_EAGER=1."
    )


def _fix_of_torch() -> str:
    wanted = release("torch-npu") or COMPILED_RELEASES[0]
    return f"Run `pip install torch=={wanted}.0+cpu --index-url {CPU_TORCH_INDEX}`."
