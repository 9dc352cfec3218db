"""A weight in FRACTAL_NZ is a problem of its own, and no kernel reads it as ND."""

import pytest
import torch
import torch_npu
from compiling import ONLY_CATLASS, assert_matches, count_of, launches, seeded
from quant_grouped_cases import in_fractals
from torch.nn import functional

import torch_npu_inductor
from catlass_templates.problem import Format
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.tuning.store.tuning_file import TuningFile


def compiled(function, options=ONLY_CATLASS):
    torch._dynamo.reset()
    return torch.compile(function, options=options)


READERS = {
    "a product for k = 1": (functional.linear, (16, 1), (48, 1)),
    "a scaled weight": (lambda x, w: x @ (w * 2), (16, 40), (40, 48)),
    "a cast weight": (
        lambda x, w: functional.linear(x.float(), w.float()).half(),
        (8, 40),
        (48, 40),
    ),
    "a slice": (lambda x, w: x @ w[3:27].relu(), (16, 24), (40, 48)),
    "a weight used both ways": (lambda x, w: (x @ w) * w.sum(0), (16, 40), (40, 48)),
    "a single row": (functional.linear, (1, 40), (48, 40)),
}


@pytest.mark.parametrize("function, x, w", READERS.values(), ids=READERS)
def test_generated_kernels_read_it_rightly_whichever_format_they_were_compiled_for(function, x, w):
    x, w = seeded(*x), seeded(*w)
    run = compiled(function, {"max_autotune": True, "coordinate_descent_tuning": True})
    for weight in w.to("npu"), in_fractals(w.to("npu")):
        assert_matches(run(x.to("npu"), weight), function(x, w))
        before = launches()  # Any tuning is over by now.
        run(x.to("npu"), weight)
        assert count_of("triton", launches() - before) >= 1
    assert format_of(weight) is Format.FRACTAL_NZ


def test_without_max_autotune_too():
    w = seeded(40, 48)
    assert_matches(compiled(lambda w: w.T + 1, {})(in_fractals(w.to("npu")).T), w + 1)


def test_views_of_any_rank_and_dtype_when_only_a_later_call_brings_them():
    def step(x, row, number, bits):
        return x * row + number, bits + 1, row.add_(1).sum()

    x, w = seeded(4, 48), seeded(40, 48)
    run = compiled(step, {})
    for cast in torch.clone, in_fractals:
        mine, theirs = ([y[17], z[5, 20], z.view(torch.int16)] for y, z in _twice(w, cast))
        assert_matches(run(x.to("npu"), *mine), step(x, *theirs))
        assert_matches(mine[0], theirs[0])


def _twice(w, cast):
    return [cast(w.to("npu")) for _ in range(2)], [w.clone() for _ in range(2)]


def test_a_frozen_weight_and_what_is_folded_of_it_share_no_cached_graph_with_nd_ones():
    class Table(torch.nn.Module):
        def forward(self, x):
            return x - self.rows[21], x * self.rows.T[:4, :1]

    x, w, table = seeded(4, 48), seeded(40, 48), Table()
    for cast in torch.clone, in_fractals:
        table.rows = torch.nn.Parameter(cast(w.to("npu")))
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            assert_matches(compiled(table, {})(x.to("npu")), (x - w[21], x * w.T[:4, :1]))


def test_a_weight_that_the_graph_updates_stays_in_its_format():
    w, step = seeded(40, 48), seeded(40, 48, seed=1)
    weight = in_fractals(w.to("npu"))
    compiled(lambda w, step: w.add_(step * 0.5).sum())(weight, step.to("npu"))
    assert format_of(weight) is Format.FRACTAL_NZ
    assert_matches(weight, w + step * 0.5)


def test_a_weight_that_the_graph_casts():
    x, w = seeded(16, 40), seeded(40, 48)
    run = compiled(lambda x, w: x @ (torch_npu.npu_format_cast(w, 29) + 1))
    torch.npu.config.allow_internal_format = True
    try:
        assert_matches(run(x.to("npu"), w.to("npu")), x @ (w + 1))
        result, before = torch_npu_inductor.report()[-1], launches()
        run(x.to("npu"), w.to("npu"))
        assert result.backend == "catlass" and count_of(result.kernel, launches() - before) == 1
    finally:
        torch.npu.config.allow_internal_format = False


def test_it_shares_no_winner_times_or_cached_graph_with_an_nd_weight(tmp_path):
    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    x, layer = seeded(20, 72), torch.nn.Linear(72, 56, bias=False).half().requires_grad_(False)
    expected, layer = layer(x), layer.to("npu")
    for cast in torch.clone, in_fractals:
        layer.weight = torch.nn.Parameter(cast(layer.weight.data), requires_grad=False)
        run = compiled(layer)
        run(x.to("npu"))
        result, before = torch_npu_inductor.report()[-1], launches()
        assert_matches(run(x.to("npu")), expected)
        assert (result.backend, result.source) == ("catlass", "measured")
        assert count_of(result.kernel, launches() - before) == 1
    entries = TuningFile(tmp_path / "tuning.json").entries()
    assert {entry.problem.b_format for entry in entries} == set(Format)


def test_a_backward_graph_reads_a_saved_weight_rightly():
    x, w, first = (
        seeded(20, 72).to("npu").requires_grad_(),
        seeded(56, 72),
        len(torch_npu_inductor.report()),
    )
    compiled(functional.linear)(x, in_fractals(w.to("npu"))).backward(seeded(20, 56).to("npu"))
    assert_matches(x.grad, seeded(20, 56) @ w)
    assert [result.backend for result in torch_npu_inductor.report()[first:]] == ["catlass"] * 2
