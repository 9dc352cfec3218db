"""Reads Inductor's and torch_npu's own switches, which keep their meaning."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from catlass_templates import Problem
from catlass_templates.families.quant_grouped import GROUPED_MATMUL, GROUPED_MM
from torch_npu_inductor import settings
from torch_npu_inductor.tuning.contest import Isolation
from torch_npu_inductor.tuning.lineup import Offer

_DEFAULT_BACKENDS = "ATEN,TRITON,CPP"
_DEFAULT_OPS = "mm,addmm,bmm"


def is_autotuning() -> bool:
    return bool(config.max_autotune or config.max_autotune_gemm)


def why_stand_aside() -> str | None:
    """Why matmuls are left wholly to torch_npu's lowerings, if they are."""
    if not is_autotuning():
        return 'max-autotune is off; compile with mode="max-autotune"'
    backend = os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")
    if backend != "default":
        return f"torch_npu's {backend} backend lowers matmuls itself"
    return None


def backends() -> set[str]:
    """The GEMM backends on offer, in capitals. CATLASS is added unless the user named them."""
    text = config.max_autotune_gemm_backends
    names = {name.strip() for name in text.upper().split(",")}
    named = text != _DEFAULT_BACKENDS or "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS" in os.environ
    return names if named else names | {"CATLASS"}


@dataclasses.dataclass(frozen=True)
class CatlassSwitches:
    """What torch_npu's `config.catlass` says."""

    enabled_ops: str
    min_gemm_size: int
    max_profiling_configs: int | None

    @classmethod
    def read(cls) -> "CatlassSwitches":
        # Not at import, because it initialises the device.
        from torch_npu._inductor.config import catlass

        return cls(
            catlass.catlass_enabled_ops,
            catlass.catlass_backend_min_gemm_size,
            catlass.catlass_max_profiling_configs,
        )


def why_no_catlass(problem: Problem) -> str | None:
    if "CATLASS" not in backends():
        return f"CATLASS is not among the backends named ({config.max_autotune_gemm_backends})"
    switches = CatlassSwitches.read()
    enabled = {op.strip() for op in switches.enabled_ops.lower().split(",")}
    if "grouped_mm" in enabled:  # torch_npu's name.
        enabled |= {GROUPED_MATMUL, GROUPED_MM}
    # torch_npu's default is all the operators that it has kernels for, so it excludes none.
    if switches.enabled_ops != _DEFAULT_OPS and not enabled & {"all", problem.op}:
        return f"{problem.op} is not in TORCHINDUCTOR_CATLASS_ENABLED_OPS ({switches.enabled_ops})"
    if problem.m * problem.n * problem.k < switches.min_gemm_size:
        return f"it is smaller than catlass_backend_min_gemm_size ({switches.min_gemm_size})"
    return None


def offer(problem: Problem) -> Offer:
    return Offer("ATEN" in backends(), why_no_catlass(problem))


def shares_tuning() -> bool:
    return settings.current().share_tuning or config.distributed_max_autotune_gemm


def fuses_epilogues() -> bool:
    switched_off = os.environ.get("CATLASS_EPILOGUE_FUSION") == "0"
    return settings.current().fuse_epilogues and not switched_off and "CATLASS" in backends()


def tuning_settings() -> settings.Settings:
    limit = CatlassSwitches.read().max_profiling_configs
    return settings.changed(max_candidates=limit) if limit else settings.current()


def isolation() -> Isolation | None:
    if not config.autotune_in_subproc:
        return None
    seconds = config.max_autotune_subproc_result_timeout_seconds
    return Isolation(config.autotune_multi_device, seconds)


def winners_folder() -> Path | None:
    if config.force_disable_caches or not config.autotune_local_cache:
        return None
    return Path(cache_dir()) / "npu_inductor" / "winners"


def matmul_options() -> Any:
    return torch.get_device_module("npu").matmul


def allows_hf32() -> bool:
    return bool(matmul_options().allow_hf32)
