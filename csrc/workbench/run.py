"""Runs the kernel beside this file against torch. Try `npu-inductor check` and `trace` on it."""

from pathlib import Path

import torch

from torch_npu_inductor import load_kernel

kernel = load_kernel(Path(__file__).with_name("kernel.cpp"), "rms_norm")


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
    rows, columns = x.shape
    y = x.new_empty(rows, columns)
    blocks = min(rows, torch.get_device_module("npu").get_device_properties().vector_core_num)
    # The kernel takes no strides, so a tensor that is not contiguous would be refused.
    kernel[blocks](x.contiguous(), weight.contiguous(), y, rows, columns, epsilon)
    return y


if __name__ == "__main__":
    for rows, columns in (256, 4096), (100, 1001), (1, 1):
        x, weight = torch.randn(rows, columns).half(), torch.randn(columns).half()
        expected = torch.rms_norm(x.float(), [columns], weight.float(), 1e-6).half()
        torch.testing.assert_close(rms_norm(x.to("npu"), weight.to("npu")).cpu(), expected)
        print(f"{rows} x {columns}: agrees with torch")
