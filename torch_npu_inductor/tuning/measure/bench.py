"""Runs one problem's choices on one device, in this process."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from catlass_templates.graph.fusion import first_matmul
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.ops.operands import Operands
from torch_npu_inductor.ops.reference import Reference, reference_for
from torch_npu_inductor.toolchain import KernelRefused, dispatch
from torch_npu_inductor.tuning.choices import Choice, Launch, VendorChoice
from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch

FAILED_TO_RUN = "it failed to run"


class Rejected(Error):
    """A choice is out of the race. `lasting` if it would be on another day too."""

    def __init__(self, reason: str, lasting: bool = True, faulty: bool = True) -> None:
        super().__init__(reason, lasting, faulty)
        self.reason, self.lasting, self.faulty = reason, lasting, faulty


class DeviceFault(Error, RuntimeError):
    """A choice left the device unusable for this process."""

    def __init__(self, kernel: str, detail: str) -> None:
        super().__init__(kernel, detail)
        self.kernel, self.detail = kernel, detail

    def __str__(self) -> str:
        return (
            f"{self.kernel} left the device in error while it was being tuned: {self.detail}\n"
            "Set TORCHINDUCTOR_AUTOTUNE_IN_SUBPROC=1 to tune in a worker, which survives this."
        )


@dataclass(frozen=True)
class Trial:
    """What a bench needs to know. The reference is computed on the host if ATen itself failed."""

    problem: Any
    warm_l2: bool = False
    verify: bool = True
    host_reference: bool = False

    @property
    def allow_hf32(self) -> bool:
        return first_matmul(self.problem).allow_hf32

    def standards(self) -> Sequence[Choice]:
        """The first of these that a bench admits gives the result that others must match."""
        return [VendorChoice.of(self.problem)] * operator_for(self.problem).has_vendor

    def bench(self, device: torch.device) -> "Bench":
        return LocalBench(self, device)


class Bench(Protocol):
    """`admit` and `sample` raise `Rejected` for a choice's fault, and torch.OutOfMemoryError."""

    launches: Counter[str]

    def admit(self, choice: Choice) -> None:
        """Runs the choice once and checks its output."""

    def sample(self, choice: Choice) -> float:
        """Microseconds for one launch."""

    def release(self, *choices: Choice) -> None:
        """Unloads these choices."""

    def close(self) -> None:
        """Unloads the choices and frees their operands."""


class DeviceBench(ABC):
    """A `Bench` in this process. A subclass has the operands, and checks the outputs."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        self.launches: Counter[str] = Counter()
        self._trial = trial
        self._manager = DeviceManager(device)
        # The operands are made once, by whichever call first needs them.
        self._computing = self._manager.results_needed if trial.verify else contextlib.nullcontext
        self._loaded: dict[str, contextlib.ExitStack] = {}
        self._launchers: dict[str, Launch] = {}

    @abstractmethod
    def admit(self, choice: Choice) -> None: ...

    def sample(self, choice: Choice) -> float:
        with self._blaming(choice):
            if choice.name not in self._launchers:  # It was admitted by another worker.
                with self._computing():
                    self._load(choice)
            return self._time(self._launchers[choice.name])

    def release(self, *choices: Choice) -> None:
        for choice in choices:
            self._launchers.pop(choice.name, None)
            if binding := self._loaded.pop(choice.name, None):
                binding.close()

    def close(self) -> None:
        self._launchers.clear()
        for allocated in ("_operands", "_reference", "_stopwatch"):
            vars(self).pop(allocated, None)
        if self._is_healthy():
            while self._loaded:
                self._loaded.popitem()[1].close()

    @abstractmethod
    def _bind(self, choice: Choice) -> AbstractContextManager[Launch]: ...

    @abstractmethod
    def _time(self, launch: Launch) -> float: ...

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._manager, self._trial.warm_l2)

    def _load(self, choice: Choice) -> Any:
        """Binds the choice and runs it once, to the end. Returns what its launch returned."""
        binding = self._bind(choice)
        bound = self._loaded.setdefault(choice.name, contextlib.ExitStack()).enter_context(binding)

        def launch() -> Any:
            self.launches[choice.name] += 1
            return bound()

        returned = launch()
        self._manager.wait_for_stream()
        self._launchers[choice.name] = launch
        return returned

    @contextlib.contextmanager
    def _blaming(self, choice: Choice) -> Iterator[None]:
        try:
            with self._manager.guard(), torch.no_grad(), dispatch.vendor_only():
                yield
        except KernelRefused as refusal:
            raise Rejected(str(refusal), faulty=False) from None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # torch and torch_npu raise nothing narrower for a device.
            if not self._is_healthy():
                raise DeviceFault(choice.name, str(error).strip()) from error
            raise Rejected(f"{FAILED_TO_RUN}: {str(error).strip()}", lasting=False) from None

    def _is_healthy(self) -> bool:
        try:
            self._manager.wait_for_stream()
        except RuntimeError:
            return False
        return True


class LocalBench(DeviceBench):
    """For a matmul or a fusion, on seeded operands."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        super().__init__(trial, device)
        self._has_vendor = operator_for(trial.problem).has_vendor and not trial.host_reference

    def admit(self, choice: Choice) -> None:
        with self._computing(), self._blaming(choice):
            if choice.is_trusted or not self._trial.verify:
                self._has_vendor &= not isinstance(choice, VendorChoice)  # Until it has run.
                returned = self._load(choice)
                if isinstance(choice, VendorChoice) and self._trial.verify:
                    self._reference = reference_for(self._operands, returned)
                return
            reference = self._reference
            for output in self._operands.fenced_outputs:
                output.poison()
            self._load(choice)
            if fault := reference.fault():
                self._operands.fill()
                raise Rejected(f"wrong result: {fault}")

    @functools.cached_property
    def _operands(self) -> Operands:
        problem = self._trial.problem
        operands = operator_for(problem).operands(problem, self._manager.device)
        if self._trial.verify:
            operands.fill()
        return operands

    @functools.cached_property
    def _reference(self) -> Reference:
        problem, tensors = self._trial.problem, self._operands.tensors
        operator = operator_for(problem)
        if self._has_vendor:
            return reference_for(self._operands, operator.product(problem, tensors))
        on_host = operator.product_on_host(problem, tensors.on_host())
        return reference_for(self._operands, self._manager.upload(on_host))

    def _bind(self, choice: Choice) -> AbstractContextManager[Launch]:
        return choice.bind(self._trial.problem, self._operands.tensors)

    def _time(self, launch: Launch) -> float:
        with self._manager.results_unused():
            return self._stopwatch.sample(launch)
