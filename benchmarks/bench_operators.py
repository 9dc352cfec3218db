"""int8 linear layers and the experts of real models, as the tuner tunes them, in simulated time.

The limit is the longer of the arithmetic at the cube's peak, and reading the inputs once at the
HBM's nominal rate. Each time is from a cold L2.
"""

import math
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from catlass_templates import Chip, DType, Problem
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.usual_problems import (
    GROUPED_MATMUL,
    GROUPED_MM,
    QUANT_MATMUL,
    dense_problem,
)

CHIPS = ("Ascend910B1", "Ascend950PR_9599")
CANDIDATES = 3


def cases() -> Iterator[tuple[str, int, Problem]]:
    """A name, a number of tokens, and their problem."""
    int8, bf16 = DType.INT8, DType.BFLOAT16
    for name, n, k, counts in (
        ("Llama-3-8B qkv", 6144, 4096, (1, 64, 1024, 8192)),
        ("Qwen2.5-7B down", 3584, 18944, (1, 1024)),
    ):
        for m in counts:
            yield f"{name}, int8", m, dense_problem(QUANT_MATMUL, m, n, k, int8, "NT")
    for name, n, k, experts, for_each_token, dtype, counts in (
        ("Qwen3-30B-A3B up", 1536, 2048, 128, 8, bf16, (1, 64, 8192)),
        ("Qwen3-30B-A3B up", 1536, 2048, 128, 8, int8, (1, 1024)),
        ("Mixtral-8x7B down", 4096, 14336, 8, 2, bf16, (1, 1024)),
    ):
        for tokens in counts:
            sizes = tokens * for_each_token, n, k
            problem = dense_problem(GROUPED_MATMUL, *sizes, dtype, "NT", experts)
            yield f"{name}, {dtype.value}", tokens, problem
    gradient = dense_problem(GROUPED_MATMUL, 1536, 2048, 8192 * 8, bf16, "TN", 128)
    yield "Qwen3-30B-A3B up, weight gradient", 8192, gradient
    in_torch = dense_problem(GROUPED_MM, 64 * 8, 1536, 2048, bf16, "NT", 128)
    yield "Qwen3-30B-A3B up, torch._grouped_mm", 64, in_torch


def limit_us(problem: Problem, chip: Chip) -> float:
    m, n, k, size = problem.m, problem.n, problem.k, problem.dtype.itemsize
    weights = 1
    if problem.grouped_along == "m":
        weights = sum(map(bool, typical_group_sizes(m, problem.batch)))
    arithmetic = m * n * k * size / (chip.peak_fp16_tflops * 1e6)
    return max(arithmetic, (m + weights * n) * k * size / (chip.hbm_gb_s * 1e3))


def measure(chip_name: str) -> None:
    """Needs a fresh process, since the simulator reads its chip once."""
    os.environ["NPU_INDUCTOR_SIM_CHIP"] = chip_name
    from torch_npu_inductor.device import DeviceManager
    from torch_npu_inductor.settings import Settings
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.tuning.offer import Offer
    from torch_npu_inductor.tuning.store.disk_cache import DiskCache
    from torch_npu_inductor.tuning.tuner import Tuner

    manager, ratios = DeviceManager("npu"), []
    tuner = Tuner(Settings(max_candidates=CANDIDATES), DiskCache(None), verify=False)
    print(f"{chip_name}, simulated µs")
    print(f"{'':<37}tokens     ours   vendor    limit  of limit  kernel")
    with control.timing_only():
        for name, tokens, problem in cases():
            result = tuner.tune(problem, manager.device, Offer(aten=False)).result
            ours, vendor = result.time_us, result.aten_time_us
            limit = limit_us(problem, manager.chip)
            ratios += [ours / vendor] * (problem.op != GROUPED_MM)
            times = f"{ours:9.1f}{vendor:9.1f}{limit:9.1f}{limit / ours:10.0%}"
            print(f"{name:<37}{tokens:>6}{times}  {result.kernel}", flush=True)
    mean = math.prod(ratios) ** (1 / len(ratios))
    print(f"Ours over the vendor's model: {mean:.2f} in the mean, {max(ratios):.2f} at worst\n")


if __name__ == "__main__":
    for soc in CHIPS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, soc).result()
