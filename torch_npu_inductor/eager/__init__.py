"""Eager mode and the custom operators: winners also serve calls outside a compiled graph."""

import contextlib
import contextvars
import threading
from typing import TYPE_CHECKING

from torch_npu_inductor.compat.dispatcher import when_device_starts
from torch_npu_inductor.settings import Settings

if TYPE_CHECKING:
    from torch_npu_inductor.eager.winners import Winners


class Serving:
    """What lasts from one `enable()` until `undo` closes. A process with no device pays nothing."""

    def __init__(self, settings: Settings, undo: contextlib.ExitStack) -> None:
        self.settings, self.undo = settings, undo
        self._caller = threading.current_thread(), contextvars.copy_context()
        self._winners: Winners | None = None
        self._lock = threading.Lock()

    @property
    def winners(self) -> "Winners":
        from torch_npu_inductor.eager.winners import Winners

        with self._lock:
            self._winners = self._winners or Winners(self.settings, *self._caller)
            return self._winners


current: Serving | None = None


def start(settings: Settings, undo: contextlib.ExitStack) -> None:
    global current
    serving = current = Serving(settings, undo)
    undo.callback(_stop)

    def install() -> None:
        if current is serving:
            from torch_npu_inductor.eager import registration

            registration.install(serving.winners, undo)

    if settings.eager:
        when_device_starts(install)


def _stop() -> None:
    global current
    current = None
