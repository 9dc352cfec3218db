"""The root that gives the shift, the log-sum and the entropy of each row."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_harness import A2, ASCEND_950, launch_cleanly
from quant_grouped_cases import integers

from catlass_templates import DType, MatmulConfig, Problem, Strides
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Fusion, Store
from catlass_templates.graph.operations import SOFTMAX

NARROW, WIDE = MatmulConfig(32, 16, 32, 16), MatmulConfig(128, 256, 16, 16)


def statistics(problem, names=SOFTMAX, axis=-1):
    strides = Strides(problem.m, 1, 1)
    stores = (Store(Node(x, (PRODUCT,), axis), DType.FLOAT32, strides) for x in names)
    return Fusion((problem,), tuple(stores))


def check(a, b, config, chip):
    (batch, m, k), n = a.shape, b.shape[-1]
    fusion = statistics(Problem.dense(m, n, k, op="bmm", batch=batch))
    first, *others = outs = [torch.full((batch, m, 1), 7.0).npu() for _ in SOFTMAX]
    assert config.why_not(fusion, chip) is None
    arguments = first, a.npu(), b.npu(), None, 1.0, 1.0, tuple(others)
    assert len(launch_cleanly(config.source(fusion, chip), chip, arguments, 3)) == 1
    logits = (a.double() @ b.double()).half().double()
    shift = logits.amax(-1, True)
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1, True)
    for out, expected in zip(
        outs, (shift, logits.logsumexp(-1, True) - shift, entropy), strict=True
    ):
        torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("chip", "schedule"),
    [(A2, {}), pytest.param(ASCEND_950, {"splits": 3}, marks=pytest.mark.thorough)],
    ids=["tiles", "split"],
)
@settings(max_examples=15)
@example(m=70, n=3000, k=9, batch=2, tiles=NARROW)  # The last phase takes several chunks.
@given(
    m=st.integers(1, 300),
    n=st.integers(1, 600),
    k=st.integers(1, 60),
    batch=st.integers(1, 2),
    tiles=st.sampled_from([NARROW, WIDE]),
)
def test_ragged_tiles(chip, schedule, m, n, k, batch, tiles):
    a, b = integers(batch, m, k, bound=3).half() / 4, integers(batch, k, n, seed=1, bound=3).half()
    check(a, b, replace(tiles, **schedule), chip)


def test_masked_tiles_and_very_low_logits():
    a, b = torch.ones(1, 5, 1).half(), torch.full((1, 1, 600), -200.0).half()
    b[..., :300] = -torch.inf
    check(a, b, WIDE, A2)


@pytest.mark.parametrize(("names", "axis"), [(SOFTMAX[:2], -1), (SOFTMAX[::-1], -1), (SOFTMAX, -2)])
def test_the_three_come_together(names, axis):
    assert "the last outputs" in WIDE.why_not(statistics(Problem.dense(8, 8, 8), names, axis), A2)
