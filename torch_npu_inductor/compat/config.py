"""Inductor's settings and cache folder, which eager mode and the command line also follow."""

from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

__all__ = ["cache_dir", "config"]


def default_distributed_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
