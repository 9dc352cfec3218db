import pytest
import torch
from compiling import run_python
from small_kernels import Library

from torch_npu_inductor.simulator import control

library = Library("mixed")
meeting = library.add(
    cube="SetSyncBaseAddr(8); CrossCoreSetFlag<2, PIPE_FIX>(1);",
    vector="SetSyncBaseAddr(8); CrossCoreWaitFlag(1);",
)
apart = library.add()


@pytest.fixture
def limited():
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, 4, 6)
    with torch.npu.stream(stream):
        yield stream
    torch.npu.reset_stream_limit(stream)


def test_the_variable_limits_the_device_and_a_stream_overrides_it():
    script = """
        import torch
        torch.npu.set_device(0)
        stream = torch.npu.Stream()
        torch.npu.set_stream_limit(stream, vector_num=30)
        print(*torch.npu.get_device_limit(0).values(), *torch.npu.get_stream_limit(stream).values())
        torch.npu.set_device_limit(0, 5)
        torch.npu.reset_stream_limit(stream)
        print(*torch.npu.get_stream_limit(stream).values())
        print(torch.npu.get_device_properties(0).cube_core_num)"""
    printed = run_python(script, NPU_DEVICE_LIMIT="8,16", NPU_INDUCTOR_SIM_CHIP="Ascend910B1")
    assert printed.stdout.splitlines() == ["8 16 8 30", "5 16", "24"]


def test_a_limit_above_the_chips_cores_is_refused(limited):
    with pytest.raises(RuntimeError, match="limit is 500 cores"):
        torch.npu.set_stream_limit(limited, 500)


def test_cores_that_wait_for_each_other_must_fit_the_limit(limited):
    before = control.counters()
    assert not meeting(blocks=3).run.findings
    assert (control.counters() - before).most_blocks == 3
    assert "core limit allows 3" in meeting(blocks=4).finding("deadlock").message
    assert not apart(blocks=5).run.findings
    assert (control.counters() - before).most_blocks == 5
