"""Builds, verifies and races the choices for one problem, in as many rounds as it is asked to."""

import contextlib
import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.device.masks import physical_ids
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.results import Backend
from torch_npu_inductor.runtime.build_failures import KernelWarning, warn_of_errors
from torch_npu_inductor.tuning.choices import CatlassChoice, Choice
from torch_npu_inductor.tuning.measure.bench import Bench, Rejected, Trial
from torch_npu_inductor.tuning.measure.race import race
from torch_npu_inductor.tuning.measure.workers import WorkerBench
from torch_npu_inductor.tuning.measurements import TIE, Measurements, Policy


@dataclass(frozen=True)
class Isolation:
    """Asks for worker processes: on the operands' device, or on every visible one.

    Unless `always`, only for problems that a user's template has kernels for.
    """

    all_devices: bool = False
    seconds: float = 60.0
    always: bool = True


class Benchmark:
    """Choices that `policy` does not allow are only timed. Close it to free the device."""

    def __init__(
        self, trial: Trial, manager: DeviceManager, isolation: Isolation | None, policy: Policy
    ) -> None:
        self.times_us: dict[str, float | None] = {}  # None for those rejected.
        self._leader: Choice | None = None
        self._problem = trial.problem
        self._policy = policy
        self._rejections: dict[str, Rejected] = {}
        self._builds: dict[Choice, Future[None]] = {}
        self._builders = toolchain.Builders()
        self._benches = _benches(trial, manager, isolation)

    def round(self, choices: Sequence[Choice]) -> None:
        """Races `choices` against the leader so far. May raise torch.OutOfMemoryError."""
        field = [choice for choice in choices if choice.name not in self.times_us]
        for choice in field:  # Each is verified as soon as it is built, while others compile.
            self._builds[choice] = self._builders.submit(choice.build)
            self.times_us[choice.name] = None
        if len(self._benches) > 1:
            heats = [field[first :: len(self._benches)] for first in range(len(self._benches))]
            with contextlib.closing(toolchain.Builders(len(heats))) as threads:
                pairs = zip(heats, self._benches, strict=True)
                running = [threads.submit(functools.partial(self._heat, *pair)) for pair in pairs]
                finalists = {heat.result() for heat in running}
            # Cards differ, so only times from one card decide. ATen always gets one there.
            field = [each for each in field if each in finalists or each.backend == "aten"]
        self._leader = self._heat(
            [self._leader, *field] if self._leader else field, self._benches[0]
        )
        ends = [
            b.exception() for each, b in self._builds.items() if isinstance(each, CatlassChoice)
        ]
        errors = [end for end in ends if isinstance(end, CompileError)]
        warn_of_errors(self._problem, errors, others_built=None in ends)

    @property
    def is_lasting(self) -> bool:
        """False if a passing trouble, such as a time-out, may have decided it."""
        return all(rejection.lasting for rejection in self._rejections.values())

    def measurements(self, fallback: Choice, offered: tuple[Backend, ...]) -> Measurements:
        times_us = {name: time for name, time in self.times_us.items() if time is not None}
        timed = [choice for choice in self._builds if choice.name in times_us]
        # The race has ranked those that may win. The others go by time, the earlier in a tie.
        rivals = [c for c in timed if c is self._leader or not self._policy.allows(c.fields)]
        limit = (1 + TIE) * min((times_us[each.name] for each in rivals), default=0)
        fastest = next((each for each in rivals if times_us[each.name] <= limit), fallback)
        by_time = sorted(timed, key=lambda choice: times_us[choice.name])
        # The leader comes before those that it beat, but after any faster one that was barred.
        ahead = itertools.takewhile(lambda choice: not self._policy.allows(choice.fields), by_time)
        ranked = filter(None, (fastest, *ahead, self._leader, *by_time, *self._builds))
        launches = sum((bench.launches for bench in self._benches), Counter[str]())
        return Measurements(
            fastest.name,
            times_us,
            rejected={name: rejection.reason for name, rejection in self._rejections.items()},
            choices={choice.name: choice.fields for choice in ranked},
            offered=offered,
            launches={name: launches[name] for name in self.times_us},
        )

    def close(self) -> None:
        self._builders.close()
        with contextlib.ExitStack() as benches:
            for bench in self._benches:
                benches.callback(bench.close)

    def _heat(self, field: Sequence[Choice], bench: Bench) -> Choice | None:
        def admitted(choice: Choice) -> bool:
            if choice.name in self._rejections:
                return False
            try:
                self._builds[choice].result()
                if self.times_us[choice.name] is None:
                    bench.admit(choice)
            except CompileError as error:
                self._reject(choice, Rejected(str(error), lasting=False, faulty=False))
            except Rejected as rejection:
                self._reject(choice, rejection)
            return choice.name not in self._rejections

        def sample(choice: Choice) -> float | None:
            try:
                return bench.sample(choice)
            except Rejected as rejection:
                self._reject(choice, rejection)
                return None

        racing = list(filter(admitted, field))
        result = race(racing, sample, [c for c in racing if not self._policy.allows(c.fields)])
        self.times_us.update({choice.name: time for choice, time in result.times_us.items()})
        bench.release(*(choice for choice in field if choice is not result.winner))
        return result.winner

    def _reject(self, choice: Choice, rejection: Rejected) -> None:
        # A copy, because the original's traceback would keep the operands alive.
        self._rejections[choice.name] = Rejected(*rejection.args)
        self.times_us[choice.name] = None
        if rejection.faulty:
            message = f"{choice.name} is rejected for {self._problem.label}: {rejection.reason}"
            warnings.warn(message, KernelWarning, stacklevel=1)


def verify(
    trial: Trial, choice: Choice, manager: DeviceManager, isolation: Isolation | None
) -> None:
    """Runs a built choice once, and times nothing. Raises `Rejected`."""
    (bench,) = _benches(trial, manager, isolation)
    with contextlib.closing(bench):
        for standard in trial.standards():
            with contextlib.suppress(Rejected):  # The bench then finds another.
                standard.build()
                bench.admit(standard)
                break
        bench.admit(choice)


def _benches(trial: Trial, manager: DeviceManager, isolation: Isolation | None) -> list[Bench]:
    """The first is on the operands' device."""
    if isolation is None:
        return [trial.bench(manager.device)]
    visible = physical_ids(manager.count())
    home = visible.pop(manager.device.index)
    devices = [home, *visible] if isolation.all_devices else [home]
    return [WorkerBench(trial, physical_id, isolation.seconds) for physical_id in devices]
