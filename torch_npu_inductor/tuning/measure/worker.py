"""A tuning worker's main loop. The parent masks its devices, so that it sees only one."""

import contextlib
import os
import signal
import threading
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Literal

import torch

from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error
from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.measure.bench import Bench, Trial


@dataclass(frozen=True)
class Request:
    """One call on the worker's bench, which is made anew after each `close`."""

    method: Literal["admit", "sample", "release", "close"]
    trial: Trial
    choices: tuple[Choice, ...] = ()


@dataclass(frozen=True)
class Reply:
    value: float | None = None
    error: BaseException | None = None
    launches: Counter[str] = field(default_factory=Counter)


def serve(parent: Connection) -> None:
    manager = DeviceManager(0)
    manager.synchronize()
    parent.send(Reply())
    bench: Bench | None = None
    while True:
        request: Request = parent.recv()
        if bench is None:
            # Set in the parent's code, so the environment does not carry it.
            torch.get_device_module(manager.device).matmul.allow_hf32 = request.trial.allow_hf32
            bench = request.trial.bench(manager.device)
        value, error = None, None
        try:
            value = getattr(bench, request.method)(*request.choices)
        except (Error, torch.OutOfMemoryError) as raised:
            error = raised.with_traceback(None)  # Its frames would keep the operands alive.
        parent.send(Reply(value, error, bench.launches))
        bench.launches.clear()
        if request.method == "close":
            bench = None
            manager.empty_cache()


def _exit_with_parent(lifeline: int) -> None:
    """Ends this process when the parent's end of a pipe closes, even in a kernel that hangs."""
    os.read(lifeline, 1)
    os._exit(0)


def main(channel: int, lifeline: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
    with contextlib.suppress(EOFError):
        serve(Connection(channel))
