"""An RMS norm from the kernels beside this file. Try `npu-inductor check` and `trace` on it."""

from pathlib import Path

import torch

from torch_npu_inductor import autotune, report

SOURCE = Path(__file__).with_name("kernel.cpp")
CORES = torch.get_device_module("npu").get_device_properties().vector_core_num
# The first config also runs wherever nothing is tuned, so it should suit every shape.
CONFIGS = [{"blocks": CORES // share, "BUFFERS": buffers} for share in (1, 4) for buffers in (2, 1)]


# A reference does with torch what its kernel should do to the same arguments.
def forward_reference(x, weight, y, rows, columns, epsilon):
    y.copy_(torch.rms_norm(x.float(), [columns], weight.float(), epsilon))


def backward_reference(dy, x, weight, dx, dweight, rows, columns, epsilon):
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    n, g = x * scale, dy.float() * weight
    dx.copy_((g - n * (g * n).mean(-1, keepdim=True)) * scale)
    dweight += (dy * n).sum(0)


forward_kernel = autotune(
    SOURCE, "rms_norm<{BUFFERS}>", CONFIGS, [], reference=forward_reference, outputs=["y"]
)
# dweight is no pure output: the kernel adds to it. dx is a difference, which can cancel
# down to its rounding errors, so it needs an absolute tolerance.
backward_kernel = autotune(
    SOURCE,
    "rms_norm_backward<{BUFFERS}>",
    CONFIGS,
    [],
    reference=backward_reference,
    outputs=["dx"],
    atol=1e-4,
)


class RmsNorm(torch.autograd.Function):
    """The kernels take no strides, so a tensor that is not contiguous would be refused."""

    @staticmethod
    def forward(context, x, weight, epsilon):
        x, weight = x.contiguous(), weight.contiguous()
        y = torch.empty_like(x)
        forward_kernel(x, weight, y, *x.shape, epsilon)
        context.save_for_backward(x, weight)
        context.epsilon = epsilon
        return y

    @staticmethod
    def backward(context, dy):
        x, weight = context.saved_tensors
        dx, dweight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        backward_kernel(dy.contiguous(), x, weight, dx, dweight, *x.shape, context.epsilon)
        return dx, dweight.to(weight.dtype), None


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
    """`x` is [rows, columns] and `weight` is [columns], both in float16."""
    return RmsNorm.apply(x, weight, epsilon)


def with_gradients(norm, x, weight, dy):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = norm(x, weight)
    return [each.cpu().float() for each in (y, *torch.autograd.grad(y, (x, weight), dy))]


if __name__ == "__main__":
    compiled = torch.compile(rms_norm, fullgraph=True, dynamic=True)
    for rows, columns in (256, 4096), (100, 1001):
        given = [torch.randn(shape).half() for shape in ((rows, columns), columns, (rows, columns))]
        expected = with_gradients(
            lambda x, weight: torch.rms_norm(x, weight.shape, weight, 1e-6),
            *(each.float() for each in given),
        )
        got = with_gradients(compiled, *(each.to("npu") for each in given))
        torch.testing.assert_close(got, expected, rtol=2e-3, atol=2e-3)
        print(f"{rows} x {columns}: agrees with torch")
    for result in report():
        unit = "simulated µs" if result.simulated else "µs"
        time = result.reason or f"{result.time_us:.1f} {unit}"
        print(f"{result.kernel} for {result.arguments}: {time}")
