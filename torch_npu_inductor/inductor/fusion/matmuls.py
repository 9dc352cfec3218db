"""The matmuls of a post-grad FX graph, as far as fusion must know them before they are lowered."""

import operator
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from catlass_templates.problem import Role
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.inductor.fusion import order, translate
from torch_npu_inductor.ops import Call, Operand, Operator, operators_by_target

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
SHARED_ROLES = (Role.GROUP_LIST, Role.TOKEN_SCALE)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


class Term(NamedTuple):
    """A thin product that is added to another. `nodes` lead from it and the other to their sum."""

    matmul: "Matmul"
    nodes: list[fx.Node]


@dataclass(eq=False)
class Matmul:
    """`product` is `node`, the one item of the list that it returns, or its sum with a `term`.

    The `value` of each operand of `call` is its node. `stretches` are the graph's, as `order`
    numbers them, and `totals` are all such sums in it.
    """

    node: fx.Node
    product: fx.Node
    operator: Operator
    call: Call
    stretches: Mapping[fx.Node, int]
    term: Term | None = None
    totals: Container[fx.Node] = ()

    def is_quiet_until(self, other: fx.Node) -> bool:
        return self.stretches[self.node] == self.stretches[other]

    @property
    def shape(self) -> tuple[Any, ...]:
        """Of the product, as kernels see it."""
        shape = (self.node if self.term else self.product).meta["val"].shape
        return (shape[:-1].numel(), shape[-1]) if self.call.folds_rows else tuple(shape)

    @property
    def is_plain(self) -> bool:
        """Whether it has no scales and no groups."""
        return not self.call.extras

    @property
    def own_operands(self) -> list[fx.Node]:
        """Those that it has in common with no other matmul of the same `a`."""
        own = self.call.b, self.call.bias, self.call.extras.get(Role.SCALE)
        factors = self.term.matmul.call.inputs if self.term else ()
        return [operand.value for operand in (*own, *factors) if operand]

    @property
    def left_side(self) -> Hashable:
        """Equal for matmuls that one kernel can compute together."""
        call = self.call
        shared = call.a, *(call.extras.get(role) for role in SHARED_ROLES)
        kind = call.b.dtype, call.b.rank, call.batch, call.lists_sizes, call.folds_rows
        origins = (x and origin_of(x.value, self.stretches) for x in shared)
        return *origins, *kind, self.product.meta["val"].dtype

    @property
    def has_a_row_of_bias_at_most(self) -> bool:
        bias = self.call.bias
        is_row = not bias or not self.is_plain or bias.shape[-2:-1] in ((), (1,))
        return is_row and self.call.alpha == self.call.beta == 1


def fusible_matmuls(graph: fx.Graph) -> Iterator[Matmul]:
    """Those on `npu` with a floating-point product.

    What `checkpoint` recomputes is left out, since it must come out the same in two graphs that
    would fuse it differently.
    """
    known = operators_by_target()
    stretches = order.stretches(graph)
    for node in graph.nodes:
        if node.op != "call_function" or node.target not in known or is_recomputed(node):
            continue
        found = known[node.target]
        product = next(iter(node.users), node) if found.returns_list else node
        value = product.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.device.type != "npu":
            continue
        call = found.read_call(node.target, *fx.map_arg((node.args, node.kwargs), _operand))
        is_whole = product is node or (len(node.users) == 1 and item_of(product) == 0)
        is_along_k = Role.GROUP_LIST in call.extras and call.b.rank == 2
        if is_whole and value.dtype in FLOATS and not is_along_k and not call.why_no_problem():
            yield Matmul(node, product, call.variant or found, call, stretches)


def is_recomputed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTED


def item_of(node: fx.Node) -> Any:
    """The index, if `node` takes an item of a list."""
    return node.args[1] if node.target is operator.getitem else None


def before_reshapes(node: fx.Node) -> fx.Node:
    while node.target in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def users_past_reshapes(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from users_past_reshapes(user) if user.target in RESHAPES else (user,)


def are_same(first: Any, second: Any) -> bool:
    """Whether two shapes are, whatever their symbols turn out to be."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def fills(shape: Any, whole: Any) -> bool:
    """Whether `shape` broadcasts to `whole` and repeats nothing.

    torch_npu drops a view that only adds leading axes of size 1, as at a batch of one token.
    """
    return are_same([*[1] * (len(whole) - len(shape)), *shape], whole)


def _operand(node: fx.Node) -> Any:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return value
    shape = tuple(optimization_hint(size, config.unbacked_symint_fallback) for size in value.shape)
    return Operand(shape, (), value.dtype, value.device, value=node)


def origin_of(node: fx.Node, stretches: Mapping[fx.Node, int]) -> Hashable:
    """Each linear layer has its own view of its input, and under autocast its own cast.

    A cast is a copy, and a reshape may be one. Two copies differ if a write came between them.
    """
    source, copied_after = node, set()
    while source.target in RESHAPES:
        copied_after.add(stretches[source])
        source = source.all_input_nodes[0]
    origin: Hashable = source
    if translate.is_cast(source):
        copied_after.add(stretches[source])
        origin = origin_of(source.all_input_nodes[0], stretches)
    value = node.meta["val"]
    return origin, frozenset(copied_after), str(value.shape), value.dtype
