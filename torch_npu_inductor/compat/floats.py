"""How torch 2.13 traces a Python float that changes between calls."""

from typing import Any

from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch.fx.passes._tensorify_python_scalars import SUPPORTED_OPS as TAKE_FLOATS_AS_TENSORS
from torch.utils._sympy.symbol import SymT, symbol_is_type

__all__ = ["TAKE_FLOATS_AS_TENSORS", "current_shape_env", "guarded_floats"]


def current_shape_env() -> Any:
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def guarded_floats(shape_env: Any) -> set[Any]:
    """The symbols of floats that have a guard, and that Dynamo has not made constants."""
    guarded = set(shape_env.replacements).union(*(x.expr.free_symbols for x in shape_env.guards))
    floats = (symbol for symbol in guarded if symbol_is_type(symbol, SymT.FLOAT))
    return {symbol for symbol in floats if not TensorifyState.should_specialize(str(symbol))}
