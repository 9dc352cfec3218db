"""How long work on the vector cores takes: the vendor's operators, and Triton's kernels.

The transfers and the arithmetic overlap in part.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from catlass_templates import Chip
from torch_npu_inductor.simulator.clock import fitted, vector_work
from torch_npu_inductor.simulator.clock.launch import Launch
from torch_npu_inductor.simulator.clock.memory import Memory

# The profiles show that elementwise work gets a core for each 4 KiB of a tensor.
_BYTES_FOR_A_CORE = 4096


class Rates(NamedTuple):
    latency_ns: float
    """The first read and the last write, which nothing overlaps."""
    core_gb_s: float
    """What one core moves to and from L2."""
    overlap: float
    """The norm that joins the times: 1 adds them, and a large one takes the longest."""


class Overhead(NamedTuple):
    """What a kind of operator costs beyond elementwise work."""

    setup_ns: Any = 0.0
    core_ns: Any = 0.0
    """For each core: they queue for the operator's code and its shared operands."""
    row_ns: Any = 0.0
    """For each row that a core takes in turn."""
    passes: Any = 0.0
    """Over each element."""


class Job(NamedTuple):
    """One kernel's work. Each field may be an array, with one entry for each kernel."""

    moved_bytes: Any
    parts: Any
    """How many cores could share it."""
    element_passes: Any = 0
    elements: Any = 0
    rows: Any = 0


def elementwise(sizes: Sequence[int], element_passes: float = 0, elements: int = 0) -> Job:
    """Work on tensors of `sizes` bytes that can be cut anywhere."""
    parts = math.ceil(max(sizes, default=0) / _BYTES_FOR_A_CORE)
    return Job(sum(sizes), parts, element_passes, elements)


def by_rows(sizes: Sequence[int], rows: int, elements: int) -> Job:
    """Work that gives whole rows to each core. Its arithmetic is in its kind's `Overhead`."""
    return Job(sum(sizes), rows, 0, elements, rows)


def rates_on(chip: Chip) -> Rates:
    return Rates(**fitted.VECTOR[chip.arch.number])


def overhead_of(kind: str, chip: Chip) -> Overhead:
    """A kind with no times on this architecture is charged as on Atlas A2."""
    known = fitted.OPERATORS[2201] | fitted.OPERATORS[chip.arch.number]
    return Overhead(**known.get(kind, {}))


def cores_for(job: Job, chip: Chip) -> Any:
    return np.clip(job.parts, 1, chip.vector_cores)


def time_ns(
    job: Job,
    overhead: Overhead,
    missed: Any,
    chip: Chip,
    rates: Rates,
    launch: Launch,
    memory: Memory,
) -> Any:
    """The time of `job` when the L2 lacks `missed` bytes of it."""
    cores = cores_for(job, chip)
    passes = (job.element_passes + job.elements * overhead.passes) / vector_work.ELEMENTS_PER_CYCLE
    serving_ns = memory.serving_ns(np.maximum(job.moved_bytes, missed), missed, chip)
    moving_ns = memory.transfers_ns(job.moved_bytes / rates.core_gb_s / cores, serving_ns)
    times = moving_ns, passes * 1e3 / chip.mhz / cores
    streaming_ns = sum(time**rates.overlap for time in times) ** (1 / rates.overlap)
    setup_ns = overhead.setup_ns + cores * overhead.core_ns
    rows_ns = np.ceil(job.rows / cores) * overhead.row_ns
    return launch.time_ns(0, cores) + rates.latency_ns + setup_ns + rows_ns + streaming_ns
