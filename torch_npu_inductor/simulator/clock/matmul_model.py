"""How long the vendor's library takes for a matmul: a small model fitted to measurements.

The library is taken to choose the tile that finishes first on the chip's cores. The cube's work
overlaps in part with fetching what the L2 lacks.
"""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from catlass_templates import Chip
from catlass_templates.chips import CUBE_FP16_FLOP_PER_CYCLE
from torch_npu_inductor.errors import BadSetting

REFIT_VARIABLE = "NPU_INDUCTOR_SIM_ATEN_MODEL"
_FRACTAL = 16
_SIDES = (16, 32, 64, 96, 128, 192, 256)
_TILE_M, _TILE_N = np.array([(m, n) for m in _SIDES for n in _SIDES if m * n <= 128 * 256]).T


@dataclasses.dataclass(frozen=True)
class Coefficients:
    launch_ns: float
    cube_efficiency: float
    hbm_efficiency: float
    l2_bytes_per_cycle: float
    """What one core moves to and from L2."""
    overlap: float
    """The norm that joins cube time and HBM time: 1 adds them, and a large one takes the longer."""

    def is_physical(self) -> bool:
        """Whether no time can beat the chip's limits."""
        efficient = max(self.cube_efficiency, self.hbm_efficiency)
        return min(dataclasses.astuple(self)) > 0 and efficient <= 1 <= self.overlap <= 16


# By architecture. Fitted by fit_matmul_model.py: Atlas A2 to the bf16 measurements of hudingyi's
# aiconfigurator-npu, and Ascend 950 to those of Mocchibird's pto-kernels-plots.
FITTED = {
    2201: Coefficients(7006, 0.8764, 0.7938, 101.4, 1.226),
    3510: Coefficients(2300, 0.9993, 0.9848, 96.5, 1.821),
}


class Matmul(NamedTuple):
    """A product's sizes. Each field may be an array, with one entry for each product."""

    m: Any
    n: Any
    k: Any
    batch: Any = 1
    itemsize: Any = 2
    slowdown: Any = 1.0
    """The cube's time for this type, over its time for fp16."""


def cube_slowdown(chip: Chip, itemsize: int, hf32: bool = False) -> float:
    """By the chips' published rates. Types that the cube lacks are charged as fp32."""
    if itemsize <= 2 or hf32:
        return itemsize / 2
    return 4 if chip.arch.number == 2201 else 16


def time_ns(matmul: Matmul, missed_bytes: Any, chip: Chip, fit: Coefficients) -> Any:
    """The time of `matmul` when `missed_bytes` of its operands and result are not in L2."""
    m, n, k, batch, itemsize, slowdown = (np.asarray(field, float)[..., None] for field in matmul)
    waves = np.ceil(batch * np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N) / chip.cube_cores)
    rows, columns = np.minimum(m, _TILE_M), np.minimum(n, _TILE_N)
    flops = 2 * _whole_fractals(rows) * _whole_fractals(columns) * _whole_fractals(k)
    cube = flops * slowdown / (CUBE_FP16_FLOP_PER_CYCLE * fit.cube_efficiency)
    traffic = ((rows + columns) * k + rows * columns) * itemsize / fit.l2_bytes_per_cycle
    cube_ns, l2_ns = (waves * cycles * 1e3 / chip.mhz for cycles in (cube, traffic))
    hbm_ns = np.asarray(missed_bytes)[..., None] / (chip.hbm_gb_s * fit.hbm_efficiency)
    by_tile = np.maximum(l2_ns, (cube_ns**fit.overlap + hbm_ns**fit.overlap) ** (1 / fit.overlap))
    # The measurements show that a few rows by a wide matrix get the widest tile, idle cores or not.
    unused = (m < _FRACTAL) & (n >= 1024) & (max(_SIDES) > _TILE_N)
    return fit.launch_ns + np.where(unused, np.inf, by_tile).min(-1)


@functools.cache
def coefficients(chip: Chip) -> Coefficients:
    """Those in the file that the user names, else the ones fitted for the chip's architecture."""
    path = os.environ.get(REFIT_VARIABLE)
    if not path:
        return FITTED[chip.arch.number]
    try:
        refit = Coefficients(**json.loads(Path(path).read_text()))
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
