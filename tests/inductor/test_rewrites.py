"""What we hold back of Inductor's own rewrites is raced, and used where it is faster."""

import pytest
import torch
from compiling import compile_and_check, count_of, seeded

from torch_npu_inductor.tuning.measure.bench import LocalBench

AS_MAX_AUTOTUNE = {"max_autotune": True, "coordinate_descent_tuning": True}


@pytest.fixture
def slow_down(monkeypatch):
    def patch(is_slow):
        def sample(bench, choice):
            return real(bench, choice) * (100 if is_slow(bench._trial.problem, choice) else 1)

        monkeypatch.setattr(LocalBench, "sample", sample)

    real = LocalBench.sample
    monkeypatch.setattr("torch_npu_inductor.tuning.switches.cache_folder", lambda: None)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield patch


@pytest.mark.parametrize("shapes", [((1, 64), (64, 48)), ((3, 40, 64), (3, 64, 1))])
@pytest.mark.parametrize("winner", ["triton", "catlass"])
def test_a_single_row_or_column_races_its_sum(slow_down, winner, shapes):
    slow_down(lambda _, choice: choice.backend != winner)
    inputs = (seeded(*shape) for shape in shapes)
    run = compile_and_check(lambda a, b: ((a * 2) @ b).sin(), *inputs, options=AS_MAX_AUTOTUNE)
    (result,) = run.results
    assert result.backend == winner
    assert {c.backend for c in result.candidates if c.time_us} == {"aten", "catlass", "triton"}
    assert count_of("catlass", run.launched) == (winner == "catlass")
    assert sum(run.launched.values()) == (3 if winner == "catlass" else 1)


@pytest.mark.parametrize("winner", ["triton", "catlass"])
def test_a_single_row_with_a_bias_races_its_sum(slow_down, winner):
    slow_down(lambda _, choice: choice.backend != winner)
    inputs = (seeded(*shape, dtype=torch.float32) for shape in ((48,), (1, 64), (64, 48)))
    run = compile_and_check(
        lambda c, a, b: torch.addmm(c, a * 2, b, beta=0.5, alpha=2).sin(),
        *inputs,
        options=AS_MAX_AUTOTUNE,
    )
    (result,) = run.results
    assert result.backend == winner
    assert count_of("catlass", run.launched) == (winner == "catlass")
    assert sum(run.launched.values()) == (3 if winner == "catlass" else 1)


@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("winner", ["mm", "addmm"])
def test_a_bias_that_the_next_kernel_could_add_races_the_bare_product(slow_down, winner, beta):
    slow_down(lambda problem, choice: problem.op != winner or choice.backend == "aten")
    c, a, b = (seeded(*shape, dtype=torch.float32) for shape in ((24, 40), (24, 32), (32, 40)))
    c[0, 0] = torch.nan
    run = compile_and_check(
        lambda c, a, b: torch.addmm(c, a, b, beta=beta, alpha=2).sin(),
        c,
        a,
        b,
        options=AS_MAX_AUTOTUNE,
    )
    run.assert_ran_catlass()
    assert run.results[0].op == winner
    assert sum(run.launched.values()) == 2


@pytest.mark.parametrize(
    "op, shapes",
    [
        ("mm", [(64, 32), (32, 32)]),
        ("addmm", [(32,), (64, 32), (32, 32)]),
        # Its bmm templates use built-ins of triton-ascend that the simulator refuses.
    ],
)
def test_a_triton_template_is_compiled_verified_and_run_if_it_wins(
    slow_down, monkeypatch, op, shapes
):
    from torch_npu._inductor.kernel import mm

    monkeypatch.setattr(mm, "use_triton_template", lambda layout: True)  # As on a card.
    slow_down(lambda _, choice: choice.backend != "triton")
    inputs, options = (seeded(*shape) for shape in shapes), {"max_autotune": True}
    run = compile_and_check(lambda *x: getattr(torch, op)(*x).relu(), *inputs, options=options)
    (result,) = run.results
    assert result.backend == "triton"
    assert all(c.time_us and not c.rejected for c in result.candidates)
    assert count_of("triton_tem", run.launched) == 1
    assert not count_of("catlass", run.launched) and not count_of("aten::", run.launched)
