"""The means by which this suite runs on a card."""

import on_a_card
import pytest
import torch
from compiling import count_of, launches
from kernel_harness import A2, Case

from catlass_templates import MatmulConfig, Problem
from torch_npu_inductor.simulator import control
from torch_npu_inductor.toolchain import Kernel, KernelRefused


@pytest.mark.simulator
def test_launches_are_counted_as_the_device_counts_them(monkeypatch):
    on_a_card.count_launches(monkeypatch.setattr)
    problem = Problem.dense(40, 40, 40)
    kernel = Kernel(MatmulConfig(32, 32, 32, 32).source(problem, A2), A2)
    out, a, b, *_ = Case(problem).arguments
    before = launches()
    kernel(out, a, b)
    kernel.run(out, a, b)
    with pytest.raises(KernelRefused):
        kernel.run(out, a, b, alpha=2)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        kernel.run(out, a, b)
    for _ in range(3):
        graph.replay()
    torch.npu.synchronize()
    assert on_a_card.launched == {kernel.name: 5}
    assert count_of(kernel.name, launches() - before) == 5


@pytest.mark.simulator
def test_reaching_for_the_simulator_skips(monkeypatch):
    torch.npu.init()
    on_a_card.bar_the_simulator(monkeypatch)
    with pytest.raises(pytest.skip.Exception):
        control.counters()


def test_an_ordinary_test_runs_on_a_card(request):
    assert not on_a_card.needs_simulator(request.node)


@pytest.mark.simulator
def test_a_marked_one_does_not(request):
    assert on_a_card.needs_simulator(request.node)
