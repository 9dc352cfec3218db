"""The fixpipe's quantising modes on Atlas A2, against their definition in torch."""

import pytest
import torch
from small_kernels import Library

library = Library("cube")


def drain(result, statement):
    """L0C holds the product of a 16 by 32 tile of x with itself. y has a word for each column."""
    return library.add(f"""
    DataCopy(L1<int8_t>(), Gm<int8_t>(x), 512);
    DataCopy(L1<uint64_t>(512), Gm<uint64_t>(y), 16);
    PipeBarrier<PIPE_ALL>();
    LoadData(L0A<int8_t>(), L1<int8_t>(), LoadData2DParams(0, 1, 1, 0, 0, false, 0));
    LoadData(L0B<int8_t>(), L1<int8_t>(), LoadData2DParams(0, 1, 1, 0, 0, false, 0));
    SYNC(MTE1_M);
    Mmad(L0C<int32_t>(), L0A<int8_t>(), L0B<int8_t>(), MmadParams(16, 16, 32, 0, false, true));
    SYNC(M_FIX);
    FixpipeParamsV220 params(16, 16, 16, 16, arg[1]);
    params.deqScalar = arg[0];
    const auto to = Gm<{result}>(out);
    {statement};""")


by_column = drain(
    "half", "params.quantPre = VDEQF16; Fixpipe(to, L0C<int32_t>(), L1<uint64_t>(512), params)"
)
to_bytes = drain("int8_t", "params.quantPre = REQ8; Fixpipe(to, L0C<int32_t>(), params)")
X = torch.randint(-9, 10, (16, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
SUMS = X.float() @ X.float().T
SCALES = torch.arange(1, 17) / 8


@pytest.mark.parametrize("relu", [False, True])
def test_each_column_has_its_scale_of_ten_bits(relu):
    words = SCALES.view(torch.int32).long() + 0x1FFF  # The hardware drops these bits.
    result = by_column(X, words, torch.empty(16, 16).half(), args=[0, relu]).result
    assert torch.equal(result, ((SUMS.relu() if relu else SUMS) * SCALES).half())


def test_bytes_are_rounded_shifted_and_saturated():
    half, offset, signed = 0x3F000000, (-3 & 0x1FF) << 37, 1 << 46
    out = torch.empty(16, 16, dtype=torch.int8)
    result = to_bytes(X, torch.zeros(16).long(), out, args=[half | offset | signed]).result
    assert torch.equal(result, ((SUMS / 2).round() - 3).clamp(-128, 127).to(torch.int8))
