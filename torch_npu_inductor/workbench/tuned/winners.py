"""Finds the config for a call of a user's kernel, and keeps `report()` up to date."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_npu_inductor import results, settings
from torch_npu_inductor.compat.overrides import as_on_a_new_thread
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.tuning.measure.bench import Rejected
from torch_npu_inductor.tuning.offer import DETERMINISTIC, Offer
from torch_npu_inductor.tuning.store.kernel_call import KernelCall
from torch_npu_inductor.tuning.tuner import Decision, Tuner
from torch_npu_inductor.workbench.arguments import pack
from torch_npu_inductor.workbench.built import BuiltKernel, device_index_of
from torch_npu_inductor.workbench.tensors import check_overlaps
from torch_npu_inductor.workbench.tuned.tunable import NoConfig, Space, TunableKernel

# Some programs bring new shapes without end.
MOST_PROBLEMS = 64
_MOST_REMEMBERED = 4096
_TOO_MANY = f"its shapes or its key keep changing, and {MOST_PROBLEMS} other problems came first"
_INVARIANT = "batch invariance is on, so every shape takes the same config"


class Winner(NamedTuple):
    """Unless it `is_final`, ask again at the next call."""

    built: BuiltKernel
    blocks: int
    is_final: bool


class Winners:
    """It takes no lock, as a tuning waits for its stream, and that may wait for another thread."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._known: dict[object, Winner] = {}
        self._taken_on: set[KernelCall] = set()
        self._loaded: dict[str, BuiltKernel] = {}
        self._reported: set[object] = set()

    def find(self, arguments: Sequence[Any]) -> Winner:
        """Raises `BadArgument`, `NoConfig`, or in strict mode `NotTuned`."""
        memories = pack(arguments, self._space.signature.parameters).memories
        check_overlaps(memories)
        index, problem = device_index_of(memories), self._space.problem_of(arguments)
        key = problem, index, torch.are_deterministic_algorithms_enabled()
        if winner := self._known.get(key):
            return winner
        manager = DeviceManager(index)
        with as_on_a_new_thread():
            decision = self._decide(problem, arguments, manager)
        result, is_tuned = decision.result, decision.result.source != "untuned"
        if not is_tuned:
            result = dataclasses.replace(result, kernel=self._first_usable(problem))
        # All that run untuned for one reason share an entry of the report.
        if (entry := key if is_tuned else result.reason) not in self._reported:
            self._reported.add(entry)
            results.record(result)
        if settings.current().verbose and result.source == "measured":
            _announce(problem, result, decision.seconds)
        blocks = self._space.configs[result.kernel].blocks
        winner = Winner(self._load(result.kernel), blocks, is_tuned or not manager.is_capturing())
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        return self._known.setdefault(key, winner) if winner.is_final else winner

    def _decide(
        self, problem: KernelCall, arguments: Sequence[Any], manager: DeviceManager
    ) -> Decision:
        chosen, why_not = settings.current(), None
        if len(self._taken_on) < MOST_PROBLEMS:
            self._taken_on.add(problem)
        if problem not in self._taken_on:
            why_not = _TOO_MANY
        elif chosen.mode == "tune" and torch.are_deterministic_algorithms_enabled():
            why_not = DETERMINISTIC
        tunable = TunableKernel(self._space, arguments, manager, Offer(why_only_stored=why_not))
        with contextlib.closing(tunable):
            if settings.is_batch_invariant():
                return Decision(tunable.untuned(_INVARIANT))
            # Without a reference, configs are held to the first, so they must meet in one worker.
            return Tuner.as_switched(chosen, on_one_device=True).decide(tunable)

    def _first_usable(self, problem: KernelCall) -> str:
        rejected = self._space.rejected
        for name in (name for name in self._space.configs if name not in rejected):
            try:
                self._load(name)
                return name
            except Rejected as rejection:
                rejected[name] = rejection.reason
        raise NoConfig(f"{problem.label}, which cannot be tuned now, or for others", rejected)

    def _load(self, name: str) -> BuiltKernel:
        if name not in self._loaded:
            self._loaded[name] = self._space.configs[name].load(self._space.signature)
        return self._loaded[name]


def _announce(problem: KernelCall, result: TuningResult, seconds: float) -> None:
    time = f"{result.time_us:.1f} {'simulated µs' if result.simulated else 'µs'}"
    line = f"torch-npu-inductor: {problem.label}: {result.kernel}, {time}"
    print(f"{line}; tuned in {seconds:.1f} s", file=sys.stderr)
