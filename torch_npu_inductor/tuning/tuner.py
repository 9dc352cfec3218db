"""Picks the kernel for a problem: from a tuning file, another rank, the cache or a race."""

import contextlib
import hashlib
import time
import warnings
from dataclasses import dataclass

import torch

from catlass_templates import Problem
from catlass_templates.families.fused import unfused
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.files import warn_unwritable
from torch_npu_inductor.results import Source, TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning import file_format
from torch_npu_inductor.tuning.build_failures import warn_of_setup
from torch_npu_inductor.tuning.contest import Isolation
from torch_npu_inductor.tuning.entrants import AtenEntrant, CatlassEntrant, Entrant
from torch_npu_inductor.tuning.identity import platform_of, software_identity
from torch_npu_inductor.tuning.lineup import Lineup, Offer
from torch_npu_inductor.tuning.outcome import Outcome, describe
from torch_npu_inductor.tuning.rounds import measure
from torch_npu_inductor.tuning.sharing import SharedOutcomes
from torch_npu_inductor.tuning.tuning_file import open_tuning_file
from torch_npu_inductor.tuning.unfused import UnfusedPair
from torch_npu_inductor.tuning.winners import WinnerCache


class NotTuned(Error, LookupError):
    """Strict mode met a matmul that the tuning file has no winner for."""


class StaleEntryWarning(UserWarning):
    """The tuning file has the problem, but not for this chip, these libraries or these kernels."""


@dataclass(frozen=True)
class Decision:
    """`kernel` is the winner if that is one of ours. `seconds` were spent on measuring."""

    result: TuningResult
    kernel: CatlassEntrant | None = None
    seconds: float = 0.0


class _Unmeasured(Exception):
    """Why a problem stays on ATen for now."""


class Tuner:
    """Tunes problems, each once. Without `verify`, times are all that a result is good for.

    `is_repeatable` turns false when a later run should not reuse this one's decisions: a passing
    trouble may have made one, or the tuning file has yet to be told of it.
    """

    def __init__(
        self,
        settings: Settings,
        cache: WinnerCache,
        isolation: Isolation | None = None,
        verify: bool = True,
        shared: SharedOutcomes | None = None,
    ) -> None:
        self.is_repeatable = True
        self._settings = settings
        self._cache = cache
        self._isolation = isolation
        self._verify = verify
        self._shared = shared
        self._file = open_tuning_file(settings.tuning_file) if settings.tuning_file else None
        self._known: dict[str, Outcome] = {}
        self._last_winners: dict[Problem, CatlassEntrant | None] = {}
        self._passing: set[str] = set()
        self._unreported_seconds: dict[str, float] = {}

    def tune(
        self, problem: Problem, device: torch.device | str, offer: Offer | None = None
    ) -> Decision:
        lineup = Lineup(problem, DeviceManager(device), offer or Offer())
        if not lineup.configs and not lineup.offer.others:
            return Decision(lineup.untimed(lineup.why_no_catlass))
        try:
            outcome, source = self._decide(lineup)
        except _Unmeasured as why:
            return Decision(lineup.untimed(str(why)))
        seconds = self._unreported_seconds.pop(self._key(lineup), None)
        result = lineup.result(outcome, source if seconds is None else "measured")
        kernel = self._last_winners[problem] = lineup.entrant(result.kernel)
        return Decision(result, kernel, seconds or 0.0)

    def tune_if_unclaimed(self, problem: Problem, device: torch.device, offer: Offer) -> None:
        """Does this rank's part of a shared tuning, without waiting for any other."""
        lineup = Lineup(problem, DeviceManager(device), offer)
        if self._settings.mode != "tune" or not lineup.configs or self._in_file(lineup)[0]:
            return
        key = self._key(lineup)
        if self._shared and key not in self._known and self._shared.claim(key):
            with contextlib.suppress(_Unmeasured):  # `tune` meets it again, and says why.
                self._known[key] = self._publishing(lineup, key)

    def _decide(self, lineup: Lineup) -> tuple[Outcome, Source]:
        outcome, why_not = self._in_file(lineup)
        if outcome:
            return outcome, "cached"
        mode, problem = self._settings.mode, lineup.problem
        if mode == "strict":
            raise NotTuned(
                f"No winner for {describe(problem)}: {why_not}. Record it with "
                "NPU_INDUCTOR_MODE=record, then run `npu-inductor tune FILE -o FILE` on this chip."
            )
        if mode == "predict":
            return _predicted(lineup), "predicted"
        if mode == "record" and self._file and not self._file.has(problem):
            self._write(file_format.recorded(problem))
        if mode != "tune":
            raise _Unmeasured(f"{mode} mode measures nothing, and {why_not}")

        key = self._key(lineup)
        if key not in self._known:
            self._known[key] = self._agreed(lineup, key)
        outcome = self._known[key]
        if self._file and key not in self._passing:
            abridged = file_format.abridged(outcome)
            self._write(file_format.tuned(problem, platform_of(lineup.manager), abridged))
        return outcome, "cached"

    def _in_file(self, lineup: Lineup) -> tuple[Outcome | None, str]:
        """The tuning file's outcome, or why it has none."""
        if self._file is None:
            return None, "there is no tuning file"
        outcome, why_stale = self._file.find(lineup.problem, platform_of(lineup.manager))
        if outcome and not lineup.knows(outcome.kernel):
            why_stale = f"its winner in {self._file.path}, {outcome.kernel!r}, is not on offer"
        if why_stale:
            message = f"A tuned matmul is ignored, because {why_stale}. Tune it again."
            warnings.warn(message, StaleEntryWarning, stacklevel=1)
            return None, why_stale
        # The file keeps less than this process may remember.
        remembered = outcome and self._known.get(self._key(lineup))
        return remembered or outcome, f"it is not tuned in {self._file.path}"

    def _write(self, entry: file_format.Entry) -> None:
        assert self._file is not None
        self.is_repeatable = False
        try:
            self._file.add(entry)
        except OSError as error:
            warn_unwritable(self._file.path, error, "new matmuls")

    def _agreed(self, lineup: Lineup, key: str) -> Outcome:
        if self._shared is None:
            return self._own(lineup, key)
        if self._shared.claim(key):
            return self._publishing(lineup, key)
        return self._shared.wait_for(key) or self._own(lineup, key)

    def _publishing(self, lineup: Lineup, key: str) -> Outcome:
        assert self._shared is not None
        outcome = None
        try:
            outcome = self._own(lineup, key)
            return outcome
        finally:
            self._shared.publish(key, None if key in self._passing else outcome)

    def _own(self, lineup: Lineup, key: str) -> Outcome:
        cached = self._cache.get(key)
        if cached and lineup.knows(cached.kernel):
            return cached
        started = time.perf_counter()
        try:
            toolchain.identity()  # Fails early if there is nothing to build with.
            rivals = self._rivals(lineup)
            outcome, lasting = measure(
                lineup, rivals, self._settings, self._isolation, self._verify
            )
        except SetupError as error:
            trouble = str(error)
            warn_of_setup(error)
        except torch.OutOfMemoryError:
            trouble = "the device ran out of memory while tuning"
            warning = f"{describe(lineup.problem)} stays on ATen: {trouble}. Free some memory."
            warnings.warn(warning, stacklevel=1)
        else:
            self._unreported_seconds[key] = time.perf_counter() - started
            if lasting:
                self._cache.put(key, outcome)
            else:
                self._passing.add(key)
                self.is_repeatable = False
            return outcome
        lineup.manager.empty_cache()  # Only here has the exception let go of the operands.
        self.is_repeatable = False
        raise _Unmeasured(trouble)

    def _rivals(self, lineup: Lineup) -> list[Entrant]:
        problem, aten = lineup.problem, AtenEntrant(lineup.problem.op)
        if problem.epilogue is None:
            return [aten, *lineup.offer.others]
        if unfused(problem) in self._last_winners:
            best = self._last_winners[unfused(problem)]
        else:
            plain = Lineup(unfused(problem), lineup.manager, Offer(lineup.offer.aten))
            best = plain.entrant(plain.result(*self._decide(plain)).kernel)
        return [UnfusedPair(matmul, problem) for matmul in (aten, best) if matmul]

    def _key(self, lineup: Lineup) -> str:
        settings, offer = self._settings, lineup.offer
        search = settings.max_candidates, settings.time_budget_s, settings.exhaustive
        conditions = offer.aten, list(offer.others), bool(lineup.configs), settings.warm_l2
        parts = lineup.problem, search, conditions, software_identity(lineup.manager)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _predicted(lineup: Lineup) -> Outcome:
    for name in lineup.configs:
        if (time_us := lineup.predicted_us(name)) is not None:
            return Outcome(name, {name: time_us})
    raise _Unmeasured("predict mode measures nothing, and no kernel for it has a cost model")
