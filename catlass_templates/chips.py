"""What each Ascend SoC has: cores, clock, buffers and memory.

Core counts, clocks and sizes are from the platform files of Huawei's CANN runtime. HBM rates are
nominal, from MindStudio's msmodeling and the Ascend 950 white paper.
"""

import difflib
from dataclasses import dataclass, replace

from catlass_templates.errors import UnknownChip

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CUBE_FP16_FLOP_PER_CYCLE = 8192
CONFLICTING_PITCH_BYTES = (
    32 * KIB
)  # On Atlas A2, rows that far apart get in each other's way in L2.


@dataclass(frozen=True)
class Architecture:
    """One core's buffers. `number` is the value of `CATLASS_ARCH` and `__NPU_ARCH__`."""

    number: int
    name: str
    l0c_bytes: int
    ub_bytes: int
    bias_table_bytes: int
    fixpipe_buffer_bytes: int
    l1_bytes: int = 512 * KIB
    l0a_bytes: int = 64 * KIB
    l0b_bytes: int = 64 * KIB

    @property
    def staggers(self) -> bool:
        """Whether cores do well to start at different k: on A2, a load that misses L2 is slower."""
        return self.number == 2201


ATLAS_A2 = Architecture(2201, "Atlas A2/A3", 128 * KIB, 192 * KIB, 1 * KIB, 2 * KIB)
ASCEND_950 = Architecture(3510, "Ascend 950", 256 * KIB, 248 * KIB, 4 * KIB, 4 * KIB)


@dataclass(frozen=True)
class Chip:
    name: str
    arch: Architecture
    cube_cores: int
    mhz: int
    l2_bytes: int
    hbm_bytes: int
    hbm_gb_s: float

    @property
    def vector_cores(self) -> int:
        return 2 * self.cube_cores

    @property
    def peak_fp16_tflops(self) -> float:
        return self.cube_cores * self.mhz * CUBE_FP16_FLOP_PER_CYCLE / 1e6


def _atlas(names: str, cores: int, mhz: int, l2_mib: int = 192, hbm_gib: int = 64) -> list[Chip]:
    # The 32 GiB parts have half the stacks; where no rate is published, that is assumed.
    rate = 1759 * hbm_gib / 64
    return [
        Chip(f"Ascend910{name}", ATLAS_A2, cores, mhz, l2_mib * MIB, hbm_gib * GIB, rate)
        for name in names.split()
    ]


def _ascend950(names: str, l2_mib: int, hbm_gib: int, hbm_gb_s: float) -> list[Chip]:
    # The third character of the model number gives the cube cores and their clock.
    cores = {"7": (28, 1650), "8": (32, 1650), "9": (36, 1800), "A": (36, 1800), "0": (8, 1650)}
    chips = []
    for name in names.split():
        count, mhz = (4, 1650) if name == "PR_950z" else cores[name[5]]
        sizes = l2_mib * MIB, hbm_gib * GIB
        chips.append(Chip(f"Ascend950{name}", ASCEND_950, count, mhz, *sizes, hbm_gb_s))
    return chips


# A 950 with no published HBM rate gets 50 GB/s for each byte per cycle in its platform file,
# the ratio of those that have one.
CHIPS = {
    chip.name: chip
    for group in (
        _atlas("B1 _9391 _9392", 24, 1850),
        _atlas("B2 B2C _9381 _9382", 24, 1800),
        _atlas("B3 _9372", 20, 1800),
        _atlas("B4", 20, 1500, l2_mib=96, hbm_gib=32),
        _atlas("_9363", 20, 1500, l2_mib=168, hbm_gib=32),
        # Profiles of this part stream 1,100 GB/s, which half the stacks could not.
        [replace(*_atlas("B4-1", 20, 1500, l2_mib=168, hbm_gib=32), hbm_gb_s=1759)],
        _atlas("_9362", 20, 1500, l2_mib=168),
        _ascend950("DT_9571 DT_9581 DT_9581x DT_9591 DT_95A1", 128, 144, 4000),
        _ascend950("DT_9572 DT_9582 DT_9582x DT_9592 DT_95A2", 128, 96, 4000),
        _ascend950("DT_9573 DT_9583", 112, 126, 3500),
        _ascend950("DT_9574 DT_9584", 112, 84, 3500),
        _ascend950("DT_9575 DT_9585 DT_9595", 128, 96, 3050),
        _ascend950("DT_9576 DT_9586 DT_9596", 128, 64, 3050),
        _ascend950("DT_9577 DT_9587", 112, 84, 2700),
        _ascend950("DT_9578 DT_9588", 112, 56, 2700),
        _ascend950("DT_950x", 32, 24, 950),
        _ascend950("DT_950y", 32, 16, 700),
        _ascend950("PR_9579 PR_9589 PR_9599", 128, 128, 1600),
        _ascend950("PR_957b PR_957bx PR_958b", 112, 112, 1400),
        _ascend950("PR_957c", 112, 84, 1400),
        _ascend950("PR_957d", 96, 96, 1150),
        _ascend950("PR_950z", 16, 24, 200),
    )
    for chip in group
}
_BY_FOLDED_NAME = {name.casefold(): chip for name, chip in CHIPS.items()}


def chip_named(name: str) -> Chip:
    """The chip with this SoC name, in any letter case."""
    folded = name.strip().casefold()
    if folded in _BY_FOLDED_NAME:
        return _BY_FOLDED_NAME[folded]
    nearest = difflib.get_close_matches(folded, _BY_FOLDED_NAME, n=3, cutoff=0)
    raise UnknownChip(
        f"{name!r} is not a known Atlas A2, Atlas A3 or Ascend 950 SoC. The nearest names are "
        f"{', '.join(_BY_FOLDED_NAME[near].name for near in nearest)}."
    )
