"""Reductions, comparisons, gathers, transposes and sorts, each against torch."""

import pytest
import torch
from small_kernels import ASCEND_950, Library, integers, on_both_architectures

library = Library("vector")


def step(body, element="float"):
    """`a` and `b` hold 512 elements of x and y. `c` starts as zeros, and goes to out."""
    return library.add(f"""
    using T = {element};
    LocalTensor<T> a = Ub<T>(), b = Ub<T>(4096), c = Ub<T>(8192), spare = Ub<T>(12288);
    DataCopy(a, Gm<T>(x), 512), DataCopy(b, Gm<T>(y), 512), Duplicate(c, T(0), 512);
    PipeBarrier<PIPE_ALL>();
    {body};
    PipeBarrier<PIPE_ALL>();
    DataCopy(Gm<T>(out), c, 512);""")


def run(kernel, x, y=None, **options):
    return kernel(x, x if y is None else y, torch.empty_like(x), **options)


def padded(values):
    values = torch.as_tensor(values).flatten()
    return torch.cat([values, values.new_zeros(512 - len(values))])


X, Y = integers(512), integers(512, seed=1)
DISTINCT = torch.randperm(512, generator=torch.Generator().manual_seed(0)).float()
BITS = "spare.ReinterpretCast<uint8_t>()"
BARRIER = "PipeBarrier<PIPE_V>()"
# fmt: off
CASES = {
    "ReduceSum(c, a, spare, 300)": X[:300].sum(),
    "ReduceSum(c, a, spare, 10, 4, 16)": X.view(4, 128)[:, :10].sum(),
    "ReduceMin(c, a, spare, 3)": X[:3].min(),
    "WholeReduceSum(c, a, 50, 8, 1, 1, 8)": X.view(8, 64)[:, :50].sum(1),
    "WholeReduceSum(c, a, 64, 1, 1, 2, 8)": X[:128].view(8, 16)[:, :8].sum(),
    "WholeReduceMax(c, a, 5, 8, 1, 1, 8, ReduceOrder::ORDER_ONLY_VALUE)":
        X.view(8, 64)[:, :5].amax(1),
    "BlockReduceMin(c, a, 8, 64, 1, 1, 8)": X.view(64, 8).amin(1),
    "ReduceDataBlock<ReduceType::SUM>(c, a, 64, 8, 1, 1, 8)": X.view(64, 8).sum(1),
    "PairReduceSum(c, a, 8, 64, 1, 1, 8)": X.view(256, 2).sum(1),
    **{
        f"Compare({BITS}, a, b, CMPMODE::{mode}, 512); {BARRIER};"
        f"Select(c, {BITS}, a, 9.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 500)":
        torch.where(getattr(torch, mode.lower())(X, Y), X, 9)[:500]
        for mode in ("LT", "GT", "EQ", "LE", "GE", "NE")
    },
    f"Compares({BITS}, a, 1.0f, CMPMODE::GT, 512); {BARRIER};"
    f"Select(c, {BITS}, a, b, SELMODE::VSEL_TENSOR_TENSOR_MODE, 512)": torch.where(X > 1, X, Y),
    f"Compares({BITS}, a, 1.0f, CMPMODE::GT, 64); {BARRIER};"
    f"Select(c, {BITS}, a, b, SELMODE::VSEL_CMPMASK_SPR, 512)":
        torch.where((X[:64] > 1).repeat(8), X, Y),
    f"Compares({BITS}, a, 1.0f, CMPMODE::GT, 512); {BARRIER}; uint64_t kept;"
    "GatherMask(c, b, spare.ReinterpretCast<uint32_t>(), true, 500, {1, 1, 8, 8}, kept);"
    "PipeBarrier<PIPE_ALL>(); c.SetValue(kept, 77)":
        torch.cat([Y[:500][X[:500] > 1], torch.tensor([77.0])]),
    "auto at = spare.ReinterpretCast<int32_t>(); CreateVecIndex(at, 3, 100);"
    f"{BARRIER}; Muls(at, at, 12, 100); {BARRIER};"
    "Gather(c, a, at.ReinterpretCast<uint32_t>(), 4, 100)": X[10:310:3],
    "auto at = spare.ReinterpretCast<uint32_t>(); for (int i = 0; i < 8; ++i) at(i) = 32 * (7 - i);"
    "PipeBarrier<PIPE_ALL>(); Gatherb(c, a, at, 1, {1, 8})": X[:64].view(8, 8).flip(0),
    "uint32_t to[] = {5, 7}, from[] = {5, 1}; Broadcast<T, 2, 1>(c, a, to, from)":
        X[:5, None].expand(5, 7),
    "uint32_t to[] = {5, 8}, from[] = {1, 8}; Broadcast<T, 2, 0>(c, a, to, from)":
        X[:8].expand(5, 8),
    f"Transpose(c, a, {BITS}, {{2, 3, 2, 8, TransposeType::TRANSPOSE_NCHW2NHWC}})":
        X[:96].view(2, 3, 16).mT,
    "LocalTensor<T> to[16], from[16];"
    "for (int i = 0; i < 16; ++i) to[i] = c[8 * i], from[i] = a[8 * i];"
    "TransDataTo5HD(to, from, {})": X[:128].view(16, 8).T,
    "AddRelu(c, a, b, 512)": (X + Y).relu(),
    f"Adds(c, c, 3.0f, 512); {BARRIER}; FusedMulAdd(c, a, b, 512)": 3 * X + Y,
}
# fmt: on
kernels = {body: step(body) for body in CASES}
largest = {
    dtype: step("ReduceMax(c, a, spare, 500, true)", element)
    for dtype, element in ((torch.float32, "float"), (torch.float16, "half"))
}
half_sum = step("ReduceSum(c, a, spare, 4)", "half")
sort = step(f"""
    auto labels = b.ReinterpretCast<int32_t>();
    CreateVecIndex(labels, 0, 128), {BARRIER};
    Sort32(spare, a, labels.ReinterpretCast<uint32_t>(), 4), {BARRIER};
    const uint16_t lengths[] = {{32, 32, 32, 32}};
    MrgSort(c, {{spare, spare[64], spare[128], spare[192]}}, {{lengths, false, 15, 1}})""")
FAULTS = {
    "ReduceSum(c, a, spare, 513)": ("uninitialised", "nothing has written"),
    "ReduceMax(c, a, LocalTensor<T>(TPosition::VECCALC, 12288, 8), 512)": ("bounds", "its tensor"),
    "Abs(b, a, 512); WholeReduceSum(c, b, 64, 1, 1, 1, 8)": ("race", "PipeBarrier"),
    "WholeReduceSum(c, a, 65, 1, 1, 1, 8)": ("limit", "mask is 65"),
    f"Compare({BITS}, a, b, CMPMODE::LT, 100)": ("limit", "multiple of 64"),
    "Gather(c, a, b.ReinterpretCast<uint32_t>(), 0, 64)": ("bounds", "past the end"),
}
faulty = {body: step(body) for body in FAULTS}


@on_both_architectures
@pytest.mark.parametrize("body", CASES, ids=lambda body: body[-50:])
def test_result_is_torchs(chip, body):
    assert torch.equal(run(kernels[body], X, Y, chip=chip).result, padded(CASES[body]))


@pytest.mark.parametrize("dtype", largest)
def test_a_maximum_comes_with_its_first_index_as_an_integer(dtype):
    x = DISTINCT.to(dtype, copy=True)
    x[[333, 444]], x[505] = 600, 700
    result = run(largest[dtype], x).result
    index = result.view(torch.int32 if dtype is torch.float32 else torch.int16)[1]
    assert (result[0], index) == (600, 333)
    x[7] = torch.nan
    assert run(largest[dtype], x).result[0].isnan()


def test_a_sum_of_halves_is_rounded_pair_by_pair():
    x = padded([2048.0, 1, 1, 1]).half()  # In turn it would be 2048, and exactly 2051.
    assert run(half_sum, x).result[0] == 2050


def test_sorted_runs_merge_with_their_indices():
    records = run(sort, DISTINCT).result[:256].view(128, 2)
    expected = DISTINCT[:128].sort(descending=True)
    assert torch.equal(records[:, 0], expected.values)
    assert torch.equal(records.view(torch.int32)[:, 1], expected.indices.int())


@pytest.mark.parametrize("body", FAULTS, ids=lambda body: body[-50:])
def test_fault_is_found(body):
    kind, message = FAULTS[body]
    assert message in run(faulty[body], X, Y).finding(kind).message


def test_timing_only_takes_the_same_time():
    kernel = kernels["ReduceSum(c, a, spare, 10, 4, 16)"]
    x, out = X.npu(), torch.empty(512).npu()
    times = [kernel(x, x, out, chip=ASCEND_950, timing_only=on).run.duration_ns for on in (0, 0, 1)]
    assert times[1] == times[2]
