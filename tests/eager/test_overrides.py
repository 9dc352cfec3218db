"""A program's own kernels run, whenever they come and go."""

import contextlib
import gc

import pytest
import torch
from compiling import assert_matches, count_of, launches, seeded
from eager_mode import needs_compile, on_device

from torch_npu_inductor import disable, enable
from torch_npu_inductor.eager import registration

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered")
X, W = seeded(20, 48), seeded(48, 40)


def by_sums(calls):
    def mm(a, b):
        calls.append(a.shape)
        return (a.float()[:, :, None] * b.float()).sum(1).to(a.dtype)

    return mm


def registered(name, kernel, **options):
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "NPU", **options)
    return library


@contextlib.contextmanager
def overriding(name, kernel, **options):
    library = registered(name, kernel, **options)
    try:
        yield
    finally:
        library._destroy()


def enable_anew():
    disable()
    enable(eager=True, mode="predict")


def kernels_run(function=torch.mm, x=X):
    before = launches()
    assert_matches(function(on_device(x), on_device(W)), x @ W)
    return count_of("catlass", launches() - before)


@pytest.mark.parametrize("comes_first", [True, False])
def test_an_override_runs_until_it_is_removed_and_ours_then_does(comes_first):
    calls = []
    assert kernels_run() == 1
    with overriding("mm", by_sums(calls)):
        if comes_first:
            enable_anew()
        assert (kernels_run(), kernels_run(), len(calls)) == (0, 0, 2)
    assert (kernels_run(), kernels_run(), len(calls)) == (1, 1, 2)


def test_two_earlier_overrides_leave_one_by_one_and_their_errors_pass():
    lower, upper = [], []
    libraries = [registered("mm", by_sums(lower))]
    libraries.append(registered("mm", by_sums(upper), allow_override=True))
    try:
        enable_anew()
        with pytest.raises(RuntimeError, match="size of tensor"):
            torch.mm(on_device(X), on_device(X))
        for expected in (0, 2), (1, 2):
            assert (kernels_run(), len(lower), len(upper)) == (0, *expected)
            libraries.pop()
            gc.collect()
    finally:
        libraries.clear()
    assert kernels_run() == 1


def test_a_call_that_we_make_of_others_does_not_reach_their_overrides():
    calls, rows_to_copy = [], seeded(3, 5, 48).transpose(0, 1)
    with overriding("mm", by_sums(calls)):
        assert kernels_run(torch.matmul, rows_to_copy) == 1
        enable_anew()
        assert kernels_run(torch.matmul, rows_to_copy) == 0
    assert not calls


def test_an_override_that_passes_its_calls_on_to_ours_outlives_disable():
    ours = torch.library.get_kernel("aten::mm", "PrivateUse1")
    with overriding("mm", ours.call_boxed, with_keyset=True):
        assert kernels_run() == 1
        disable()
        assert kernels_run() == 0
    assert kernels_run() == 0
    while registration._left_in_place:
        registration._left_in_place.pop().close()


@needs_compile
def test_a_custom_operator_is_not_fused_past_an_override():
    def layer(x, w):
        return torch.ops.npu_inductor.multi_linear(x, [w.T, w.T])[1]

    calls = []
    assert kernels_run(layer) == 1
    with overriding("mm", by_sums(calls)):
        assert (kernels_run(layer), len(calls)) == (0, 2)
    assert (kernels_run(layer), len(calls)) == (1, 2)
