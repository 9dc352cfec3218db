"""Picks the kernel for a problem: from a tuning file, another rank, the cache or a race."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from catlass_templates.gemm import invariance
from catlass_templates.graph.fusion import Computation, first_matmul
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.files import warn_unwritable
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.results import Source, TuningResult
from torch_npu_inductor.runtime.build_failures import Unverified, warn_of_lost_winner, warn_of_setup
from torch_npu_inductor.settings import Settings, is_batch_invariant
from torch_npu_inductor.tuning import identity, switches
from torch_npu_inductor.tuning.choices import BuiltChoice, CatlassChoice, Choice
from torch_npu_inductor.tuning.measure.benchmark import Isolation
from torch_npu_inductor.tuning.measure.stopwatch import flush_bytes
from torch_npu_inductor.tuning.measure.turn import turn_on
from torch_npu_inductor.tuning.measurements import Measurements, best_kernel
from torch_npu_inductor.tuning.offer import Offer, Untuned
from torch_npu_inductor.tuning.rounds import measure
from torch_npu_inductor.tuning.store import Entry, Platform, Store, differences, key_of
from torch_npu_inductor.tuning.store.disk_cache import DiskCache
from torch_npu_inductor.tuning.store.file_format import BadTuningFile
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem, KernelCall
from torch_npu_inductor.tuning.store.ranks import OtherRanks
from torch_npu_inductor.tuning.store.tuning_file import StaleEntryWarning, open_tuning_file
from torch_npu_inductor.tuning.stored_winners import trusted_winner, verify_once
from torch_npu_inductor.tuning.templated import Templated
from torch_npu_inductor.tuning.tunable import Tunable
from torch_npu_inductor.tuning.tunables import tunable_for

_IN_CAPTURE = "it was first met while a graph was being captured; run it once before the capture"


class NotTuned(Error, LookupError):
    """Strict mode met a problem that the tuning file has no winner for."""


@dataclass(frozen=True)
class Decision:
    """`kernel` is the winner, built, if that is one of ours. `seconds` were spent on measuring."""

    result: TuningResult
    kernel: CatlassChoice | None = None
    seconds: float = 0.0


class Tuner:
    """Tunes problems, each once. Without `verify`, a result is good only for its times.

    `is_repeatable` turns false when a passing trouble may have made a decision, so that a later run
    should not reuse it. `looked_up` has the problems for which the tuning file was asked.
    One that `is_guest` runs inside a user's program, and so never waits for the whole device.
    """

    def __init__(
        self,
        settings: Settings,
        cache: Store | None = None,
        isolation: Isolation | None = None,
        verify: bool = True,
        ranks: OtherRanks | None = None,
        is_guest: bool = False,
    ) -> None:
        self.is_repeatable = True
        self.looked_up: set[AnyProblem] = set()
        self._settings = settings
        self._cache = cache or DiskCache(None)
        self._isolation = isolation
        self._verify = verify
        self._ranks = ranks
        self._is_guest = is_guest
        self._file = open_tuning_file(settings.tuning_file) if settings.tuning_file else None
        self._decisions: dict[object, Decision] = {}
        self._known: dict[str, Measurements] = {}
        self._last_winners: dict[Computation, CatlassChoice | None] = {}
        self._passing: set[str] = set()
        self._unreported_seconds: dict[str, float] = {}

    @classmethod
    def as_switched(cls, settings: Settings, on_one_device: bool = False) -> "Tuner":
        """With the cache, workers and sharing that Inductor's switches ask for."""
        ranks = OtherRanks.of_this_job() if switches.shares_tuning() else None
        cache, isolation = DiskCache(switches.cache_folder()), switches.isolation()
        if on_one_device:
            isolation = dataclasses.replace(isolation, all_devices=False)
        return cls(settings, cache, isolation, ranks=ranks, is_guest=True)

    def tune(
        self, problem: Computation, device: torch.device | str, offer: Offer | None = None
    ) -> Decision:
        manager, offer = DeviceManager(device), offer or Offer()
        problem = as_asked(problem)
        asked = problem, manager.device, offer
        if asked in self._decisions:
            return self._decisions[asked]
        tunable = self._tunable(problem, manager, offer)
        if not tunable.configs and not offer.others:
            return Decision(tunable.untuned(tunable.why_no_catlass))
        try:
            decision = self._decide_in_any_case(tunable)
        except Untuned as why:
            return Decision(tunable.untuned(str(why)))
        self._decisions[asked] = Decision(decision.result.as_cached(), decision.kernel)
        self._last_winners[problem] = decision.kernel
        return decision

    def decide(self, tunable: Tunable) -> Decision:
        """For what is no matmul. Its caller remembers the decision."""
        try:
            return self._decide(tunable)
        except Untuned as why:
            return Decision(tunable.untuned(str(why)))

    def tune_if_unclaimed(self, problem: Computation, device: torch.device, offer: Offer) -> None:
        """Does this rank's part of a shared tuning, without waiting for any other."""
        problem = as_asked(problem)
        tunable = self._tunable(problem, DeviceManager(device), offer)
        if self._settings.mode != "tune" or not tunable.configs or self._from_file(tunable)[0]:
            return
        search = self._search(tunable)
        key = key_of(problem, search)
        if self._ranks and key not in self._known and self._ranks.claim(problem, search):
            with contextlib.suppress(Untuned):  # `tune` meets it again, and says why.
                self._known[key] = self._publishing(tunable, search)

    def retune(self, entry: Entry, device: torch.device) -> TuningResult:
        """Measures an entry's problem again, its kernels too, and adds a new entry to the file."""
        assert entry.measurements is not None and not isinstance(entry.problem, KernelCall)
        tunable = self._tunable(entry.problem, DeviceManager(device), Offer(triton=False))
        best = best_kernel(entry.measurements)
        old = tunable.rebuilt(best, entry.measurements.choices[best]) if best else None
        search = self._search(tunable)
        try:
            measurements = self._measure(tunable, search, [old] if old else [])
        except Untuned as why:
            return tunable.untuned(str(why))
        if key_of(entry.problem, search) not in self._passing:
            self._write(Entry(entry.problem, self._platform(tunable), measurements))
        return tunable.result(measurements, tunable.winner(measurements), "measured")

    def _decide_in_any_case(self, tunable: Tunable) -> Decision:
        """The vendor would give a batch-invariant problem other bits. Any of our kernels serves."""
        try:
            return self._decide(tunable)
        except Untuned:
            if not first_matmul(tunable.problem).batch_invariant:
                raise
        try:
            decision = self._predicted(tunable)
            assert decision.kernel is not None
            verify_once(tunable.problem, decision.kernel, tunable.manager, self._cache, None)
        except (CompileError, SetupError, Unverified) as error:
            raise Untuned(self._lost(error)) from None
        return decision

    def _decide(self, tunable: Tunable) -> Decision:
        decision, why_not = self._from_file(tunable)
        if decision:
            return decision
        mode, problem, offer, file = self._settings.mode, tunable.problem, tunable.offer, self._file
        if offer.why_only_stored:
            raise Untuned(offer.why_only_stored)
        if mode == "strict" and file and tunable.could_be_in(file, self._settings.dynamic_m):
            raise NotTuned(f"No winner for {problem.label}: {why_not}. {tunable.how_to_tune}")
        if mode == "record" and file and not file.entries_of(problem):
            self._write(Entry(problem))
        if mode not in ("tune", "predict"):
            raise Untuned(f"{mode} mode measures nothing, and {why_not}")
        try:
            return self._predicted(tunable) if mode == "predict" else self._measured(tunable)
        except (CompileError, SetupError, Unverified) as error:
            raise Untuned(self._lost(error)) from None

    def _predicted(self, tunable: Tunable) -> Decision:
        kernel, time_us = tunable.predicted()
        kernel.build()
        name = kernel.name
        guess = Measurements(name, {name: time_us}, choices={name: kernel.fields})
        return Decision(tunable.result(guess, name, "predicted"), _if_ours(kernel))

    def _measured(self, tunable: Tunable) -> Decision:
        search = self._search(tunable)
        key = key_of(tunable.problem, search)
        if key not in self._known:
            self._known[key] = self._agreed(tunable, search)
        if self._file and key not in self._passing:
            self._write(Entry(tunable.problem, self._platform(tunable), self._known[key]))
        seconds = self._unreported_seconds.pop(key, None)
        source: Source = "cached" if seconds is None else "measured"
        decision, _ = self._use(tunable, self._known[key], source)
        return dataclasses.replace(decision, seconds=seconds or 0.0)

    def _use(
        self, tunable: Tunable, measurements: Measurements, source: Source, is_stale: bool = False
    ) -> tuple[Decision, bool]:
        """The decision that follows, and whether its kernel had to be verified again."""
        winner = tunable.winner(measurements)
        result, fields = (
            tunable.result(measurements, winner, source),
            measurements.choices.get(winner),
        )
        if fields is None or fields.backend not in ("catlass", "ascendc") or fields.unfused:
            return Decision(result), False
        kernel, is_rebuilt = trusted_winner(
            tunable, winner, fields, is_stale, self._cache, self._isolation_for(tunable)
        )
        if kernel.name != winner and tunable.offer.needs_rows_alike:
            result = dataclasses.replace(result, time_us=measurements.times_us.get(kernel.name))
        # A user's kernel has its path in its binary, so that it is another wherever it is moved.
        ours = _if_ours(kernel)
        result = dataclasses.replace(result, kernel=kernel.name)
        return Decision(result, ours), is_rebuilt and ours is not None

    def _from_file(self, tunable: Tunable) -> tuple[Decision | None, str]:
        """The tuning file's decision, or why it has none."""
        if self._file is None:
            return None, "there is no tuning file"
        file, platform = self._file, self._platform(tunable)
        self.looked_up.add(tunable.problem)
        entry = file.get(tunable.problem, platform)
        if entry is None or entry.measurements is None:
            return None, f"it is not tuned in {file.path}"
        hard, conditions, soft = differences(entry.valid_for, platform)
        if hard:
            return None, _ignored(f"its entry in {file.path} is for {'; '.join(hard)}")
        unasked = tunable.policy.backends - set(entry.measurements.offered)
        may_measure = self._settings.mode == "tune" and not tunable.offer.why_only_stored
        has_changed = tunable.has_changed_since(entry.measurements)
        if may_measure and (conditions or unasked or has_changed):
            return None, f"its entry in {file.path} was measured in another way"
        try:
            is_stale = bool(soft) or has_changed
            decision, is_rebuilt = self._use(tunable, entry.measurements, "cached", is_stale)
        except (CompileError, SetupError) as error:
            return None, self._lost(error)
        except Unverified as error:
            self.is_repeatable &= error.is_lasting
            return None, _ignored(f"its winner in {file.path}, {error}")
        if soft or is_rebuilt:
            file.warn_of_versions(soft or ["another compiler or other headers"])
        return decision, ""

    def _lost(self, error: Error) -> str:
        self.is_repeatable = False
        warn_of_lost_winner(error)
        return f"its winner cannot be built or loaded here: {error}"

    def _write(self, entry: Entry) -> None:
        assert self._file is not None
        try:
            self._file.put(entry.with_unasked(self._file.get(entry.problem, entry.valid_for)))
        except OSError as error:
            self.is_repeatable = False
            warn_unwritable(self._file.path, error, "new matmuls")
        except BadTuningFile as error:
            if not self._is_guest:
                raise
            self.is_repeatable = False
            warnings.warn(f"New matmuls are not kept. {error}", stacklevel=1)

    def _agreed(self, tunable: Tunable, search: Platform) -> Measurements:
        if self._ranks is None:
            return self._own(tunable, search)
        if self._ranks.claim(tunable.problem, search):
            return self._publishing(tunable, search)
        theirs = self._ranks.get(tunable.problem, search)
        return (theirs and theirs.measurements) or self._own(tunable, search)

    def _publishing(self, tunable: Tunable, search: Platform) -> Measurements:
        assert self._ranks is not None
        measurements = None
        try:
            measurements = self._own(tunable, search)
            return measurements
        finally:
            is_passing = key_of(tunable.problem, search) in self._passing
            self._ranks.put(Entry(tunable.problem, search, None if is_passing else measurements))

    def _own(self, tunable: Tunable, search: Platform) -> Measurements:
        try:
            # Ranks may have their compilers in different places; one cache has one.
            here = {**search, "toolchain": toolchain.identity()}
        except SetupError as error:
            self.is_repeatable = False
            warn_of_setup(error)
            raise Untuned(str(error)) from None
        if (cached := self._cache.get(tunable.problem, here)) and cached.measurements:
            return cached.measurements
        measurements = self._measure(tunable, search)
        if key_of(tunable.problem, search) not in self._passing:
            self._cache.put(Entry(tunable.problem, here, measurements))
        return measurements

    def _measure(
        self, tunable: Tunable, search: Platform, also: Sequence[Choice] = ()
    ) -> Measurements:
        if tunable.manager.is_capturing():
            self.is_repeatable = False
            raise Untuned(_IN_CAPTURE)
        key, started = key_of(tunable.problem, search), time.perf_counter()
        first = [*tunable.baseline(), *also]
        with turn_on(tunable.manager):
            found = self._race(tunable, first)
        if not self._is_guest:
            tunable.manager.empty_cache()
        if isinstance(found, str):
            self.is_repeatable = False
            raise Untuned(found)
        self._unreported_seconds[key] = time.perf_counter() - started
        if not (found[1] and self._verify):
            self._passing.add(key)
            self.is_repeatable = False
        return found[0]

    def _race(self, tunable: Tunable, first: list[Choice]) -> tuple[Measurements, bool] | str:
        """As `measure`, or the trouble that ended it. By then the operands have been freed."""
        manager = tunable.manager
        try:
            # When it runs out, torch's allocator waits for all streams and drops all that it holds.
            if manager.memory_available() >= flush_bytes(manager):
                isolation = self._isolation_for(tunable)
                return measure(tunable, first, self._settings, isolation, self._verify)
        except SetupError as error:
            warn_of_setup(error)
            return str(error)
        except torch.OutOfMemoryError:
            pass
        trouble = "the device ran out of memory while tuning"
        warning = f"{tunable.problem.label} {tunable.unless_tuned}: {trouble}. Free some memory."
        warnings.warn(warning, stacklevel=1)
        return trouble

    def _tunable(self, problem: Computation, manager: DeviceManager, offer: Offer) -> Templated:
        def winner_of(part: Computation, offer: Offer) -> Choice | None:
            if part not in self._last_winners:
                self.tune(part, manager.device, offer)
            return self._last_winners.get(part)

        return tunable_for(problem, manager, offer, winner_of, self._settings.mode == "record")

    def _isolation_for(self, tunable: Tunable) -> Isolation | None:
        isolation = self._isolation
        return isolation if isolation and (isolation.always or tunable.has_users_kernels) else None

    def _platform(self, tunable: Tunable) -> Platform:
        return identity.platform_of(tunable.manager, self._settings.warm_l2)

    def _search(self, tunable: Tunable) -> Platform:
        """All that decides what is measured. Caches and other ranks must match it in full."""
        settings = self._settings
        extent = settings.max_candidates, settings.time_budget_s, settings.exhaustive
        offer = tunable.offer
        offered = tunable.offered, offer.others, offer.aten, offer.only_config, offer.has_compiler
        code = identity.own_code() + tunable.version
        return {**self._platform(tunable), "search": repr((extent, offered)), "code": code}


def as_asked(problem: Computation) -> Computation:
    return invariance.held(problem) if is_batch_invariant() else problem


def _if_ours(kernel: BuiltChoice) -> CatlassChoice | None:
    return kernel if isinstance(kernel, CatlassChoice) else None


def _ignored(why: str) -> str:
    message = f"A stored winner is ignored, because {why}. Tune it again."
    warnings.warn(message, StaleEntryWarning, stacklevel=1)
    return why
