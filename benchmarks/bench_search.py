"""How close the cost model and the search come to exhaustive tuning, and what they cost."""

import argparse
import contextlib
import functools
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, mean, median

from model_matmuls import HELD_OUT, MOST_PRODUCTS_IN_FULL, int8_and_grouped, sample, with_epilogues
from sweeps import Timer, add_options, for_each_chip, timing_only

from catlass_templates import Problem, candidates
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.choices import CatlassChoice, VendorChoice
from torch_npu_inductor.tuning.search import USUAL_CANDIDATES
from torch_npu_inductor.tuning.store.disk_cache import DiskCache
from torch_npu_inductor.tuning.tuner import Tuner

SHAPES, FULL_SHAPES = 200, 400
OTHER_SHAPES = 16
RATE_ERROR = 0.25
COUNTED_SHAPES = [(128, 768, 768), (1, 4096, 4096), (512, 3072, 768), (16, 14336, 4096)]
# torch_npu needs fewer launches for these, but the simulator needs minutes for them.
FULL_COUNTED_SHAPES = [(2048, 4096, 4096), (4096, 14336, 4096)]


def judged(sweep, times):
    """For each limit on candidates, the best time over the pick's, and how many were measured."""
    best = min(times.values())
    found = [sweep.searched(limit) for limit in (USUAL_CANDIDATES, None)]
    unmeasured = best / sweep.time_us(sweep.configs[0]), 0
    return [unmeasured, *((best / min(each), len(each)) for each in found)]


def compare(timer, problems, rate_error=0.0):
    """The rows for the chip as it is, and for one whose rates are off, differently for each."""
    rows, rows_if_off = [], []
    for seed, problem in enumerate(problems):
        with timer.sweep(problem) as sweep:
            times = sweep.contenders()
            rows.append(judged(sweep, times))
        if rate_error:
            # No config can gain more than the rates do.
            floors = {c: t * (1 - rate_error) for c, t in (sweep.floors_us() | times).items()}
            with timer.sweep(problem, rate_error, seed) as sweep:
                rows_if_off.append(judged(sweep, sweep.contenders(floors)))
    return rows, rows_if_off


def table(title, rows, targets=()):
    labels = "none measured", f"at most {USUAL_CANDIDATES}", "default"
    lines = [f"  {title}"]
    for index, (label, row) in enumerate(zip(labels, zip(*rows, strict=True), strict=True)):
        shares, counts = zip(*row, strict=True)
        target = f" (target {targets[index]})" if targets and targets[index] else ""
        lines.append(
            f"    {label:14} mean {geometric_mean(shares):7.2%}, worst {min(shares):6.1%}, "
            f"{mean(counts):4.1f} measured, at most {max(counts):2}{target}"
        )
    return lines


def compare_picks(full, folder):
    timer = Timer(folder)
    problems = sample(HELD_OUT, *((FULL_SHAPES, MOST_PRODUCTS_IN_FULL) if full else (SHAPES,)))
    sizes = [len(candidates(problem, timer.chip).fitting) for problem in problems]
    lines = [
        f"{timer.chip.name}: the exhaustive best time over the pick's, in {timer.unit}; geometric "
        f"means. A problem has {min(sizes)} to {max(sizes)} configs, {mean(sizes):.0f} on average."
    ]
    targets = "97%", "99.5%", "93% at worst"
    rows, rows_if_off = compare(timer, problems, RATE_ERROR * timer.manager.simulated)
    lines += table(f"{len(problems)} held-out shapes", rows, targets)
    if rows_if_off:
        title = f"the same, with each rate off by a seeded ±{RATE_ERROR:.0%}"
        lines += table(title, rows_if_off, (None, "98.5%", "98.5%"))
    return "\n".join([*lines, *compare_others(timer), ranking_time(problems, timer.chip)])


def compare_others(timer):
    fused, others = with_epilogues(sample(HELD_OUT, OTHER_SHAPES)), int8_and_grouped(OTHER_SHAPES)
    return [
        *table(f"{len(fused)} with an epilogue", compare(timer, fused)[0]),
        *table(f"{len(others)} int8 or grouped", compare(timer, others)[0]),
    ]


def ranking_time(problems, chip):
    def milliseconds(problem):
        start = time.process_time()
        candidates(problem, chip)
        return (time.process_time() - start) * 1e3

    times = [median(milliseconds(problem) for _ in range(3)) for problem in problems]
    return (
        f"  ranking takes the host {median(times):.1f} ms at the median "
        f"and {max(times):.1f} ms at most (target 10)"
    )


def torch_npu_launches(problem, manager):
    """For five choices: ATen, and the first four of ours."""
    from torch_npu._inductor.autotune_process import NPUDeviceBenchmarkMixin

    chip, launches = manager.chip, 0
    kernels = [c.source(problem, chip) for c in candidates(problem, chip).fitting[:4]]
    tensors = operator_for(problem).operands(problem, manager.device).tensors

    def counted(launch):
        nonlocal launches
        launches += 1
        launch()

    for choice in (VendorChoice.of(problem), *(CatlassChoice(k, chip) for k in kernels)):
        with choice.bind(problem, tensors) as launch:
            NPUDeviceBenchmarkMixin()._bench(functools.partial(counted, launch))
    return launches


def compare_launches(full):
    manager, ratios = DeviceManager("npu"), []
    print("Matmul launches to tune one problem; ours | torch_npu's with five choices")
    with contextlib.ExitStack() as stack:
        stack.enter_context(timing_only(manager))
        cache = DiskCache(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        tuner = Tuner(Settings(), cache, verify=not manager.simulated)
        for shape in COUNTED_SHAPES + FULL_COUNTED_SHAPES * full:
            problem = Problem.dense(*shape, layout="NT")
            result = tuner.tune(problem, manager.device).result
            ours = sum(candidate.launches for candidate in result.candidates)
            theirs = torch_npu_launches(problem, manager)
            ratios.append(theirs / ours)
            print(f"{'×'.join(map(str, shape)):>18} {ours:4} | {theirs:4}", flush=True)
    print(f"{geometric_mean(ratios):.0f} times fewer launches (target 20)")


if __name__ == "__main__":
    parser = add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--full", action="store_true", help="more shapes, and larger ones")
    options = parser.parse_args()
    print(*for_each_chip(compare_picks, options.full, options.sweeps), sep="\n", flush=True)
    compare_launches(options.full)
