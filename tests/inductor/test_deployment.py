"""Graph capture, saved artifacts, and threads that change the settings."""

import logging
import re
import threading

import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, compile_and_check, count_of, launches, seeded
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu_inductor
from torch_npu_inductor.tuning import identity, stored_winners


def first_met_in_a_capture(m):
    a, b = seeded(m, 32), seeded(32, 48)
    inputs, graph = (a.to("npu"), b.to("npu")), torch.npu.NPUGraph()
    torch._dynamo.reset()
    compiled, before = torch.compile(torch.mm, options=ONLY_CATLASS), launches()
    with torch.npu.graph(graph):
        out = compiled(*inputs)
    graph.replay()
    ran = count_of("catlass", launches() - before)
    assert_matches(out, a @ b)
    return torch_npu_inductor.report()[-1], ran


def test_a_shape_first_met_in_a_capture_is_tuned_later_and_then_runs_in_one(tmp_path, monkeypatch):
    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    # A process's first compile copies Inductor's own constants, which no capture allows.
    compile_and_check(torch.mm, seeded(55, 32), seeded(32, 104))
    result, ran = first_met_in_a_capture(55)
    assert (result.backend, result.source, ran) == ("aten", "untuned", 0)
    assert "captured" in result.reason

    run = compile_and_check(torch.mm, seeded(55, 32), seeded(32, 48))
    run.assert_ran_catlass()
    assert run.results[0].source == "measured"
    # After an upgrade the winner is verified again, which only a worker can do during a capture.
    monkeypatch.setattr(identity, "_libraries", lambda: {"torch": "2.13.5"})
    with pytest.warns(UserWarning, match="verified again"):
        result, ran = first_met_in_a_capture(55)
    assert (result.kernel, ran) == (run.results[0].kernel, 1)


@pytest.mark.parametrize("kind", ["binary", "unpacked"])
def test_a_standalone_artifact_of_a_tuning_run_loads_with_any_file(tmp_path, kind):
    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    a, b = seeded(52 + len(kind), 32), seeded(32, 48)
    inputs, place = [a.to("npu"), b.to("npu")], str(tmp_path / "artifact")
    graph = make_fx(lambda a, b: ((a @ b).relu(),))(*inputs)
    options = {"config_patches": ONLY_CATLASS}
    torch._inductor.standalone_compile(
        graph, inputs, dynamic_shapes="from_example_inputs", options=options
    ).save(path=place, format=kind)
    (tmp_path / "tuning.json").unlink()
    with temporary_cache_dir(str(tmp_path / "empty")):
        loaded = torch._inductor.CompiledArtifact.load(path=place, format=kind)
    before = launches()
    assert_matches(loaded(*inputs)[0], (a @ b).relu())
    assert count_of("catlass", launches() - before) == 1


@pytest.mark.two_devices
def test_a_graph_whose_binary_is_gone_has_the_new_one_verified_in_a_worker(monkeypatch):
    a, b = seeded(44, 32), seeded(32, 48)
    code = compile_and_check(torch.mm, a, b, device="npu:1").code
    (key,) = set(re.findall(r"key='(\w+)'", code))
    verified, verify = [], stored_winners.verify

    def watch(problem, kernel, manager, isolation):
        verified.append((kernel.key, manager.device.index, isolation is not None))
        verify(problem, kernel, manager, isolation)

    monkeypatch.setattr(stored_winners, "verify", watch)
    graph = PyCodeCache.load(code.replace(key, "0" * len(key)))
    assert verified == [(key, 1, True)]
    before = launches("npu:1")
    assert_matches(graph.call([a.to("npu:1"), b.to("npu:1")])[0], a @ b)
    assert count_of("catlass", launches("npu:1") - before) == 1


def test_every_graph_of_a_tuning_run_is_found_in_its_saved_artifacts(tmp_path):
    def model(a, b):
        first = a @ b
        torch._dynamo.graph_break()
        return first @ b.T

    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    inputs = seeded(57, 32), seeded(32, 32)
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        compile_and_check(model, *inputs).assert_ran_catlass(2)
        artifacts, _ = torch.compiler.save_cache_artifacts()
    with temporary_cache_dir(str(tmp_path / "empty")):
        torch.compiler.load_cache_artifacts(artifacts)
        hits = counters["inductor"]["fxgraph_cache_hit"]
        compile_and_check(model, *inputs).assert_ran_catlass(2)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 2


def test_disable_from_another_thread_waits_for_the_compile(caplog):
    other = threading.Thread(target=torch_npu_inductor.disable)

    def disable_meanwhile(record):
        other.start()
        other.join(0.5)
        return False

    a, b, log = (
        seeded(59, 32),
        seeded(32, 32),
        logging.getLogger("torch_npu_inductor.tuning.rounds"),
    )
    caplog.set_level(logging.INFO, log.name)
    log.addFilter(disable_meanwhile)
    torch._dynamo.reset()
    try:
        out = torch.compile(torch.mm, options=ONLY_CATLASS)(a.to("npu"), b.to("npu"))
    finally:
        log.removeFilter(disable_meanwhile)
        other.join()
    assert_matches(out, a @ b)
    torch_npu_inductor.enable(max_candidates=2, dynamic_m=())
    run = compile_and_check(torch.mm, a, b)
    run.assert_ran_catlass()
    assert run.results[0].source == "cached"
