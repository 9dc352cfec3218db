"""Refuses the matches of Inductor's patterns whose replacement would compute something else."""

from collections.abc import Callable
from typing import Any

import torch

from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.compat.inductor import OpOverload, unnamed_keywords
from torch_npu_inductor.inductor.as_eager import attention, casts
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, must_own_its_memory, value_of

# These say where a value lies, and not what it is.
_PLACEMENT = ("device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad")


def is_sound(pattern: str, match: Any) -> bool:
    """`pattern` is the name of its handler, or the name under which it was registered."""
    if not any(map(is_on_npu, match.nodes)):
        return True
    if _drops_a_keyword(match):
        return False
    if pattern.startswith("_sfdp_pattern_"):
        return attention.is_attention(match)
    if {"w1", "b1"} <= match.kwargs.keys():
        return _joins_rows_of_bias(match)
    return pattern not in _CONDITIONS or _CONDITIONS[pattern](match)


def always_reads_its_bias(match: Any) -> bool:
    """At beta = 0, `beta * bias` would let a NaN through."""
    return isinstance(beta := match.kwargs["beta"], int | float) and beta != 0


def _drops_a_keyword(match: Any) -> bool:
    """A pattern matches whatever a keyword is that it does not name, such as `alpha`."""
    for node, name in unnamed_keywords(match):
        if isinstance(node.target, OpOverload) and name not in _PLACEMENT:
            defaults = {x.name: x.default_value for x in schema_of(node.target).arguments}
            if node.kwargs[name] != defaults[name]:
                return True
    return False


def _joins_rows_of_bias(match: Any) -> bool:
    """Freezing joins three layers' weights, and their biases as if each had a value a column."""
    pairs = ((value_of(match.kwargs[kind + index]) for kind in "bw") for index in "123")
    return all(bias.shape == weight.shape[1:] for bias, weight in pairs)


def _keeps_written_casts(match: Any) -> bool:
    inner = (node for node in match.nodes if node is not match.output_node())
    return not any(casts.is_written(node) and casts.loses_bits(node) for node in inner)


def _can_scale_after_the_maximum(match: Any) -> bool:
    scores = value_of(match.kwargs["inp"])
    return (
        match.kwargs["keepdim"]
        and isinstance(scores, torch.Tensor)
        and scores.is_floating_point()
        and not casts.rounds_each_step(scores.dtype)
        and _keeps_written_casts(match)
    )


def _can_add_before_rounding(match: Any) -> bool:
    product, bias = value_of(match.output_node()), value_of(match.kwargs["inp"])
    is_beside_it = getattr(bias, "device", None) == product.device
    return is_beside_it and not casts.rounds_each_step(product.dtype)


_CONDITIONS: dict[str, Callable[[Any], bool]] = {
    "addmm": _can_add_before_rounding,
    "pointless_convert": _keeps_written_casts,
    "mul_softmax_pattern": _can_scale_after_the_maximum,
    "div_softmax_pattern": _can_scale_after_the_maximum,
    "splitwithsizes_cat_replace": lambda match: not must_own_its_memory(match.output_node()),
}
