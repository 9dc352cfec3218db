"""Inductor's and torch_npu's switches for compiled graphs, which keep their meaning."""

import dataclasses
import os

import torch

from catlass_templates import Problem
from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import AUTOTUNING, config, is_set_in_code
from torch_npu_inductor.compat.inductor import npu_catlass_config
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.tuning import switches
from torch_npu_inductor.tuning.offer import Offer
from torch_npu_inductor.tuning.store.coverage import WayIn

_IMPLICIT = "npu_inductor_implicit"
_DEFAULT_OPS = "mm,addmm,bmm"


def asks_for_autotuning() -> bool:
    return any(getattr(config, name) for name in AUTOTUNING)


def is_autotuning() -> bool:
    """It is, in any mode of `torch.compile`, unless one of Inductor's switches is set to off."""
    return asks_for_autotuning() or not any(
        is_set_in_code(name) or os.environ.get(f"TORCHINDUCTOR_{name.upper()}")
        for name in AUTOTUNING
    )


def npu_backend() -> str:
    return os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")


def why_stand_aside() -> str | None:
    """Why matmuls are left wholly to torch_npu's lowerings, if they are."""
    if not is_autotuning():
        return "max-autotune is off: Inductor's max_autotune or max_autotune_gemm is set so"
    if (backend := npu_backend()) != "default":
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


def mark_as_implicit(graph: torch.fx.Graph) -> None:
    """Its matmuls may reach us only through a patch or a rewrite of ours."""
    for node in graph.nodes:
        node.meta[_IMPLICIT] = True


def way_in(graph: torch.fx.Graph) -> WayIn:
    is_marked = any(_IMPLICIT in node.meta for node in graph.nodes)
    return "compiled" if asks_for_autotuning() and not is_marked else "implicit"


def fuses_epilogues() -> bool:
    return settings.fuses() and "CATLASS" in switches.backends()


def tuning_settings() -> settings.Settings:
    limit = CatlassSwitches.read().max_profiling_configs
    return settings.changed(max_candidates=limit) if limit else settings.current()


def allows_hf32() -> bool:
    return bool(torch.get_device_module("npu").matmul.allow_hf32)
