"""torch's process groups and their handles, beyond what it makes public."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]


def named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def on_loopback(group: Any) -> Any:
    """A gloo group with the ranks of an HCCL one. Two ranks connect when they first need to."""
    store = dist.PrefixStore("loopback", group.get_group_store())
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=True)]
    options._timeout = group._get_backend(torch.device("npu")).options._timeout
    twin = dist.ProcessGroup(store, group.rank(), group.size())
    kind = dist.ProcessGroup.BackendType.GLOO
    twin._set_default_backend(kind)
    twin._register_backend(
        torch.device("cpu"), kind, gloo(store, twin.rank(), twin.size(), options)
    )
    return twin


def finished_work(results: list[torch.Tensor]) -> Any:
    """What a `c10d` operator returns when nothing is left to wait for."""
    future: Any = torch.futures.Future()
    future.set_result(results)
    return _create_work_from_future(future).boxed()
