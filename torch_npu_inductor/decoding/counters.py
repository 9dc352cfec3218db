"""The lengths of a static cache's layers: csrc/decoding/advance_counters.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu_inductor import installation
from torch_npu_inductor.workbench.kernel import LoadedKernel, load_kernel
from torch_npu_inductor.workbench.own_kernels import OwnKernel, difference

SOURCE = installation.CSRC / "decoding" / "advance_counters.cpp"
_AT_ONCE = 40


def advance(counters: Sequence[Tensor], step: int) -> None:
    """Each is one int64."""
    if kernel := KERNEL.get(torch.int64, counters[0].device):
        return _launch(kernel, counters, step)
    for counter in counters:
        counter.add_(step)


def _launch(kernel: LoadedKernel, counters: Sequence[Tensor], step: int) -> None:
    for first in range(0, len(counters), _AT_ONCE):
        some = counters[first : first + _AT_ONCE]
        kernel[1](step, *some, *[None] * (_AT_ONCE - len(some)))


def _fault_of(kernel: LoadedKernel, _: torch.dtype, device: torch.device) -> str | None:
    before = torch.arange(_AT_ONCE + 2, device="cpu") << 29
    counters = before.to(device)
    _launch(kernel, counters.unbind(), 3)
    return difference(kernel, counters, before + 3, 0)


KERNEL = OwnKernel(
    "advance_counters",
    lambda _: load_kernel(SOURCE, "advance_counters", auto_sync=False),
    _fault_of,
)
