"""Autocast, deterministic algorithms and batch invariance hold as they do without us."""

import contextlib
import dataclasses

import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, count_of, launches, seeded
from eager_mode import CAN_COMPILE, needs_compile, on_device, run_and_check
from torch.autograd import forward_ad

import catlass_templates
from catlass_templates import DType, MatmulConfig, Problem
from catlass_templates.starter import TEMPLATE
from torch_npu_inductor import disable, enable, report
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.tuning import identity
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements
from torch_npu_inductor.tuning.store import Entry
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

FP32 = torch.float32
ours = torch.ops.npu_inductor


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def kernels_run(function):
    before = launches()
    result = function()
    return result, count_of("catlass", launches() - before)


def backward_under_autocast(a, b):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    product = a @ b
    with torch.autocast("npu", torch.float16):
        return torch.autograd.grad(product, (a, b), product.detach())


def in_place_under_autocast(a, b):
    with torch.autocast("npu", torch.float16):
        return a.new_ones(3, 5, 40).baddbmm_(a, b.expand(3, -1, -1)), b.new_ones(5, 40).addmm_(
            a[0], b[0]
        )


@pytest.mark.parametrize("function", [backward_under_autocast, in_place_under_autocast])
def test_what_autocast_leaves_in_float32_stays_so(function):
    a, b = seeded(3, 5, 48, dtype=FP32), seeded(1, 48, 40, dtype=FP32)
    run_and_check(function, a, b).assert_ran_catlass(2)


@needs_compile
@pytest.mark.parametrize("fuses", [True, False])
def test_a_custom_operator_follows_autocast_as_linear_does(fuses):
    enable(eager=False, fuse_epilogues=fuses)
    x, w = (on_device(seeded(n, 64, dtype=FP32)) for n in (6, 32))
    with torch.autocast("npu", torch.bfloat16):
        (_, actual), count = kernels_run(lambda: ours.multi_linear(x, [w, w]))
        traced = torch.compile(ours.multi_linear, backend="aot_eager")(x, [w, w])[0]
        assert_matches(actual, torch.nn.functional.linear(x, w).cpu())
    assert count == fuses and torch.equal(traced, actual)


@needs_compile
def test_a_derivative_that_a_custom_operator_lacks_raises():
    x, w = (on_device(seeded(n, 64)) for n in (6, 32))
    ends = torch.tensor([6]).npu()

    def dual():
        with forward_ad.dual_level():
            ours.swiglu_linear(x, forward_ad.make_dual(w, w))

    for derivative in (
        dual,
        lambda: torch.func.jvp(lambda x: ours.multi_linear(x, [w, w]), (x,), (x,)),
        lambda: torch.func.jvp(lambda w: ours.multi_linear(x, [w, w]), (w,), (w,)),
        lambda: torch.func.grad(lambda x: ours.swiglu_linear(x, w).sum())(x),
        lambda: ours.grouped_swiglu(x.clone().requires_grad_(), w.T[None], ends).sum().backward(),
    ):
        with pytest.raises(RuntimeError, match=r"derivative|autograd"):
            derivative()


@needs_compile
def test_a_custom_operator_runs_no_kernel_of_ours_where_a_switch_forbids_it(monkeypatch):
    x, w = (on_device(seeded(n, 64)) for n in (6, 32))

    def count():
        return kernels_run(lambda: ours.multi_linear(x, [w, w]))[1]

    enable(eager=False, mode="tune")
    count()
    assert count() == 1
    with deterministic():
        assert count() == 0
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        reported = len(report())
        count()
        assert "depend on the batch" in report()[reported].candidates[0].rejected
    assert count() == 1
    disable()
    assert count() == 0


def pinned(path, problem, name, fields):
    platform = identity.platform_of(DeviceManager("npu"))
    found = Measurements(name, {name: 1.0}, choices={name: fields})
    TuningFile(path).put(Entry(problem, platform, found))
    enable(mode="strict", tuning_file=path)


@pytest.mark.simulator
@pytest.mark.parametrize("schedule", ["stagger", "stream"])
def test_deterministic_algorithms_give_equal_rows_equal_bits(tmp_path, schedule):
    problem = Problem.dense(400, 16, 512, DType.FLOAT32)
    tiling = dataclasses.replace(MatmulConfig(16, 16, 32, 32), **{schedule: True})
    pinned(
        tmp_path / "t.json",
        problem,
        tiling.name,
        ChoiceFields("catlass", "matmul", tiling.to_dict()),
    )
    x, w = (
        on_device(each)
        for each in (seeded(1, 512, dtype=FP32).repeat(400, 1), seeded(512, 16, dtype=FP32))
    )
    assert len((x @ w).cpu().unique(dim=0)) > 1 and report()[-1].kernel == tiling.name
    ways_in = [torch.mm, *[torch.compile(torch.mm, options=ONLY_CATLASS)] * CAN_COMPILE]
    for multiply in ways_in:
        with deterministic():
            multiply(x, w)
            product, count = kernels_run(lambda multiply=multiply: multiply(x, w).cpu())
        assert (len(product.unique(dim=0)), count) == (1, 1)
        assert (report()[-1].kernel, report()[-1].time_us) == ("catlass_16x16x32_k32_s2_m3", None)


def test_a_template_that_does_not_promise_that_gives_way_to_the_vendor(tmp_path, request):
    catlass_templates.register(TEMPLATE)
    request.addfinalizer(lambda: catlass_templates.unregister(TEMPLATE))
    problem = Problem.dense(20, 40, 48)
    tile = next(iter(TEMPLATE.configs(problem, DeviceManager("npu").chip)))
    pinned(
        tmp_path / "t.json",
        problem,
        tile.name,
        ChoiceFields("catlass", TEMPLATE.name, tile.to_dict()),
    )
    enable(mode="replay", dynamic_m=())
    with deterministic():
        run_and_check(torch.mm, seeded(20, 48), seeded(48, 40)).assert_ran_aten("equal rows")
