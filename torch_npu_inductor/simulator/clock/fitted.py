"""The clock's fitted constants, by architecture. benchmarks/fit_clock.py writes this."""

LAUNCH: dict[int, dict[str, float]] = {
    2201: {"fixed_ns": 566.0, "vector_core_ns": 41.3, "cube_core_ns": 137.0, "mixed_ns": 4780.0},
    3510: {"fixed_ns": 566.0, "cube_core_ns": 56.2, "vector_core_ns": 10.3, "mixed_ns": 2850.0},
}
MATMUL: dict[int, dict[str, float]] = {
    2201: {
        "hbm_efficiency": 0.79,
        "cube_efficiency": 0.876,
        "l2_bytes_per_cycle": 98.8,
        "overlap": 1.86,
        "step_cycles": 454.0,
        "misalignment": 0.514,
        "scaling_passes": 9.04,
        "latency_ns": 1040.0,
    },
    3510: {
        "hbm_efficiency": 0.98,
        "cube_efficiency": 0.999,
        "l2_bytes_per_cycle": 102.0,
        "overlap": 1.56,
        "step_cycles": 254.0,
        "misalignment": 0.102,
        "scaling_passes": 5.0,
        "latency_ns": 517.0,
    },
}
VECTOR: dict[int, dict[str, float]] = {
    2201: {"latency_ns": 1040.0, "bytes_per_cycle": 27.6, "overlap": 9.79},
    3510: {"latency_ns": 517.0, "bytes_per_cycle": 34.2, "overlap": 2.75},
}
OPERATORS: dict[int, dict[str, dict[str, float]]] = {
    2201: {
        "softmax": {"setup_ns": 4920.0, "core_ns": 123.0, "row_ns": 35.0, "passes": 24.0},
        "broadcast": {"setup_ns": 5120.0, "core_ns": 25.9, "passes": 3.54},
        "add_rms_norm": {"setup_ns": 234.0, "core_ns": 93.5, "row_ns": 325.0, "passes": 30.9},
        "dynamic_quant": {"setup_ns": 1180.0, "core_ns": 110.0, "row_ns": 166.0, "passes": 12.9},
        "layer_norm": {"setup_ns": 2290.0, "core_ns": 141.0, "row_ns": 96.2, "passes": 10.4},
        "rms_norm": {"setup_ns": 2120.0, "core_ns": 183.0, "row_ns": 2.76, "passes": 16.8},
        "swiglu": {"setup_ns": 1420.0, "core_ns": 96.8, "row_ns": 48.8, "passes": 10.8},
        "transpose": {"setup_ns": 1140.0, "core_ns": 357.0, "passes": 4.92},
        "reduction": {"setup_ns": 1920.0, "core_ns": 278.0, "passes": 12.2},
    },
    3510: {
        "swiglu": {"setup_ns": 571.0, "core_ns": 12.7, "row_ns": 7.11, "passes": 8.92},
        "dynamic_quant": {"setup_ns": 806.0, "core_ns": 19.3, "row_ns": 13.5, "passes": 7.22},
        "broadcast": {"setup_ns": 486.0, "core_ns": 10.5, "passes": 3.56},
        "rms_norm": {"setup_ns": 655.0, "core_ns": 14.9, "row_ns": 7.9, "passes": 6.96},
        "softmax": {"setup_ns": 909.0, "core_ns": 22.6, "row_ns": 0.915, "passes": 6.14},
    },
}
ATTENTION: dict[int, dict[str, float]] = {
    2201: {
        "setup_ns": 14700.0,
        "task_ns": 2030.0,
        "cube_efficiency": 1.0,
        "wide_slowdown": 1.0,
        "passes": 9.92,
        "mask_passes": 6.25,
        "overlap": 1.25,
    },
    3510: {
        "setup_ns": 7490.0,
        "task_ns": 473.0,
        "cube_efficiency": 1.0,
        "wide_slowdown": 2.29,
        "passes": 5.25,
        "mask_passes": 2.9,
        "overlap": 4.42,
    },
}
SOCS: dict[str, dict[str, float]] = {
    "Ascend910B4-1": {
        "cube_efficiency": 1.0,
        "l2_bytes_per_cycle": 118.0,
        "few_rows_slowdown": 2.27,
    }
}
