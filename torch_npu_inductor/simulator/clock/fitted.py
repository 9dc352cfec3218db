"""The clock's fitted constants, by architecture. benchmarks/fit_clock.py writes this."""

LAUNCH: dict[int, dict[str, float]] = {
    2201: {"fixed_ns": 566.0, "vector_core_ns": 41.3, "cube_core_ns": 195.0, "mixed_ns": 4100.0},
    3510: {"fixed_ns": 566.0, "cube_core_ns": 93.0, "vector_core_ns": 10.3, "mixed_ns": 2730.0},
}
MEMORY: dict[int, dict[str, float]] = {
    2201: {
        "transfer_mhz": 1850.0,
        "miss_ns": 2.1,
        "l2_gb_s": 192.0,
        "hbm_efficiency": 0.868,
        "most_fill_gb_s": 1390.0,
        "conflict_slowdown": 1.43,
        "overlap": 3.13,
    },
    3510: {
        "transfer_mhz": 1650.0,
        "miss_ns": 0.0,
        "l2_gb_s": 165.0,
        "conflict_slowdown": 1.0,
        "hbm_efficiency": 0.98,
        "most_fill_gb_s": 4000.0,
        "overlap": 3.13,
    },
}
MATMUL: dict[int, dict[str, float]] = {
    2201: {
        "core_gb_s": 263.0,
        "step_ns": 259.0,
        "request_share": 1.0,
        "mixed_step_ns": 311.0,
        "waiting": 0.348,
        "scaling_passes": 7.36,
        "latency_ns": 1070.0,
    },
    3510: {
        "core_gb_s": 175.0,
        "step_ns": 0.0,
        "request_share": 0.5,
        "waiting": 0.0,
        "mixed_step_ns": 99.8,
        "scaling_passes": 6.24,
        "latency_ns": 466.0,
    },
}
VECTOR: dict[int, dict[str, float]] = {
    2201: {"latency_ns": 1070.0, "core_gb_s": 72.0, "overlap": 13.7},
    3510: {"latency_ns": 466.0, "core_gb_s": 130.0, "overlap": 4.06},
}
OPERATORS: dict[int, dict[str, dict[str, float]]] = {
    2201: {
        "softmax": {"setup_ns": 4890.0, "core_ns": 123.0, "row_ns": 35.0, "passes": 24.0},
        "broadcast": {"setup_ns": 5110.0, "core_ns": 23.6, "passes": 3.53},
        "add_rms_norm": {"setup_ns": 238.0, "core_ns": 89.6, "row_ns": 397.0, "passes": 28.7},
        "dynamic_quant": {"setup_ns": 1140.0, "core_ns": 110.0, "row_ns": 166.0, "passes": 12.9},
        "layer_norm": {"setup_ns": 2280.0, "core_ns": 140.0, "row_ns": 98.9, "passes": 10.5},
        "rms_norm": {"setup_ns": 2120.0, "core_ns": 179.0, "row_ns": 2.53, "passes": 16.6},
        "swiglu": {"setup_ns": 1410.0, "core_ns": 91.1, "row_ns": 46.3, "passes": 11.1},
        "transpose": {"setup_ns": 1130.0, "core_ns": 351.0, "passes": 4.52},
        "reduction": {"setup_ns": 1920.0, "core_ns": 277.0, "passes": 12.3},
    },
    3510: {
        "swiglu": {"setup_ns": 571.0, "core_ns": 12.7, "row_ns": 7.1, "passes": 10.4},
        "dynamic_quant": {"setup_ns": 828.0, "core_ns": 20.0, "row_ns": 13.8, "passes": 8.03},
        "broadcast": {"setup_ns": 438.0, "core_ns": 9.32, "passes": 4.37},
        "rms_norm": {"setup_ns": 627.0, "core_ns": 14.2, "row_ns": 7.72, "passes": 7.26},
        "softmax": {"setup_ns": 893.0, "core_ns": 22.1, "row_ns": 0.915, "passes": 6.62},
    },
}
ATTENTION: dict[int, dict[str, float]] = {
    2201: {
        "setup_ns": 14000.0,
        "task_ns": 2030.0,
        "cube_efficiency": 1.0,
        "wide_slowdown": 1.0,
        "passes": 9.97,
        "mask_passes": 6.23,
        "overlap": 1.25,
    },
    3510: {
        "setup_ns": 6440.0,
        "task_ns": 473.0,
        "cube_efficiency": 1.0,
        "wide_slowdown": 2.29,
        "passes": 5.26,
        "mask_passes": 2.9,
        "overlap": 4.43,
    },
}
SOCS: dict[str, dict[str, float]] = {"Ascend910B4-1": {"few_rows_slowdown": 2.34}}
