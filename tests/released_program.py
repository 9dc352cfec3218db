"""A program with every operator and kind of kernel of the first release.

That release ran it to write released/fixtures/format_1.json, and format_1_kernels.json from its
output: `python released_program.py tune FILE`. So it uses only what that release had.
"""

import json
import sys

import torch
import torch_npu
from compiling import seeded
from quant_grouped_cases import integers, scales
from torch.nn import functional

import torch_npu_inductor

BF16, FP32 = torch.bfloat16, torch.float32


def dense(x, w, bias, batch):
    scaled = torch.baddbmm(bias, batch, batch.mT, alpha=-2, beta=0.5)
    return x @ w, functional.linear(x, w.T, bias), torch.bmm(batch, batch.mT), scaled


def fused(x, w, bias):
    hidden = functional.gelu(functional.linear(x, w, bias))
    return (hidden @ w).clamp(max=float("inf")) * x


def quantised(x, w, scale, tokens):
    return torch_npu.npu_quant_matmul(x, w, scale, pertoken_scale=tokens, output_dtype=BF16)


def experts(x, w, ends, scale=None, tokens=None):
    more = {} if scale is None else {"scale": [scale], "per_token_scale": [tokens]}
    return torch_npu.npu_grouped_matmul(
        [x], [w], group_list=ends, split_item=2, group_type=0, output_dtype=BF16, **more
    )[0]


def grouped(x, w, ends):
    out = torch._grouped_mm(x, w, ends)
    return out, torch._grouped_mm(x.T, out, ends)


def in_fractals(tensor):
    torch.npu.config.allow_internal_format = True
    fractal = torch_npu.npu_format_cast(tensor.to("npu"), 29)
    torch.npu.config.allow_internal_format = False
    return fractal


def calls():
    """Each function by name, with its inputs and whether its sizes are dynamic."""
    ends, weights = torch.tensor([16, 16, 56, 64]), seeded(4, 40, 72, dtype=BF16).mT
    int8 = integers(64, 72), integers(4, 72, 40), ends, scales(4, 40, dtype=BF16, size=2**-14)
    row_scales = scales(40, size=2**-14), scales(21)
    yield "dense", dense, (seeded(96, 72), seeded(72, 56), seeded(56), seeded(3, 56, 24)), False
    yield "float32", torch.mm, (seeded(33, 65, dtype=FP32), seeded(65, 17, dtype=FP32)), False
    yield "one row", torch.mm, (seeded(1, 256), seeded(256, 512)), False
    yield "long k", torch.mm, (seeded(16, 16384), seeded(16384, 16)), False
    yield "full bias", torch.addmm, (seeded(128, 512), seeded(128, 1024), seeded(1024, 512)), False
    yield "fused", fused, (seeded(24, 48), seeded(48, 48), seeded(48)), False
    yield "dynamic", lambda x, w: (x @ w).relu(), (seeded(9, 32), seeded(32, 40)), True
    yield "fractal", torch.mm, (seeded(20, 64), in_fractals(seeded(64, 48))), False
    yield "int8", quantised, (integers(21, 72), integers(40, 72).T, *row_scales), False
    fractal = in_fractals(integers(64, 40))
    yield "fractal int8", quantised, (integers(21, 64), fractal, *row_scales), False
    yield "experts", experts, (seeded(64, 72, dtype=BF16), weights, ends), False
    yield "int8 experts", experts, (*int8, scales(64)), False
    yield "grouped", grouped, (seeded(64, 72, dtype=BF16), weights, ends.int()), False


def run(function, inputs, dynamic):
    """The compiled function's output, and the report's new entries."""
    torch._dynamo.reset()
    first = len(torch_npu_inductor.report())
    compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=dynamic)
    return compiled(*(x.to("npu") for x in inputs)), torch_npu_inductor.report()[first:]


def kernels(results):
    return [each.kernel for result in results for each in result.ranges or [result]]


if __name__ == "__main__":
    torch_npu_inductor.enable(mode=sys.argv[1], tuning_file=sys.argv[2], dynamic_m=[64, 512])
    print(json.dumps({name: kernels(run(*call)[1]) for name, *call in calls()}, indent=1))
