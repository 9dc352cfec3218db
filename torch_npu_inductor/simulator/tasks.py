"""Queues Python functions on the simulated device's streams."""

import ctypes
import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch_npu

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.compat.dispatcher import hidden_from_dynamo, plain_torch
from torch_npu_inductor.simulator import control, runtime
from torch_npu_inductor.simulator.clock.launch import TaskTime


class Run(ctypes.Structure):
    """One execution of a task: `NpuSimRun` in npu_sim.h."""

    _fields_ = (
        ("device", ctypes.c_int32),
        ("timing_only", ctypes.c_bool),
        ("duration_ns", ctypes.c_double),
        ("error", ctypes.c_char * 4096),
        *((name, ctypes.c_uint32) for name in ("mixed_block_limit", "blocks")),
        *((name, ctypes.c_uint32) for name in ("cube_cores", "vector_cores")),
        ("note", ctypes.c_int64),
    )


Body = Callable[[Run], float]
"""Does a task's work and returns its simulated nanoseconds."""
Call = tuple[Any, Any]
"""A task's arguments and results, with operands in place of tensors."""

profiled_calls: list[Call] | None = None
"""Those that ran, while a profile is being taken. A run's note is its place here, from 1."""

_RUN = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t, ctypes.POINTER(Run))
_RELEASE = ctypes.CFUNCTYPE(None, ctypes.c_size_t)


class _Task(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("state", ctypes.c_size_t),
        ("run", _RUN),
        ("release", _RELEASE),
    )


_bodies: dict[int, tuple[Body, Call | None]] = {}
_calmed: set[int] = set()
_numbers = itertools.count()


def launch(
    name: str, device: int, body: Body, stream: int | None = None, call: Call | None = None
) -> None:
    """Queues `body` on a stream of `device`: the current one, unless a raw `stream` is given.

    The body runs later, on the thread that synchronises. It must hold no device tensor, since
    that would keep memory from the allocator that a card would already have reused.
    `call` is what a profile shows of it.
    """
    if stream is None and dispatcher.current_device() != device:
        with torch_npu.npu.device(device):
            return launch(name, device, body, call=call)
    if stream is None and device not in _calmed:
        _calmed.add(device)
        runtime.check(runtime.load().npuSimCalmReleaseThread())
    if control.active_faults.queue_lag:
        queue = runtime.load().npuSimLaunchLate
        current = dispatcher.undrained_raw_stream(device)
    else:
        # Draining torch_npu's task queue gives the order that joining it would, without a race.
        queue, current = runtime.load().npuSimLaunch, dispatcher.drained_raw_stream(device)
    number = next(_numbers)
    _bodies[number] = body, call
    task = _Task(name.encode(), number, _run, _release)
    runtime.check(queue(ctypes.c_void_p(stream or current), ctypes.byref(task)))


@_RUN
@hidden_from_dynamo
def _run(number: int, pointer: Any) -> bool:
    run = pointer.contents
    # The allocator may be what is waiting for this task, so no tensor may be freed meanwhile.
    collecting = gc.isenabled()
    gc.disable()
    try:
        body, call = _bodies[number]
        with plain_torch():
            run.duration_ns = time = body(run)
        if isinstance(time, TaskTime):
            run.cube_cores, run.vector_cores = time.cube_cores, time.vector_cores
        if call and profiled_calls is not None:
            profiled_calls.append(call)
            run.note = len(profiled_calls)
    except BaseException as error:  # noqa: BLE001 - C cannot unwind; it becomes the device's error.
        run.error = f"{type(error).__name__}: {error}".encode()[:4000]
        return False
    finally:
        if collecting:
            gc.enable()
    return True


@_RELEASE
@hidden_from_dynamo
def _release(number: int) -> None:
    del _bodies[number]
