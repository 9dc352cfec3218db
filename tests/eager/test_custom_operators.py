"""The fused kernels as operators of their own, with no compiler."""

import pytest
import torch
import torch_npu
from compiling import assert_matches, count_of, launches, seeded
from quant_grouped_cases import in_fractals, integers, scales
from torch.nn.functional import gelu, linear, silu
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu_inductor
from torch_npu_inductor.compat import inductor
from torch_npu_inductor.simulator import control

K, N = 64, 96
ours = torch.ops.npu_inductor


@pytest.fixture(autouse=True)
def enabled(only_catlass, monkeypatch):
    monkeypatch.delattr(inductor, "compile_plainly")
    torch_npu_inductor.enable(eager=False, mode="tune", dynamic_m=(8,))


def floats(*shape, seed=0):
    return (seeded(*shape, dtype=torch.bfloat16, seed=seed) / 2).npu()


def int8(n):
    return in_fractals(integers(K, n).npu()), scales(n, dtype=torch.bfloat16, size=2**-9).npu()


def w8a8(x, weight, scale):
    values, tokens = torch_npu.npu_dynamic_quant(x.view(-1, K))
    options = {"pertoken_scale": tokens, "output_dtype": x.dtype}
    return torch_npu.npu_quant_matmul(values, weight, scale, **options).view(*x.shape[:-1], -1)


def experts(x, weight, ends):
    options = {"group_list": ends, "split_item": 2, "group_type": 0}
    (both,) = torch_npu.npu_grouped_matmul([x.view(-1, K)], [weight], **options)
    return torch_npu.npu_swiglu(both).view(*x.shape[:-1], -1)


# The operator, its arguments after x, and the same in torch.
CALLS = {
    "multi_linear": lambda: (
        ([floats(N, K), floats(32, K), floats(32, K, seed=1)], [None, floats(32), floats(32)]),
        lambda x, weights, biases: tuple(map(linear, [x] * 3, weights, biases)),
    ),
    "swiglu_linear": lambda: (
        (floats(N, K),),
        lambda x, weight: silu(linear(x, weight[: N // 2])) * linear(x, weight[N // 2 :]),
    ),
    "geglu_linear": lambda: (
        (floats(N, K), floats(N, K, seed=1), None, floats(N), "tanh"),
        lambda x, gate, up, _, bias, kind: (
            gelu(linear(x, gate), approximate=kind) * linear(x, up, bias)
        ),
    ),
    "w8a8_linear": lambda: (
        (*int8(K), None, floats(2, 3, K, seed=1)),
        lambda x, weight, scale, _, residual: w8a8(x, weight, scale) + residual,
    ),
    "w8a8_swiglu_linear": lambda: (int8(2 * K), lambda *given: torch_npu.npu_swiglu(w8a8(*given))),
    "grouped_swiglu": lambda: ((floats(3, K, N), torch.tensor([1, 1, 6]).npu()), experts),
}


@pytest.mark.simulator
@pytest.mark.parametrize("name", CALLS)
def test_each_is_one_kernel_where_that_is_faster_and_has_a_fake(name):
    (arguments, in_torch), operator, x = CALLS[name](), getattr(ours, name), floats(2, 3, K)
    with control.faults(slow="aten::gelu|npu::npu_swiglu"):
        operator(x, *arguments)
    before = launches()
    actual = operator(x, *arguments)
    result = torch_npu_inductor.report()[-1]
    assert result.backend == "catlass" and launches() - before == {result.kernel: 1}
    expected = in_torch(x, *arguments)
    if name == "multi_linear":
        assert_matches(tuple(actual), tuple(each.cpu() for each in expected))
    else:
        assert_matches(actual, expected.cpu())
    if name in ("multi_linear", "swiglu_linear", "grouped_swiglu"):  # opcheck copies its inputs.
        torch.library.opcheck(operator.default, (x, *arguments), test_utils="test_faketensor")


def derivatives(function, x, arguments):
    """The result, its gradients, and theirs of a sum of their squares."""
    x, arguments = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(), (x, arguments)
    )
    leaves = [each for each in tree_leaves((x, arguments)) if isinstance(each, torch.Tensor)]
    out = torch.cat(tree_leaves(function(x, *arguments)), -1)
    upstream = floats(*out.shape).to(out)
    plain = torch.autograd.grad(out, leaves, upstream, retain_graph=True)
    first = torch.autograd.grad(out, leaves, upstream, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves[:2])
    return out.detach(), *plain, *second


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["multi_linear", "swiglu_linear", "geglu_linear"])
def test_first_and_second_derivatives_are_those_of_torch(name):
    torch_npu_inductor.enable(mode="predict", fuse_epilogues=name != "swiglu_linear")
    (arguments, in_torch), x, before = CALLS[name](), floats(2, 3, K), launches()
    actual = derivatives(getattr(ours, name), x, arguments)
    assert count_of("_fused", launches() - before) == (name != "swiglu_linear")
    exact = tree_map_only(torch.Tensor, lambda t: t.cpu().double(), (x, arguments))
    assert_matches(actual, tuple(each.bfloat16() for each in derivatives(in_torch, *exact)))


def test_with_fusion_off_or_no_rows_the_vendors_operators_run():
    assert ours.swiglu_linear(floats(0, K), floats(N, K)).shape == (0, N // 2)
    torch_npu_inductor.enable(fuse_epilogues=False)
    (arguments, in_torch), x = CALLS["swiglu_linear"](), floats(K)
    before = launches()
    actual = ours.swiglu_linear(x, *arguments)
    assert launches() - before == {"aten::mm": 1, "npu::npu_swiglu": 1}
    assert_matches(actual, in_torch(x, *arguments).cpu())


def test_a_call_that_makes_no_layer_says_why():
    x, weight = floats(3, K), floats(N, K)
    for operator, arguments, cause in (
        (ours.swiglu_linear, (x, weight[:5]), "as many as the up"),
        (ours.swiglu_linear, (x, weight, weight[:6]), "as many as the up"),
        (ours.swiglu_linear, (x, weight.T), f"a k of {K}"),
        (ours.swiglu_linear, (x, weight, None, floats(K)), f"the shape \\({N},\\)"),
        (ours.swiglu_linear, (x, weight, None, None, floats(N)), "needs an up_weight"),
        (ours.swiglu_linear, (x.cpu(), weight.cpu()), "rows on npu"),
        (ours.geglu_linear, (x, weight, None, None, None, "erf"), "'none' or 'tanh'"),
        (ours.multi_linear, (x, [weight], []), "for each weight"),
        (ours.w8a8_linear, (x, *int8(K), None, x[:1]), "residual is"),
    ):
        with pytest.raises(torch_npu_inductor.Error, match=cause):
            operator(*arguments)
