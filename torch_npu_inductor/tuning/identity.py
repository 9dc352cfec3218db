"""What a tuning result depends on, besides the problem. None of it is a path or a compiler."""

import functools
import hashlib
from importlib import metadata
from pathlib import Path

import catlass_templates
from catlass_templates.errors import UnknownChip
from catlass_templates.registry import BUILT_IN
from torch_npu_inductor import installation, toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.toolchain import headers
from torch_npu_inductor.tuning.store import Platform


def platform_of(manager: DeviceManager, warm_l2: bool = False) -> Platform:
    """The chip, the way of measuring and the versions, as a tuning file states them."""
    try:
        kernels = headers.digest()[:16]
    except SetupError:
        kernels = "none"
    has_own_templates = catlass_templates.templates() != BUILT_IN
    return {
        "chip": manager.name,
        "device": "simulator" if manager.simulated else "card",
        "l2": "warm" if warm_l2 else "cold",
        "cores": _cores(manager),
        "runtime": toolchain.runtime_version(),
        **_libraries(),
        "kernels": kernels,
        "templates": catlass_templates.fingerprint() if has_own_templates else "built-in",
    }


def own_code() -> str:
    """For the keys of caches, which must also miss when the search or generated code changes."""
    return f"{catlass_templates.fingerprint()} {_package_digest()}"


def _cores(manager: DeviceManager) -> str:
    try:
        return str(manager.chip.cube_cores)
    except UnknownChip:
        return "unknown"


@functools.cache
def _libraries() -> dict[str, str]:
    return {name: metadata.version(name).partition("+")[0] for name in ("torch", "torch_npu")}


@functools.cache
def _package_digest() -> str:
    # By content, since a checkout changes while its version number does not.
    digest = hashlib.sha256()
    for path in sorted(Path(installation.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
