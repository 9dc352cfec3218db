"""Autotuned CATLASS matmul kernels for `torch.compile` on Ascend NPUs.

Nothing here imports torch until it is used: this package is also imported in the middle of
`import torch`, to start the simulator, and by `npu-inductor doctor` on machines where that fails.
"""

import importlib
from typing import TYPE_CHECKING, Any

import _torch_npu_inductor_hook  # Also installs the import hook where no .pth file has.
from torch_npu_inductor import settings as _settings
from torch_npu_inductor.errors import Error
from torch_npu_inductor.results import Candidate, TuningResult, report
from torch_npu_inductor.settings import Settings

if TYPE_CHECKING:
    from torch_npu_inductor import device
    from torch_npu_inductor.comparison import Comparison, compare
    from torch_npu_inductor.inductor.benchmarking import NPUDeviceBenchmarkMixin
    from torch_npu_inductor.loss.log_probs import linear_log_probs
    from torch_npu_inductor.loss.models import fuse_loss
    from torch_npu_inductor.ops.main_grad import npu_matmul_add_fp32
    from torch_npu_inductor.workbench import autotune, load_kernel

__version__ = "0.1.0"
__all__ = [
    "Candidate",
    "Comparison",
    "Error",
    "NPUDeviceBenchmarkMixin",
    "Settings",
    "TuningResult",
    "autotune",
    "compare",
    "device",
    "disable",
    "enable",
    "fuse_loss",
    "linear_log_probs",
    "load_kernel",
    "npu_matmul_add_fp32",
    "report",
]
_HOMES = {
    "Comparison": "comparison",
    "NPUDeviceBenchmarkMixin": "inductor.benchmarking",
    "autotune": "workbench",
    "compare": "comparison",
    "fuse_loss": "loss.models",
    "linear_log_probs": "loss.log_probs",
    "load_kernel": "workbench",
    "npu_matmul_add_fp32": "ops.main_grad",
}


def enable(**settings: Any) -> None:
    """Lets `torch.compile` choose CATLASS kernels on `npu`. It initialises no device.

    `settings` are the fields of `Settings`; those not given keep their values.
    """
    importlib.import_module(f"{__name__}.patches").enable(_settings.changed(**settings))


def disable() -> None:
    """Undoes `enable()`, and returns the settings to their defaults."""
    importlib.import_module(f"{__name__}.patches").disable()


def __getattr__(name: str) -> Any:
    if name == "device":
        return importlib.import_module(f"{__name__}.device")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if _torch_npu_inductor_hook.enables_itself():
    # That calls enable(), which must not happen under a half-imported module of ours.
    importlib.import_module("torch")
