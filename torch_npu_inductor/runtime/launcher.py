"""Loads a plan's kernels and launches them."""

import bisect
import dataclasses
import warnings
import weakref
from collections.abc import Callable

import torch

from catlass_templates import Chip, DType, chip_named
from catlass_templates.graph.fusion import first_matmul
from torch_npu_inductor import results, settings, toolchain
from torch_npu_inductor.compat import npu
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.ops import Tensors, operator_for
from torch_npu_inductor.runtime.build_failures import Unverified, warn_of_lost_winner
from torch_npu_inductor.runtime.plan import Binary, Plan
from torch_npu_inductor.toolchain import dispatch

Verify = Callable[[int, Binary], None]

_kernels: weakref.WeakValueDictionary[tuple[Binary, Chip], toolchain.Kernel] = (
    weakref.WeakValueDictionary()
)
_launches: weakref.WeakValueDictionary[object, dispatch.Launches] = weakref.WeakValueDictionary()


class Launcher:
    """Runs a plan, given its tensors in the order of a launch, but the first as `out=`.

    Kernels were picked for one size, so they check the operands on every call. `place` is that of
    the matmul in `report()`. `verify` gets a route's m and kernel if the binary that the plan names
    is gone and another is built; it raises `Unverified`.
    """

    def __init__(self, plan: Plan, place: int, verify: Verify | None = None) -> None:
        self._problem, self._operator, self._place = plan.problem, operator_for(plan.problem), place
        self._largest_m = [m for m, _ in plan.routes[:-1]]
        self._has_fallen_back = False
        chip = chip_named(plan.chip)
        self._kernels = [
            self._load(m, each, chip, verify) if each else None for m, each in plan.routes
        ]
        self._is_float32 = first_matmul(plan.problem).dtype is DType.FLOAT32
        # A model's layers repeat their plans, and each size of a dynamic m has its own launch.
        alike = plan.problem, *self._largest_m, *self._kernels
        self._launches = _launches.get(alike) or dispatch.new_launches()
        if self._launches:
            _launches[alike] = self._launches

    def __call__(self, *inputs: torch.Tensor, out: torch.Tensor) -> None:
        hf32, launches = self._is_float32 and npu.matmul_settings.allow_hf32, self._launches
        if launches and launches(hf32, out, *inputs):
            return
        tensors = Tensors.of(self._problem, (out, *inputs))
        if kernel := self.kernel_for(tensors.a.shape[-2]):
            try:
                given = tensors.for_kernel(self._problem)
                return kernel.run_first(launches, (hf32, out, *inputs), *given)
            except toolchain.KernelRefused as refusal:
                if out.numel():
                    self.note(refusal)
        with dispatch.vendor_only():
            self._operator.compute(self._problem, tensors)

    def kernel_for(self, m: int) -> toolchain.Kernel | None:
        return self._kernels[bisect.bisect_left(self._largest_m, m)]

    def _load(
        self, m: int, binary: Binary, chip: Chip, verify: Verify | None
    ) -> toolchain.Kernel | None:
        try:
            library = toolchain.kept_binary(binary.key)
            if library is None:
                rebuilt = Binary(binary.source, toolchain.binary_key(binary.source, chip))
                if rebuilt != binary:
                    (verify or _refuse)(m, rebuilt)
                binary, library = rebuilt, toolchain.kept_binary(rebuilt.key)
            kernel = _kernels.get((binary, chip))
            if kernel is None:
                kernel = _kernels[binary, chip] = toolchain.Kernel(binary.source, chip, library)
        except (CompileError, SetupError, Unverified, toolchain.LaunchError) as error:
            if settings.current().mode == "strict":
                raise
            warn_of_lost_winner(error)
            self._report_vendor(f"its winner cannot be built or loaded here: {error}")
            return None
        return kernel

    def note(self, refusal: toolchain.KernelRefused) -> None:
        """Warns, and tells `report()`, the first time."""
        if self._has_fallen_back:
            return
        self._has_fallen_back = True
        reason = f"{refusal.name} won, but ATen runs the calls that it refuses: {refusal.reason}"
        warnings.warn(reason, stacklevel=3)
        self._report_vendor(reason)

    def _report_vendor(self, reason: str) -> None:
        tuned = results.report()[self._place]
        on_vendor = dataclasses.replace(
            tuned,
            backend="aten",
            kernel=self._operator.vendor_name,
            time_us=tuned.aten_time_us,
            epilogue=(),
            reason=reason,
        )
        results.amend(self._place, on_vendor)


def _refuse(m: int, binary: Binary) -> None:
    raise Unverified(f"{binary.source.name} now builds to another binary than was verified.")
