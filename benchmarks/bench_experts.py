"""Qwen3-30B-A3B's 8-bit experts as vllm-ascend calls them, in eager mode, from a cold L2.

That is one call for the gate, up, SwiGLU and quantising, and one for the down projection. With
several ranks, a rank has its share of the experts and of the rows, but room for all the rows. The
floor is what one very long plain matmul takes for as many bytes of weights.
The times are simulated, and the device computes no values.

    python benchmarks/bench_experts.py [--chip SOC] [--dtype w8a8] [--tokens 1 8] [--ranks 8]
"""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

from bench_layers import (
    CANDIDATES,
    CHIPS,
    EXPERT_HIDDEN,
    EXPERT_WIDTH,
    EXPERTS,
    EXPERTS_A_TOKEN,
    LONG_MATMUL,
    TOKENS,
)

from catlass_templates.grouped_sizes import typical_group_sizes


def experts(dtype: str, rows: int, sizes: tuple[int, ...]) -> Callable[[], Any]:
    import torch
    import torch_npu

    from torch_npu_inductor.device.formats import in_fractals

    def empty(kind: torch.dtype, *shape: int) -> Any:
        return torch.empty(*shape, dtype=kind, device="npu")

    def weight(k: int, n: int, scale: torch.dtype) -> tuple[list[Any], list[Any]]:
        scales = empty(torch.uint8, groups, k // 64, n, 2) if is_mx else empty(scale, groups, n)
        return [in_fractals(empty(element, groups, k, n))], [scales]

    is_mx, groups, counts = dtype == "mxfp8", len(sizes), torch.tensor(sizes).npu()
    element, ends = torch.float8_e4m3fn if is_mx else torch.int8, counts.cumsum(0)
    x, first, second = empty(element, rows, EXPERT_HIDDEN), {}, {}
    tokens = empty(torch.float32, rows)
    if is_mx:
        tokens, powers = empty(torch.uint8, rows, EXPERT_HIDDEN // 64, 2), torch_npu.float8_e8m0fnu
        first = {"dequant_mode": 2, "quant_mode": 2, "quant_dtype": element}
        first |= {"weight_scale_dtype": powers, "x_scale_dtype": powers}
        second = {"scale_dtype": powers, "per_token_scale_dtype": powers}
    second |= {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    gate_up = weight(EXPERT_HIDDEN, 2 * EXPERT_WIDTH, torch.float32)
    down, of_down = weight(EXPERT_WIDTH, EXPERT_HIDDEN, torch.bfloat16)

    def step() -> Any:
        y, of_y = torch_npu.npu_grouped_matmul_swiglu_quant_v2(x, *gate_up, tokens, ends, **first)
        return torch_npu.npu_grouped_matmul(
            [y], down, scale=of_down, per_token_scale=[of_y], output_dtype=torch.bfloat16, **second
        )

    return step


def measure(chip_name: str, asked: argparse.Namespace) -> None:
    """Needs a fresh process, since the simulator reads its chip once."""
    os.environ["NPU_INDUCTOR_SIM_CHIP"] = chip_name
    import torch_npu_inductor
    from torch_npu_inductor.device import DeviceManager
    from torch_npu_inductor.eager import winners
    from torch_npu_inductor.settings import Settings
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch
    from torch_npu_inductor.tuning.tuner import Tuner

    manager = DeviceManager("npu")
    stopwatch = Stopwatch(manager)

    def timed(step: Callable[[], Any]) -> float:
        step()
        return stopwatch.sample(step)

    def row(dtype: str, ranks: int, tokens: int) -> None:
        rows = tokens * EXPERTS_A_TOKEN
        sizes = typical_group_sizes(max(rows // ranks, 1), EXPERTS // ranks)
        theirs = timed(step := experts(dtype, rows, sizes))
        torch_npu_inductor.enable(eager=True)
        first = len(torch_npu_inductor.report())
        with mock.patch.object(winners, "share_of_rows", return_value=1 / ranks):  # As in vLLM.
            ours = timed(step)
        torch_npu_inductor.disable()
        floor = 3 * EXPERT_HIDDEN * EXPERT_WIDTH * sum(map(bool, sizes)) / bytes_a_us
        times = f"{ours:9.1f}{theirs:10.1f}{floor:9.1f}{ours / floor:9.2f}{ours / theirs:9.2f}"
        print(f"{dtype:<6}{ranks:6}{tokens:7}{times}", flush=True)
        for result in torch_npu_inductor.report()[first:] if asked.kernels else ():
            print(f"    {result.time_us:9.1f}  {result.m}x{result.n}x{result.k}: {result.kernel}")

    # With no values to verify kernels on, no winner may be kept for later runs.
    tuner = Tuner(Settings(max_candidates=CANDIDATES), verify=False)
    with mock.patch.object(Tuner, "as_switched", return_value=tuner), control.timing_only():
        long_us = tuner.tune(LONG_MATMUL, manager.device).result.time_us
        bytes_a_us = 2 * LONG_MATMUL.n * LONG_MATMUL.k / long_us
        print(f"{chip_name}, simulated µs")
        print("       ranks tokens     ours torch_npu    floor  ÷ floor ÷ theirs")
        for dtype, ranks, tokens in itertools.product(asked.dtype, asked.ranks, asked.tokens):
            if dtype != "mxfp8" or "950" in chip_name:
                row(dtype, ranks, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", nargs="+", default=CHIPS)
    parser.add_argument("--dtype", nargs="+", default=["w8a8", "mxfp8"], choices=["w8a8", "mxfp8"])
    parser.add_argument("--tokens", nargs="+", default=TOKENS, type=int)
    parser.add_argument("--ranks", nargs="+", default=[1], type=int)
    parser.add_argument("--kernels", action="store_true", help="list each row's kernels")
    arguments = parser.parse_args()
    for soc in arguments.chip:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, soc, arguments).result()
