"""Those of Inductor's switches that steer all tuning, in a compiled graph or not."""

import os
from pathlib import Path

import torch

from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import cache_dir, config
from torch_npu_inductor.tuning.measure.benchmark import Isolation
from torch_npu_inductor.tuning.offer import Offer

_DEFAULT_BACKENDS = "ATEN,TRITON,CPP"


def backends() -> set[str]:
    """The GEMM backends on offer, in capitals. CATLASS is added unless the user named them."""
    text = config.max_autotune_gemm_backends
    names = {name.strip() for name in text.upper().split(",")}
    named = text != _DEFAULT_BACKENDS or "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS" in os.environ
    names = names if named else names | {"CATLASS"}
    return names & {"CATLASS"} if settings.is_batch_invariant() else names


def offer() -> Offer:
    named = backends()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    not_named = f"CATLASS is not among the backends named ({config.max_autotune_gemm_backends})"
    return Offer(
        *("ATEN" in named, None if "CATLASS" in named else not_named, "TRITON" in named),
        # Under batch invariance all candidates give the same bits, so a race decides none.
        needs_rows_alike=is_deterministic and not settings.is_batch_invariant(),
    )


def shares_tuning() -> bool:
    return settings.current().share_tuning or config.distributed_max_autotune_gemm


def isolation() -> Isolation:
    in_subproc, seconds = (
        config.autotune_in_subproc,
        config.max_autotune_subproc_result_timeout_seconds,
    )
    return Isolation(in_subproc and config.autotune_multi_device, seconds, always=in_subproc)


def cache_folder() -> Path | None:
    if config.force_disable_caches or not config.autotune_local_cache:
        return None
    return Path(cache_dir()) / "npu_inductor" / "winners"
