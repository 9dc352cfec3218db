"""Fine-tunes a small pretrained model on the CPU, then on npu without and with the fused head."""

import argparse
import copy
import tempfile

import torch
import torch_npu  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import torch_npu_inductor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The cube cores multiply tiles of two matrices, and the vector cores finish each tile.",
    "A tuner measures many kernels on the device, and keeps the fastest one that is correct.",
    "The output head turns each hidden state into one logit for every word of the vocabulary.",
    "Gradients are added up in single precision, and are rounded only once, at the very end.",
]


def losses_of(model, examples, steps, on_cpu=False):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.01,
            logging_steps=1,
            use_cpu=on_cpu,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, arguments, train_dataset=examples)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def curves(model, steps):
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXTS)["input_ids"]
    examples = [{"input_ids": each, "labels": each} for each in tokens]
    return {
        "CPU": losses_of(copy.deepcopy(model), examples, steps, on_cpu=True),
        "npu": losses_of(copy.deepcopy(model), examples, steps),
        "fused": losses_of(torch_npu_inductor.fuse_loss(model), examples, steps),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    found = curves(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), steps)
    print("step", *(f"{name:>8}" for name in found))
    for step, losses in enumerate(zip(*found.values(), strict=True), 1):
        print(f"{step:4}", *(f"{loss:8.4f}" for loss in losses))


if __name__ == "__main__":
    main()
