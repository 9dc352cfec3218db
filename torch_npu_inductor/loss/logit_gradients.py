"""The gradient of a chunk of logits: csrc/loss/logit_gradients.cpp, which has the formula."""

from typing import NamedTuple

import torch
from torch import Tensor

from catlass_templates import DType
from torch_npu_inductor import installation
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops.operands import dtype_name
from torch_npu_inductor.workbench.kernel import LoadedKernel, load_kernel
from torch_npu_inductor.workbench.own_kernels import OwnKernel, difference

SOURCE = installation.CSRC / "loss" / "logit_gradients.cpp"
LOWEST_LOG = -200.0  # Its exponential is 0 in float32.


class Tokens(NamedTuple):
    """Each has one value for each row of the logits."""

    targets: Tensor
    factors: Tensor | None
    shifts: Tensor
    bases: Tensor
    slopes: Tensor | None
    at_targets: Tensor


def write(out: Tensor, logits: Tensor, tokens: Tokens, first_class: int, cap_scale: float) -> None:
    """`out` may be `logits`."""
    if kernel := KERNEL.get(out.dtype, out.device):
        launch(kernel, out, logits, tokens, first_class, cap_scale)
    else:
        out.copy_(in_torch(logits, tokens, first_class, cap_scale))


def load(dtype: torch.dtype) -> LoadedKernel:
    name = f"logit_gradients<{DType(dtype_name(dtype)).cpp_name}>"
    return load_kernel(SOURCE, name, strided=["out", "logits"], auto_sync=False)


def launch(
    kernel: LoadedKernel,
    out: Tensor,
    logits: Tensor,
    tokens: Tokens,
    first_class: int,
    cap_scale: float,
) -> None:
    blocks = min(DeviceManager(out.device).chip.vector_cores, len(out))
    layout = *out.shape, out.stride(0), logits.stride(0)
    kernel[blocks](out, logits, *tokens, *layout, first_class, cap_scale)


def in_torch(logits: Tensor, tokens: Tokens, first_class: int, cap_scale: float) -> Tensor:
    capped = (logits.float() * cap_scale).tanh() if cap_scale else logits.float()
    scores = capped if tokens.factors is None else capped * tokens.factors[:, None]
    shifted, weights = scores - tokens.shifts[:, None], tokens.bases[:, None]
    if tokens.slopes is not None:
        weights = weights + tokens.slopes[:, None] * shifted.clamp(min=LOWEST_LOG)
    classes = torch.arange(first_class, first_class + logits.shape[1], device=logits.device)
    is_target = classes == tokens.targets[:, None]
    gradients = torch.where(is_target, tokens.at_targets[:, None], shifted.exp() * weights)
    return gradients * (1 - capped * capped) * cap_scale if cap_scale else gradients


def fault_of(kernel: LoadedKernel, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compares it with torch on a sample, with and without all that is optional."""
    rows, columns, generator = 9, 6200, torch.Generator("cpu").manual_seed(0)
    logits, *values = (
        torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
        for shape in ((rows, columns), *[(rows,)] * 5)
    )
    logits, whole = logits.to(dtype), Tokens(torch.arange(rows, device="cpu") * 777, *values)
    for tokens, cap_scale in (whole, 0.5), (whole._replace(factors=None, slopes=None), 0.0):
        out = torch.full_like(logits, torch.nan).to(device)
        on_device = Tokens._make(x if x is None else x.to(device) for x in tokens)
        launch(kernel, out, logits.to(device), on_device, 20, cap_scale)
        if fault := difference(kernel, out, in_torch(logits, tokens, 20, cap_scale), 1e-5):
            return fault
    return None


KERNEL = OwnKernel("logit_gradients", load, fault_of)
