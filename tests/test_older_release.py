"""What differs on torch 2.10: `make test-torch-2.10`."""

import json

import pytest
from compiling import run_python
from eager_mode import CAN_COMPILE

pytestmark = pytest.mark.skipif(CAN_COMPILE, reason="torch.compile works on this release")


@pytest.mark.simulator
def test_torch_compile_says_what_it_needs():
    done = run_python("""
        import pytest, torch, torch_npu_inductor
        needs = r"needs torch and torch-npu 2\\.13.*NPU_INDUCTOR_EAGER=1"
        with pytest.raises(torch_npu_inductor.Error, match=needs):
            torch_npu_inductor.enable()
        torch_npu_inductor.enable(eager=True)
        with pytest.raises(Exception, match=needs):
            torch.compile(torch.relu)(torch.ones(2, device="npu"))
        print(torch.ones(2, device="npu").sum().item())""")
    assert done.stdout == "2.0\n"


def test_the_doctor_warns_and_finds_no_error():
    checks = json.loads(run_python("-m", "torch_npu_inductor", "doctor", "--json").stdout)
    assert {each["name"] for each in checks if each["status"] != "ok"} == {"torch.compile"}
