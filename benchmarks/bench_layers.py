"""The linear work of one layer of real models, through torch.compile, from a cold L2.

Beside ours stand torch_npu untouched and the limit. Up to 64 rows, that is the time that one very
long plain matmul takes for as many bytes of weights. Beyond, it is the cube's peak, unless reading
the weights takes longer. torch_npu runs eagerly, with separate weights or with merged ones as vLLM
has them, whichever is faster. MXFP8 runs for the dense models on Ascend 950.
The times are simulated, and the device computes no values.

    python benchmarks/bench_layers.py [--chip SOC] [--model NAME] [--dtype bf16] [--tokens 1 8]
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

from catlass_templates import Chip, DType, Problem
from catlass_templates.grouped_sizes import typical_group_sizes

CHIPS = ("Ascend910B1", "Ascend950PR_9599")
TOKENS = (1, 8, 64, 2048)
DTYPES = ("bf16", "w8a8", "mxfp8")
MOST_DECODED = 64
CANDIDATES = 6
# The columns of q, k and v, and the width of the MLP.
DENSE = {"Qwen3-8B": ((4096, 1024, 1024), 12288), "Llama-3-8B": ((4096, 1024, 1024), 14336)}
HIDDEN = 4096
MIXTURE = "Qwen3-30B-A3B"
EXPERTS, EXPERTS_A_TOKEN, EXPERT_HIDDEN, EXPERT_WIDTH = 128, 8, 2048, 768
LONG_MATMUL = Problem.dense(1, 6 * 32768, 4096, DType.BFLOAT16, "NT")

Step = Callable[[], object]


class Layer(NamedTuple):
    """`spellings` do the same work. The first is the one that is compiled."""

    spellings: list[tuple[Callable[..., Any], tuple[Any, ...]]]
    weight_bytes: int
    products: int  # Multiplications, each counted as the bytes of one operand.


def weight(k: int, n: int, dtype: str, *groups: int) -> tuple[Any, ...]:
    """In int8 it is in FRACTAL_NZ, as vllm-ascend keeps it, and has a scale."""
    import torch

    from torch_npu_inductor.device.formats import in_fractals

    bf16 = {"dtype": torch.bfloat16, "device": "npu"}
    if dtype == "bf16":
        return (torch.empty(*groups, k, n, **bf16) if groups else torch.empty(n, k, **bf16),)
    if dtype == "mxfp8":
        values = torch.empty(n, k, dtype=torch.float8_e4m3fn, device="npu")
        scales = torch.empty(n, k // 64, 2, dtype=torch.uint8, device="npu")
        return values.T, scales.transpose(0, 1)
    values = torch.empty(*groups, k, n, dtype=torch.int8, device="npu")
    return in_fractals(values), torch.empty(*groups, n, **bf16)


def linears(x: Any, weights: list[Any], dtype: str) -> list[Any]:
    import torch
    import torch_npu

    if dtype == "bf16":
        return [torch.nn.functional.linear(x, *each) for each in weights]
    if dtype == "w8a8":
        (values, scales), options = torch_npu.npu_dynamic_quant(x), {}
    else:
        values, scales = torch_npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
        powers = torch_npu.float8_e8m0fnu
        options = {"scale_dtype": powers, "pertoken_scale_dtype": powers}
        options |= {"group_sizes": [1, 1, 32]}
    options |= {"pertoken_scale": scales, "output_dtype": x.dtype}
    return [torch_npu.npu_quant_matmul(values, *each, **options) for each in weights]


def dense_layer(model: str, dtype: str, tokens: int) -> Layer:
    import torch
    import torch_npu

    linears_of = functools.partial(linears, dtype=dtype)

    def layer(x: Any, attended: Any, qkv: Any, o: Any, gate_up: Any, down: Any) -> Any:
        projected = linears_of(x, qkv)
        hidden = x + linears_of(attended, o)[0]
        gate, *up = linears_of(hidden, gate_up)
        activated = torch.nn.functional.silu(gate) * up[0] if up else torch_npu.npu_swiglu(gate)
        return projected, hidden + linears_of(activated, down)[0]

    def weights(k: int, *widths: int) -> list[Any]:
        return [weight(k, n, dtype) for n in widths]

    qkv, width = DENSE[model]
    x, attended = torch.empty(2, tokens, HIDDEN, dtype=torch.bfloat16, device="npu")
    o, down = weights(HIDDEN, HIDDEN), weights(width, HIDDEN)
    apart = x, attended, weights(HIDDEN, *qkv), o, weights(HIDDEN, width, width), down
    merged = x, attended, weights(HIDDEN, sum(qkv)), o, weights(HIDDEN, 2 * width), down
    size = HIDDEN * (sum(qkv) + HIDDEN + 3 * width) * (2 if dtype == "bf16" else 1)
    return Layer([(layer, apart), (layer, merged)], size, tokens * size)


def experts(dtype: str, tokens: int) -> Layer:
    import torch
    import torch_npu

    def grouped(x: Any, sizes: Any, values: Any, *scale: Any) -> Any:
        options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
        if scale:
            x, scales = torch_npu.npu_dynamic_quant(x)
            options |= {"scale": [*scale], "per_token_scale": [scales]}
            options |= {"output_dtype": torch.bfloat16}
        return torch_npu.npu_grouped_matmul([x], [values], group_list=sizes, **options)[0]

    def layer(x: Any, sizes: Any, gate_up: Any, down: Any) -> Any:
        return grouped(torch_npu.npu_swiglu(grouped(x, sizes, *gate_up)), sizes, *down)

    rows = tokens * EXPERTS_A_TOKEN
    sizes = typical_group_sizes(rows, EXPERTS)
    inputs = (
        torch.empty(rows, EXPERT_HIDDEN, dtype=torch.bfloat16, device="npu"),
        torch.tensor(sizes).npu(),
        weight(EXPERT_HIDDEN, 2 * EXPERT_WIDTH, dtype, EXPERTS),
        weight(EXPERT_WIDTH, EXPERT_HIDDEN, dtype, EXPERTS),
    )
    size = 3 * EXPERT_HIDDEN * EXPERT_WIDTH * (2 if dtype == "bf16" else 1)
    return Layer([(layer, inputs)], size * sum(map(bool, sizes)), rows * size)


def limit_us(layer: Layer, chip: Chip, bytes_a_us: float) -> float:
    return max(layer.weight_bytes / bytes_a_us, layer.products / chip.peak_fp16_tflops / 1e6)


def misses(model: str, dtype: str, tokens: int, launches: int, *ratios: float) -> Iterator[str]:
    of_limit, of_theirs = ratios
    is_decode, is_dense = tokens <= MOST_DECODED, model in DENSE
    most = 1.15 if not is_dense else 1.2 if dtype != "bf16" else 1.05 if tokens <= 8 else 1.1
    if is_dense and (dtype == "bf16" or (dtype == "w8a8" and is_decode)) and launches > 4:
        yield "over 4 launches"
    if of_limit > most:
        yield f"over {most:.2f} of the limit"
    if of_theirs > (share := 0.75 if dtype == "w8a8" and is_decode and is_dense else 1):
        yield f"over {share:.2f} of torch_npu"


@contextlib.contextmanager
def racing_unverified() -> Iterator[Any]:
    """Gives the tuner of all that runs within. The device computes no values meanwhile."""
    import torch

    from torch_npu_inductor.compat.config import config
    from torch_npu_inductor.settings import Settings
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.tuning.tuner import Tuner

    # With no values to verify kernels on, no winner and no graph may be kept for later runs.
    tuner = Tuner(Settings(max_candidates=CANDIDATES), verify=False)
    config.fx_graph_cache = False
    unverified = mock.patch.object(Tuner, "as_switched", return_value=tuner)
    with unverified, control.timing_only(), torch.no_grad():
        yield tuner


def long_matmuls_bytes_a_us(tuner: Any) -> float:
    return 2 * LONG_MATMUL.n * LONG_MATMUL.k / tuner.tune(LONG_MATMUL, "npu").result.time_us


def measure(chip_name: str, asked: argparse.Namespace) -> None:
    """Needs a fresh process, since the simulator reads its chip once."""
    os.environ["NPU_INDUCTOR_SIM_CHIP"] = chip_name
    import torch

    import torch_npu_inductor
    from torch_npu_inductor.device import DeviceManager
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch

    manager = DeviceManager("npu")
    stopwatch = Stopwatch(manager)

    def timed(step: Step) -> tuple[float, int]:
        step()
        manager.synchronize()
        before = control.counters()
        step()
        manager.synchronize()
        launches = sum((control.counters() - before).launches.values())
        return stopwatch.sample(step), launches

    def row(model: str, dtype: str, tokens: int) -> None:
        make = functools.partial(dense_layer, model) if model in DENSE else experts
        layer = make(dtype, tokens)
        theirs, their_launches = min(timed(functools.partial(f, *x)) for f, x in layer.spellings)
        function, inputs = layer.spellings[0]
        torch.compiler.reset()
        torch_npu_inductor.enable()
        first = len(torch_npu_inductor.report())
        compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
        ours, launches = timed(functools.partial(compiled, *inputs))
        torch_npu_inductor.disable()
        limit = limit_us(layer, manager.chip, bytes_a_us)
        ratios = ours / limit, ours / theirs
        missed = ", ".join(misses(model, dtype, tokens, launches, *ratios))
        times = f"{ours:9.1f} ({launches:2}){theirs:9.1f} ({their_launches:2}){limit:9.1f}"
        print(f"{model:<14}{dtype:<5}{tokens:6}{times}{ratios[0]:9.3f}{ratios[1]:9.2f}  {missed}")
        for result in torch_npu_inductor.report()[first:] if asked.kernels else ():
            print(
                f"    {result.time_us:9.1f}  {result.n}x{result.k} {result.fused}: {result.kernel}"
            )

    with racing_unverified() as tuner:
        bytes_a_us = long_matmuls_bytes_a_us(tuner)
        print(f"{chip_name}: the long matmul reads {bytes_a_us / 1e3:.0f} GB/s")
        print("Simulated µs, and launches in brackets")
        print(f"{'':<18} tokens{'ours':>14}{'torch_npu':>14}    limit  ÷ limit ÷ theirs  missed")
        for model in asked.model:
            for dtype in asked.dtype:
                if dtype == "mxfp8" and not (model in DENSE and "950" in chip_name):
                    continue
                for tokens in asked.tokens:
                    row(model, dtype, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", nargs="+", default=CHIPS)
    parser.add_argument("--model", nargs="+", default=[*DENSE, MIXTURE], choices=[*DENSE, MIXTURE])
    parser.add_argument("--dtype", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--tokens", nargs="+", default=TOKENS, type=int)
    parser.add_argument("--kernels", action="store_true", help="list each row's kernels")
    arguments = parser.parse_args()
    for soc in arguments.chip:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, soc, arguments).result()
