"""The patches that keep a compiled graph's results those of eager mode."""

import copy
import dataclasses
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import autograd_cache, graph_compile
from torch._inductor import decomposition, index_propagation, pattern_matcher
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

from torch_npu_inductor.compat.floats import current_shape_env
from torch_npu_inductor.compat.inductor import V
from torch_npu_inductor.inductor.as_eager import (
    floats,
    integers,
    operators,
    passes,
    patterns,
    reductions,
    writes,
)
from torch_npu_inductor.inductor.as_eager.nodes import uses_npu
from torch_npu_inductor.patches.patch import Patch, takes

Function = Callable[..., Any]
_MATMUL_BACKWARD = torch.ops.aten.matmul_backward.default
_NPU_SCHEDULING = "torch_npu._inductor.codegen.scheduling"
_NPU_PASSES = "torch_npu._inductor.fx_passes.ascend_custom_passes.register_custom_pass"


def _graph_of(module: fx.GraphModule | fx.Graph) -> fx.Graph:
    return module.graph if isinstance(module, fx.GraphModule) else module


def _checked(entry: Any) -> Any:
    handler = getattr(entry, "handler", None)
    name = getattr(entry, "pattern_name", None) or getattr(handler, "__name__", "")
    return dataclasses.replace(
        entry, extra_check=lambda match: patterns.is_sound(name, match) and entry.extra_check(match)
    )


def _with_sound_matches(apply: Function) -> Function:
    @functools.wraps(apply)
    def apply_checked(self: Any, gm: Any) -> Any:
        if not (self.patterns and uses_npu(_graph_of(gm))):
            return apply(self, gm)
        checked = copy.copy(self)  # Patterns are registered lazily, and serve other devices too.
        entries = {key: list(map(_checked, each)) for key, each in self.patterns.items()}
        checked.patterns = defaultdict(list, entries)
        return apply(checked, gm)

    return apply_checked


def _with_nodes_hidden(graph_pass: Function) -> Function:
    if graph_pass.__name__ not in passes.MISREAD_BY:
        return graph_pass

    @functools.wraps(graph_pass)
    def run(graph: Any, *args: Any) -> Any:
        with passes.hiding_from(graph_pass.__name__, _graph_of(graph)):
            result = graph_pass(graph, *args)
        if isinstance(graph, fx.GraphModule):  # Its code may have been made meanwhile.
            graph.recompile()
        return result

    return run


def _with_copies_back(reinplace: Function) -> Function:
    @functools.wraps(reinplace)
    def run(fake_tensor_updater: Any, graph: fx.Graph) -> None:
        writes.copy_overwritten_sources(graph)
        reinplace(fake_tensor_updater, graph)
        writes.copy_overlapping_sources(graph)

    return run


def _unless_on_npu(add_patterns: Function) -> Function:
    @functools.wraps(add_patterns)
    def add(self: Any) -> None:
        if not uses_npu(self.module.graph):
            add_patterns(self)

    return add


def _minding_guards(tensorify: Function) -> Function:
    @functools.wraps(tensorify)
    def run(gm: fx.GraphModule, shape_env: Any, fake_mode: Any) -> None:
        if not uses_npu(gm.graph):
            return tensorify(gm, shape_env, fake_mode)
        floats.fix_beside_keywords(gm.graph)
        tensorify(gm, shape_env, fake_mode)
        floats.note_guards(shape_env)

    return run


def _unless_it_rests_on_a_float(save: Any) -> "staticmethod[..., None]":
    def save_if_general(*args: Any, **kwargs: Any) -> None:
        if not floats.rests_on_a_float(current_shape_env()):
            save(*args, **kwargs)

    return staticmethod(save_if_general)


def _minding_overflow(propagation: Any) -> type:
    class WithinInt32(propagation):
        def __init__(self, inner: Any, iter_ranges: Any, indirect_var_ranges: Any) -> None:
            super().__init__(inner, iter_ranges, indirect_var_ranges)
            self._iter_ranges = iter_ranges

        def propagate_sympy(self, name: str, args: Any, kwargs: Any) -> Any:
            result = super().propagate_sympy(name, args, kwargs)
            if not (result.is_symbolic and "npu" in V.graph.device_types):
                return result
            extents = {**self._iter_ranges, **self.indirect_var_ranges}
            wide = integers.in_int64_if_needed(self._inner, result.value, extents)
            return result if wide is None else self.wrap(wide)

    return WithinInt32


def _whole_on_npu(decompose: Function) -> Function:
    @functools.wraps(decompose)
    def decompose_elsewhere(x: torch.Tensor) -> Any:
        return NotImplemented if x.device.type == "npu" else decompose(x)

    return decompose_elsewhere


def _refusing_wrong_reductions(check: Function) -> Function:
    @functools.wraps(check)
    def check_kernel(self: Any, src_code: str) -> None:
        if reductions.reduces_a_kept_axis(V.kernel):
            # torch_npu then generates the kernel again, in Inductor's own style.
            raise NotImplementedError("This tiling would reduce an axis of the result too.")
        check(self, src_code)

    return check_kernel


def _npu_passes(kind: Any, level: Any) -> Patch:
    return Patch(
        f"ASCEND_CUSTOME_PASS_REGISTER[{kind}][{level}]",
        lambda: sys.modules[_NPU_PASSES].ASCEND_CUSTOME_PASS_REGISTER[kind],
        level,
        lambda registered: list(map(_with_nodes_hidden, registered)),
        looks_right=lambda registered: all(map(takes("graph"), registered)),
        why="torch_npu's passes drop keywords, dtypes, broadcasts and copies",
    )


def _decomposition(op: Any, replace: Function, why: str) -> Patch:
    return Patch(
        f"decomposition.decompositions[{op}]",
        lambda: decomposition.decompositions,
        op,
        replace,
        looks_right=callable,
        why=f"torch_npu's decomposition {why}",
    )


def backend_patches() -> list[Patch]:
    """Those of what torch_npu's backend registers as it loads."""
    if _NPU_PASSES not in sys.modules:
        return []
    registered = sys.modules[_NPU_PASSES].ASCEND_CUSTOME_PASS_REGISTER
    known = decomposition.decompositions
    changes: list[tuple[Any, Function, str]] = [
        *((op, _whole_on_npu, "loses a small result") for op in operators.CANCELLING),
        (_MATMUL_BACKWARD, operators.with_vectors_as_matrices, "squeezes in place, and so fails"),
    ]
    return [
        Patch(
            "NPUTritonScheduling.make_ttir_for_check",
            lambda: sys.modules[_NPU_SCHEDULING].NPUTritonScheduling,
            "make_ttir_for_check",
            _refusing_wrong_reductions,
            looks_right=takes("self", "src_code"),
            why="a reduction over two axes with a third between them gives wrong numbers",
        ),
        *(_npu_passes(kind, level) for kind in registered for level in registered[kind]),
        *(_decomposition(op, replace, why) for op, replace, why in changes if op in known),
    ]


PATCHES = (
    Patch(
        "PatternMatcherPass.apply",
        lambda: pattern_matcher.PatternMatcherPass,
        "apply",
        _with_sound_matches,
        looks_right=takes("self", "gm"),
        why="patterns ignore keywords such as `alpha`, and attention's ignore axes and masks too",
    ),
    Patch(
        "pre_grad.sink_cat_after_pointwise",
        lambda: pre_grad,
        "sink_cat_after_pointwise",
        _with_nodes_hidden,
        looks_right=takes("module"),
        why="it moves an activation across a view that changes the dtype",
    ),
    Patch(
        "joint_graph.remove_no_ops",
        lambda: joint_graph,
        "remove_no_ops",
        _with_nodes_hidden,
        looks_right=takes("gm"),
        why="it returns an input in the place of a new tensor, to which the caller may write",
    ),
    Patch(
        "post_grad.remove_noop_ops",
        lambda: post_grad,
        "remove_noop_ops",
        _with_nodes_hidden,
        looks_right=takes("graph"),
        why="it has an in-place operator read the tensor that it writes, in the place of a copy",
    ),
    Patch(
        "post_grad.reinplace_inplaceable_ops",
        lambda: post_grad,
        "reinplace_inplaceable_ops",
        _with_copies_back,
        looks_right=takes("fake_tensor_updater", "graph"),
        why="the passes before it remove the copies that a swap, or a write from itself, needs",
    ),
    Patch(
        "UniformValueConstantFolder._add_peephole_patterns",
        lambda: joint_graph.UniformValueConstantFolder,
        "_add_peephole_patterns",
        _unless_on_npu,
        looks_right=takes("self"),
        why="it folds `x * 0` to zeros, where eager keeps NaN",
    ),
    Patch(
        "index_propagation.IndexPropagation",
        lambda: index_propagation,
        "IndexPropagation",
        _minding_overflow,
        looks_right=takes("inner", "iter_ranges", "indirect_var_ranges"),
        why="it computes `arange(n) * c` as an index, in int32",
    ),
    Patch(
        "graph_compile.tensorify_python_scalars",
        lambda: graph_compile,
        "tensorify_python_scalars",
        _minding_guards,
        looks_right=takes("gm", "shape_env", "fake_mode"),
        why="it drops `alpha`, and builds the value of a float into the graph",
    ),
    Patch(
        "AOTAutogradCache.save",
        lambda: autograd_cache.AOTAutogradCache,
        "save",
        _unless_it_rests_on_a_float,
        looks_right=takes("key", "entry"),
        why="an entry keeps no guard on a float, and would be found for every other value",
    ),
)
