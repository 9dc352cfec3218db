"""A region is one FX graph, which each of its parents lowers again."""

import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, compile_and_check, count_of, seeded
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan, while_loop
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("fusion_pays")


@torch.compiler.nested_compile_region
def layer(x, w):
    return functional.gelu(x @ w)


@torch.compiler.nested_compile_region
def block(x, w):
    return layer(x, w).sin()


def twice_in_a_loop(x, w):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, layer(x, w)), (start, x))[1]


PARENTS = {
    "cond": lambda x, w: torch.cond(x.sum() > -1e4, layer, lambda x, w: layer(-x, w), (x, w)),
    "while_loop": twice_in_a_loop,
    "another region": block,
    "checkpoint": lambda x, w: checkpoint(layer, -x, w, use_reentrant=False),
    "map": lambda x, w: map_over(lambda x: layer(x, w), torch.stack([x, -x])),
    "scan": lambda x, w: scan(lambda c, v: (layer(c, w), v.clone()), x, torch.stack([x, x]))[0],
}


@pytest.mark.thorough
@pytest.mark.parametrize("parent", PARENTS.values(), ids=PARENTS)
def test_a_region_keeps_its_epilogue_at_top_level_and_under(parent):
    def model(x, w):
        return layer(x, w), parent(x, w)

    with torch.no_grad():
        run = compile_and_check(model, seeded(40, 40), seeded(40, 40, seed=1) / 4, fullgraph=True)
    assert run.results
    assert {(result.backend, result.epilogue) for result in run.results} == {("catlass", ("gelu",))}
    assert count_of("_fused", run.launched) >= 2


def test_a_graph_is_left_as_it_was_and_can_be_lowered_again():
    from torch._inductor.compile_fx import compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w = seeded(40, 40), seeded(40, 40, seed=1)
    mode = torch._subclasses.FakeTensorMode(
        shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()
    )
    fakes = [mode.from_tensor(each.to("npu"), static_shapes=True) for each in (x, w)]
    with mode:
        graph = make_fx(lambda x, w: (functional.gelu(x.mm(w)),))(*fakes)
    compile_and_check(lambda x, w: functional.gelu(x @ w), x, w)  # It loads torch_npu's backend.
    for _ in range(2):
        with torch._inductor.config.patch(**ONLY_CATLASS, fx_graph_cache=False):
            compiled = compile_fx_inner(graph, fakes)
        assert "_fused" in compiled.source_code
        assert_matches(compiled([x.to("npu"), w.to("npu")])[0], functional.gelu(x @ w))
        assert torch.ops.aten.gelu.default in [node.target for node in graph.graph.nodes]
