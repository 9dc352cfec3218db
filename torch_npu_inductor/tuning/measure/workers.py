"""Benches in worker processes, which a crash, a hang or a device error does not take down."""

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
from collections import Counter
from typing import cast

from torch_npu_inductor.device.masks import MASK_VARIABLE
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.measure.bench import DeviceFault, Rejected, Trial
from torch_npu_inductor.tuning.measure.worker import Reply, Request

START_SECONDS = 300.0
_MAIN = f"import sys, {Request.__module__} as w; w.main(*map(int, sys.argv[1:]))"
# A kernel's own faults. SIGKILL usually means no host memory, and an exit status a Python error.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_STEERING_VARIABLES = ("NPU_INDUCTOR_", "TORCHINDUCTOR_", "ASCEND_", "CXX")


class WorkerStartError(SetupError):
    """A tuning worker did not come up."""


class Worker:
    """A process that sees one physical device, as `npu:0`."""

    def __init__(self, physical_id: int) -> None:
        self.physical_id = physical_id
        self.started_with = _steering_environment()
        self._channel, theirs = multiprocessing.Pipe()
        their_lifeline, self._lifeline = os.pipe()
        environment = {
            **os.environ,
            MASK_VARIABLE: str(physical_id),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "NPU_INDUCTOR_ENABLE": "0",  # It compiles no graphs.
            "NPU_INDUCTOR_EAGER": "0",
            "TORCH_WARM_POOL": "0",
        }
        descriptors = (theirs.fileno(), their_lifeline)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(str, descriptors)],
            env=environment,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=2,  # Our stdout may be carrying JSON.
        )
        theirs.close()
        os.close(their_lifeline)
        try:
            self._receive(START_SECONDS)
        except Rejected as failure:
            raise WorkerStartError(
                f"The tuning worker for device {physical_id} did not start ({failure.reason}); "
                "its output is above. Run `npu-inductor doctor`. Workers are used for registered "
                "templates, for autotune, and under TORCHINDUCTOR_AUTOTUNE_IN_SUBPROC."
            ) from None

    @property
    def is_alive(self) -> bool:
        return not self._channel.closed and self.process.poll() is None

    def ask(self, request: Request, seconds: float) -> Reply:
        """Raises `Rejected`, with the worker stopped, if it dies or takes over `seconds`."""
        with contextlib.suppress(ConnectionError):  # It has died, which waiting will show.
            self._channel.send(request)
        return self._receive(seconds)

    def stop(self) -> None:
        if not self._channel.closed:
            self._channel.close()
            os.close(self._lifeline)
            self.process.kill()
            self.process.wait()

    def _receive(self, seconds: float) -> Reply:
        try:
            if not self._channel.poll(seconds):
                raise Rejected(f"it did not finish in {seconds:g} s", lasting=False)
            return cast(Reply, self._channel.recv())
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self.stop()
            if -status in _CRASHES:
                raise Rejected(f"it crashed ({signal.Signals(-status).name})") from None
            ending = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise Rejected(f"its worker ended with {ending}", lasting=False) from None
        except BaseException:
            self.stop()  # Its late answer would be taken for that of the next request.
            raise


_workers: dict[int, Worker] = {}


def worker_for(physical_id: int) -> Worker:
    """The device's worker, started anew if it has died or its environment is out of date."""
    worker = _workers.get(physical_id)
    if worker is None or not worker.is_alive or worker.started_with != _steering_environment():
        if worker is not None:
            worker.stop()
        worker = _workers[physical_id] = Worker(physical_id)
    return worker


@atexit.register
def stop_workers() -> None:
    while _workers:
        _workers.popitem()[1].stop()


os.register_at_fork(after_in_child=_workers.clear)


def _steering_environment() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key.startswith(_STEERING_VARIABLES)}


class WorkerBench:
    """A `Bench` in the worker of one physical device. Each call has `seconds` to finish."""

    def __init__(self, trial: Trial, physical_id: int, seconds: float) -> None:
        self.launches: Counter[str] = Counter()
        self._trial = trial
        self._physical_id = physical_id
        self._seconds = seconds
        self._worker: Worker | None = None

    def admit(self, choice: Choice) -> None:
        try:
            self._ask(Request("admit", self._trial, (choice,)))
        except Rejected:
            if choice.backend == "aten":
                self._trial = dataclasses.replace(self._trial, host_reference=True)
                self.close()
            raise

    def sample(self, choice: Choice) -> float:
        return cast(float, self._ask(Request("sample", self._trial, (choice,))))

    def release(self, *choices: Choice) -> None:
        self._tidy(Request("release", self._trial, choices))

    def close(self) -> None:
        self._tidy(Request("close", self._trial))

    def _tidy(self, request: Request) -> None:
        if self._worker is not None and self._worker.is_alive:
            with contextlib.suppress(Rejected):  # A worker that dies here holds nothing any more.
                self._ask(request)

    def _ask(self, request: Request) -> float | None:
        if self._worker is None or not self._worker.is_alive:
            try:
                self._worker = worker_for(self._physical_id)
            except WorkerStartError:  # It may have been killed; a second failure is no accident.
                self._worker = worker_for(self._physical_id)
        reply = self._worker.ask(request, self._seconds)
        self.launches.update(reply.launches)
        if isinstance(reply.error, DeviceFault):
            self._worker.stop()
            raise Rejected(f"it left the device in error: {reply.error.detail}")
        if reply.error is not None:
            raise reply.error
        return reply.value
