"""The cost model's fitted constants. benchmarks/fit_cost_model.py writes this."""

FITTED_ON = {
    2201: "Ascend910B1, from times in simulated µs",
    3510: "Ascend950PR_9589, from times in simulated µs",
}
FITTED: dict[int, dict[str, float]] = {
    2201: {
        "launch_us": 1.9,
        "core_us": 0.135,
        "mixed_us": 4.84,
        "mixed_core_us": 0.083,
        "once_us": 0.108,
        "hbm_share": 0.792,
        "least_load": 823.0,
        "load_setup": 161.0,
        "request": 3.93,
        "miss": 3.44,
        "store_request": 4.28,
        "latency": 30.0,
        "slice_latency": 80.1,
        "vector_copy": 13.7,
        "overlap": 26.8,
        "evenness": 3.0,
    },
    3510: {
        "launch_us": 1.7,
        "core_us": 0.056,
        "mixed_us": 2.85,
        "mixed_core_us": 0.021,
        "once_us": 0.405,
        "hbm_share": 0.977,
        "least_load": 137.0,
        "load_setup": 0.326,
        "request": 2.46,
        "miss": 0.0087,
        "store_request": 6.38,
        "latency": 172.0,
        "slice_latency": 16.2,
        "vector_copy": 6.69,
        "overlap": 22.7,
        "evenness": 0.816,
    },
}
