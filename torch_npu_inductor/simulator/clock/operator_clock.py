"""The simulated time of ATen operators and Triton kernels. They share the kernels' L2."""

import functools
from collections.abc import Sequence

import torch

from torch_npu_inductor.simulator import runtime
from torch_npu_inductor.simulator.clock import matmul_model, vector_work

Ranges = Sequence[tuple[int, int]]
"""The address and the bytes of all that a task reads or writes."""

# Assumed: the shortest kernels are published as taking 2 to 5 µs. No matmul's launch is less.
LAUNCH_NS = 3000.0


def streaming_ns(
    device: int,
    ranges: Ranges,
    flops: float = 0,
    dtype: torch.dtype = torch.float16,
    vector_elements: float = 0,
) -> float:
    """A launch, then the longest of the L2's traffic, HBM's, the cube's work and the vectors'.

    `flops` are the cube's, in `dtype`. `vector_elements` counts an element once for each pass.
    """
    chip = runtime.chip()
    fit = matmul_model.coefficients(chip)
    l2_rate = fit.l2_bytes_per_cycle * chip.cube_cores * chip.mhz / 1e3
    cube_rate = fit.cube_efficiency * chip.peak_fp16_tflops * 1e3
    vector_rate = vector_work.ELEMENTS_PER_CYCLE * chip.vector_cores * chip.mhz / 1e3
    return min(LAUNCH_NS, fit.launch_ns) + max(
        sum(size for _, size in ranges) / l2_rate,
        _missed_bytes(device, ranges) / (fit.hbm_efficiency * chip.hbm_gb_s),
        flops * matmul_model.cube_slowdown(chip, dtype.itemsize) / cube_rate,
        vector_elements / vector_rate,
    )


def matmul_ns(device: int, ranges: Ranges, matmul: matmul_model.Matmul) -> float:
    return _matmul_ns(matmul, _missed_bytes(device, ranges))


@functools.lru_cache(maxsize=1024)
def _matmul_ns(matmul: matmul_model.Matmul, missed_bytes: int) -> float:
    chip = runtime.chip()
    return float(matmul_model.time_ns(matmul, missed_bytes, chip, matmul_model.coefficients(chip)))


def _missed_bytes(device: int, ranges: Ranges) -> int:
    return sum(runtime.load().npuSimL2Touch(device, address, size) for address, size in ranges)
