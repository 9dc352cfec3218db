"""The cost model's constants. Times are in cycles, and rates in bytes a cycle a core.

Transfers to and from global memory have a clock of their own, which `transfer_mhz` gives.
Published rates are from the CANN runtime's platform files and MindStudio's msopprof and mskpp.
benchmarks/fit_cost_model.py writes the fitted ones.
"""

from typing import Any, NamedTuple


class Rates(NamedTuple):
    """Each is a number, or an array with a value for each of several chips that might be."""

    cube: Any  # Products of 16-bit numbers in a cycle.
    to_l0a: Any
    to_l0b: Any
    load: Any
    store: Any
    least_store: Any  # However small it is.
    l2: Any
    vector: Any  # Floats in a cycle.
    transfer_mhz: Any

    launch_us: Any
    core_us: Any  # For each cube core that a launch starts.
    mixed_us: Any  # For a launch that starts vector cores too.
    mixed_core_us: Any  # For each cube core of such a launch.
    once_us: Any  # However many launches there are.
    barrier_us: Any  # Among all cores.
    hbm_share: Any  # Of the nominal rate.
    fill_gb_s: Any  # The most that comes through L2 from HBM.
    conflict: Any  # How much longer L2 takes for rows that are a multiple of 32 KiB apart.
    least_load: Any  # However small it is.
    load_setup: Any
    request: Any  # For each aligned piece of a row that a load asks L2 for.
    miss: Any  # For each line that the load is the first to read.
    store_request: Any
    latency: Any  # From the end of a transfer until its data can be used.
    slice_latency: Any  # From L1 through L0 to a finished product.
    vector_copy: Any  # The fixed cost of a copy to or from a vector core.
    overlap: Any  # The larger, the less two nearly saturated resources hold each other up.
    queueing: Any  # The same for a core's loads and the memory that all cores share.
    carrying: Any  # How many steps run at the cube's pace for each one that is carried.
    lead_delay: Any  # The share of its time in HBM by which repacking holds up a lead.
    evenness: Any  # How many of its share of the ragged tiles the busiest core goes without.


PUBLISHED: dict[int, dict[str, float]] = {
    2201: {"cube": 4096, "to_l0a": 256, "to_l0b": 128, "load": 153, "store": 121, "l2": 104}
    | {"least_store": 85, "transfer_mhz": 1850},
    3510: {"cube": 4096, "to_l0a": 256, "to_l0b": 256, "load": 106, "store": 85, "l2": 100}
    | {"least_store": 136, "transfer_mhz": 1650},
}
VECTOR_LANES = 64
FLOAT32_SLOWDOWN = {2201: 4, 3510: 16}
HF32_SLOWDOWN = 2
