"""Our kernels on matmuls from inside real models, against the vendor's simulated and real times.

If the clock is fair, the two ratios agree. docs/internals/clock.md describes the table.
"""

import argparse
import csv
import dataclasses
import json
import math
import os
from pathlib import Path
from statistics import geometric_mean

CHIP = "Ascend910B4-1"
os.environ["NPU_INDUCTOR_SIM_CHIP"] = CHIP  # Before torch is imported.
os.environ["NPU_INDUCTOR_SIMULATOR"] = "on"

from catlass_templates import DType, Problem, candidates  # noqa: E402
from catlass_templates.problem import Format  # noqa: E402
from catlass_templates.usual_problems import QUANT_MATMUL, dense_problem  # noqa: E402
from torch_npu_inductor.device import DeviceManager  # noqa: E402
from torch_npu_inductor.ops import operator_for  # noqa: E402
from torch_npu_inductor.simulator import control, runtime  # noqa: E402
from torch_npu_inductor.toolchain import Kernel  # noqa: E402
from torch_npu_inductor.tuning.choices import CatlassChoice, VendorChoice  # noqa: E402

# No table says how full the groups of a grouped matmul were.
OPERATORS = ("MatMulV2", "MatMulV3", "BatchMatMulV2", "QuantBatchMatmulV3")
MOST_DISAGREEMENT, TARGET = 0.05, 0.90


def problem_of(row):
    inputs, (output,) = (json.loads(row[name]) for name in ("input_shapes", "output_shapes"))
    (*batch, m, k), n = inputs[0], output[-1]
    if row["op"] == "QuantBatchMatmulV3":
        problem = dense_problem(QUANT_MATMUL, m, n, k, DType.INT8)
        return dataclasses.replace(problem, b_format=Format.FRACTAL_NZ)
    op = "bmm" if batch else "addmm" if len(inputs) > 2 else "mm"
    layout = "NT" if inputs[1][-1] == k else "NN"
    return Problem.dense(m, n, k, DType(row["output_dtypes"]), layout, op, math.prod(batch))


def in_model_us(choice, problem, tensors):
    """As a profiler would show it, when the activations were just written and all else is cold."""
    with choice.bind(problem, tensors) as launch:
        before = control.counters()
        runtime.load().npuSimL2Clear(0)
        runtime.load().npuSimL2Touch(0, tensors.a.data_ptr(), tensors.a.nbytes)
        launch()
        return (control.counters() - before).busy_us


def simulated_us(problem, count, loaded):
    """The vendor's time, and that of the fastest of our first `count` candidates."""
    manager = DeviceManager("npu:0")
    tensors = operator_for(problem).operands(problem, manager.device).tensors
    ours = {}
    for config in candidates(problem, manager.chip).fitting[:count]:
        source = config.source(problem, manager.chip)
        if source.text not in loaded:  # Else each config would load and unload it.
            loaded[source.text] = Kernel(source, manager.chip)
        ours[config.name] = in_model_us(CatlassChoice(source, manager.chip), problem, tensors)
    vendor_us = in_model_us(VendorChoice.of(problem), problem, tensors)
    return vendor_us, *min(((time, name) for name, time in ours.items()), default=(vendor_us, "-"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="in_model_ops.csv")
    parser.add_argument("--candidates", type=int, default=6, help="configs run for each shape")
    options = parser.parse_args()
    with options.table.open(newline="", encoding="utf-8-sig") as file:
        rows = [r for r in csv.DictReader(file) if r.get("chip") == CHIP and r["op"] in OPERATORS]
    if not rows:
        parser.error(f"the table has no matmul on {CHIP}")

    print(f"{'µs':40}{'vendor':>10}{'vendor':>11}{'ours':>11}")
    print(f"{'':40}{'measured':>10}{'simulated':>11}{'simulated':>11}")
    times, loaded = [], {}
    for row in rows:
        problem, measured = problem_of(row), float(row["median_us"])
        with control.timing_only():
            vendor, ours, kernel = simulated_us(problem, options.candidates, loaded)
        times.append((measured, vendor, ours))
        name = f"{problem.op} {problem.m} × {problem.n} × {problem.k}"
        print(f"{name:40}{measured:10.1f}{vendor:11.1f}{ours:11.1f}  {kernel}", flush=True)

    over_measured = geometric_mean(ours / measured for measured, _, ours in times)
    over_simulated = geometric_mean(ours / vendor for _, vendor, ours in times)
    print(f"Our simulated time, in the geometric mean of {len(times)}:")
    print(f"  over the vendor's measured time: {over_measured:.3f} (target {TARGET:.2f})")
    print(f"  over its simulated time: {over_simulated:.3f} (target: within {MOST_DISAGREEMENT})")


if __name__ == "__main__":
    main()
