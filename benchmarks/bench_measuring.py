"""What our measuring costs and how often it picks right, beside torch_npu's own `_bench`."""

import ctypes
import functools
import random
from statistics import geometric_mean

import torch
import torch_npu
from torch_npu._inductor.autotune_process import NPUDeviceBenchmarkMixin as TorchNpuMixin

import catlass_templates
from catlass_templates import Problem
from torch_npu_inductor import NPUDeviceBenchmarkMixin, toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.measure.race import race
from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch

SHAPES = [(64, 128, 256), (512, 1024, 2048), (2048, 2048, 3072), (4096, 4096, 4096)]
SHAPES += [(6912, 6912, 6912)]
TRIALS = 1000
NOISE = {"jitter": 0.05, "slow_share": 0.02, "slow_factor": 10}
manager = DeviceManager("npu")


def best_kernel(problem):
    config = catlass_templates.candidates(problem, manager.chip).fitting[0]
    kernel = toolchain.Kernel(config.source(problem, manager.chip), manager.chip)
    tensors = operator_for(problem).operands(problem, manager.device).tensors[:3]
    workspace = tensors[0].new_empty(kernel.workspace_bytes(*tensors), dtype=torch.uint8)
    return functools.partial(kernel, *tensors, workspace=workspace)


def cost(measure):
    """Microseconds reported, then all launches and device time spent, cache flushes included."""

    def spent():
        manager.synchronize()
        counters = control.counters(0)
        return sum(counters.launches.values()), counters.busy_us

    before = spent()
    time_us = measure() * 1e3
    return time_us, *(after - start for after, start in zip(spent(), before, strict=True))


def compare_cost():
    print("Measuring one kernel without noise (all times simulated); ours | torch_npu's")
    print(f"{'m×n×k':>16} {'reported µs':>17} {'launches':>13} {'device ms':>15}")
    ratios = []
    for shape in SHAPES:
        launch = best_kernel(Problem.dense(*shape))
        ours = cost(functools.partial(NPUDeviceBenchmarkMixin().do_bench, launch))
        theirs = cost(functools.partial(TorchNpuMixin()._bench, launch))
        ratios.append((theirs[1] / ours[1], theirs[2] / ours[2]))
        print(
            f"{'×'.join(map(str, shape)):>16} {ours[0]:7.1f} | {theirs[0]:7.1f} "
            f"{ours[1]:5} | {theirs[1]:5} {ours[2] / 1e3:6.1f} | {theirs[2] / 1e3:6.1f}"
        )
    launches, device_time = map(geometric_mean, zip(*ratios, strict=True))
    print(f"{launches:.1f} times fewer launches (target 25)")
    print(f"{device_time:.1f} times less simulated device time (target 5)")


def compare_picks():
    """The candidates are fills, whose true times are in proportion to their lengths."""
    buffer = torch.empty(128 << 20, dtype=torch.uint8, device=manager.device)
    # Straight through CANN's C interface: torch_npu's method needs millions of launches.
    memset = ctypes.CDLL("libascendcl.so").aclrtMemsetAsync
    address = ctypes.c_void_p(buffer.data_ptr())
    drained_stream = torch_npu._C._npu_getCurrentRawStream

    def fill(length):
        size = ctypes.c_size_t(int(length))
        return lambda: memset(address, size, 0, size, ctypes.c_void_p(drained_stream(0)))

    stopwatch = Stopwatch(manager)
    short, long = 32 << 20, 64 << 20
    short_us, long_us = stopwatch.sample(fill(short)), stopwatch.sample(fill(long))
    per_us = (long - short) / (long_us - short_us)
    candidates = [fill(short + per_us * short_us * 0.06 * place) for place in range(6)]
    true_us = {candidate: stopwatch.sample(candidate) for candidate in candidates}
    print(f"\nPicking among {', '.join(f'{t:.1f}' for t in true_us.values())} simulated µs")
    print(f"with {NOISE}, {TRIALS} trials")

    methods = {
        "ours": lambda field: race(field, stopwatch.sample).winner,
        "torch_npu's": lambda field: min(field, key=TorchNpuMixin()._bench),
    }
    for name, pick in methods.items():
        right, before = 0, control.counters(0)
        for seed in range(TRIALS):
            field = random.Random(seed).sample(candidates, len(candidates))
            with control.faults(**NOISE, seed=seed):
                right += true_us[pick(field)] <= 1.02 * min(true_us.values())
        launches = sum((control.counters(0) - before).launches.values()) / TRIALS
        target = " (target 99%)" * (name == "ours")
        print(f"{name:>12}: {right / TRIALS:.1%} within 2%{target}, {launches:.0f} launches a pick")


if __name__ == "__main__":
    with control.timing_only():
        compare_cost()
        compare_picks()
