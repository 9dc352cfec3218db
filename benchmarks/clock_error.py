"""The simulated clock against times that CATLASS's authors measured with given tiles.

    python benchmarks/clock_error.py tile_sweeps.csv

docs/internals/clock.md describes the table and the method.
"""

import argparse
import csv
import itertools
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch

from catlass_templates import Chip, DType, MatmulConfig, Problem, chip_named
from torch_npu_inductor.simulator import ascendc, runtime
from torch_npu_inductor.toolchain import Kernel

# Where a source names no SoC, the fastest 20-core part, or the simulator's default.
CHIPS = {"A2A3_20core": "Ascend910B3", "A2A3_24core": "Ascend910B1", "A2A3": "Ascend910B1"}
# These differ from our kernel only in the order of their loads.
TILED_KERNELS = ("00_basic_matmul", "06_optimized_matmul", "21_basic_matmul_preload_zN")
MEDIAN_TARGET, NOTABLE_GAP = 0.20, 0.10


@dataclass(frozen=True)
class Result:
    comparison: str
    problem: Problem
    config: MatmulConfig
    published_us: float
    cold_us: float
    warm_us: float

    @property
    def error(self) -> float:
        return self.cold_us / self.published_us - 1


def can_express(row: dict[str, str]) -> bool:
    plain = row["layout_a"] == "mk" and row["layout_b"] in ("kn", "nk")
    return row["dtype"] == row["out_dtype"] == "fp16" and plain and row["kernel"] in TILED_KERNELS


def config_of(row: dict[str, str], m: int, n: int) -> MatmulConfig:
    # Where no swizzle is stated, upstream's examples choose it by the longer side.
    default = "3x0" if m > n or row["kernel"] == "00_basic_matmul" else "3x1"
    group, direction = (row["swizzle"] or default).split("x")
    tile_m, tile_n, tile_k = map(int, row["l1_tile"].split("x"))
    l0_k = int(row["l0_tile"].split("x")[2])
    along = "m" if direction == "0" else "n"
    return MatmulConfig(tile_m, tile_n, tile_k, l0_k, group=int(group), along=along)


def cold_and_warm_us(problem: Problem, config: MatmulConfig, chip: Chip) -> list[float]:
    def operand(rows: int, columns: int, strides: tuple[int, ...]) -> torch.Tensor:
        return torch.empty_strided((rows, columns), strides[1:], dtype=torch.float16, device="npu")

    m, n, k = problem.m, problem.n, problem.k
    operands = operand(m, n, problem.out), operand(m, k, problem.a), operand(k, n, problem.b)
    kernel = Kernel(config.source(problem, chip), chip)
    with ascendc.simulate(timing_only=True, chip=chip) as runs:
        runtime.load().npuSimL2Clear(torch.npu.current_device())
        kernel(*operands)
        kernel(*operands)
    return [run.duration_ns / 1e3 for run in runs]


def simulate(row: dict[str, str]) -> Result:
    m, n, k = (int(row[side]) for side in "mnk")
    problem = Problem.dense(m, n, k, DType.FLOAT16, "NN" if row["layout_b"] == "kn" else "NT")
    config, chip = config_of(row, m, n), chip_named(CHIPS.get(row["chip"], row["chip"]))
    times = cold_and_warm_us(problem, config, chip)
    return Result(row["comparison"], problem, config, float(row["time_us"]), *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="a CSV file of tile sweeps")
    with parser.parse_args().table.open(newline="") as lines:
        results = [simulate(row) for row in csv.DictReader(lines) if can_express(row)]
    if not results:
        parser.error("the table has no fp16 row that the matmul kernel can express")

    print("| m × n × k | L1 tile | Published, µs | Simulated, µs | Error | With a warm L2 |")
    print("|---|---|--:|--:|--:|--:|")
    for r in results:
        shape = f"{r.problem.m} × {r.problem.n} × {r.problem.k}"
        tile = f"{r.config.m} × {r.config.n} × {r.config.k}"
        times = f"{r.published_us:g} | {r.cold_us:.1f} | {r.error:+.0%}"
        print(f"| {shape} | {tile} | {times} | {r.warm_us / r.published_us - 1:+.0%} |")
    median = statistics.median(abs(result.error) for result in results)
    print(f"\nMedian error on {len(results)} rows: {median:.1%}; target {MEDIAN_TARGET:.0%}")
    for one, other in itertools.combinations(results, 2):
        gap = one.published_us / other.published_us
        if one.comparison == other.comparison and max(gap, 1 / gap) > 1 + NOTABLE_GAP:
            simulated = one.cold_us / other.cold_us
            order = "right" if (gap > 1) == (simulated > 1) else "WRONG"
            print(
                f"{one.comparison}: published ratio {gap:.2f}, simulated {simulated:.2f}: {order}"
            )


if __name__ == "__main__":
    main()
