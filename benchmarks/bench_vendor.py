"""The default search's pick against the vendor's operator, on held-out matmuls."""

import argparse
from statistics import geometric_mean

from model_matmuls import HELD_OUT, sample, training_step
from sweeps import Timer, add_options, for_each_chip

SHAPES, TOKENS = 200, 2048
MOST_DECODED, LEAST_LARGE = 64, 1024
KINDS = {
    "Every size 1,024 or more": lambda p: min(p.m, p.n, p.k) >= LEAST_LARGE,
    "Up to 64 rows": lambda p: p.m <= MOST_DECODED and p.batch == 1,
    "A vocabulary as one size": lambda p: max(p.m, p.n, p.k) > 30_000,
    "All": lambda p: True,
}


def compare(options):
    timer, ratios = Timer(options.sweeps), {}
    for problem in dict.fromkeys([*sample(HELD_OUT, SHAPES), *training_step(HELD_OUT, TOKENS)]):
        vendor_us = timer.vendor_us(problem)
        with timer.sweep(problem) as sweep:
            ratios[problem] = min(sweep.searched()) / vendor_us
    lines = [f"{timer.chip.name}: our best candidate over the vendor's, in {timer.unit}"]
    for name, is_one in KINDS.items():
        chosen = [ratio for problem, ratio in ratios.items() if is_one(problem)]
        figures = f"mean {geometric_mean(chosen):.3f}, worst {max(chosen):.3f}"
        lines.append(f"  {name:26} {len(chosen):3} shapes: {figures}")
    for problem in sorted(ratios, key=ratios.get, reverse=True)[: options.worst]:
        lines.append(f"  {ratios[problem]:.3f}  {problem.label}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--worst", type=int, default=3, help="how many of the worst shapes to list")
    print(*for_each_chip(compare, parser.parse_args()), sep="\n")
    print("Targets: at most 1.02 in the geometric mean, and 1.15 at worst.")
