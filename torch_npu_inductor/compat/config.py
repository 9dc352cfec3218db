"""Inductor's settings and cache folder, which eager mode and the command line also follow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils._config_module import _UNSET_SENTINEL

__all__ = ["cache_dir", "config"]

AUTOTUNING = "max_autotune", "max_autotune_gemm"


def _value_from_code(name: str) -> Any:
    return config._config[name].user_override  # type: ignore[attr-defined]


def is_set_in_code(name: str) -> bool:
    return _value_from_code(name).get() is not _UNSET_SENTINEL


def unset(name: str) -> None:
    _value_from_code(name).set(_UNSET_SENTINEL)


@contextlib.contextmanager
def keeping_switches_unset() -> Iterator[None]:
    """`config.patch` ends by setting a switch to its default, which then looks like a choice."""
    untouched = [name for name in AUTOTUNING if not is_set_in_code(name)]
    try:
        yield
    finally:
        for name in untouched:
            if getattr(config, name) == config._config[name].default:  # type: ignore[attr-defined]
                unset(name)


def default_distributed_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
