"""PyTorch's own samples for the matmul operators. ALL_OPINFO_SAMPLES=1 runs every one."""

import os

import pytest
import torch
from compiling import assert_matches, count_of, launches
from eager_mode import on_device
from torch.utils._pytree import tree_map

import torch_npu_inductor

NAMES = ("mm", "addmm", "bmm", "baddbmm", "matmul", "__rmatmul__", "nn.functional.linear")
NAMES += ("einsum", "tensordot", "linalg.multi_dot")
EVERYTHING = bool(os.environ.get("ALL_OPINFO_SAMPLES"))
DTYPES = [torch.float32, torch.float16, torch.bfloat16] if EVERYTHING else [torch.float32]
# The calls that cannot be a kernel's.
REASONS = "one of its sizes is 0", "no unit stride"


@pytest.fixture(scope="module")
def op_db():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    torch.backends.__allow_nonbracketed_mutation_flag = True  # That import forbids it for good.
    return op_db


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, dtype, op_db):
    reported, before = len(torch_npu_inductor.report()), launches()
    for info in (each for each in op_db if each.name == name):
        samples = (info.reference_inputs if EVERYTHING else info.sample_inputs)("cpu", dtype)
        for sample in samples:
            args = sample.input, *sample.args
            expected = info.op(*args, **sample.kwargs)
            for _ in range(2):
                assert_matches(info.op(*tree_map(on_device, args), **sample.kwargs), expected)
            if info.supports_out:
                out = torch.empty(expected.shape, dtype=dtype, device="npu")
                info.op(*tree_map(on_device, args), **sample.kwargs, out=out)
                assert_matches(out, expected)
    reasons = {each.reason for each in torch_npu_inductor.report()[reported:] if each.reason}
    assert [reason for reason in reasons if not any(known in reason for known in REASONS)] == []
    assert count_of("catlass", launches() - before)
