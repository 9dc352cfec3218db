"""Both clocks against runs that timed an open kernel and the vendor's operator side by side.

    python benchmarks/clock_bias.py open_kernels.csv

docs/internals/clock.md describes the table and the method.
"""

import argparse
import itertools
from pathlib import Path
from statistics import median
from typing import NamedTuple

import vendor_times
from clock_error import cold_and_warm_us, config_of

from catlass_templates import DType, Problem
from torch_npu_inductor.simulator.clock import matmul_model

LEAST_LARGE_M = 1024
# Its kernel seems to have run on 20 of the chip's 24 cores.
DOUBTFUL_SOURCE = "pto-kernels-plots B2"
ERROR_TARGET, RATIO_TARGET = 0.05, 0.04


class Pair(NamedTuple):
    """Each time is the kernel's and then the vendor's, in µs."""

    is_large: bool
    set_aside: bool
    measured: tuple[float, float]
    simulated: tuple[float, float]


def simulate(row: dict[str, str]) -> Pair:
    vendor = vendor_times.beside_open_kernel(row)
    m, n, k = vendor.shape
    problem = Problem.dense(m, n, k, DType.FLOAT16, "NT" if row["layout_b"] == "nk" else "NN")
    kernel_us, _ = cold_and_warm_us(problem, config_of(row, m, n), vendor.chip)
    vendor_us = matmul_model.task_time(vendor.work, vendor.missed_bytes, vendor.chip) / 1e3
    gap_us = float(row["vendor_time_us"]) - vendor.time_us
    measured = float(row["time_us"]) - gap_us, vendor.time_us
    return Pair(m >= LEAST_LARGE_M, vendor.set_aside, measured, (kernel_us, vendor_us))


def cells(pairs: list[Pair]) -> str:
    errors = (median(x.simulated[side] / x.measured[side] - 1 for x in pairs) for side in (0, 1))
    measured = median(x.measured[0] / x.measured[1] for x in pairs)
    simulated = median(x.simulated[0] / x.simulated[1] for x in pairs)
    signed = " | ".join(f"{error:+.0%}" for error in errors)
    return f"{len(pairs)} | {signed} | {measured:.2f} | {simulated:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="a CSV file of open kernels' times")
    path = parser.parse_args().table
    rows = vendor_times.table(path.parent, path.name)
    pairs = [simulate(x) for x in rows if x["vendor_time_us"] and x["source"] != DOUBTFUL_SOURCE]
    print(
        "| m | Rows | Count | Kernels' clock | Vendor's clock | Measured ratio | Simulated ratio |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for is_large, set_aside in itertools.product((True, False), repeat=2):
        if chosen := [x for x in pairs if (x.is_large, x.set_aside) == (is_large, set_aside)]:
            size, kind = "Large" if is_large else "Small", "Set aside" if set_aside else "Others"
            print(f"| {size} | {kind} | {cells(chosen)} |")
    print(f"\nTargets: errors within {ERROR_TARGET:.0%}, and the ratios within {RATIO_TARGET}.")


if __name__ == "__main__":
    main()
