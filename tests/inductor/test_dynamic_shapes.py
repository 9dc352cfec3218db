import pytest
import torch
from compiling import assert_matches, compile_and_check, launches, seeded

import torch_npu_inductor
from catlass_templates import Problem
from torch_npu_inductor.tuning.size_ranges import with_m


def kernels_of_call(run, function, *inputs):
    """Calls the compiled function on new inputs, and gives the CATLASS kernels that ran."""
    on_device = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="npu").copy_(x)
        for x in inputs
    ]
    before = launches()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(run.function(*on_device), function(*inputs))
    return {name for name in launches() - before if "catlass" in name}


def test_each_range_of_m_gets_its_own_kernel_without_a_recompile():
    torch_npu_inductor.enable(dynamic_m=[64, 512, 4096])
    b = seeded(64, 48)
    run = compile_and_check(torch.mm, seeded(8, 64), b, dynamic=True)
    run.assert_ran_catlass()
    (result,) = run.results
    winners = {tuned.m: tuned.kernel for tuned in result.ranges}
    assert list(winners) == [8, 64, 512, 4096]
    assert result.kernel == winners[8] != winners[4096]
    for m, tuned_at in (8, 8), (300, 512), (4096, 4096), (17, 64), (5000, 4096), (513, 4096):
        assert kernels_of_call(run, torch.mm, seeded(m, 64), b) == {winners[tuned_at]}


def test_only_sizes_within_the_declared_bounds_are_tuned():
    def bounded(a, b):
        torch._check(a.shape[0] <= 100)
        return a @ b

    torch_npu_inductor.enable(dynamic_m=[16, 512, 4096])
    run = compile_and_check(bounded, seeded(40, 64), seeded(64, 48), dynamic=True)
    assert [tuned.m for tuned in run.results[0].ranges] == [16, 40, 100]


def test_a_hint_is_not_a_fact():
    def sliced(a, b):
        return a[:, : b.shape[0]] @ b

    run = compile_and_check(sliced, seeded(32, 128), seeded(64, 48), dynamic=True)
    run.assert_ran_catlass()
    for width, k in (128, 33), (77, 64), (70001, 3):
        kernels = kernels_of_call(run, sliced, seeded(21, width), seeded(k, 50))
        assert kernels == {run.results[0].kernel}


def test_a_workspace_grows_with_m():
    b = seeded(16384, 16)
    run = compile_and_check(torch.mm, seeded(4, 16384), b, dynamic=True)
    run.assert_ran_catlass()
    assert "split" in run.results[0].kernel
    assert kernels_of_call(run, torch.mm, seeded(300, 16384), b) == {run.results[0].kernel}


def test_a_size_that_depends_on_data():
    def selected(x, mask, w):
        return x[mask] @ w

    torch_npu_inductor.enable(dynamic_m=[16])
    x, w = seeded(40, 32), seeded(32, 24)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compile_and_check(selected, x, torch.arange(40) % 2 == 0, w, fullgraph=True)
    run.assert_ran_catlass()
    few = run.results[0].ranges[0]
    assert kernels_of_call(run, selected, x, torch.arange(40) < 3, w) == {few.kernel}
    assert kernels_of_call(run, selected, x, torch.arange(40) < 0, w) == set()
    assert run.results[0].backend == "catlass"


def test_a_fused_epilogue_follows_a_dynamic_m(fusion_pays):
    def block(x, w, bias):
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, w, bias)) + x

    torch_npu_inductor.enable(dynamic_m=[256])
    w, bias = seeded(48, 48), seeded(48)
    run = compile_and_check(block, seeded(2, 9, 48), w, bias, dynamic=True)
    run.assert_ran_catlass()
    assert run.results[0].epilogue == ("gelu", "add")
    (kernel,) = kernels_of_call(run, block, seeded(3, 70, 48), w, bias)
    assert kernel == run.results[0].ranges[-1].kernel


@pytest.mark.parametrize("layout", ["NN", "TN", "TT"])
@pytest.mark.parametrize("op, batch", [("addmm", 1), ("bmm", 3)])
def test_resizing_keeps_the_layout(layout, op, batch):
    def dense(m):
        return Problem.dense(m, 24, 40, layout=layout, op=op, batch=batch)

    assert with_m(dense(7), 512) == dense(512)
