import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, compile_and_check, count_of, launches, seeded
from on_a_card import IS_CARD
from torch._inductor.autotune_process import TritonBenchmarkRequest
from torch._inductor.graph import GraphLowering

import torch_npu_inductor


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_operator_runs_on_catlass(dtype):
    def three(bias, a, b, batch):
        return torch.bmm(batch, torch.addmm(bias, a, b).mm(b.T).view(3, 11, 65))

    shapes = (17,), (33, 65), (65, 17), (3, 5, 11)
    run = compile_and_check(three, *(seeded(*shape, dtype=dtype) for shape in shapes))
    run.assert_ran_catlass(matmuls=3)
    assert [(r.op, r.batch, r.m, r.n, r.k) for r in run.results] == [
        ("addmm", 1, 33, 17, 65),
        ("mm", 1, 33, 65, 17),
        ("bmm", 3, 5, 65, 11),
    ]
    assert {(r.dtype, r.simulated) for r in run.results} == {(str(dtype)[6:], not IS_CARD)}


VIEWS = {
    "NT": lambda x, w: x @ w.T,
    "TN": lambda x, w: x.T @ w,
    "TT": lambda x, w: x.T @ w.T,
    "padded rows": lambda x, w: x[:, 3:67] @ w[:64],
    "offset": lambda x, w: x[1:] @ w,
    "no unit stride": lambda x, w: x[::2, ::2] @ w[:40],
    "aliased": lambda x, w: x @ x,
    "aliased transposed": lambda x, w: x @ x.T,
    "slice of a cat": lambda x, w: torch.cat([x @ w, x], dim=1),
    "expanded batch": lambda x, w: torch.bmm(x.view(4, 20, 80), w.expand(4, 80, 80)),
    "permuted batch": lambda x, w: torch.bmm(x.view(20, 4, 80).permute(1, 0, 2), w.view(4, 80, 20)),
}


@pytest.mark.parametrize("function", VIEWS.values(), ids=VIEWS)
def test_views_of_operands(function):
    compile_and_check(function, seeded(80, 80), seeded(80, 80, seed=1)).assert_ran_catlass()


@pytest.mark.parametrize("m, n", [(1, 48), (48, 1)])
def test_a_single_row_or_column_stays_a_matmul_under_max_autotune(m, n):
    def both(a, b):
        return torch.bmm(a[None], b[None])[0] + a @ b

    options = {**ONLY_CATLASS, "coordinate_descent_tuning": True}
    compile_and_check(both, seeded(m, 64), seeded(64, n), options=options).assert_ran_catlass(2)


def test_backward_matmuls_are_tuned_and_reported():
    x, weight = seeded(24, 40), seeded(32, 40).requires_grad_()
    on_npu = weight.detach().to("npu").requires_grad_()
    torch._dynamo.reset()
    first = len(torch_npu_inductor.report())
    compiled = torch.compile(lambda x, w: x @ w.T, options=ONLY_CATLASS)
    compiled(x.to("npu"), on_npu).backward(seeded(24, 32).to("npu"))
    (x @ weight.T).backward(seeded(24, 32))
    assert_matches(on_npu.grad, weight.grad)
    results = torch_npu_inductor.report()[first:]
    assert [(r.backend, r.k) for r in results] == [("catlass", 40), ("catlass", 24)]


def test_matmuls_in_the_branches_of_a_cond():
    def branch(flag, a, b):
        return torch.cond(flag, lambda a, b: a @ b, lambda a, b: a[:, :16] @ b[:16], (a, b))

    run = compile_and_check(branch, torch.tensor(False), seeded(24, 32), seeded(32, 32))
    assert [result.backend for result in run.results] == ["catlass", "catlass"]
    (taken,) = (result for result in run.results if result.k == 16)
    assert count_of(taken.kernel, run.launched) == 1


@pytest.mark.simulator
def test_by_default_catlass_competes_with_aten_and_the_fastest_wins(capfd):
    torch_npu_inductor.enable(verbose=True)
    run = compile_and_check(
        torch.mm, seeded(96, 72), seeded(72, 56), options={"max_autotune": True}
    )
    (result,) = run.results
    assert [c.backend for c in result.candidates] == ["aten", "catlass", "catlass"]
    assert all(c.rejected is None and c.launches > 0 for c in result.candidates)
    assert result.time_us == pytest.approx(min(c.time_us for c in result.candidates), rel=0.005)
    assert bool(count_of("catlass", run.launched)) == (result.backend == "catlass")

    log = capfd.readouterr().err
    assert "AUTOTUNE mm(96x72, 72x56)" in log
    for candidate in result.candidates:
        assert re.search(rf"  {re.escape(candidate.kernel)} [\d.]+ ms [\d.]+% simulated", log)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"max_autotune": False}, "max-autotune is off"),
        ({"max_autotune": True, "max_autotune_gemm_backends": "ATen"}, "not among the backends"),
        ({**ONLY_CATLASS, "deterministic": True}, "deterministic mode"),
    ],
)
def test_switches_that_keep_a_matmul_on_aten(options, reason):
    run = compile_and_check(torch.mm, seeded(24, 32), seeded(32, 16), options=options)
    run.assert_ran_aten(reason)


@pytest.mark.parametrize("profiling", [False, True])
def test_max_autotune_gemm_alone_tunes_also_when_profiling_is_asked_for(profiling):
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "catlass"}
    options["profile_bandwidth_with_do_bench_using_profiling"] = profiling
    compile_and_check(
        torch.mm, seeded(24, 32), seeded(32, 16), options=options
    ).assert_ran_catlass()


def test_torch_npu_s_catlass_switches(monkeypatch):
    from torch_npu._inductor.config import catlass

    a, b = seeded(24, 320), seeded(320, 160)
    monkeypatch.setattr(catlass, "catlass_max_profiling_configs", 1)
    assert len(compile_and_check(torch.mm, a, b).results[0].candidates) == 2
    monkeypatch.setattr(catlass, "catlass_enabled_ops", "addmm, BMM")
    compile_and_check(torch.mm, a, b).assert_ran_aten("TORCHINDUCTOR_CATLASS_ENABLED_OPS")


@pytest.mark.parametrize(
    "a, b, reason",
    [
        (
            torch.ones(8, 16, dtype=torch.complex64),
            torch.ones(16, 8, dtype=torch.complex64),
            "complex64",
        ),
        (torch.ones(8, 16, dtype=torch.int32), torch.ones(16, 8, dtype=torch.int32), "for int32"),
        (seeded(8, 16, dtype=torch.float64), seeded(16, 8, dtype=torch.float64), "for float64"),
        (seeded(8, 0), seeded(0, 8), "sizes is 0"),
    ],
)
def test_what_no_kernel_computes_falls_back_with_its_reason(a, b, reason):
    compile_and_check(torch.mm, a, b).assert_ran_aten(reason)


def test_operands_refused_at_run_time_go_to_aten():
    import torch_npu

    a, b = seeded(32, 48), seeded(48, 64)
    run = compile_and_check(torch.mm, a, b)
    run.assert_ran_catlass()
    torch.npu.config.allow_internal_format = True
    fractal, before = torch_npu.npu_format_cast(a.to("npu"), 29), launches()
    torch.npu.config.allow_internal_format = False
    with pytest.warns(UserWarning, match="refuses"):
        assert_matches(run.function(fractal, b.to("npu")), a @ b)
    run.launched = launches() - before
    run.assert_ran_aten("format")


def test_without_headers_the_model_compiles_on_aten_with_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_NPU_CATLASS_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="Matmuls stay on ATen"):
        run = compile_and_check(torch.mm, seeded(24, 32), seeded(32, 16))
    run.assert_ran_aten("TORCHINDUCTOR_NPU_CATLASS_DIR")


def test_torch_npu_s_other_backends_keep_their_matmuls(monkeypatch):
    # Those backends need compilers that only CANN has, so only their name is put in place.
    from torch_npu_inductor.inductor import switches

    monkeypatch.setattr(
        switches, "os", SimpleNamespace(environ={"TORCHINDUCTOR_NPU_BACKEND": "dvm"})
    )
    options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN", "fx_graph_cache": False}
    run = compile_and_check(torch.mm, seeded(24, 32), seeded(32, 16), options=options)
    run.assert_ran_aten("dvm backend")


def test_cpp_wrapper_gets_aten_s_matmul_with_the_reason(monkeypatch):
    class Generated(Exception):
        """Building the C++ needs CANN."""

    def stop(graph):
        raise Generated(graph.codegen()[0].value)

    monkeypatch.setattr(GraphLowering, "compile_to_module", stop)
    torch._dynamo.reset()
    compiled = torch.compile(torch.mm, options={**ONLY_CATLASS, "cpp_wrapper": True})
    with pytest.raises(Exception, match=r"(?s)Generated.*aoti_torch_npu_mm_out"):
        compiled(seeded(24, 32).to("npu"), seeded(32, 16).to("npu"))
    assert "not cpp_wrapper" in torch_npu_inductor.report()[-1].reason


def test_aot_inductor_gets_aten_s_matmul_with_the_reason(monkeypatch):
    def stop(graph, wrapper_code, *args, **kwargs):
        raise RuntimeError(wrapper_code)  # Building it needs CANN.

    monkeypatch.setattr("torch._inductor.codecache.AotCodeCompiler.compile", stop)
    linear = torch.nn.Linear(32, 16, bias=False).half().to("npu")
    program = torch.export.export(linear, (seeded(24, 32).to("npu"),))
    with pytest.raises(Exception, match="aoti_torch_npu_mm_out"):
        torch._inductor.aoti_compile_and_package(program, inductor_configs=dict(ONLY_CATLASS))
    result = torch_npu_inductor.report()[-1]
    assert (result.m, result.n, result.backend) == (24, 16, "aten")
    assert "AOTInductor" in result.reason


@pytest.mark.parametrize(
    "op, shapes",
    [
        ("mm", [(64, 32), (32, 32)]),
        ("addmm", [(32,), (64, 32), (32, 32)]),
        ("bmm", [(2, 64, 32), (2, 32, 32)]),
    ],
)
def test_triton_templates_join_the_race_where_the_device_offers_them(op, shapes, monkeypatch):
    from torch_npu._inductor.kernel import mm

    # As on a card. The simulator has no clock for them, so they stand down before the race.
    monkeypatch.setattr(mm, "use_triton_template", lambda layout: True)
    monkeypatch.setattr(TritonBenchmarkRequest, "precompile", Mock(side_effect=RuntimeError("L1")))
    options = {**ONLY_CATLASS, "max_autotune_gemm_backends": "CATLASS,TRITON"}
    run = compile_and_check(getattr(torch, op), *(seeded(*s) for s in shapes), options=options)
    run.assert_ran_catlass()
    triton = {c.rejected for c in run.results[0].candidates if c.backend == "triton"}
    assert triton == {"it did not compile: L1"}
