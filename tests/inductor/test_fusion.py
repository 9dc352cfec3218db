import pytest
import torch
from compiling import ONLY_CATLASS, compile_and_check, seeded
from fusion_harness import with_tree
from torch.nn import functional

import torch_npu_inductor
from catlass_templates import MatmulConfig
from catlass_templates.epilogue_tree import Node
from catlass_templates.graph.fusion import Fusion
from torch_npu_inductor.tuning.generated import UnfusedPair
from torch_npu_inductor.tuning.measure.bench import LocalBench

N = 40
pytestmark = pytest.mark.usefixtures("fusion_pays")


def operands(dtype=torch.float16):
    a, b, c = (seeded(N, N, dtype=dtype, seed=seed) for seed in range(3))
    return a, b, c, seeded(N, dtype=dtype), seeded(N, 1, dtype=dtype)


FUSED = {
    "gelu": (lambda a, b, c, row, col: functional.gelu(functional.linear(a, b, row)), ("gelu",)),
    "tanh gelu": (lambda a, b, *_: functional.gelu(a @ b, approximate="tanh"), ("gelu_tanh",)),
    "broadcasts": (lambda a, b, c, row, col: (a @ b) * col + row, ("mul", "add")),
    "a scalar tensor": (lambda a, b, c, *_: (a @ b).tanh() / c[0, 0], ("tanh", "div")),
    "gate": (lambda a, b, c, *_: functional.silu(a @ b) * c, ("silu", "mul")),
    "reuse": (lambda a, b, *_: (y := a @ b) * y.sigmoid(), ("sigmoid", "mul")),
    "clamp": (lambda a, b, *_: (a @ b).clamp(-1, 0.5), ("clamp",)),
    "returned": (lambda a, b, *_: (y := a @ b, y.relu()), ("relu",)),
    "alpha": (lambda a, b, c, *_: torch.sub(c, a @ b, alpha=3), ("sub",)),
    "widened": (lambda a, b, *_: (a @ b).float() * 2, ("cast", "mul")),
    "narrowed": (lambda a, b, *_: (a @ b).relu().to(torch.bfloat16), ("relu", "cast")),
    "view": (lambda a, b, c, *_: (a @ b).view(2, -1, N) + c.view(2, -1, N), ("add",)),
    "batched": (
        lambda a, b, c, row, _: torch.bmm(a.view(2, -1, N), b.expand(2, N, N)).relu() * c[:20],
        ("relu", "mul"),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("function, names", FUSED.values(), ids=FUSED)
def test_fused(function, names):
    run = compile_and_check(function, *operands())
    run.assert_ran_catlass()
    (result,) = run.results
    assert result.epilogue == names
    assert list(run.launched) == [result.kernel]
    pairs = [c.time_us for c in result.candidates if ", then " in c.kernel]
    assert len(pairs) == 2 and result.time_us < min(pairs)


UNFUSED = {
    "a transposed extra": lambda a, b, c, *_: (a @ b) + c.T,
    "a transposed factor": lambda a, b, c, *_: (a @ b) * c.T,
    "a transposed product": lambda a, b, *_: (a @ b).T.relu(),
    "an extra repeated within rows": lambda a, b, c, *_: (a @ b).view(2, -1, N) + c[:20],
    "other rows": lambda a, b, c, *_: (a @ b).view(20, 80) * c.view(20, 80)[0],
    "a product that is broadcast": lambda a, b, c, *_: (a[:1] @ b) * c,
    "two users": lambda a, b, *_: ((y := a @ b).sin(), y.relu()),
    "a reduction": lambda a, b, *_: (a @ b).softmax(-1),
    "an extra made from the product": lambda a, b, *_: (y := a @ b) - y.amax(-1, keepdim=True),
    "a kernel that runs anyway": lambda a, b, *_: (a @ b).relu().sin(),
}


@pytest.mark.parametrize("function", UNFUSED.values(), ids=UNFUSED)
def test_left_unfused(function):
    run = compile_and_check(function, *operands())
    run.assert_ran_catlass()
    assert run.results[0].epilogue == ()


def test_a_rounding_before_a_widening_is_kept():
    def rounded(a, b):
        return (a @ b).relu().to(torch.bfloat16).float()

    a, b = (torch.randint(-9, 9, (N, N), generator=torch.Generator()).half() for _ in range(2))
    options = {**ONLY_CATLASS, "emulate_precision_casts": True}
    run = compile_and_check(rounded, a, b, options=options)
    run.assert_ran_catlass()
    assert run.results[0].epilogue[:2] == ("relu", "cast")


def test_graphs_that_differ_only_in_a_constant():
    for factor in 2.0, 3.0:
        run = compile_and_check(lambda a, b, *_, factor=factor: (a @ b) * factor, *operands())
        assert run.results[0].epilogue == ("mul",)


def test_a_gate_waits_for_the_matmul_that_it_multiplies_by():
    run = compile_and_check(lambda x, w, v, *_: functional.silu(x @ w) * (v @ w), *operands())
    run.assert_ran_catlass(matmuls=2)
    assert [result.epilogue for result in run.results] == [(), ("silu", "mul")]


def test_a_fused_kernel_that_is_slower_than_the_pair_is_not_kept(monkeypatch):
    sample = LocalBench.sample

    def favour_pairs(bench, choice):
        return sample(bench, choice) / (10 if isinstance(choice, UnfusedPair) else 1)

    monkeypatch.setattr(LocalBench, "sample", favour_pairs)
    with torch._inductor.config.patch(force_disable_caches=True):
        run = compile_and_check(lambda a, b, *_: (a @ b).relu(), *operands())
    run.assert_ran_catlass()
    assert run.results[0].epilogue == ()
    assert "did not beat the unfused pair" in run.results[0].candidates[-1].rejected


def test_a_wrong_fused_kernel_is_rejected(monkeypatch):
    source = MatmulConfig.source

    def silu_instead(config, problem, chip):
        if isinstance(problem, Fusion):
            problem = with_tree(problem, Node("silu", problem.stores[0].node.args))
        return source(config, problem, chip)

    monkeypatch.setattr(MatmulConfig, "source", silu_instead)
    with (
        torch._inductor.config.patch(force_disable_caches=True),
        pytest.warns(UserWarning, match="wrong result"),
    ):
        run = compile_and_check(lambda a, b, *_: functional.gelu(a @ b), *operands())
    run.assert_ran_catlass()
    assert run.results[0].epilogue == ()


def test_either_switch_turns_fusion_off(monkeypatch):
    def epilogue():
        return compile_and_check(FUSED["gelu"][0], *operands()).results[0].epilogue

    monkeypatch.setenv("CATLASS_EPILOGUE_FUSION", "0")
    assert epilogue() == ()
    monkeypatch.delenv("CATLASS_EPILOGUE_FUSION")
    assert epilogue() == ("gelu",)
    torch_npu_inductor.enable(fuse_epilogues=False)
    assert epilogue() == ()


@pytest.mark.two_devices
@pytest.mark.thorough
def test_the_pair_is_measured_in_a_worker_too():
    options = {**ONLY_CATLASS, "autotune_in_subproc": True}
    a, b = seeded(43, N), seeded(N, N)
    run = compile_and_check(lambda a, b: (a @ b).relu(), a, b, device="npu:1", options=options)
    run.assert_ran_catlass()
    assert run.results[0].epilogue == ("relu",)
    assert all(candidate.time_us for candidate in run.results[0].candidates)
