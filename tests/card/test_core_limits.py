"""No kernel launches more blocks than the limit in force."""

import pytest
import torch
from compiling import run_python
from kernel_harness import loaded

from catlass_templates import MatmulConfig, Problem
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.toolchain import KernelRefused

pytestmark = pytest.mark.simulator


@pytest.fixture
def stream():
    stream = torch.npu.Stream()
    with torch.npu.stream(stream):
        yield stream
    torch.npu.reset_stream_limit(stream)


@pytest.mark.parametrize("splits, limit, blocks", [(1, (5, 2), 5), (2, (5, 8), 4), (2, (3, 8), 3)])
def test_a_limit_set_after_the_kernel_was_loaded_holds(stream, splits, limit, blocks):
    from torch_npu_inductor.simulator import control

    chip = DeviceManager("npu").chip
    config = MatmulConfig(32, 32, 32, 32, splits=splits)
    kernel = loaded(config.source(Problem.dense(128, 128, 128), chip), chip)
    a = torch.randint(-3, 4, (128, 128)).half().npu()
    kernel.run(torch.empty_like(a), a, a)
    torch.npu.set_stream_limit(stream, *limit)
    out, before = torch.empty_like(a), control.counters()
    kernel.run(out, a, a)
    assert (control.counters() - before).most_blocks == blocks
    assert torch.equal(out.cpu(), a.cpu() @ a.cpu())
    if splits > 1:
        torch.npu.set_stream_limit(stream, vector_num=1)
        with pytest.raises(KernelRefused, match="core limit"):
            kernel.run(out, a, a)


def test_the_chip_has_the_cores_that_the_process_may_use():
    script = """
        import torch
        from torch_npu_inductor.device import DeviceManager
        print(DeviceManager(1).chip.cube_cores, DeviceManager(0).chip.cube_cores)
        torch.npu.set_device_limit(0, vector_num=6)
        print(DeviceManager(0).chip.cube_cores)"""
    assert run_python(script, NPU_DEVICE_LIMIT="8,16").stdout.split() == ["8", "8", "3"]
