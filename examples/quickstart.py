"""Compiles a small model on `npu`, and lists the kernel that runs each matmul."""

import torch

import torch_npu_inductor

layers = torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)
model = torch.nn.Sequential(*layers).half().requires_grad_(False)
x = torch.randn(16, 1024).half().to("npu")

torch_npu_inductor.enable()
model = torch.compile(model.to("npu"))
model(x)
for result in torch_npu_inductor.report():
    unit = "µs (simulated)" if result.simulated else "µs"
    time = "not measured" if result.time_us is None else f"{result.time_us:.1f} {unit}"
    print(result.op, result.m, result.n, result.k, result.kernel, time)
