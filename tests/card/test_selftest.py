import json

import pytest
from compiling import run_python
from typer.testing import CliRunner

from catlass_templates import KernelSource, MatmulConfig, Problem, chip_named
from catlass_templates.chips import CHIPS
from torch_npu_inductor import cli, disable
from torch_npu_inductor.cli.health import selftest_cases
from torch_npu_inductor.cli.health.selftest_cases import Case
from torch_npu_inductor.simulator import control


class Unbuildable(MatmulConfig):
    def source(self, problem, chip):
        return KernelSource(self.name, "#error not today\n")


@pytest.fixture
def selftest(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_INDUCTOR_SIM_CHECKS", "0")  # As a user runs it.

    def run(*options):
        done = CliRunner().invoke(cli.app, ["selftest", "-o", str(tmp_path / "r.json"), *options])
        assert not isinstance(done.exception, Exception), done.exception
        return done, json.loads((tmp_path / "r.json").read_text())

    yield run
    disable()  # Doctor enables the patches, to check them.


def test_every_case_fits_every_chip():
    for chip in CHIPS.values():
        cases = selftest_cases.cases(chip)
        assert [case.config.why_not(case.problem, chip) for case in cases] == [None] * len(cases)


@pytest.mark.thorough
def test_every_family_passes(selftest):
    done, report = selftest("--json")
    assert [(k["family"], k["failure"]) for k in report["kernels"] if k["failure"]] == []
    assert (done.exit_code, report["passed"], json.loads(done.stdout)) == (0, True, report)
    *matmuls, rotary, counters, loss = report["kernels"]
    assert len(matmuls) == len(selftest_cases.cases(chip_named(report["chip"])))
    others = [each["kernel"] for each in (rotary, counters, loss)]
    assert others == ["rotate_and_cache", "advance_counters", "logit_gradients"]
    for kernel in matmuls:
        assert min(kernel["time_us"], kernel["predicted_us"]) > 0
        assert "_int_mm" in kernel["problem"] or kernel["aten_time_us"] > 0  # The vendor has none.
    assert {"compiler", "patches"} <= {check["name"] for check in report["doctor"]}


@pytest.mark.simulator
@pytest.mark.thorough
def test_each_fault_fails_its_own_case_and_the_rest_still_run(selftest, monkeypatch):
    problem = Problem.dense(40, 48, 56)
    cases = [
        Case("unbuildable", problem, Unbuildable(16, 16, 16, 16)),
        Case("wrecker", problem, MatmulConfig(32, 16, 16, 16)),
        Case("sound", problem, MatmulConfig(48, 16, 16, 16)),
    ]
    monkeypatch.setattr(selftest_cases, "cases", lambda chip: cases)
    with control.faults(error="catlass_32x16"):
        done, report = selftest()
    unbuildable, wrecker, sound, *_ = report["kernels"]
    assert (done.exit_code, report["passed"], report["simulated"]) == (1, False, True)
    assert "not today" in unbuildable["build"]["output"]
    assert "kernel.cpp" in unbuildable["build"]["command"]
    assert "left the device in error" in wrecker["failure"]
    assert sound["failure"] is None and sound["time_us"] > 0
    assert all(words in done.stdout for words in ("FAILED", "simulated µs", "not today"))


@pytest.mark.simulator
def test_a_broken_installation_still_gets_a_report(tmp_path):
    command = "-m", "torch_npu_inductor", "selftest", "-o", tmp_path / "r.json"
    done = run_python(*command, check=False, ASCEND_HOME_PATH="/no/such/cann")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (done.returncode, report["passed"], report["kernels"]) == (1, False, [])
    assert "set_env.sh" in report["doctor"][-1]["detail"]
    assert report["environment"]["ASCEND_HOME_PATH"] == "/no/such/cann"
