from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_npu_inductor.device import DeviceManager, DeviceMismatch, NoDevice, common_device


@pytest.fixture(params=["cpu", "npu:0", "npu:1"])
def manager(request):
    return DeviceManager(request.param)


@pytest.mark.two_devices
def test_the_default_is_the_accelerator_s_current_device():
    assert DeviceManager().device == torch.device("npu:0")
    with DeviceManager(1).guard():
        assert DeviceManager().device == DeviceManager("npu").device == torch.device("npu:1")


@pytest.mark.simulator
def test_discovery(manager):
    assert manager.count() == len(manager.devices()) == (2 if manager.is_accelerator else 1)
    assert manager.device in manager.devices()
    assert manager.name == ("Ascend910B1" if manager.is_accelerator else "cpu")
    assert manager.simulated == manager.is_accelerator


def test_the_guard_restores_the_caller_s_device_after_an_exception(manager):
    before = manager.current_device()
    with pytest.raises(KeyError), manager.guard():
        assert manager.current_device() == manager.device
        raise KeyError
    assert manager.current_device() == before


def test_events_time_the_work_between_them(manager):
    buffer = torch.empty(1 << 22, device=manager.device)
    start = manager.record_event()
    buffer.zero_()
    end = manager.record_event()
    manager.synchronize()
    assert start.elapsed_time(end) > 0


def test_streams_and_uploads_belong_to_the_device(manager):
    assert manager.stream().device == manager.current_stream().device == manager.device
    uploaded = manager.upload(torch.arange(4.0))
    assert (uploaded.device, uploaded.tolist()) == (manager.device, [0, 1, 2, 3])


def test_memory_is_counted_and_handed_back(manager):
    size = 64 << 20 if manager.is_accelerator else 0
    manager.empty_cache()
    allocated, reserved = manager.memory_allocated(), manager.memory_reserved()
    block = torch.empty(size, dtype=torch.uint8, device=manager.device)
    assert manager.memory_allocated() >= allocated + size
    free, total = manager.memory_info()
    assert 0 < free <= total - size
    del block
    manager.empty_cache()
    assert manager.memory_reserved() == reserved


def test_unused_results_spare_only_this_thread_s_arithmetic():
    x = torch.ones(4, 4, device="npu")
    ours, theirs = torch.zeros_like(x), torch.zeros_like(x)
    with DeviceManager().results_unused(), ThreadPoolExecutor(1) as pool:
        torch.mm(x, x, out=ours)
        pool.submit(torch.mm, x, x, out=theirs).result()
    assert (ours.cpu().max(), theirs.cpu().min(), (x @ x).cpu().min()) == (0, 4, 4)


@pytest.mark.parametrize("device, message", [("npu:2", "2 visible"), ("cuda", "runs on npu")])
def test_a_missing_device_is_named(device, message):
    with pytest.raises(NoDevice, match=message):
        DeviceManager(device)


@pytest.mark.two_devices
def test_operands_must_share_a_device():
    on_1 = torch.ones(1, device="npu:1")
    assert common_device(on_1, None, on_1) == torch.device("npu:1")
    with pytest.raises(DeviceMismatch, match="cpu and npu:1"):
        common_device(on_1, torch.ones(1))
