"""Lowers each operator of the registry to the winner of a tuning."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from catlass_templates import Problem
from torch_npu_inductor.compat.inductor import (
    EXTERN_MATMULS,
    V,
    convert_shape_to_inductor,
    ir,
    lowering,
    tree_leaves,
    tree_map_only,
)
from torch_npu_inductor.inductor import fusion, hints, in_place, rewrites, switches, triton_choices
from torch_npu_inductor.inductor.graph_matmuls import GraphMatmuls
from torch_npu_inductor.inductor.site import Site, read_node, why_not_tuned
from torch_npu_inductor.ops import Call, Operator, operators


def lowerings() -> dict[Any, Callable[..., Any]]:
    """Entries for Inductor's `user_lowerings`, where returning None defers to the usual one."""
    return {
        target: functools.partial(_lower, operator, target)
        for operator in operators().values()
        for target in operator.targets
    }


def report_if_never_lowered(node: torch.fx.Node) -> None:
    """Inductor sends a complex matmul to ATen before any lowering."""
    if (found := read_node(node)) and lowering.fallback_node_due_to_unsupported_type(node):
        operator, call, _ = found
        reason = call.why_no_problem() or "Inductor does not lower its operands"
        GraphMatmuls.of(V.graph).add(operator.untuned(call, reason))


def _lower(operator: Operator, target: Any, *args: Any, **kwargs: Any) -> Any:
    call = operator.read_call(target, *tree_map_only(ir.IRNode, hints.unsettled, (args, kwargs)))
    if call.a.device.type != "npu":
        return None
    matmuls = GraphMatmuls.of(V.graph)
    as_called = lowering.fallback_handler(target, add_to_fallback_set=False)
    if reason := switches.why_stand_aside():
        matmuls.add(operator.untuned(call, reason))
        return None if operator.inductor_lowers_it else as_called(*args, **kwargs)

    traced = tree_leaves(V.graph.current_node.meta["val"])[0]
    shape = size = convert_shape_to_inductor(traced.shape)
    reason = why_not_tuned() or call.why_no_problem()
    if call.folds_rows and not reason:
        size = [math.prod(shape[:-1]), shape[-1]]
        rows = lowering.view(call.a.value, [size[0], call.a.value.get_size()[-1]])
        call = dataclasses.replace(call, a=hints.unsettled(rows))
    layout = ir.FixedLayout(traced.device, traced.dtype, size)
    unsettled = call
    as_sum = None if reason else rewrites.Sum.on_offer(target, call)
    if target in EXTERN_MATMULS or not reason:
        call = hints.settled(call)
    problem = reason or operator.read_problem(call, hints.of_layout(layout))
    if isinstance(problem, str):
        matmuls.add(operator.untuned(call, problem))
    elif (value := fusion.lower_group(site := _site(problem, call, layout))) is not None:
        return value
    elif (out := _tuned(site, as_sum, unsettled)) is not None:
        out = out if size is shape else lowering.view(out, shape)
        return [out] if operator.returns_list else out
    if target not in EXTERN_MATMULS:
        return as_called(*args, **kwargs)
    return _extern(target, call, layout, kwargs)


def _site(problem: Problem, call: Call, layout: ir.Layout) -> Site:
    into = in_place.target_of([V.graph.current_node], layout) if in_place.suits(problem) else None
    return Site(problem, call, layout, into=into)


def _tuned(site: Site, as_sum: "rewrites.Sum | None", unsettled: Call) -> Any | None:
    """The winner's output, or None if that is the vendor's operator."""
    triton, bare = triton_choices.on_offer(site), rewrites.without_bias(site)
    sums = (as_sum.choice,) if as_sum and as_sum.suits(site) else ()
    # A sum stands for a bare product, so it races that.
    plain = site.tune(others=(*(choice for choice, _ in triton.values()), *(() if bare else sums)))
    if plain.result.kernel in triton:  # Inductor fuses epilogues into those itself.
        site.emit(plain)
        return triton[plain.result.kernel][1].output_node()
    of_sum = bare.tune(sums) if bare and sums else plain
    is_sum = any(of_sum.result.kernel == each.name for each in sums)
    fused = None if is_sum else fusion.tune(site, plain)
    decision = fused.decision if fused else plain
    if as_sum and sums and (result := as_sum.result_if_faster(of_sum, decision)):
        GraphMatmuls.of(V.graph).add(result)
        return as_sum.output()
    if fused and fused.has_won:
        return fused.emit()
    if bare and not rewrites.has_free_bias(site, decision):
        unfolded = of_sum if sums else bare.tune()
        if rewrites.is_faster(unfolded, decision):
            out = bare.emit(unfolded)
            if out is None:
                out = _extern(torch.ops.aten.mm.default, bare.call, bare.layout, {})
            return rewrites.with_bias(out, unsettled)
    return site.emit(decision)


def _extern(target: Any, call: Call, layout: ir.Layout, scalars: dict[str, Any]) -> Any:
    inputs = [operand.value for operand in (call.bias, call.a, call.b) if operand]
    return EXTERN_MATMULS[target].bind(inputs, layout, **scalars).output_node()
