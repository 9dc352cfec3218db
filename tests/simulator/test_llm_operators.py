"""torch_npu's fused operators, each against the plain torch that its docs equate it to."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
import transformers
from compiling import launches, seeded
from quant_grouped_cases import in_fractals, integers
from torch import bfloat16, float16, float32, int8, int32

from torch_npu_inductor.simulator.aten.npu import vllm_ascend_operators
from torch_npu_inductor.simulator.aten.npu.quant_operators import Forbidden
from torch_npu_inductor.simulator.runtime import NotSimulated


def on_npu(name, *args, **kwargs):
    """Calls torch_npu's operator with its tensors moved to the device."""

    def moved(value):
        return value.npu() if isinstance(value, torch.Tensor) else value

    results = getattr(torch_npu, name)(
        *map(moved, args), **{k: moved(v) for k, v in kwargs.items()}
    )
    return results.cpu() if isinstance(results, torch.Tensor) else [part.cpu() for part in results]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=2e-3, rtol=2e-3)


def assert_quantised(values, scales, expected):
    assert (values.dtype, scales.dtype) == (int8, float32)
    torch.testing.assert_close(scales, expected.abs().amax(-1) / 127)
    assert ((values - expected / scales[..., None]).abs() <= 0.501).all()


def rotated(x, angles, mode):
    """By complex multiplication."""
    pairs = x.unflatten(-1, (2, -1)).mT if mode == "half" else x.unflatten(-1, (-1, 2))
    turned = torch.view_as_complex(pairs.float().contiguous()) * torch.exp(1j * angles)
    turned = torch.view_as_real(turned)
    return (turned.mT if mode == "half" else turned).flatten(-2)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul_and_its_gradients(mode):
    x, angles = seeded(2, 5, 3, 8, dtype=float32), seeded(1, 5, 1, 4, dtype=float32, seed=1)
    grad, found = seeded(2, 5, 3, 8, dtype=float32, seed=2), []
    for device in ("cpu", "npu"):
        leaves = [part.to(device).detach().requires_grad_() for part in (x, angles)]
        if device == "cpu":
            y = rotated(*leaves, mode)
        else:
            both = torch.stack([leaves[1]] * 2, -2 if mode == "half" else -1).flatten(-2)
            y = torch_npu.npu_rotary_mul(leaves[0], both.cos(), both.sin(), mode)
        found.append([y, *torch.autograd.grad(y, leaves, grad.to(device))])
    torch.testing.assert_close(*found, check_device=False)


def test_query_and_key_are_rotated_in_place():
    query, key, angles = seeded(5, 4, 64), seeded(5, 2, 64, seed=1), seeded(5, 1, 32, dtype=float32)
    both = angles.repeat(1, 1, 2).npu()
    moved = query.npu(), key.npu()
    torch_npu.npu_apply_rotary_pos_emb(*moved, both.cos().half(), both.sin().half(), layout="TND")
    for actual, before in zip(moved, (query, key), strict=True):
        assert_close(actual.cpu(), rotated(before, angles, "half"))


def test_quantize_rounds_and_saturates():
    x = torch.tensor([[0.8, -300.0], [2.6, 1.1]])
    scales, zeros = torch.tensor([0.5, 2.0]), torch.tensor([1, -1])
    divided = on_npu("npu_quantize", x, scales, zeros.int(), torch.qint8, 0)
    multiplied = on_npu("npu_quantize", x, scales, zeros.float(), torch.qint8, -1, False)
    assert (divided.dtype, divided.tolist()) == (int8, [[3, -128], [0, 0]])
    assert multiplied.tolist() == [[1, -128], [2, 1]]


@pytest.mark.parametrize("left", [True, False])
def test_dequant_swiglu_quant_scales_each_group(left):
    x, rows = (seeded(6, 128, dtype=float32) * 1000).int(), seeded(6, 1, dtype=float32).abs()
    columns = seeded(3, 128, dtype=float32, seed=1) / 100
    options = {"group_index": torch.tensor([2, 0, 3]), "activate_left": left, "quant_mode": 1}
    values, scales = on_npu(
        "npu_dequant_swiglu_quant", x, weight_scale=columns, activation_scale=rows, **options
    )
    first, second = (x[:5] * columns[[0, 0, 2, 2, 2]] * rows[:5]).split(64, 1)
    assert_quantised(
        values[:5], scales[:5], F.silu(first) * second if left else F.silu(second) * first
    )
    assert scales[5].isnan()


def test_add_rms_norm_dynamic_quant():
    x1, x2, gamma, smooth = seeded(3, 64), seeded(3, 64, seed=1), *seeded(2, 64, seed=2)
    y1, y2, total, scale1, scale2 = on_npu(
        "npu_add_rms_norm_dynamic_quant",
        x1,
        x2,
        gamma,
        smooth_scale2=smooth,
        output_mask=[True] * 2,
    )
    x = x1.float() + x2
    normal = x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * gamma
    assert torch.equal(total, x1 + x2)
    assert_quantised(y1, scale1, normal)
    assert_quantised(y2, scale2, normal * smooth)


def test_vllm_ascends_own_operators():
    vllm_ascend_operators.define()
    theirs, x, gamma = torch.ops._C_ascend, seeded(3, 32), seeded(32, seed=1)
    normal, _ = theirs.npu_gemma_rms_norm(x.npu(), gamma.npu())
    assert_close(normal.cpu(), F.rms_norm(x.float(), (32,), gamma.float() + 1, 1e-6))

    a, b = integers(5, 16), integers(2, 16, 64, seed=1)
    of_b, of_a = seeded(2, 64, dtype=float32) / 100, seeded(5, dtype=float32, seed=2) / 10
    sums = torch.cat((a[:2].int() @ b[0].int(), a[2:].int() @ b[1].int()))
    gate, up = (sums * of_b[[0, 0, 1, 1, 1]] * of_a[:, None]).chunk(2, 1)
    expected = F.silu(gate.clamp(max=3)) * up.clamp(-3, 3)
    given = a.npu(), in_fractals(b.npu()), of_b.npu(), of_a.npu(), torch.tensor([2, 5]).npu()
    values, scales, _ = theirs.grouped_matmul_swiglu_quant_weight_nz(*given, swiglu_limit=3.0)
    assert_quantised(values.cpu(), scales.cpu(), expected)
    options = {"weight_scale": of_b[0].npu(), "activation_scale": of_a[:2].npu(), "clamp_limit": 3}
    found = theirs.npu_dequant_swiglu_quant(sums[:2].npu(), quant_mode=1, swiglu_mode=1, **options)
    assert_quantised(*(each.cpu() for each in found), expected[:2])


def test_gating_by_softmax():
    x, finished = seeded(3, 8, dtype=float32), torch.tensor([False, True, False])
    weights, experts, rows = on_npu("npu_moe_gating_top_k_softmax", x, finished, 2)
    best = x.softmax(1).topk(2)
    assert_close(weights, best.values)
    assert experts.tolist() == [best.indices[0].tolist(), [8, 8], best.indices[2].tolist()]
    assert rows.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(("by_best_two", "expected"), [(0, [0, 1]), (1, [5, 4])])
def test_gating_chooses_groups_first_and_leaves_the_bias_out_of_weights(by_best_two, expected):
    shares = torch.tensor([[0.9, 0.2, 0.1, 0.1, 0.7, 0.6, 0.1, 0.1]])
    options = {"group_count": 2, "group_select_mode": by_best_two, "routed_scaling_factor": 2.0}
    bias = torch.tensor([0, 0, 0, 0, 0, 0.2, 0, 0])
    weights, experts, _ = on_npu(
        "npu_moe_gating_top_k", shares.logit(), 2, bias=bias, norm_type=1, **options
    )
    assert experts.tolist() == [expected]
    assert_close(weights, 2 * shares[:, expected] / shares[:, expected].sum())


def test_routing_and_unpermuting_make_a_mixture_of_experts():
    x, logits, gains = seeded(7, 16), seeded(7, 4, dtype=float32, seed=1), seeded(4, seed=2)
    weights, experts, _ = on_npu("npu_moe_gating_top_k", logits, 2, renorm=1)
    options = {"expert_num": 4, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, places, counts, _ = on_npu("npu_moe_init_routing_v2", x, experts, **options)
    rows *= gains.repeat_interleave(counts)[:, None]
    best = logits.topk(2)
    expected = x * (best.values.softmax(1) * gains[best.indices]).sum(1, keepdim=True)
    assert_close(on_npu("npu_moe_token_unpermute", rows, places, weights), expected)


def test_routing_leaves_out_the_experts_of_other_ranks():
    x, experts = seeded(3, 16), torch.tensor([[0, 2], [3, 1], [2, 1]], dtype=int32)
    options = {"expert_num": 4, "expert_tokens_num_flag": True, "active_expert_range": [1, 3]}
    rows, places, ends, scales = on_npu(
        "npu_moe_init_routing_v2", x, experts, quant_mode=1, **options
    )
    assert (places.tolist(), ends.tolist()) == ([-1, 2, -1, 0, 3, 1], [2, 4])
    assert_quantised(rows[:4], scales[:4], x[[1, 2, 0, 2]].float())


def test_top_k_comes_before_top_p():
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(3, 1)
    p, k = torch.tensor([0.8, 0.5, 0.0]), torch.tensor([4, 2, 4], dtype=int32)
    kept = torch.tensor([[0, 1, 1, 1], [0, 1, 0, 0], [0, 1, 0, 0]]).bool()
    assert torch.equal(on_npu("npu_top_k_top_p", logits, p, k), logits.where(kept, -torch.inf))


def causal_attention(query, key, value):
    """For (position, head, feature), where the queries are the last positions."""
    key, value = (part.float().repeat_interleave(2, 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * 0.1
    late = torch.arange(len(key)) > torch.arange(len(key))[-len(query) :, None]
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(late, -torch.inf).softmax(2), value)


HEADS = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.1}
CAUSAL = {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=int8).triu(1), **HEADS}


def test_attention_over_packed_prompts():
    parts = seeded(9, 4, 128), seeded(9, 2, 128, seed=1), seeded(9, 2, 128, seed=2)
    ends = {"actual_seq_lengths": [4, 9], "actual_seq_lengths_kv": [4, 9]}
    out, _ = on_npu("npu_fused_infer_attention_score", *parts, input_layout="TND", **ends, **CAUSAL)
    for rows in (slice(4), slice(4, 9)):
        assert_close(out[rows], causal_attention(*(part[rows] for part in parts)))


def test_attention_within_a_band_with_ropes_and_its_log_sums():
    query, key, value = seeded(3, 4, 192), seeded(7, 2, 192, seed=1), seeded(7, 2, 128, seed=2)
    options = CAUSAL | {"sparse_mode": 4, "pre_tokens": 2, "next_tokens": 0, "input_layout": "TND"}
    options |= {"actual_seq_lengths": [3], "actual_seq_lengths_kv": [7], "softmax_lse_flag": True}
    options |= {"query_rope": query[..., 128:], "key_rope": key[..., 128:]}
    parts = query[..., :128], key[..., :128], value
    out, sums = on_npu("npu_fused_infer_attention_score", *parts, **options)
    for row in range(3):
        seen = slice(2 + row, 5 + row)
        assert_close(out[row], causal_attention(query[row, None], key[seen], value[seen])[0])
        scores = (key[seen].float().repeat_interleave(2, 1) * query[row]).sum(2) * 0.1
        assert_close(sums[row, :, 0], scores.logsumexp(0))


def test_latent_attention_reads_what_was_normalised_and_rotated_into_pages():
    kv, gamma, angles = seeded(3, 1, 1, 576), seeded(512, seed=1), seeded(3, 1, 1, 32, seed=2)
    cos, sin = (torch.cat([each] * 2, -1).npu() for each in (angles.cos(), angles.sin()))
    ropes, latents = (torch.zeros(2, 16, 1, width, dtype=float16).npu() for width in (64, 512))
    slots = torch.tensor([16, 17, -1])
    given = kv, gamma, cos, sin, slots, ropes, latents
    *_, rope, latent = on_npu(
        "npu_kv_rmsnorm_rope_cache", *given, cache_mode="PA", is_output_kv=True
    )
    turned = rotated(kv[..., 512:], angles.float(), "interleave")
    assert_close(rope, torch.cat((turned[..., ::2], turned[..., 1::2]), -1))
    assert torch.equal(on_npu("npu_interleave_rope", kv[..., 512:].contiguous(), cos, sin), rope)
    assert_close(latent, F.rms_norm(kv[..., :512].float(), (512,), gamma.float(), 1e-5))
    assert latents.cpu().any(-1).flatten().nonzero().tolist() == [[16], [17]]

    query, cache = seeded(1, 2, 1, 576, seed=3), latents.view(2, 1, 16, 512)
    options = {"query_rope": query[..., 512:], "key_rope": ropes.view(2, 1, 16, 64)}
    options |= {"block_table": torch.ones(1, 1, dtype=int32), "block_size": 16}
    options |= {"num_query_heads": 2, "num_key_value_heads": 1, "softmax_scale": 0.1}
    options |= {"input_layout": "BNSD_NBSD", "actual_seq_kvlen": [2]}
    out, _ = on_npu("npu_fused_infer_attention_score_v2", query[..., :512], cache, cache, **options)
    keys = torch.cat((latent, rope), -1)[:2, 0]
    assert_close(out[:, 0, 0], causal_attention(query[:, :, 0], keys, latent[:2, 0])[0])
    weight = seeded(2, 512, 16, seed=4) / 16
    product = on_npu("npu_transpose_batchmatmul", out[:, 0], weight, perm_y=(1, 0, 2))
    assert_close(product, torch.einsum("hbk,hkn->bhn", out[:, 0].float(), weight.float()))


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "BSH"])
def test_attention_over_a_batch_with_a_mask(layout):
    parts = seeded(2, 3, 4, 16), seeded(2, 5, 2, 16, seed=1), seeded(2, 5, 2, 16, seed=2)
    laid_out = {"BNSD": lambda x: x.transpose(1, 2), "BSH": lambda x: x.flatten(2)}
    lay = laid_out.get(layout, lambda x: x)
    options = {"input_layout": layout, "atten_mask": torch.ones(1, 1, 3, 5).triu(3).bool(), **HEADS}
    out, _ = on_npu("npu_fused_infer_attention_score", *map(lay, parts), **options)
    assert_close(
        out, lay(torch.stack([causal_attention(*one) for one in zip(*parts, strict=True)]))
    )


def test_attention_reads_what_was_scattered_into_pages():
    key, value, query = seeded(24, 2, 128), seeded(24, 2, 128, seed=1), seeded(3, 4, 128, seed=2)
    caches = torch.full((4, 2, 16, 2, 128), torch.nan, dtype=float16, device="npu").unbind(1)
    # A request of 20 tokens in blocks 3 and 1, one of 3 in block 0, and a padding token.
    slots = torch.tensor([*range(48, 64), *range(16, 20), *range(3), -1], dtype=int32)
    torch_npu.npu_scatter_pa_kv_cache(
        key.npu(), value.npu(), *caches, slots.npu(), cache_mode="Norm"
    )
    paged = {"block_table": torch.tensor([[3, 1], [0, 2]], dtype=int32), "block_size": 16}
    paged |= {"actual_seq_lengths": [1, 3], "actual_seq_lengths_kv": [20, 3], "input_layout": "TND"}
    flat = (cache.flatten(2) for cache in caches)
    out, _ = on_npu("npu_fused_infer_attention_score", query, *flat, **paged, **CAUSAL)
    assert_close(out[:1], causal_attention(query[:1], key[:20], value[:20]))
    assert_close(out[1:], causal_attention(query[1:], key[20:23], value[20:23]))


X = seeded(4, 2, 32)
TND = {"input_layout": "TND", "num_heads": 2, "actual_seq_lengths": [4]}
ATTEND = "npu_fused_infer_attention_score"


@pytest.mark.parametrize(
    ("error", "message", "name", "args", "kwargs"),
    [
        (Forbidden, "input's shape", "npu_rotary_mul", (X, X[:3], X[:3]), {}),
        (Forbidden, "64 or 128", "npu_apply_rotary_pos_emb", (X,) * 4, {"layout": "TND"}),
        (Forbidden, "along axis", "npu_quantize", (X, torch.ones(3), None, torch.qint8), {}),
        (NotSimulated, "static", "npu_dequant_swiglu_quant", (X[0],), {}),
        (Forbidden, "k must", "npu_moe_gating_top_k_softmax", (X, None, 33), {}),
        (Forbidden, "torch.int32", "npu_top_k_top_p", (X[0], None, torch.ones(2).long()), {}),
        (Forbidden, "both lists", ATTEND, (X, X, X), TND),
        (Forbidden, "must fit", ATTEND, (X, X, X), TND | {"actual_seq_lengths_kv": [5]}),
        (NotSimulated, "pse_shift", ATTEND, (X, X, X), TND | {"pse_shift": X}),
        (NotSimulated, "ATB", "_npu_flash_attention", (), {}),
    ],
)
def test_what_is_undocumented_or_not_simulated_is_refused(error, message, name, args, kwargs):
    with pytest.raises(error, match=message):
        on_npu(name, *args, **kwargs)


@pytest.mark.parametrize("dtype", [int32, torch.int64, float16, bfloat16])
def test_histc_counts_in_the_type_of_its_input(dtype):
    x = torch.tensor([0, 3, 3, 1, 9], dtype=dtype, device="npu")
    for counts in (x.histc(4, 0, 3), torch.histc(x, 4, 0, 3, out=x.new_empty(0))):
        assert (counts.dtype, counts.tolist()) == (dtype, [1, 1, 0, 2])


@pytest.mark.parametrize("name", ["Qwen3Moe", "Mixtral"])
def test_stock_mixtures_of_experts_match_the_cpu(name):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 32, "num_local_experts": 4}
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(
        getattr(transformers, f"{name}Config")(**sizes)
    )
    ids = torch.arange(12).view(2, 6)
    with torch.no_grad():
        expected = model(ids).logits
        before = launches()
        actual = model.npu()(ids.npu()).logits
        launched = launches() - before
    assert "aten::histc" in launched
    assert_close(actual.cpu(), expected)
