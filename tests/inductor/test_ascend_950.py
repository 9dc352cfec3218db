from pathlib import Path

import pytest
from compiling import run_python

HERE = Path(__file__).parent


@pytest.mark.long
@pytest.mark.simulator
def test_semantics_epilogues_and_dynamic_shapes_hold_on_the_other_architecture():
    tests = (
        "test_semantics.py",
        "test_dynamic_shapes.py",
        "test_fusion.py::test_fused",
        "test_fusion.py::test_left_unfused",
        "test_lowering.py::test_views_of_operands",
    )
    arguments = "-m", "pytest", "-q", "--tb=short", *(HERE / test for test in tests)
    done = run_python(*arguments, check=False, NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599")
    assert done.returncode == 0, done.stdout
