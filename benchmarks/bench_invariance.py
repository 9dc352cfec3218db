"""The batch-invariant search's pick against the free one's, on held-out matmuls."""

import argparse
from statistics import geometric_mean

from bench_vendor import KINDS
from model_matmuls import HELD_OUT, sample
from sweeps import Timer, add_options, for_each_chip

from catlass_templates.gemm.invariance import held


def compare(options):
    timer, ratios = Timer(options.sweeps), {}

    def best_us(problem):
        with timer.sweep(problem) as sweep:
            return min(sweep.searched())

    for problem in sample(HELD_OUT, options.shapes):
        ratios[problem] = best_us(held(problem)) / best_us(problem)
    lines = [f"{timer.chip.name}: batch-invariant over freely tuned, in {timer.unit}"]
    for name, is_one in KINDS.items():
        if chosen := [ratio for problem, ratio in ratios.items() if is_one(problem)]:
            figures = f"mean {geometric_mean(chosen):.3f}, worst {max(chosen):.3f}"
            lines.append(f"  {name:26} {len(chosen):3} shapes: {figures}")
    lines += [f"  {ratios[x]:.3f}  {x.label}" for x in sorted(ratios, key=ratios.get)[-5:]]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--shapes", type=int, default=60)
    print(*for_each_chip(compare, parser.parse_args()), sep="\n")
    print("Target: at most 1.05 in the geometric mean.")
