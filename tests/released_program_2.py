"""A program with every operator, fusion and way in of the second release.

That release ran it on Ascend910B1 and on Ascend950PR_9599, which has MXFP8, to write
released/fixtures/format_2.json, and format_2_kernels.json from its output:
`python released_program_2.py tune FILE`. So it uses only what that release had. Its command
line added baddbmm with an `out_dtype`, which torch cannot trace.
"""

import json
import sys

import released_program
import torch
import torch_npu
from compiling import seeded
from quant_grouped_cases import integers, scales
from released_program import BF16, FP32, in_fractals
from torch.nn.functional import gelu, linear, silu

import torch_npu_inductor
from torch_npu_inductor.simulator import control

K, N = 64, 96
SETTINGS = {"dynamic_m": [64, 512], "max_candidates": 2}
_GROUPED = {"split_item": 2, "group_type": 0}


def floats(*shape, seed=0):
    return seeded(*shape, dtype=BF16, seed=seed) / 2


def int8_weight(n, seed=0):
    return in_fractals(integers(K, n, seed=seed)), scales(n, dtype=BF16, size=2**-9, seed=seed)


def wide(x, w, bias, batch):
    return (
        torch.mm(x, w, FP32),
        torch.addmm(bias, x, w, FP32),
        torch.bmm(batch, batch.mT, FP32),
    )


def qkv(x, q, k, v, bias):
    return linear(x, q), linear(x, k, bias), linear(x, v, bias)


def gated(x, gate, up):
    return silu(linear(x, gate)) * linear(x, up)


def merged(x, weight):
    return torch_npu.npu_swiglu(linear(x, weight))


def w8a8(x, weight, scale):
    values, tokens = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(
        values, weight, scale, pertoken_scale=tokens, output_dtype=x.dtype
    )


def w8a8_residual(x, weight, scale):
    return w8a8(x, weight, scale) + x


def w8a8_swiglu(x, weight, scale):
    return torch_npu.npu_swiglu(w8a8(x, weight, scale))


def experts(x, weight, ends):
    (both,) = torch_npu.npu_grouped_matmul([x], [weight], group_list=ends, **_GROUPED)
    return torch_npu.npu_swiglu(both)


def saving(x, w):
    product = linear(x, w)
    return gelu(product), product


def mx(x, weight, scale, stacked, stacked_scale, ends):
    x, of_x = torch_npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
    e8m0 = torch_npu.float8_e8m0fnu
    usual = {"scale_dtype": e8m0, "output_dtype": BF16}
    dense = torch_npu.npu_quant_matmul(
        *(x, weight.T, scale.transpose(0, 1)),
        pertoken_scale=of_x,
        pertoken_scale_dtype=e8m0,
        group_sizes=[1, 1, 32],
        **usual,
    )
    (grouped,) = torch_npu.npu_grouped_matmul(
        *([x], [stacked.mT]),
        scale=[stacked_scale.transpose(1, 2)],
        per_token_scale=[of_x],
        per_token_scale_dtype=e8m0,
        group_list=ends,
        **usual,
        **_GROUPED,
    )
    return dense, grouped


def compiled_calls():
    """Each function by name, with its inputs and whether its sizes are dynamic."""
    x, ends = floats(6, K), torch.tensor([1, 1, 6])
    if "950" in torch.npu.get_device_name():
        weights = (floats(*groups, N, K).npu() for groups in ((), (3,)))
        pairs = [torch_npu.npu_dynamic_mx_quant(w, dst_type=torch.float8_e4m3fn) for w in weights]
        yield "MXFP8", mx, (x, *pairs[0], *pairs[1], ends), False
        return
    yield from released_program.calls()
    yield "wide", wide, (seeded(20, 48), seeded(48, 40), seeded(40), seeded(3, 40, 24)), False
    yield "_int_mm", torch._int_mm, (integers(20, K), integers(K, 32)), False
    others = floats(N, K), floats(32, K), floats(32, K, seed=1), floats(32)
    yield "q, k and v", qkv, (x, *others), False
    yield "gated", gated, (x, floats(N, K), floats(N, K, seed=1)), False
    yield "merged", merged, (x, floats(N, K)), False
    yield "W8A8 with a residual", w8a8_residual, (x, *int8_weight(K)), False
    yield "W8A8 gated", w8a8_swiglu, (x, *int8_weight(2 * K)), False
    yield "gated experts", experts, (x, floats(3, K, N), ends), False
    yield "saved values", saving, (x, floats(N, K)), False


def eager_calls():
    """Each function by name, with its inputs and a function that gives the same without us."""
    if "950" in torch.npu.get_device_name():
        return
    ours, x, w = torch.ops.npu_inductor, floats(5, K), floats(N, K)
    yield "eager linear", linear, (x, w), linear
    yield "eager fractals", linear, (x, in_fractals(floats(48, K))), linear
    yield "swiglu_linear", ours.swiglu_linear, (x, w), merged
    yield "w8a8_swiglu_linear", ours.w8a8_swiglu_linear, (x, *int8_weight(2 * K)), w8a8_swiglu


def run_eagerly(function, inputs):
    """The function's output, and the report's new entries."""
    first = len(torch_npu_inductor.report())
    return function(*(x.to("npu") for x in inputs)), torch_npu_inductor.report()[first:]


if __name__ == "__main__":
    torch_npu_inductor.enable(mode=sys.argv[1], tuning_file=sys.argv[2], **SETTINGS)
    found = {}
    # With the others slowed down, our kernels and their fusions win at these small sizes.
    with control.faults(slow="triton|aten::|npu::"):
        for name, *call in compiled_calls():
            found[name] = released_program.kernels(released_program.run(*call)[1])
        torch_npu_inductor.enable(eager=True)
        for name, function, inputs, _ in eager_calls():
            found[name] = released_program.kernels(run_eagerly(function, inputs)[1])
    print(json.dumps(found, indent=1))
