import csv
import io
import multiprocessing
import os

import pytest
import torch
from compiling import seeded
from torch._inductor import config

import torch_npu_inductor
from torch_npu_inductor import Comparison, TuningResult, compare, patches, settings
from torch_npu_inductor.comparison import CannotCompare, KernelTime, UntunedMatmul
from torch_npu_inductor.comparison.kernel_details import gaps_us, kernel_times, untuned_matmuls
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.simulator import control


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    torch_npu_inductor.disable()
    torch._dynamo.reset()


def kinds(kernels):
    return {
        kind: sum(x.calls for x in kernels if x.kind == kind) for kind in {x.kind for x in kernels}
    }


@pytest.mark.simulator
def test_a_compiled_step_runs_without_us_and_with_us_and_shows_what_never_reached_us():
    x, weight, outside = (seeded(*shape).npu() for shape in ((32, 64), (64, 48), (48, 16)))
    model = torch.compile(lambda x: torch.nn.functional.gelu(x @ weight), mode="max-autotune")

    def step():
        hidden = model(x)
        return hidden @ outside, hidden @ outside

    torch_npu_inductor.enable(max_candidates=1, fuse_epilogues=False)
    chosen, environment = settings.current(), os.environ["CI"]
    with config.patch(max_autotune_gemm_backends="CATLASS"):
        step()  # Compiled with us, which the baseline must not reuse.
        found = compare(step)
        before = control.counters()
        step()
        afterwards = control.counters() - before

    assert kinds(found.baseline_kernels)["vendor matmul"] == 3
    assert "CATLASS" not in kinds(found.baseline_kernels)
    assert (kinds(found.kernels)["vendor matmul"], kinds(found.kernels)["CATLASS"]) == (2, 1)
    assert [(x.op, x.m, x.n, x.k, x.calls) for x in found.untuned] == [("mm", 32, 16, 48, 2)]
    assert {kernel.name: kernel.calls for kernel in found.kernels} == afterwards.launches
    assert found.tuned_us == pytest.approx(afterwards.busy_us, rel=0.02)
    assert found.simulated and "simulated µs" in str(found)
    assert (settings.current(), os.environ["CI"]) == (chosen, environment)


@pytest.mark.simulator
def test_an_eager_step_takes_the_same_time_and_leaves_us_disabled():
    x = seeded(16, 32).npu()
    found = compare(lambda: torch.addmm(x[0, :16], x, x.t()), steps=1)
    assert found.tuned_us == found.baseline_us > 0
    assert [(x.op, x.m, x.n, x.k, x.calls) for x in found.untuned] == [("addmm", 16, 16, 32, 1)]
    assert not patches.is_enabled()


@pytest.mark.simulator
def test_it_counts_the_launches_gaps_and_memory_that_a_step_saves():
    x = torch.ones(1 << 20, device="npu")
    held = torch.npu.memory_allocated()
    found = compare(lambda: x + 3 if patches.is_enabled() else x + 1 + 1 + 1, steps=2)
    assert (found.baseline_launches, found.launches) == (3, 1)
    assert found.baseline_gaps_us >= 2 and found.gaps_us == 0
    assert round((found.baseline_peak_bytes - found.peak_bytes) / 2**20) == 4
    assert found.peak_bytes <= held + (5 << 20)
    assert f"{found.peak_bytes / 2**20:,.1f}" in str(found).partition("peak memory")[2]


def test_gaps_leave_out_overlaps_and_the_time_between_steps():
    spans = [(1, 0.5, 10), (1, 2, 3), (1, 12.75, 1), (2, 500, 1), (2, 502, 1)]
    rows = [
        {
            "Step Id": step,
            "Start Time(us)": f"1764246877073{start:07.3f}\t",
            "Duration(us)": f"{us}",
        }
        for step, start, us in spans
    ]
    assert gaps_us(rows, steps=2) == (2.25 + 1) / 2


@pytest.mark.parametrize("failing_call", [0, 4, 7])
def test_a_step_that_raises_leaves_the_settings_as_they_were(failing_call):
    x, calls = seeded(4).npu(), iter(range(100))
    torch_npu_inductor.enable(max_candidates=3)
    with pytest.raises(ZeroDivisionError):
        compare(lambda: x * (1 / (next(calls) - failing_call)))
    assert patches.is_enabled() and settings.current().max_candidates == 3


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(BadSetting, match=r"not a Tensor.*lambda"):
        compare(torch.ones(1))
    with pytest.raises(BadSetting, match="steps is 0"):
        compare(print, steps=0)
    with pytest.raises(CannotCompare, match="computes on npu"):
        compare(lambda: torch.ones(4) + 1)


@pytest.mark.simulator
def test_a_graph_that_replays_our_kernels_is_no_baseline():
    x, weight, graph = seeded(32, 64).npu(), seeded(64, 48).npu(), torch.npu.NPUGraph()
    torch_npu_inductor.enable(eager=True, max_candidates=1)
    try:
        with config.patch(max_autotune_gemm_backends="CATLASS"):
            x @ weight
            with torch.npu.graph(graph):
                x @ weight
            with pytest.raises(CannotCompare, match="captured with it"):
                compare(graph.replay)
    finally:
        torch_npu_inductor.enable(eager=False)


FROM_A_CARD = '''\
Name,Type,Duration(us),Input Shapes,Input Formats,Output Shapes,Output Formats
aclnnMatmul_MatMulV3Common_MatMulV3,MatMulV3,30.0,"""64,128;64,32""",ND;ND,"""128,32""",ND
aclnnMatmul_MatMulV3Common_MatMulV3,MatMulV3,10.0,"""8,64;32,64;""",ND;ND;NULL,"""8,32""",ND
Quant,QuantBatchMatmulV3,8.0,"""8,64;3,4,16,32;96""",ND;FRACTAL_NZ;ND,"""8,96""",ND
Experts,GroupedMatmul,6.0,"""40,64;4,64,32;;4""",ND;ND;NULL;ND,"""40,32""",ND
Batch,BatchMatMulV2,4.0,"""3,4,1,16,16;3,64,8""",FRACTAL_NZ;ND,"""3,16,8""",ND
_ZN12npu_inductor6KernelE,_ZN12npu_inductor6KernelE,2.0,N/A,N/A,N/A,N/A
'''


def test_what_the_vendor_won_for_the_fused_head_is_not_called_untuned():
    weight_gradient, *_, ours = csv.DictReader(io.StringIO(FROM_A_CARD))
    won = TuningResult("mm", 3072, 32, 64, 1, "float16", "aten", "aten.mm", False, time_us=9.0)
    assert untuned_matmuls([weight_gradient, ours], 1, [won])
    head = ours | {"Name": "logit_gradients<half>"}
    assert not untuned_matmuls([weight_gradient, head], 1, [won])


def test_a_cards_rows_give_each_matmuls_sizes_and_whether_the_vendor_won_it():
    rows = list(csv.DictReader(io.StringIO(FROM_A_CARD)))

    def result(m, n, k, **fields):
        return TuningResult("mm", m, n, k, 1, "float16", "aten", "aten.mm", False, **fields)

    won_at_any_m = result(512, 32, 64, time_us=9.0, ranges=(result(16, 32, 64, time_us=3.0),))
    assert untuned_matmuls(rows[:2], 1, [won_at_any_m]) == ()
    results = [
        result(8, 32, 64, time_us=9.0),
        result(8, 96, 64, source="untuned", reason="it has an offset"),
    ]
    assert untuned_matmuls(rows, 2, results) == (
        UntunedMatmul("mm", 128, 32, 64, 0.5, 15.0),
        UntunedMatmul("npu_quant_matmul", 8, 96, 64, 0.5, 4.0, "it has an offset"),
        UntunedMatmul("npu_grouped_matmul", 40, 32, 64, 0.5, 3.0),
        UntunedMatmul("bmm", 16, 8, 64, 0.5, 2.0),
    )
    first, *_, last = kernel_times(rows, 2)
    assert (first.calls, first.time_us, last.kind) == (1, 20.0, "CATLASS")


def test_a_long_comparison_prints_a_short_table_and_draws_a_picture(tmp_path):
    def run(name):
        return tuple(KernelTime(f"{name}_{'x' * 80}_{i}", 2, 100.0 - i) for i in range(40))

    untuned = tuple(UntunedMatmul("mm", m, 8, 8, 1, 1.0) for m in range(30))
    found = Comparison(False, run("ours")[1:], run("theirs"), untuned)
    lines = str(found).splitlines()
    assert len(lines) <= 20 and max(map(len, lines)) <= 100
    assert lines[-1] == "The step takes 3.1% less device time: 3,120.0 µs against 3,220.0."
    found.draw(tmp_path / "new" / "step.png")
    assert (tmp_path / "new" / "step.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(BadSetting, match="Cannot draw"):
        found.draw(tmp_path / "step.docx")


@pytest.mark.parametrize("is_daemon", [False, True])
def test_it_works_in_a_daemon_process_and_leaves_the_start_method(is_daemon, monkeypatch, request):
    before = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(before, force=True))
    multiprocessing.set_start_method("spawn", force=True)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", is_daemon)
    x = seeded(8, 8).npu()
    assert compare(lambda: x + x, steps=1).tuned_us > 0
    assert multiprocessing.get_start_method() == "spawn"
    assert multiprocessing.current_process().daemon == is_daemon


def test_a_profile_that_was_not_parsed_is_not_blamed_on_the_step(monkeypatch):
    monkeypatch.setattr(
        "torch_npu_inductor.compat.profiler.NpuProfiler.analyse", lambda *_, **__: 0
    )
    x = seeded(8, 8).npu()
    with pytest.raises(CannotCompare, match="parsed nothing"):
        compare(lambda: x + x, steps=1)
