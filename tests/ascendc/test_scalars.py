"""The scalar pipe: its data cache, cores that wait through memory, and the compiler's flags."""

import pytest
import torch
from small_kernels import Library, integers, text_at

library = Library("vector")
# Each block doubles the tile of the one after it, so the last must run first.
RELAY = """
    const int64_t block = GetBlockIdx(), last = GetBlockNum() - 1;
    int32_t* flags = reinterpret_cast<int32_t*>(out) + 64;
    if (block < last) {{ {wait}; }}
    DataCopy(Ub(), block == last ? Gm(x) : Gm(out)[8 * block + 8], 8);
    SYNC(MTE2_V);
    Muls(Ub(), Ub(), 2.0f, 8);
    SYNC(V_MTE3);
    DataCopy(Gm(out)[8 * block], Ub(), 8);
    {post};"""
POLL = "while (ReadGmByPassDCache(flags + block + 1) == 0) continue"
POST = "WriteGmByPassDCache(flags + block, 1)"
IB = "Gm<int32_t>(out)[64], Ub<int32_t>(64)"
relays = {
    "polling": library.add(RELAY.format(wait=POLL, post=f"SYNC(MTE3_S); {POST}")),
    "IBWait": library.add(
        RELAY.format(wait=f"IBWait({IB}, block + 1, 0)", post=f"IBSet({IB}, block, 0)")
    ),
}
posts_too_soon = library.add(RELAY.format(wait=POLL, post=POST))
never_posts = library.add(RELAY.format(wait=POLL, post=""))
set_value = library.add("Gm(out).SetValue(arg[0] * GetBlockIdx(), GetBlockIdx() + 1);")
copies_what_it_set = library.add("""
    GlobalTensor<float> all = Gm(out);
    all(0) = 5;
    if (arg[0]) DataCacheCleanAndInvalid<float, CacheLine::SINGLE_CACHE_LINE>(all);
    PipeBarrier<PIPE_ALL>();
    DataCopy(Ub(), all, 8);
    SYNC(MTE2_MTE3);
    DataCopy(all[16], Ub(), 8);""")
reverses = library.add("""
    DataCopy(Ub(), Gm(x), 8);
    if (arg[0]) DataCopy(Gm(out), Ub(), 8);
    for (int i = 0; i < 8; ++i) Ub(32)(i) = Ub()(7 - i);
    DataCopy(Gm(out), Ub(32), 8);""")
X = integers(8)


def relay(kernel):
    return kernel(X, None, torch.zeros(128), blocks=4, updates=True)


@pytest.mark.parametrize("name", relays)
def test_cores_wait_for_each_other_through_memory(name):
    outcome = relay(relays[name])
    assert torch.equal(outcome.result[:32].view(4, 8), torch.tensor([[16], [8], [4], [2]]) * X)
    alone = relays[name](X, None, torch.zeros(128), updates=True)
    assert outcome.run.duration_ns > alone.run.duration_ns + 3 * 200  # Each waits for a copy.


def test_a_flag_orders_only_what_was_complete_before_it():
    assert "Gm(out)[8 * block + 8]" in text_at(relay(posts_too_soon).finding("race").source)


def test_polling_what_nothing_writes_is_a_deadlock():
    assert "ReadGmByPassDCache" in text_at(relay(never_posts).finding("deadlock").source)


def test_two_cores_may_not_set_values_in_one_cache_line():
    options = {"out": torch.zeros(32), "blocks": 2, "updates": True}
    assert set_value(**options, args=[16]).result[::16].tolist() == [1, 2]
    assert "64-byte line" in set_value(**options, args=[15]).finding("race").message


def test_a_copy_sees_a_set_value_only_after_the_cache_is_cleaned():
    options = {"out": torch.zeros(32), "updates": True}
    assert copies_what_it_set(**options, args=[1]).result[16] == 5
    assert "DataCacheCleanAndInvalid" in copies_what_it_set(**options).finding("race").message


def test_auto_sync_orders_the_scalar_pipe_and_never_two_copies():
    operands = X, None, torch.empty(8)
    assert reverses(*operands).finding("race").pipe == "S"
    assert torch.equal(reverses(*operands, auto_sync=True).result, X.flip(0))
    assert "MTE2 to MTE3" in reverses(*operands, args=[1], auto_sync=True).finding("race").message
