"""The patches that `enable()` applies."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch._inductor import (
    autotune_process,
    codecache,
    compile_fx,
    config,
    decomposition,
    graph,
    lowering,
)
from torch._inductor.fx_passes import post_grad
from torch._inductor.runtime import benchmarking

from torch_npu_inductor import settings
from torch_npu_inductor.compat.mends import Mend, mends
from torch_npu_inductor.device.masks import MASK_VARIABLE
from torch_npu_inductor.inductor import graph_cache, hooks, rewrites, switches
from torch_npu_inductor.inductor.as_eager import casts, patterns
from torch_npu_inductor.inductor.as_eager import operators as exact_operators
from torch_npu_inductor.inductor.benchmarking import (
    NPUDeviceBenchmarkMixin,
    benchmark_on_current_device,
    worker_devices,
)
from torch_npu_inductor.inductor.lowering import lowerings
from torch_npu_inductor.ops import Operator, operators
from torch_npu_inductor.patches import as_eager, graph_trees, steps
from torch_npu_inductor.patches.patch import ABSENT, LOCK, Patch, takes

Function = Callable[..., Any]
aten = torch.ops.aten


class _OurName(str):
    """A string that `Patch` can tell from torch_npu's equal one."""


def _lowering(op: Any, ours: Function, why: str) -> Patch:
    def ahead_of(theirs: Function) -> Function:
        if theirs is ABSENT:
            return ours

        def lower(*args: Any, **kwargs: Any) -> Any:
            lowered = theirs(*args, **kwargs)
            return ours(*args, **kwargs) if lowered is None else lowered

        return lower

    return Patch(
        f"lowering.user_lowerings[{op}]",
        lambda: lowering.user_lowerings,
        op,
        ahead_of,
        looks_right=lambda theirs: theirs is ABSENT or callable(theirs),
        why=f"{why}; an extension point that outlives torch_npu's reloads",
    )


def _mixin(request: str) -> Patch:
    return Patch(
        f"autotune_process.{request}.__bases__",
        lambda: getattr(autotune_process, request),
        "__bases__",
        lambda bases: (NPUDeviceBenchmarkMixin, *bases[1:]),
        looks_right=lambda bases: bases[0].__name__.endswith("PUDeviceBenchmarkMixin"),
        why="the GPU mixin assumes CUDA, and torch_npu's rejects the `out=` that Inductor passes",
    )


def _kept_as_matmul(operator: Operator, op: Any) -> Patch:
    def wrap(decompose: Function) -> Function:
        @functools.wraps(decompose)
        def decompose_unless_tuned(a: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if a.device.type == "npu" and not operator.inductor_lowers_it:
                return NotImplemented
            if a.device.type == "npu" and switches.why_stand_aside() is None:
                with config.patch(coordinate_descent_tuning=False):
                    return decompose(a, *args, **kwargs)
            return decompose(a, *args, **kwargs)

        return decompose_unless_tuned

    return Patch(
        f"decomposition.decompositions[{op}]",
        lambda: decomposition.decompositions,
        op,
        wrap,
        looks_right=takes("self"),
        why="max-autotune turns a matmul with one row or column into a sum, unraced",
    )


def _unfuse_addmm_pattern() -> Any:
    entries = post_grad.pass_patterns[2].patterns["call_function", aten.addmm.default]
    by_handler = {getattr(entry, "handler", None): entry for entry in entries}
    return by_handler[post_grad.unfuse_bias_add_to_pointwise]


def _keep_bias_on_npu(should_unfuse: Function) -> Function:
    def check(match: Any) -> bool:
        bias = match.kwargs["inp"].meta["val"]
        if bias.device.type != "npu":
            return should_unfuse(match)
        if switches.why_stand_aside():
            return patterns.always_reads_its_bias(match) and should_unfuse(match)
        stays = config.keep_addmm_fused_for_half_dtypes and bias.dtype.itemsize == 2
        match.output_node().meta[rewrites.KEPT_BIAS] = not stays and should_unfuse(match)
        return False

    return check


def _attach_hooks(init_lowering: Function) -> Function:
    @functools.wraps(init_lowering)
    def init(self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        hooks.attach(self, gm)
        init_lowering(self, gm, *args, **kwargs)

    return init


def _undisturbed(compile_graph: Function) -> Function:
    @functools.wraps(compile_graph)
    def compile_whole(*args: Any, **kwargs: Any) -> Any:
        with LOCK:
            return compile_graph(*args, **kwargs)

    return compile_whole


def _extend_graph_key(init_details: Function) -> Function:
    @functools.wraps(init_details)
    def init(self: Any, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any) -> None:
        init_details(self, gm, example_inputs, *args, **kwargs)
        if key := graph_cache.key_for(gm, example_inputs):
            self.npu_inductor = key, hooks.unprinted_facts(gm)

    return init


def _skip_outdated(iterate: Function) -> "staticmethod[..., Any]":
    def candidates(*args: Any, **kwargs: Any) -> Any:
        return (found for found in iterate(*args, **kwargs) if graph_cache.still_holds(found[0]))

    return staticmethod(candidates)


def _enable_in_workers(environment: Function) -> Function:
    return lambda: {
        **environment(),
        "NPU_INDUCTOR_ENABLE": "1",
        settings.INHERITED: json.dumps(asdict(settings.current())),
    }


def _workers_mask() -> Patch:
    """torch 2.14 has a table of these variables, and 2.13 one constant."""
    table = getattr(autotune_process, "_visible_device_env_var_maps", None)
    return Patch(
        "autotune_process's variable for visible devices",
        lambda: autotune_process if table is None else table,
        "CUDA_VISIBLE_DEVICES" if table is None else "npu",
        lambda _: _OurName(MASK_VARIABLE),
        looks_right=lambda name: name in (ABSENT, "CUDA_VISIBLE_DEVICES", MASK_VARIABLE),
        why="workers are masked with Ascend's variable",
    )


def _mended(mend: Mend) -> Patch:
    check = takes(*mend.parameters)
    return Patch(mend.name, mend.owner, mend.attribute, mend.wrap, check, mend.why)


def backend_patches() -> list[Patch]:
    """torch_npu's backend adds passes, and changes the decompositions, as it loads."""
    known = decomposition.decompositions
    kept = [_kept_as_matmul(o, op) for o in operators().values() for op in o.targets if op in known]
    return [*kept, *map(_mended, mends()), *as_eager.backend_patches(), *graph_trees.PATCHES]


PATCHES = (
    *(_lowering(*entry, "offers CATLASS kernels") for entry in lowerings().items()),
    *(_lowering(*entry, "rounds where the program casts") for entry in casts.lowerings().items()),
    *(_lowering(*entry, "as exact as eager") for entry in exact_operators.lowerings().items()),
    *as_eager.PATCHES,
    *steps.PATCHES,
    Patch(
        "post_grad.unfuse_bias_add_to_pointwise",
        _unfuse_addmm_pattern,
        "extra_check",
        _keep_bias_on_npu,
        looks_right=takes("match"),
        why="the kernel adds a bias for free, and `beta * bias + mm` lets NaN through at beta = 0",
    ),
    Patch(
        "GraphLowering.__init__",
        lambda: graph.GraphLowering,
        "__init__",
        _attach_hooks,
        looks_right=takes("self", "gm"),
        why="no extension point sees the final graph, or adds lines to the generated module",
    ),
    Patch(
        "compile_fx._compile_fx_inner",
        lambda: compile_fx,
        "_compile_fx_inner",
        _undisturbed,
        looks_right=takes("gm", "example_inputs"),
        why="another thread's enable() or disable() must wait until the graph is compiled",
    ),
    Patch(
        "graph.make_fallback",
        lambda: graph,
        "make_fallback",
        lambda make_fallback: functools.partial(make_fallback, warn=False),
        looks_right=takes("op", "layout_constraint", "warn"),
        why="where `CI` is set, Inductor refuses what torch_npu leaves undecomposed, such as GELU",
    ),
    Patch(
        "FxGraphHashDetails.__init__",
        lambda: codecache.FxGraphHashDetails,
        "__init__",
        _extend_graph_key,
        looks_right=takes("self", "gm", "example_inputs"),
        why="`cache_key_tag` is fixed text, and would change the keys of CPU graphs too",
    ),
    Patch(
        "FxGraphCache.iterate_over_candidates",
        lambda: codecache.FxGraphCache,
        "iterate_over_candidates",
        _skip_outdated,
        looks_right=takes(),
        why="a graph is out of date once its entries change, or if it fell back for lack of memory",
    ),
    _mixin("ExternKernelGPUBenchmarkRequest"),
    _mixin("SubgraphGPUBenchmarkRequest"),
    _mixin("TritonGPUBenchmarkRequest"),
    Patch(
        "benchmarking._BENCHMARK_DISPATCH['npu']",
        lambda: benchmarking._BENCHMARK_DISPATCH,
        "npu",
        lambda _: benchmark_on_current_device,
        looks_right=lambda theirs: theirs is ABSENT or callable(theirs),
        why="what `register_benchmarker` does, which has no undo",
    ),
    _workers_mask(),
    Patch(
        "TuningProcessPool.get_device_list",
        lambda: autotune_process.TuningProcessPool,
        "get_device_list",
        lambda _: staticmethod(worker_devices),
        looks_right=takes(),
        why="Inductor fails on masks that CANN accepts, such as `0,1,`",
    ),
    Patch(
        "autotune_process.python_subprocess_env",
        lambda: autotune_process,
        "python_subprocess_env",
        _enable_in_workers,
        looks_right=takes(),
        why="Inductor's workers need these patches, and the settings made in code",
    ),
)
