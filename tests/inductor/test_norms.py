"""Norms, rotary embeddings and the layouts around attention: their launches and their errors."""

import functools
import re
from unittest import mock

import on_a_card
import pytest
import torch
from compiling import assert_matches, count_of, launches, seeded
from torch._dynamo.utils import counters
from torch._inductor import scheduler
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import scaled_dot_product_attention as sdpa

HEADS, GROUPS, FEATURES = 4, 2, 32


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()


def norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norm_plus_one(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (scaled * (1 + weight.to(wide.dtype))).to(x.dtype)


def turned(x):
    middle = x.shape[-1] // 2
    return torch.cat((-x[..., middle:], x[..., :middle]), -1)


def rotated(x, cos, sin):
    return x * cos + turned(x) * sin


# From a projection's result to heads first.
PREPARATIONS = {
    "qwen3": lambda x, weight: norm(x, weight).transpose(1, 2),
    "gemma3": lambda x, weight: norm_plus_one(x.transpose(1, 2), weight),
}


def attend(prepare, q, k, v, q_weight, k_weight):
    batch, tokens = q.shape[:2]
    angles = torch.arange(tokens, device=q.device)[:, None] * q_weight.detach()[::2].float()
    angles = torch.cat((angles, angles), -1)
    tables = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    q, k = rotated(prepare(q, q_weight), *tables), rotated(prepare(k, k_weight), *tables)
    wide = batch, GROUPS, HEADS // GROUPS, tokens, FEATURES
    k, v = (x[:, :, None, :, :].expand(wide).flatten(1, 2) for x in (k, v.transpose(1, 2)))
    return (sdpa(q, k, v).transpose(1, 2).reshape(batch, tokens, -1) * 2,)


def run_both(function, tensors, device="npu", dtype=None):
    """The results and gradients, and what each of the two passes launched."""
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in tensors]
    start = launches()
    outputs = function(*leaves)
    forward = launches() - start
    upstream = [
        seeded(*x.shape, dtype=tensors[0].dtype, seed=seed).to(device, x.dtype)
        for seed, x in enumerate(outputs)
    ]
    start = launches()
    gradients = torch.autograd.grad(outputs, leaves, upstream)
    backward = launches() - start
    return [x.detach().cpu() for x in (*outputs, *gradients)], forward, backward


def assert_no_worse_than_unfused(compiled, function, draws):
    """Over several draws, since a weight's gradient has too few values to compare errors by."""
    ours = theirs = 0
    for tensors in draws:
        exact = run_both(function, tensors, "cpu", torch.float64)[0]
        fused, unfused = (run_both(run, tensors)[0] for run in (compiled, function))
        assert [x.dtype for x in fused] == [x.dtype for x in unfused]
        ours, theirs = ours + squared_errors(fused, exact), theirs + squared_errors(unfused, exact)
    assert (ours <= theirs).all(), ours / theirs


def squared_errors(results, exact):
    return torch.stack([(x - y).square().sum() for x, y in zip(results, exact, strict=True)])


def drawn(shapes, dtype):
    return [
        [seeded(*shape, dtype=dtype, seed=10 * draw + place) for place, shape in enumerate(shapes)]
        for draw in range(6)
    ]


def assert_launched(launched, generated, vendors=0):
    if not on_a_card.IS_CARD:
        assert (count_of("triton", launched), launched.total()) == (generated, generated + vendors)


@pytest.mark.parametrize(
    "family, dtype, lengths",
    [("qwen3", torch.bfloat16, (24, 37)), ("gemma3", torch.float16, (24,))],
)
def test_heads_take_one_kernel_each_way_and_attention_copies_nothing(family, dtype, lengths):
    function = functools.partial(attend, PREPARATIONS[family])
    compiled, graphs = torch.compile(function), counters["stats"]["unique_graphs"]

    def with_any_length(*leaves):
        for each in leaves[:3] * (len(lengths) > 1):
            torch._dynamo.mark_dynamic(each, 1)
        return compiled(*leaves)

    for tokens in lengths:
        shapes = [(2, tokens, x, FEATURES) for x in (HEADS, GROUPS, GROUPS)] + [(FEATURES,)] * 2
        draws = drawn(shapes, dtype)
        assert_no_worse_than_unfused(with_any_length, function, draws)
        _, forward, backward = run_both(with_any_length, draws[0])
        # The tables, q, k and the doubling. Backward also the two weights, and the copy of v's.
        assert_launched(forward, generated=4, vendors=1)
        assert_launched(backward, generated=7, vendors=1)
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_a_norm_with_its_residual_at_the_extremes():
    def add_and_norm(x, update, weight):
        total = x + update
        normed = norm(total, weight)
        return total, normed, x + normed * 0.5

    # Many short rows, so that a sum in 16 bits would show in the weight's gradient.
    draws = drawn([(4096, 16), (4096, 16), (16,)], torch.float16)
    for x, update, _ in draws:
        x[0] = update[0] = x[0].sign() * 32_000
        x[1] = update[1] = 0
    compiled = torch.compile(add_and_norm)
    assert_no_worse_than_unfused(compiled, add_and_norm, draws)
    results, forward, backward = run_both(compiled, draws[0])
    assert all(each.isfinite().all() for each in results)
    assert_launched(forward, generated=1)
    assert_launched(backward, generated=2)


def test_no_norm_adds_up_the_terms_of_earlier_ones():
    def layers(x, weight):
        for _ in range(4):
            x = x + norm(x, weight).cumsum(0)
        return norm(x, weight)

    tensors = seeded(8, 16), seeded(16)
    out, (code,) = run_and_get_code(torch.compile(layers), *(x.npu() for x in tensors))
    assert_matches(out, layers(*tensors))
    # The residual, the update and the weight.
    assert max(map(int, re.findall(r"in_ptr(\d+)", code))) < 3


def by_chunks(x, cos, sin):
    first, second = x.chunk(2, -1)
    return sin * torch.cat((second, -first), -1) + cos * x


def test_other_spellings_round_as_in_eager_when_asked_to():
    cos, sin = (seeded(6, 1, 16, dtype=torch.float32, seed=seed) for seed in (1, 2))

    def spellings(x, y, tables):
        return by_chunks(x, *(each.to(x.dtype) for each in tables)), rotated(y, *tables)

    tensors = [seeded(6, 3, 16, dtype=torch.bfloat16, seed=seed) for seed in range(2)]
    compiled = torch.compile(spellings, options={"emulate_precision_casts": True})
    on_npu = functools.partial(compiled, tables=(cos.npu(), sin.npu()))
    run_both(on_npu, tensors)  # Compiling launches too.
    results, *launched = run_both(on_npu, tensors)
    expected, *_ = run_both(functools.partial(spellings, tables=(cos, sin)), tensors, "cpu")
    for place in 0, 2, 3:
        assert torch.equal(results[place], expected[place])
    assert_matches(results[1], expected[1])
    assert not any(count_of("aten::", each) for each in launched)


def test_a_gradient_that_is_used_with_its_heads_merged_compiles_without_errors():
    def heads(x, adapter, cos, sin):
        x = (x + adapter * 0.5).to(x.dtype)
        return (rotated(x.view(1, 48, 3, 64).transpose(1, 2), cos, sin),)

    cos, sin = (seeded(48, 64, seed=seed) for seed in (1, 2))
    tensors = [seeded(1, 48, 192), seeded(1, 48, 192, dtype=torch.float32, seed=3)]
    on_npu = functools.partial(torch.compile(heads), cos=cos.npu(), sin=sin.npu())
    with mock.patch.object(scheduler.log, "fatal") as failed_codegen:
        results, *_ = run_both(on_npu, tensors)
    assert not failed_codegen.called
    expected, *_ = run_both(functools.partial(heads, cos=cos, sin=sin), tensors, "cpu")
    assert_matches(*(tuple(x.half() for x in each) for each in (results, expected)))


def test_what_only_looks_like_a_rotation_keeps_its_values():
    def look_alikes(x, y, cos, sin, places):
        straight, crossed = y * cos, turned(y) * sin
        y.index_put_((places,), x[:2])
        return (
            straight + crossed,
            x * cos + torch.cat((-x[:, 10:], x[:, :10]), -1) * sin,
            x * cos + torch.cat((-x[:, :8], x[:, 8:]), -1) * sin,
            x * cos + torch.cat((-x[:, 1::2], x[:, ::2]), -1) * sin,
            x * cos + torch.cat((-x[8:], x[:8])) * sin,
            x * cos + torch.cat((-x[:, 8:], cos[:, :8]), -1) * sin,
            torch.add(x * cos, turned(x) * sin, alpha=2),
            rotated(x, cos[:, :1], sin[:, :1]),
            rotated(x[:1], cos, sin),
            sin * cos + turned(x) * sin,
        )

    tensors = [seeded(16, 16, dtype=torch.float32, seed=seed) for seed in range(4)]
    tensors.append(torch.tensor([3, 5]))
    # That would move the write to the end.
    compiled = torch.compile(look_alikes, options={"reorder_for_locality": False})
    assert_matches(compiled(*(x.npu() for x in tensors)), look_alikes(*tensors))


def test_offsets_past_2_to_the_31():
    def heads(x, weight, cos, sin):
        return rotated(norm(x, weight), cos, sin)

    x, others = seeded(3, 3, 32), [seeded(32), seeded(3, 1, 32), seeded(3, 1, 32, seed=1)]
    # Only the pages that are touched take memory.
    storage = torch.empty(2**31 + 4096, dtype=x.dtype, device="npu")
    for strides in (2**30 + 32, 32, 1), (32, 2**30 + 32, 1):
        far = storage.as_strided(x.shape, strides)
        for token in range(3):
            for head in range(3):
                far[token, head].copy_(x[token, head])
        out = torch.compile(heads, dynamic=False)(far, *(each.npu() for each in others))
        assert_matches(out, heads(x, *others))


@pytest.mark.parametrize("captured", [False, True])
def test_attentions_result_has_eagers_strides_and_is_captured_heads_first(captured):
    def attention(*operands):
        return sdpa(*(x.transpose(1, 2) for x in operands))

    tensors = [seeded(2, 8, HEADS, FEATURES, seed=seed) for seed in range(3)]
    compiled = torch.compile(attention, options={"triton.cudagraphs": captured})
    out, (code,) = run_and_get_code(compiled, *(x.npu() for x in tensors))
    assert_matches(out, attention(*tensors))
    assert out.stride() == attention(*(x.npu() for x in tensors)).stride()
    assert ("'BSND'" in code) != captured
