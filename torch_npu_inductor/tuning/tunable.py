"""All that the tuner knows of what it tunes: its choices, and what measurements mean for them."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.results import Backend, Source, TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.choices import BuiltChoice, Choice
from torch_npu_inductor.tuning.measure.bench import Trial
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements, Policy
from torch_npu_inductor.tuning.offer import Offer
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

LOADED_AT_ONCE = 16


class Tunable(ABC):
    """Stores go by its `problem`. Its `fallback` runs where nothing has won.

    `offered` are the backends that were asked for choices, and `policy` says who may win.
    """

    problem: Any
    manager: DeviceManager
    offer: Offer
    fallback: Choice
    offered: tuple[Backend, ...]
    policy: Policy
    version = ""
    """Of whatever decides its choices and their check, if this package and the templates do not."""
    unless_tuned = "stays on ATen"
    how_to_tune = (
        "Record it with NPU_INDUCTOR_MODE=record, then run `npu-inductor tune FILE -o FILE` on "
        "this chip."
    )

    @property
    @abstractmethod
    def has_users_kernels(self) -> bool:
        """Those may crash or hang, so they run in a worker."""

    @abstractmethod
    def baseline(self) -> list[Choice]:
        """The choices that are raced ahead of any batch."""

    @abstractmethod
    def batches(
        self, settings: Settings, times_us: Mapping[str, float | None]
    ) -> Iterator[Sequence[Choice]]:
        """The choices for each round. `times_us` fills as they are raced, with None if rejected."""

    def trial(self) -> Trial:
        """What its choices are run on, and checked against."""
        return Trial(self.problem)

    def concluded(self, measurements: Measurements) -> Measurements:
        """Sees a race's outcome before any store does, and may raise."""
        return measurements

    @abstractmethod
    def winner(self, measurements: Measurements) -> str:
        """The best choice that may win."""

    @abstractmethod
    def rebuilt(self, name: str, fields: ChoiceFields) -> BuiltChoice | None:
        """The kernel that was stored so, if it is still on offer and fits."""

    def has_changed_since(self, measurements: Measurements) -> bool:
        """Whether they were taken of another `version`."""
        return False

    def discredit(self, name: str) -> None:  # noqa: B027
        """Learns that a stored winner has failed its check."""

    @abstractmethod
    def predicted(self) -> tuple[BuiltChoice, float]:
        """The cost model's first choice, and its time. Raises `Untuned`."""

    def could_be_in(self, file: TuningFile, sizes_of_m: Sequence[int]) -> bool:
        """Whether the file's writers could have tuned it, so that strict mode asks for it."""
        return False

    @abstractmethod
    def result(self, measurements: Measurements, winner: str, source: Source) -> TuningResult:
        """Its entry in `report()`."""

    def untuned(self, reason: str | None) -> TuningResult:
        """The result of leaving the problem to the fallback, unmeasured."""
        result = self.result(Measurements(self.fallback.name), self.fallback.name, "untuned")
        return dataclasses.replace(result, reason=reason)
