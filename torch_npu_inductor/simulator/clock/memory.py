"""How fast global memory serves the cores. One rule serves our kernels and the vendor's.

Lines that the L2 holds and lines that come from HBM take turns, so their times add. The nearer
the cores come to asking for all that memory gives, the longer each of their transfers takes.
"""

import dataclasses
from typing import Any

from catlass_templates import Chip
from catlass_templates.chips import CONFLICTING_PITCH_BYTES
from torch_npu_inductor.simulator.clock import fitted


@dataclasses.dataclass(frozen=True)
class Memory:
    """`NpuSimMemoryRates` in npu_sim.h, through which the kernels' clock gets these figures."""

    transfer_mhz: float
    """The clock of a core's ways to global memory. They do not speed up with the core's own."""
    miss_ns: float
    """What a core waits for each line of a strided read that the L2 lacks."""
    l2_gb_s: float
    """For each cube core that the chip has. All cores share the total."""
    conflict_slowdown: float
    """Of the L2, for short rows that are a multiple of 32 KiB apart."""
    hbm_efficiency: float
    most_fill_gb_s: float
    """Between HBM and the L2. What bypasses the L2 may be faster."""
    overlap: float
    """The norm that joins a core's time and memory's: 1 adds them, a large one takes the longer."""

    def hits_ns(self, size: Any, chip: Chip, pitch_bytes: Any = 0) -> Any:
        conflicts = (pitch_bytes > 0) & (pitch_bytes % CONFLICTING_PITCH_BYTES == 0)
        slowdown = 1 + conflicts * (self.conflict_slowdown - 1)
        return size * slowdown / (self.l2_gb_s * chip.cube_cores)

    def misses_ns(self, size: Any, chip: Chip) -> Any:
        return size / min(chip.hbm_gb_s * self.hbm_efficiency, self.most_fill_gb_s)

    def bypassing_ns(self, size: Any, chip: Chip) -> Any:
        return size / (chip.hbm_gb_s * self.hbm_efficiency)

    def serving_ns(self, moved: Any, missed: Any, chip: Chip) -> Any:
        return self.hits_ns(moved - missed, chip) + self.misses_ns(missed, chip)

    def transfers_ns(self, core_ns: Any, memory_ns: Any) -> Any:
        """For transfers that would take a core, and memory, that long if the other never lagged."""
        return (core_ns**self.overlap + memory_ns**self.overlap) ** (1 / self.overlap)


def memory_of(chip: Chip) -> Memory:
    return Memory(**fitted.MEMORY[chip.arch.number])
