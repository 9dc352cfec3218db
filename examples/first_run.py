"""Counts the launches and memory of a fine-tuning step, with torch_npu alone and with this package.

Neither figure depends on the simulator's clock. The model is pretrained, and cut to its first
layer so that simulating it takes seconds.
"""

import contextlib
import copy
import logging
import sys
import warnings

import peft
import torch
import transformers

import torch_npu_inductor

MODEL, LAYERS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1, 512
TEXT = "The cube cores multiply tiles of two matrices, and the vector cores finish each tile. "
# bfloat16 keeps 8 bits, and the CPU computes in float32.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.05


def with_adapters() -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    del model.model.layers[LAYERS:]
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def step(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()


def gradients(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([x.grad.cpu().flatten() for x in model.parameters() if x.requires_grad])


def without_arithmetic() -> contextlib.AbstractContextManager[object]:
    """The simulator launches and allocates the same, and is done sooner."""
    if not torch_npu_inductor.report()[0].simulated:
        return contextlib.nullcontext()
    from torch_npu_inductor.simulator import control

    return control.timing_only()


def hide_the_libraries_warnings() -> None:
    """They are about torch_npu's own internals. Errors, and this package's warnings, still show."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module=r"(torch|torch_npu|peft|transformers)\.")
    for name in "torch._inductor", "torch_npu._inductor", "huggingface_hub":
        logging.getLogger(name).setLevel(logging.ERROR)


def main() -> int:
    hide_the_libraries_warnings()
    print(f"One step of LoRA fine-tuning: {LAYERS} layer and the head of {MODEL}, {TOKENS} tokens.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXT * TOKENS, truncation=True, max_length=TOKENS, return_tensors="pt")
    model = with_adapters()
    on_cpu = copy.deepcopy(model).float()
    expected = step(on_cpu, tokens.input_ids).item()

    print("Compiling it with torch-npu-inductor, which builds and checks each kernel...")
    torch_npu_inductor.enable(max_candidates=1)
    compiled, tokens = torch.compile(model.to("npu")), tokens.input_ids.to("npu")
    loss = step(compiled, tokens).item()
    error = ((gradients(model) - gradients(on_cpu)).norm() / gradients(on_cpu).norm()).item()
    matches = abs(loss / expected - 1) <= LOSS_TOLERANCE and error <= GRADIENT_TOLERANCE
    print(
        f"The step {'matches' if matches else 'DIFFERS from'} float32 on the CPU: "
        f"its loss is {loss:.3f} against {expected:.3f}, and its gradients are {error:.1%} apart."
    )

    print("Compiling it with torch_npu alone, to compare...")
    with without_arithmetic():
        found = torch_npu_inductor.compare(lambda: step(compiled, tokens), steps=1)
    rows = {
        "Kernel launches": (found.baseline_launches, found.launches),
        "Peak memory, MiB": (found.baseline_peak_bytes / 2**20, found.peak_bytes / 2**20),
        f"Device time, {found.unit}": (found.baseline_us, found.tuned_us),
    }
    print(f"\n{'':26}{'torch_npu alone':>16}{'with enable()':>16}")
    for name, (before, after) in rows.items():
        print(f"{name:26}{before:16,.0f}{after:16,.0f}{after / before - 1:+8.0%}")
    if found.simulated:
        print("\nLaunches and memory are counted. The time is an estimate, good to about 15%.")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
