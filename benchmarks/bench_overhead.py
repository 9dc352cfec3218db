"""What the package costs the host: a launch, a call that goes on to the vendor, and importing it.

Times are the calling thread's CPU time. They end where torch_npu's task queue has the launch, as a
vendor's operator does, so they leave out the runtime and the kernel.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu_inductor
from catlass_templates import MatmulConfig, Problem
from torch_npu_inductor import results, toolchain
from torch_npu_inductor.compat import overrides
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.device.formats import in_fractals
from torch_npu_inductor.runtime import Binary, Launcher, Plan
from torch_npu_inductor.toolchain import dispatch

CALLS, ROUNDS, IMPORTS = 200, 21, 3
SIDE = 16
IDLE = """
__global__ __vector__ void idle(const __gm__ half* x, const __gm__ half* w, __gm__ half* y,
                                int64_t n, float scale) {}
"""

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
    device: DeviceManager, op: str, alpha: int = 1, splits: int = 1, fractals: bool = False
) -> Callable[[], object]:
    problem = replace(Problem.dense(SIDE, SIDE, SIDE, op=op), alpha=alpha)
    source = MatmulConfig(SIDE, SIDE, SIDE, SIDE, splits=splits).source(problem, device.chip)
    binary = Binary(source, toolchain.binary_key(source, device.chip))
    result = results.TuningResult(op, SIDE, SIDE, SIDE, 1, "float16", "catlass", source.name, True)
    matmul = Launcher(Plan(problem, device.chip.name, ((SIDE, binary),)), results.record(result))
    a, b, out = (torch.ones(SIDE, SIDE).half().to(device.device) for _ in range(3))
    call = partial(
        matmul, a, in_fractals(b) if fractals else b, *([b[0]] if problem.bias else []), out=out
    )
    call()
    assert out.cpu().eq(alpha * SIDE + bool(problem.bias)).all()
    assert results.report()[-1].reason is None, "ATen ran in the kernel's place"
    return call


def eager_call(
    function: Callable[..., torch.Tensor], *inputs: torch.Tensor
) -> Callable[[], object]:
    with config.patch(max_autotune_gemm_backends="CATLASS"):
        assert function(*inputs).cpu().ge(SIDE).all()
    assert results.report()[-1].reason is None, "ATen ran in the kernel's place"
    return partial(function, *inputs)


def users_calls(x: torch.Tensor) -> dict[str, Callable[[], object]]:
    """Of a kernel with three tensors and two numbers."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "idle.cpp")
        path.write_text(IDLE)
        kernel = torch_npu_inductor.load_kernel(path, "idle")
        tuned = torch_npu_inductor.autotune(path, "idle", [{"blocks": 1}], "n")
    w, y = x.clone(), x.clone()
    traced = make_fx(lambda x, w, y: kernel[1](x, w, y, SIDE, 0.5))(x, w, y)
    [operator] = (node.target for node in traced.graph.nodes if node.op == "call_function")
    name = operator.name().partition("::")[2]
    return {
        "load_kernel, compiled": lambda: getattr(torch.ops.ascend_c, name).launch(
            1, x, w, y, SIDE, 0.5
        ),
        "load_kernel, eager": lambda: kernel[1](x, w, y, SIDE, 0.5),
        "autotune, eager": lambda: tuned(x, w, y, SIDE, 0.5),
    }


def passing_on_us(device: DeviceManager, x: torch.Tensor) -> float:
    """The simulator's matmuls are Python, so this overrides a C++ operator of two tensors."""
    native, operator = dispatch.overrides(), torch.ops.aten.is_set_to.default
    vendor, call = torch.library.get_kernel(operator, "PrivateUse1"), partial(x.is_set_to, x)

    def to_vendor(keys: object, *args: torch.Tensor) -> object:
        native.answer(None, False)
        return vendor.call_boxed(keys, *args)

    def added() -> float:
        plain, override = microseconds(call, device), native.new_override("aten::is_set_to", "")
        with contextlib.ExitStack() as undo:
            overrides.override(operator, to_vendor, undo)
            native.register(override)
            undo.callback(native.unregister, override)
            return microseconds(call, device) - plain

    return statistics.median(added() for _ in range(ROUNDS))


def microseconds(call: Callable[[], object], device: DeviceManager, busy: bool = False) -> float:
    """With `busy`, the task queue's thread is at work throughout, so no launch has to wake it."""
    call()
    if busy:
        from torch_npu_inductor.simulator import control

        with control.faults(queue_lag=True):
            torch.zeros(1, device=device.device)
        time.sleep(0.03)
        call()
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    seconds = time.thread_time() - start
    device.synchronize()
    return seconds / CALLS * 1e6


def main() -> None:
    device, cpu_mm = DeviceManager("npu"), partial(torch.mm, torch.ones(1, 1), torch.ones(1, 1))
    x, w, bias = (torch.ones(*shape).half().npu() for shape in ((SIDE, SIDE),) * 2 + ((SIDE,),))
    torch_npu_inductor.enable(eager=True, mode="predict")
    calls = {
        "compiled mm": generated_call(device, "mm"),
        "compiled addmm": generated_call(device, "addmm"),
        "compiled mm, FRACTAL_NZ": generated_call(device, "mm", fractals=True),
        "compiled, scaled (a workspace)": generated_call(device, "addmm", alpha=2),
        "compiled, split-K (a workspace)": generated_call(device, "mm", splits=2),
        "eager mm": eager_call(torch.mm, x, w),
        "eager mm, out=": eager_call(partial(torch.mm, out=torch.empty_like(x)), x, w),
        "eager addmm": eager_call(torch.addmm, bias, x, w),
        "eager matmul, FRACTAL_NZ": eager_call(torch.matmul, x, in_fractals(w).T),
    }
    calls |= users_calls(x)
    calls["torch_npu allocating a result"] = partial(torch.empty_like, x)
    states = [True, False] if device.simulated else [False]
    print("Host time, and times a 1×1 torch.mm on the CPU (target for a launch: at most 1.5)")
    print(f"  {'the queue is':32}", *(f"{'busy' if busy else 'idle':>14}" for busy in states))
    for name, call in calls.items():
        cells = []
        for busy in states:
            rounds = [
                (microseconds(call, device, busy), microseconds(cpu_mm, device))
                for _ in range(ROUNDS)
            ]
            ratio = statistics.median(ours / theirs for ours, theirs in rounds)
            cells.append(f"{statistics.median(ours for ours, _ in rounds):5.1f} µs {ratio:4.1f}×")
        print(f"  {name:32}", *cells)
    print(f"A call that goes on to the vendor: {passing_on_us(device, x):.2f} µs more (target: 1)")

    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", IMPORTING]
    shares = [float(subprocess.check_output(command, env=environment)) for _ in range(IMPORTS)]
    share = statistics.median(shares)
    print(f"Importing the package adds {share:.1%} to torch and torch_npu (target: under 5%)")


if __name__ == "__main__":
    main()
