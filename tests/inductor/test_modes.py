import json
import os

import pytest
import torch
from compiling import compile_and_check, count_of, launches, seeded
from typer.testing import CliRunner

import torch_npu_inductor
from catlass_templates.graph.fusion import Fusion, first_matmul
from torch_npu_inductor.cli import app
from torch_npu_inductor.tuning.measurements import Policy, select
from torch_npu_inductor.tuning.store.tuning_file import TuningFile


def gate(x, w, bias, c):
    return torch.nn.functional.silu(torch.addmm(bias, x, w)) * c


def run_gate():
    return compile_and_check(gate, seeded(24, 32), seeded(32, 40), seeded(40), seeded(24, 40))


def run_mm(m=27):
    return compile_and_check(torch.mm, seeded(m, 32), seeded(32, 40))


def without_measuring(run):
    before = launches()
    compiled = run()
    assert count_of("catlass", launches() - before) == 2 * count_of("catlass", compiled.launched)
    assert not count_of("zero_", launches() - before)
    return compiled


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def test_record_then_tune_offline_then_run_strictly(path, monkeypatch, fusion_pays):
    torch_npu_inductor.enable(mode="record", tuning_file=path)
    without_measuring(run_gate).assert_ran_aten("record mode measures nothing")
    recorded = TuningFile(path).entries()
    assert sorted((isinstance(e.problem, Fusion), e.measurements) for e in recorded) == [
        (False, None),
        (True, None),
    ]

    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS", "ATEN,CATLASS")
    arguments = ["tune", str(path), "-o", str(path), "--candidates=2", "--json"]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    (fused,) = (result for result in json.loads(done.stdout) if result["epilogue"])

    torch_npu_inductor.enable(mode="strict")
    run = without_measuring(run_gate)
    run.assert_ran_catlass()
    (result,) = run.results
    assert (result.kernel, result.source) == (fused["kernel"], "cached")
    assert result.epilogue == ("silu", "mul")
    with pytest.raises(Exception, match=r"NotTuned: No winner for float16 mm 27x40x32.*record"):
        run_mm()


def test_recording_covers_the_ranges_of_a_dynamic_m(path):
    torch_npu_inductor.enable(mode="record", tuning_file=path, dynamic_m=[64])
    compile_and_check(lambda a, b: (a @ b).relu(), seeded(9, 32), seeded(32, 40), dynamic=True)
    found = {
        (first_matmul(e.problem).m, isinstance(e.problem, Fusion))
        for e in TuningFile(path).entries()
    }
    assert found == {(9, False), (9, True), (64, False), (64, True)}


def test_a_graph_from_the_cache_does_not_leave_a_new_file_empty(path):
    torch_npu_inductor.enable(tuning_file=path)
    for _ in range(3):
        path.unlink(missing_ok=True)
        (result,) = run_mm().results
        (entry,) = TuningFile(path).entries()
        assert select(entry.measurements, Policy(frozenset(["catlass"]))) == result.kernel


@pytest.mark.simulator
def test_replay_follows_the_file_as_it_changes(path):
    torch_npu_inductor.enable(tuning_file=path)
    (tuned,) = run_mm().results
    torch_npu_inductor.enable(mode="replay")
    assert without_measuring(run_mm).results[0].kernel == tuned.kernel
    without_measuring(lambda: run_mm(28)).assert_ran_aten("is not tuned in")

    text = path.read_text()
    fastest = f'"kernel": "{TuningFile(path).entries()[0].measurements.kernel}"'
    other = next(c.kernel for c in tuned.candidates[1:] if c.kernel != tuned.kernel)
    path.write_text(text.replace(fastest, f'"kernel": "{other}"'))
    run = run_mm()
    run.assert_ran_catlass()
    assert run.results[0].kernel == other

    for old, new, reason in (
        ('"simulator"', '"card"', "device card, not simulator"),
        ("Ascend910B1", "Ascend910B4", "chip Ascend910B4, not Ascend910B1"),
        (fastest, '"kernel": "x; rm y"', "'x; rm y', is not on offer"),
    ):
        path.write_text(text.replace(old, new))
        with pytest.warns(UserWarning, match=reason):
            run_mm().assert_ran_aten(reason)
        assert path.read_text() == text.replace(old, new)


def test_predict_mode_trusts_the_cost_model(path):
    torch_npu_inductor.enable(mode="predict", tuning_file=path)
    run = without_measuring(run_gate)
    run.assert_ran_catlass()
    (result,) = run.results
    assert (result.source, result.epilogue) == ("predicted", ("silu", "mul"))
    assert result.time_us > 0
    assert not path.exists()


def test_a_read_only_file_costs_a_warning(path, monkeypatch):
    path.touch()
    monkeypatch.setattr(os, "access", lambda name, *_, **__: name != path)  # Tests may run as root.
    torch_npu_inductor.enable(tuning_file=path)
    with pytest.warns(UserWarning, match="Cannot write to"):
        run_mm().assert_ran_catlass()
    assert path.read_text() == ""


def test_the_environment_sets_the_mode_and_the_file(path, monkeypatch):
    torch_npu_inductor.disable()
    monkeypatch.setenv("NPU_INDUCTOR_MODE", "Replay")
    with pytest.raises(torch_npu_inductor.Error, match=r"NPU_INDUCTOR_TUNING_FILE.*needs one"):
        torch_npu_inductor.enable()
    monkeypatch.setenv("NPU_INDUCTOR_TUNING_FILE", str(path))
    path.write_text("{")
    with pytest.raises(torch_npu_inductor.Error, match="damaged"):
        torch_npu_inductor.enable()
    path.unlink()
    with pytest.warns(UserWarning, match="missing or empty"):
        torch_npu_inductor.enable()
    run_mm().assert_ran_aten("replay mode")
