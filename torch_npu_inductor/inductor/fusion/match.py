"""Finds, in a post-grad FX graph, the elementwise operations that a matmul's kernel could do.

Inductor's scheduler cannot: torch_npu leaves GELU undecomposed, and fuses only its own templates.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from catlass_templates.epilogue_tree import MOST_EXTRAS, MOST_OPERATIONS, PRODUCT, Node
from torch_npu_inductor.compat.inductor import HigherOrderOperator, lowering
from torch_npu_inductor.inductor.fusion import translate
from torch_npu_inductor.ops import operators
from torch_npu_inductor.ops.operands import dtype_name

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass
class Epilogue:
    """`nodes` follow `matmul` in graph order, and only the last has users beyond them.

    Each extra comes with a flag for each axis of the product: whether it runs along that axis.
    """

    matmul: fx.Node
    nodes: list[fx.Node] = field(default_factory=list)
    trees: dict[fx.Node, Node] = field(default_factory=dict)
    extras: dict[fx.Node, tuple[bool, ...]] = field(default_factory=dict)

    @property
    def last(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def tree(self) -> Node:
        root = self.trees[self.last]
        is_the_store = root.op == "cast" and root.value == dtype_name(self.last.meta["val"].dtype)
        return root.args[0] if is_the_store else root

    @property
    def names(self) -> tuple[str, ...]:
        """The fused operations, as the user wrote them."""
        nodes = [node for node in self.nodes if node.target not in RESHAPES]
        return translate.names_of(nodes)

    def extended(self, node: fx.Node) -> "Epilogue | None":
        """This epilogue with `node`, one of its users, or None if no kernel could do that."""
        value: Any = node.meta.get("val")
        if node.op != "call_function" or not self._is_float_on_device(value):
            return None
        grown = Epilogue(self.matmul, [*self.nodes, node], dict(self.trees), dict(self.extras))
        inner = [each for each in node.all_input_nodes if each in self.trees]
        if node.target in RESHAPES:
            keeps_rows = _same(value.shape[-1:], self.matmul.meta["val"].shape[-1:])
            tree = self.trees[inner[0]] if keeps_rows else None
        elif all(_same(each.meta["val"].shape, value.shape) for each in inner):
            tree = translate.tree_of(node, lambda argument: grown._operand(argument, node))
        else:
            tree = None
        if tree is None or len(grown.extras) > MOST_EXTRAS:
            return None
        grown.trees[node] = tree
        return grown if sum(bool(step.args) for step in tree.walk()) <= MOST_OPERATIONS else None

    def is_closed(self) -> bool:
        inner = (self.matmul, *self.nodes[:-1])
        return all(user in self.trees for node in inner for user in node.users)

    def _is_float_on_device(self, value: Any) -> bool:
        device = self.matmul.meta["val"].device
        return isinstance(value, torch.Tensor) and value.dtype in _FLOATS and value.device == device

    def _operand(self, argument: Any, user: fx.Node) -> Node | None:
        if isinstance(argument, int | float):
            return Node("constant", value=float(argument))
        if not isinstance(argument, fx.Node):
            return None
        if argument in self.trees:
            return self.trees[argument]
        if not self._is_float_on_device(argument.meta.get("val")):
            return None
        axes = _axes_of(argument.meta["val"], user.meta["val"].shape, self.matmul.meta["val"].shape)
        if axes is None or self.extras.get(argument, axes) != axes or _is_never_stored(argument):
            return None
        self.extras[argument] = axes
        return Node("extra", value=list(self.extras).index(argument))


def find_epilogues(graph: fx.Graph) -> dict[fx.Node, Epilogue]:
    """Each `npu` matmul's epilogue. It reorders the graph, so that extras are computed first."""
    matmuls = {target for op in operators().values() if op.takes_epilogues for target in op.targets}
    found: dict[fx.Node, Epilogue] = {}
    claimed: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.target in matmuls and node.meta["val"].device.type == "npu":
            epilogue = _longest_epilogue(node, claimed)
            if epilogue and _put_extras_first(epilogue):
                found[node] = epilogue
                claimed.update(epilogue.nodes)
    return found


def feeds_only_kernels(node: fx.Node) -> bool:
    """Whether each user of `node` becomes a Triton kernel."""
    return all(map(_fuses_with_producer, _users_past_reshapes(node)))


def _longest_epilogue(matmul: fx.Node, claimed: set[fx.Node]) -> Epilogue | None:
    best, epilogue = None, Epilogue(matmul, trees={matmul: PRODUCT})
    waiting = sorted(matmul.users)  # Nodes compare by their place in the graph.
    while waiting:
        node = heapq.heappop(waiting)
        if node in epilogue.trees:
            continue
        grown = None if node in claimed else epilogue.extended(node)
        if grown is None:
            break
        epilogue = grown
        for user in node.users:
            heapq.heappush(waiting, user)
        if node.target not in RESHAPES and epilogue.is_closed():
            best = epilogue
    if best is None or feeds_only_kernels(best.last):
        return None  # A Triton kernel must run after the matmul anyway, and does this for free.
    is_identity = best.tree == PRODUCT and best.last.meta["val"].dtype == matmul.meta["val"].dtype
    return None if is_identity else best


def _put_extras_first(epilogue: Epilogue) -> bool:
    """Moves the matmul after its last extra. False if something on the way forbids fusing."""
    matmul = node = epilogue.matmul
    while node is not epilogue.last:
        node = node.next
        streams = (each.meta.get("custom", {}).get("stream") for each in (node, matmul))
        if node.is_impure(impure_random=False) or len(set(streams)) > 1:
            return False
        if isinstance(node.target, HigherOrderOperator):
            return False  # It may write to an operand.
    anchor = max(epilogue.extras, default=matmul)
    if anchor > matmul:
        for moved in reversed([matmul, *(each for each in epilogue.nodes if each < anchor)]):
            anchor.append(moved)
    return True


def _axes_of(extra: torch.Tensor, shape: Any, product_shape: Any) -> tuple[bool, ...] | None:
    """Along which of the product's axes `extra` runs, when it is broadcast to `shape`.

    `shape` is the product's, with its leading axes regrouped. None if strides cannot say it.
    """
    sizes = [1] * (len(shape) - extra.dim()) + list(extra.shape)
    runs = [not statically_known_true(size == 1) for size in sizes]
    if len(product_shape) == 3 and _same(shape[-2:], product_shape[-2:]):
        groups = [slice(0, -2), slice(-2, -1), slice(-1, None)]
    else:
        groups = [slice(0, -1)] * (len(product_shape) - 1) + [slice(-1, None)]
    if any(any(runs[axes]) and not _same(sizes[axes], shape[axes]) for axes in groups):
        return None
    if runs[-1] and not statically_known_true(extra.stride(-1) <= 1):
        return None  # It would be read transposed.
    return tuple(any(runs[axes]) for axes in groups)


def _same(first: Any, second: Any) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def _users_past_reshapes(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _users_past_reshapes(user) if user.target in RESHAPES else (user,)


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
