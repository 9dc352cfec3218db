"""What the vendor's attention is given in a compiled graph, and that it computes the same."""

import re

import pytest
import torch
from compiling import assert_matches, run_python, seeded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa

from torch_npu_inductor.inductor import joint
from torch_npu_inductor.inductor.joint.attention.calls import attention_calls
from torch_npu_inductor.inductor.joint.attention.formulas import Formulas
from torch_npu_inductor.inductor.joint.attention.masks import CAUSAL, UNLIMITED, Band, band_of

BATCH, HEADS, GROUPS, FEATURES = 2, 6, 2, 16


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call after our pass, forward and backward."""
    found, run_passes = [], joint.run_passes

    def watch(module):
        run_passes(module)
        found.extend(attention_calls(module.graph))
        found[:] = [x if isinstance(x, dict) else described(x) for x in found]

    def described(call):
        mask = call["atten_mask"] and tuple(call["atten_mask"].meta["val"].shape)
        window = call["sparse_mode"], call["pre_tockens"], call["next_tockens"]
        return {"groups": int(call["key"].meta["val"].shape[1]), "mask": mask, "window": window}

    monkeypatch.setattr(joint, "run_passes", watch)
    torch._dynamo.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield found


def operands(tokens=12, groups=GROUPS):
    shapes = [(BATCH, heads, tokens, FEATURES) for heads in (HEADS, groups, groups)]
    return [seeded(*shape, dtype=torch.float32, seed=seed) for seed, shape in enumerate(shapes)]


def check(compiled, function, tensors, *others):
    """Values and gradients, against eager on the CPU."""
    results = []
    for run, device in (compiled, "npu"), (function, "cpu"):
        leaves = [x.detach().to(device).requires_grad_() for x in tensors]
        out = run(*leaves, *(x.to(device) for x in others))
        upstream = seeded(*out.shape, dtype=out.dtype).to(device)
        results.append((out.detach(), *torch.autograd.grad(out, leaves, upstream)))
    assert_matches(*results)


def repeat_kv(x):
    batch, groups, tokens, features = x.shape
    wide = x[:, :, None].expand(batch, groups, HEADS // groups, tokens, features)
    return wide.reshape(batch, HEADS, tokens, features)


def interleaved(x):
    return x.repeat_interleave(HEADS // x.shape[1], 1)


REPEATS = {
    "repeat_kv": (repeat_kv, repeat_kv, GROUPS, [GROUPS] * 2),
    "repeat_interleave": (interleaved, interleaved, GROUPS, [GROUPS] * 2),
    "one group": (repeat_kv, lambda x: x.expand(-1, HEADS, -1, -1), 1, [1] * 2),
    "cast after": (lambda x: repeat_kv(x.double()).float(), repeat_kv, GROUPS, [GROUPS] * 2),
    "another order": (*[lambda x: x.repeat(1, HEADS // GROUPS, 1, 1)] * 2, GROUPS, [HEADS] * 2),
    "keys only": (repeat_kv, lambda x: repeat_kv(x).flip(1), GROUPS, [HEADS] * 2),
}


@pytest.mark.parametrize("of_keys, of_values, groups, seen", REPEATS.values(), ids=REPEATS)
def test_repeated_heads_become_groups(calls, of_keys, of_values, groups, seen):
    def attend(q, k, v):
        return sdpa(q, of_keys(k), of_values(v))

    check(torch.compile(attend), attend, operands(groups=groups))
    assert [call["groups"] for call in calls] == seen


def test_a_repeated_key_with_another_user_keeps_its_whole_gradient(calls):
    def attend(q, k, v):
        k = repeat_kv(k)
        return sdpa(q, k, repeat_kv(v)) * k

    check(torch.compile(attend), attend, operands())
    assert [call["groups"] for call in calls] == [GROUPS, HEADS]


def places(q):
    positions = torch.arange(q.shape[2], device=q.device)
    return positions[:, None], positions[None]


def packed(positions):
    """As transformers tells sequences apart."""
    starts = torch.diff(positions, prepend=positions[:, :1] - 1) != 1
    sequence = starts.cumsum(-1)
    visible = (positions[:, None] <= positions[..., None]) & (
        sequence[:, None] == sequence[..., None]
    )
    return visible[:, None]


def rows(*values):
    return torch.tensor([list(each) for each in values])


ALL, PADDED = rows([1] * 12, [1] * 12).bool(), rows([0] * 5 + [1] * 7, [1] * 9 + [0] * 3).bool()
IN_ORDER, PACKED = rows(range(12), range(12)), rows([*range(5), *range(7)], [*range(11), 0])
WHOLE, TO_THE_LEFT = (0, UNLIMITED, UNLIMITED), (0, UNLIMITED, 0)
# Each takes the places of queries and keys, and a tensor that changes between calls.
MASKS = {
    "causal": (lambda i, j, _: j <= i, [ALL], (CAUSAL, UNLIMITED, 0)),
    "one sequence": (lambda i, j, _: packed(j.expand(BATCH, -1)), [ALL], (CAUSAL, UNLIMITED, 0)),
    "padding": (lambda i, j, x: (j <= i) & x[:, None, None], [ALL, PADDED], TO_THE_LEFT),
    "packing": (lambda i, j, x: packed(x), [IN_ORDER, PACKED], WHOLE),
    "window": (lambda i, j, _: (j <= i) & (j > i - 4), [ALL], (0, 3, 0)),
    "prefix": (lambda i, j, _: (j <= i) | (j < 3), [ALL], WHOLE),
    "prefix of a later call": (lambda i, j, x: (j <= i) | x[0], [~ALL, PADDED], WHOLE),
    "a row all masked": (lambda i, j, _: j < i, [ALL], WHOLE),
}


@pytest.mark.parametrize("mask_of, inputs, window", MASKS.values(), ids=MASKS)
def test_a_mask_skips_only_what_it_hides_on_every_call(calls, mask_of, inputs, window):
    def attend(q, k, v, x):
        return sdpa(q, repeat_kv(k), repeat_kv(v), mask_of(*places(q), x))

    compiled = torch.compile(attend)
    for each in inputs:
        check(compiled, attend, operands(), each)
    assert [(call["groups"], call["window"]) for call in calls] == [(GROUPS, window)] * 2
    assert {call["mask"] == (2048, 2048) for call in calls} == {window[0] == CAUSAL}


LENGTHS = {
    "is_causal": lambda q: {"is_causal": True},
    "a window that a later call outgrows": lambda q: {
        "attn_mask": (places(q)[1] <= places(q)[0]) & (places(q)[1] > places(q)[0] - 16)
    },
}


@pytest.mark.thorough
@pytest.mark.parametrize("options", LENGTHS.values(), ids=LENGTHS)
def test_a_new_length_does_not_compile_again(calls, options):
    def attend(q, k, v):
        return sdpa(q, repeat_kv(k), repeat_kv(v), **options(q))

    compiled, graphs = torch.compile(attend, dynamic=True), counters["stats"]["unique_graphs"]
    for tokens in 12, 23:
        check(compiled, attend, operands(tokens))
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert [call["groups"] for call in calls] == [GROUPS] * 2


def test_a_cache_is_read_where_it_lies():
    def step(q, keys, values, new, place, mask):
        keys.index_copy_(2, place, new)
        return sdpa(q, repeat_kv(keys), repeat_kv(values), mask)

    q, keys, values = operands(tokens=40)
    inputs = q[:, :, :1], keys, values, keys[:, :, :1] * 2, torch.tensor([7]), keys[:, :1, :, 0] > 0
    inputs = [*inputs[:-1], inputs[-1][:, :, None]]
    out, (code,) = run_and_get_code(torch.compile(step), *(x.to("npu") for x in inputs))
    assert_matches(out, step(*inputs))
    assert not re.search(r"empty_strided\w*\(\([^)]*40, 16\)", code)


def test_layers_share_one_triangle():
    def attend(q, k, v):
        return sdpa(sdpa(q, k, v, is_causal=True), k, v, is_causal=True)

    inputs = operands(groups=HEADS)
    out, (code,) = run_and_get_code(torch.compile(attend), *(x.to("npu") for x in inputs))
    assert_matches(out, attend(*inputs))
    assert len(re.findall(r"empty_strided\w*\(\(2048, 2048\)", code)) == 1


_numbers = st.integers(-3, 9)
_conditions = st.recursive(
    st.builds(
        "({} {} {} + {})".format,
        st.sampled_from(["i", "j", "i - j", "j - i", "j.flip(1)", "(j > 2).cumsum(1)"]),
        st.sampled_from(["<", "<=", ">", ">=", "==", "!="]),
        st.sampled_from(["i", "j", "0", "x", "torch.cat([j[:, :1] - 1, j], 1)[:, :-1]"]),
        _numbers,
    ),
    lambda parts: (
        st.builds("~{}".format, parts)
        | st.builds("({} {} {})".format, parts, st.sampled_from("&&|"), parts)
    ),
    max_leaves=3,
)


@settings(max_examples=40)
@given(_conditions, st.sampled_from(["{}", "(j <= i) & {}"]))
def test_a_band_holds_for_every_input(condition, form):
    def hidden(x):
        i, j = places(torch.empty(1, 1, 7))
        scope = {"torch": torch, "i": i, "j": j, "x": x}
        return ~eval(form.format(condition), scope).expand(7, 7)

    module = make_fx(hidden, select_decomp_table(), tracing_mode="fake")(torch.tensor([0]))
    band = band_of(module.graph.output_node().args[0], Formulas())
    i, j = places(torch.empty(1, 1, 7))
    inside = (i - j <= band.behind) & (j - i <= band.ahead)
    for x in -9, 0, 9:
        visible = ~hidden(torch.tensor([x]))
        assert torch.equal(visible, inside if band.is_exact else visible & inside), band


def test_a_window_wider_than_the_sequence_is_causal():
    def hidden():
        i, j = places(torch.empty(1, 1, 7))
        return ~((j <= i) & (j > i - 7))

    module = make_fx(hidden, select_decomp_table(), tracing_mode="fake")()
    assert band_of(module.graph.output_node().args[0], Formulas()) == Band(ahead=0, is_exact=True)


@pytest.mark.thorough
@pytest.mark.simulator
def test_on_ascend_950_groups_lengths_and_dropout_are_right():
    script = """
        import torch, torch_npu_inductor
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        from inductor.test_attention import check, counters, operands, places, repeat_kv

        def attend(q, k, v):
            return sdpa(q, repeat_kv(k), repeat_kv(v), places(q)[1] <= places(q)[0])

        torch_npu_inductor.enable()
        compiled = torch.compile(attend, dynamic=True)
        for tokens in 12, 23:
            check(compiled, attend, operands(tokens))
        assert counters["stats"]["unique_graphs"] == 1

        # The output is linear in the values, so both passes must have dropped the same weights.
        q, k, v = (x.npu().requires_grad_() for x in operands(groups=6))
        total = torch.compile(lambda: sdpa(q, k, v, dropout_p=0.5).sum())()
        total.backward()
        torch.testing.assert_close((v.grad * v).sum().item(), total.item(), rtol=1e-3, atol=1e-3)
    """
    run_python(script, NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599")
