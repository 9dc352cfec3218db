"""Finds, in a post-grad FX graph, the elementwise operations that a matmul's kernel could do.

Inductor's scheduler cannot: torch_npu leaves GELU undecomposed, and fuses only its own templates.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from catlass_templates.epilogue_tree import (
    MOST_EXTRAS,
    MOST_OPERATIONS,
    MOST_OUTPUTS,
    Node,
    product,
    walk,
)
from torch_npu_inductor.compat.inductor import lowering
from torch_npu_inductor.inductor.as_eager import casts
from torch_npu_inductor.inductor.fusion import order, translate
from torch_npu_inductor.inductor.fusion.halves import halves_of
from torch_npu_inductor.inductor.fusion.matmuls import (
    FLOATS,
    RESHAPES,
    Matmul,
    are_same,
    before_reshapes,
    is_recomputed,
    users_past_reshapes,
)
from torch_npu_inductor.ops.operands import dtype_name

_SWIGLU = torch.ops.npu.npu_swiglu.default


@dataclass
class Epilogue:
    """`nodes` follow the matmuls in graph order. Each with a tree has a value of the same `shape`.

    Only the last has users beyond them, but the graph may return others too, as it does those that
    it saves for the backward pass. Each extra comes with a flag for each axis of the shape: whether
    it runs along that axis.
    """

    matmuls: Sequence[Matmul]
    shape: tuple[Any, ...]
    trees: dict[fx.Node, Node]
    nodes: list[fx.Node] = field(default_factory=list)
    extras: dict[fx.Node, tuple[bool, ...]] = field(default_factory=dict)

    @property
    def last(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def outputs(self) -> list[fx.Node]:
        """The values that are stored, starting with the last. None is a view of another."""
        returned = (node for node in self.trees if any(user.op == "output" for user in node.users))
        return list(dict.fromkeys(map(before_reshapes, (self.last, *returned))))

    @property
    def names(self) -> tuple[str, ...]:
        """The fused operations, as the user wrote them."""
        valued = (node for node in self.nodes if node in self.trees and not _is_reshape(node))
        return translate.names_of([x for x in valued if self.trees[x].args or translate.is_cast(x)])

    def root_of(self, output: fx.Node) -> Node:
        root = self.trees[output]
        is_the_store = root.op == "cast" and root.value == dtype_name(output.meta["val"].dtype)
        return root.args[0] if is_the_store else root

    def extended(self, node: fx.Node) -> "Epilogue | None":
        """This epilogue with `node`, one of its users, or None if no kernel could do that."""
        value: Any = node.meta.get("val")
        if node.op != "call_function" or not self._is_float_on_device(value) or is_recomputed(node):
            return None
        nodes = [*self.nodes, node]
        grown = replace(self, nodes=nodes, trees=dict(self.trees), extras=dict(self.extras))
        inner = [each for each in node.all_input_nodes if each in self.trees]
        if _is_reshape(node):
            tree = self.trees[inner[0]] if are_same(value.shape[-1:], self.shape[-1:]) else None
        elif all(are_same(each.meta["val"].shape, value.shape) for each in inner):
            tree = translate.tree_of(node, lambda argument: grown._operand(argument, node))
        else:
            tree = None
        if tree is None or len(grown.extras) > MOST_EXTRAS:
            return None
        grown.trees[node] = tree
        operations = sum(bool(step.args) for step in walk(grown.trees.values()))
        return grown if operations <= MOST_OPERATIONS else None

    def is_closed(self, products: int) -> bool:
        """Whether its last value is made of all products, and all others stay within it."""
        if not self.nodes or _is_reshape(self.last):
            return False
        users = (user for node in self.trees if node is not self.last for user in node.users)
        read = {node for node in self.trees[self.last].walk() if node.is_product}
        return (
            all(user in self.trees or user.op == "output" for user in users)
            and len(read) == products
            and len(self.outputs) <= MOST_OUTPUTS
        )

    def _is_float_on_device(self, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.dtype in FLOATS and value.device == self.matmuls[0].call.a.device

    def _operand(self, argument: Any, user: fx.Node) -> Node | None:
        if isinstance(argument, int | float):
            return Node("constant", value=float(argument))
        if not isinstance(argument, fx.Node):
            return None
        if argument in self.trees:
            return _as_read(self.trees[argument], argument.meta["val"].dtype)
        if not self._is_float_on_device(argument.meta.get("val")):
            return None
        axes = _axes_of(argument.meta["val"], user.meta["val"].shape, self.shape)
        if axes is None or self.extras.get(argument, axes) != axes or _is_never_stored(argument):
            return None
        self.extras[argument] = axes
        return Node("extra", value=list(self.extras).index(argument))


def find_epilogues(matmuls: Sequence[Matmul]) -> dict[fx.Node, Epilogue]:
    """Each plain matmul's own epilogue. It reorders the graph, so that extras come first."""
    found: dict[fx.Node, Epilogue] = {}
    claimed: set[fx.Node] = set()
    for matmul in matmuls:
        epilogue = matmul.is_plain and longest_epilogue([matmul], lambda x: x not in claimed)
        if epilogue and order.is_quiet(matmul.node, epilogue.last):
            anchor = max(epilogue.extras, default=matmul.node)
            order.put_after(anchor, [matmul.node, *epilogue.nodes])
            found[matmul.node] = epilogue
            claimed.update(epilogue.nodes)
    return found


def feeds_only_kernels(node: fx.Node) -> bool:
    """Whether each user of `node` becomes a Triton kernel."""
    return all(map(_fuses_with_producer, users_past_reshapes(node)))


def longest_epilogue(
    matmuls: Sequence[Matmul], is_free: Callable[[fx.Node], bool], in_halves: bool = False
) -> Epilogue | None:
    """Of two matmuls, or of one. With `in_halves`, that one's product must be cut in two."""
    epilogue, products = _start(matmuls, in_halves), 2 if in_halves else len(matmuls)
    if epilogue is None or not all(map(is_free, epilogue.nodes)):
        return None
    best = epilogue if epilogue.is_closed(products) else None
    # Nodes compare by their place in the graph.
    waiting = sorted({user for node in epilogue.trees for user in node.users})
    while waiting:
        node = heapq.heappop(waiting)
        if node in epilogue.trees:
            continue
        grown = epilogue.extended(node) if is_free(node) else None
        if grown is None:
            break
        epilogue = grown
        for user in node.users:
            heapq.heappush(waiting, user)
        if epilogue.is_closed(products):
            best = epilogue
    if best is None or (feeds_only_kernels(best.last) and best.last.target is not _SWIGLU):
        return None  # A Triton kernel must run after the matmul anyway, and does this for free.
    keeps_dtype = best.last.meta["val"].dtype == matmuls[0].product.meta["val"].dtype
    return None if best.root_of(best.last).is_product and keeps_dtype else best


def _start(matmuls: Sequence[Matmul], in_halves: bool) -> Epilogue | None:
    first = matmuls[0]
    *rows, n = first.shape
    if not in_halves:
        trees = {matmul.product: product(index) for index, matmul in enumerate(matmuls)}
        return Epilogue(matmuls, first.shape, trees)
    if not (halves := halves_of(first.product)):
        return None
    between, trees = halves
    return Epilogue(matmuls, (*rows, n // 2), trees, sorted([*between, *trees]))


def _as_read(tree: Node, dtype: torch.dtype) -> Node:
    """The value as the next operation gets it."""
    is_rounded = tree.is_product or tree.op == "cast"
    if is_rounded or not casts.rounds_each_step(dtype):
        return tree
    return Node("cast", (tree,), dtype_name(dtype))


def _is_reshape(node: fx.Node) -> bool:
    return node.target in RESHAPES


def _axes_of(extra: torch.Tensor, shape: Any, product_shape: Any) -> tuple[bool, ...] | None:
    """Along which of the product's axes `extra` runs, when it is broadcast to `shape`.

    `shape` is the product's, with its leading axes regrouped. None if strides cannot say it.
    """
    sizes = [1] * (len(shape) - extra.dim()) + list(extra.shape)
    runs = [not statically_known_true(size == 1) for size in sizes]
    if len(product_shape) == 3 and are_same(shape[-2:], product_shape[-2:]):
        groups = [slice(0, -2), slice(-2, -1), slice(-1, None)]
    else:
        groups = [slice(0, -1)] * (len(product_shape) - 1) + [slice(-1, None)]
    if any(any(runs[axes]) and not are_same(sizes[axes], shape[axes]) for axes in groups):
        return None
    if runs[-1] and not statically_known_true(extra.stride(-1) <= 1):
        return None  # It would be read transposed.
    return tuple(any(runs[axes]) for axes in groups)


def _fuses_with_producer(node: fx.Node) -> bool:
    """Whether `node` becomes a Triton kernel, into which Inductor inlines elementwise inputs."""
    tags = set(getattr(node.target, "tags", ()))
    fusible = tags & {torch.Tag.pointwise, torch.Tag.reduction} or translate.is_cast(node)
    return bool(fusible) and node.target not in lowering.fallbacks


def _is_never_stored(node: fx.Node) -> bool:
    """Whether storing `node` would take a kernel that the unfused graph does without."""
    while node.target in RESHAPES and len(node.users) == 1:
        node = node.all_input_nodes[0]
    is_reduction = torch.Tag.reduction in getattr(node.target, "tags", ())
    return len(node.users) == 1 and _fuses_with_producer(node) and not is_reduction
