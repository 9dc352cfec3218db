"""Finds, in a post-grad FX graph, the elementwise operations that a matmul's kernel could do.

Inductor's scheduler cannot: torch_npu leaves GELU undecomposed, and fuses only its own templates.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from catlass_templates.graph.operations import COMPARISONS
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
from torch_npu_inductor.inductor.fusion.reductions import Reduction, reductions_of
from torch_npu_inductor.ops.operands import dtype_name

_SWIGLU = torch.ops.npu.npu_swiglu.default


class Axes(NamedTuple):
    """An extra's length along each axis of the product. Its rows may each serve a block."""

    lengths: tuple[Any, ...]
    in_blocks: bool = False


@dataclass
class Epilogue:
    """`nodes` follow the matmuls in graph order. Each with a tree has a value of the same `shape`.

    Only the last has users beyond them, but the graph may return others too, as it does those that
    it saves for the backward pass. `reductions` are of the last, which is stored only if something
    else reads it.
    """

    matmuls: Sequence[Matmul]
    shape: tuple[Any, ...]
    trees: dict[fx.Node, Node]
    nodes: list[fx.Node] = field(default_factory=list)
    extras: dict[fx.Node, Axes] = field(default_factory=dict)
    reductions: Sequence[Reduction] = ()

    @property
    def last(self) -> fx.Node:
        return self.nodes[-1] if self.nodes else self.matmuls[0].product

    @property
    def all_nodes(self) -> list[fx.Node]:
        return sorted({*self.nodes, *(node for each in self.reductions for node in each.nodes)})

    @property
    def readers(self) -> list[fx.Node]:
        """What reads the last value beyond the kernel."""
        inner = {*self.all_nodes}
        passed = {x for each in self.reductions for x in each.nodes[:-1]}
        return [user for x in (self.last, *passed) for user in x.users if user not in inner]

    @property
    def outputs(self) -> list[fx.Node]:
        """The values that are stored, starting with the last. None is a view of another."""
        returned = (node for node in self.trees if any(user.op == "output" for user in node.users))
        last = [self.last] * (not self.reductions or bool(self.readers))
        reduced = (each.nodes[-1] for each in self.reductions)
        return list(dict.fromkeys(map(before_reshapes, (*last, *reduced, *returned))))

    @property
    def names(self) -> tuple[str, ...]:
        """The fused operations, as the user wrote them."""
        valued = (node for node in self.nodes if node in self.trees and not _is_reshape(node))
        steps = [x for x in valued if self.trees[x].args or translate.is_cast(x)]
        while self.reductions and not self.readers and steps and self.trees[steps[-1]].is_product:
            steps.pop()  # A cast to float32, in which they reduce anyway.
        return *translate.names_of(steps), *(each.name for each in self.reductions)

    def root_of(self, output: fx.Node) -> Node:
        for name, axis, nodes in self.reductions:
            if output is nodes[-1]:
                value = _as_read(self.trees[self.last], self.last.meta["val"].dtype)
                return Node(name, (value,), axis)
        root = self.trees[output]
        is_the_store = root.op == "cast" and root.value == dtype_name(output.meta["val"].dtype)
        return root.args[0] if is_the_store else root

    def extended(self, node: fx.Node) -> "Epilogue | None":
        """This epilogue with `node`, one of its users, or None if no kernel could do that."""
        value: Any = node.meta.get("val")
        is_valued = self._is_float_on_device(value) or _is_comparison(node)
        if node.op != "call_function" or not is_valued or is_recomputed(node):
            return None
        nodes = [*self.nodes, node]
        grown = replace(self, nodes=nodes, trees=dict(self.trees), extras=dict(self.extras))
        inner = [each for each in node.all_input_nodes if each in self.trees]
        if _is_reshape(node):
            tree = self.trees[inner[0]] if are_same(value.shape[-1:], self.shape[-1:]) else None
        elif _is_comparison(node) and not self._compares_exactly(node):
            tree = None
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
            and all(output.meta["val"].dtype in FLOATS for output in self.outputs)
        )

    def with_reductions(self, is_free: Callable[[fx.Node], bool]) -> "Epilogue | None":
        """None if there are none, or if a Triton kernel reads the last value anyway."""
        found = [
            each
            for each in reductions_of(self.last, self.shape)
            if all(is_free(x) and not is_recomputed(x) for x in each.nodes)
        ]
        if not found:
            return None
        grown = replace(self, reductions=found)
        passed = {
            x for each in found for x in each.nodes[:-1] if before_reshapes(x) is not self.last
        }
        is_closed = {user for x in passed for user in x.users} <= {*grown.all_nodes}
        is_read_anyway = any(
            feeds_only_kernels(x) if _is_reshape(x) else _fuses_with_producer(x)
            for x in grown.readers
        )
        operations = sum(bool(step.args) for step in walk(map(grown.root_of, grown.outputs)))
        has_room = len(grown.outputs) <= MOST_OUTPUTS and operations <= MOST_OPERATIONS
        return grown if is_closed and has_room and not is_read_anyway else None

    def _compares_exactly(self, node: fx.Node) -> bool:
        """torch rounds a number to the tensor's dtype first."""
        dtype, *others = {getattr(x.meta.get("val"), "dtype", None) for x in node.all_input_nodes}
        numbers = (x for x in node.args if isinstance(x, int | float))
        return (
            not others
            and dtype in FLOATS
            and all(translate.rounded(x, dtype) == x for x in numbers)
        )

    def _is_float_on_device(self, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.dtype in FLOATS and value.device == self.matmuls[0].call.a.device

    def _operand(self, argument: Any, user: fx.Node) -> Node | None:
        if isinstance(argument, int | float):
            return Node("constant", value=float(argument))
        if not isinstance(argument, fx.Node):
            return None
        if (number := translate.number_of(argument)) is not None:
            return Node("constant", value=number)
        if argument in self.trees:
            return _as_read(self.trees[argument], argument.meta["val"].dtype)
        if not self._is_float_on_device(argument.meta.get("val")):
            return None
        axes = _axes_of(argument.meta["val"], user.meta["val"].shape, self.shape)
        if axes is None or _is_never_stored(argument):
            return None
        if not are_same(self.extras.get(argument, axes).lengths, axes.lengths):
            return None
        self.extras[argument] = axes
        return Node("extra", value=list(self.extras).index(argument))


def find_epilogues(matmuls: Sequence[Matmul]) -> dict[fx.Node, Epilogue]:
    """Each plain matmul's own epilogue. It reorders the graph, so that extras come first."""
    found: dict[fx.Node, Epilogue] = {}
    claimed: set[fx.Node] = set()
    for matmul in matmuls:
        epilogue = matmul.is_plain and longest_epilogue([matmul], lambda x: x not in claimed)
        if epilogue and matmul.is_quiet_until(epilogue.all_nodes[-1]):
            anchor = max(epilogue.extras, default=matmul.node)
            order.put_after(anchor, [matmul.node, *epilogue.all_nodes])
            found[matmul.node] = epilogue
            claimed.update(epilogue.all_nodes)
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
    bare = epilogue if products == 1 else None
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
    if (
        matmuls[0].is_plain
        and (last := best or bare)
        and (reducing := last.with_reductions(is_free))
    ):
        return reducing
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
    is_rounded = tree.is_product or tree.op in ("cast", *COMPARISONS)
    if is_rounded or not casts.rounds_each_step(dtype):
        return tree
    return Node("cast", (tree,), dtype_name(dtype))


def _is_comparison(node: fx.Node) -> bool:
    return translate.operation_of(node) in COMPARISONS


def _is_reshape(node: fx.Node) -> bool:
    return node.target in RESHAPES


def _axes_of(extra: torch.Tensor, shape: Any, product_shape: Any) -> Axes | None:
    """How `extra` runs along the product's axes, when it is broadcast to `shape`.

    `shape` is the product's, with its leading axes regrouped. None if strides cannot say it.
    """
    sizes = [1] * (len(shape) - extra.dim()) + list(extra.shape)
    runs = [not statically_known_true(size == 1) for size in sizes]
    if len(product_shape) == 3 and are_same(shape[-2:], product_shape[-2:]):
        groups = [slice(0, -2), slice(-2, -1), slice(-1, None)]
    else:
        groups = [slice(0, -1)] * (len(product_shape) - 1) + [slice(-1, None)]
    if runs[-1] and not statically_known_true(extra.stride(-1) <= 1):
        return None  # It would be read transposed.
    # As a gate has one row for each sequence of a batch.
    leading = runs[:-1].index(False) if False in runs[:-1] else len(runs) - 1
    is_gate = len(product_shape) == 2 and not any(runs[leading:-1])
    in_blocks = any(any(runs[axes]) and not are_same(sizes[axes], shape[axes]) for axes in groups)
    if in_blocks and not (is_gate and are_same(sizes[:leading], shape[:leading])):
        return None
    return Axes(tuple(math.prod(sizes[axes]) for axes in groups), in_blocks)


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
