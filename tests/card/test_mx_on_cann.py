"""What the MXFP8 kernels need of CANN's release and headers."""

import re
import subprocess

import pytest
import torch
from kernel_harness import ASCEND_950

from catlass_templates import DType
from catlass_templates.usual_problems import MX_MATMUL, mx_problem
from torch_npu_inductor import installation
from torch_npu_inductor.cli.health import selftest_cases
from torch_npu_inductor.native import builder
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.ops.operator import Call, Operand
from torch_npu_inductor.toolchain import building
from torch_npu_inductor.toolchain.bisheng import Bisheng


@pytest.mark.parametrize(
    "version, is_offered",
    [("8.3.RC1", False), ("9.0.0", False), ("9.1.0-beta.1", True), ("10.0", True), ("?", True)],
)
def test_they_are_offered_from_cann_9_1_on(monkeypatch, version, is_offered):
    monkeypatch.setattr(building, "current", Bisheng)
    monkeypatch.setattr(torch.version, "cann", version, raising=False)
    problem = mx_problem(MX_MATMUL, 16, 32, 64, DType.FLOAT8_E4M3FN)
    operator = operator_for(problem)
    tensors = operator.operands(problem, torch.device("meta")).tensors.map(Operand.of)
    extras = tensors.by_role(problem)
    found = operator.read_problem(Call(tensors.a, tensors.b, None, extras), tensors.out)
    assert found == (
        problem if is_offered else f"the MXFP8 kernels need CANN 9.1 or later, not CANN {version}"
    )
    assert any("MXFP8" in case.family for case in selftest_cases.cases(ASCEND_950)) == is_offered


@pytest.mark.parametrize("side, is_set", [([], False), (["-D__NPU_ARCH__=3510"], True)])
def test_only_the_devices_pass_sees_a_field_of_ascend_950(side, is_set):
    text = re.sub("#include.*", "", (installation.CSRC / "kernels/mx_scales.h").read_text())
    command = [builder.host_compiler(), "-E", "-xc++", *side, "-"]
    seen = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    assert ("disableGemv" in seen) == is_set
