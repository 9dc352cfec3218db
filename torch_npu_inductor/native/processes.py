"""Runs compilers so that every wait has an end, and none outlives its wait. It imports no torch."""

import contextlib
import contextvars
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

Command = Sequence[str]
# Once this is set, waits in its context raise `CancelledError`.
cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")

_POLL_S = 0.01
# Linux may give a new session a share of the processor of its own, whatever our niceness.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)
# No signal to our process group reaches the command's. So if we die, the closing of its standard
# input kills it.
_TIED_TO_US = """exec 3<&0; (read _ <&3; kill -KILL 0) & watcher=$!
"$@" </dev/null; status=$?; kill $watcher; wait $watcher 2>/dev/null; exit $status"""


def wait_until(is_done: Callable[[], bool], deadline: float) -> bool:
    """False if `time.monotonic()` passes the deadline first."""
    stop = cancelled.get(None)
    while not is_done():
        if stop is not None and stop.is_set():
            raise CancelledError
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


def run(
    commands: Sequence[Command], folder: Path, deadline: float, temporary: Path
) -> list[tuple[int, str]] | None:
    """Each command's exit status and output, or None at the deadline. They run side by side.

    A compiler passes code between its stages in `temporary`, so that must be private too.
    """
    with contextlib.ExitStack() as stack:
        outputs = [
            stack.enter_context(tempfile.TemporaryFile("w+", errors="replace", dir=temporary))
            for _ in commands
        ]
        running = []
        for command, output in zip(commands, outputs, strict=True):
            process = subprocess.Popen(
                ["/bin/sh", "-c", _TIED_TO_US, "sh", *command],
                cwd=folder,
                env={**os.environ, "TMPDIR": str(temporary)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                **_OWN_GROUP,
            )
            running.append(stack.enter_context(process))
            stack.callback(_kill, process)
        if not wait_until(lambda: all(each.poll() is not None for each in running), deadline):
            return None
        for output in outputs:
            output.seek(0)
        return [(each.returncode, out.read()) for each, out in zip(running, outputs, strict=True)]


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
