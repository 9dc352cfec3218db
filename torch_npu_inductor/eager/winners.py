"""Finds the kernel for an eager call, and keeps `report()` up to date."""

import contextvars
import dataclasses
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates import Problem
from torch_npu_inductor import results, toolchain
from torch_npu_inductor.compat.overrides import as_on_a_new_thread
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.runtime import Launcher, Plan
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning import size_ranges, switches
from torch_npu_inductor.tuning.offer import Choices, Offer
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file
from torch_npu_inductor.tuning.tuner import Decision, Tuner

# Attention over a growing cache, or a gradient over batches of any length, has sizes without end.
_SIZES_TUNED = 16
_DETERMINISTIC = "deterministic algorithms are on, which forbids choosing by measurement"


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


class Winners:
    """Thread-safe. Inductor's switches are per thread, so others follow `owner`'s `context`."""

    def __init__(
        self, settings: Settings, owner: threading.Thread, context: contextvars.Context
    ) -> None:
        self._settings, self._owner, self._context = settings, owner, context
        self._lock = threading.RLock()
        self._known: dict[object, Winner] = {}
        self._places: dict[object, int] = {}
        self._sizes: dict[object, set[int]] = {}

    def find(self, problem: Problem, device: torch.device) -> Winner:
        """Tunes the problem's bucket if need be. Raises `NotTuned` in strict mode."""
        own = contextvars.copy_context()
        if threading.current_thread() is self._owner:
            self._context = own

        def with_own_switches() -> Winner:
            for variable, value in own.items():
                variable.set(value)
            offer = dataclasses.replace(switches.offer(), has_compiler=not problem.is_fused)
            return self._find(self._bucket_of(problem), device, offer)

        with self._lock, as_on_a_new_thread():
            return self._context.copy().run(with_own_switches)

    def leave_to_vendor(self, result: TuningResult) -> None:
        """Reports a call that makes no problem."""
        with self._lock:
            self._report(dataclasses.replace(result, m=self._bucket(result.m)), result)

    def overrule(self, winner: Winner, reason: str) -> None:
        """Reports a call that the vendor computes although its problem has another winner."""
        result = winner.result
        vendors: dict[str, Any] = {
            "backend": "aten",
            "kernel": winner.vendor_name,
            "time_us": result.aten_time_us,
        }
        self.leave_to_vendor(dataclasses.replace(result, reason=reason, **vendors))

    def _bucket(self, m: int) -> int:
        return size_ranges.serving(self._settings.dynamic_m, m)

    def _bucket_of(self, problem: Problem) -> Problem:
        """The problem that stands for this one: itself, if the tuning file has that very m."""
        if problem.m == 1:  # A single row's stride means nothing.
            a = problem.a._replace(row=problem.k * max(problem.a.column, 1))
            out = problem.out._replace(row=problem.outputs[0].n)
            problem = dataclasses.replace(problem, a=a, out=out)
        path = self._settings.tuning_file
        if path and any(entry.measurements for entry in open_tuning_file(path).entries_of(problem)):
            return problem
        return size_ranges.with_m(problem, self._bucket(problem.m))

    def _find(self, problem: Problem, device: torch.device, offer: Offer) -> Winner:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        key = problem, device, offer, is_deterministic
        if key in self._known:
            return self._known[key]
        manager = DeviceManager(device)
        decision, is_lasting = self._decide(problem, manager, offer, is_deterministic)
        place, launcher = self._report(key, decision.result), None
        if decision.kernel:
            plan = Plan(problem, manager.name, ((problem.m, decision.kernel.binary),))
            launcher = Launcher(plan, place)
        is_final = is_lasting or not manager.is_capturing()
        winner = Winner(
            decision.result, operator_for(problem).vendor_name, launcher, is_final, offer.aten
        )
        if is_lasting or decision.result.source != "untuned":
            self._known[key] = winner
        return winner

    def _decide(
        self, problem: Problem, manager: DeviceManager, offer: Offer, is_deterministic: bool
    ) -> tuple[Decision, bool]:
        """The decision, and whether no passing trouble made it."""
        settings, why_not = self._settings, None
        if settings.mode == "tune":
            why_not = _DETERMINISTIC if is_deterministic else self._why_too_many(problem)
        if why_not and not settings.tuning_file:
            return Decision(Choices(problem, manager, offer).untuned(why_not)), True
        if why_not:
            settings = dataclasses.replace(settings, mode="replay")
        tuner = Tuner.as_switched(settings)
        with manager.keeping_peak():
            decision = tuner.tune(problem, manager.device, offer)
        if settings.verbose and decision.result.source == "measured":
            _announce(problem, decision)
        if why_not and decision.result.source == "untuned":
            decision = Decision(dataclasses.replace(decision.result, reason=why_not))
        return decision, tuner.is_repeatable

    def _why_too_many(self, problem: Problem) -> str | None:
        sizes = {"n": problem.n, "k": problem.k}
        for name, other in ("nk", "kn"):
            kind = problem.op, problem.dtype, problem.batch, problem.m, other, sizes[other]
            seen = self._sizes.setdefault(kind, set())
            if sizes[name] not in seen and len(seen) >= _SIZES_TUNED:
                return f"its {name} keeps changing, and {_SIZES_TUNED} other sizes have been tuned"
            seen.add(sizes[name])
        return None

    def _report(self, key: object, result: TuningResult) -> int:
        if key in self._places:
            results.amend(self._places[key], result)
        else:
            self._places[key] = results.record(result)
        return self._places[key]


def _announce(problem: Problem, decision: Decision) -> None:
    result = decision.result
    line = f"torch-npu-inductor: {problem.label}: {result.kernel}"
    if result.time_us and result.aten_time_us:
        unit = "simulated µs" if result.simulated else "µs"
        line += f", {result.time_us:.1f} {unit} against ATen's {result.aten_time_us:.1f}"
    print(f"{line}; tuned in {decision.seconds:.1f} s", file=sys.stderr)
