"""Buckets, modes, capture, threads and processes in eager mode."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiling import assert_matches, count_of, launches, run_python, seeded
from eager_mode import CAN_COMPILE, needs_compile, on_device, run_and_check
from torch._inductor import config

from catlass_templates import Problem
from torch_npu_inductor import disable, enable, report, settings
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.tuner import NotTuned, Tuner

X, W = seeded(20, 48), seeded(48, 40)


@pytest.fixture
def tuning():
    with config.patch(autotune_local_cache=False):
        enable(mode="tune")
        yield


@pytest.mark.usefixtures("tuning")
def test_tuning_is_done_once_and_its_own_calls_are_not_seen():
    torch.npu.manual_seed(1)
    state = torch.npu.get_rng_state()
    run = run_and_check(torch.mm, X, W)
    run.assert_ran_catlass()
    assert [(each.m, each.source) for each in run.results] == [(64, "measured")]
    assert run.results[0].aten_time_us > 0
    assert torch.equal(torch.npu.get_rng_state(), state)
    reported, before = len(report()), launches()
    Tuner(settings.current()).tune(Problem.dense(24, 8, 16), "npu")
    assert len(report()) == reported and count_of("aten::mm", launches() - before)


@pytest.mark.simulator
@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("slow, backend", [("catlass", "aten"), ("aten::addmm", "catlass")])
def test_the_faster_one_runs_where_both_may(slow, backend):
    with config.patch(max_autotune_gemm_backends="ATEN,CATLASS"), control.faults(slow=slow):
        for function in torch.addmm, lambda c, a, b: c.clone().addmm_(a, b):
            run = run_and_check(function, seeded(20, 40), X, W)
            assert count_of("catlass", run.launched) == (backend == "catlass")
    assert (report()[-1].backend, report()[-1].source) == (backend, "measured")


@pytest.mark.simulator
def test_a_sum_in_place_is_one_launch():
    c, x, w = (each.npu() for each in (seeded(20, 40), X, W))
    expected = torch.addmm(c.cpu(), X, W, beta=2)
    c.clone().addmm_(x, w, beta=2)
    before = launches()
    assert c.addmm_(x, w, beta=2) is c
    launched = launches() - before
    assert launched.total() == count_of("catlass", launched) == 1
    assert_matches(c, expected)


def test_without_a_compiler_enabling_it_names_the_fix(monkeypatch):
    disable()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"eager mode need.*set CXX"):
        enable(eager=True)
    assert not settings.current().eager


def test_each_bucket_of_m_is_decided_once():
    sizes = [1, 2, 16, 17, 4096, 8192, *random.Random(0).sample(range(1, 8192), 12)]
    x, w, reported = seeded(8192, 16), seeded(16, 16), len(report())
    for m in sizes:
        assert_matches(on_device(x)[:m] @ on_device(w), x[:m] @ w)
    buckets = settings.current().dynamic_m
    expected = {next((size for size in buckets if size >= m), 4096) for m in sizes}
    assert sorted(each.m for each in report()[reported:]) == sorted(expected)
    assert {each.backend for each in report()[reported:]} == {"catlass"}


@pytest.mark.usefixtures("tuning")
def test_a_size_that_keeps_changing_is_not_tuned_without_end(monkeypatch):
    monkeypatch.setattr("torch_npu_inductor.eager.budget.MOST_ALIKE", 2)
    runs = [run_and_check(torch.mm, X, seeded(48, n)) for n in (8, 9, 10)]
    runs[1].assert_ran_catlass()
    runs[2].assert_ran_aten("its n keeps changing")


@pytest.mark.thorough
def test_record_tune_offline_and_replay_strictly_in_another_process(tmp_path):
    path = tmp_path / "tuning.json"
    enable(mode="record", tuning_file=path)
    run_and_check(torch.matmul, X[:1], W).assert_ran_aten("record mode")
    run_python("-m", "torch_npu_inductor", "tune", path, "-o", path, "--candidates", "1")
    script = """
        import sys, torch
        x, w = torch.ones(2, 5, 48).half().npu(), torch.ones(48, 40).half().npu()
        assert (x @ w).cpu().eq(48).all()
        from torch_npu_inductor import report
        print(*[(each.m, each.backend, each.source) for each in report()])"""
    printed = ["(16, 'catlass', 'cached')"]
    if CAN_COMPILE:  # Older releases of torch_npu import Inductor's lowerings themselves.
        printed += ["set()", "catlass catlass"]
        script += """
        print({"torch._inductor.lowering", "torch_npu._inductor"} & set(sys.modules))
        compiled = torch.compile(torch.mm, options={"max_autotune": True})
        assert compiled(x.new_ones(16, 48), w).cpu().eq(48).all()
        print(*[each.backend for each in report()])"""
    done = run_python(
        script,
        NPU_INDUCTOR_EAGER="1",
        NPU_INDUCTOR_MODE="strict",
        NPU_INDUCTOR_TUNING_FILE=str(path),
        TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CATLASS",
    )
    assert done.stdout.splitlines() == printed
    enable(mode="strict")
    with pytest.raises(NotTuned, match="64x40x48"):
        on_device(X) @ on_device(W)


@pytest.mark.usefixtures("tuning")
def test_a_file_that_has_the_very_size_is_followed_and_is_all_that_determinism_allows(tmp_path):
    enable(tuning_file=tmp_path / "tuning.json")
    Tuner(settings.current()).tune(Problem.dense(20, 40, 48), "npu")
    torch.use_deterministic_algorithms(True)
    try:
        run = run_and_check(torch.mm, X, W)
        run_and_check(torch.mm, X[:19], W).assert_ran_aten("deterministic")
    finally:
        torch.use_deterministic_algorithms(False)
    run.assert_ran_catlass()
    assert [(each.m, each.source) for each in run.results] == [(20, "cached")]
    run_and_check(torch.mm, X[:19], W).assert_ran_catlass()


@pytest.mark.usefixtures("tuning")
def test_nothing_is_tuned_in_a_capture_or_remembered_from_it():
    x, w, stream = on_device(X), on_device(W), torch.npu.Stream()

    def replayed():
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph, stream=stream):
            out = x @ w
        before = launches()
        graph.replay()
        launched = launches() - before
        assert_matches(out, X @ W)
        return count_of("catlass", launched)

    reported = len(report())
    assert replayed() == 0
    assert "captured" in report()[-1].reason
    with torch.npu.stream(stream):
        x @ w
    assert (replayed(), replayed()) == (1, 1)
    assert [each.backend for each in report()[reported:]] == ["catlass"]


@pytest.mark.simulator
def test_a_launch_joins_the_task_queue_and_does_not_drain_it(monkeypatch):
    x, w = on_device(X), on_device(W)
    late = torch.zeros_like(x)
    late @ w
    torch.npu.synchronize()
    with control.faults(queue_lag=True):
        for _ in range(20):  # The queue takes two seconds over these.
            torch.neg(x, out=late)
        out = late @ w
        with monkeypatch.context() as patch:
            patch.setattr(control, "_drain_task_queues", lambda: None)
            issued = control.counters().launches
    assert_matches(out, -X @ W)
    assert count_of("catlass", control.counters().launches) == count_of("catlass", issued) + 1


@pytest.mark.usefixtures("tuning")
def test_four_threads_on_their_own_streams():
    start, reported = threading.Barrier(4), len(report())

    def work(seed):
        x = seeded(20, 48, seed=seed)
        with torch.npu.stream(torch.npu.Stream()):
            ours, w = on_device(x), on_device(W)
            start.wait()
            for _ in range(5):
                assert_matches(ours @ w, x @ W)

    before = launches()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    (result,) = report()[reported:]
    assert count_of(result.kernel, launches() - before) >= 20 and result.backend == "catlass"


@pytest.mark.two_devices
def test_operands_on_another_device():
    run_and_check(torch.mm, X, W).assert_ran_catlass()
    run_and_check(torch.mm, X, W, device="npu:1").assert_ran_catlass()
    assert torch.npu.current_device() == 0


def test_allow_hf32_is_followed_when_it_changes():
    x, w = on_device(X.float() * 1.0001), on_device(W.float())
    exact = (x @ w).cpu()
    torch.npu.matmul.allow_hf32 = True
    try:
        assert not torch.equal((x @ w).cpu(), exact)
    finally:
        torch.npu.matmul.allow_hf32 = False
    assert torch.equal((x @ w).cpu(), exact)


@pytest.mark.parametrize(
    "stop", [disable, pytest.param(lambda: enable(eager=False), id="off", marks=needs_compile)]
)
def test_the_vendors_kernels_come_back(stop):
    run_and_check(torch.mm, X, W).assert_ran_catlass()
    stop()
    run = run_and_check(torch.mm, X, W)
    assert run.results == [] and not count_of("catlass", run.launched)
    assert "torch_npu_inductor\n" not in torch._C._dispatch_dump("aten::mm")


@pytest.mark.usefixtures("tuning")
def test_tuning_leaves_the_peak_of_memory_as_it_was():
    x, w = on_device(X), on_device(seeded(48, 24))
    torch.npu.reset_peak_memory_stats()
    torch.empty(8 << 20, dtype=torch.uint8, device="npu")
    peak = torch.npu.max_memory_allocated()
    x @ w
    assert report()[-1].source == "measured"
    assert peak <= torch.npu.max_memory_allocated() < peak + (2 << 20)
