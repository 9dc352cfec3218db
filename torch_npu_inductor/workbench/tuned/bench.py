"""Runs and checks a kernel's configs on copies of one call's tensors, in a worker."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_npu_inductor.tuning.choices import Choice, Launch
from torch_npu_inductor.tuning.measure.bench import Bench, DeviceBench, Rejected, Trial
from torch_npu_inductor.workbench.tuned import checks, copies
from torch_npu_inductor.workbench.tuned.copies import Copies, Layout, Regions

BEFORE, EXPECTED = "before.npz", "expected.npz"


@dataclass(frozen=True, kw_only=True)
class CallTrial(Trial):
    """`folder` has the regions `BEFORE` the call, and those `EXPECTED` after it.

    Without a reference, the first config that passes its other checks writes the latter.
    """

    folder: Path
    layout: Layout
    compared: tuple[int, ...]
    tolerance: checks.Tolerance
    configs: Sequence[Choice] | None
    """In their order, if there is no reference."""

    @property
    def allow_hf32(self) -> bool:
        return False

    def standards(self) -> Sequence[Choice]:
        return self.configs or ()

    def bench(self, device: torch.device) -> Bench:
        return CallBench(self, device)

    def __getstate__(self) -> dict[str, object]:
        """It travels with each request, and a worker needs no config but the one that it runs."""
        return {**vars(self), "configs": None if self.configs is None else ()}


class CallBench(DeviceBench):
    _trial: CallTrial

    def admit(self, choice: Choice) -> None:
        with self._computing(), self._blaming(choice):
            if fault := self._fault(choice):
                raise Rejected(fault)

    def _fault(self, choice: Choice) -> str | None:
        layout, on_device = self._trial.layout, self._operands
        on_device.upload(self._before)
        with self._manager.findings() as findings:
            self._load(choice)
        if findings:
            return findings[0]
        after = on_device.download()
        if fault := checks.stray_write(layout, self._before, after):
            return fault
        if checks.may_hold_poison(layout, after):
            with_zeros = [region.clone() for region in self._before]
            layout.fill_outputs(with_zeros, 0)
            on_device.upload(with_zeros)
            self._launchers[choice.name]()
            if fault := checks.gap(layout, after, on_device.download()):
                return fault
        if not (path := self._trial.folder / EXPECTED).exists():
            copies.save(after, path)
            return None
        standard = "the reference's" if self._trial.configs is None else "the first config's"
        for number in self._trial.compared:
            got, expected = map(layout.places[number].values_in, (after, self._reference))
            if difference := self._trial.tolerance.difference(got, expected):
                name = layout.signature.parameters[number].name
                return f"wrong result: {name} differs from {standard} in {difference}"
        return None

    @functools.cached_property
    def _before(self) -> Regions:
        return copies.load(self._trial.folder / BEFORE)

    @functools.cached_property
    def _reference(self) -> Regions:
        return copies.load(self._trial.folder / EXPECTED)

    @functools.cached_property
    def _operands(self) -> Copies:
        return Copies(self._trial.layout, self._before, self._manager.device)

    def _bind(self, choice: Choice) -> AbstractContextManager[Launch]:
        self._operands.reset(self._before)
        return choice.bind(self._trial.problem, self._operands)  # type: ignore[arg-type]

    def _time(self, launch: Launch) -> float:
        """A kernel's path may depend on its values, so every launch finds the call's own."""
        return self._stopwatch.sample(launch, lambda: self._operands.reset(self._before))
