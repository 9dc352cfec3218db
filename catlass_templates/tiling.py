"""How the built-in kernels cut a matmul into tiles and walk them."""

from dataclasses import dataclass
from typing import Literal

FRACTAL = 16
MX_PAIR_DEPTH = 64  # Each 32 elements along k share a scale, and strides count the scales in pairs.
MX_SCALE_DEPTH = 1024  # Of k, whose scales one load takes.


@dataclass(frozen=True)
class Tiling:
    """Tiles of m × n, taken through L1 `k` deep in `stages` buffers, and through L0 `l0_k` deep.

    The cores walk bands of tiles that are `group` thick `along` m or n.
    """

    m: int
    n: int
    k: int
    l0_k: int
    stages: int = 2
    group: int = 3
    along: Literal["m", "n"] = "m"
    splits: int = 1
    """That many ranges of k are summed apart, and then added."""
    stream: bool = False
    """Stream-K: all cores share the tiles of the last wave, each taking a range of k."""
    a_slots: int = 0
    """Unless 0, `a` stays resident in L1, in this many tiles. Make it a multiple of the steps."""
    b_slots: int = 0
    matrices: int = 1
    """How many matrices of a batch one step loads, if each fits a tile."""
    repack: Literal["", "a", "b", "ab"] = ""
    """The operands that are first copied into FRACTAL_NZ."""
    stagger: bool = False
    """Cores that share a tile start at different k, and so take turns to fetch it from HBM."""
    on_cube: bool = False
    """The cube cores add the ranges of split-K or stream-K, so no vector core has to start."""
    cores: int = 0
    """Unless 0, the most cube cores to start. A few can saturate HBM, and they start sooner."""
    lead: int = 0
    """The tiles that each core takes from the originals while the operands are being repacked."""
    bypass: bool = False
    """Tiles of `b` that only one core reads come straight from HBM, past the L2."""
    carry: bool = False
    """The slots hold only a tile's last steps, and the core's next tile starts with those."""

    @property
    def has_ranges(self) -> bool:
        """Whether some sums are taken in parts, each over a range of k."""
        return self.splits > 1 or self.stream


def tile_step(itemsize: int) -> int:
    """What a tile's sides are multiples of."""
    return 2 * FRACTAL if itemsize == 1 else FRACTAL


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, step: int = FRACTAL) -> int:
    return ceil_div(size, step) * step


def evened(size: int, side: int, beside: int, cores: int) -> int:
    """The shortest side for which `beside` strips of tiles take no more waves than with `side`."""
    return round_up(ceil_div(size, round_up(beside * ceil_div(size, side), cores) // beside))
