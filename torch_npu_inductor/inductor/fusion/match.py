"""Finds, in a post-grad FX graph, the elementwise operations that a matmul's kernel could do.

Inductor's scheduler cannot: torch_npu leaves GELU undecomposed, and fuses only its own templates.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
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
from torch_npu_inductor.inductor.fusion.derivatives import derivative_ending_in
from torch_npu_inductor.inductor.fusion.halves import halves_of
from torch_npu_inductor.inductor.fusion.matmuls import (
    FLOATS,
    RESHAPES,
    Matmul,
    are_same,
    before_reshapes,
    fills,
    is_recomputed,
    users_past_reshapes,
)
from torch_npu_inductor.inductor.fusion.reductions import Reduction, reductions_of
from torch_npu_inductor.ops import operators_by_target
from torch_npu_inductor.ops.operands import dtype_name

_SWIGLU = torch.ops.npu.npu_swiglu.default
_DEEPEST_INLINED = 8
_MOST_SEEN = 128


class Axes(NamedTuple):
    """An extra's length along each axis of the product. Its rows may each serve a block."""

    lengths: tuple[Any, ...]
    in_blocks: bool = False


@dataclass
class Epilogue:
    """`nodes` follow the matmuls in graph order. Each with a tree has a value of the same `shape`.

    A value is stored if anything beyond them reads it. A tree may also compute elementwise
    functions of extras. Their nodes are not among these: Inductor drops them if nothing reads them.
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
    def readers(self) -> dict[fx.Node, list[fx.Node]]:
        """Each value that is read beyond the kernel, with what reads it or its views."""
        inner, found = {*self.all_nodes}, defaultdict[fx.Node, list[fx.Node]](list)
        views = (x for each in self.reductions for x in each.nodes[:-1] if _is_reshape(x))
        for value in (*self.trees, *views):
            found[before_reshapes(value)] += (x for x in value.users if x not in inner)
        return {value: users for value, users in found.items() if users}

    @property
    def outputs(self) -> list[fx.Node]:
        """The values that are stored, starting with the last. None is a view of another."""
        read = self.readers
        last = [self.last] * (not self.reductions or self.last in read)
        reduced = (each.nodes[-1] for each in self.reductions)
        return list(dict.fromkeys(map(before_reshapes, (*last, *reduced, *read))))

    @property
    def names(self) -> tuple[str, ...]:
        """The fused operations, as the user wrote them."""
        valued = (node for node in self.nodes if node in self.trees and not _is_reshape(node))
        steps = [x for x in valued if self.trees[x].args or translate.is_cast(x)]
        is_only_reduced = self.reductions and self.last not in self.readers
        while is_only_reduced and steps and self.trees[steps[-1]].is_product:
            steps.pop()  # A cast to float32, in which they reduce anyway.
        return *translate.names_of(steps), *(each.name for each in self.reductions)

    def root_of(self, output: fx.Node) -> Node:
        for name, axis, nodes in self.reductions:
            if output is nodes[-1]:
                value = nodes[0].all_input_nodes[0]
                return Node(name, (_as_read(self.trees[value], value.meta["val"].dtype),), axis)
        root = self.trees[output]
        is_the_store = root.op == "cast" and root.value == dtype_name(output.meta["val"].dtype)
        return root.args[0] if is_the_store else root

    def extended(self, node: fx.Node) -> "Epilogue | None":
        """This epilogue with `node`, one of its users, or None if no kernel could do that."""
        nodes = [*self.nodes, node]
        grown = replace(self, nodes=nodes, trees=dict(self.trees), extras=dict(self.extras))
        tree = None if is_recomputed(node) else grown._tree_of(node, _DEEPEST_INLINED)
        if tree is None or len(grown.extras) > MOST_EXTRAS:
            return None
        grown.trees[node] = tree
        needed = [tree, *(grown.trees[value] for value in grown.readers)]
        return grown if _operations_in(needed) <= MOST_OPERATIONS else None

    def is_closed(self, products: int) -> bool:
        """Whether its last value is made of all products, and a kernel can store all that is read.

        An earlier value is stored only for readers that take it from memory in any case.
        """
        if not (self.nodes or self.reductions) or _is_reshape(self.last):
            return False
        others = (
            x for value, users in self.readers.items() if value is not self.last for x in users
        )
        outputs = self.outputs
        read = {node for node in self.trees[self.last].walk() if node.is_product}
        return (
            not any(map(_is_read_by_a_kernel, others))
            and self._has_its_extras_in_time()
            and len(read) == products
            and len(outputs) <= MOST_OUTPUTS
            and all(output.meta["val"].dtype in FLOATS for output in outputs)
            and _operations_in(map(self.root_of, outputs)) <= MOST_OPERATIONS
        )

    @property
    def branches(self) -> bool:
        """Whether the graph goes on from any value but the last."""
        read = (x for value, users in self.readers.items() if value is not self.last for x in users)
        return any(x.op != "output" for x in read)

    def with_reductions(self, is_free: Callable[[fx.Node], bool]) -> "Epilogue | None":
        """None if there are none, or if a Triton kernel reads the same values anyway."""
        inner = {*self.nodes}
        found = [
            each
            for value in self.trees
            for each in reductions_of(value, self.shape)
            if each.nodes[0] not in inner
            and all(is_free(x) and not is_recomputed(x) for x in each.nodes)
        ]
        if not found:
            return None
        grown = replace(self, reductions=found)
        passed = {
            x for each in found for x in each.nodes[:-1] if before_reshapes(x) not in self.trees
        }
        is_closed = {user for x in passed for user in x.users} <= {*grown.all_nodes}
        is_read_anyway = any(
            feeds_only_kernels(x) if _is_reshape(x) else fuses_with_producer(x)
            for x in grown.readers.get(self.last, ())
        )
        return grown if is_closed and not is_read_anyway else None

    def _has_its_extras_in_time(self) -> bool:
        """Whether they all come before anything reads a result, and so depend on none."""
        inner = {*self.trees, *self.all_nodes}
        first_read = min((x for node in inner for x in node.users if x not in inner), default=None)
        return all(x not in inner and (not first_read or x < first_read) for x in self.extras)

    def _tree_of(self, node: fx.Node, depth: int) -> Node | None:
        """It adds the extras that it needs, and looks for them up to `depth` operations back."""
        value: Any = node.meta.get("val")
        is_valued = self._is_float_on_device(value) or _is_comparison(node)
        if node.op != "call_function" or not is_valued:
            return None
        if _is_reshape(node):
            source = node.all_input_nodes[0]
            if not are_same(value.shape[-1:], source.meta["val"].shape[-1:]):
                return None
            return self.trees.get(source) or self._inlined(source, depth)
        if _is_comparison(node) and not self._compares_exactly(node):
            return None
        inner = (each for each in node.all_input_nodes if each in self.trees)
        if not all(fills(each.meta["val"].shape, value.shape) for each in inner):
            return None
        found = derivative_ending_in(node)
        if found and all(map(self.matmuls[0].is_quiet_until, found.nodes)):
            gradient, x = (self._operand(each, node, depth) for each in (found.gradient, found.x))
            return gradient and x and Node(found.op, (gradient, x))
        return translate.tree_of(node, lambda argument: self._operand(argument, node, depth))

    def _inlined(self, node: fx.Node, depth: int) -> Node | None:
        """The tree of an elementwise result that the unfused graph need not store.

        One that has several users is computed again only if that reads no more tensors.
        """
        is_loose = self._is_unstored(before_reshapes(node)) and feeds_only_kernels(node)
        if not (depth and is_loose and self.matmuls[0].is_quiet_until(node)):
            return None
        trial = replace(self, extras=dict(self.extras))
        tree = trial._tree_of(node, depth - 1)
        read = sum(step.op == "extra" for step in tree.walk()) if tree else 0
        if not read or (read > 1 and len(node.users) > 1):
            return None
        self.extras = trial.extras
        return tree

    def _is_unstored(self, node: fx.Node) -> bool:
        """Whether Inductor may compute it within the kernels that read it."""
        is_reduction = torch.Tag.reduction in getattr(node.target, "tags", ())
        return fuses_with_producer(node) and not is_reduction and node not in self.matmuls[0].totals

    def _is_never_stored(self, node: fx.Node) -> bool:
        """Whether storing `node` would take a kernel that the unfused graph does without."""
        while node.target in RESHAPES and len(node.users) == 1:
            node = node.all_input_nodes[0]
        return len(node.users) == 1 and self._is_unstored(node)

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

    def _operand(self, argument: Any, user: fx.Node, depth: int) -> Node | None:
        if isinstance(argument, int | float):
            return Node("constant", value=float(argument))
        if not isinstance(argument, fx.Node):
            return None
        if (number := translate.number_of(argument)) is not None:
            return Node("constant", value=number)
        value: Any = argument.meta.get("val")
        if argument in self.trees:
            is_copied = translate.is_cast(user) and _is_multiplied(argument)
            return _as_read(self.trees[argument], value.dtype, is_copied)
        is_whole = are_same(getattr(value, "shape", ()), user.meta["val"].shape)
        if is_whole and (tree := self._inlined(argument, depth)):
            return _as_read(tree, value.dtype)
        if not self._is_float_on_device(value):
            return None
        axes = _axes_of(value, user.meta["val"].shape, self.shape)
        if axes is None or self._is_never_stored(argument):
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
        is_alone = matmul.is_plain and not matmul.term
        epilogue = is_alone and longest_epilogue([matmul], lambda x: x not in claimed)
        if epilogue and matmul.is_quiet_until(epilogue.all_nodes[-1]):
            anchor = max(epilogue.extras, default=matmul.node)
            order.put_after(anchor, [matmul.node, *epilogue.all_nodes])
            found[matmul.node] = epilogue
            claimed.update(epilogue.all_nodes)
    return found


def feeds_only_kernels(node: fx.Node) -> bool:
    """Whether each user of `node` becomes a Triton kernel."""
    return all(map(fuses_with_producer, users_past_reshapes(node)))


def longest_epilogue(
    matmuls: Sequence[Matmul], is_free: Callable[[fx.Node], bool], in_halves: bool = False
) -> Epilogue | None:
    """Of two matmuls, or of one. With `in_halves`, that one's product must be cut in two."""
    epilogue, products = _start(matmuls, in_halves), 2 if in_halves else len(matmuls)
    if epilogue is None or not all(map(is_free, epilogue.nodes)):
        return None

    def closed(epilogue: Epilogue) -> Epilogue | None:
        may_reduce = matmuls[0].is_plain and (products == 1 or epilogue.nodes)
        reducing = epilogue.with_reductions(is_free) if may_reduce else None
        return next((x for x in (reducing, epilogue) if x and x.is_closed(products)), None)

    best = closed(epilogue)
    # Nodes compare by their place in the graph.
    waiting = sorted(seen := {user for node in epilogue.trees for user in node.users})
    while waiting and len(seen) < _MOST_SEEN:
        node = heapq.heappop(waiting)
        if node in epilogue.trees or not (is_free(node) and (grown := epilogue.extended(node))):
            continue
        epilogue = grown
        for user in {*node.users} - seen:
            heapq.heappush(waiting, user)
            seen.add(user)
        if (longer := closed(epilogue)) and not (longer.branches and _is_done_anyway(longer)):
            best = longer
    if best is None or _is_done_anyway(best):
        return None
    if best.reductions:
        return best
    keeps_dtype = best.last.meta["val"].dtype == matmuls[0].product.meta["val"].dtype
    return None if best.root_of(best.last).is_product and keeps_dtype else best


def _is_done_anyway(epilogue: Epilogue) -> bool:
    """Whether a Triton kernel must run after the matmul, and does all this for free."""
    last = epilogue.last
    return not epilogue.reductions and feeds_only_kernels(last) and last.target is not _SWIGLU


def _operations_in(trees: Iterable[Node]) -> int:
    return sum(bool(step.args) for step in walk(trees))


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


def _as_read(tree: Node, dtype: torch.dtype, is_from_memory: bool = False) -> Node:
    """The value as the next operation gets it."""
    is_rounded = tree.is_product or tree.op in ("cast", *COMPARISONS) or dtype == torch.float32
    if is_rounded or not (is_from_memory or casts.rounds_each_step(dtype)):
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


def fuses_with_producer(node: fx.Node) -> bool:
    """Whether `node` becomes a Triton kernel, into which Inductor inlines elementwise inputs."""
    tags = set(getattr(node.target, "tags", ()))
    fusible = tags & {torch.Tag.pointwise, torch.Tag.reduction} or translate.is_cast(node)
    return bool(fusible) and node.target not in lowering.fallbacks


def _is_read_by_a_kernel(reader: fx.Node) -> bool:
    """Whether `reader`, or a user of the view that it is, becomes a Triton kernel."""
    users = users_past_reshapes(reader) if _is_reshape(reader) else [reader]
    return any(map(fuses_with_producer, users))


def _is_multiplied(node: fx.Node) -> bool:
    return any(user.target in operators_by_target() for user in users_past_reshapes(node))
