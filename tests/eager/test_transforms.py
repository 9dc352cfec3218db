"""Autograd, torch's transforms and tracing work as they do without eager mode."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_matches, count_of, launches, seeded
from eager_mode import needs_compile, on_device, run_and_check
from torch._inductor import config
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch_npu_inductor import enable, report

X, W, BIAS = (seeded(*shape, dtype=torch.float32) for shape in ((4, 5, 48), (40, 48), (40,)))


def gradients(function):
    def call(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    return call


def penalty(x, w):
    both = torch.autograd.grad(F.linear(x, w).square().sum(), (x, w), create_graph=True)
    return torch.cat([each.flatten() for each in both])


def with_autocast(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, w)


# The function, its inputs, and how many matmuls it has at least.
TRANSFORMS = {
    "backward": (gradients(F.linear), (X, W), 3),
    "backward with a bias": (gradients(F.linear), (X, W, BIAS), 3),
    "backward of broadcast batches": (gradients(torch.matmul), (X, W.T[None]), 3),
    "backward of a vector": (gradients(torch.matmul), (X, W[0]), 3),
    "backward of a vector by batches": (gradients(torch.matmul), (W[0], X.mT), 3),
    "double backward": (gradients(penalty), (X, W), 5),
    "checkpoint": (
        gradients(lambda *x: checkpoint(lambda *x: F.linear(*x).sin(), *x, use_reentrant=False)),
        (X, W),
        4,
    ),
    "autocast": (with_autocast, (X, W), 1),
    "inference mode": (torch.inference_mode()(F.linear), (X, W), 1),
    "vmap": (torch.vmap(torch.mm, (0, None)), (X, W.T), 1),
    "grad": (torch.func.grad(lambda x, w: torch.mm(x, w).square().sum()), (X[0], W.T), 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_kernels_run_under(name):
    function, inputs, matmuls = TRANSFORMS[name]
    run_and_check(function, *inputs).assert_ran_catlass(matmuls)


@pytest.mark.parametrize("name", ["backward", "autocast", "inference mode", "vmap", "grad"])
def test_tuning_works_under(name):
    function, inputs, matmuls = TRANSFORMS[name]
    with config.patch(autotune_local_cache=False):
        enable(mode="tune")
        run = run_and_check(function, *inputs)
    run.assert_ran_catlass(matmuls)
    assert {each.source for each in run.results} == {"measured"}


@needs_compile
def test_double_backward_is_right_without_eager_mode_too():
    enable(eager=False)
    assert not count_of("catlass", run_and_check(gradients(penalty), X, W).launched)


def test_a_dispatch_mode_sees_the_operator_and_none_of_the_tuning():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, x, w = [], on_device(X[0]), on_device(W.T)
    with config.patch(autotune_local_cache=False):
        enable(mode="tune")
        with Watching(), torch.device("npu"):
            out = torch.mm(x, w)
    assert seen == [torch.ops.aten.mm.default]
    assert_matches(out, X[0] @ W.T)
    assert report()[-1].backend == "catlass"


def test_tensors_without_values_and_tracing_reach_no_kernel():
    layer, x = torch.nn.Linear(48, 40, device="npu"), on_device(X)
    reported, before = len(report()), launches()
    assert F.linear(X.to("meta"), W.to("meta")).shape == (4, 5, 40)
    with FakeTensorMode() as mode:
        assert F.linear(mode.from_tensor(x), mode.from_tensor(layer.weight)).shape == (4, 5, 40)
    assert "aten.linear" in str(torch.export.export(layer, (x,)).graph)
    assert len(report()) == reported and not count_of("catlass", launches() - before)


def test_a_negated_view_is_not_read_as_its_memory():
    run_and_check(torch.mm, X[0], W.T).assert_ran_catlass()
    run_and_check(lambda x, w: torch.mm(x._neg_view(), w), X[0], W.T)


def test_a_compiled_function_is_served_in_its_graph_and_between_its_graphs():
    def function(x, w):
        return torch.compiler.disable(torch.mm, recursive=False)(F.linear(x, w), w)

    compiled = torch.compile(function, backend="aot_eager")
    run_and_check(compiled, X[0], W, reference=function).assert_ran_catlass(2)
