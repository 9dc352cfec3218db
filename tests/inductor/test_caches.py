import dataclasses
import json

import pytest
import torch
from compiling import compile_and_check, run_python, seeded
from torch._dynamo.utils import counters
from torch._inductor import config

import catlass_templates
import torch_npu_inductor
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.simulator import control, runtime
from torch_npu_inductor.simulator.clock import matmul_model
from torch_npu_inductor.tuning import identity, switches


def twice(x, w):
    return x @ w @ w


def test_equal_problems_are_measured_once():
    run = compile_and_check(twice, seeded(21, 48), seeded(48, 48))
    run.assert_ran_catlass(matmuls=2)
    assert [result.source for result in run.results] == ["measured", "cached"]


@pytest.mark.thorough
def test_a_second_run_anywhere_compiles_and_measures_nothing_and_reports_all(tmp_path):
    script = """
        import json, os, pathlib, sys
        import torch, torch_npu_inductor
        from torch._dynamo.utils import counters
        from compiling import ONLY_CATLASS, count_of, launches
        from torch_npu_inductor.simulator import ascendc

        ascendc.load()  # It stands for the device, which is there before any model.
        compiler_calls = []
        def watch(event, args):
            if event == "subprocess.Popen" and "++" in str(args[1]):
                compiler_calls.append(args[1])
        sys.addaudithook(watch)

        torch_npu_inductor.enable(max_candidates=2)
        if "LOAD" in os.environ:
            torch.compiler.load_cache_artifacts(pathlib.Path(os.environ["LOAD"]).read_bytes())
        x, w = torch.ones(8, 32).half().to("npu"), torch.ones(32, 32).half().to("npu")
        mixed = torch.compile(lambda x, w: (x @ w).double() @ w.double(), options=ONLY_CATLASS)
        assert mixed(x, w).cpu().eq(1024).all()
        if "SAVE" in os.environ:
            pathlib.Path(os.environ["SAVE"]).write_bytes(torch.compiler.save_cache_artifacts()[0])
        print(json.dumps({
            "report": [result.to_dict() for result in torch_npu_inductor.report()],
            "compiler calls": len(compiler_calls),
            "launches": count_of("catlass", launches()),
            "graph hits": counters["inductor"]["fxgraph_cache_hit"],
        }))
    """

    def run(cache, **environment):
        done = run_python(script, TORCHINDUCTOR_CACHE_DIR=tmp_path / cache, **environment)
        return json.loads(done.stdout)

    first = run("first", SAVE=tmp_path / "artifacts")
    assert first["compiler calls"] > 0 and first["launches"] > 1
    assert [(r["backend"], r["source"]) for r in first["report"]] == [
        ("catlass", "measured"),
        ("aten", "untuned"),
    ]
    (tmp_path / "first").rename(tmp_path / "moved")
    for later in run("moved"), run("empty", LOAD=tmp_path / "artifacts"):
        assert later == {
            "report": [{**first["report"][0], "source": "cached"}, first["report"][1]],
            "compiler calls": 0,
            "launches": 1,
            "graph hits": 1,
        }


def graph_cache_hits(*inputs):
    before = counters["inductor"]["fxgraph_cache_hit"]
    run = compile_and_check(torch.mm, *inputs)
    run.assert_ran_catlass()
    return counters["inductor"]["fxgraph_cache_hit"] - before, run.results[0].source


def test_settings_and_hf32_are_part_of_both_cache_keys(monkeypatch):
    a, b = torch.ones(22, 48), torch.ones(48, 40)
    assert graph_cache_hits(a, b) == (0, "measured")
    assert graph_cache_hits(a, b) == (1, "cached")
    torch_npu_inductor.enable(warm_l2=True)
    assert graph_cache_hits(a, b) == (0, "measured")
    torch.npu.matmul.allow_hf32 = True
    try:
        assert graph_cache_hits(a, b) == (0, "measured")
    finally:
        torch.npu.matmul.allow_hf32 = False


@dataclasses.dataclass
class Idle(catlass_templates.Template):
    name: str = "idle"
    revision: int = 1

    def configs(self, problem, chip):
        return []


@pytest.mark.simulator
@pytest.mark.parametrize("change", ["chip", "simulator", "version", "template", "strides", "mode"])
def test_nothing_cached_is_reused_after_a_change_of(change, monkeypatch, request):
    a, b = seeded(29, 48), seeded(48, 48)
    catlass_templates.register(Idle(revision=1))
    request.addfinalizer(lambda: catlass_templates.unregister("idle"))
    graph_cache_hits(a, b)
    assert graph_cache_hits(a, b) == (1, "cached")
    if change == "chip":
        monkeypatch.setattr(DeviceManager, "name", "Ascend910B2")
    elif change == "simulator":
        monkeypatch.setattr(DeviceManager, "simulated", False)
    elif change == "version":
        monkeypatch.setattr(identity, "_libraries", lambda: {"torch": "2.13.1"})
    elif change == "template":
        catlass_templates.register(Idle(revision=2))
    elif change == "mode":
        torch_npu_inductor.enable(mode="predict")
    else:
        b = b.T
    assert graph_cache_hits(a, b) == (0, "predicted" if change == "mode" else "measured")


@pytest.mark.simulator
def test_nothing_cached_is_reused_after_a_refit_of_aten_s_times(monkeypatch):
    a, b = seeded(27, 48), seeded(48, 48)
    graph_cache_hits(a, b)
    assert graph_cache_hits(a, b) == (1, "cached")
    refit = dataclasses.replace(matmul_model.built_in(runtime.chip()), latency_ns=4000)
    monkeypatch.setattr(matmul_model, "coefficients", lambda chip: refit)
    assert graph_cache_hits(a, b) == (0, "measured")


@pytest.mark.simulator
def test_a_truncated_kernel_is_built_again():
    # Not a kernel that any process has loaded: truncating that would kill it.
    source = catlass_templates.KernelSource("truncated", "int never_loaded;")
    chip = catlass_templates.chip_named("Ascend910B1")
    path = toolchain.build(source, chip)
    whole = path.read_bytes()
    path.write_bytes(whole[:5000])
    assert toolchain.kept_binary(path.parent.name) is None
    assert len(toolchain.build(source, chip).read_bytes()) == len(whole)


def test_another_graph_reuses_the_winner_unless_caches_are_off():
    a, b = seeded(23, 48), seeded(48, 40)
    compile_and_check(torch.mm, a, b)
    assert compile_and_check(lambda a, b: (a @ b).T, a, b).results[0].source == "cached"
    with config.patch(force_disable_caches=True):
        assert compile_and_check(torch.mm, a, b).results[0].source == "measured"


def test_a_truncated_winner_is_tuned_again_with_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(switches, "cache_folder", lambda: tmp_path)
    a, b = seeded(25, 48), seeded(48, 40)
    compile_and_check(torch.mm, a, b)
    (path,) = tmp_path.glob("*.json")
    path.write_text(path.read_text()[:40])
    with pytest.warns(UserWarning, match="damaged"):
        run = compile_and_check(lambda a, b: (a @ b).T, a, b)
    run.assert_ran_catlass()
    assert run.results[0].source == "measured"


def test_out_of_memory_uses_aten_returns_the_memory_and_is_not_cached():
    a, b = seeded(26, 48), seeded(48, 40)
    torch.npu.empty_cache()
    in_use = control.counters(0).allocated_bytes
    with (
        control.faults(memory_bytes=in_use + (64 << 20)),
        pytest.warns(UserWarning, match="out of memory"),
    ):
        compile_and_check(torch.mm, a, b).assert_ran_aten("out of memory")
    torch.npu.empty_cache()
    assert control.counters(0).allocated_bytes == in_use
    assert graph_cache_hits(a, b) == (0, "measured")
