"""The tilings considered for an 8-bit or grouped matmul."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from catlass_templates.chips import Chip
from catlass_templates.dtypes import FP8_DTYPES
from catlass_templates.gemm.config import MAX_SLOTS, MAX_STAGES, MatmulConfig
from catlass_templates.gemm.float_space import (
    fewer_cores,
    with_bypass,
    with_carry,
    with_residents,
)
from catlass_templates.gemm.main_loop import l1_bytes
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.problem import Problem
from catlass_templates.tiling import FRACTAL, ceil_div, round_up, tile_step

_HEIGHTS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
_WIDTHS = (32, 64, 96, 128, 160, 192, 224, 256, 384, 512)
_DEPTH_BYTES = (128, 256, 512, 1024, 2048, 4096)
_LEAST_FULLNESS = 0.85
_LEAST_KEPT_ROWS = 32  # Of a mean group. Fewer do not repay a run's second walk of the group list.


def space(problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """Every tiling considered for `problem`."""
    schedules = _of_experts if problem.grouped_along == "m" else _schedules
    for tiling in schedules(problem, chip):
        yield from with_bypass(tiling, problem, chip)


def _schedules(problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    core_counts = fewer_cores(problem, chip)
    for tiling in _tilings(problem, chip):
        yield tiling
        tiles = problem.batch * ceil_div(problem.m, tiling.m) * ceil_div(problem.n, tiling.n)
        # The sums pass through L2 too, which then cannot feed even the largest tiles.
        is_large = 8 * tiling.m * tiling.n > chip.arch.l0c_bytes
        if is_large and tiles > chip.cube_cores and not problem.grouped_along:
            yield from with_residents(tiling, problem, chip)
            by_wider_side = replace(tiling, along="m" if tiling.m > tiling.n else "n")
            yield from with_carry(by_wider_side, problem, chip)
        for cores in core_counts if tiling.m >= problem.m else ():
            if _fills(tiles, cores):
                limited = replace(tiling, cores=cores)
                yield limited
                yield from with_residents(limited, problem, chip)


def _of_experts(problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    sizes = typical_group_sizes(problem.m, problem.batch)
    is_tall = problem.m >= _LEAST_KEPT_ROWS * problem.batch
    core_counts = fewer_cores(problem, chip)
    for tiling in _tilings(problem, chip):
        tiles = sum(ceil_div(size, tiling.m) for size in sizes) * ceil_div(problem.n, tiling.n)
        yield tiling
        yield from (replace(tiling, cores=cores) for cores in core_counts if _fills(tiles, cores))
        if is_tall and tiles > chip.cube_cores and problem.n > tiling.n:
            yield from itertools.islice(_keeping_rows(tiling, problem, chip), 1)


def _keeping_rows(tiling: MatmulConfig, problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """With all of a group's rows in L1 for a run of its tiles, or else as much of them as fits."""
    steps = ceil_div(problem.k, tiling.k)
    in_runs = replace(tiling, group=1, along="m", stagger=False)
    whole = (replace(in_runs, stages=x, a_slots=round_up(x, steps)) for x in (4, 3, 2))
    slots = () if problem.dtype in FP8_DTYPES else range(min(steps - 1, MAX_SLOTS), 2, -1)
    parts = (replace(in_runs, stages=2, a_slots=x, carry=True) for x in slots)
    for each in *whole, *parts:
        if each.a_slots <= MAX_SLOTS and l1_bytes(each, problem, chip.arch) <= chip.arch.l1_bytes:
            yield each


def _fills(tiles: int, cores: int) -> bool:
    return cores < tiles and tiles >= _LEAST_FULLNESS * round_up(tiles, cores)


def _tilings(problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    arch, size, step = chip.arch, problem.dtype.itemsize, tile_step(problem.dtype.itemsize)

    def sides(choices: tuple[int, ...], whole: int) -> list[int]:
        return sorted({ceil_div(min(side, whole), step) * step for side in choices})

    tallest = problem.m
    if problem.grouped_along == "m":  # A real group may be larger than any typical one.
        tallest = min(tallest, 2 * max(typical_group_sizes(problem.m, problem.batch)))
    along: Literal["m", "n"] = "m" if tallest > problem.n else "n"
    bias_rows = FRACTAL if problem.bias and size > 1 else 0
    for m, n in itertools.product(sides(_HEIGHTS, tallest), sides(_WIDTHS, problem.n)):
        l0_k = min(arch.l0a_bytes // m, arch.l0b_bytes // n) // (2 * size)
        if 4 * m * n > arch.l0c_bytes or l0_k < step:
            continue
        l0_k = 1 << l0_k.bit_length() - 1
        for k in sides(tuple(depth // size for depth in _DEPTH_BYTES), problem.k):
            stages = (arch.l1_bytes // size - bias_rows * m) // ((m + n) * k + bias_rows * n)
            if stages >= 2:
                stages = min(stages, MAX_STAGES)
                stagger = arch.staggers and problem.k > k and tallest > m
                yield MatmulConfig(m, n, k, min(l0_k, k), stages, 3, along, stagger=stagger)
