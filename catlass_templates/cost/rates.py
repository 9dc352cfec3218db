"""The cost model's constants. Times are in a core's cycles, and rates in bytes a cycle a core.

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

    launch_us: Any
    core_us: Any  # For each cube core that a launch starts.
    mixed_us: Any  # For a launch that starts vector cores too.
    mixed_core_us: Any  # For each cube core of such a launch.
    once_us: Any  # However many launches there are.
    hbm_share: Any  # Of the nominal rate.
    least_load: Any  # However small it is.
    load_setup: Any
    request: Any  # For each aligned piece of a row that a load asks L2 for.
    miss: Any  # For each line that the load is the first to read.
    store_request: Any
    latency: Any  # From the end of a transfer until its data can be used.
    slice_latency: Any  # From L1 through L0 to a finished product.
    vector_copy: Any  # The fixed cost of a copy to or from a vector core.
    overlap: Any  # The larger, the less two nearly saturated resources hold each other up.
    evenness: Any  # How many of its share of the ragged tiles the busiest core goes without.


PUBLISHED: dict[int, dict[str, float]] = {
    2201: {"cube": 4096, "to_l0a": 256, "to_l0b": 128, "load": 153, "store": 121, "l2": 110},
    3510: {"cube": 4096, "to_l0a": 256, "to_l0b": 256, "load": 106, "store": 85, "l2": 100},
}
LEAST_STORE = {2201: 85, 3510: 136}
VECTOR_LANES = 64
FLOAT32_SLOWDOWN = {2201: 4, 3510: 16}
HF32_SLOWDOWN = 2
