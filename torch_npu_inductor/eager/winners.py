"""Finds the kernel for an eager call, and keeps `report()` up to date."""

import contextvars
import dataclasses
import math
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from catlass_templates import Problem, Strides
from catlass_templates.graph.fusion import Computation, first_matmul
from torch_npu_inductor import eager, results, toolchain
from torch_npu_inductor.compat.overrides import as_on_a_new_thread
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.eager.budget import Budget
from torch_npu_inductor.eager.vllm_experts import share_of_rows
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.runtime import Launcher, Plan
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning import identity, size_ranges, switches
from torch_npu_inductor.tuning.measure import turn
from torch_npu_inductor.tuning.measure.bench import FAILED_TO_RUN
from torch_npu_inductor.tuning.offer import DETERMINISTIC, Offer
from torch_npu_inductor.tuning.store import differences
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file
from torch_npu_inductor.tuning.tunables import tunable_for
from torch_npu_inductor.tuning.tuner import Decision, Tuner, as_asked

_HELD_UP = "another thread is tuning it, and waits for its own stream"
_MOST_UNTUNED_REPORTED = 256
# A tuning that a passing trouble ended is tried again when this much more memory is free.
_MORE_MEMORY = 64 << 20
_MOST_ATTEMPTS = 3


@dataclass(frozen=True)
class Winner:
    """`launcher` has the kernel, if that is one of ours. Unless it `is_final`, ask again."""

    result: TuningResult
    vendor_name: str
    launcher: Launcher | None = None
    is_final: bool = True
    vendor_may_win: bool = True

    @property
    def kernel(self) -> toolchain.Kernel | None:
        return self.launcher.kernel_for(self.result.m) if self.launcher else None


class _Known(NamedTuple):
    winner: Winner
    attempts: int
    retry_above_bytes: float = math.inf


class Winners:
    """Thread-safe. Inductor's switches are per thread, so others follow `owner`'s `context`."""

    def __init__(
        self,
        settings: Settings,
        owner: threading.Thread,
        context: contextvars.Context,
        is_optional: bool = False,
    ) -> None:
        self._is_optional = is_optional  # Then strict mode does without their entries.
        self._settings, self._owner, self._context = settings, owner, context
        self._lock = threading.RLock()  # Never held while a problem is decided.
        self._deciding: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._known: dict[object, _Known] = {}
        self._budget = Budget()
        self._places: dict[object, int] = {}
        self._untuned_reported = 0

    def find(self, problem: Computation, device: torch.device) -> Winner:
        """Tunes the problem's bucket if need be. Raises `NotTuned` in strict mode."""
        own = contextvars.copy_context()
        if threading.current_thread() is self._owner:
            self._context = own

        def with_own_switches() -> Winner:
            for variable, value in own.items():
                variable.set(value)
            changes: Any = {"has_compiler": isinstance(problem, Problem), "way_in": "eager"}
            offer = dataclasses.replace(switches.offer(), **changes, is_optional=self._is_optional)
            asked, manager = as_asked(_with_one_row_plain(problem)), DeviceManager(device)
            asked, sizes = self._with_sizes(asked, manager)
            for m in self._buckets_ahead(first_matmul(asked).m, sizes, manager):
                self._find(size_ranges.with_m(asked, m), sizes, manager, offer)
            return self._find(asked, sizes, manager, offer)

        with as_on_a_new_thread():
            return self._context.copy().run(with_own_switches)

    def leave_to_vendor(self, result: TuningResult) -> None:
        """Reports a call that makes no problem."""
        self._report(dataclasses.replace(result, m=self._bucket(result.m)), result)

    def overrule(self, winner: Winner, reason: str) -> None:
        """Reports a call that the vendor computes although its problem has another winner."""
        self.leave_to_vendor(_on_vendor(winner.result, winner.vendor_name, reason))

    def _with_sizes(
        self, problem: Computation, manager: DeviceManager
    ) -> tuple[Computation, Sequence[int]]:
        """The problem to look up, and its buckets. Experts go by the rows that they really get."""
        first, sizes = first_matmul(problem), self._settings.dynamic_m
        if first.grouped_along != "m":
            return problem, sizes
        rows, longer = (
            math.ceil(first.m * share_of_rows()),
            size_ranges.for_groups(sizes, first.batch),
        )
        bucket = size_ranges.with_m(problem, size_ranges.serving(longer, rows))
        if (
            self._settings.mode in ("replay", "strict")
            and self._remoteness(bucket, manager) == math.inf
        ):
            return problem, sizes  # As the file's writer may have asked.
        return size_ranges.with_m(problem, rows), longer

    def _buckets_ahead(self, m: int, sizes: Sequence[int], manager: DeviceManager) -> list[int]:
        is_learning = self._settings.mode in ("tune", "record")
        if not (eager.tunes_smaller_buckets and is_learning) or manager.is_capturing():
            return []
        return [size for size in sizes if size < size_ranges.serving(sizes, m)]

    def _bucket(self, m: int) -> int:
        return size_ranges.serving(self._settings.dynamic_m, m)

    def _find(
        self, problem: Computation, sizes: Sequence[int], manager: DeviceManager, offer: Offer
    ) -> Winner:
        bucket = size_ranges.with_m(problem, size_ranges.serving(sizes, first_matmul(problem).m))
        if problem != bucket and self._has_own_entry(problem, bucket, manager):
            reason = "its entry for this very m is of no use, so its bucket's winner serves it"
            stored = dataclasses.replace(offer, why_only_stored=reason)
            if (winner := self._once(problem, manager, stored)).result.source != "untuned":
                return winner
        with self._lock:
            why_not = self._budget.why_not(bucket)
        may_pass_over = not first_matmul(problem).batch_invariant
        if why_not and may_pass_over and self._remoteness(bucket, manager) == math.inf:
            return self._passed_over(bucket, manager, why_not)
        if offer.needs_rows_alike and self._settings.mode == "tune":
            why_not = DETERMINISTIC
        return self._once(bucket, manager, dataclasses.replace(offer, why_only_stored=why_not))

    def _has_own_entry(
        self, problem: Computation, bucket: Computation, manager: DeviceManager
    ) -> bool:
        own = self._remoteness(problem, manager)
        if own in (0, math.inf):
            return own == 0
        return self._settings.mode != "tune" and own <= self._remoteness(bucket, manager)

    def _remoteness(self, problem: Computation, manager: DeviceManager) -> float:
        """In how many conditions its nearest entry differs. Infinite if this chip has none."""
        path = self._settings.tuning_file
        if not (path and (file := open_tuning_file(path)).entries_of(problem)):
            return math.inf
        platform = identity.platform_of(manager, self._settings.warm_l2)
        entry = file.get(problem, platform)
        found = entry and differences(entry.valid_for, platform)
        return len(found.conditions) if found and not found.hard else math.inf

    def _passed_over(
        self, problem: Computation, manager: DeviceManager, reason: str, is_final: bool = True
    ) -> Winner:
        """All that are passed over for one reason share an entry of the report."""
        offer = Offer(why_no_catlass=reason, has_compiler=False)
        result = tunable_for(problem, manager, offer).untuned(reason)
        self._report((result.op, result.dtype, reason), result)
        return Winner(result, operator_for(problem).vendor_name, is_final=is_final)

    def _once(self, problem: Computation, manager: DeviceManager, offer: Offer) -> Winner:
        key = problem, manager.device, offer
        with self._lock:
            deciding = self._deciding.setdefault(key, threading.RLock())
        while not deciding.acquire(timeout=1):
            if turn.is_any_thread_held_up():  # Its stream may be waiting for this thread.
                return self._passed_over(problem, manager, _HELD_UP, is_final=False)
        try:
            known = self._known.get(key)
            may_retry = known and known.retry_above_bytes < math.inf
            if known and not (may_retry and manager.memory_available() > known.retry_above_bytes):
                return known.winner
            return self._decide(key, problem, manager, offer, known.attempts + 1 if known else 1)
        finally:
            deciding.release()

    def _decide(
        self, key: object, problem: Computation, manager: DeviceManager, offer: Offer, attempt: int
    ) -> Winner:
        tuner, vendor_name = Tuner.as_switched(self._settings), operator_for(problem).vendor_name
        decision = tuner.tune(problem, manager.device, offer)
        if refusal := _why_vendor_refused(decision.result):
            decision = Decision(_on_vendor(decision.result, vendor_name, refusal))
        if self._settings.verbose and decision.result.source == "measured":
            _announce(problem, decision)
        place, launcher = self._report(key, decision.result), None
        if decision.kernel:
            plan = Plan(problem, manager.name, ((decision.result.m, decision.kernel.binary),))
            launcher = Launcher(plan, place)
        is_lasting = tuner.is_repeatable or decision.result.source != "untuned"
        is_final = is_lasting or not manager.is_capturing()
        winner = Winner(decision.result, vendor_name, launcher, is_final, offer.aten)
        if is_lasting or (is_final and attempt == _MOST_ATTEMPTS):
            self._known[key] = _Known(winner, attempt)
        elif is_final:
            self._known[key] = _Known(winner, attempt, manager.memory_available() + _MORE_MEMORY)
        return winner

    def _report(self, key: object, result: TuningResult) -> int:
        """Once the report has many untuned calls, each operator's latest takes the last's place."""
        with self._lock:
            if key not in self._places and result.source == "untuned":
                self._untuned_reported += 1
                key = key if self._untuned_reported <= _MOST_UNTUNED_REPORTED else result.op
            if key in self._places:
                results.amend(self._places[key], result)
            else:
                self._places[key] = results.record(result)
            return self._places[key]


def _with_one_row_plain(problem: Any) -> Any:
    """A single row's stride means nothing."""
    first = first_matmul(problem)

    def plain(strides: Strides, columns: int) -> Strides:
        return strides._replace(row=columns * max(strides.column, 1))

    if first.m > 1:
        return problem
    if isinstance(problem, Problem):
        return dataclasses.replace(
            problem, a=plain(first.a, first.k), out=plain(first.out, first.n)
        )
    rows = problem.prologue
    rows = rows and dataclasses.replace(rows, strides=plain(rows.strides, first.k))
    matmuls = tuple(map(_with_one_row_plain, problem.matmuls))
    return dataclasses.replace(problem, matmuls=matmuls, prologue=rows)


def _why_vendor_refused(result: TuningResult) -> str | None:
    """A card may refuse more than its manual says. The caller should then meet that error too."""
    reasons = (each.rejected or "" for each in result.candidates if each.backend == "aten")
    refusal = next((reason for reason in reasons if reason.startswith(FAILED_TO_RUN)), None)
    return refusal and f"the vendor's operator has the last word, and {refusal}"


def _on_vendor(result: TuningResult, name: str, reason: str) -> TuningResult:
    changes: Any = {"backend": "aten", "kernel": name, "time_us": result.aten_time_us}
    return dataclasses.replace(result, reason=reason, **changes)


def _announce(problem: Computation, decision: Decision) -> None:
    result = decision.result
    line = f"torch-npu-inductor: {problem.label}: {result.kernel}"
    if result.time_us and result.aten_time_us:
        unit = "simulated µs" if result.simulated else "µs"
        line += f", {result.time_us:.1f} {unit} against ATen's {result.aten_time_us:.1f}"
    print(f"{line}; tuned in {decision.seconds:.1f} s", file=sys.stderr)
