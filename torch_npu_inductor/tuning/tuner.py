"""Picks the kernel for a problem: from a tuning file, another rank, the cache or a race."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from catlass_templates import Problem
from catlass_templates.products import each_unfused
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.files import warn_unwritable
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.results import Source, TuningResult
from torch_npu_inductor.runtime.build_failures import Unverified, warn_of_lost_winner, warn_of_setup
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning import identity, size_ranges, switches
from torch_npu_inductor.tuning.choices import CatlassChoice, Choice, VendorChoice
from torch_npu_inductor.tuning.generated import UnfusedPair
from torch_npu_inductor.tuning.measure.benchmark import Isolation
from torch_npu_inductor.tuning.measure.stopwatch import flush_bytes
from torch_npu_inductor.tuning.measure.turn import turn_on
from torch_npu_inductor.tuning.measurements import Measurements, best_kernel
from torch_npu_inductor.tuning.offer import Choices, Offer, Untuned
from torch_npu_inductor.tuning.rounds import measure
from torch_npu_inductor.tuning.store import Entry, Platform, Store, differences, key_of
from torch_npu_inductor.tuning.store.disk_cache import DiskCache
from torch_npu_inductor.tuning.store.file_format import BadTuningFile
from torch_npu_inductor.tuning.store.ranks import OtherRanks
from torch_npu_inductor.tuning.store.tuning_file import StaleEntryWarning, open_tuning_file
from torch_npu_inductor.tuning.stored_winners import trusted_winner

_IN_CAPTURE = "it was first met while a graph was being captured; run it once before the capture"
_UNFUSED_WITHOUT_GRADIENTS = (
    "it is not fused where no values are saved, and must give the same bits"
)


class NotTuned(Error, LookupError):
    """Strict mode met a matmul that the tuning file has no winner for."""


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
        self.looked_up: set[Problem] = set()
        self._settings = settings
        self._cache = cache or DiskCache(None)
        self._isolation = isolation
        self._verify = verify
        self._ranks = ranks
        self._is_guest = is_guest
        self._file = open_tuning_file(settings.tuning_file) if settings.tuning_file else None
        self._decisions: dict[object, Decision] = {}
        self._known: dict[str, Measurements] = {}
        self._last_winners: dict[Problem, CatlassChoice | None] = {}
        self._passing: set[str] = set()
        self._unreported_seconds: dict[str, float] = {}

    @classmethod
    def as_switched(cls, settings: Settings) -> "Tuner":
        """With the cache, workers and sharing that Inductor's switches ask for."""
        ranks = OtherRanks.of_this_job() if switches.shares_tuning() else None
        cache = DiskCache(switches.cache_folder())
        return cls(settings, cache, switches.isolation(), ranks=ranks, is_guest=True)

    def tune(
        self, problem: Problem, device: torch.device | str, offer: Offer | None = None
    ) -> Decision:
        manager, offer = DeviceManager(device), offer or Offer()
        asked = problem, manager.device, offer
        if asked in self._decisions:
            return self._decisions[asked]
        choices = self._choices(problem, manager, offer)
        if not choices.configs and not offer.others:
            return Decision(choices.untuned(choices.why_no_catlass))
        try:
            decision = self._decide(choices)
        except Untuned as why:
            return Decision(choices.untuned(str(why)))
        self._decisions[asked] = Decision(decision.result.as_cached(), decision.kernel)
        self._last_winners[problem] = decision.kernel
        return decision

    def tune_if_unclaimed(self, problem: Problem, device: torch.device, offer: Offer) -> None:
        """Does this rank's part of a shared tuning, without waiting for any other."""
        choices = Choices(problem, DeviceManager(device), offer)
        if self._settings.mode != "tune" or not choices.configs or self._from_file(choices)[0]:
            return
        search = self._search(choices)
        key = key_of(problem, search)
        if self._ranks and key not in self._known and self._ranks.claim(problem, search):
            with contextlib.suppress(Untuned):  # `tune` meets it again, and says why.
                self._known[key] = self._publishing(choices, search)

    def retune(self, entry: Entry, device: torch.device) -> TuningResult:
        """Measures an entry's problem again, its kernels too, and adds a new entry to the file."""
        assert entry.measurements is not None
        choices = self._choices(entry.problem, DeviceManager(device), Offer(triton=False))
        best = best_kernel(entry.measurements)
        old = choices.rebuilt(best, entry.measurements.choices[best]) if best else None
        search = self._search(choices)
        try:
            measurements = self._measure(choices, search, [old] if old else [])
        except Untuned as why:
            return choices.untuned(str(why))
        if key_of(entry.problem, search) not in self._passing:
            self._write(Entry(entry.problem, self._platform(choices), measurements))
        return choices.result(measurements, choices.winner(measurements), "measured")

    def _decide(self, choices: Choices) -> Decision:
        decision, why_not = self._from_file(choices)
        if decision:
            return decision
        mode, problem, offer, file = self._settings.mode, choices.problem, choices.offer, self._file
        if offer.why_only_stored:
            raise Untuned(offer.why_only_stored)
        if mode == "strict" and self._could_have_been_tuned(problem, offer):
            raise NotTuned(
                f"No winner for {problem.label}: {why_not}. Record it with "
                "NPU_INDUCTOR_MODE=record, then run `npu-inductor tune FILE -o FILE` on this chip."
            )
        if mode == "record" and file and not file.entries_of(problem):
            self._write(Entry(problem))
        if mode not in ("tune", "predict"):
            raise Untuned(f"{mode} mode measures nothing, and {why_not}")
        try:
            return self._predicted(choices) if mode == "predict" else self._measured(choices)
        except (CompileError, SetupError, Unverified) as error:
            raise Untuned(self._lost(error)) from None

    def _could_have_been_tuned(self, problem: Problem, offer: Offer) -> bool:
        assert self._file is not None
        covers = self._file.covers
        if offer.is_optional or not covers.includes(problem, offer.way_in):
            return False
        if covers.layouts or self._file.entries_of(problem):
            return True
        buckets = self._settings.dynamic_m if offer.way_in == "eager" else ()

        def sizes(each: Problem) -> tuple[object, ...]:
            rows = size_ranges.serving(buckets, each.m) * each.batch
            return each.dtype, rows, each.n, each.k

        return all(sizes(entry.problem) != sizes(problem) for entry in self._file.entries())

    def _predicted(self, choices: Choices) -> Decision:
        for name, config in choices.configs.items():
            if (time_us := choices.predicted_us(name)) is not None:
                kernel = choices.catlass(choices.as_needed(config), choices.owner(config))
                kernel.build()
                name = kernel.name
                guess = Measurements(name, {name: time_us}, choices={name: kernel.fields})
                return Decision(choices.result(guess, name, "predicted"), kernel)
        raise Untuned("predict mode measures nothing, and no kernel for it has a cost model")

    def _measured(self, choices: Choices) -> Decision:
        search = self._search(choices)
        key = key_of(choices.problem, search)
        if key not in self._known:
            self._known[key] = self._agreed(choices, search)
        if self._file and key not in self._passing:
            self._write(Entry(choices.problem, self._platform(choices), self._known[key]))
        seconds = self._unreported_seconds.pop(key, None)
        source: Source = "cached" if seconds is None else "measured"
        decision, _ = self._use(choices, self._known[key], source)
        return dataclasses.replace(decision, seconds=seconds or 0.0)

    def _use(
        self, choices: Choices, measurements: Measurements, source: Source, is_stale: bool = False
    ) -> tuple[Decision, bool]:
        """The decision that follows, and whether its kernel had to be verified again."""
        winner = choices.winner(measurements)
        result, fields = (
            choices.result(measurements, winner, source),
            measurements.choices.get(winner),
        )
        if fields is None or fields.backend != "catlass" or fields.unfused:
            return Decision(result), False
        kernel, is_rebuilt = trusted_winner(
            choices, winner, fields, is_stale, self._cache, self._isolation_for(choices)
        )
        if kernel.name != winner and choices.offer.needs_rows_alike:
            result = dataclasses.replace(result, time_us=measurements.times_us.get(kernel.name))
        return Decision(dataclasses.replace(result, kernel=kernel.name), kernel), is_rebuilt

    def _from_file(self, choices: Choices) -> tuple[Decision | None, str]:
        """The tuning file's decision, or why it has none."""
        if self._file is None:
            return None, "there is no tuning file"
        file, platform = self._file, self._platform(choices)
        self.looked_up.add(choices.problem)
        entry = file.get(choices.problem, platform)
        if entry is None or entry.measurements is None:
            return None, f"it is not tuned in {file.path}"
        hard, conditions, soft = differences(entry.valid_for, platform)
        if hard:
            return None, _ignored(f"its entry in {file.path} is for {'; '.join(hard)}")
        unasked = choices.policy.backends - set(entry.measurements.offered)
        may_measure = self._settings.mode == "tune" and not choices.offer.why_only_stored
        if may_measure and (conditions or unasked):
            return None, f"its entry in {file.path} was measured in another way"
        try:
            decision, is_rebuilt = self._use(choices, entry.measurements, "cached", bool(soft))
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

    def _agreed(self, choices: Choices, search: Platform) -> Measurements:
        if self._ranks is None:
            return self._own(choices, search)
        if self._ranks.claim(choices.problem, search):
            return self._publishing(choices, search)
        theirs = self._ranks.get(choices.problem, search)
        return (theirs and theirs.measurements) or self._own(choices, search)

    def _publishing(self, choices: Choices, search: Platform) -> Measurements:
        assert self._ranks is not None
        measurements = None
        try:
            measurements = self._own(choices, search)
            return measurements
        finally:
            is_passing = key_of(choices.problem, search) in self._passing
            self._ranks.put(Entry(choices.problem, search, None if is_passing else measurements))

    def _own(self, choices: Choices, search: Platform) -> Measurements:
        try:
            # Ranks may have their compilers in different places; one cache has one.
            here = {**search, "toolchain": toolchain.identity()}
        except SetupError as error:
            self.is_repeatable = False
            warn_of_setup(error)
            raise Untuned(str(error)) from None
        if (cached := self._cache.get(choices.problem, here)) and cached.measurements:
            return cached.measurements
        measurements = self._measure(choices, search)
        if key_of(choices.problem, search) not in self._passing:
            self._cache.put(Entry(choices.problem, here, measurements))
        return measurements

    def _measure(
        self, choices: Choices, search: Platform, also: Sequence[Choice] = ()
    ) -> Measurements:
        if choices.manager.is_capturing():
            self.is_repeatable = False
            raise Untuned(_IN_CAPTURE)
        key, started = key_of(choices.problem, search), time.perf_counter()
        first = [*self._first(choices), *also]
        with turn_on(choices.manager):
            found = self._race(choices, first)
        if not self._is_guest:
            choices.manager.empty_cache()
        if isinstance(found, str):
            self.is_repeatable = False
            raise Untuned(found)
        self._unreported_seconds[key] = time.perf_counter() - started
        if not (found[1] and self._verify):
            self._passing.add(key)
            self.is_repeatable = False
        return found[0]

    def _race(self, choices: Choices, first: list[Choice]) -> tuple[Measurements, bool] | str:
        """As `measure`, or the trouble that ended it. By then the operands have been freed."""
        manager = choices.manager
        try:
            # When it runs out, torch's allocator waits for all streams and drops all that it holds.
            if manager.memory_available() >= flush_bytes(manager):
                isolation = self._isolation_for(choices)
                return measure(choices, first, self._settings, isolation, self._verify)
        except SetupError as error:
            warn_of_setup(error)
            return str(error)
        except torch.OutOfMemoryError:
            pass
        trouble = "the device ran out of memory while tuning"
        warning = f"{choices.problem.label} stays on ATen: {trouble}. Free some memory."
        warnings.warn(warning, stacklevel=1)
        return trouble

    def _first(self, choices: Choices) -> list[Choice]:
        """What a user has without the templates' kernels for this problem."""
        problem = choices.problem
        vendor = [VendorChoice.of(problem)] if choices.operator.has_vendor else []
        if not problem.is_fused:
            return [*vendor, *choices.offer.others]
        plains, best = each_unfused(problem), list[Choice]()
        for plain in plains:
            if plain not in self._last_winners:
                offer = Offer(choices.offer.aten, way_in=choices.offer.way_in)
                self.tune(plain, choices.manager.device, offer)
            best.append(self._last_winners.get(plain) or VendorChoice.of(plain))
        pairs = [choices.vendor] * bool(vendor)
        has_ours = any(each.backend != "aten" for each in best)
        return [*pairs, *[UnfusedPair(tuple(best), problem, choices.offer.has_compiler)] * has_ours]

    def _choices(self, problem: Problem, manager: DeviceManager, offer: Offer) -> Choices:
        """A kernel that saves values must give the bits of the one that runs without gradients.

        `checkpoint` may run one in the forward pass and the other to recompute it.
        """
        if problem.saves_values:
            as_stored = dataclasses.replace(offer, needs_rows_alike=False)
            bare = self.tune(
                dataclasses.replace(problem, more_outputs=()), manager.device, as_stored
            )
            if bare.kernel:
                offer = dataclasses.replace(offer, must_fuse=True, only_config=bare.kernel.name)
            elif self._settings.mode != "record":
                offer = dataclasses.replace(offer, why_no_catlass=_UNFUSED_WITHOUT_GRADIENTS)
        return Choices(problem, manager, offer)

    def _isolation_for(self, choices: Choices) -> Isolation | None:
        isolation = self._isolation
        return isolation if isolation and (isolation.always or choices.has_users_kernels) else None

    def _platform(self, choices: Choices) -> Platform:
        return identity.platform_of(choices.manager, self._settings.warm_l2)

    def _search(self, choices: Choices) -> Platform:
        """All that decides what is measured. Caches and other ranks must match it in full."""
        settings = self._settings
        extent = settings.max_candidates, settings.time_budget_s, settings.exhaustive
        offer = choices.offer
        offered = choices.offered, offer.others, offer.aten, offer.only_config, offer.has_compiler
        code = identity.own_code()
        return {**self._platform(choices), "search": repr((extent, offered)), "code": code}


def _ignored(why: str) -> str:
    message = f"A tuned matmul is ignored, because {why}. Tune it again."
    warnings.warn(message, StaleEntryWarning, stacklevel=1)
    return why
