"""What is counted of a kernel's work. Each array runs over the configs."""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any  # Of numpy, or a number that is the same for all configs.


class Copy(NamedTuple):
    """Instructions between global memory and a cube core, and what each one moves."""

    instructions: Array
    requests: Array
    bytes: Array
    converts: Array = 0  # From rows to fractals.


class Tile(NamedTuple):
    """A whole tile, on one core. `a` and `b` are one step's loads."""

    steps: Array
    stages: Array
    first_step: Array  # As a share of the first wave.
    last_step: Array
    slices: Array
    products: Array  # In the time of 16-bit ones.
    a_bytes: Array
    b_bytes: Array
    a: Copy
    b: Copy
    bias: Copy
    store: Copy
    fills_l0c: Array
    waste: Array  # By how much the mean tile is smaller.
    uneven_waste: Array  # What one ragged tile saves of a core's work.


class Burst(NamedTuple):
    """Staggered cores fetch these bytes from HBM in only this share of their steps."""

    bytes: Array
    share: Array


class Waves(NamedTuple):
    """Rows for the first wave, the rest of the first band, the other full waves, and the last."""

    is_later: Array
    turns: Array  # Tiles on the busiest core.
    a_share: Array  # Of the tiles, those that load it.
    b_share: Array
    missed_lines: Array  # That a core waits for, whether it or another fetches them.
    l2_bytes: Array  # All that the cores move, whether L2 holds it or not.
    carried: Array  # The share of the steps that find one operand in L1.
    conflicting: Array  # The share of those in rows that get in each other's way there.
    hbm_bytes: Array
    bypassing_bytes: Array  # Of those.
    a_burst: Burst
    b_burst: Burst


class VectorWork(NamedTuple):
    """Of the busiest vector core, but `hbm_bytes` is of all."""

    chunks: Array
    reads: Array
    read_bytes: Array
    operations: Array
    written_bytes: Array
    hbm_bytes: Array = 0


class Adding(NamedTuple):
    """The rows of partial sums that the busiest cube core adds up, and the work for each."""

    rows: Array
    products: Array
    b_bytes: Array
    load_requests: Array


class Lead(NamedTuple):
    """The steps that a core takes on the originals while they are repacked, and one's loads."""

    steps: Array
    a: Copy
    b: Copy
    hbm_bytes: Array  # That the repacking moves meanwhile.


class Work(NamedTuple):
    launches: Array
    started: Array  # Cube cores, over all the launches.
    mixed: Array  # Whether the launches start vector cores too.
    tile: Tile
    waves: Waves
    last_bytes: Array  # That the last wave writes.
    finish: VectorWork  # For each tile.
    repack: VectorWork
    reduce: VectorWork
    adding: Adding
    lead: Lead
