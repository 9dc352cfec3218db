"""Runs functions in eager mode, and records what ran."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from compiling import assert_matches, count_of, launches

import torch_npu_inductor
from torch_npu_inductor import installation

CAN_COMPILE = installation.compile_problem() is None
needs_compile = pytest.mark.skipif(not CAN_COMPILE, reason="this release has only eager mode")


def on_device(x, device="npu"):
    """A copy with the same strides and offset."""
    if not isinstance(x, torch.Tensor):
        return x
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    copy = whole.as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.requires_grad_(x.requires_grad)


@dataclass
class Ran:
    results: list  # What the first call added to the report.
    launched: Counter  # By the second call.

    def assert_ran_catlass(self, matmuls=1):
        assert self.results
        assert [(each.backend, each.reason) for each in self.results if each.reason] == []
        assert count_of("catlass", self.launched) >= matmuls, self.launched
        assert all(count_of(each.kernel, self.launched) for each in self.results), self.launched

    def assert_ran_aten(self, reason):
        assert [(each.backend, reason in each.reason) for each in self.results] == [("aten", True)]
        assert not count_of("catlass", self.launched)


def run_and_check(function, *inputs, reference=None, device="npu:0"):
    """Twice, at different addresses: Python serves the first call, and C++ the second."""
    expected = (reference or function)(*(on_device(x, "cpu").clone() for x in inputs))
    first, second = ([on_device(x, device) for x in inputs] for _ in range(2))
    reported = len(torch_npu_inductor.report())
    assert_matches(function(*first), expected)
    for x in first:
        x.untyped_storage().fill_(0xFF)
    before = launches(device)
    result = function(*second)
    launched = launches(device) - before
    assert_matches(result, expected)
    return Ran(torch_npu_inductor.report()[reported:], launched)
