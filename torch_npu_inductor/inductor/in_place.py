"""Lets a kernel store straight into the graph's input that its result would be copied to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from catlass_templates.problem import FLOAT_DTYPES, Problem
from torch_npu_inductor.compat.inductor import V, ir


def suits(problem: Problem) -> bool:
    """Whether its only operands are two floating-point matrices and a bias."""
    return problem.dtype in FLOAT_DTYPES and not problem.extras


def target_of(nodes: Sequence[fx.Node], layout: ir.Layout) -> Any | None:
    """That input, lowered, if nothing else reads it. `nodes` are a matmul and its epilogue."""
    result, multiplied = nodes[-1], [x for x in nodes[0].args if isinstance(x, fx.Node)][-2:]
    copy, *others = result.users or [result]
    if others or copy.target is not torch.ops.aten.copy_.default or copy.args[1] is not result:
        return None
    target = copy.all_input_nodes[0]
    if target.op != "placeholder" or target in multiplied or {*target.users} - {copy, *nodes}:
        return None
    lowered = V.graph.env[target]
    given = lowered.maybe_get_layout()
    if not given or (given.device, given.dtype) != (layout.device, layout.dtype):
        return None
    equal = V.graph.sizevars.statically_known_list_equals
    return (
        lowered if equal(given.size, layout.size) and equal(given.stride, layout.stride) else None
    )
