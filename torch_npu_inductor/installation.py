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

SUPPORTED_RELEASE = "2.13"
# On these, all but torch.compile works.
EAGER_RELEASES = ("2.10", "2.11", "2.12")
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
    return f"torch_npu needs the CPU build of torch, but a GPU build is installed. {_fix('torch')}"


def version_problem(distribution: str) -> str | None:
    """A message with the fix if torch or torch-npu is not a release that our patches fit."""
    version = installed_version(distribution)
    if version is not None and version.startswith(f"{SUPPORTED_RELEASE}."):
        return gpu_build_problem() if distribution == "torch" else None
    found = f"{distribution} {version} is installed" if version else f"there is no {distribution}"
    wanted = f"{distribution} {SUPPORTED_RELEASE}"
    if is_for_eager_only(distribution):
        return (
            f"To tune matmuls under torch.compile, torch-npu-inductor needs {wanted}, but {found}. "
            f"{_fix(distribution)} Or stay on this release, and use eager mode: "
            "enable(eager=True), or NPU_INDUCTOR_EAGER=1."
        )
    return f"torch-npu-inductor needs {wanted}, but {found}. {_fix(distribution)}"


def is_for_eager_only(distribution: str) -> bool:
    version = installed_version(distribution) or ""
    return ".".join(version.split(".")[:2]) in EAGER_RELEASES


def _fix(distribution: str) -> str:
    build = f"+cpu --index-url {CPU_TORCH_INDEX}" if distribution == "torch" else ""
    return f"Run `pip install {distribution}=={SUPPORTED_RELEASE}.0{build}`."
