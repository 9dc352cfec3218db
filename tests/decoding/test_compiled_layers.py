"""What `torch.compile` makes of a decoding layer, unaided."""

import copy

import pytest
import torch
import torch_npu
import transformers
from compiling import assert_matches, count_of, launches, seeded
from quant_grouped_cases import in_fractals, integers, scales
from torch.nn.functional import linear, silu

import torch_npu_inductor
from torch_npu_inductor.runtime import Launcher
from torch_npu_inductor.tuning.choices import CatlassChoice

HIDDEN, HEADS, GROUPS, SIZE, LENGTH = 64, 4, 2, 32, 8


@pytest.fixture
def predicted():
    torch_npu_inductor.enable(mode="predict")


@pytest.fixture
def unbuilt(predicted, monkeypatch):
    """Every fusion is taken, and the vendor computes the problem that it states."""
    monkeypatch.setattr(CatlassChoice, "build", lambda choice: setattr(choice, "key", "unbuilt"))
    monkeypatch.setattr(Launcher, "_load", lambda *arguments: None)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def model_of(kind, layers, **sizes):
    torch.manual_seed(0)
    sizes |= dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), HIDDEN)
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "head_dim": SIZE}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, initializer_range=0.1, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).half().eval()
    for name, weight in model.named_parameters():
        weight += seeded(*weight.shape, seed=len(name)) / 4 * ("norm" in name)
    return model


def decoded(model, forward, batch=2, steps=3):
    """Of sequences at different positions: logits, caches, and the last step's launches."""
    cache, device = transformers.StaticCache(model.config, max_cache_len=LENGTH), model.device
    mask = torch.tensor([[1] * LENGTH, [0, 0] + [1] * (LENGTH - 2)])
    tokens, positions = torch.arange(2 * LENGTH).view(2, -1), (mask.cumsum(1) - 1).clamp(min=0)
    tokens, mask, positions = (x[-batch:] for x in (tokens, mask, positions))
    logits, start = [], LENGTH - steps
    for span in slice(start), *(slice(i, i + 1) for i in range(start, LENGTH)):
        given = (x.contiguous().to(device) for x in (tokens[:, span], mask, positions[:, span]))
        named = dict(zip(("input_ids", "attention_mask", "position_ids"), given, strict=True))
        before = launches()
        logits.append((forward if logits else model)(**named, past_key_values=cache).logits.clone())
    states = (x for layer in cache.layers for x in (layer.keys[:, :, 2:], layer.values[:, :, 2:]))
    lengths = (layer.cumulative_length for layer in cache.layers)
    return (*logits[1:], *states, *lengths), launches() - before


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0.02, atol=0.02)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "mode, batch", [("default", 1), pytest.param("reduce-overhead", 2, marks=pytest.mark.thorough)]
)
def test_a_layer_of_qwen3_is_seven_launches_up_to_the_caches_last_slot(predicted, mode, batch):
    model = model_of("qwen3", 2)
    on_npu = copy.deepcopy(model).npu()
    got, launched = decoded(on_npu, torch.compile(on_npu, mode=mode, fullgraph=True), batch)
    assert_close(got, decoded(model, model, batch)[0])
    counts = [count_of(x, launched) for x in ("catlass", "rotate_and", "attention", "advance")]
    assert counts == [2 * 4 + 1, 2, 2, 1]
    # The norm before each layer and before the head.
    assert sum(count for name, count in launched.items() if "mean" in name) == 3
    assert not count_of("index_put", launched)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_other_families(unbuilt, kind):
    model = model_of(kind, 1, **({} if kind == "llama" else {"layer_types": ["full_attention"]}))
    on_npu = copy.deepcopy(model).npu()
    got, launched = decoded(on_npu, torch.compile(on_npu, fullgraph=True))
    assert_close(got, decoded(model, model)[0])
    assert count_of("rotate_and_cache", launched) == 1


def norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norm_plus_one(x, weight):
    wide = x.float()
    return (
        wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())
    ).to(x.dtype)


def gated(x, weights):
    return silu(linear(x, weights[0])) * linear(x, weights[1])


def with_residual(x, residual, gamma, weights):
    total = residual + x
    return gated(norm(total, gamma), weights), total * 2


def with_another_user(x, residual, gamma, weights):
    normed = norm(residual + x, gamma)
    return gated(normed, weights), normed


def as_gemma(x, residual, gamma, weights):
    return gated(norm_plus_one(x, gamma), weights), residual


def fused_steps(function, *inputs, reference=None):
    first = len(torch_npu_inductor.report())
    got = torch.compile(function, fullgraph=True)(*(x.npu() for x in inputs))
    assert_matches(got, reference or function(*inputs))
    return [each.epilogue for each in torch_npu_inductor.report()[first:]]


@pytest.mark.parametrize(
    ("function", "before"),
    [(with_residual, ("add_rms_norm",)), (with_another_user, ()), (as_gemma, ("rms_norm",))],
)
def test_a_norm_joins_the_gated_unit_that_alone_reads_it(unbuilt, function, before):
    inputs = *seeded(2, 2, 3, HIDDEN), seeded(HIDDEN), seeded(2, 32, HIDDEN) / 4
    assert fused_steps(function, *inputs) == [(*before, "silu", "mul")]


def test_so_it_does_for_one_token_whose_views_torch_npu_moves(unbuilt):
    def layer(x, residual, gamma, weights):
        return with_residual(x.view(1, 1, -1), residual, gamma, weights)

    inputs = seeded(1, HIDDEN), seeded(1, 1, HIDDEN), seeded(HIDDEN), seeded(2, 32, HIDDEN) / 4
    assert fused_steps(layer, *inputs) == [("add_rms_norm", "silu", "mul")]


def test_the_vendors_norm_joins_the_quantisers_of_w8a8_layers(unbuilt):
    weight, scale = in_fractals(integers(HIDDEN, 32).npu()), scales(32, size=2**-7).npu()

    def w8a8(x):
        values, tokens = torch_npu.npu_dynamic_quant(x.view(-1, HIDDEN))
        options = {"pertoken_scale": tokens, "output_dtype": x.dtype}
        return torch_npu.npu_quant_matmul(values, weight, scale, **options)

    def layer(x, residual, gamma):
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma, 1e-2)
        return w8a8(normed), w8a8(normed), total

    inputs = *seeded(2, 3, 1, HIDDEN), seeded(HIDDEN)
    expected = tuple(x.cpu() for x in layer(*(x.npu() for x in inputs)))
    assert fused_steps(layer, *inputs, reference=expected) == [("add_rms_norm", "dynamic_quant")]


def turned(x, cos, sin):
    return x * cos + torch.cat((-x[..., SIZE // 2 :], x[..., : SIZE // 2]), -1) * sin


@pytest.mark.parametrize("reads_between", [False, True])
def test_a_cache_that_is_read_around_its_write(reads_between):
    def step(q, k, v, cos, sin, keys, values, slots):
        old = values * 2
        q, keys[:, :, slots] = turned(q, cos, sin), turned(k, cos, sin)
        values[:, :, slots] = keys[:, :, :3] if reads_between else v
        return q, old

    heads = (seeded(2, count, 3, SIZE, seed=i) for i, count in enumerate((HEADS, GROUPS, GROUPS)))
    given = *heads, *seeded(2, 1, 1, 3, SIZE), *seeded(2, 2, GROUPS, LENGTH, SIZE)
    given, before = (*given, torch.tensor([4, -1, 1])), launches()
    moved = [x.npu() for x in given]
    assert_matches((*torch.compile(step)(*moved), *moved), (*step(*given), *given))
    ran = count_of("rotate_and_cache", launches() - before)
    assert bool(ran) != reads_between
