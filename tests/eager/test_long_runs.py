"""A process that serves for months neither fails nor grows."""

import dataclasses
import json
import threading
import warnings

import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, count_of, run_python, seeded
from eager_mode import CAN_COMPILE, needs_compile, on_device, run_and_check
from torch._inductor import config

from catlass_templates import Problem, Strides
from torch_npu_inductor import enable, report
from torch_npu_inductor.eager import budget, winners
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

X, W = seeded(20, 48), seeded(48, 40)
CHANGING = {
    "n": lambda s: Problem.dense(16, s, 64),
    "k": lambda s: Problem.dense(16, 64, s),
    "batch": lambda s: Problem.dense(16, 8, 64, op="bmm", batch=s),
    "n and k": lambda s: Problem.dense(16, s, s),
    "all sizes": lambda s: Problem.dense(s, s + 1, 2 * s, op="bmm", batch=s),
    "a stride": lambda s: dataclasses.replace(Problem.dense(16, 8, 8), a=Strides(0, 8 * s, 1)),
    "alpha": lambda s: dataclasses.replace(Problem.dense(16, 8, 8, op="addmm"), alpha=1 / s),
}


@pytest.fixture
def tuning():
    with config.patch(autotune_local_cache=False):
        enable(mode="tune")
        yield


@pytest.mark.parametrize("name", CHANGING)
def test_what_keeps_changing_is_taken_on_only_so_often(name):
    limits = budget.Budget()
    taken = [s for s in range(1, 200) if limits.why_not(CHANGING[name](s)) is None]
    assert 10 <= len(taken) <= budget.MOST_SIZES
    assert all(limits.why_not(CHANGING[name](s)) is None for s in taken)


def test_a_models_layers_are_all_taken_on_beside_a_growing_cache_but_not_every_m():
    limits, layers = budget.Budget(), [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]
    layers += [(151936, 4096), (16, 4096), (4096, 16), (1024, 4096)]
    for tokens in range(100, 200):
        limits.why_not(Problem.dense(16, tokens, 128))
    problems = (Problem.dense(m, *x) for m in (16, 64, 4096) for y in layers for x in (y, y[::-1]))
    assert not any(map(limits.why_not, problems))
    assert limits.why_not(Problem.dense(1, 4096, 4096)) is None
    assert any(limits.why_not(Problem.dense(m, 4096, 4096)) for m in range(budget.MOST_PROBLEMS))


@pytest.mark.filterwarnings("ignore:.*missing or empty")
def test_the_file_and_the_report_stop_growing_and_strict_mode_asks_for_no_more(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(budget, "MOST_ALIKE", 2)
    monkeypatch.setattr(winners, "_MOST_UNTUNED_REPORTED", 5)
    path, x, w = tmp_path / "tuning.json", on_device(X), on_device(W)

    def entries_reported(mode):
        enable(mode=mode, tuning_file=path)
        first = len(report())
        for n in range(1, 30):
            assert_matches(x @ w[:, :n], X @ W[:, :n])
            x.int() @ w[:, :n].int()
        return len(report()) - first

    assert entries_reported("record") <= 6 and len(TuningFile(path).entries()) == 2
    assert entries_reported("tune") <= 8 and len(TuningFile(path).entries()) == 4
    assert entries_reported("strict") <= 8


@pytest.mark.simulator
@pytest.mark.usefixtures("tuning")
def test_a_bucket_that_ran_out_of_memory_is_tried_again_only_when_there_is_more():
    x, w = on_device(seeded(64, 48)), on_device(W)
    torch.npu.empty_cache()
    limit = control.counters(0).allocated_bytes + (64 << 20)
    with control.faults(memory_bytes=limit), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        retries = torch.npu.memory_stats()["num_alloc_retries"]
        for rows in range(33, 40):
            x[:rows] @ w
    assert ["out of memory" in str(each.message) for each in caught] == [True]
    assert torch.npu.memory_stats()["num_alloc_retries"] == retries
    x @ w
    assert (report()[-1].backend, report()[-1].source) == ("catlass", "measured")


def test_a_file_that_is_being_copied_over_stops_no_call(tmp_path):
    enable(mode="tune", tuning_file=(path := tmp_path / "tuning.json"))
    run_and_check(torch.mm, X, W)
    enable(mode="strict")
    path.write_text(path.read_text()[:200])
    with pytest.warns(UserWarning, match="stay in use"):
        run_and_check(torch.mm, X, W).assert_ran_catlass()


@pytest.mark.parametrize("change", [{"chip": "Ascend310"}, {"l2": "warm"}, {}], ids=str)
@pytest.mark.filterwarnings("ignore:.*is not on offer")
def test_a_worse_entry_for_the_very_m_does_not_hide_the_buckets(tmp_path, change):
    enable(mode="tune", tuning_file=(path := tmp_path / "tuning.json"))
    run_and_check(torch.mm, X, W)
    file = json.loads(path.read_text())
    other = json.loads(json.dumps(file["tuned"][0]))
    other["valid_for"] |= change
    other["entries"][0]["problem"]["m"] = len(X)
    if not change:
        other["entries"][0]["outcome"]["kernel"] = "of_a_template_that_is_gone"
    path.write_text(json.dumps(file | {"tuned": [*file["tuned"], other]}))
    enable(mode="strict")
    run = run_and_check(torch.mm, X, W)
    assert (run.results[-1].m, count_of("catlass", run.launched)) == (64, 1)


def in_a_thread(function):
    outcome = []

    def run():
        with torch.npu.stream(stream):
            outcome.append(function())

    stream, thread = torch.npu.Stream(), threading.Thread(target=run)
    thread.start(), thread.join()
    stream.synchronize()
    return outcome[0]


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_tuning_goes_on_beside_another_threads_capture(mode):
    x, w, graph = on_device(X), on_device(W), torch.npu.NPUGraph()
    with torch.npu.graph(graph, capture_error_mode=mode):
        doubled = x + x
        product = in_a_thread(lambda: x @ w)
    graph.replay()
    assert_matches((product, doubled), (X @ W, X + X))
    assert (report()[-1].backend, report()[-1].source) == ("catlass", "measured")


@pytest.mark.simulator
@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("compiles", [False, True][: 1 + CAN_COMPILE])
def test_tuning_does_not_wait_for_a_stream_that_waits_for_it(compiles):
    x, w, graph = on_device(X), on_device(W), torch.npu.NPUGraph()
    event, side = torch.npu.ExternalEvent(), torch.npu.Stream()
    options = {**ONLY_CATLASS, "fx_graph_cache": False}
    multiply = torch.compile(lambda x, w: x @ w, options=options) if compiles else torch.mm
    if compiles:  # A process's first compile copies Inductor's own constants.
        torch.compile(torch.neg)(x)
    with torch.npu.graph(graph):
        event.wait(torch.npu.current_stream())
        event.reset(torch.npu.current_stream())
        x + 1
    graph.replay()
    with torch.npu.stream(side):
        try:
            product = multiply(x, w)
        finally:
            event.record(side)
    torch.npu.synchronize()
    assert_matches(product, X @ W)
    assert (report()[-1].backend, report()[-1].source) == ("catlass", "measured")


def test_a_thread_that_outlives_the_main_one_can_tune_and_store(tmp_path):
    script = """
        import threading, torch, torch_npu_inductor
        def serve():
            threading.main_thread().join()
            x = torch.ones(8, 24, dtype=torch.float16, device="npu")
            print((x @ x.T)[0, 0].item(), torch_npu_inductor.report()[-1].backend)
        torch_npu_inductor.enable(eager=True, max_candidates=1)
        threading.Thread(target=serve).start()"""
    path, only_ours = (
        tmp_path / "tuning.json",
        {"TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "CATLASS"},
    )
    done = run_python(script, NPU_INDUCTOR_TUNING_FILE=path, **only_ours)
    assert done.stdout.split() == ["24.0", "catlass"], done.stderr
    assert len(TuningFile(path).entries()) == 1


@needs_compile
@pytest.mark.usefixtures("tuning")
def test_a_cold_compile_leaves_the_peak_of_memory_as_it_was():
    enable(eager=False)
    x, w = on_device(X), on_device(W)
    torch.npu.reset_peak_memory_stats()
    peak = torch.npu.max_memory_allocated()
    torch.compile(lambda x, w: x @ w, options={**ONLY_CATLASS, "fx_graph_cache": False})(x, w)
    assert (report()[-1].backend, report()[-1].source) == ("catlass", "measured")
    assert torch.npu.max_memory_allocated() < peak + (2 << 20)


def test_a_server_records_every_smaller_bucket_with_its_largest_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_npu_inductor.eager.tunes_smaller_buckets", True)
    enable(mode="record", tuning_file=tmp_path / "tuning.json")
    x, w = (torch.ones(rows, 32).half().npu() for rows in (120, 48))
    x @ w.T
    recorded = TuningFile(tmp_path / "tuning.json").entries()
    assert sorted(each.problem.m for each in recorded) == [16, 64, 96, 128]
    reported = len(report())
    for rows in (1, 70):
        x[:rows] @ w.T
    assert len(report()) == reported
