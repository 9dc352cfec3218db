"""How long the vendor's matmul takes: the tile that finishes first on the chip's cores.

It is a plain kernel under the rules of the kernels' clock. docs/internals/clock.md gives its error.
"""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from catlass_templates import Chip
from catlass_templates.chips import ATLAS_A2, CUBE_FP16_FLOP_PER_CYCLE, Architecture
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.simulator.clock import fitted
from torch_npu_inductor.simulator.clock.launch import Launch, TaskTime, launch_on
from torch_npu_inductor.simulator.clock.memory import Memory
from torch_npu_inductor.simulator.clock.vector_work import ELEMENTS_PER_CYCLE

REFIT_VARIABLE = "NPU_INDUCTOR_SIM_ATEN_MODEL"
_FRACTAL = 16
_LINE_BYTES = 512
_ALIGNED_BYTES, _MOST_PITCH = 256, 65535
_LEAST_REPACKED = 2048
_SIDES = (16, 32, 64, 96, 128, 192, 256)
_MOST_BYPASSING_ROWS = 128  # One tile's. With more, a weight is read again.


@dataclasses.dataclass(frozen=True)
class Coefficients(Memory):
    latency_ns: float
    """After the launch: the first load and the last store, which nothing overlaps."""
    core_gb_s: float
    """What one core moves to and from L2."""
    step_ns: float
    """To set up the loads of each line's worth of k after the first."""
    mixed_step_ns: float
    """More for each such step of the int8 and grouped operators."""
    waiting: float
    """1 if all the cores that share a tile wait while it is fetched, and 0 if they take turns."""
    request_share: float
    """Of a line's time, the least that each request for a piece of it takes."""
    scaling_passes: float
    """The vector cores' passes over an int8 product that the cube does not hide."""
    cube_efficiency: float = 1
    few_rows_slowdown: float = 1
    """Of fetching a 16-bit weight for fewer than 8 rows."""

    def is_physical(self) -> bool:
        """Whether no time can beat the chip's limits."""
        shares = self.cube_efficiency, self.hbm_efficiency
        rates = self.core_gb_s, self.l2_gb_s, self.most_fill_gb_s, self.transfer_mhz
        positive = min(*shares, *rates) > 0 <= min(dataclasses.astuple(self))
        slowdowns = self.few_rows_slowdown, self.conflict_slowdown, self.overlap
        return positive and max(shares) <= 1 <= min(slowdowns) and self.overlap <= 16


class Matmul(NamedTuple):
    """A product's sizes. Each field may be an array, with one entry for each product."""

    m: Any
    n: Any
    k: Any
    batch: Any = 1
    itemsize: Any = 2
    slowdown: Any = 1.0
    """The cube's time for this type, over its time for fp16."""
    a_pitch: Any = 0
    """The elements from one row of A in memory to the next; 0 if that does not matter."""
    b_pitch: Any = 0
    mixed: Any = False
    """It starts vector cores beside its cube cores, as the int8 and grouped operators do."""
    scaled: Any = False
    """The vector cores scale the product."""
    bypasses: Any = False
    """B is read past the L2."""
    a_transposed: Any = False
    """A's rows in memory run along m."""
    b_transposed: Any = True
    """B's run along k, as those of a linear layer's weight do."""

    def grouped(self) -> "Matmul":
        """The grouped operator is measured to bypass the L2 with weights that it reads once."""
        return self._replace(bypasses=self.m <= _MOST_BYPASSING_ROWS)


def cube_slowdown(chip: Chip, itemsize: int, hf32: bool = False) -> float:
    """By the chips' published rates. Types that the cube lacks are charged as fp32."""
    if itemsize <= 2 or hf32:
        return itemsize / 2
    return 4 if chip.arch.number == 2201 else 16


def time_ns(
    matmul: Matmul, missed_bytes: Any, chip: Chip, fit: Coefficients, launch: Launch | None = None
) -> Any:
    """The time of `matmul` when the L2 lacks `missed_bytes` of what passes through it."""
    return _by_tile(matmul, missed_bytes, chip, fit, launch or launch_on(chip))[0].min(-1)


def task_time(matmul: Matmul, missed_bytes: int, chip: Chip) -> TaskTime:
    """The same for one product, by the coefficients in use."""
    times, *cores = _by_tile(matmul, missed_bytes, chip, coefficients(chip), launch_on(chip))
    return TaskTime(times.min(), *(int(started[times.argmin()]) for started in cores))


def _by_tile(
    matmul: Matmul, missed_bytes: Any, chip: Chip, fit: Coefficients, launch: Launch
) -> tuple[Any, Any, Any]:
    """The time with each tile, and the cube and vector cores that it starts."""
    matmul = Matmul(*(np.asarray(field, float)[..., None] for field in matmul))
    k, itemsize, slowdown, a_pitch, b_pitch, mixed, scaled = (
        *(matmul.k, matmul.itemsize, matmul.slowdown),
        *(matmul.a_pitch, matmul.b_pitch, matmul.mixed, matmul.scaled),
    )
    # An empty product still starts a core.
    m, n, batch = (np.maximum(size, 1) for size in (matmul.m, matmul.n, matmul.batch))
    tile_m, tile_n, repacks = _plans(chip.arch)
    may_repack = repacks * (mixed == 0)
    down, across = np.ceil(m / tile_m), np.ceil(n / tile_n)
    tiles, line = batch * down * across, k * itemsize
    cores, waves = np.minimum(tiles, chip.cube_cores), np.ceil(tiles / chip.cube_cores)
    rows, columns = np.minimum(m, tile_m), np.minimum(n, tile_n)

    flops = 2 * _whole_fractals(rows) * _whole_fractals(columns) * _whole_fractals(k)
    cube = flops * slowdown / (CUBE_FP16_FLOP_PER_CYCLE * fit.cube_efficiency)
    scaling = scaled * rows * columns * fit.scaling_passes / (2 * ELEMENTS_PER_CYCLE)
    cube_ns = waves * (cube + scaling) * 1e3 / chip.mhz

    a_share, b_share = _shares_loaded(
        rows * line, columns * line, np.minimum(waves, across), np.minimum(waves, down), chip
    )
    a_bytes, b_bytes = batch * m * line * across * a_share, batch * n * line * down * b_share
    c_bytes, bypassing = batch * m * n * np.maximum(itemsize, 2), matmul.bypasses * b_bytes
    missed = np.asarray(missed_bytes)[..., None] + batch * _fetched_again(m, n, line, chip)

    a_repacked = may_repack * _is_repacked(a_pitch, matmul) * batch * m * line
    b_repacked = may_repack * _is_repacked(b_pitch, matmul) * batch * n * line
    is_ragged = (a_pitch * itemsize % (_LINE_BYTES // 4) > 0) & (a_pitch > 128) & (m >= _FRACTAL)
    must_repack = is_ragged & (itemsize == 2) | (np.maximum(a_pitch, b_pitch) > _MOST_PITCH)
    a_pitch, b_pitch = a_pitch * (a_repacked == 0), b_pitch * (b_repacked == 0)
    repacked = a_repacked + b_repacked
    missed = missed + repacked * (1 + (2 * repacked > chip.l2_bytes))

    a_row, b_row = np.where(matmul.a_transposed, rows, k), np.where(matmul.b_transposed, k, columns)
    a_cost, b_cost, c_cost = (
        np.maximum((pitch > 0) * fit.request_share * _requests(row * itemsize, pitch * itemsize), 1)
        for row, pitch in ((a_row, a_pitch), (b_row, b_pitch), (columns, n))
    )
    moved = (rows * a_cost * a_share + columns * b_cost * b_share) * line
    core_ns = waves * (moved + rows * columns * c_cost * itemsize) / fit.core_gb_s
    steps = np.maximum(waves * np.ceil(line / _LINE_BYTES), 1)
    core_ns = core_ns + (steps - 1) * (fit.step_ns + mixed * fit.mixed_step_ns)
    sharers = np.minimum(np.minimum(down, across), np.sqrt(cores)) ** fit.waiting
    awaited_lines = (b_pitch > 0) * (missed + bypassing) / _LINE_BYTES * sharers / cores
    core_ns = core_ns + awaited_lines * fit.miss_ns

    cached = (a_bytes, a_pitch), (b_bytes - bypassing, b_pitch), (c_bytes + 2 * repacked, 0)
    hit_share = np.maximum(1 - missed / np.maximum(sum(size for size, _ in cached), 1), 0)
    hits_ns = hit_share * sum(fit.hits_ns(size, chip, pitch * itemsize) for size, pitch in cached)
    hbm_ns = fit.misses_ns(missed, chip) + fit.bypassing_ns(bypassing, chip)
    hbm_ns = hbm_ns * np.where((m < 8) & (itemsize == 2), fit.few_rows_slowdown, 1)
    loads_ns = fit.transfers_ns(core_ns, hits_ns + hbm_ns)
    # The longer hides the shorter, but for one step of it.
    work_ns = np.maximum(cube_ns, loads_ns) + np.minimum(cube_ns, loads_ns) / steps

    vector_cores = 2 * cores * ((mixed > 0) | (may_repack > 0))
    fixed_ns = launch.time_ns(cores, vector_cores) + fit.latency_ns
    # On Atlas A2 a few rows by a wide matrix are measured to get the widest tile, whatever idles.
    is_narrow = (m < _FRACTAL) & (n >= 1024) & (max(_SIDES) > tile_n)
    unused = (is_narrow | must_repack & (repacks == 0)) & (chip.arch is ATLAS_A2)
    return np.where(unused, np.inf, fixed_ns + work_ns), cores, vector_cores


@functools.cache
def _plans(arch: Architecture) -> Any:
    """Each tile's sides, and whether operands are repacked for it."""
    tiles = [(m, n) for m in _SIDES for n in _SIDES if 4 * m * n <= arch.l0c_bytes]
    return np.array(
        [(*tile, repack) for repack in range(1 + (arch is ATLAS_A2)) for tile in tiles]
    ).T


def _shares_loaded(a_bytes: Any, b_bytes: Any, a_uses: Any, b_uses: Any, chip: Chip) -> Any:
    """One operand's strip stays in L1 for a core's next tiles, if it fits half of it."""
    a_share, b_share = (
        np.where(size <= chip.arch.l1_bytes / 2, 1 / uses, 1)
        for size, uses in ((a_bytes, a_uses), (b_bytes, b_uses))
    )
    keeps_a = a_bytes * (1 - a_share) >= b_bytes * (1 - b_share)
    return np.where(keeps_a, a_share, 1), np.where(keeps_a, 1, b_share)


def _is_repacked(pitch: Any, matmul: Matmul) -> Any:
    """As in CANN's MatMulV3. The times of smaller matmuls with odd rows show no gain from it."""
    is_odd = pitch * matmul.itemsize % _ALIGNED_BYTES > 0
    return is_odd & (np.minimum(matmul.m, matmul.n) >= _LEAST_REPACKED) | (pitch > _MOST_PITCH)


def _fetched_again(m: Any, n: Any, line_bytes: Any, chip: Chip) -> Any:
    """Half the L2 holds a block of the smaller operand, and the other streams past each block."""
    wave_side = np.sqrt(chip.cube_cores * chip.arch.l0c_bytes / 4)
    block = np.maximum(chip.l2_bytes / 2 / np.maximum(line_bytes, 1), wave_side)
    larger = np.maximum(m, n) * line_bytes
    return np.maximum(np.ceil(np.minimum(m, n) / block) - 1, 0) * larger


def built_in(chip: Chip) -> Coefficients:
    number = chip.arch.number
    own = fitted.SOCS.get(chip.name, {})
    return Coefficients(**fitted.MEMORY[number] | fitted.MATMUL[number] | own)


@functools.cache
def coefficients(chip: Chip) -> Coefficients:
    """Those in the file that the user names, else the ones fitted for the chip's architecture."""
    path = os.environ.get(REFIT_VARIABLE)
    if not path:
        return built_in(chip)
    try:
        refit = Coefficients(**json.loads(Path(path).read_text()))
        if not refit.is_physical():
            raise ValueError("a value is out of range")
    except (OSError, TypeError, ValueError) as error:
        raise BadSetting(
            f"{REFIT_VARIABLE} names {path}, which is not a fitted model of this release: "
            f"{error}. "
            "Write one with `python -m torch_npu_inductor.simulator.fit_matmul_model`."
        ) from None
    return refit


def _whole_fractals(size: Any) -> Any:
    return np.ceil(size / _FRACTAL) * _FRACTAL


def _requests(row_bytes: Any, pitch_bytes: Any) -> Any:
    """The mean number for a line's worth of such rows, as `CountRequests` in rates.h has it."""
    alignment = np.gcd(pitch_bytes.astype(np.int64), _LINE_BYTES) / _LINE_BYTES
    of_a_line = np.where(alignment > 1 / 4, 2 - alignment, 4 - 7 * alignment)
    return np.maximum(of_a_line, _LINE_BYTES / np.maximum(row_bytes, 1))
