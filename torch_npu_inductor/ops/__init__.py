"""The operators that can be tuned. Each module here lists its own in `OPERATORS`."""

import functools
import importlib
import pkgutil

from catlass_templates import Problem
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.ops.fused import FusedOperator
from torch_npu_inductor.ops.operands import Tensors
from torch_npu_inductor.ops.operator import Call, Operand, Operator

__all__ = ["Call", "Operand", "Operator", "Tensors", "operator_for", "operators"]


@functools.cache
def operators() -> dict[str, Operator]:
    """By the name that their problems have as `op`."""
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    modules = map(importlib.import_module, names)
    return {each.name: each for module in modules for each in getattr(module, "OPERATORS", ())}


def operator_for(problem: Problem) -> Operator:
    if problem.op not in operators():
        raise BadSetting(
            f"There is no operator {problem.op!r}. Use one of {', '.join(operators())}."
        )
    return _fused(problem.op) if problem.is_fused else operators()[problem.op]


@functools.cache
def _fused(name: str) -> Operator:
    return FusedOperator(operators(), name)
