"""What a compiled matmul's kernel reduces, gates by batch, selects, and adds in place."""

import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, compile_and_check, seeded
from torch.nn import functional

from torch_npu_inductor import report
from torch_npu_inductor.inductor.fusion import Fusions, order

N = 40
pytestmark = pytest.mark.usefixtures("fusion_pays")
slow = pytest.mark.thorough


def operands():
    return [seeded(N, N, seed=seed) for seed in range(3)]


def accumulated(a, b, c):
    c.addmm_(a, b)
    return c


def accumulated_in_float32(a, b, c):
    c += a.T @ b
    return c


FUSED = [
    pytest.param(lambda a, b, _: torch.logsumexp(a @ b, -1), ("logsumexp",), id="logsumexp"),
    pytest.param(
        lambda a, b, _: (a @ b / 2).float().logsumexp(0, True),
        ("div", "cast", "logsumexp"),
        id="of columns",
        marks=slow,
    ),
    pytest.param(lambda a, b, _: (a @ b).relu().amax(-1), ("relu", "amax"), id="rows", marks=slow),
    pytest.param(
        lambda a, b, _: (y := a @ b, y.view(2, -1, N).sum((0, 1))), ("sum",), id="columns"
    ),
    pytest.param(
        lambda a, b, _: functional.leaky_relu(a @ b), ("leaky_relu",), id="select", marks=slow
    ),
    pytest.param(
        lambda a, b, c: c.view(2, -1, N) + c[:2, None] * (a @ b).view(2, -1, N),
        ("mul", "add"),
        id="gate",
    ),
]


@pytest.mark.parametrize("function, names", FUSED)
def test_it_is_one_kernel(function, names):
    run = compile_and_check(function, *operands())
    run.assert_ran_catlass()
    assert run.results[0].epilogue == names and list(run.launched) == [run.results[0].kernel]


@pytest.mark.parametrize(
    "function, dtype",
    [(accumulated, torch.float16), pytest.param(accumulated_in_float32, torch.float32, marks=slow)],
)
def test_a_sum_in_place_makes_no_copy(function, dtype):
    a, b, c = operands()
    run = compile_and_check(function, a, b, c.to(dtype))
    run.assert_ran_catlass()
    assert list(run.launched) == [run.results[0].kernel]


@slow
def test_sizes_may_change_under_a_gate_and_a_reduction():
    def function(x, w, gate):
        return ((x @ w) * gate).sum((0, 1))

    torch._dynamo.reset()
    compiled, w = torch.compile(function, options=ONLY_CATLASS, dynamic=True), seeded(24, N)
    for batch, length in (3, 7), (5, 33):
        operands = seeded(batch, length, 24), w, seeded(batch, 1, N)
        assert_matches(compiled(*(x.npu() for x in operands)), function(*operands))
    assert (report()[-1].backend, report()[-1].epilogue) == ("catlass", ("mul", "sum"))


def test_a_tensor_that_is_still_needed_is_not_written_over():
    def function(a, b, c):
        total = torch.addmm(c, a, b)
        old = c @ b
        c.copy_(total)
        return old, c

    compile_and_check(function, *operands()).assert_ran_catlass(2)


@slow
def test_a_bias_gradient_is_summed_by_the_backward_matmul_that_makes_it():
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(24, N), torch.nn.Linear(N, 56, bias=False)).half()
    x, upstream = seeded(70, 24), seeded(70, 56)
    (expected,) = torch.autograd.grad(model(x), model[0].bias, upstream)
    first = len(report())
    torch.compile(model.npu(), options=ONLY_CATLASS)(x.npu()).backward(upstream.npu())
    assert_matches(model[0].bias.grad, expected)
    assert [(x.backend, x.n) for x in report()[first:] if x.epilogue == ("sum",)] == [
        ("catlass", N)
    ]


def test_matching_looks_at_a_bounded_part_of_the_graph_for_each_matmul(monkeypatch):
    class Surveyed(BaseException):
        pass

    def stop(graph, survey=Fusions.survey):
        survey(graph)
        raise Surveyed

    looks, put_before = [], order.put_before
    monkeypatch.setattr(order, "put_before", lambda *x: looks.append(1) or put_before(*x))
    monkeypatch.setattr(Fusions, "survey", stop)
    heads = torch.compile(lambda x, weights: [x @ (w / w.sum(0)) for w in weights])
    with pytest.raises(Surveyed):
        heads(seeded(8, 8).npu(), [seeded(8, 8).npu() for _ in range(60)])
    assert 60 < len(looks) <= 16 * 60
