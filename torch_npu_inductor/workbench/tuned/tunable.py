"""One call of a user's kernel, as the tuner sees it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.ops.operands import dtype_name
from torch_npu_inductor.results import Candidate, Source, TuningResult
from torch_npu_inductor.runtime.build_failures import Unverified
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.toolchain import dispatch
from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements, Policy
from torch_npu_inductor.tuning.offer import Offer, Untuned
from torch_npu_inductor.tuning.store.coverage import USERS_KERNELS
from torch_npu_inductor.tuning.store.kernel_call import KernelCall
from torch_npu_inductor.tuning.store.tuning_file import TuningFile
from torch_npu_inductor.tuning.tunable import LOADED_AT_ONCE, Tunable
from torch_npu_inductor.workbench.parameters import Signature
from torch_npu_inductor.workbench.source import BadKernel, plain_name
from torch_npu_inductor.workbench.tuned import copies
from torch_npu_inductor.workbench.tuned.bench import BEFORE, EXPECTED, CallTrial
from torch_npu_inductor.workbench.tuned.checks import Tolerance
from torch_npu_inductor.workbench.tuned.configs import ConfigChoice


class NoConfig(Error, RuntimeError):
    """Every config of a kernel was rejected. Nothing was launched on the caller's tensors."""

    def __init__(self, what: str, reasons: Mapping[str, str]) -> None:
        super().__init__(what, dict(reasons))

    def __str__(self) -> str:
        what, reasons = self.args
        listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        fix = "Correct the kernel or its reference, or allow for rounding with rtol or atol."
        return f"Every config was rejected for {what}. {fix}{listed}"


@dataclass
class Space:
    """What `autotune` was told. `key`, `outputs` and `scratch` are positions of parameters."""

    file: str
    signature: Signature
    configs: dict[str, ConfigChoice]
    key: Sequence[int]
    outputs: set[int]
    scratch: set[int]
    reference: Callable[..., object] | None
    tolerance: Tolerance
    rejected: dict[str, str] = field(default_factory=dict)
    """For any problem so far. None of them runs untuned."""

    def problem_of(self, arguments: Sequence[Any]) -> KernelCall:
        parameters = self.signature.parameters
        pairs = zip(arguments, parameters, strict=True)
        tensors = tuple(_described(value) for value, each in pairs if each.is_pointer)
        values = (copies.plain(arguments[place], parameters[place]) for place in self.key)
        texts = (value.hex() if isinstance(value, bytes) else value for value in values)
        key = (f"{parameters[n].name}={text}" for n, text in zip(self.key, texts, strict=True))
        return KernelCall(self.file, self.signature.kernel, tensors, tuple(key))


def _described(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    strides = "" if tensor.is_contiguous() else f" strides {list(tensor.stride())}"
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{strides}"


class TunableKernel(Tunable):
    """Close it to remove the copies of the call's values."""

    offered = ("ascendc",)
    policy = Policy(frozenset(offered))
    has_users_kernels = True
    unless_tuned = "runs its first config"
    how_to_tune = "Run the program once on this chip with NPU_INDUCTOR_MODE=tune and that file."

    def __init__(
        self, space: Space, arguments: Sequence[Any], manager: DeviceManager, offer: Offer
    ) -> None:
        self.problem, self.manager, self.offer = space.problem_of(arguments), manager, offer
        self._space, self._arguments = space, arguments
        self.fallback = first = next(iter(space.configs.values()))
        self.version = first.version
        self._folders = contextlib.ExitStack()

    def close(self) -> None:
        self._folders.close()

    def baseline(self) -> list[Choice]:
        return []

    def batches(
        self, settings: Settings, times_us: Mapping[str, float | None]
    ) -> Iterator[Sequence[Choice]]:
        configs = list(self._space.configs.values())
        for start in range(0, len(configs), LOADED_AT_ONCE):
            yield configs[start : start + LOADED_AT_ONCE]

    def trial(self) -> CallTrial:
        if self.manager.is_capturing():
            raise Unverified("cannot be checked while a graph is captured", is_lasting=False)
        space = self._space
        with self.manager.guard(), self.manager.results_needed(), dispatch.vendor_only():
            layout, before = copies.downloaded(space.signature, self._arguments, space.outputs)
            expected = self._by_reference(layout, before)
        try:
            folder = Path(self._folders.enter_context(tempfile.TemporaryDirectory()))
            copies.save(before, folder / BEFORE)
            if expected is not None:
                copies.save(expected, folder / EXPECTED)
        except OSError as error:
            raise SetupError(
                f"The tensors of {self.problem.kernel} cannot be saved for its tuning worker: "
                f"{error.strerror}. Set TMPDIR to a folder with room for them."
            ) from None
        return CallTrial(
            self.problem,
            folder=folder,
            layout=layout,
            compared=tuple(number for number in layout.written if number not in space.scratch),
            tolerance=space.tolerance,
            configs=None if space.reference else list(space.configs.values()),
        )

    def _by_reference(self, layout: copies.Layout, before: copies.Regions) -> copies.Regions | None:
        if self._space.reference is None:
            return None
        on_device = copies.Copies(layout, before, self.manager.device)
        pairs = zip(on_device.arguments, self._arguments, strict=True)
        arguments = [copy if isinstance(given, Tensor) else given for copy, given in pairs]
        returned, after = self._space.reference(*arguments), on_device.download()
        is_new = isinstance(returned, Tensor) and all(returned is not x for x in arguments)
        if is_new and all(map(torch.equal, before, after)):
            raise BadKernel(
                f"The reference of {self.problem.kernel} returned a tensor, and wrote to none of "
                "its arguments. Have it write as the kernel does, as in y.copy_(...)."
            )
        return after

    def concluded(self, measurements: Measurements) -> Measurements:
        self._space.rejected |= measurements.rejected
        if not measurements.times_us:
            raise NoConfig(self.problem.label, measurements.rejected)
        return measurements

    def winner(self, measurements: Measurements) -> str:
        self._space.rejected |= (
            {} if self.has_changed_since(measurements) else measurements.rejected
        )
        return measurements.kernel

    def rebuilt(self, name: str, fields: ChoiceFields) -> ConfigChoice | None:
        return self._space.configs.get(name)

    def has_changed_since(self, measurements: Measurements) -> bool:
        return all(each.template != self.version for each in measurements.choices.values())

    def discredit(self, name: str) -> None:
        self._space.rejected[name] = "it had won, and no longer passes its check"

    def predicted(self) -> NoReturn:
        raise Untuned("predict mode measures nothing, and a user's kernel has no cost model")

    def could_be_in(self, file: TuningFile, sizes_of_m: Sequence[int]) -> bool:
        return USERS_KERNELS in file.covers.operators

    def result(self, measurements: Measurements, winner: str, source: Source) -> TuningResult:
        times_us, rejected = measurements.times_us, measurements.rejected
        candidates = tuple(
            Candidate(
                x, "ascendc", times_us.get(x), measurements.launches.get(x, 0), rejected.get(x)
            )
            for x in dict.fromkeys([*measurements.launches, *times_us, *rejected])
        )
        tensors = [each for each in self._arguments if isinstance(each, Tensor)]
        shapes = dict.fromkeys("×".join(map(str, each.shape)) or "()" for each in tensors)
        return TuningResult(
            *(plain_name(self.problem.kernel), 0, 0, 0, 1),
            dtype=dtype_name(tensors[0].dtype) if tensors else "",
            backend="ascendc",
            kernel=winner,
            simulated=self.manager.simulated,
            time_us=times_us.get(winner),
            source=source,
            candidates=candidates,
            arguments=", ".join([*shapes, *self.problem.key]),
        )
