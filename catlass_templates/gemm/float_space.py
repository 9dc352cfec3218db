"""The tilings considered for a floating-point matmul, derived from the chip."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from catlass_templates.chips import ATLAS_A2, Chip
from catlass_templates.dtypes import FP8_DTYPES
from catlass_templates.gemm.config import (
    MAX_LEAD,
    MAX_MATRICES,
    MAX_SIDE,
    MAX_SLOTS,
    MAX_SPLITS,
    MAX_STAGES,
    MatmulConfig,
)
from catlass_templates.gemm.main_loop import l1_bytes
from catlass_templates.gemm.schedules import MAX_STREAMED_N
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.operands import is_too_wide, is_transposed, needs_epilogue
from catlass_templates.problem import Format, Problem, Strides
from catlass_templates.tiling import FRACTAL, ceil_div, evened, round_up

_SIDES = (16, 32, 64, 128, 256, 512)
_ROW_BYTES = (256, 512, 1024, 2048, 4096)  # Of an L1 tile along k.
_L2_LINE = 512
_MOST_DECODED_ROWS = 64
_WAVES_TO_A_LEAD = 6  # A shorter lead leaves the first waves too little of HBM.
_CORE_BYTES_A_CYCLE = 80  # Of HBM's nominal rate, about what one core can ask for.
_MOST_CARRIED = 6
_LONG_ROW_BYTES = 65536  # From about here on, what a wave reads does not fit the L2.
_LEAST_BYPASSING = 1 / 12  # Of the L2.
_MOST_ADDED_ON_950 = 8192  # Outputs for each core. Its cube is slow in float32.


def space(problem: Problem, chip: Chip, on_cube: bool = False) -> Iterator[MatmulConfig]:
    """Every config considered for `problem`. All fit the chip's buffers."""
    configs = dict.fromkeys(_on_all_cores(problem, chip))
    for cores in fewer_cores(problem, chip):
        configs |= dict.fromkeys(_on_fewer_cores(problem, replace(chip, cube_cores=cores)))
    for config in configs:
        if on_cube and config.has_ranges:
            config = changed(config, on_cube=True)
            if l1_bytes(config, problem, chip.arch) > chip.arch.l1_bytes:  # It now has the bias.
                continue
        yield from with_bypass(config, problem, chip)


def with_bypass(config: MatmulConfig, problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """`config`, reading past the L2 a weight that it reads once, if that is large.

    A model with such a weight seldom fits the L2. In case it does, the simplest configs come
    both ways.
    """
    matrices, rows = problem.batch if problem.b.batch else 1, problem.m
    if problem.grouped_along == "m":
        # The next token picks other experts, so all of them would have to fit the L2.
        rows = min(filter(None, typical_group_sizes(problem.m, problem.batch)), default=0)
    is_read_once = rows <= config.m and (bool(problem.b.batch) or problem.batch == 1)
    size = matrices * problem.n * problem.k * problem.dtype.itemsize
    bypasses = (
        is_read_once and size >= chip.l2_bytes * _LEAST_BYPASSING and "b" not in config.repack
    )
    if bypasses:
        yield changed(config, bypass=True)
    if not bypasses or (config.splits == 1 and not config.stream and not config.cores):
        yield config


def fewer_cores(problem: Problem, chip: Chip) -> list[int]:
    """With few rows, this many cores may already take all that HBM gives. They start sooner."""
    if problem.m > _MOST_DECODED_ROWS or problem.grouped_along == "k":
        return []
    enough = chip.hbm_gb_s * 1000 / chip.mhz / _CORE_BYTES_A_CYCLE
    shares = (0.7, 1, 1.3) if problem.b_format is Format.FRACTAL_NZ else (1.05, 1.3)
    counts = {math.ceil(enough * share) for share in shares}
    if problem.grouped_along:  # Then each core can take as many tiles of every group.
        counts |= {1 << min(counts).bit_length() - 1}
    return sorted(cores for cores in counts if cores < chip.cube_cores)


def with_residents(config: MatmulConfig, problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """`config` with each operand resident that several tiles share, if it fits."""
    steps = ceil_div(problem.k, config.k)
    # Bands one tile thick put the tiles that share the resident operand next to each other.
    for keeps_a, is_shared in ((True, problem.n > config.n), (False, problem.m > config.m)):
        for stages in (3, 2) if steps <= MAX_SLOTS and is_shared else ():
            slots = round_up(stages, steps)
            if keeps_a:
                resident = changed(config, stages=stages, group=1, along="m", a_slots=slots)
            else:
                resident = changed(config, stages=stages, group=1, along="n", b_slots=slots)
            if l1_bytes(resident, problem, chip.arch) <= chip.arch.l1_bytes:
                yield resident
                break


def with_carry(config: MatmulConfig, problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """`config`, with what L1 can keep of its wider operand carried over to a core's next tile."""
    down, across = ceil_div(problem.m, config.m), ceil_div(problem.n, config.n)
    steps, cores = ceil_div(problem.k, config.k), chip.cube_cores
    stacked = down if config.along == "m" else across
    # If a band's thickness divides the cores, each core stays in one strip of it.
    group = max(x for x in range(1, min(config.group, stacked) + 1) if cores % x == 0)
    is_plain = config.splits == config.matrices == 1 and not (config.a_slots or config.b_slots)
    if not is_plain or down * across // stacked * group <= cores or problem.dtype in FP8_DTYPES:
        return
    for slots in range(min(steps - 1, _MOST_CARRIED), config.stages - 1, -1):
        kept = {"a_slots" if config.along == "m" else "b_slots": slots}
        carrying = changed(config, group=group, carry=True, **kept)
        if l1_bytes(carrying, problem, chip.arch) <= chip.arch.l1_bytes:
            yield carrying
            break


def _on_fewer_cores(problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """`chip` has only those cores."""
    for config in _tilings(problem, chip, with_splits=False):
        if config.m < problem.m or _too_wide(problem, chip):
            continue
        if problem.batch * ceil_div(problem.n, config.n) <= chip.cube_cores:
            yield config
            continue
        config = changed(config, cores=chip.cube_cores)
        yield config
        yield from with_residents(config, problem, chip)


def adds_on_cube(problem: Problem, chip: Chip) -> bool:
    """Whether adding ranges of k there takes less than to start the vector cores."""
    outputs = problem.batch * problem.m * problem.n
    is_quick = chip.arch == ATLAS_A2 or outputs <= _MOST_ADDED_ON_950 * chip.cube_cores
    return is_quick and not needs_epilogue(problem)


def _on_all_cores(problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    repack, must_repack = _worth_repacking(problem, chip), _too_wide(problem, chip)
    for config in _tilings(problem, chip):
        is_large = _is_large(config, problem, chip)
        variants = [config, *_schedules(config, problem, chip)] if is_large else [config]
        if repack and (is_large or must_repack):
            ways = sorted({repack, must_repack} - {""})
            variants += [changed(variant, repack=way) for way in ways for variant in variants]
        if is_large:
            variants += _with_leads(config, problem, chip, repack)
        if _fills_l0c(config, chip):
            variants += [x for variant in variants for x in with_carry(variant, problem, chip)]
        # A card may gain more or less from staggering than the model thinks, so offer both.
        if is_large and _can_stagger(config.m, config.n, config.k * config.splits, problem):
            variants.append(changed(config, stagger=not config.stagger))
        yield from variants


def _with_leads(
    config: MatmulConfig, problem: Problem, chip: Chip, repack: str
) -> list[MatmulConfig]:
    """Where there are many waves, the later ones can run on a copy that is made meanwhile.

    On Atlas A2 that also suits a transposed `a`, whose short lines load slower than they multiply.
    """
    tiles = problem.batch * ceil_div(problem.m, config.m) * ceil_div(problem.n, config.n)
    waves, is_slow = tiles // chip.cube_cores, is_transposed(problem.a, problem.k)
    if not repack and chip.arch == ATLAS_A2 and is_slow and problem.n >= 8 * config.n:
        repack = "a"
    if not repack or waves < 3 or config.splits > 1 or needs_epilogue(problem):
        return []
    lead = min(ceil_div(waves, _WAVES_TO_A_LEAD), MAX_LEAD)
    streams = bool(tiles % chip.cube_cores) and problem.k >= 4 * config.k
    streams &= adds_on_cube(problem, chip) and config.n <= MAX_STREAMED_N
    return [
        changed(config, repack=repack, lead=lead, stream=stream, on_cube=stream)
        for stream in sorted({False, streams})
    ]


def _tilings(problem: Problem, chip: Chip, with_splits: bool = True) -> Iterator[MatmulConfig]:
    arch, size, cores = chip.arch, problem.dtype.itemsize, chip.cube_cores
    depths = sorted({min(row_bytes // size, round_up(problem.k)) for row_bytes in _ROW_BYTES})
    for m, n in _tile_shapes(problem, chip):
        l0_k = min(arch.l0a_bytes // m, arch.l0b_bytes // n) // (2 * size)
        if 4 * m * n > arch.l0c_bytes or l0_k < FRACTAL:
            continue
        l0_k = 1 << l0_k.bit_length() - 1
        tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, n)
        group, along = _bands(m, n, problem, chip)
        for k in sorted({*depths, _deepest(m, n, l0_k, problem, chip)} - {0}):
            most_splits = min(cores // tiles, problem.k // k, MAX_SPLITS)
            # Each core that starts costs time too.
            choices = {most_splits, ceil_div(most_splits, 2)} if with_splits else set()
            if with_splits and tiles < cores and problem.k * size >= _LONG_ROW_BYTES:
                # These fill whole waves. Unlike stream-K's, their cores share tiles in step.
                choices.add(min(cores // math.gcd(tiles, cores), MAX_SPLITS))
            for splits in sorted({1, *choices} - {0}):
                most_stages = min(arch.l1_bytes // ((m + n) * k * size), MAX_STAGES)
                stagger = arch.staggers and _can_stagger(m, n, k * splits, problem)
                for stages in range(most_stages, 1, -1):
                    config = MatmulConfig(
                        m, n, k, min(l0_k, k), stages, group, along, splits, stagger=stagger
                    )
                    if l1_bytes(config, problem, arch) <= arch.l1_bytes:
                        yield config
                        break


def _can_stagger(m: int, n: int, depth: int, problem: Problem) -> bool:
    """Whether there are several steps, and tiles that share more than a few rows of an operand."""
    shares_a, shares_b = problem.n > n and m >= 64, problem.m > m and n >= 64
    return problem.k > depth and (shares_a or shares_b)


def _deepest(m: int, n: int, l0_k: int, problem: Problem, chip: Chip) -> int:
    """Where no line in memory runs along k, any depth is aligned: the most that fits, else 0."""
    b_runs_along_k = is_transposed(problem.b, problem.n) and problem.b_format is Format.ND
    if not is_transposed(problem.a, problem.k) or b_runs_along_k:
        return 0
    k = chip.arch.l1_bytes // (2 * (m + n) * problem.dtype.itemsize) // l0_k * l0_k
    return k if k <= min(problem.k, MAX_SIDE) else 0


def _tile_shapes(problem: Problem, chip: Chip) -> list[tuple[int, int]]:
    """Powers of two, and beside each the other side that makes the last wave of tiles full."""
    shapes, cores = set(), chip.cube_cores
    whole_m, whole_n = round_up(problem.m), round_up(problem.n)
    for m in {min(side, whole_m) for side in _SIDES}:
        for n in {min(side, whole_n) for side in _SIDES}:
            down, across = ceil_div(problem.m, m), ceil_div(problem.n, n)
            # Small tiles are only good for filling the cores.
            can_grow = m < min(128, whole_m) or n < min(128, whole_n)
            if can_grow and problem.batch * down * across > 8 * cores:
                continue
            evened_m = evened(problem.m, m, problem.batch * across, cores)
            evened_n = evened(problem.n, n, problem.batch * down, cores)
            shapes |= {(m, n), (evened_m, n), (m, evened_n)}
    return sorted(shapes)


def _bands(m: int, n: int, problem: Problem, chip: Chip) -> tuple[int, Literal["m", "n"]]:
    """A wave should cover a square. If the operands outgrow L2, thicker bands save more."""
    line_bytes, side = problem.k * problem.dtype.itemsize, max(m, n)
    group = max(1, round(math.sqrt(chip.cube_cores * min(m, n) / side)))
    along: Literal["m", "n"] = "m" if m > n or (m == n and problem.m > problem.n) else "n"
    if min(problem.m, problem.n) * line_bytes > chip.l2_bytes / 8:
        group = max(group, min(chip.l2_bytes // 4 // (side * line_bytes), chip.cube_cores // 2))
        down, across = ceil_div(problem.m, m), ceil_div(problem.n, n)
        stacked, length = (down, across) if along == "m" else (across, down)
        # A band fills a wave. A thin last one would fetch the other operand again for little.
        group = max(group, ceil_div(chip.cube_cores, length))
        group = stacked if group < stacked < 1.5 * group else group
    return group, along


def _schedules(config: MatmulConfig, problem: Problem, chip: Chip) -> Iterator[MatmulConfig]:
    """The other ways to run the same tiles."""
    if config.splits > 1:
        return
    cores, room = chip.cube_cores, chip.arch.l1_bytes
    down, across = ceil_div(problem.m, config.m), ceil_div(problem.n, config.n)
    tiles, steps = problem.batch * down * across, ceil_div(problem.k, config.k)
    on_cube = not needs_epilogue(problem)
    if on_cube and tiles % cores and steps >= 4:
        yield changed(config, stream=True)
    if tiles <= cores:
        return
    if on_cube and down * across * steps == 1:
        # Two stages, with room to spare for a bias, and at least a few steps to overlap.
        fitting = room * 7 // 16 // ((config.m + config.n) * config.k * problem.dtype.itemsize)
        matrices = min(fitting, ceil_div(tiles, 3 * cores), MAX_MATRICES)
        if matrices > 1:
            yield changed(config, stages=2, matrices=matrices)
    yield from with_residents(config, problem, chip)


def _is_large(config: MatmulConfig, problem: Problem, chip: Chip) -> bool:
    """Whether the tile takes a quarter of L0C, or as much of it as the problem can."""
    most = min(round_up(problem.m), 256) * min(round_up(problem.n), 256)
    return config.m * config.n >= min(chip.arch.l0c_bytes // 16, most // 2)


def _fills_l0c(config: MatmulConfig, chip: Chip) -> bool:
    return 6 * config.m * config.n > chip.arch.l0c_bytes


def _line_strides(problem: Problem) -> tuple[int, int]:
    """From one contiguous line of `a`, and of `b`, to the next. 0 if there are no such."""

    def stride(strides: Strides, rows: int, columns: int) -> int:
        if is_transposed(strides, columns):
            return strides.column if columns > 1 else 0
        return strides.row if rows > 1 else 0

    of_b = stride(problem.b, problem.k, problem.n) if problem.b_format is Format.ND else 0
    return stride(problem.a, problem.m, problem.k), of_b


def _too_wide(problem: Problem, chip: Chip) -> str:
    """The operands whose lines take an instruction each."""
    strides = zip("ab", _line_strides(problem), strict=True)
    return "".join(
        x for x, stride in strides if is_too_wide(stride, problem.dtype.itemsize, chip.arch)
    )


def _worth_repacking(problem: Problem, chip: Chip) -> str:
    """Those, and the operands with unaligned lines that many tiles read."""
    too_wide = _too_wide(problem, chip)
    return "".join(
        name
        for name, stride, readers in zip(
            "ab", _line_strides(problem), (problem.n, problem.m), strict=True
        )
        if name in too_wide or (stride * problem.dtype.itemsize % _L2_LINE != 0 and readers > 256)
    )


def changed(config: MatmulConfig, **changes: Any) -> MatmulConfig:
    """As `dataclasses.replace`, in a fraction of its time: a frozen class's `__init__` is slow."""
    copy = object.__new__(MatmulConfig)
    vars(copy).update(vars(config), **changes)
    return copy
