"""Python floats that change between calls. torch passes them as tensors, or guards on them."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_symbols

from torch_npu_inductor.compat.floats import TAKE_FLOATS_AS_TENSORS, guarded_floats
from torch_npu_inductor.inductor.as_eager.nodes import value_of

_MARK = "npu_inductor_rests_on_a_float"


def fix_beside_keywords(graph: fx.Graph) -> None:
    """Guards on a float beside `alpha`, which torch would drop as it makes the float a tensor."""
    for node in graph.nodes:
        if node.target in TAKE_FLOATS_AS_TENSORS and node.kwargs:
            for number in filter(_is_known_float, map(value_of, node.args)):
                guard_scalar(number)
    # torch leaves in the graph a float that a guard has fixed, and Inductor cannot lower that.
    for node in graph.nodes:
        number = value_of(node)
        if _is_known_float(number) and not has_free_symbols(number):
            node.replace_all_uses_with(guard_scalar(number))


def _is_known_float(value: Any) -> bool:
    return isinstance(value, torch.SymFloat) and value.node.has_hint()


def note_guards(shape_env: Any) -> None:
    """Call it once the floats are tensors. Dynamo has forgotten them when a backward compiles."""
    setattr(shape_env, _MARK, bool(guarded_floats(shape_env)))


def rests_on_a_float(shape_env: Any) -> bool:
    """Whether the graph only holds for some values of a float that is one of its inputs.

    AOTAutograd's cache has that value in neither its key nor its guards.
    """
    return getattr(shape_env, _MARK, False)
