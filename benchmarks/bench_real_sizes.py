"""The host's time to simulate a training step of two Qwen3-8B layers, with the real vocabulary."""

import time

import torch
from real_steps import fine_tune

import torch_npu_inductor
from torch_npu_inductor.simulator import control

TARGET_S = 60


def main() -> None:
    torch_npu_inductor.enable(mode="predict")
    compiled, eager = (fine_tune("Qwen3-8B", way) for way in (torch.compile, lambda model: model))
    for name, step in ("compiling", compiled), ("compiled", compiled), ("eager", eager):
        start, before = time.perf_counter(), control.counters()
        with control.timing_only():
            step()
        used = control.counters() - before
        target = f" (target {TARGET_S})" * (name != "compiling")
        print(
            f"{name:10}{time.perf_counter() - start:6.1f} s{target}: "
            f"{sum(used.launches.values())} launches in {used.busy_us / 1e3:.1f} simulated ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
