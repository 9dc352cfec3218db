"""A linear layer with its bias and GELU, fused and unfused, in simulated time.

Each kernel is the best of all candidates, measured as the tuner measures: from a cold L2. The
unfused pair is timed as one, so GELU finds the product in L2.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

CHIPS = ("Ascend910B1", "Ascend950PR_9599")
M, N, K = 4096, 3072, 768
TARGET = 1.1

Launches = dict[str, Callable[[], object]]


def measure(chip_name: str) -> None:
    """Needs a fresh process, since the simulator reads its chip once."""
    os.environ["NPU_INDUCTOR_SIM_CHIP"] = chip_name
    import torch

    from catlass_templates import Problem, candidates
    from catlass_templates.epilogue_tree import PRODUCT, Node
    from torch_npu_inductor.device import DeviceManager
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.toolchain import Kernel
    from torch_npu_inductor.tuning.measure.stopwatch import median_time_us

    chip = DeviceManager("npu").chip
    empty = partial(torch.empty, dtype=torch.float16, device="npu")
    out, x, weight, bias = empty(M, N), empty(M, K), empty(N, K).T, empty(N)
    workspace = empty(64 << 20)

    def launches(problem: Problem) -> Launches:
        kernels = [Kernel(c.source(problem, chip), chip) for c in candidates(problem, chip).fitting]
        return {k.name: partial(k, out, x, weight, bias, workspace=workspace) for k in kernels}

    def best(among: Launches) -> tuple[float, str]:
        return min((median_time_us(launch, "npu"), name) for name, launch in among.items())

    def then_gelu(matmul: Callable[[], object]) -> Callable[[], object]:
        return lambda: (matmul(), torch.nn.functional.gelu(out))

    linear = Problem.dense(M, N, K, layout="NT", op="addmm")
    matmuls = launches(linear)
    matmuls["aten.addmm"] = lambda: torch.addmm(bias, x, weight, out=out)
    with control.timing_only():
        plain_us, plain = best(matmuls)
        pair_us, first = best({name: then_gelu(matmuls[name]) for name in (plain, "aten.addmm")})
        print(f"{chip.name}, float16, m×n×k = {M}×{N}×{K}, simulated:")
        print(f"  plain    {plain_us:6.1f} µs  {plain}")
        print(f"  unfused  {pair_us:6.1f} µs  {first}, then aten.gelu")
        fused_us, fused = best(launches(replace(linear, epilogue=Node("gelu", (PRODUCT,)))))
    print(f"  fused    {fused_us:6.1f} µs  {fused}")
    print(f"  fused over plain:   {fused_us / plain_us:.3f} (target: at most {TARGET})")
    print(f"  fused over unfused: {fused_us / pair_us:.3f} (target: under 1)", flush=True)


if __name__ == "__main__":
    for name in CHIPS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, name).result()
