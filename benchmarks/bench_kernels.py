"""The kernels' simulated times on real models' matmuls, against the chip's limits and the vendor.

    python benchmarks/bench_kernels.py [--vendor CSV] [--every N] [--candidates N] [--picture PNG]

The CSV has the columns source, dtype, m, n, k and time_us. Without it that comparison is skipped.
"""

import argparse
import csv
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

import torch
from linear_layers import Layer, layers
from matplotlib.figure import Figure

from catlass_templates import Chip, DType, KernelConfig, Problem, candidates, chip_named
from catlass_templates.operands import is_transposed
from torch_npu_inductor import installation
from torch_npu_inductor.files.outputs import check_outputs
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.simulator import ascendc, control, runtime
from torch_npu_inductor.simulator.clock import matmul_model
from torch_npu_inductor.simulator.clock.launch import GAP_NS
from torch_npu_inductor.toolchain import Kernel

# Each chip, and the share of its cube's peak that is wanted.
TARGETS = {chip_named("Ascend910B2"): 0.90, chip_named("Ascend950PR_9589"): 0.97}
VENDOR_SOURCE, VENDOR_CHIP, ROTATED_WEIGHTS = "aiconfigurator-npu", chip_named("Ascend910B2"), 6

loaded = functools.cache(Kernel)
Prepare = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def cold(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    runtime.load().npuSimL2Clear(0)


def rotating(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """L2 as one round leaves it when six copies of the weight take turns with one activation."""
    cold(out, a, b)
    for weight in [b, *(torch.empty_like(b) for _ in range(ROTATED_WEIGHTS - 1))]:
        for tensor in (weight, a, out):
            runtime.load().npuSimL2Touch(0, tensor.data_ptr(), tensor.nbytes)


def in_a_model(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """The activation was just written."""
    cold(out, a, b)
    runtime.load().npuSimL2Touch(0, a.data_ptr(), a.nbytes)


def times_us(problem: Problem, chip: Chip, count: int, prepare: Prepare = cold) -> dict[str, float]:
    """Of the first `count` candidates."""
    configs = candidates(problem, chip).fitting[:count]
    return times_of_us(configs, problem, chip, prepare)


def times_of_us(
    configs: Sequence[KernelConfig], problem: Problem, chip: Chip, prepare: Prepare = cold
) -> dict[str, float]:
    """Nothing is computed, so the operands take no memory."""
    with control.timing_only():
        tensors = operator_for(problem).operands(problem, torch.device("npu", 0)).tensors
    *operands, extras = tensors
    times = {}
    for config in configs:
        kernel = loaded(config.source(problem, chip), chip)
        size = kernel.workspace_bytes(*operands, extras=extras)
        workspace = torch.empty(size, dtype=torch.uint8, device="npu")
        with ascendc.simulate(timing_only=True, chip=chip) as runs:
            prepare(*operands[:3])
            kernel(*operands, workspace=workspace, extras=extras)
        times[config.name] = (sum(run.duration_ns + GAP_NS for run in runs) - GAP_NS) / 1e3
    return times


def flop(problem: Problem) -> int:
    return 2 * problem.m * problem.n * problem.k


def traffic(problem: Problem) -> int:
    return 2 * (problem.m * problem.k + problem.k * problem.n + problem.m * problem.n)


def bytes_per_us(chip: Chip) -> float:
    """What the clock allows a read that bypasses the L2."""
    return chip.hbm_gb_s * 1e3 * matmul_model.built_in(chip).hbm_efficiency


def summary(shares: Sequence[float]) -> str:
    mean = geometric_mean(shares)
    return f"{mean:.1%} in the geometric mean of {len(shares)}, {min(shares):.1%} at worst"


def report_limits(chip: Chip, best_us: dict[Layer, float]) -> None:
    results = [(layer.problem, time) for layer, time in best_us.items()]
    large = [
        (p, flop(p) / time / 1e6 / chip.peak_fp16_tflops)
        for p, time in results
        if min(p.m, p.n, p.k) >= 3584
    ]
    shares = [share for _, share in large]
    transposed = [share for p, share in large if is_transposed(p.a, p.k)]
    decode = [
        traffic(p) / time / bytes_per_us(chip)
        for p, time in results
        if p.m <= 16 and 2 * p.n * p.k > 16e6
    ]
    print(f"{chip.name}, simulated, cold L2, launch included:")
    print(f"  all sizes 3,584 or more: of the cube's peak, {summary(shares)}", end="")
    print(f" (target {TARGETS[chip]:.0%})")
    print(f"  those with a transposed a: {summary(transposed)} (target 90%)")
    print(f"  m up to 16, weights over 16 MB: of HBM's rate, {summary(decode)} (target 90%)")


def draw_rooflines(results: dict[Chip, dict[Layer, float]], path: Path) -> None:
    figure = Figure(figsize=(12, 5), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (chip, best_us) in zip(panels, results.items(), strict=True):
        rate, peak = bytes_per_us(chip) / 1e6, chip.peak_fp16_tflops
        axes.loglog([0.7, peak / rate, 5000], [0.7 * rate, peak, peak], "k", linewidth=1)
        for index, model in enumerate(dict.fromkeys(layer.model for layer in best_us)):
            for backward, marker in ((False, "o"), (True, "x")):
                points = [
                    (flop(layer.problem) / traffic(layer.problem), flop(layer.problem) / time / 1e6)
                    for layer, time in best_us.items()
                    if (layer.model, layer.backward) == (model, backward)
                ]
                label = None if backward else model
                style = {"color": f"C{index}", "marker": marker, "s": 18, "alpha": 0.8}
                axes.scatter(*zip(*points, strict=True), label=label, **style)
        axes.set(title=f"{chip.name} (simulated)", xlabel="FLOP per byte of operands and output")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("simulated TFLOP/s, bfloat16")
    panels[0].legend(title="● forward   × backward", loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}.")


def report_vendor(path: Path, every: int, count: int) -> None:
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["dtype"] == "bf16"]
    pairs = []
    for row in [row for row in rows if row["source"] == VENDOR_SOURCE][::every]:
        problem = Problem.dense(int(row["m"]), int(row["n"]), int(row["k"]), DType.BFLOAT16, "NT")
        ours = min(times_us(problem, VENDOR_CHIP, count, rotating).values())
        pairs.append((ours, float(row["time_us"])))
    print(f"Our simulated time on {VENDOR_CHIP.name} over the vendor's measured time (an estimate")
    print("set against a measurement; targets: at most 1, and nine in ten within 1.15):")
    # The measurements hold a few microseconds of method that a simulated launch does not.
    for label, least_us in (("all", 0), ("those measured at 50 µs or more", 50)):
        ratios = [ours / theirs for ours, theirs in pairs if theirs >= least_us]
        within = sum(ratio <= 1.15 for ratio in ratios) / len(ratios)
        mean = geometric_mean(ratios)
        print(f"  {label}: {mean:.3f} in the geometric mean of {len(ratios)}, {within:.1%} within")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vendor", type=Path, help="measured times of the vendor's library")
    parser.add_argument("--every", type=int, default=1, help="take every N-th row of the CSV")
    parser.add_argument("--candidates", type=int, default=6, help="configs run for each shape")
    parser.add_argument("--picture", type=Path, default=Path("build/roofline.png"))
    options = parser.parse_args()
    check_outputs([options.picture], [options.vendor])
    if not installation.is_simulated():
        print("These figures are of the simulator's clock. Set NPU_INDUCTOR_SIMULATOR=on.")
        return
    results = {}
    for chip in TARGETS:
        results[chip] = {
            layer: min(times_us(layer.problem, chip, options.candidates).values())
            for layer in layers()
        }
        report_limits(chip, results[chip])
    draw_rooflines(results, options.picture)
    if options.vendor:
        report_vendor(options.vendor, options.every, options.candidates)
    else:
        print("No --vendor CSV was given, so the comparison with the vendor's library is skipped.")


if __name__ == "__main__":
    main()
