"""Graphs whose tasks are replaced between replays, in the order in which vllm-ascend does it."""

import pytest
import torch
from compiling import launches


class Updatable:
    """A graph that doubles x + step, where `step` is an argument of a task that can be updated."""

    def __init__(self, waits=True, padding=0):
        self.x, self.y = torch.ones(4, device="npu"), torch.zeros(4, device="npu")
        self.graph, self.updated = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
        self.side = torch.npu.Stream()
        with torch.npu.graph(self.graph):
            stream = torch.npu.current_stream()
            if waits:
                self.updated.wait(stream)
                self.updated.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.add(0)
            self.group = torch.npu.graph_task_group_end(stream)
            self.result = self.y * 2
            for _ in range(padding):
                self.y.zero_()

    def add(self, step):
        torch.add(self.x, step, out=self.y)

    def update(self, launch):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.group)
            try:
                launch()
            finally:
                torch.npu.graph_task_update_end(self.side)
            self.updated.record(self.side)


@pytest.mark.parametrize("padding", [0, 2100], ids=["short", "longer than a stream's queue"])
def test_a_replay_waits_for_an_update_that_is_queued_after_it(padding):
    model, results = Updatable(padding=padding), []
    before = launches()
    for step in (1, 2):
        model.graph.replay()
        model.update(lambda: model.add(step))  # noqa: B023
        results.append(model.result[0].clone())
    launched = launches() - before
    assert [result.item() for result in results] == [4, 6]
    assert launched["aten::add"] == 2
    assert not any("value" in name or "update" in name for name in launched)


def test_a_replay_that_does_not_wait_runs_the_old_task():
    model = Updatable(waits=False)
    model.graph.replay()
    model.update(lambda: model.add(5))
    assert model.result[0].item() == 2
    torch.npu.synchronize()
    model.graph.replay()
    assert model.result[0].item() == 12


def test_a_wait_that_nothing_ends_is_an_error_and_not_a_hang():
    model = Updatable()
    model.graph.replay()
    assert not torch.npu.current_stream().query()
    with pytest.raises(RuntimeError, match="no queued work records"):
        torch.npu.current_stream().synchronize()
    model.update(lambda: model.add(1))
    assert model.result[0].item() == 4


@pytest.mark.parametrize("launch", [lambda y: None, lambda y: y.neg_()], ids=["none", "another"])
def test_an_update_must_launch_the_same_operators(launch):
    model = Updatable()
    with pytest.raises(RuntimeError, match="same operators"):
        model.update(lambda: launch(model.y))


def test_a_task_group_needs_a_capture():
    with pytest.raises(RuntimeError, match="inside a capture"):
        torch.npu.graph_task_group_begin(torch.npu.Stream())
