"""How long the vendor's fused attention takes. docs/internals/clock.md gives the fit and its error.

The cube's two products, the vector cores' softmax and the reads from HBM overlap in part.
"""

from typing import Any, NamedTuple

import numpy as np

from catlass_templates import Chip
from catlass_templates.chips import CUBE_FP16_FLOP_PER_CYCLE
from torch_npu_inductor.simulator.clock import fitted
from torch_npu_inductor.simulator.clock.launch import Launch
from torch_npu_inductor.simulator.clock.vector_work import ELEMENTS_PER_CYCLE

_FRACTAL = 16
_ROWS_OF_A_TASK = 128
_USUAL_FEATURES = 2 * 128
# Causal attention skips whole blocks of keys. On Atlas A2, the cube's busy time in a training
# profile gives their size; on Ascend 950, causal over unmasked time does.
_KEY_BLOCK = {2201: 512, 3510: 128}
_BACKWARD_OVER_FORWARD = 5 / 2  # In matrix products.


class Rates(NamedTuple):
    setup_ns: float
    task_ns: float
    """For each block of queries that a core takes in turn."""
    cube_efficiency: float
    wide_slowdown: float
    """Of the cube, with heads of more than 128 features."""
    passes: float
    """Of the vector cores, over each score."""
    mask_passes: float
    overlap: float
    """The norm that joins the times: 1 adds them, and a large one takes the longest."""


class Attention(NamedTuple):
    """One call's work. Each field may be an array, with one entry for each call."""

    tasks: Any = 0
    scores: Any = 0
    masked_scores: Any = 0
    flops: Any = 0
    """In the time of 16-bit ones, with rows padded to whole fractals."""
    wide_flops: Any = 0


def work_of(
    chip: Chip,
    *,
    key_heads: int,
    heads: int,
    queries: int,
    keys: int,
    features: int,
    masked: bool = False,
    first_visible: int | None = None,
    backward: bool = False,
    slowdown: float = 1,
) -> Attention:
    """Heads are counted over the whole batch. `features` are a key's and a value's together.

    If it is causal, the first query sees `first_visible` keys, and each later one a key more.
    """
    if not (heads and queries):
        return Attention()
    mean_keys = float(keys)
    if first_visible is not None:
        block = _KEY_BLOCK[chip.arch.number]
        blocks = np.ceil((first_visible + np.arange(queries)) / block)
        mean_keys = float(np.clip(blocks * block, 0, keys).mean())
    rows = heads // key_heads * queries  # The heads that share keys are multiplied as one.
    scale = _BACKWARD_OVER_FORWARD if backward else 1
    scores = scale * heads * queries * mean_keys
    flops = 2 * slowdown * scores * features * (-(-rows // _FRACTAL) * _FRACTAL / rows)
    tasks = key_heads * -(-rows // _ROWS_OF_A_TASK)
    return Attention(tasks, scores, scores * masked, flops, flops * (features > _USUAL_FEATURES))


def rates_on(chip: Chip) -> Rates:
    return Rates(**fitted.ATTENTION[chip.arch.number])


def cores_for(work: Attention, chip: Chip) -> Any:
    """Cube cores, each with its two vector cores."""
    return np.clip(work.tasks, 1, chip.cube_cores)


def time_ns(work: Attention, hbm_ns: Any, chip: Chip, rates: Rates, launch: Launch) -> Any:
    """The time of `work` when what the L2 lacks takes `hbm_ns` to come."""
    cores = cores_for(work, chip)
    cycle_ns = 1e3 / chip.mhz / cores
    flops = work.flops + work.wide_flops * (rates.wide_slowdown - 1)
    cube = flops / (CUBE_FP16_FLOP_PER_CYCLE * rates.cube_efficiency)
    passes = work.scores * rates.passes + work.masked_scores * rates.mask_passes
    tasks_ns = np.ceil(work.tasks / cores) * rates.task_ns
    vector_ns = passes / (2 * ELEMENTS_PER_CYCLE) * cycle_ns + tasks_ns
    times = cube * cycle_ns, vector_ns, hbm_ns
    work_ns = sum(time**rates.overlap for time in times) ** (1 / rates.overlap)
    return launch.time_ns(cores, 2 * cores) + rates.setup_ns + work_ns
