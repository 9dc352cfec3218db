"""Our own kernels that are no matmuls. Each is checked against torch before it is used."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torch_npu_inductor import settings
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.runtime.build_failures import Unverified, warn_of_lost_winner
from torch_npu_inductor.workbench.kernel import LoadedKernel


@dataclass(eq=False)
class OwnKernel:
    """`fault_of` runs it on a sample, and says what is wrong with the result, if anything."""

    name: str
    load: Callable[[torch.dtype], LoadedKernel]
    fault_of: Callable[[LoadedKernel, torch.dtype, torch.device], str | None]
    _loaded: dict[object, LoadedKernel | None] = field(default_factory=dict)

    def get(self, dtype: torch.dtype, device: torch.device) -> LoadedKernel | None:
        """It is checked once, except in the mode that checks no kernel, and never in a capture."""
        checks = settings.current().mode != "predict"
        key = dtype, device, checks
        if key not in self._loaded and not (checks and DeviceManager(device).is_capturing()):
            try:
                with torch.accelerator.device_index(device.index):
                    kernel = self.load(dtype)
                with DeviceManager(device).results_needed():
                    if checks and (fault := self.fault_of(kernel, dtype, device)):
                        raise Unverified(fault)
                self._loaded[key] = kernel
            except (CompileError, SetupError, Unverified) as error:
                warn_of_lost_winner(error)
                self._loaded[key] = None
        return self._loaded.get(key)


def difference(
    kernel: LoadedKernel, got: torch.Tensor, expected: torch.Tensor, atol: float
) -> str | None:
    """Beyond `atol` and one rounding to the dtype that the kernel wrote."""
    rtol = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    wrong = int((~got.cpu().double().isclose(expected.double(), rtol, atol)).sum())
    return (
        f"{wrong} of the {got.numel()} outputs of {kernel.name} differ from torch's."
        if wrong
        else None
    )
