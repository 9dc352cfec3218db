"""The cost model's fitted constants. benchmarks/fit_cost_model.py writes this."""

FITTED_ON = {
    2201: "Ascend910B1, from times in simulated µs",
    3510: "Ascend950PR_9589, from times in simulated µs",
}
FITTED: dict[int, dict[str, float]] = {
    2201: {
        "launch_us": 1.36,
        "core_us": 0.131,
        "mixed_us": 5.3,
        "mixed_core_us": 0.0823,
        "once_us": 0.0969,
        "hbm_share": 0.791,
        "least_load": 842.0,
        "load_setup": 213.0,
        "request": 3.9,
        "miss": 2.61,
        "store_request": 3.91,
        "latency": 16.4,
        "slice_latency": 28.4,
        "vector_copy": 14.4,
        "overlap": 15.6,
        "evenness": 14.1,
    },
    3510: {
        "launch_us": 0.701,
        "core_us": 0.0591,
        "mixed_us": 2.74,
        "mixed_core_us": 0.0322,
        "once_us": 0.262,
        "hbm_share": 0.984,
        "least_load": 146.0,
        "load_setup": 0.276,
        "request": 2.49,
        "miss": 0.00683,
        "store_request": 6.27,
        "latency": 230.0,
        "slice_latency": 17.7,
        "vector_copy": 6.58,
        "overlap": 13.7,
        "evenness": 1.15,
    },
}
