import time

import pytest
import torch

from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.simulator import control
from torch_npu_inductor.simulator.clock.launch import GAP_NS
from torch_npu_inductor.tuning.measure.stopwatch import WARM_UP_US, Stopwatch, median_time_us


def busy_us(launch):
    torch.npu.synchronize()
    before = control.counters(0).busy_us
    launch()
    torch.npu.synchronize()
    return control.counters(0).busy_us - before


@pytest.mark.parametrize("kernels", [1, 60])
def test_the_host_s_launch_gaps_are_left_out(kernels):
    x = torch.ones(16, device="npu")

    def launch():
        for _ in range(kernels):
            x.neg_()

    torch.npu.synchronize()
    manager = DeviceManager()
    start = manager.record_event()
    launch()
    end = manager.record_event()
    end.synchronize()
    assert start.elapsed_time(end) * 1e3 > 1.5 * busy_us(launch)
    gaps_us = (kernels - 1) * GAP_NS / 1e3
    assert median_time_us(launch) == pytest.approx(busy_us(launch) + gaps_us, rel=0.02)


def test_the_cache_is_cold_unless_a_warm_one_is_asked_for():
    x = torch.ones(16 << 20, dtype=torch.float16, device="npu")
    x.neg_()
    warm_us = busy_us(x.neg_)
    cold, warm = (Stopwatch(DeviceManager(), warm_cache) for warm_cache in (False, True))
    assert warm.sample(x.neg_) == pytest.approx(warm_us, rel=0.01)
    assert cold.sample(x.neg_) > 1.2 * warm_us


def test_the_clock_is_warmed_once():
    x, stopwatch = torch.ones(16, device="npu"), Stopwatch(DeviceManager())
    first, second = (busy_us(lambda: stopwatch.sample(x.neg_)) for _ in range(2))
    assert first - second >= 0.9 * WARM_UP_US > second


def test_the_same_code_measures_the_cpu():
    assert median_time_us(lambda: time.sleep(0.002), "cpu") >= 2000


@pytest.mark.two_devices
def test_the_caller_s_device_is_restored_when_the_launch_raises():
    def launch():
        assert torch.npu.current_device() == 1
        raise KeyError

    with pytest.raises(KeyError):
        median_time_us(launch, "npu:1")
    assert torch.npu.current_device() == 0
