"""What Inductor and torch_npu rewrite around a matmul keeps its value, dtype and identity."""

import pytest
import torch
import torch_npu
from compiling import ONLY_CATLASS, assert_matches, compile_and_check, seeded
from torch._dynamo.utils import counters
from torch.nn import functional

import torch_npu_inductor

N = 16


def whole(*shape, dtype=torch.float16, seed=0):
    """Small integers, whose sums and products are exact."""
    return (seeded(*shape, seed=seed) * 3).round().to(dtype)


def on_npu(values):
    return [x.to("npu") if isinstance(x, torch.Tensor) else x for x in values]


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, options=options or {"max_autotune": False})


def assert_equal(actual, expected, rtol=0.0):
    actual = [x.cpu() for x in actual]
    torch.testing.assert_close(actual, list(expected), rtol=rtol, atol=0, equal_nan=True)


def check(function, *inputs, rtol=0.0, **options):
    """torch_npu runs most of its passes only without gradients."""
    with torch.no_grad():
        assert_equal(compiled(function, **options)(*on_npu(inputs)), function(*inputs), rtol)


def backends(count):
    return [result.backend for result in torch_npu_inductor.report()[-count:]]


@pytest.mark.parametrize("options, backend", [({}, "aten"), (ONLY_CATLASS, "catlass")])
def test_keywords_after_a_matmul(always_fused, options, backend):
    def steps(x, w, row):
        return (
            torch.add(x @ w, row, alpha=3),
            torch.add(row, x.T @ w, alpha=-1),
            torch.sub(w.view(2, -1, N) @ x, row, alpha=2),
            torch.addmm(row * torch.nan, w, w, beta=0).relu(),
            torch.add(0, row, alpha=5),
        )

    inputs = whole(N, N), whole(N, N, seed=1), whole(N)
    check(steps, *(x.float() for x in inputs), **options)
    assert backends(4) == [backend] * 4


@pytest.mark.parametrize("reduce", [torch.sum, torch.amax])
def test_a_reduction_over_two_axes_with_a_third_between_them(reduce):
    def gradient_of_a_bias(heads):
        rows = heads.transpose(1, 2).reshape(48, 64)
        return rows, reduce(rows, 0), reduce(heads * 2, (0, 2))

    check(gradient_of_a_bias, whole(2, 2, 24, 32, dtype=torch.float32))


def test_torch_npu_s_passes_and_decompositions():
    def steps(x, counts):
        mask, nan = x > 0, x / 0 * 0
        return (
            functional.gelu((x * 3).view(2, -1, N), approximate="tanh"),
            counts.to(torch.int64) * 8,
            counts.cumsum(0),
            mask[:, :1].sum(1) + 1,
            nan * mask.float(),
            nan * 0,
            x / 0 - x.T / 0 >= 0,
            functional.pad(x, (0, 2))[:, -3:-1],
            torch.where(mask[:1], torch.ones_like(x), torch.zeros_like(x)).half(),
            torch.cat([x[:, 4:], x[:, :4]], 1) + 1,
            torch.cat([x, -x]).view(torch.int32).tanh(),
            torch.expm1(x * 1e-9),
            torch.erfc(x + 6),
        )

    counts = torch.full((4,), 2**30, dtype=torch.int32)
    check(steps, seeded(N, N, dtype=torch.float32), counts, rtol=1e-3)


def test_arithmetic_on_an_arange_has_64_bits():
    def steps(x):
        i = torch.arange(len(x), device=x.device)
        stepped = torch.arange(0, len(x) * 10**9, 10**9, device=x.device)
        hashed = x[i * 1_000_000_007 % len(x)]
        return i * 10**9 + x, stepped - x, (i * 40_000).square(), hashed, (i + 2**31 - 3).float()

    check(steps, torch.arange(7))
    growing = compiled(scaled := lambda x: [torch.arange(len(x), device=x.device) * 10**8 + x])
    for x in map(torch.arange, (5, 6, 40)):
        assert_equal(growing(x.npu()), scaled(x))


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_to_8_bits_in_a_generated_kernel(dtype):
    def steps(x):
        return (x * 2).to(dtype).float() + 1, (x + 1).to(dtype).view(torch.uint8)

    check(steps, seeded(N, N, dtype=torch.float32))


def test_copies_stay_copies():
    def steps(x, a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        zeros = [torch.zeros_like(x) for _ in range(3)]
        return x + zeros[0], *zeros[1:], torch.cat(x.split([4, 12], 1), 1), x[None].sum(0)

    inputs = [whole(N, N, seed=seed) for seed in range(3)]
    given = on_npu(inputs)
    with torch.no_grad():
        tensors = [*compiled(steps)(*given), *given]
    assert_equal(tensors, [*steps(*inputs), *inputs])
    assert len({x.data_ptr() for x in tensors}) == len(tensors)


def test_an_in_place_operator_reads_a_copy_of_its_target_as_it_was():
    @torch.library.custom_op("test_as_eager::double_and_add", mutates_args=["x"])
    def double_and_add(x: torch.Tensor, other: torch.Tensor) -> None:
        x.mul_(2).add_(other)

    def steps(x, y):
        x, y = x + 1, y + 1
        x[torch.arange(4, device=x.device) * 3] = x[:4].clone()
        double_and_add(y, y.clone())
        return x, y

    check(steps, whole(N, N), whole(N))


def test_gradients_of_a_matmul_with_a_vector():
    def gradients(function, x, w):
        leaves = x.requires_grad_(), w.requires_grad_()
        return torch.autograd.grad(function(*leaves).sum(), leaves)

    def step(x, w):
        return x @ w + w.T @ x

    inputs = whole(N, dtype=torch.float32), whole(N, 8, dtype=torch.float32)
    assert_equal(gradients(compiled(step), *on_npu(inputs)), gradients(step, *inputs))
    assert backends(2) == ["aten"] * 2


def test_a_cast_that_the_program_wrote_rounds():
    def steps(x, short):
        part = torch.zeros_like(short)
        part[1:] = x[1:]
        positions = torch.arange(3001, 3001 + N, device=x.device)
        by_name = torch_npu.npu_dtype_cast if x.is_npu else torch.Tensor.to
        return (
            x.bfloat16().float(),
            (x * 1e6).half().float(),
            short.bfloat16().half(),
            by_name(x, torch.float16).float(),
            part.float(),
            positions.half().float(),
            (short[:, :1] @ short[:1]).float(),
        )

    x = seeded(N, N, dtype=torch.float32)
    check(steps, x, x.half())


def test_a_written_cast_shares_no_cached_graph_with_a_decomposition_s():
    def spelt_out(x):
        wide = x.float()
        return ((wide / (torch.exp(-wide) + 1)).half().float(),)

    x = seeded(N, N)
    compiled(lambda x: (functional.silu(x).float(),))(x.to("npu"))
    (result,) = compiled(spelt_out)(x.to("npu"))
    assert_equal([result], [result.cpu().half().float()])


def test_a_changing_float():
    def steps(x, number):
        return (x * number).clamp(min=number), torch.sub(x, number, alpha=2)

    x = whole(N, dtype=torch.float32)
    for numbers in (0.5, 2.0, 4.0), (0.5, 8.0):  # The second round finds the caches filled.
        run = compiled(steps)
        for number in numbers:
            assert_equal(run(x.to("npu"), number), steps(x, number))


def test_a_float_that_only_scales_compiles_no_third_graph():
    x, run = whole(N), compiled(lambda x, number: (x * number,))
    run(x.to("npu"), 0.5), run(x.to("npu"), 2.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equal(run(x.to("npu"), 4.0), [x * 4])


def test_lazy_signs_of_inputs(always_fused):
    def steps(x, z, state):
        return x @ state, x + 1, z.imag * 2, state.add_(x).sum()

    def lazy(x, z, state):
        return torch._neg_view(x), z.conj(), torch._neg_view(state)

    x, run = whole(N, N, dtype=torch.float32), compiled(steps, **ONLY_CATLASS)
    for view in lambda *given: given, lazy:
        inputs = x, torch.complex(x, x.T + 1), x.T.contiguous()
        given = on_npu(inputs)
        assert_equal([*run(*view(*given)), given[2]], [*steps(*view(*inputs)), inputs[2]])
        assert backends(1) == ["catlass"]


def test_lazy_signs_within_a_graph_and_of_its_gradient():
    def step(x, z):
        return x * z.conj().imag

    x, z = whole(N, dtype=torch.float32), torch.complex(*whole(2, N, dtype=torch.float32))
    leaf, run = x.to("npu").requires_grad_(), compiled(step)
    for sign, view in (1, torch.clone), (-1, torch._neg_view):
        result = run(leaf, z.to("npu"))
        (gradient,) = torch.autograd.grad(result, leaf, view(x.to("npu")))
        assert_equal([result, gradient], [step(x, z), step(x, z) * sign])


def test_matmuls_share_no_operand_across_a_write(always_fused):
    def steps(window, a, b):
        before = window.half()
        window[1:] = before[:-1]
        return window.half() @ a, before @ b, window.half() @ b

    inputs = whole(N, N, dtype=torch.float32), whole(N, N, seed=1), whole(N, N, seed=2)
    check(steps, *inputs, **ONLY_CATLASS)
    assert sorted(len(x.weights) for x in torch_npu_inductor.report()[-2:]) == [0, 2]


def test_an_epilogue_rounds_each_step_when_casts_are_emulated():
    torch_npu_inductor.enable(mode="predict")
    options = {**ONLY_CATLASS, "emulate_precision_casts": True}
    inputs = whole(N, N), whole(N, N, seed=1), torch.full((N,), 32768.0).half()
    run = compile_and_check(lambda x, w, row: (x @ w + row) - row, *inputs, options=options)
    run.assert_ran_catlass()
    assert run.results[0].epilogue == ("add", "sub")


def heads_first(x):
    return x.permute(0, 2, 1, 3)


ATTENTION = {
    "plain": lambda q, k, v: (q @ k.mT / 2).softmax(3) @ v,
    "tokens first": lambda q, k, v: (
        (heads_first(q) @ heads_first(k).mT / 2).softmax(-1) @ heads_first(v)
    ),
}
LOOKALIKES = {
    "over queries": lambda q, k, v: (q @ k.mT / 2).softmax(2) @ v,
    "another key": lambda q, k, v: (q @ k.permute(0, 2, 3, 1) * 2).softmax(-1) @ v,
    "another value": lambda q, k, v: (
        (heads_first(q) @ heads_first(k).mT / 2).softmax(-1) @ v.permute(1, 2, 0, 3)
    ),
    "a masked row": lambda q, k, v: (q @ k.mT / 2 + q[:, :1, :, :1].relu().log()).softmax(-1) @ v,
}


@pytest.mark.parametrize("functions, fused", [(ATTENTION, 2), (LOOKALIKES, 0)], ids=["is", "not"])
def test_attention_is_fused_only_where_it_is_attention(functions, fused):
    def steps(*operands):
        return tuple(f(*operands[3 * i : 3 * i + 3]) for i, f in enumerate(functions.values()))

    inputs = [seeded(4, 4, 4, N, seed=seed) for seed in range(3 * len(functions))]
    before = counters["inductor"]["fuse_attention"]
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert_matches(compiled(steps)(*on_npu(inputs)), steps(*inputs))
    assert counters["inductor"]["fuse_attention"] - before == fused
