"""Several matmuls in one kernel, with what comes before and after them, through torch.compile."""

import pytest
import torch
import torch_npu
from compiling import ONLY_CATLASS, assert_matches, launches, seeded
from quant_grouped_cases import in_fractals, integers, scales
from torch.nn.functional import gelu, linear, silu
from torch.utils.checkpoint import checkpoint

import torch_npu_inductor
from torch_npu_inductor.tuning.generated import UnfusedPair
from torch_npu_inductor.tuning.measure.bench import LocalBench

M, K, N = 6, 64, 96
pytestmark = pytest.mark.usefixtures("fusion_pays")


def floats(*shape, seed=0):
    return (seeded(*shape, dtype=torch.bfloat16, seed=seed) / 2).npu()


def weights(*columns):
    return [floats(n, K, seed=seed) for seed, n in enumerate(columns)]


def int8_weight(n, seed=0, groups=()):
    scale = scales(*groups, n, dtype=torch.bfloat16, size=2**-9, seed=seed)
    return in_fractals(integers(*groups, K, n, seed=seed).npu()), scale.npu()


def w8a8(x, *weights):
    values, tokens = torch_npu.npu_dynamic_quant(x)
    return tuple(
        torch_npu.npu_quant_matmul(values, *weight, pertoken_scale=tokens, output_dtype=x.dtype)
        for weight in weights
    )


def compiled(function, *inputs, **options):
    """The results in report(), and the kernels of one call, which must match eager mode."""
    torch._dynamo.reset()
    first = len(torch_npu_inductor.report())
    fast = torch.compile(function, options=ONLY_CATLASS, **options)
    fast(*inputs)
    before = launches()
    actual = fast(*inputs)
    launched = launches() - before
    assert_same(actual, function(*inputs))
    return fast, torch_npu_inductor.report()[first:], launched


def assert_same(actual, expected):
    is_one = isinstance(expected, torch.Tensor)
    assert_matches(actual, expected.cpu() if is_one else tuple(x.cpu() for x in expected))


def assert_one_kernel(function, *inputs, weights=(), epilogue=(), **options):
    fast, (result,), launched = compiled(function, *inputs, **options)
    assert (result.backend, result.weights, result.epilogue) == ("catlass", weights, epilogue)
    assert launched == {result.kernel: 1}
    return fast, result


def qkv(x, q, k, v, bias):
    return linear(x, q), linear(x, k, bias), linear(x, v, bias)


def test_q_k_and_v_take_one_launch_for_any_number_of_rows():
    x, others = floats(2, 3, K), (*weights(N, 32, 32), floats(32))
    torch._dynamo.mark_dynamic(x, 1)
    torch_npu_inductor.enable(dynamic_m=(8,))
    fast, result = assert_one_kernel(qkv, x, *others, weights=(N, 32, 32))
    assert (result.n, result.fused) == (N + 64, "3 weights")
    pairs = [c for c in result.candidates if c.unfused]
    assert pairs[0].kernel == "aten.mm, then aten.addmm, then aten.addmm"
    assert len(pairs) == 2 and result.time_us < min(pair.time_us for pair in pairs)
    longer = floats(2, 70, K)
    outputs = fast(longer, *others)
    assert_same(outputs, qkv(longer, *others))
    assert len({x.untyped_storage().data_ptr() for x in outputs}) == 3


def halves(function):
    return lambda x, w, _: function(*linear(x, w).chunk(2, -1))


GATED = {
    "two weights": (lambda x, g, u: silu(linear(x, g)) * linear(x, u), (N, N), ("silu", "mul")),
    "chunk": (halves(lambda gate, up: silu(gate) * up), (), ("silu", "mul")),
    "the second half gates": (halves(lambda up, gate: up * gelu(gate)), (), ("gelu", "mul")),
    "slices": (
        lambda x, w, _: silu((y := linear(x, w))[..., : N // 2]) * y[..., N // 2 :],
        (),
        ("silu", "mul"),
    ),
    "npu_swiglu": (lambda x, w, _: torch_npu.npu_swiglu(linear(x, w)), (), ("npu_swiglu",)),
}


@pytest.mark.parametrize(("function", "widths", "names"), GATED.values(), ids=GATED)
def test_a_gated_unit_is_one_kernel(function, widths, names):
    assert_one_kernel(function, floats(2, 3, K), *weights(N, N), weights=widths, epilogue=names)


def changed_between(x, q, k):
    first = linear(x, q)
    return first, linear(x.mul_(-1), k)


APART = {
    "other rows": lambda x, q, k: (linear(x[:3], q), linear(x[3:], k)),
    "a weight made of the first product": lambda x, q, k: linear(x, linear(x, q[:K])),
    "an input that changes in between": lambda x, q, k: changed_between(x.clone(), q, k),
    "halves of rows": lambda x, q, k: torch_npu.npu_swiglu(linear(x, q), 0),
    "overlapping slices": lambda x, q, k: silu((y := linear(x, q))[:, :48]) * y[:, 40:88],
    "slices with steps": lambda x, q, k: silu((y := linear(x, q))[:, ::2]) * y[:, 48:],
}


@pytest.mark.parametrize("function", APART.values(), ids=APART)
def test_what_only_looks_alike_stays_apart(function):
    _, results, _ = compiled(function, floats(M, K), *weights(N, N))
    assert {(result.backend, result.fused) for result in results} == {("catlass", "")}


@pytest.mark.parametrize(
    ("quicker_apart", "kernels"), [(", then silu", ["2 weights"]), ("", ["", "silu mul"])]
)
def test_a_gated_unit_that_loses_is_fused_in_part(monkeypatch, quicker_apart, kernels):
    sample = LocalBench.sample

    def favour_pairs(bench, choice):
        is_apart = isinstance(choice, UnfusedPair) and len(choice.matmuls) == 2
        is_apart &= quicker_apart in choice.name
        return sample(bench, choice) / (10 if is_apart else 1)

    monkeypatch.setattr(LocalBench, "sample", favour_pairs)
    with torch._inductor.config.patch(fx_graph_cache=False, autotune_local_cache=False):
        _, results, launched = compiled(GATED["two weights"][0], floats(M, K), *weights(N, N))
    assert [result.fused for result in results] == kernels and launched.total() == 2


def test_a_w8a8_layer_takes_four_launches():
    def layer(x, attended, q, k, v, o, gate_up, down):
        hidden = x + w8a8(attended, o)[0]
        activated = torch_npu.npu_swiglu(*w8a8(hidden, gate_up))
        return *w8a8(x, q, k, v), hidden + w8a8(activated, down)[0]

    given = [int8_weight(n, seed) for seed, n in enumerate((N, 32, 32, K, 2 * K, K))]
    _, results, launched = compiled(layer, floats(M, K), floats(M, K, seed=1), *given)
    assert [result.fused for result in results] == [
        "dynamic_quant add",
        "dynamic_quant npu_swiglu",
        "3 weights dynamic_quant",
        "dynamic_quant add",
    ]
    assert set(launched) == {result.kernel for result in results} and launched.total() == 4


def test_a_quantiser_whose_values_go_elsewhere_too_stays():
    def function(x, weight, scale):
        values, tokens = torch_npu.npu_dynamic_quant(x)
        sums = torch_npu.npu_quant_matmul(values, weight, scale, output_dtype=torch.int32)
        arguments = {"pertoken_scale": tokens, "output_dtype": x.dtype}
        return sums, x + torch_npu.npu_quant_matmul(values, weight, scale, **arguments)

    _, results, launched = compiled(function, floats(M, K), *int8_weight(K))
    assert [(x.backend, x.fused) for x in results] == [("catlass", ""), ("catlass", "add")]
    assert launched["npu::npu_dynamic_quant"] == 1 and launched.total() == 3


def test_the_first_half_of_each_expert_is_one_kernel():
    def experts(x, weight, sizes):
        arguments = {"split_item": 2, "group_type": 0, "group_list_type": 1}
        (both,) = torch_npu.npu_grouped_matmul([x], [weight], group_list=sizes, **arguments)
        return torch_npu.npu_swiglu(both)

    inputs = floats(40, K), floats(3, K, N), torch.tensor([7, 0, 33]).npu()
    assert_one_kernel(experts, *inputs, epilogue=("npu_swiglu",))


def mlp(x, gate, up):
    return silu(linear(x, gate)) * linear(x, up)


def trained(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def test_training_fuses_with_the_kernel_that_inference_has():
    inputs = floats(M, K), *weights(N, N)
    with torch.no_grad():
        fast, bare = assert_one_kernel(mlp, *inputs, weights=(N, N), epilogue=("silu", "mul"))
        inferred = fast(*inputs)
    first = len(torch_npu_inductor.report())
    out, *gradients = trained(fast, inputs)
    saving = torch_npu_inductor.report()[first]
    assert (saving.kernel, saving.fused) == (bare.kernel, bare.fused)
    assert torch.equal(out, inferred)
    assert_same((out, *gradients), trained(mlp, inputs))


def test_what_a_compiled_checkpoint_recomputes_is_fused_in_neither_graph():
    def function(*inputs):
        return checkpoint(mlp, *inputs, use_reentrant=False)

    torch._dynamo.reset()
    inputs, first = (floats(M, K), *weights(N, N)), len(torch_npu_inductor.report())
    assert_same(
        trained(torch.compile(function, options=ONLY_CATLASS), inputs), trained(mlp, inputs)
    )
    results = torch_npu_inductor.report()[first:]
    products = [(x.kernel, x.fused) for x in results if (x.m, x.n, x.k) == (M, N, K)]
    assert products == [(results[0].kernel, "")] * 4
