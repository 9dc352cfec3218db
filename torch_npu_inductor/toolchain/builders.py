"""Threads for builds. An executor would refuse work once the main thread has ended."""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from torch_npu_inductor.native import processes

Built = TypeVar("Built")


class Builders:
    """Threads that build kernels under their maker's settings. Closing kills their compilers."""

    def __init__(self, count: int | None = None) -> None:
        self._free = threading.Semaphore(count or len(os.sched_getaffinity(0)))
        self._closed = threading.Event()
        self._started: list[tuple[Future[Any], threading.Thread]] = []

    def submit(self, build: Callable[[], Built]) -> Future[Built]:
        context, future = contextvars.copy_context(), Future[Built]()
        context.run(processes.cancelled.set, self._closed)

        def run() -> None:
            with self._free:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(context.run(build))
                    except BaseException as error:  # noqa: BLE001 - `future.result()` raises it.
                        future.set_exception(error)

        thread = threading.Thread(target=run, name="builder")
        thread.start()
        self._started.append((future, thread))
        return future

    def close(self) -> None:
        for future, _ in self._started:
            future.cancel()
        self._closed.set()
        for _, thread in self._started:
            thread.join()
