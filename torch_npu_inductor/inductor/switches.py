"""Inductor's and torch_npu's switches for compiled graphs, which keep their meaning."""

import dataclasses
import os

import torch

from catlass_templates import Problem
from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import npu_catlass_config
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.tuning import switches
from torch_npu_inductor.tuning.offer import Offer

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


@dataclasses.dataclass(frozen=True)
class CatlassSwitches:
    """What torch_npu's `config.catlass` says."""

    enabled_ops: str
    min_gemm_size: int
    max_profiling_configs: int | None

    @classmethod
    def read(cls) -> "CatlassSwitches":
        catlass = npu_catlass_config()
        return cls(
            catlass.catlass_enabled_ops,
            catlass.catlass_backend_min_gemm_size,
            catlass.catlass_max_profiling_configs,
        )

    def why_not(self, problem: Problem) -> str | None:
        op = operator_for(problem).reported_as
        names = {"all", op, *["grouped_mm"] * bool(problem.grouped_along)}  # That is torch_npu's.
        enabled = {name.strip() for name in self.enabled_ops.lower().split(",")}
        # torch_npu's default is all the operators that it has kernels for, so it excludes none.
        if self.enabled_ops != _DEFAULT_OPS and not enabled & names:
            return f"{op} is not in TORCHINDUCTOR_CATLASS_ENABLED_OPS ({self.enabled_ops})"
        if problem.m * problem.n * problem.k < self.min_gemm_size:
            return f"it is smaller than catlass_backend_min_gemm_size ({self.min_gemm_size})"
        return None


def offer(problem: Problem) -> Offer:
    named = switches.offer()
    why_not = named.why_no_catlass or CatlassSwitches.read().why_not(problem)
    return dataclasses.replace(named, why_no_catlass=why_not)


def fuses_epilogues() -> bool:
    switched_off = os.environ.get("CATLASS_EPILOGUE_FUSION") == "0"
    return (
        settings.current().fuse_epilogues and not switched_off and "CATLASS" in switches.backends()
    )


def tuning_settings() -> settings.Settings:
    limit = CatlassSwitches.read().max_profiling_configs
    return settings.changed(max_candidates=limit) if limit else settings.current()


def allows_hf32() -> bool:
    return bool(torch.get_device_module("npu").matmul.allow_hf32)
