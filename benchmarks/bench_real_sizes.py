"""The host's time to simulate a training step of two Qwen3-8B layers, with the real vocabulary."""

import time

import torch
import transformers
from bench_models import QWEN3_8B

import torch_npu_inductor
from torch_npu_inductor.simulator import control

TOKENS, VOCABULARY, TARGET_S = 4096, 151936, 60


def main() -> None:
    config = transformers.Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=2, **QWEN3_8B)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="npu")  # No time depends on the weights' values.
    tokens = torch.randint(VOCABULARY, (1, TOKENS)).to("npu")
    torch_npu_inductor.enable(mode="predict")
    compiled = torch.compile(model, mode="max-autotune-no-cudagraphs")
    for name, forward in ("compiling", compiled), ("compiled", compiled), ("eager", model):
        model.zero_grad()
        start, before = time.perf_counter(), control.counters()
        with control.timing_only():
            forward(tokens, labels=tokens, use_cache=False).loss.backward()
        used = control.counters() - before
        target = f" (target {TARGET_S})" * (name != "compiling")
        print(
            f"{name:10}{time.perf_counter() - start:6.1f} s{target}: "
            f"{sum(used.launches.values())} launches in {used.busy_us / 1e3:.1f} simulated ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
