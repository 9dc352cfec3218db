"""Inductor's internals, as of torch 2.13. Importing them takes seconds."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import should_bundle_autograd_cache
from torch._functorch._aot_autograd.descriptors import GradAOTOutput
from torch._inductor import config, ir, lowering, pattern_matcher
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel import bmm, mm
from torch._inductor.select_algorithm import AlgorithmSelectorCache, realize_inputs
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

__all__ = [
    "AlgorithmSelectorCache",
    "FakeTensor",
    "FloorDiv",
    "HigherOrderOperator",
    "ModularIndexing",
    "OpOverload",
    "V",
    "convert_shape_to_inductor",
    "counters",
    "ir",
    "lowering",
    "no_dispatch_modes",
    "realize_inputs",
    "tree_leaves",
    "tree_map_only",
]

aten = torch.ops.aten
# Inductor calls these with `out=`, and so can reuse buffers. They take any bias first.
EXTERN_MATMULS = {
    aten.mm.default: mm.aten_mm,
    aten.addmm.default: mm.aten_addmm,
    aten.bmm.default: bmm.aten_bmm,
    aten.baddbmm.default: bmm.aten_baddbmm,
}
TO_COPY = aten._to_copy
UNSAFE_VIEW = aten._unsafe_view.default
NPU_CASTS = (torch.ops.npu.npu_dtype_cast.default, torch.ops.npu._npu_dtype_cast.default)
# Views that only set a flag, each with the operator that computes its values.
LAZY_VIEWS = {
    aten._neg_view.default: aten.neg.default,
    aten._conj.default: aten._conj_physical.default,
}
_PLAINLY = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "distributed_max_autotune_gemm": False,
}


def as_lowering(function: Any) -> Any:
    """Marks a node's target as one that `GraphLowering` calls as it is."""
    function._inductor_lowering_function = True
    return function


def decompose_matmuls(module: torch.fx.GraphModule) -> None:
    """Inside `cond` and its kin, a region keeps torch_npu's `matmul`, which nothing can lower."""

    def replace(match: Any, *args: Any) -> None:
        match.replace_by_example(torch.matmul, args)

    if module.graph.find_nodes(op="call_function", target=aten.matmul.default):
        patterns = pattern_matcher.PatternMatcherPass()
        pattern = pattern_matcher.CallFunctionVarArgs(aten.matmul.default)
        pattern_matcher.register_graph_pattern(pattern, pass_dict=patterns)(replace)
        patterns.apply(module)


def unnamed_keywords(match: Any) -> Iterator[tuple[torch.fx.Node, str]]:
    """The keyword arguments of a match's nodes that its pattern does not mention."""
    for pattern, node in _matched_calls(match):
        yield from ((node, name) for name in node.kwargs if name not in pattern.kwargs)


def unchecked_arguments(match: Any, targets: Sequence[Any]) -> Iterator[Any]:
    """The arguments of these operators in whose place the pattern accepts anything."""
    for pattern, node in _matched_calls(match):
        if node.target in targets:
            pairs = zip(pattern.args, node.args, strict=True)
            yield from (x for wanted, x in pairs if isinstance(wanted, pattern_matcher.Ignored))


def _matched_calls(match: Any) -> Iterator[tuple[Any, torch.fx.Node]]:
    for pattern, node in match.ctx.pattern_to_node.items():
        if isinstance(pattern, pattern_matcher.CallFunction) and node is not None:
            yield pattern, node


def fake_mode_of(values: Any) -> FakeTensorMode:
    return next(x.fake_mode for x in tree_leaves(values) if isinstance(x, FakeTensor))


def gradients_of_inputs(joint: torch.fx.Graph) -> Iterator[tuple[torch.fx.Node, torch.fx.Node]]:
    """Each input of a joint graph that has a gradient, with it."""
    inputs = {node.meta.get("desc"): node for node in joint.find_nodes(op="placeholder")}
    output = joint.output_node()
    for node, role in zip(tree_leaves(output.args), output.meta.get("desc", ()), strict=False):
        if isinstance(role, GradAOTOutput) and role.grad_of in inputs and node is not None:
            yield inputs[role.grad_of], node


def replace_by_tracing(node: torch.fx.Node, function: Callable[..., Any], args: Any) -> None:
    """Puts the graph of `function(*args)` in the place of `node`."""
    pattern = pattern_matcher.CallFunctionVarArgs(node.target)
    match = pattern.match(node)
    assert isinstance(match, pattern_matcher.Match)
    with V.set_fake_mode(fake_mode_of(node.meta["val"])):
        match.replace_by_example(function, args)


def load_npu_backend() -> None:
    import torch_npu._inductor  # noqa: F401


def extern_call(name: str, inputs: Sequence[Any], layouts: Sequence[ir.Layout]) -> list[Any]:
    """The outputs of `name(*inputs, *later_outputs, out=first_output)`, each in its own buffer."""
    later = [
        lowering.empty_strided(x.size, x.stride, dtype=x.dtype, device=x.device)
        for x in layouts[1:]
    ]
    call = ir.ExternKernelOut(layouts[0], [*inputs, *later], python_kernel_name=name)
    nowhere = ir.NoneLayout(device=layouts[0].device)
    call.mutation_outputs = [ir.MutationOutput(nowhere, output, call) for output in later]
    return [ir.TensorBox.create(call), *later]


class _CallInPlace(ir.ExternKernel):
    def __init__(self, name: str, inputs: Sequence[Any], out: Any) -> None:
        super().__init__(
            None, ir.NoneLayout(device=out.get_device()), self.unwrap_storage([*inputs, out])
        )
        self._function = name
        V.graph.mark_buffer_mutated(out.get_name())
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def codegen(self, wrapper: Any) -> None:
        *inputs, out = (cast(Any, x).codegen_reference() for x in self.inputs)
        wrapper.writeline(f"{self._function}({', '.join(inputs)}, out={out})")

    def get_mutation_names(self) -> list[str]:
        return [self.input_name(len(self.inputs) - 1)]

    def get_unbacked_symbol_defs(self) -> Any:
        return OrderedSet()


def extern_call_in_place(name: str, inputs: Sequence[Any], out: Any) -> list[Any]:
    """The same, with one output that exists already."""
    _CallInPlace(name, inputs, out)
    return [out]


def bundles_graphs() -> bool:
    """Whether AOTAutograd's cache holds compiled graphs itself, not their keys."""
    return bool(should_bundle_autograd_cache())


def npu_catlass_config() -> Any:
    from torch_npu._inductor.config import catlass  # Not at import: it initialises the device.

    return catlass


def npu_triton_templates() -> tuple[Any, Any]:
    """torch_npu's modules for mm and addmm, and for bmm."""
    from torch_npu._inductor.kernel import bmm, mm

    return mm, bmm


def compile_plainly(
    function: Callable[..., list[torch.Tensor]], layouts: Sequence[Any]
) -> Callable[[list[torch.Tensor]], object]:
    """Compiles `function` for inputs of these sizes, strides, dtypes and devices, untuned."""
    from torch_npu.utils._dynamo import register_inductor_npu

    register_inductor_npu()
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    # The graph being compiled, if there is one, has a context with a fake mode of its own.
    with torch._guards.tracing(None), V.set_fake_mode(fake_mode), config.patch(_PLAINLY):
        with fake_mode:
            inputs = [
                torch.empty_strided(size, stride, dtype=dtype, device=device)
                for size, stride, dtype, device in layouts
            ]
            module = make_fx(function, select_decomp_table())(*inputs)
        graph = GraphLowering(module, inputs, fake_mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            code = graph.codegen()[0].value
    return PyCodeCache.load(code, set_sys_modules=False).call
