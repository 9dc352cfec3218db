"""What the package costs the host: a launch from generated code, and importing it.

Times are the calling thread's CPU time, so they leave out the kernel's own work. They include
handing the kernel to the runtime, which without a card is the simulator's.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from catlass_templates import MatmulConfig, Problem
from torch_npu_inductor import results, toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.runtime import Binary, Launcher, Plan

CALLS, ROUNDS, IMPORTS = 100, 41, 3
SIDE = 16

# The package comes first, so it pays for the standard modules that torch would load anyway.
IMPORTING = """
import time
start = time.process_time()
import torch_npu_inductor
ours = time.process_time() - start
import torch, torch_npu
print(ours / (time.process_time() - start - ours))
"""


def generated_call(
    device: DeviceManager, op: str, alpha: int = 1, splits: int = 1
) -> Callable[[], object]:
    problem = replace(Problem.dense(SIDE, SIDE, SIDE, op=op), alpha=alpha)
    source = MatmulConfig(SIDE, SIDE, SIDE, SIDE, splits=splits).source(problem, device.chip)
    binary = Binary(source, toolchain.binary_key(source, device.chip))
    result = results.TuningResult(op, SIDE, SIDE, SIDE, 1, "float16", "catlass", source.name, True)
    matmul = Launcher(Plan(problem, device.chip.name, ((SIDE, binary),)), results.record(result))
    a, b, out = (torch.ones(SIDE, SIDE).half().to(device.device) for _ in range(3))
    call = partial(matmul, a, b, *([b[0]] if problem.bias else []), out=out)
    call()
    assert out.cpu().eq(alpha * SIDE + bool(problem.bias)).all()
    assert results.report()[-1].reason is None, "ATen ran in the kernel's place"
    return call


def microseconds(call: Callable[[], object], device: DeviceManager) -> float:
    call()
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    seconds = time.thread_time() - start
    device.synchronize()
    return seconds / CALLS * 1e6


def main() -> None:
    device, one = DeviceManager("npu"), torch.ones(1, 1)
    calls = {
        "mm": generated_call(device, "mm"),
        "addmm": generated_call(device, "addmm"),
        "scaled (a workspace, as when fused)": generated_call(device, "addmm", alpha=2),
        "split-K (a workspace, two launches)": generated_call(device, "mm", splits=2),
    }
    runtime = "the simulator's" if device.simulated else "CANN's"
    print(f"Host time of a launch from generated code, on {runtime} runtime")
    print("(target: at most 3 times a 1×1 torch.mm on the CPU):")
    for name, call in calls.items():
        rounds = [
            (microseconds(call, device), microseconds(partial(torch.mm, one, one), device))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"  {name:36} {ours:5.1f} µs against {theirs:3.1f} µs: {ours / theirs:4.1f} times")

    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", IMPORTING]
    shares = [float(subprocess.check_output(command, env=environment)) for _ in range(IMPORTS)]
    share = statistics.median(shares)
    print(f"Importing the package adds {share:.1%} to torch and torch_npu (target: under 5%)")


if __name__ == "__main__":
    main()
