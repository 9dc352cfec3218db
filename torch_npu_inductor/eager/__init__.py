"""Eager mode: winners also serve the matmuls that run outside a compiled graph."""

import contextlib
import contextvars
import threading

from torch_npu_inductor.compat.dispatcher import when_device_starts
from torch_npu_inductor.settings import Settings


def start(settings: Settings, undo: contextlib.ExitStack) -> None:
    """Overrides the operators until `undo` closes. A process that uses no device pays nothing."""
    is_wanted = threading.Event()
    is_wanted.set()
    undo.callback(is_wanted.clear)
    caller = threading.current_thread(), contextvars.copy_context()

    def install() -> None:
        if is_wanted.is_set():
            from torch_npu_inductor.eager import kernels, winners

            kernels.install(winners.Winners(settings, *caller), undo)

    when_device_starts(install)
