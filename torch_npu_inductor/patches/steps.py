"""The patches that let a whole step compile, and keep it from doing more than in eager mode."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import convert_frame, side_effects, variables
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._inductor import compile_fx, config, scheduler

from torch_npu_inductor.compat.baseline import or_loops_on_the_host
from torch_npu_inductor.compat.config import AUTOTUNING, keeping_switches_unset
from torch_npu_inductor.compat.dynamo import graph_breaks
from torch_npu_inductor.inductor import escapes, head, joint
from torch_npu_inductor.inductor.as_eager.nodes import uses_npu
from torch_npu_inductor.inductor.joint.attention import tracing
from torch_npu_inductor.patches.patch import ABSENT, Patch, takes

Function = Callable[..., Any]
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_AUTOGRAD = torch._C.DispatchKey.AutogradPrivateUse1
_traced_attention = functools.partial(tracing.attention, functools.partial(_SDPA._op_dk, _AUTOGRAD))


def _then_ours(joint_passes: Function) -> Function:
    @functools.wraps(joint_passes)
    def run(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> fx.GraphModule:
        module = joint_passes(graph, *args, **kwargs)
        joint.run_passes(module)
        return module

    return run


def _with_our_heads(compile_graph: Function) -> Function:
    @functools.wraps(compile_graph)
    def run(model_: Any, *args: Any, **kwargs: Any) -> Any:
        return head.compiled_with_heads(model_, lambda: compile_graph(model_, *args, **kwargs))

    return run


def _if_undone_in_a_checkpoint(store_attr: Function) -> Function:
    @functools.wraps(store_attr)
    def store(self: Any, item: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        output = self.output_graph_weakref()
        in_checkpoint = output and output.current_tracer.source_target is tag_activation_checkpoint
        if (
            not in_checkpoint
            or value.is_python_constant()
            or not uses_npu(output.root_tracer.graph)
        ):
            return store_attr(self, item, name, value, *args, **kwargs)
        # Dynamo then breaks the graph unless the attribute is back as it was by the region's end.
        stand_in = variables.ConstantVariable.create("an object")
        store_attr(self, item, name, stand_in, *args, **kwargs)
        self.store_attr_mutations[item][name] = value

    return store


def _watching_for_escapes(convert: Function) -> Function:
    @functools.wraps(convert)
    def convert_then_watch(*args: Any, **kwargs: Any) -> Any:
        watch, before = escapes.pause(), graph_breaks()
        converted = convert(*args, **kwargs)
        message = next(iter(graph_breaks() - before), "")
        escapes.resume(watch, message.strip().partition("\n")[0])
        return converted

    return convert_then_watch


class _PatchOfSwitches:
    """As what `config.patch` returns, it is a decorator too, and may be entered many times."""

    def __init__(self, patch: Any) -> None:
        self.changes, self._patch, self._entered = patch.changes, patch, list[Any]()

    @contextlib.contextmanager
    def _applied(self) -> Iterator[None]:
        with keeping_switches_unset(), self._patch:
            yield

    def __call__(self, function: Function) -> Function:
        return (self._patch if isinstance(function, type) else self._applied())(function)

    def __enter__(self) -> None:
        self._entered.append(self._applied())
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def _restoring_unset(patch: Function) -> Function:
    @functools.wraps(patch)
    def patch_and_restore(*args: Any, **kwargs: Any) -> Any:
        made = patch(*args, **kwargs)
        return _PatchOfSwitches(made) if made.changes.keys() & AUTOTUNING else made

    return patch_and_restore


PATCHES = (
    Patch(
        "config.patch",
        lambda: type(config),
        "patch",
        _restoring_unset,
        looks_right=takes("self", "arg1"),
        why="after one compile with max-autotune, its switch would look as if it was set to off",
    ),
    Patch(
        "compile_fx._maybe_wrap_and_compile_fx_main",
        lambda: compile_fx,
        "_maybe_wrap_and_compile_fx_main",
        _with_our_heads,
        looks_right=takes("model_", "example_inputs_"),
        why="a head is rewritten before autograd and its cache, and may wrap the compiled graph",
    ),
    Patch(
        "compile_fx.joint_graph_passes",
        lambda: compile_fx,
        "joint_graph_passes",
        _then_ours,
        looks_right=takes("graph"),
        why="`joint_custom_post_pass` is the user's, and is in the keys of CPU graphs too",
    ),
    *(
        Patch(
            f"scaled_dot_product_attention.{table}[AutogradPrivateUse1]",
            functools.partial(getattr, _SDPA, table),
            _AUTOGRAD,
            lambda _: _traced_attention,
            looks_right=lambda theirs: theirs in (ABSENT, _AUTOGRAD, _traced_attention),
            why="torch_npu's fixes the length; this is what `py_impl` does, which has no undo",
        )
        for table in ("py_kernels", "_dispatch_cache")
    ),
    Patch(
        "scheduler.is_cudagraph_unsafe_op",
        lambda: scheduler,
        "is_cudagraph_unsafe_op",
        or_loops_on_the_host,
        looks_right=takes("node"),
        why="a grouped matmul that is left to torch cannot be captured on npu",
    ),
    Patch(
        "optimizer._get_foreach_kernels_supported_devices",
        lambda: sys.modules["torch.optim.optimizer"],
        "_get_foreach_kernels_supported_devices",
        lambda devices: torch.compiler.assume_constant_result(lambda: tuple(devices())),
        looks_right=takes(),
        why="torch_npu's breaks an optimizer's graph, and the rest of its step cannot be traced",
    ),
    Patch(
        "ConvertFrame.__call__",
        lambda: convert_frame.ConvertFrame,
        "__call__",
        _watching_for_escapes,
        looks_right=takes("self", "frame"),
        why="nothing else tells of a graph break while the call that met it is still running",
    ),
    Patch(
        "SideEffects.store_attr",
        lambda: side_effects.SideEffects,
        "store_attr",
        _if_undone_in_a_checkpoint,
        looks_right=takes("self", "item", "name", "value"),
        why="a checkpointed layer may set and restore an attribute only if it holds constants",
    ),
)
