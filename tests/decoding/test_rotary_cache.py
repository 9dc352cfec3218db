"""The norms of q and k, their rotary embedding and the write to a paged cache, in one launch."""

import pytest
import torch
from compiling import assert_matches, count_of, launches, run_python, seeded
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import rms_norm

import torch_npu_inductor
from torch_npu_inductor.errors import BadOperands

ours = torch.ops.npu_inductor
PAGES, PAGE, POSITIONS, EPSILON = 3, 4, 9, 1e-3


def operands(slots, heads=3, groups=2, size=64, has_norms=True, dtype=torch.float16):
    tokens = len(slots)
    qkv = seeded(tokens, heads + 2 * groups, size, dtype=dtype)
    caches = seeded(2, PAGES, PAGE, groups, size, dtype=dtype, seed=1)
    weights = seeded(2, size, dtype=dtype) if has_norms else (None, None)
    positions = torch.arange(tokens) * 4 % POSITIONS
    table = seeded(POSITIONS, size, dtype=dtype)
    return [
        *qkv.split([heads, groups, groups], 1),
        positions,
        table,
        *caches,
        torch.tensor(slots).int(),
        *weights,
    ]


def by_hand(q, k, v, positions, table, keys, values, slots, *weights):
    cos, sin = table[positions, None].double().chunk(2, -1)

    def turned(x, weight):
        wide = (
            x.double()
            if weight is None
            else rms_norm(x.double(), x.shape[-1:], weight.double(), EPSILON)
        )
        first, second = wide.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    q, k = map(turned, (q, k), weights)
    keys, values = keys.clone(), values.clone()
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            keys[divmod(slot, PAGE)], values[divmod(slot, PAGE)] = k[token], v[token]
    return q, k, keys, values


def on_npu(given, heads_first=False):
    moved = [x if x is None else x.npu() for x in given]
    moved[:3] = torch.cat(moved[:3], 1).split([x.shape[1] for x in given[:3]], 1)
    if heads_first:
        moved[5:7] = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in moved[5:7])
    return moved


def check(given, heads_first=False):
    moved = on_npu(given, heads_first)
    ours.rotary_cache(*moved, EPSILON)
    before = launches()
    got = *ours.rotary_cache(*moved, EPSILON), *moved[5:7]
    launched = launches() - before
    assert_matches(got, by_hand(*given))
    assert got[3].cpu().equal(by_hand(*given)[3])
    return launched


@settings(max_examples=25)
@given(
    order=st.permutations(range(PAGES * PAGE)),
    has_slot=st.lists(st.booleans(), min_size=1, max_size=PAGES * PAGE),
    heads=st.sampled_from([(1, 1), (4, 2), (40, 17), (150, 1)]),
    size=st.sampled_from([32, 48, 80, 128, 256]),
    has_norms=st.booleans(),
    heads_first=st.booleans(),
)
@example([PAGES * PAGE - 1, 0], [True, False], (32, 8), 128, True, False)
def test_any_slots_heads_and_layout(order, has_slot, heads, size, has_norms, heads_first):
    slots = [slot if has else -1 for slot, has in zip(order, has_slot, strict=False)]
    launched = check(operands(slots, *heads, size, has_norms), heads_first)
    assert launched == {"rotate_and_cache<half>": 1}


def test_many_tokens_for_each_core_of_which_only_the_first_are_given_slots():
    given = operands(list(range(200)))
    given[7] = given[7][:5].long()
    assert count_of("rotate_and_cache", check(given)) == 1


def test_a_head_of_zeros_and_the_largest_float16():
    given = operands([1, 2])
    given[0][0], given[0][1], given[1][1] = 0, 65504, -65504
    assert count_of("rotate_and_cache", check(given)) == 1


@pytest.mark.parametrize("slots", [[5, -1, 0], [-1, -1]])
def test_float32_runs_on_torchs_operators_with_a_reason(slots):
    assert not count_of("rotate_and_cache", check(operands(slots, dtype=torch.float32)))
    reasons = [each.reason for each in torch_npu_inductor.report() if each.op == "rotary_cache"]
    assert reasons == ["its tensors are not all float16, or all bfloat16"]


def test_a_captured_graph_is_replayed_at_new_positions_and_slots():
    given, graph = operands([0, 5]), torch.npu.NPUGraph()
    moved = on_npu(given)
    ours.rotary_cache(*on_npu(given), EPSILON)
    with torch.npu.graph(graph):
        results = ours.rotary_cache(*moved, EPSILON)
    given[3], given[7] = torch.tensor([8, 1]), torch.tensor([11, 2]).int()
    moved[3].copy_(given[3]), moved[7].copy_(given[7])
    graph.replay()
    assert_matches((*results, *moved[5:7]), by_hand(*given))


@pytest.mark.parametrize(
    ("place", "change", "advice"),
    [
        (2, lambda v: v[:, :1], "Give k and v"),
        (4, lambda table: table[:, :32], "Give cos_sin"),
        (5, lambda keys: keys.transpose(1, 2), "Give both caches"),
        (7, lambda slots: slots.float(), "Give integer slots"),
        (8, lambda weight: None, "or give neither"),
    ],
)
def test_a_bad_call_says_what_to_give(place, change, advice):
    moved = on_npu(operands([0, 1]))
    moved[place] = change(moved[place])
    with pytest.raises(BadOperands, match=advice):
        ours.rotary_cache(*moved)


@pytest.mark.simulator
@pytest.mark.long
def test_a_slot_past_the_end_stops_the_kernel_on_ascend_950():
    script = """
        import torch, torch_npu_inductor
        from decoding.test_rotary_cache import PAGE, PAGES, check, on_npu, operands, ours
        torch_npu_inductor.enable()
        print(*check(operands([3, -1, 7], 40, 8, 128)), flush=True)
        ours.rotary_cache(*on_npu(operands([PAGES * PAGE])))
        torch.npu.synchronize()
    """
    done = run_python(script, check=False, NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599")
    assert done.stdout.startswith("rotate_and_cache<half>")
    assert done.returncode != 0 and "Trap" in done.stderr, done.stderr
