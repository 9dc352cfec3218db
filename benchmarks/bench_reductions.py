"""A compiled `logsumexp(x @ w, -1)` beside the plain matmul: simulated time, and memory."""

from unittest import mock

import torch
import torch_npu  # noqa: F401

import torch_npu_inductor
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.tuner import Tuner

M, N, K = 4096, 32768, 4096


def measured(function, *operands):
    """Its tuning's result, and the bytes that a call allocates at its peak."""
    compiled = torch.compile(function)
    compiled(*operands)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    compiled(*operands)
    return torch_npu_inductor.report()[-1], torch.npu.max_memory_allocated() - before


def main():
    torch_npu_inductor.enable()
    # With no values to verify kernels on, no winner and no graph may be kept for later runs.
    config.fx_graph_cache = False
    tuner = Tuner(Settings(), verify=False)
    with mock.patch.object(Tuner, "as_switched", return_value=tuner), control.timing_only():
        x, w = (
            torch.empty(shape, dtype=torch.bfloat16, device="npu") for shape in ((M, K), (K, N))
        )
        plain, _ = measured(lambda x, w: x @ w, x, w)
        fused, allocated = measured(lambda x, w: torch.logsumexp(x @ w, -1), x, w)
    unfused = min(each.time_us for each in fused.candidates if each.unfused and each.time_us)
    print(f"bfloat16 {M}x{N}x{K}, in simulated µs")
    print(f"plain matmul      {plain.time_us:8.1f}  {plain.kernel}")
    print(f"logsumexp apart   {unfused:8.1f}")
    print(f"logsumexp fused   {fused.time_us:8.1f}  {fused.kernel}")
    print(f"×{fused.time_us / plain.time_us:.3f} of the plain matmul (target 1.08)")
    print(f"It allocates {allocated / (2 * M * N):.2%} of the product (target 2%)")


if __name__ == "__main__":
    main()
