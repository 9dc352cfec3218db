"""One layer of a compiled decoding step in transformers, beside its floor.

A layer is what runs from one attention up to the next, with the gaps between its launches. Its
floor is the time of one very long plain matmul for as many bytes of weights, plus the attention's.
Every kernel is raced. The times are simulated, and the device computes no values.

    python benchmarks/bench_decoding.py [--chip SOC] [--model NAME] [--dtype bf16] [--batch 1 8]
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import bench_layers

MODELS = "Qwen3-8B", "Llama-3-8B", "Qwen3-4B"
BATCHES = 1, 8, 64
MOST_LAUNCHES = 7


def model_of(name: str, dtype: str) -> Any:
    """Each quantised linear layer calls torch_npu's two operators, as its docs have it."""
    import real_steps
    import torch

    class Quantised(torch.nn.Module):
        def __init__(self, linear: Any) -> None:
            super().__init__()
            self.weights = bench_layers.weight(linear.in_features, linear.out_features, dtype)

        def forward(self, x: Any) -> Any:
            (y,) = bench_layers.linears(x.reshape(-1, x.shape[-1]), [self.weights], dtype)
            return y.view(*x.shape[:-1], -1)

    model = real_steps.language_model(name, 2).eval()
    model.lm_head = torch.nn.Identity()
    for parent in list(model.modules()) if dtype != "bf16" else ():
        for key, child in list(parent.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(parent, key, Quantised(child))
    return model


def weight_bytes(config: Any, dtype: str) -> int:
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    columns = heads * config.head_dim + 3 * config.intermediate_size
    return config.hidden_size * columns * (2 if dtype == "bf16" else 1)


def one_layer(rows: list[dict[str, str]]) -> list[tuple[str, float]]:
    """Each launch with its µs and the gap after it, starting with an attention."""
    from torch_npu_inductor.simulator.clock.launch import GAP_NS

    first, second = [i for i, row in enumerate(rows) if "Attention" in row["Type"]][:2]
    return [(row["Name"], float(row["Duration(us)"]) + GAP_NS / 1e3) for row in rows[first:second]]


def measure(chip_name: str, asked: argparse.Namespace) -> None:
    """Needs a fresh process, since the simulator reads its chip once."""
    os.environ["NPU_INDUCTOR_SIM_CHIP"] = chip_name
    import real_steps
    import torch

    import torch_npu_inductor
    from torch_npu_inductor.comparison import runs

    def row(name: str, dtype: str, batch: int) -> None:
        torch.compiler.reset()
        model = model_of(name, dtype)
        layer = one_layer(runs.profile(real_steps.decoding_step(model, batch, torch.compile), 1)[0])
        total, floor = (
            sum(us for _, us in layer),
            weight_bytes(model.config, dtype) / rate + layer[0][1],
        )
        is_hardest = batch == 1 and "950" not in chip_name
        most = (1.12, 1.16) if dtype == "bf16" else (1.25, 1.4)
        missed = total > most[is_hardest] * floor or len(layer) > MOST_LAUNCHES
        figures = f"{len(layer):9}{total:9.1f}{floor:9.1f}{total / floor:9.3f}"
        print(f"{name:<12}{dtype:<6}{batch:5}{figures}{'  MISSED' * missed}", flush=True)
        for kernel, us in layer if asked.kernels else ():
            print(f"{us:14.1f}  {kernel}", flush=True)

    torch_npu_inductor.enable()
    with bench_layers.racing_unverified() as tuner:
        rate = bench_layers.long_matmuls_bytes_a_us(tuner)
        print(f"{chip_name}, in simulated µs. The long matmul reads {rate / 1e3:.0f} GB/s")
        print(f"{'':<18}batch launches    layer    floor  ÷ floor")
        for name in asked.model:
            for dtype in (x for x in asked.dtype if x != "mxfp8" or "950" in chip_name):
                for batch in asked.batch:
                    row(name, dtype, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", nargs="+", default=bench_layers.CHIPS)
    parser.add_argument("--model", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument(
        "--dtype", nargs="+", default=bench_layers.DTYPES, choices=bench_layers.DTYPES
    )
    parser.add_argument("--batch", nargs="+", default=BATCHES, type=int)
    parser.add_argument("--kernels", action="store_true", help="list each row's launches")
    arguments = parser.parse_args()
    for soc in arguments.chip:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, soc, arguments).result()
