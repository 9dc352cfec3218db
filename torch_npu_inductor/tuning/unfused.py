"""A fused kernel's rival: a matmul, then its epilogue as Inductor would compile it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates import Problem
from catlass_templates.epilogue_tree import Node
from catlass_templates.families.fused import unfused
from torch_npu_inductor.tuning import epilogues
from torch_npu_inductor.tuning.entrants import Entrant, Launch
from torch_npu_inductor.tuning.operands import Tensors, torch_dtype
from torch_npu_inductor.tuning.outcome import epilogue_names

_THEN = ", then "
_PLAINLY = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "distributed_max_autotune_gemm": False,
}


def pair_name(matmul: str, problem: Problem) -> str:
    return f"{matmul}{_THEN}{' '.join(epilogue_names(problem))}"


def is_pair(name: str) -> bool:
    return _THEN in name


@dataclass(unsafe_hash=True)
class UnfusedPair(Entrant):
    matmul: Entrant
    problem: Problem
    is_trusted = True

    def __post_init__(self) -> None:
        self.name = pair_name(self.matmul.name, self.problem)
        self.backend = self.matmul.backend

    def build(self) -> None:
        self.matmul.build()

    @contextlib.contextmanager
    def bind(self, problem: Problem, tensors: Tensors) -> Iterator[Launch]:
        product = tensors.out.new_empty(tensors.out.shape, dtype=torch_dtype(problem.dtype))
        layouts = tuple((x.shape, x.stride(), x.dtype) for x in (product, *tensors.extras))
        epilogue = _compile(problem.epilogue, layouts, tensors.out.dtype, product.device)
        with self.matmul.bind(unfused(problem), Tensors(product, *tensors[1:4])) as multiply:

            def launch() -> None:
                multiply()
                epilogue([product, *tensors.extras])

            yield launch


@functools.lru_cache(maxsize=1)
def _compile(
    tree: Node, layouts: tuple[Any, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[list[torch.Tensor]], object]:
    """The epilogue alone, for a product and extras of these sizes, strides and dtypes."""
    # These take seconds to import, and most tuning needs none of them.
    from torch._inductor import config
    from torch._inductor.debug import DebugContext
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch_npu.utils._dynamo import register_inductor_npu

    def function(product: torch.Tensor, *extras: torch.Tensor) -> list[torch.Tensor]:
        return [epilogues.as_written(tree, product, extras).to(dtype)]

    register_inductor_npu()
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    # The graph being compiled, if there is one, has a context with a fake mode of its own.
    with torch._guards.tracing(None), V.set_fake_mode(fake_mode), config.patch(_PLAINLY):
        with fake_mode:
            inputs = [
                torch.empty_strided(size, stride, dtype=element, device=device)
                for size, stride, element in layouts
            ]
            module = make_fx(function, select_decomp_table())(*inputs)
        graph = GraphLowering(module, inputs, fake_mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            code = graph.codegen()[0].value
    namespace = torch._inductor.codecache.PyCodeCache.load(code, set_sys_modules=False)
    return namespace.call
