import pytest
import torch

from torch_npu_inductor import installation
from torch_npu_inductor.simulator import control


@pytest.fixture(autouse=True)
def idle_simulator():
    """Each test starts with nothing queued, and leaves no device in error."""
    if not installation.is_simulated():
        pytest.skip("this tests the simulator, and npu is a card")
    devices = range(torch.accelerator.device_count())
    for device in devices:
        # torch_npu aborts in a backward pass if a device was started without its streams.
        with torch.npu.device(device):
            torch.npu.current_stream()
            torch.npu.synchronize()
    yield
    for device in devices:
        control.clear_error(device)
