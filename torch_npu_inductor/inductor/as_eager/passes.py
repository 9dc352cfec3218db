"""Hides from a graph pass the nodes that it would rewrite wrongly. It does the rest as usual."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import HigherOrderOperator
from torch_npu_inductor.inductor.as_eager.casts import CAST
from torch_npu_inductor.inductor.as_eager.nodes import (
    base_of,
    is_view,
    must_own_its_memory,
    must_stay_a_copy,
    uses_npu,
    value_of,
)
from torch_npu_inductor.inductor.fusion.matmuls import are_same

aten = torch.ops.aten
_SUMS_AND_PRODUCTS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
_ARITHMETIC = (
    *_SUMS_AND_PRODUCTS,
    *(aten.add.Scalar, aten.sub.Scalar, aten.div.Tensor, aten.rsub.Tensor, aten.rsub.Scalar),
)
_ACTIVATIONS = (aten.gelu.default, aten.silu.default, aten.relu.default, aten.sigmoid.default)
_CONSTRUCTORS = (aten.full.default, aten.arange.default, torch.ops.prims.iota.default)
_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.prod.dim_int)


@contextlib.contextmanager
def hiding_from(name: str, graph: fx.Graph) -> Iterator[None]:
    """For the pass of this name, which is in `MISREAD_BY`."""
    calls = (node for node in graph.nodes if node.op in ("call_function", "call_method"))
    misread = filter(MISREAD_BY[name], calls) if uses_npu(graph) else ()
    hidden = {node: node.target for node in misread}
    for node, target in hidden.items():
        node.target = _disguised(target)
    try:
        yield
    finally:
        for node, target in hidden.items():
            node.target = target


def _disguised(target: Any) -> Any:
    """An equal target that no pass knows."""
    if isinstance(target, str):
        return f"hidden_{target}"

    def hidden(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return hidden


def _changes_dtype(node: fx.Node, source: Any) -> bool:
    return getattr(value_of(source), "dtype", None) != getattr(value_of(node), "dtype", None)


def _is_more_than_it_seems(node: fx.Node) -> bool:
    if node.target not in _ARITHMETIC:
        return False
    # Inductor adds 0 to a complex tensor in order to resolve its conjugation.
    return bool(node.kwargs) or value_of(node).is_complex()


def _has_more_than_tensors_and_numbers(node: fx.Node) -> bool:
    if node.target not in (*_ARITHMETIC, *_ACTIVATIONS):
        return False
    has_a_size = not all(isinstance(value_of(x), torch.Tensor) for x in node.all_input_nodes)
    # The node's copy would also lack Inductor's mark that it is to be rounded.
    return bool(node.kwargs) or has_a_size or config.emulate_precision_casts


def _widens_its_arguments(node: fx.Node, used: int) -> bool:
    """Whether a `where` is larger than its first `used` arguments."""
    if node.target is not aten.where.self:
        return False
    shape = torch.broadcast_shapes(*(value_of(x).shape for x in node.args[:used]))
    return not are_same(shape, value_of(node).shape)


def _needs_64_bits_or_its_own_result(node: fx.Node) -> bool:
    if node.target in _CONSTRUCTORS:
        # 0.0 and -0.0 would be taken for one constant.
        return must_own_its_memory(node) or any(repr(x) == "-0.0" for x in node.args)
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    # Beside an int32 tensor, a number or a tensor without axes is cut to 32 bits.
    is_cut = (
        abs(x) >= 2**31 if isinstance(x, int) else getattr(x, "ndim", 0) == 0
        for x in map(value_of, node.args)
    )
    return node.target in _SUMS_AND_PRODUCTS or any(is_cut)


def _is_beside_its_source(node: fx.Node) -> bool:
    """Whether it is a copy that a user's in-place operator gets together with the original."""
    if node.target is not aten.clone.default:
        return False
    operators = (user for user in _readers(node) if isinstance(user.target, HigherOrderOperator))
    source = base_of(node.all_input_nodes[0])
    return any(source in map(base_of, user.all_input_nodes) for user in operators)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else (user,)


def _is_no_plain_bag(node: fx.Node) -> bool:
    if node.target is aten.slice.Tensor:
        return node.args[4:] not in ((), (1,))
    return node.target in _REDUCTIONS and bool(node.kwargs)


def _may_be_cast_to_int64(node: fx.Node) -> bool:
    if node.op == "call_method" and not isinstance(value_of(node.args[0]), torch.Tensor):
        return True  # It would ask a number for its dtype.
    is_cast = node.target in ("to", torch.arange)
    return is_cast and getattr(value_of(node), "dtype", None) == torch.int64


MISREAD_BY: dict[str, Callable[[fx.Node], bool]] = {
    # Inductor's. It takes `view(dtype)` for a change of shape.
    "sink_cat_after_pointwise": lambda x: x.target == "view" and _changes_dtype(x, x.args[0]),
    # Inductor's too. It would return `x` itself for `x + zeros`.
    "remove_no_ops": lambda x: x.target in _ARITHMETIC and must_stay_a_copy(x),
    "remove_noop_ops": _is_beside_its_source,
    # The rest are torch_npu's. These two drop `alpha`, and GELU's `approximate`.
    "fold_four_op_pass": _is_more_than_it_seems,
    "fold_sink_view": _has_more_than_tensors_and_numbers,
    # These drop a change of dtype or of shape.
    "fold_reduce": lambda x: (
        x.target in _REDUCTIONS and (_changes_dtype(x, x.args[0]) or must_stay_a_copy(x))
    ),
    "fold_slice": lambda x: (
        x.target is aten.slice_scatter.default
        and (_changes_dtype(x, x.args[1]) or must_stay_a_copy(x))
    ),
    "broadcast_const_mask_compress": lambda x: _widens_its_arguments(x, used=1),
    "masked_add_compose_pass": lambda x: (
        _widens_its_arguments(x, used=2)
        or (x.target is aten.where.self and _changes_dtype(x, x.args[1]))
    ),
    "batch_embedding_fusion_pass": _is_no_plain_bag,
    # These compute in int32 what was int64. The second also compares `a` with `b` for `a - b`.
    "dtype_optimal_pass": _may_be_cast_to_int64,
    "fold_iota_arithmetic_pass": _needs_64_bits_or_its_own_result,
    # It returns a tensor for its copy too, or makes a `roll`, which nothing can lower.
    "cat_to_view_pass": lambda x: x.target is aten.cat.default,
    # A NaN times a mask's 0 is NaN.
    "bool_cast_mul_to_where_pass": lambda x: (
        x.target is aten.mul.Tensor and value_of(x).is_floating_point()
    ),
    # These put a tensor in the place of its copy. The last two run while writes are still in the
    # graph, and one of them counts a negative index from the wrong end.
    "fold_cast": lambda x: x.target is CAST and must_stay_a_copy(x),
    "fold_clone": lambda x: (
        _is_beside_its_source(x) or (x.target is aten.clone.default and must_stay_a_copy(x))
    ),
    "cat_slice_cat_fold_pass": lambda x: x.target in (torch.cat, torch.concat),
    "pad_slice_fold": lambda x: getattr(x.target, "__name__", None) == "pad",
}
