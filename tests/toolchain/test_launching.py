"""What `Kernel` checks and promises around a launch."""

import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_harness import A2, Case, in_fractals, loaded

from catlass_templates import KernelSource, MatmulConfig, Problem, Strides
from catlass_templates.errors import BadTemplate
from torch_npu_inductor.device import DeviceMismatch
from torch_npu_inductor.simulator import ascendc, control
from torch_npu_inductor.toolchain import Kernel, KernelRefused, LaunchError

CONFIG = MatmulConfig(32, 32, 32, 32)
PROBLEM = Problem.dense(40, 40, 40)
SOURCE = CONFIG.source(PROBLEM, A2)
SPLIT = dataclasses.replace(CONFIG, splits=2).source(PROBLEM, A2)


@pytest.fixture
def kernel():
    return loaded(SOURCE, A2)


def integers(*shape, device="npu", dtype=torch.float16, seed=0):
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).to(device)


def product(a, b):
    return (a.cpu().float() @ b.cpu().float()).half()


REFUSED = {
    "it is for other dtypes, or other extras": lambda c: {"bias": c["a"][0].float()},
    "no kernel takes torch.int16": lambda c: {name: c[name].short() for name in c},
    "they are on cpu": lambda c: {name: c[name].cpu() for name in c},
    "out, a and b must have 2 or 3 axes": lambda c: {"a": c["a"][0]},
    "one has 4 axes": lambda c: {"bias": c["a"][None, None]},
    "the shapes make no matmul": lambda c: {"b": c["b"][1:]},
    "k is 0": lambda c: {"a": c["a"][:, :0], "b": c["b"][:0]},
    "a has no unit stride": lambda c: {"a": integers(80, 80)[::2, ::2]},
    "the output's rows are not contiguous": lambda c: {"out": c["out"].T},
    "the output overlaps itself": lambda c: {"out": c["out"][0].expand(40, 40)},
    "the output overlaps an input": lambda c: {"b": c["out"]},
    "alpha or beta is not 1": lambda c: {"alpha": 2},
    "the bias is not one contiguous row": lambda c: {"bias": c["a"]},
    "one is in a private format, and only weights may be in FRACTAL_NZ": lambda c: {
        "a": in_fractals(c["a"])
    },
    "b is only a part or a reshape of a tensor in FRACTAL_NZ": lambda c: {
        "b": in_fractals(integers(48, 40))[:40]
    },
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_kernel_cannot_compute_is_refused_unlaunched(kernel, reason):
    call = {name: integers(40, 40) for name in ("out", "a", "b")}
    call |= REFUSED[reason](call)
    assert kernel.why_not(**call) == reason
    with ascendc.simulate() as runs, pytest.raises(KernelRefused, match=SOURCE.name) as refusal:
        kernel(**call)
    assert pickle.loads(pickle.dumps(refusal.value)).reason == reason
    assert runs == []


def test_each_operand_must_have_the_dtype_that_the_kernel_declares(kernel):
    call = {name: integers(40, 40) for name in ("out", "a", "b")}
    for name in call:
        assert "other dtypes" in kernel.why_not(**call | {name: call[name].bfloat16()})
    assert "other extras" in kernel.why_not(**call, extras=[None, call["a"]])
    assert "more than 12" in kernel.why_not(**call, extras=[None] * 13)


def test_parameters_that_overflow_a_buffer_are_refused():
    source = MatmulConfig(256, 256, 64, 64).source(PROBLEM, A2)
    assert "do not fit" in loaded(source, A2).why_not(*Case(PROBLEM).arguments)


strides = st.builds(Strides, st.just(0), *[st.sampled_from([0, 1, 2, 40])] * 2)


@settings(max_examples=200)
@given(
    st.tuples(*[st.sampled_from([1, 5])] * 3),
    st.tuples(strides, strides, st.sampled_from([Strides(0, 9, 1), Strides(0, 1, 9)])),
    st.none() | strides,
    st.sampled_from([0, 1, 2]),
    st.sampled_from([CONFIG, MatmulConfig(128, 128, 512, 64), MatmulConfig(16, 496, 128, 32, 4)]),
)
def test_a_config_and_its_kernel_refuse_the_same(shape, layouts, bias, beta, config):
    problem = Problem("addmm", *shape, PROBLEM.dtype, *layouts, bias=bias, beta=beta)
    m, n, k = shape
    out, a, b, *rest = (
        torch.empty(512, dtype=torch.float16, device="npu").as_strided(size, steps[1:])
        for size, steps in (((m, n), problem.out), ((m, k), problem.a), ((k, n), problem.b))
        + (((m, n), bias),) * (bias is not None)
    )
    at_launch = loaded(config.source(problem, A2), A2).why_not(out, a, b, *rest, beta=beta)
    assert (at_launch is None) == (config.why_not(problem, A2) is None)


@pytest.mark.parametrize("shape", [(), (1,), (40,), (1, 40), (40, 1), (40, 40), (3, 1, 40)])
def test_bias_and_inputs_broadcast(shape):
    a, b, bias = integers(3, 40, 40), integers(40, 40, seed=1), integers(*shape, seed=2)
    kernel, out = loaded(SPLIT, A2), torch.empty_like(a)
    workspace = torch.empty(kernel.workspace_bytes(out, a, b), dtype=torch.uint8, device="npu")
    kernel(out, a, b, bias, -2, 0.5, workspace)
    assert torch.equal(out.cpu(), -2 * product(a, b) + 0.5 * bias.cpu())


def test_a_workspace_must_be_there_and_large_enough(kernel):
    split, arguments = loaded(SPLIT, A2), Case(PROBLEM).arguments
    assert kernel.workspace_bytes(*arguments) == 0
    needed = split.workspace_bytes(*arguments)
    assert needed == 2 * 40 * 48 * 4
    space = torch.empty(needed + 1, dtype=torch.uint8, device="npu")
    for workspace in (None, space[: needed - 1], space[1:]):
        with pytest.raises(KernelRefused, match=f"workspace of {needed} bytes"):
            split(*arguments, workspace=workspace)


def test_an_empty_output_launches_nothing(kernel):
    with ascendc.simulate() as runs:
        kernel(integers(0, 8), integers(0, 8), integers(8, 8))
    assert runs == []


def test_inputs_may_alias_and_lie_beside_the_output(kernel):
    both = integers(40, 80)
    x, out = both[:, :40], both[:, 40:]
    kernel(out, x, x.T, x[0])
    assert torch.equal(out.cpu(), product(x, x.T) + x.cpu()[0])
    assert kernel.why_not(both[:, 39:79], x, x) == "the output overlaps an input"


@pytest.mark.two_devices
def test_it_runs_on_the_operands_device_and_restores_the_callers(kernel):
    a, out = integers(40, 40, device="npu:1"), integers(40, 40, device="npu:1")
    torch.npu.set_device(0)
    kernel(out, a, a)
    with pytest.raises(KernelRefused):
        kernel(out, a, a, alpha=2)
    # torch_npu remembers the device, so only a launch shows which one CANN has current.
    here = integers(40, 40)
    assert torch.equal((here + here).cpu(), 2 * here.cpu())
    assert torch.npu.current_device() == 0
    assert torch.equal(out.cpu(), product(a, a))


@pytest.mark.parametrize("stray", ["a", "b", "bias", "workspace"])
@pytest.mark.parametrize("device", ["npu:1", "cpu"])
def test_operands_on_two_devices_are_an_error(kernel, stray, device):
    call = {name: integers(40, 40) for name in ("out", "a", "b")}
    with pytest.raises(DeviceMismatch, match=device):
        kernel(**call | {stray: integers(40, 40, device=device)})


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_it_waits_for_what_the_task_queue_still_holds(kernel, device):
    a, out = integers(40, 40, device=device), integers(40, 40, device=device)
    doubled = torch.zeros_like(a)
    torch.npu.synchronize(device)
    with control.faults(queue_lag=True):
        torch.add(a, a, out=doubled)
        kernel(out, doubled, a)
    assert torch.equal(out.cpu(), 2 * product(a, a))


def test_it_runs_on_the_current_stream(kernel):
    a, out, side = integers(40, 40), integers(40, 40), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        doubled = a + a
        kernel(out, doubled, a)
        result = out.cpu()
    assert torch.equal(result, 2 * product(a, a))


@pytest.mark.parametrize("source", [SOURCE, SPLIT], ids=["cube", "split"])
def test_a_graph_captures_it_without_allocating(source):
    kernel, a, out = loaded(source, A2), integers(40, 40), integers(40, 40)
    workspace = torch.empty(kernel.workspace_bytes(out, a, a), dtype=torch.uint8, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        allocations = torch.npu.memory_stats()["allocation.all.allocated"]
        kernel(out, a, a, workspace=workspace)
        assert torch.npu.memory_stats()["allocation.all.allocated"] == allocations
    for seed in (1, 2):
        a.copy_(integers(40, 40, seed=seed))
        graph.replay()
        assert torch.equal(out.cpu(), product(a, a))


def test_closing_waits_for_launches_and_unloads_with_the_last_user():
    source = dataclasses.replace(SOURCE, text=SOURCE.text + "// A library of its own.\n")

    def libraries():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[-1] for line in lines if line.endswith("kernel.so")}

    before, a, out = libraries(), integers(40, 40), integers(40, 40)
    first, second = Kernel(source, A2), Kernel(source, A2)
    first.close()
    first.close()
    second(out, a, a)
    assert len(libraries() - before) == 1
    second.close()
    assert libraries() <= before
    assert torch.equal(out.cpu(), product(a, a))
    with pytest.raises(LaunchError, match="has been closed"):
        second(out, a, a)


def test_a_source_without_entry_points_is_named():
    with pytest.raises(BadTemplate, match="NPU_INDUCTOR_EXPORT"):
        Kernel(KernelSource("nothing", "int nothing;"), A2)
