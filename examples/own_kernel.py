"""Tunes an RMS norm and its backward pass while a compiled model trains, then replays the winners.

The kernels are those that `npu-inductor new --vector` writes. The second run is a new process in
strict mode, which measures nothing, and fails if the tuning file lacks a winner.
"""

import copy
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_npu_inductor
from torch_npu_inductor.cli.tables import print_results

TOKENS, WIDTH, STEPS = 64, 256, 4


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.weight = torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self, norm, target):
        normed = norm(self.embedding.half(), self.weight.half())
        return (F.silu(normed.float()) - target).square().sum() / WIDTH


def losses_of(model, norm, target):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=2.0), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(norm, target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(folder):
    sys.path.insert(0, str(folder))
    rms_norm = importlib.import_module("run").rms_norm
    torch.manual_seed(0)
    model, target = Model(), torch.rand(TOKENS, WIDTH)
    compiled = torch.compile(copy.deepcopy(model).to("npu"), fullgraph=True)
    losses = losses_of(compiled, rms_norm, target.to("npu"))
    expected = losses_of(model, lambda x, weight: F.rms_norm(x, [WIDTH], weight, 1e-6), target)
    torch.testing.assert_close(losses, expected, rtol=2e-3, atol=0)
    print("The losses match torch's on the CPU:", *(f"{loss:.3f}" for loss in losses))
    print_results(torch_npu_inductor.report())


if len(sys.argv) > 1:
    train(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as name:
        new = [sys.executable, "-m", "torch_npu_inductor", "new", "--vector", name]
        subprocess.run(new, check=True, stdout=subprocess.DEVNULL)
        file = Path(name, "tuning.json")
        torch_npu_inductor.enable(tuning_file=file)
        train(Path(name))
        print("Again, strictly from the tuning file, in a new process:", flush=True)
        strict = {"NPU_INDUCTOR_MODE": "strict", "NPU_INDUCTOR_TUNING_FILE": str(file)}
        strict["NPU_INDUCTOR_ENABLE"] = "1"
        subprocess.run([sys.executable, __file__, name], check=True, env=os.environ | strict)
