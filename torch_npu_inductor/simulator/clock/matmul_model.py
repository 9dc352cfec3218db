"""How long the vendor's matmul takes: the tile that finishes first on the chip's cores.

The cube's work hides the loads, or the loads hide it. docs/clock.md gives the fit and its error.
"""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from catlass_templates import Chip
from catlass_templates.chips import ATLAS_A2, CUBE_FP16_FLOP_PER_CYCLE
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.simulator.clock import fitted
from torch_npu_inductor.simulator.clock.launch import Launch, TaskTime, launch_on
from torch_npu_inductor.simulator.clock.vector_work import ELEMENTS_PER_CYCLE

REFIT_VARIABLE = "NPU_INDUCTOR_SIM_ATEN_MODEL"
_FRACTAL = 16
_LINE_BYTES = 512
_SIDES = (16, 32, 64, 96, 128, 192, 256)
_TILE_M, _TILE_N = np.array([(m, n) for m in _SIDES for n in _SIDES if m * n <= 128 * 256]).T


@dataclasses.dataclass(frozen=True)
class Coefficients:
    latency_ns: float
    """After the launch: the first load and the last store, which nothing overlaps."""
    cube_efficiency: float
    hbm_efficiency: float
    l2_bytes_per_cycle: float
    """What one core moves to and from L2."""
    overlap: float
    """The norm that joins the cores' loads and HBM's: 1 adds them, a large one takes the longer."""
    step_cycles: float = 0
    """To set up the loads of each line's worth of k."""
    misalignment: float = 0
    """The share by which a transfer slows each time that its rows' alignment halves."""
    scaling_passes: float = 0
    """The vector cores' passes over an int8 product that the cube does not hide."""
    few_rows_slowdown: float = 1
    """Of fetching a 16-bit weight for fewer than 8 rows."""

    def is_physical(self) -> bool:
        """Whether no time can beat the chip's limits."""
        shares = self.cube_efficiency, self.hbm_efficiency
        positive = min(*shares, self.l2_bytes_per_cycle) > 0 <= min(dataclasses.astuple(self))
        return positive and max(shares) <= 1 <= self.overlap <= 16 and self.few_rows_slowdown >= 1


FITTED = {number: Coefficients(**values) for number, values in fitted.MATMUL.items()}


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


def cube_slowdown(chip: Chip, itemsize: int, hf32: bool = False) -> float:
    """By the chips' published rates. Types that the cube lacks are charged as fp32."""
    if itemsize <= 2 or hf32:
        return itemsize / 2
    return 4 if chip.arch.number == 2201 else 16


def time_ns(
    matmul: Matmul, missed_bytes: Any, chip: Chip, fit: Coefficients, launch: Launch | None = None
) -> Any:
    """The time of `matmul` when `missed_bytes` of its operands and result are not in L2."""
    return _by_tile(matmul, missed_bytes, chip, fit, launch or launch_on(chip))[0].min(-1)


def task_time(matmul: Matmul, missed_bytes: int, chip: Chip) -> TaskTime:
    """The same for one product, by the coefficients in use."""
    times, *cores = _by_tile(matmul, missed_bytes, chip, coefficients(chip), launch_on(chip))
    return TaskTime(times.min(), *(int(started[times.argmin()]) for started in cores))


def _by_tile(
    matmul: Matmul, missed_bytes: Any, chip: Chip, fit: Coefficients, launch: Launch
) -> tuple[Any, Any, Any]:
    """The time with each tile, and the cube and vector cores that it starts."""
    m, n, k, batch, itemsize, slowdown, a_pitch, b_pitch, mixed, scaled = (
        np.asarray(field, float)[..., None] for field in matmul
    )
    tiles = batch * np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N)
    cores, waves = np.minimum(tiles, chip.cube_cores), np.ceil(tiles / chip.cube_cores)
    rows, columns = np.minimum(m, _TILE_M), np.minimum(n, _TILE_N)

    flops = 2 * _whole_fractals(rows) * _whole_fractals(columns) * _whole_fractals(k)
    cube = flops * slowdown / (CUBE_FP16_FLOP_PER_CYCLE * fit.cube_efficiency)
    scaling = scaled * rows * columns * fit.scaling_passes / (2 * ELEMENTS_PER_CYCLE)
    halvings = [_halvings(pitch * itemsize) for pitch in (a_pitch, b_pitch, n)]
    a_cost, b_cost, c_cost = (1 + fit.misalignment * count for count in halvings)
    moved = ((rows * a_cost + columns * b_cost) * k + rows * columns * c_cost) * itemsize
    loads = moved / fit.l2_bytes_per_cycle + np.ceil(k * itemsize / _LINE_BYTES) * fit.step_cycles
    cube_ns, loads_ns = (waves * cycles * 1e3 / chip.mhz for cycles in (cube + scaling, loads))

    hbm_ns = np.asarray(missed_bytes)[..., None] / (chip.hbm_gb_s * fit.hbm_efficiency)
    hbm_ns = hbm_ns * np.where((m < 8) & (itemsize == 2), fit.few_rows_slowdown, 1)
    memory_ns = (loads_ns**fit.overlap + hbm_ns**fit.overlap) ** (1 / fit.overlap)
    work_ns = np.maximum(cube_ns, memory_ns)

    # On Atlas A2 the vector cores first repack an A whose rows are long and misaligned.
    repacks = (halvings[0] > 2) & (m >= _FRACTAL) & (a_pitch > 128) & (chip.arch is ATLAS_A2)
    vector_cores = 2 * cores * ((mixed > 0) | repacks & (itemsize == 2))
    fixed_ns = launch.time_ns(cores, vector_cores) + fit.latency_ns
    # The measurements show that a few rows by a wide matrix get the widest tile, idle cores or not.
    unused = (m < _FRACTAL) & (n >= 1024) & (max(_SIDES) > _TILE_N)
    return np.where(unused, np.inf, fixed_ns + work_ns), cores, vector_cores


def built_in(chip: Chip) -> Coefficients:
    return dataclasses.replace(FITTED[chip.arch.number], **fitted.SOCS.get(chip.name, {}))


@functools.cache
def coefficients(chip: Chip) -> Coefficients:
    """Those in the file that the user names, else the ones fitted for the chip's architecture."""
    path = os.environ.get(REFIT_VARIABLE)
    if not path:
        return built_in(chip)
    try:
        values = dict(json.loads(Path(path).read_text()))
        if "launch_ns" in values:  # Older fits have one fixed cost, with the launch in it.
            launch_ns = launch_on(chip).time_ns(chip.cube_cores, 0)
            values["latency_ns"] = max(0, values.pop("launch_ns") - launch_ns)
        refit = Coefficients(**values)
        if not refit.is_physical():
            raise ValueError("a value is out of range")
    except (OSError, TypeError, ValueError) as error:
        raise BadSetting(
            f"{REFIT_VARIABLE} names {path}, which is not a fitted model: {error}. "
            "Write one with `python -m torch_npu_inductor.simulator.fit_matmul_model`."
        ) from None
    return refit


def _whole_fractals(size: Any) -> Any:
    return np.ceil(size / _FRACTAL) * _FRACTAL


def _halvings(pitch_bytes: Any) -> Any:
    """How many times a line of L2 must be halved before rows of this pitch start on its pieces."""
    return np.log2(_LINE_BYTES / np.gcd(pitch_bytes.astype(np.int64), _LINE_BYTES))
