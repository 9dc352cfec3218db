"""Time, launches and peak memory of real steps: torch_npu eager, torch_npu compiled, and with us.

Language models have two layers, so that their head weighs more than in the whole model. Two
steps are therefore also scaled to the whole model, from steps with one layer and with two.
"""

import argparse
import collections
import contextlib
import functools
import gc
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import head_steps
import torch
from real_steps import DEPTHS, OTHER_FAMILIES, STEPS

import torch_npu_inductor
from torch_npu_inductor import installation
from torch_npu_inductor.comparison import kernel_details, runs
from torch_npu_inductor.compat.baseline import able_to_compile

EVERY_STEP = STEPS | OTHER_FAMILIES
WAYS = "eager", "compiled", "with us"
MOST_TIME, MOST_MEMORY = 1.02, 1.05
PARTS = "matmuls", "attention", "the rest"


class Cost(NamedTuple):
    ms: float
    launches: float
    gib: float
    ms_by_part: dict[str, float]
    kernels: tuple
    above_weights: float = math.nan


def part_of(kernel):
    if kernel.kind in ("CATLASS", "vendor matmul"):
        return "matmuls"
    return (
        "attention" if "attention" in kernel.name.lower() and kernel.kind == "other" else PARTS[2]
    )


def without_arithmetic():
    if not installation.is_simulated():
        return contextlib.nullcontext()
    from torch_npu_inductor.simulator import control

    return control.timing_only()


def cost_of(name, way, mode, **options):
    simulated = installation.is_simulated()
    with without_arithmetic(), contextlib.ExitStack() as stack:
        if way in ("with us", "unfused"):
            torch_npu_inductor.enable(mode=mode, fuse_epilogues=way == "with us")
            stack.callback(torch_npu_inductor.disable)
        else:
            stack.enter_context(able_to_compile())
        torch.compiler.reset()
        gc.collect()
        step = EVERY_STEP[name](torch.compile if way != "eager" else lambda x: x, **options)
        weights = torch.npu.memory_allocated()
        steps = 1 if simulated else 10
        rows, peak = runs.profile(step, steps)
    kernels, parts = kernel_details.kernel_times(rows, steps), collections.Counter()
    for kernel in kernels:
        parts[part_of(kernel)] += kernel.time_us / 1e3
    launches, above = sum(x.calls for x in kernels), (peak - weights) / 2**30
    return Cost(sum(parts.values()), launches, peak / 2**30, parts, kernels, above)


def at_depth(one, two, layers):
    def scaled(a, b):
        return a + (b - a) * (layers - 1)

    parts = {part: scaled(one.ms_by_part[part], two.ms_by_part[part]) for part in PARTS}
    # Memory does not scale so: its peak moves from the loss to the end of the backward pass.
    return Cost(*map(scaled, one[:2], two[:2]), math.nan, parts, two.kernels)


def measure(name, mode, ways):
    """Each row's label, with a cost for each way."""
    rows = {name: [cost_of(name, way, mode) for way in ways]}
    if name in DEPTHS:
        shallow = (cost_of(name, way, mode, layers=1) for way in ways)
        whole = map(functools.partial(at_depth, layers=DEPTHS[name]), shallow, rows[name])
        rows[f"  scaled to {DEPTHS[name]} layers"] = list(whole)
    return rows


def measure_head(name, mode, has_long):
    with without_arithmetic():
        for line in head_steps.lines_of(name, mode, has_long):
            print(line, flush=True)


def measure_overhead(name, mode):
    """A step's time beyond its attention, and beyond its matmuls as they are without fusion."""
    theirs, unfused, ours = (cost_of(name, x, mode) for x in ("compiled", "unfused", "with us"))
    overhead = ours.ms - ours.ms_by_part["attention"] - unfused.ms_by_part["matmuls"]
    their_overhead = theirs.ms_by_part["the rest"]
    print(
        f"{name}, ours and compiled torch_npu's: overhead {overhead:.2f} and {their_overhead:.2f} "
        f"ms, of which outside matmuls {ours.ms_by_part['the rest']:.2f}; "
        f"{ours.launches:.0f} and {theirs.launches:.0f} launches; "
        f"{ours.above_weights:.2f} and {theirs.above_weights:.2f} GiB above the weights",
        flush=True,
    )


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def line_of(label, costs):
    *others, ours = costs
    cells = [f"{cost.ms:8.2f}" for cost in costs] + [f"{cost.launches:6.0f}" for cost in costs]
    cells += [f"{cost.gib:6.1f}".replace("nan", "   ") for cost in costs]
    cells += [f"{ours.ms_by_part[part] / ours.ms:5.0%}" for part in PARTS]
    cells += [f" ×{ours.ms / other.ms:.2f}" for other in others]
    is_missed = any(ours.ms > MOST_TIME * x.ms or ours.gib > MOST_MEMORY * x.gib for x in others)
    return f"{label:26}{''.join(cells)}{'  MISSED' * is_missed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the steps whose names contain one of these")
    parser.add_argument("--families", action="store_true", help="Llama, Mistral and Gemma too")
    parser.add_argument("--mode", help="ours; the default is predict on the simulator, else tune")
    parser.add_argument("--ours", action="store_true", help="leave torch_npu alone out")
    parser.add_argument("--kernels", type=int, default=0, help="show this many of our costliest")
    parser.add_argument("--heads", action="store_true", help="instead, the output head alone")
    parser.add_argument("--long", action="store_true", help="with --heads, 32,768 tokens too")
    parser.add_argument("--overhead", action="store_true", help="instead, what is not a matmul")
    options, simulated = parser.parse_args(), installation.is_simulated()
    mode = options.mode or ("predict" if simulated else "tune")
    known = EVERY_STEP if options.families or options.only else STEPS
    known = head_steps.HEADS if options.heads else known
    names = [name for name in known if any(text in name for text in options.only or [""])]
    if not names:
        parser.error(f"no step has such a name; choose from {', '.join(known)}")
    if options.heads or options.overhead:
        print(f"All times are {'simulated' if simulated else 'measured'}.")
        for name in names:
            apart(measure_head, name, mode, options.long) if options.heads else apart(
                measure_overhead, name, mode
            )
        return
    ways = WAYS[-1:] if options.ours else WAYS
    print(f"For {', '.join(ways)}: {'simulated ' * simulated}ms; launches; peak GiB.")
    print(f"Then our shares of {', '.join(PARTS)}; and our time over each other's.")
    # Processes would share a card, but each has a simulator of its own.
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if simulated else 1)
    for rows in threads.map(lambda name: apart(measure, name, mode, ways), names):
        for label, costs in rows.items():
            print(line_of(label, costs), flush=True)
        for kernel in costs[-1].kernels[: options.kernels]:
            print(f"{kernel.time_us:14,.1f} µs {kernel.calls:4g} × {kernel.name[:100]}", flush=True)


if __name__ == "__main__":
    main()
