"""Reads the calls of a graph as Dynamo recorded them, before autograd."""

import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import HigherOrderOperator, OpOverload, tree_leaves
from torch_npu_inductor.inductor.as_eager.nodes import value_of

_OPERATORS = "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor imatmul setitem"
_IN_PLACE = {getattr(operator, name) for name in _OPERATORS.split()}
_WATCHING = "setitem", "register_hook", "retain_grad"
_TRANSFORMS = re.compile("functorch|forward_ad|dual")
_RANDOM = re.compile("rand|multinomial|bernoulli|dropout")


def name_of(node: fx.Node) -> str:
    """Of a method, or a function of torch or Python, however it was spelled. Else empty."""
    if node.op == "call_method":
        return str(node.target).strip("_") if str(node.target).endswith("__") else str(node.target)
    module = getattr(node.target, "__module__", None) or ""
    is_known = module in ("torch", "_operator") or module.startswith(
        ("torch._C", "torch.nn", "torch.f", "torch._tensor")
    )
    return getattr(node.target, "__name__", "") if node.op == "call_function" and is_known else ""


def argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if len(node.args) > place else node.kwargs.get(name, default)


def tensor_of(node: Any) -> torch.Tensor | None:
    value = value_of(node) if isinstance(node, fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def storages_of(*nodes: Any) -> set[torch.UntypedStorage]:
    values = tree_leaves([value_of(node) for node in tree_leaves(nodes)])
    return {
        x.untyped_storage()
        for x in values
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
    }


def written_by(node: fx.Node) -> set[torch.UntypedStorage]:
    """All that it may write to, or whose gradient it may look at."""
    name, target = name_of(node), node.target
    if target in _IN_PLACE or name.endswith("_") or name in _WATCHING or _has_inplace_set(node):
        return storages_of(node.args[:1], node)
    if "out" in node.kwargs:
        return storages_of(node.kwargs["out"])
    if isinstance(target, OpOverload) and not node.is_impure():
        return set()
    is_opaque = isinstance(target, HigherOrderOperator) or (not name and node.op.startswith("call"))
    return storages_of(node.all_input_nodes) if is_opaque else set()


def _has_inplace_set(node: fx.Node) -> bool:
    if not inspect.isfunction(node.target):
        return False
    names = list(inspect.signature(node.target).parameters)
    return "inplace" in names and bool(argument(node, names.index("inplace"), "inplace"))


def has_transforms(graph: fx.Graph) -> bool:
    """Whether it uses torch.func or forward-mode derivatives, for which the head has no rules."""
    called = (node.target for node in graph.nodes if node.op == "call_function")
    names = (f"{getattr(x, '__module__', '')}.{getattr(x, '__name__', '')}" for x in called)
    return any(map(_TRANSFORMS.search, names))


def is_random(node: fx.Node) -> bool:
    return bool(_RANDOM.search(name_of(node)))


def with_gradients(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that run in grad mode."""
    is_enabled = torch.is_grad_enabled()
    for node in graph.nodes:
        if name_of(node) == "_set_grad_enabled":
            is_enabled = bool(node.args[0])
        elif is_enabled:
            yield node
