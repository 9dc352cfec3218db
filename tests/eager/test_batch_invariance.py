"""With `batch_invariant`, a row's bits depend on neither the batch's size nor its place in it."""

import json

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_matches, count_of, launches, seeded
from eager_mode import needs_compile
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor import config

from catlass_templates import Problem, candidates, chip_named
from catlass_templates.gemm import invariance
from torch_npu_inductor import enable, report, toolchain
from torch_npu_inductor.device.formats import in_fractals

# So deep and narrow that a free search splits k for few rows, and staggers for many.
ROWS, N, K = 700, 272, 2056
X, W, BIAS = seeded(ROWS, K), seeded(N, K) / 8, seeded(N)


@pytest.fixture(autouse=True)
def usual_backends(only_catlass):
    with config.patch(max_autotune_gemm_backends="ATEN,TRITON,CATLASS"):
        enable(batch_invariant=True)
        yield


def assert_invariant(function, first=0, rows=3):
    x = X.npu()
    whole, before = function(x), launches()
    some = function(x[first : first + rows].clone())
    assert count_of("catlass", launches() - before) == 1
    assert torch.equal(some.cpu(), whole[first : first + rows].cpu())
    return whole


LAYERS = {
    "linear": lambda x: F.linear(x, W.npu(), BIAS.npu()),
    "fractals": lambda x: x @ in_fractals(W.T.contiguous().npu()),
    "gated": lambda x: torch.ops.npu_inductor.swiglu_linear(x, W.npu()),
}


@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=6)
@given(first=st.integers(0, 399), rows=st.integers(1, 20) | st.integers(1, 300))
def test_any_rows_alone_give_the_bits_that_they_have_in_the_batch(layer, first, rows):
    assert_invariant(LAYERS[layer], first, rows)


def test_a_free_search_does_give_other_bits():
    enable(batch_invariant=False)
    x = X.npu()
    assert not torch.equal(LAYERS["gated"](x[:16]).cpu(), LAYERS["gated"](x)[:16].cpu())


@settings(max_examples=12)
@given(rows=st.sampled_from([1, 16, 100, 300]), pick=st.randoms())
def test_every_candidate_gives_the_same_bits(rows, pick):
    chip, problem = chip_named("Ascend910B1"), Problem.dense(rows, N, K, layout="NT")
    x, w, problem = X[:rows].npu(), W.npu().T, invariance.held(problem)
    source = pick.choice(candidates(problem, chip).fitting).source(problem, chip)
    toolchain.Kernel(source, chip).run(out := x.new_empty(rows, N), x, w)
    assert torch.equal(out.cpu(), (x @ w).cpu())
    assert_matches(out, (X[:rows].float() @ W.float().T).half())


@needs_compile
def test_a_compiled_epilogue_is_fused_at_every_size():
    enable(eager=False)
    w, first = W.npu(), len(report())
    compiled = torch.compile(lambda x: F.silu(F.linear(x, w)) * 3, dynamic=False)
    assert_invariant(compiled, first=5, rows=1)
    assert [each.epilogue for each in report()[first:]] == [("silu", "mul")] * 2


def test_a_file_marks_its_entries_and_a_size_without_one_keeps_the_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    file = tmp_path / "tuning.json"
    enable(batch_invariant=False, mode="tune", tuning_file=file)
    torch.use_deterministic_algorithms(True)  # As vllm-ascend does.
    try:
        LAYERS["linear"](X[:3].npu())
    finally:
        torch.use_deterministic_algorithms(False)
    [entry] = json.loads(file.read_text())["tuned"][0]["entries"]
    assert entry["problem"]["batch_invariant"]
    enable(mode="replay")
    assert_invariant(LAYERS["linear"])
    assert [each.source for each in report()[-2:]] == ["predicted", "cached"]
