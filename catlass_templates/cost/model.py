"""How long a config's work takes at given rates. docs/internals/tuner.md explains the formulas."""

import functools
from collections.abc import Sequence

import numpy as np

from catlass_templates.chips import Chip
from catlass_templates.cost.counts import Array, Copy, VectorWork, Work
from catlass_templates.cost.fit import FITTED
from catlass_templates.cost.rates import PUBLISHED, VECTOR_LANES, Rates
from catlass_templates.cost.work import count
from catlass_templates.graph.fusion import Computation
from catlass_templates.tiling import Tiling

_ADDING_LATENCY = 750  # From the last partial sum's store to the first load's data, and back out.
_LEAD_SLOWDOWN = 1.2  # Of loads that miss L2 while the vector cores take their share of HBM.


def predict_us(tilings: Sequence[Tiling], problem: Computation, chip: Chip) -> Array:
    return times_us(count(tilings, problem, chip), chip, rates_of(chip))


def rates_of(chip: Chip) -> Rates:
    number = chip.arch.number
    published = PUBLISHED[number] | {"vector": VECTOR_LANES}
    return Rates(**published, **FITTED[number])


def times_us(work: Work, chip: Chip, rates: Rates) -> Array:
    """One time for each config. Rates of shape (chips, 1, 1) give a row for each chip."""
    bypassing = chip.hbm_gb_s * 1000 / chip.mhz * rates.hbm_share
    hbm = np.minimum(bypassing, rates.fill_gb_s * 1000 / chip.mhz)
    transfer_cycle = chip.mhz / rates.transfer_mhz
    l2 = chip.cube_cores * rates.l2 / transfer_cycle
    tile, waves = work.tile, work.waves

    def together(*times: Array, norm: Array = rates.overlap) -> Array:
        """The slowest of things that overlap, and a little more if another is nearly as slow."""
        most = functools.reduce(np.maximum, times) + 1e-9
        return most * sum((time / most) ** norm for time in times) ** (1 / norm)

    def load(copy: Copy) -> Array:
        moving = np.maximum(copy.requests * rates.request, copy.bytes / rates.load)
        least = rates.least_load * copy.converts
        return copy.instructions * np.maximum(least, rates.load_setup + moving) * transfer_cycle

    def on_vectors(job: VectorWork) -> tuple[Array, Array]:
        """A vector core's time for it, and the part of that by which its three pipes lag."""
        reading = job.reads * rates.vector_copy + job.read_bytes / rates.load
        computing = job.operations / rates.vector
        writing = job.chunks * rates.vector_copy + job.written_bytes / rates.store
        reading, writing = reading * transfer_cycle, writing * transfer_cycle
        slowest = np.maximum(np.maximum(reading, writing), computing)
        lag = (reading + computing + writing - slowest) / np.maximum(job.chunks, 1)
        return slowest, lag + 3 * rates.latency * (job.chunks > 0)

    # One tile on one core.
    cube = tile.products / rates.cube
    to_l0 = tile.a_bytes / rates.to_l0a + tile.b_bytes / rates.to_l0b
    in_turn = cube + to_l0 + tile.slices * rates.slice_latency
    multiplying = np.maximum(np.maximum(cube, to_l0), in_turn / 2)
    storing = np.maximum(tile.store.requests * rates.store_request, tile.store.bytes / rates.store)
    storing = storing * transfer_cycle
    stall = tile.fills_l0c * np.maximum(0, storing - multiplying / tile.slices)
    finishing, finishing_lag = on_vectors(work.finish)
    load_a, load_b = load(tile.a), load(tile.b)

    # Each stretch of waves takes as long as the busiest core, L2 or HBM needs.
    saved = np.maximum(0, tile.waste - rates.evenness * tile.uneven_waste)
    turns = waves.turns * (1 - saved)
    # A ragged tile saves on the loads of only one of its operands.
    loads = waves.turns * (1 - saved / 2) * tile.steps
    loading = loads * (load_a * waves.a_share + load_b * waves.b_share)
    loading = loading + turns * load(tile.bias) + rates.miss * transfer_cycle * waves.missed_lines
    hits = np.maximum(waves.l2_bytes - waves.hbm_bytes, 0) * (
        1 + rates.conflict * waves.conflicting
    )
    filled = waves.hbm_bytes - waves.bypassing_bytes
    serving = hits / l2 + filled / hbm + waves.bypassing_bytes / bypassing
    supplying = together(loading, serving, norm=rates.queueing)
    computing = turns * (multiplying + stall * waves.is_later)
    handing_over = (supplying + computing + turns * tile.steps * rates.latency) / tile.stages
    draining = turns * waves.is_later * np.maximum(storing, finishing)
    # Nothing overlaps the first step's load, or the last one's arithmetic.
    is_first = 1 - waves.is_later
    stretches = together(
        np.maximum(computing, handing_over) + is_first * supplying * tile.first_step,
        supplying + is_first * computing * tile.last_step,
        draining,
    )
    unhindered = np.minimum(waves.carried * rates.carrying, 1)
    stretches = stretches - unhindered * (
        stretches - together(computing, supplying * 2 / 3, draining)
    )
    waits = (
        each.bytes / bypassing - stretches * each.share for each in (waves.a_burst, waves.b_burst)
    )
    stretches = stretches + np.maximum(np.maximum(*waits), 0)

    last_store = np.maximum(storing + finishing, work.last_bytes / hbm) + finishing_lag
    cycles = stretches.sum(axis=-2, keepdims=True) + last_store
    for job in (work.repack, work.reduce):
        slowest, lag = on_vectors(job)
        cycles = cycles + together(slowest, job.hbm_bytes / hbm, norm=rates.queueing) + lag
    adding, lead = work.adding, work.lead
    row = np.maximum(adding.products / rates.cube, adding.b_bytes / rates.to_l0b)
    row = np.maximum(row, rates.least_store)
    fetching = np.maximum(rates.least_load, adding.rows * adding.load_requests * rates.request)
    cycles = cycles + adding.rows * row + (adding.rows > 0) * (fetching + _ADDING_LATENCY)
    unpacked = _LEAD_SLOWDOWN * (load(lead.a) + load(lead.b))
    cycles = cycles + lead.steps * np.maximum(unpacked - multiplying / tile.steps, 0)
    cycles = cycles + rates.lead_delay * lead.hbm_bytes / hbm
    starting = work.launches * (rates.launch_us + work.mixed * rates.mixed_us)
    starting = starting + work.started * (rates.core_us + work.mixed * rates.mixed_core_us)
    barriers = (work.adding.rows + work.reduce.chunks > 0) * 1 + (work.repack.chunks > 0)
    times: Array = rates.once_us + starting + barriers * rates.barrier_us + cycles / chip.mhz
    return times[..., 0, :]
