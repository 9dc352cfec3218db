"""What is stored is what was measured, not what a policy or a passing trouble made of it."""

import pytest
import torch
from compiling import compile_and_check, seeded

import torch_npu_inductor
from catlass_templates.graph.fusion import first_matmul
from torch_npu_inductor.tuning.generated import UnfusedPair
from torch_npu_inductor.tuning.measure.bench import LocalBench
from torch_npu_inductor.tuning.store.tuning_file import TuningFile


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_npu_inductor.tuning.switches.cache_folder", lambda: tmp_path / "c")
    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    return tmp_path / "tuning.json"


def favour(monkeypatch, is_favoured):
    sample = LocalBench.sample
    monkeypatch.setattr(
        LocalBench,
        "sample",
        lambda bench, c: sample(bench, c) / (10 if is_favoured(bench, c) else 1),
    )


def run_mm(backends):
    options = {"max_autotune": True, "max_autotune_gemm_backends": backends}
    (result,) = compile_and_check(torch.mm, seeded(35, 32), seeded(32, 40), options=options).results
    return result


@pytest.mark.parametrize(
    "first, second", [("CATLASS", "ATEN,CATLASS"), ("ATEN,CATLASS", "CATLASS")]
)
def test_the_backends_named_pick_from_the_same_measurements(path, monkeypatch, first, second):
    favour(monkeypatch, lambda _, choice: choice.backend == "aten")
    results = {backends: run_mm(backends) for backends in (first, second)}
    assert [result.source for result in results.values()] == ["measured", "cached"]
    assert (results["CATLASS"].backend, results["ATEN,CATLASS"].backend) == ("catlass", "aten")
    assert [entry.measurements.kernel for entry in TuningFile(path).entries()] == ["aten.mm"]


def test_an_entry_for_which_catlass_was_never_asked_does_not_keep_it_out(path):
    run_mm("CATLASS")
    path.write_text(path.read_text().replace('["aten", "catlass"]', '["aten", "triton"]'))
    with torch._inductor.config.patch(force_disable_caches=True):
        run_mm("CATLASS")
    assert [e.measurements.offered for e in TuningFile(path).entries()] == [("aten", "catlass")]


def test_fusion_that_a_dynamic_m_forced_is_not_taken_for_a_win(path, monkeypatch):
    def model(a, b):
        return (a @ b).relu()

    favour(
        monkeypatch,
        lambda bench, c: isinstance(c, UnfusedPair) == (first_matmul(bench._trial.problem).m == 64),
    )
    torch_npu_inductor.enable(dynamic_m=[64])
    (dynamic,) = compile_and_check(model, seeded(9, 32), seeded(32, 40), dynamic=True).results
    assert [(each.m, each.epilogue) for each in dynamic.ranges] == [(9, ("relu",)), (64, ("relu",))]
    for tuning_file in path, None:
        torch_npu_inductor.enable(tuning_file=tuning_file)
        (static,) = compile_and_check(model, seeded(64, 32), seeded(32, 40)).results
        assert (static.epilogue, static.backend) == ((), "catlass")


def test_warm_and_cold_entries_stand_side_by_side(path):
    times = {}
    for warm in False, True:
        torch_npu_inductor.enable(warm_l2=warm)
        result = run_mm("CATLASS")
        assert result.source == "measured"
        times[warm] = round(result.time_us, 2)
    assert times[True] < times[False]
    for warm in False, True:
        torch_npu_inductor.enable(warm_l2=warm, mode="strict")
        assert run_mm("CATLASS").time_us == times[warm]


@pytest.mark.parametrize("mode", ["record", "replay"])
@pytest.mark.filterwarnings("ignore:.*missing or empty")
def test_what_was_not_measured_says_untuned_also_from_the_graph_cache(path, mode):
    torch_npu_inductor.enable(mode=mode)
    for _ in range(2):
        result = run_mm("CATLASS")
        assert (result.source, result.time_us) == ("untuned", None)
