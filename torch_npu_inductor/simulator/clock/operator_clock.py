"""The simulated time of ATen operators and Triton kernels. They share the kernels' L2."""

import functools
from collections.abc import Sequence

import torch

from torch_npu_inductor.simulator import runtime
from torch_npu_inductor.simulator.clock import attention_model, matmul_model, vector_model
from torch_npu_inductor.simulator.clock.launch import TaskTime, launch_on

Ranges = Sequence[tuple[int, int]]
"""The address and the bytes of all that a task reads or writes."""


def streaming_ns(
    device: int, ranges: Ranges, flops: float = 0, dtype: torch.dtype = torch.float16
) -> TaskTime:
    """A task known only by its traffic and the cube's `flops`, which are in `dtype`."""
    if not flops:
        return vector_ns(device, ranges, vector_model.elementwise([size for _, size in ranges]))
    chip = runtime.chip()
    fit = matmul_model.coefficients(chip)
    moved = sum(size for _, size in ranges)
    core_ns = moved / chip.cube_cores / fit.core_gb_s
    cube_rate = fit.cube_efficiency * chip.peak_fp16_tflops * 1e3
    work_ns = max(
        fit.transfers_ns(core_ns, fit.serving_ns(moved, _missed_bytes(device, ranges), chip)),
        flops * matmul_model.cube_slowdown(chip, dtype.itemsize) / cube_rate,
    )
    launch_ns = launch_on(chip).time_ns(chip.cube_cores, 0)
    return TaskTime(launch_ns + fit.latency_ns + work_ns, chip.cube_cores, 0)


def vector_ns(
    device: int, ranges: Ranges, job: vector_model.Job, kind: str = "elementwise"
) -> TaskTime:
    return _vector_ns(job, kind, _missed_bytes(device, ranges))


def matmul_ns(
    device: int, ranges: Ranges, matmul: matmul_model.Matmul, weights: Ranges = ()
) -> TaskTime:
    """`weights` are not among `ranges`, as they may bypass the L2."""
    through_l2 = ranges if matmul.bypasses else [*weights, *ranges]
    return _matmul_ns(matmul, _missed_bytes(device, through_l2))


def followed_ns(first: TaskTime, job: vector_model.Job, kind: str) -> TaskTime:
    """A task whose vector cores then do `job`, on what it has left in the L2."""
    alone = _vector_ns(job, kind, 0)
    time_ns = first + alone - launch_on(runtime.chip()).time_ns(0, alone.vector_cores)
    return TaskTime(time_ns, first.cube_cores, first.vector_cores)


def attention_ns(device: int, ranges: Ranges, work: attention_model.Attention) -> TaskTime:
    chip = runtime.chip()
    hbm_ns = matmul_model.coefficients(chip).misses_ns(_missed_bytes(device, ranges), chip)
    rates = attention_model.rates_on(chip)
    time_ns = attention_model.time_ns(work, hbm_ns, chip, rates, launch_on(chip))
    cores = int(attention_model.cores_for(work, chip))
    return TaskTime(time_ns, cores, 2 * cores)


@functools.lru_cache(maxsize=1024)
def _vector_ns(job: vector_model.Job, kind: str, missed_bytes: int) -> TaskTime:
    chip = runtime.chip()
    memory = matmul_model.coefficients(chip)
    overhead, rates = vector_model.overhead_of(kind, chip), vector_model.rates_on(chip)
    time_ns = vector_model.time_ns(
        job, overhead, missed_bytes, chip, rates, launch_on(chip), memory
    )
    return TaskTime(time_ns, 0, int(vector_model.cores_for(job, chip)))


@functools.lru_cache(maxsize=1024)
def _matmul_ns(matmul: matmul_model.Matmul, missed_bytes: int) -> TaskTime:
    return matmul_model.task_time(matmul, missed_bytes, runtime.chip())


def _missed_bytes(device: int, ranges: Ranges) -> int:
    return sum(runtime.load().npuSimL2Touch(device, address, size) for address, size in ranges)
