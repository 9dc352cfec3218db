"""HCCL's collectives, carried out by gloo on the loopback interface.

torch_npu's own process group stays in place. It meets HCCL only at its first collective, and these
kernels take every collective before that.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from torch_npu_inductor.compat import dispatcher, process_groups
from torch_npu_inductor.simulator import tasks
from torch_npu_inductor.simulator.aten.npu.quant_operators import on_host, ranges_of
from torch_npu_inductor.simulator.aten.operators import Arguments, operand_device, snapshot
from torch_npu_inductor.simulator.clock import operator_clock
from torch_npu_inductor.simulator.operands import find
from torch_npu_inductor.simulator.runtime import NotSimulated

_COLLECTIVES = """
    _allgather_base_ _reduce_scatter_base_ allgather_ allgather_into_tensor_coalesced_ allreduce_
    allreduce_coalesced_ alltoall_ alltoall_base_ barrier broadcast_ reduce_ reduce_scatter_
    reduce_scatter_tensor_coalesced_ scatter_
    """.split()  # noqa: SIM905

_twins: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    steps = dict.fromkeys(_COLLECTIVES, _collective) | dict.fromkeys(("send", "recv_"), _transfer)
    return {
        f"c10d::{name}": functools.partial(_kernel, step, getattr(torch.ops.c10d, name).default)
        for name, step in steps.items()
    }


def _kernel(step: Callable[..., Any], overload: Any, *args: Any) -> Any:
    schema = dispatcher.schema_of(overload)
    arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
    device = operand_device(schema.name, arguments)
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    if group not in _twins:
        _twins[group] = process_groups.on_loopback(group)
    arguments["process_group"] = _twins[group].boxed()
    with torch_npu.npu.device(device):
        work = step(overload, schema.name, device, arguments)
    return work if len(schema.returns) == 1 else (args[0], work)


def _collective(overload: Any, name: str, device: int, arguments: Arguments) -> Any:
    kept = snapshot(arguments)
    ranges = ranges_of(kept)

    def body(run: tasks.Run) -> float:
        returned = overload(*on_host(kept).values())
        dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned).wait()
        return operator_clock.streaming_ns(run.device, ranges)

    tasks.launch(name, device, body)
    # Simulated work waits until its own host asks for it, but here the other ranks need it too.
    if not torch_npu.npu.is_current_stream_capturing():
        torch_npu.npu.current_stream().synchronize()
    return process_groups.finished_work(list(find(next(iter(arguments.values())), Tensor)))


def _transfer(overload: Any, name: str, device: int, arguments: Arguments) -> Any:
    """Returns at once, since two ranks may both send first, or both receive first."""
    if torch_npu.npu.is_current_stream_capturing():
        raise NotSimulated(f"Capturing {name} in a graph is not simulated. Run it on a card.")
    torch_npu.npu.current_stream().synchronize()
    kept = snapshot(arguments)
    with tasks.plain_torch():
        return overload(*on_host(kept).values())
