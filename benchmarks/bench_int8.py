"""Our int8 kernels' simulated times, over the vendor's times as measured inside models.

    python benchmarks/bench_int8.py in_model_ops.csv serving_kernels.csv [--candidates N]

docs/internals/clock.md describes the tables. This sets an estimate against a measurement.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from bench_kernels import bytes_per_us, in_a_model, times_us
from vendor_times import CHIPS, table

from catlass_templates import Chip, DType, Problem, Strides, chip_named
from catlass_templates.problem import Format
from catlass_templates.usual_problems import QUANT_MATMUL, dense_problem
from torch_npu_inductor import installation

TARGET = 0.80
MOST_DECODED_ROWS = 16


def measured(path: Path) -> Iterator[tuple[Chip, Problem, float]]:
    """The calls whose inputs are x, a weight in FRACTAL_NZ, a scale, and one more vector."""
    for row in table(path.parent, path.name):
        sizes = [int(size) for size in re.findall(r"\d+", row["input_shapes"])]
        if row["op"] != "QuantBatchMatmulV3" or len(sizes) != 8:
            continue
        m, k, *_, n, last = sizes
        problem = dense_problem(QUANT_MATMUL, m, n, k, DType.INT8)
        problem = replace(problem, b_format=Format.FRACTAL_NZ)
        if last != m:  # Static quantisation: a bias, and no scale for each token.
            bias = {"bias": Strides(0, 0, 1), "bias_dtype": DType.INT32}
            problem = replace(problem, extras=problem.extras[:1], **bias)
        chip = CHIPS.get(row["chip"]) or chip_named(row["chip"])
        yield chip, problem, float(row.get("median_us") or row["time_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", type=Path, nargs="*")
    parser.add_argument("--candidates", type=int, default=6, help="configs run for each shape")
    options = parser.parse_args()
    if not installation.is_simulated() or not options.tables:
        print("This needs the simulator, and tables of the vendor's measured times. Skipped.")
        return
    print(f"{'chip':16}{'m x n x k':>20}{'simulated µs':>14}{'measured µs':>13}{'ratio':>7}")
    decode, prefill = [], []
    for chip, problem, theirs in (call for path in options.tables for call in measured(path)):
        ours = min(times_us(problem, chip, options.candidates, in_a_model).values())
        shape = f"{problem.m}x{problem.n}x{problem.k}"
        line = f"{chip.name:16}{shape:>20}{ours:14.1f}{theirs:13.1f}{ours / theirs:7.2f}"
        if is_decode := problem.m <= MOST_DECODED_ROWS:
            line += f"  {problem.n * problem.k / ours / bytes_per_us(chip):.0%} of HBM's rate"
        (decode if is_decode else prefill).append(ours / theirs)
        print(line)
    print("Our simulated time over the vendor's measured time, in the geometric mean")
    print(f"(an estimate set against a measurement; target for all: at most {TARGET:.2f}):")
    for label, ratios in (("all", decode + prefill), ("decode", decode), ("prefill", prefill)):
        if ratios:
            print(f"  {label}: {geometric_mean(ratios):.3f} of {len(ratios)} rows")


if __name__ == "__main__":
    main()
