"""One step of each model, by `compare`: with torch_npu untouched, and with this package.

Name models as arguments to run only those. Each runs in a process of its own.
"""

import argparse
import functools
import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from real_steps import MODELS

import torch_npu_inductor
from torch_npu_inductor import installation

EXAMPLES = Path(__file__).parents[1] / "examples"
MOST_SLOWDOWN = 1.02
SMALL_QWEN3 = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
SMALL_QWEN3 |= {"num_key_value_heads": 2, "head_dim": 64}
QWEN3_8B = {name: size for name, size in MODELS["Qwen3-8B"][1].items() if name != "vocab_size"}
CACHE_LENGTH = 128


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def inference(model, *arguments, **options):
    compiled = torch.compile(model.eval().to("npu"), mode="max-autotune")
    return torch.no_grad()(lambda: compiled(*arguments, **options))


def decode(sizes, batch):
    """One token for each sequence, through one layer. A small vocabulary lets it show."""
    config = transformers.Qwen3Config(vocab_size=1024, num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    cache = transformers.StaticCache(config, max_cache_len=CACHE_LENGTH)
    tokens = torch.randint(config.vocab_size, (batch, 1)).to("npu")
    with torch.no_grad():
        model.to("npu")(tokens, past_key_values=cache)  # It allocates the cache.
    return inference(model, tokens, past_key_values=cache)


def generate_text():
    script = example("generate_text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(script["MODEL"])
    prompt = tokenizer(script["PROMPTS"][0], return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        script["MODEL"], attn_implementation="eager"
    ).to("npu")
    torch_npu_inductor.enable(dynamic_m=[64])
    model.forward = torch.compile(model.forward, mode="max-autotune-no-cudagraphs", dynamic=True)
    return lambda: script["generate"](model, [prompt])


def llama_bf16():
    script = example("llama_bf16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(script["MODEL"])
    tokens = tokenizer(script["PROMPT"], return_tensors="pt").input_ids.to("npu")
    model = transformers.AutoModelForCausalLM.from_pretrained(script["MODEL"], dtype=torch.bfloat16)
    return inference(model, tokens, use_cache=False)


def classify_image():
    script = example("classify_image")
    model = transformers.AutoModelForImageClassification.from_pretrained(script["MODEL"])
    return inference(model.half(), script["picture"]().half().to("npu"))


def train_transformer():
    config = example("train_transformer")["CONFIG"]
    model = torch.compile(transformers.LlamaForCausalLM(config).to("npu"), mode="max-autotune")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.randint(config.vocab_size, (4, 32)).to("npu")

    def step():
        optimizer.zero_grad()
        with torch.autocast("npu", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()

    return step


STEPS = {  # The slowest to simulate start first.
    **{step.__name__: step for step in (generate_text, llama_bf16, classify_image)},
    "train_transformer": train_transformer,
    **{
        f"{name}_decode_{batch}": functools.partial(decode, sizes, batch)
        for name, sizes in {"qwen3_8b_layer": QWEN3_8B, "small_qwen3": SMALL_QWEN3}.items()
        for batch in (1, 8)
    },
}


def measure_apart(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, name).result()


def measure(name):
    torch.manual_seed(0)
    # The simulator gives every step the same time.
    steps = 1 if installation.is_simulated() else 10
    return torch_npu_inductor.compare(STEPS[name](), steps=steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(STEPS))
    parser.add_argument("--without", nargs="+", default=(), choices=STEPS, metavar="MODEL")
    parser.add_argument("--kernels", action="store_true", help="print each comparison too")
    options = parser.parse_args()
    if unknown := set(options.models) - STEPS.keys():
        parser.error(f"there is no model {unknown.pop()}; choose from {', '.join(STEPS)}")
    unit = "simulated µs" if installation.is_simulated() else "µs"
    print(f"Device time of one step, in {unit}. The target is at most ×{MOST_SLOWDOWN}.")
    print(f"{'':24}{'torch_npu':>11}{'with ours':>11}{'':8}{'untuned calls':>15}")
    names = [name for name in options.models or STEPS if name not in options.without]
    # Processes would share a card, but each has a simulator of its own.
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if installation.is_simulated() else 1)
    for name, found in zip(names, threads.map(measure_apart, names), strict=True):
        ratio, untuned = found.tuned_us / found.baseline_us, sum(x.calls for x in found.untuned)
        times = f"{found.baseline_us:11,.1f}{found.tuned_us:11,.1f}  ×{ratio:.3f}"
        print(f"{name:24}{times}{untuned:15g}{'  MISSED' * (ratio > MOST_SLOWDOWN)}", flush=True)
        if options.kernels:
            print(found, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
