"""Eager mode and the custom operators: winners also serve calls outside a compiled graph."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch_npu_inductor.compat.dispatcher import when_device_starts
from torch_npu_inductor.settings import Settings

if TYPE_CHECKING:
    from torch_npu_inductor.eager.registration import Table


class Serving:
    """What lasts from one `enable()` until `undo` closes. A process with no device pays nothing."""

    def __init__(self, settings: Settings, undo: contextlib.ExitStack) -> None:
        self.settings, self.undo = settings, undo
        self._caller = threading.current_thread(), contextvars.copy_context()
        self._table: Table | None = None
        self._lock = threading.Lock()

    @property
    def table(self) -> "Table":
        from torch_npu_inductor.eager.registration import Table
        from torch_npu_inductor.eager.winners import Winners

        with self._lock:
            self._table = self._table or Table(Winners(self.settings, *self._caller), self.undo)
            return self._table

    def starts_to_serve(self, overload: Any, describe: Callable[..., Any]) -> bool:
        """For one of our own operators. False if it is served already, or cannot be."""
        return self.settings.fuse_epilogues and self.table.add_own(overload, describe)


current: Serving | None = None
tunes_smaller_buckets = False
"""In a server, whose start-up runs its largest batch, and whose requests must not wait."""


def start(settings: Settings, undo: contextlib.ExitStack) -> None:
    global current
    serving = current = Serving(settings, undo)
    undo.callback(_stop)

    def install() -> None:
        if current is serving:
            serving.table.add_vendors()

    if settings.eager:
        when_device_starts(install)


def _stop() -> None:
    global current
    current = None
