"""Lets tuning use a device in the middle of a program, from any of its threads."""

import contextlib
import os
import threading
from collections.abc import Iterator

from torch_npu_inductor.device import DeviceManager

# Two tunings at once would time each other's kernels, and mix up their workers' replies.
_lock = threading.RLock()
_held_up: set[int] = set()


@contextlib.contextmanager
def turn_on(manager: DeviceManager) -> Iterator[None]:
    """Inside it, wait for the current stream alone: another may be waiting for this thread."""
    if manager.is_capturing():  # Only a worker can then run anything.
        with _lock:
            yield
        return
    _held_up.add(threading.get_ident())
    try:
        manager.wait_for_stream()  # Before the lock, since that work may wait for another thread's.
    finally:
        _held_up.discard(threading.get_ident())
    with _lock, manager.outside_captures(), manager.keeping_peak():
        yield


def is_any_thread_held_up() -> bool:
    """Whether one is waiting for its stream's earlier work before it takes its turn."""
    return bool(_held_up)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)
