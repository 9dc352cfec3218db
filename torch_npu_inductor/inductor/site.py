"""A call in the graph being lowered that a kernel of ours could take over."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates import Problem
from catlass_templates.graph.fusion import Computation, first_matmul
from catlass_templates.registry import BUILT_IN
from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import (
    V,
    extern_call,
    extern_call_in_place,
    ir,
    no_dispatch_modes,
    tree_leaves,
    tree_map_only,
)
from torch_npu_inductor.inductor import hints, log, switches
from torch_npu_inductor.inductor.graph_matmuls import GraphMatmuls
from torch_npu_inductor.ops import Call, Operand, Operator, operators_by_target
from torch_npu_inductor.tuning import size_ranges
from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.switches import shares_tuning
from torch_npu_inductor.tuning.tuner import Decision


def why_not_tuned() -> str | None:
    """Why nothing in this graph is tuned, if that is so."""
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return "CATLASS kernels need Inductor's Python wrapper, not cpp_wrapper or AOTInductor"
    if config.deterministic and settings.current().mode == "tune":
        return "Inductor's deterministic mode forbids choosing by measurement"
    return None


@dataclass(frozen=True)
class Site:
    """A matmul, or a fusion that starts with it. `call` has its operands in memory.

    `layout` is the first output's, and `more_layouts` are the others'. `fused_inputs` are all that
    a fusion reads, in order. Strict mode does without a site that `is_optional`. Its one output may
    go `into` a tensor that exists.
    """

    problem: Any
    call: Call
    layout: ir.Layout
    is_optional: bool = False
    fused_inputs: Sequence[Operand] = ()
    more_layouts: Sequence[ir.Layout] = ()
    into: Any = None

    @property
    def inputs(self) -> list[Any]:
        return [operand.value for operand in self.fused_inputs or self.call.inputs]

    @property
    def m(self) -> int:
        return first_matmul(self.problem).m

    def tune(self, others: tuple[Choice, ...] = ()) -> Decision:
        """Tunes it at the hinted sizes."""
        matmuls = GraphMatmuls.of(V.graph)
        if shares_tuning() and not matmuls.has_done_its_share:
            matmuls.has_done_its_share = True
            for problem, device in list(upcoming_problems()):
                with _real_tensors():
                    matmuls.tuner.tune_if_unclaimed(problem, device, switches.offer(problem))
        return self._tune(self.problem, others=others)

    def tune_other_ranges(self) -> dict[int, Decision]:
        """For a dynamic m, the decision at each m but the hinted one."""
        m = self.call.a.value.get_size()[-2]
        if not getattr(m, "free_symbols", None):
            return {}
        bounds = V.graph.sizevars.shape_env.bound_sympy(m)
        sizes = size_ranges.covering(settings.current().dynamic_m, bounds.lower, bounds.upper)
        # An epilogue that is fused at the hinted size is fused at all: its own kernel is gone.
        changes = {"must_fuse": bool(self.fused_inputs), "is_optional": True}
        return {
            size: self._tune(size_ranges.with_m(self.problem, size), **changes)
            for size in sizes
            if size != self.m
        }

    def emit(self, decision: Decision) -> Any | None:
        """Reports the decision, and returns our call, or None if no kernel of ours takes part."""
        return next(iter(self.emit_all(decision)), None)

    def emit_all(self, decision: Decision) -> list[Any]:
        """The same, with each of the call's outputs."""
        decisions = dict(sorted({**self.tune_other_ranges(), self.m: decision}.items()))
        result, matmuls = decision.result, GraphMatmuls.of(V.graph)
        if len(decisions) > 1:
            result = dataclasses.replace(result, ranges=tuple(d.result for d in decisions.values()))
        kernels = {m: each.kernel for m, each in decisions.items()}
        if not any(kernels.values()):
            matmuls.add(result)
            return []
        name = matmuls.add_call(result, self.problem, kernels, str(self.layout.device))
        ours = {template.name for template in BUILT_IN}  # A user's kernel writes over no input.
        if self.into is not None and all(x.template in ours for x in kernels.values() if x):
            return extern_call_in_place(name, self.inputs, self.into)
        return extern_call(name, self.inputs, [self.layout, *self.more_layouts])

    def _tune(self, problem: Computation, **changes: Any) -> Decision:
        matmuls = GraphMatmuls.of(V.graph)
        changes = {"is_optional": self.is_optional, "way_in": matmuls.way_in, **changes}
        offer = dataclasses.replace(switches.offer(first_matmul(problem)), **changes)
        with _real_tensors():
            decision = matmuls.tuner.tune(problem, self.layout.device, offer)
        matmuls.seconds += decision.seconds
        log.write_table(self.inputs, self.layout, decision, problem != self.problem)
        return decision


def read_node(node: torch.fx.Node) -> tuple[Operator, Call, Operand] | None:
    """The operator, call and output of an `npu` matmul, as they were traced."""
    operator = operators_by_target().get(node.target) if node.op == "call_function" else None
    if operator is None:
        return None
    values = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    call = operator.read_call(node.target, *tree_map_only(torch.Tensor, hints.traced, values))
    if call.a.device.type != "npu":
        return None
    return operator, call, hints.traced(tree_leaves(node.meta["val"])[0])


def upcoming_problems() -> Iterator[tuple[Problem, torch.device]]:
    """Lowering may still lay an operand out otherwise, so these are only a good guess."""
    for operator, call, out in filter(None, map(read_node, V.graph.graph.nodes)):
        if not call.folds_rows and isinstance(problem := operator.read_problem(call, out), Problem):
            yield problem, out.device


@contextlib.contextmanager
def _real_tensors() -> Iterator[None]:
    with no_dispatch_modes(), torch.autocast("npu", enabled=False):
        yield
