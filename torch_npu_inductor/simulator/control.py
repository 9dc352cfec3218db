"""What tests and benchmarks can ask of the simulator: faults, counters and timing-only runs."""

import contextlib
import ctypes
import dataclasses
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.simulator import runtime

if TYPE_CHECKING:  # Importing torch starts the simulator, which needs all of this module.
    import torch

FAULTS_VARIABLE = "NPU_INDUCTOR_SIM_FAULTS"
_TIMING_ONLY_VARIABLE = "_NPU_INDUCTOR_SIM_TIMING_ONLY"
_REPORT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
_REPORT_BLOCKS = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_int64)


@dataclasses.dataclass(frozen=True)
class Faults:
    """What goes wrong on purpose. A text aims at every task whose name contains it."""

    crash: str | None = None
    """The process dies of SIGSEGV when the task runs."""
    hang: str | None = None
    """The task never ends."""
    error: str | None = None
    """The task leaves its device in error."""
    memory_bytes: int | None = None
    """A cap on each device's memory, what is already allocated included."""
    jitter: float = 0.0
    """Each task's time is off by up to this share, uniformly."""
    slow_share: float = 0.0
    """This share of tasks takes `slow_factor` times as long."""
    slow_factor: float = 10.0
    seed: int = 0
    queue_lag: bool = False
    """Operators linger in torch_npu's task queue, so a launch that skips it overtakes them."""
    slow: str | None = None
    """The task takes `slow_factor` times as long."""

    def __post_init__(self) -> None:
        texts = self.crash, self.hang, self.error, self.slow
        if not all(text is None or isinstance(text, str) for text in texts):
            raise ValueError("crash, hang, error and slow must be texts")
        if not (0 <= self.jitter < 1 and 0 <= self.slow_share <= 1 and self.slow_factor >= 1):
            raise ValueError("jitter and slow_share must be from 0 to 1, and slow_factor 1 or more")
        if not all(isinstance(n, int) and n >= 0 for n in (self.memory_bytes or 0, self.seed)):
            raise ValueError("memory_bytes and seed must be whole numbers, 0 or more")


@dataclasses.dataclass(frozen=True)
class Counters:
    """What one device has done since the process began. Subtract two to count an interval."""

    launches: dict[str, int]
    """Executions by task name. A captured task counts once for each replay."""
    busy_us: float
    """Simulated time spent in tasks."""
    allocated_bytes: int
    """Memory that the runtime has handed out and not got back."""
    launches_by_blocks: dict[int, int] = dataclasses.field(default_factory=dict)
    """Executions of Ascend C kernels, by the number of blocks that they launched."""

    @property
    def most_blocks(self) -> int:
        return max(self.launches_by_blocks, default=0)

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(
            dict(Counter(self.launches) - Counter(earlier.launches)),
            self.busy_us - earlier.busy_us,
            self.allocated_bytes - earlier.allocated_bytes,
            dict(Counter(self.launches_by_blocks) - Counter(earlier.launches_by_blocks)),
        )


class _NativeFaults(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("crash", "hang", "error", "slow")),
        ("memory_bytes", ctypes.c_int64),
        *((name, ctypes.c_double) for name in ("jitter", "slow_share", "slow_factor")),
        ("seed", ctypes.c_uint64),
    )


active_faults = Faults()
_thread = threading.local()


@contextlib.contextmanager
def faults(**fields: Any) -> Iterator[None]:
    """Has these `Faults` hit the work queued inside the block, and processes started in it."""
    asked = _parse_faults(fields, "faults()")
    with _environment(FAULTS_VARIABLE, json.dumps(dataclasses.asdict(asked))):
        yield


def timing_only(on: bool = True) -> contextlib.AbstractContextManager[None]:
    """Has the floating-point arithmetic queued in the block take its time, but not be done."""
    return _environment(_TIMING_ONLY_VARIABLE, "1" if on else "")


def is_timing_only() -> bool:
    return bool(os.environ.get(_TIMING_ONLY_VARIABLE))


@contextlib.contextmanager
def results_unused() -> Iterator[None]:
    """Like `timing_only`, for this thread's launches alone."""
    before, _thread.results_unused = getattr(_thread, "results_unused", False), True
    runtime.load().npuSimSetResultsUnused(True)
    try:
        yield
    finally:
        _thread.results_unused = before
        runtime.load().npuSimSetResultsUnused(before)


def counters(device: "torch.device | str | int" = 0) -> Counters:
    """Runs all queued work, without moving any clock of the host, and counts."""
    _drain_task_queues()
    launches: dict[str, int] = {}
    report = _REPORT(lambda name, count: launches.update({name.decode(): count}))
    by_blocks: dict[int, int] = {}
    report_blocks = _REPORT_BLOCKS(by_blocks.__setitem__)
    busy_ns, allocated = ctypes.c_int64(), ctypes.c_int64()
    found = runtime.load().npuSimReadCounters(
        _index(device), report, report_blocks, ctypes.byref(busy_ns), ctypes.byref(allocated)
    )
    runtime.check(not found)
    return Counters(launches, busy_ns.value / 1e3, allocated.value, by_blocks)


def clear_error(device: "torch.device | str | int" = 0) -> None:
    """Takes a device out of error and drops its queued work. A card needs a new process."""
    _drain_task_queues()
    runtime.load().npuSimClearError(_index(device))


def apply_environment() -> None:
    """Sets the faults and the timing-only switch from their variables."""
    global active_faults
    try:
        fields = json.loads(os.environ.get(FAULTS_VARIABLE) or "{}")
    except json.JSONDecodeError as error:
        raise BadSetting(
            f'{FAULTS_VARIABLE} is not JSON ({error}). Write it like {{"error": "aten::mm"}}.'
        ) from None
    asked = _parse_faults(fields, FAULTS_VARIABLE)
    _drain_task_queues()
    texts = (asked.crash, asked.hang, asked.error, asked.slow)
    native = _NativeFaults(
        *(None if text is None else text.encode() for text in texts),
        -1 if asked.memory_bytes is None else asked.memory_bytes,
        *(asked.jitter, asked.slow_share, asked.slow_factor, asked.seed),
    )
    runtime.load().npuSimSetFaults(ctypes.byref(native))
    runtime.load().npuSimSetTimingOnly(is_timing_only())
    active_faults = asked


def _parse_faults(fields: Any, source: str) -> Faults:
    try:
        return Faults(**fields)
    except (TypeError, ValueError) as error:
        names = ", ".join(field.name for field in dataclasses.fields(Faults))
        raise BadSetting(f"{source} is wrong: {error}. The faults are {names}.") from None


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        apply_environment()
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
        apply_environment()


def _index(device: "torch.device | str | int") -> int:
    if isinstance(device, int):
        return device
    import torch

    index = torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _drain_task_queues() -> None:
    if "torch" not in sys.modules:  # A C++ program runs on the simulator without it.
        return
    import torch

    npu = torch.get_device_module("npu")
    if not npu.is_initialized():
        return
    for index in range(npu.device_count()):
        active = ctypes.c_int32()
        runtime.load().aclrtGetPrimaryCtxState(index, None, ctypes.byref(active))
        if active:
            with npu.device(index):
                npu.current_stream().npu_stream  # noqa: B018 - Reading it drains the queue.
