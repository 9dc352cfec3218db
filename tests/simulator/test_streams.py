import ctypes
import signal
import threading

import pytest
import torch
import torch_npu

from torch_npu_inductor.simulator import control, runtime, tasks


def launch_raw(tensor, byte, stream):
    """Sets every byte from a raw stream, as a kernel's launcher would. Returns the error code."""
    size = ctypes.c_size_t(tensor.nbytes)
    address, handle = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(stream)
    return runtime.load().aclrtMemsetAsync(address, size, byte, size, handle)


def settled_zeros(device="npu"):
    zeros = torch.zeros(4, dtype=torch.uint8, device=device)
    torch.accelerator.synchronize(device)
    return zeros


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("side_produces", [True, False])
def test_a_missing_wait_gives_a_wrong_answer(waits, side_produces):
    streams = [torch.accelerator.current_stream(), torch.Stream("npu")]
    consumer, producer = streams if side_produces else reversed(streams)
    x = settled_zeros()
    with producer:
        x.fill_(1)
    if waits:
        consumer.wait_stream(producer)
    with consumer:
        y = x + 1
    torch.accelerator.synchronize()
    assert y.tolist() == [2 if waits else 1] * 4


def test_a_wait_may_arrive_from_another_devices_queue_after_its_event_is_destroyed():
    library, event, x = runtime.load(), ctypes.c_void_p(), settled_zeros()
    x.fill_(1)
    runtime.check(library.aclrtCreateEventWithFlag(ctypes.byref(event), 1))
    runtime.check(
        library.aclrtRecordEvent(event, ctypes.c_void_p(torch.npu.current_stream().npu_stream))
    )
    runtime.check(library.aclrtDestroyEvent(event))
    with torch.npu.device(1):
        stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
        runtime.check(library.aclrtStreamWaitEvent(stream, event))
        torch.npu.synchronize()
        assert ctypes.string_at(x.data_ptr(), 4) == bytes([1] * 4)
        with pytest.raises(runtime.DeviceError, match="never created"):
            runtime.check(library.aclrtStreamWaitEvent(stream, ctypes.c_void_p(1 << 60)))


def test_a_copy_to_pinned_memory_lands_only_after_a_wait():
    landing = torch.zeros(4).pin_memory()
    landing.copy_(torch.ones(4, device="npu"), non_blocking=True)
    assert landing.sum() == 0
    torch.accelerator.synchronize()
    assert landing.sum() == 4


@pytest.mark.parametrize(("getter", "last"), [("NoWait", 1), ("", 2)])
def test_a_raw_launch_overtakes_the_task_queue_unless_it_drains_it(getter, last):
    x = settled_zeros()
    with control.faults(queue_lag=True):
        x.fill_(1)
        assert launch_raw(x, 2, getattr(torch_npu._C, f"_npu_getCurrentRawStream{getter}")(0)) == 0
    assert x.tolist() == [last] * 4


def test_a_launch_on_another_devices_stream_is_refused():
    x = settled_zeros("npu:1")
    with pytest.raises(runtime.DeviceError, match="belongs to device 1, but device 0 is current"):
        runtime.check(launch_raw(x, 1, torch.npu.current_stream(1).npu_stream))


def test_a_full_stream_makes_room_and_loses_nothing():
    x = torch.zeros(1, device="npu")
    first = torch.zeros(1).pin_memory().copy_(x + 1, non_blocking=True)
    for _ in range(2100):
        x.add_(1)
    assert first.item() == 1
    assert x.item() == 2100


def test_ctrl_c_during_a_task_is_raised_afterwards_and_harms_no_work():
    x = torch.ones(1, device="npu")
    tasks.launch("interrupted", 0, lambda run: signal.raise_signal(signal.SIGINT) or 0)
    x.add_(1)
    with pytest.raises(KeyboardInterrupt):
        torch.npu.current_stream().synchronize()
    assert x.item() == 2


def test_threads_share_a_device():
    totals = []

    def count():
        with torch.Stream("npu"):
            x = torch.zeros(1, device="npu")
            totals.append([x.add_(1).item() for _ in range(100)][-1])

    threads = [threading.Thread(target=count, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert totals == [100] * 3


@pytest.mark.parametrize("device", [0, 1])
def test_a_graph_replays_on_new_inputs(device):
    x = torch.ones(4, 4, device=device)
    graph, before = torch.npu.NPUGraph(), control.counters(device)
    with torch.npu.device(device), torch.npu.graph(graph, stream=torch.npu.Stream()):
        y = x @ x + 1
    assert "aten::matmul" not in (control.counters(device) - before).launches
    for value in 2, 3:
        x.fill_(value)
        graph.replay()
        assert y.unique().tolist() == [4 * value**2 + 1]
    assert (control.counters(device) - before).launches["aten::matmul"] == 2
    assert torch.npu.current_device() == 0


def test_a_graph_takes_in_a_side_stream_that_joins_it():
    x, graph, side = torch.ones(4, device="npu"), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.mul_(2)
        torch.npu.current_stream().wait_stream(side)
        x.add_(1)
    graph.replay()
    graph.replay()
    assert x.tolist() == [7] * 4


def test_a_side_stream_that_never_joins_fails_the_capture():
    library, x = runtime.load(), settled_zeros()
    origin, side = torch.npu.Stream(), torch.npu.Stream()
    runtime.check(library.aclmdlRICaptureBegin(ctypes.c_void_p(origin.npu_stream), 0))
    side.wait_stream(origin)
    runtime.check(launch_raw(x, 1, side.npu_stream))
    graph = ctypes.byref(ctypes.c_void_p())
    with pytest.raises(runtime.DeviceError, match="never waits for"):
        runtime.check(library.aclmdlRICaptureEnd(ctypes.c_void_p(origin.npu_stream), graph))


def test_replays_draw_the_numbers_that_eager_calls_would():
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        noise = torch.rand(8, device="npu")
    torch.manual_seed(3)
    expected = [torch.rand(8, device="npu").tolist() for _ in range(2)]
    torch.manual_seed(3)
    for values in expected:
        graph.replay()
        assert noise.tolist() == values


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().query(),
        lambda x: torch.npu.current_stream().record_event().synchronize(),
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.ones(4)),
    ],
)
def test_a_capture_refuses_to_wait_for_the_device(call):
    x = torch.ones(4, device="npu")
    refused = pytest.raises(RuntimeError, match="not allowed while a graph is being captured")
    with torch.npu.graph(torch.npu.NPUGraph(), stream=torch.npu.Stream()), refused:
        call(x)
