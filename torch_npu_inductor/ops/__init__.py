"""The operators that can be tuned. Each module here lists its own in `OPERATORS`."""

import functools
import importlib
import pkgutil
from typing import Any

from catlass_templates.graph.fusion import Computation, Fusion, first_matmul
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.ops.fused import FusedOperator
from torch_npu_inductor.ops.gated_experts import GatedExperts
from torch_npu_inductor.ops.operands import Tensors
from torch_npu_inductor.ops.operator import Call, Operand, Operator

__all__ = [
    "Call",
    "Operand",
    "Operator",
    "Tensors",
    "operator_for",
    "operators",
    "operators_by_target",
]


@functools.cache
def operators() -> dict[str, Operator]:
    """By the name that their problems have as `op`."""
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    modules = map(importlib.import_module, names)
    return {each.name: each for module in modules for each in getattr(module, "OPERATORS", ())}


@functools.cache
def operators_by_target() -> dict[Any, Operator]:
    return {target: each for each in operators().values() for target in each.targets}


def operator_for(problem: Computation) -> Any:
    """The `Operator` of a problem, or the `FusedOperator` of a fusion."""
    if (name := first_matmul(problem).op) not in operators():
        raise BadSetting(f"There is no operator {name!r}. Use one of {', '.join(operators())}.")
    if isinstance(problem, Fusion) and problem.requantises:
        return GatedExperts(operators())
    return FusedOperator(operators(), name) if isinstance(problem, Fusion) else operators()[name]
