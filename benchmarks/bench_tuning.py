"""A dynamic graph against static tuning, and whether tuning slows down as shapes pile up."""

import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import torch
from torch._inductor import config, select_algorithm

import torch_npu_inductor
from catlass_templates import Problem
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.measure.stopwatch import median_time_us
from torch_npu_inductor.tuning.store.disk_cache import DiskCache
from torch_npu_inductor.tuning.tuner import Tuner

WEIGHTS = [(768, 768), (3072, 768), (1024, 4096)]  # n and k of a linear layer
ROWS = [1, 2, 7, 17, 33, 50, 65, 100, 129, 200, 300, 400, 513, 777, 1100, 1500, 2100, 3000, 4096]
manager = DeviceManager("npu")


def dynamic_against_static():
    """The graph is tuned with the default settings, and verified, at a hint of 8 rows."""
    torch_npu_inductor.enable()
    static = Tuner(Settings(), DiskCache(None), verify=False)
    print("A dynamic graph's simulated time over that of static tuning, for m =", *ROWS)
    ratios = []
    for n, k in WEIGHTS:
        torch._dynamo.reset()
        weight = torch.zeros(n, k, dtype=torch.float16, device="npu")
        linear = torch.compile(lambda x, w: x @ w.T, options={"max_autotune": True})
        row = []
        for m in 8, *ROWS:
            x = torch.zeros(m, k, dtype=torch.float16, device="npu")
            # Unbacked, so that m = 1 gets no graph of its own.
            torch._dynamo.decorators.mark_unbacked(x, 0, hint_override=8)
            linear(x, weight)
            with control.timing_only():
                dynamic_us = median_time_us(lambda x=x, w=weight, f=linear: f(x, w))
                tuned = static.tune(Problem.dense(m, n, k, layout="NT"), "npu").result
            row.append(dynamic_us / tuned.time_us)
        print(f"  n={n}, k={k}:", *(f"{ratio:.2f}" for ratio in row[1:]))
        ratios += row[1:]
    assert len(torch_npu_inductor.report()) == len(WEIGHTS), "A graph was compiled again."
    within = sum(ratio <= 1.1 for ratio in ratios)
    print(
        f"geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f} (target 1.1); "
        f"{within} of {len(ratios)} within it"
    )


def thousandth_against_hundredth():
    """Shapes of equal work, each stored in the cache and in a tuning file."""
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(max_candidates=2, tuning_file=Path(folder) / "tuning.json")
        tuner, seconds = Tuner(settings, DiskCache(Path(folder))), []
        for index in range(1050):
            problem = Problem.dense(33 + index % 10, 33 + index // 10 % 10, 33 + index // 100)
            started = time.process_time()
            tuner.tune(problem, manager.device)
            seconds.append(time.process_time() - started)
    early, late = median(seconds[50:150]), median(seconds[950:1050])
    print(
        f"Host CPU time around the 100th shape: {early * 1e3:.1f} ms; around the 1,000th: "
        f"{late * 1e3:.1f} ms, or {late / early:.2f} times as much (target 1)"
    )


if __name__ == "__main__":
    select_algorithm.PRINT_AUTOTUNE = False
    config.fx_graph_cache = config.autotune_local_cache = False
    dynamic_against_static()
    thousandth_against_hundredth()
