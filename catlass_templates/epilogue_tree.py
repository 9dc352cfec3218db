"""What follows a matmul, as a tree of elementwise operations on its product."""

from collections.abc import Iterable
from dataclasses import dataclass

from catlass_templates.errors import BadTemplate

MOST_EXTRAS = 4
MOST_OPERATIONS = 12
MOST_OUTPUTS = 4
MOST_PRODUCTS = 2

LEAVES = ("product", "extra", "constant")
UNARY = ("cast", "neg", "abs", "exp", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
_ARITY = {op: arity for arity, ops in enumerate((LEAVES, UNARY, BINARY)) for op in ops}


@dataclass(frozen=True, eq=False)
class Node:
    """`op` applied to `args`, in float32. Equal subtrees are one value, computed once.

    "product" is `alpha * a @ b + beta * bias`, rounded to the operands' dtype as it would be if
    it were stored. `value` is the index of an "extra" in `Problem.extras`, the number of a
    "constant", or the name of the dtype through which a "cast" rounds. The root is rounded to the
    output's dtype. NaN and infinities behave as in torch.

    A "product" with a `value` is that of a further weight, counted from 0.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: int | float | str | None = None

    def __post_init__(self) -> None:
        if self.op == "constant" and isinstance(self.value, str):  # JSON has no inf or nan.
            object.__setattr__(self, "value", float(self.value))
        if _ARITY.get(self.op) != len(self.args):
            raise BadTemplate(
                f"An epilogue has no {self.op!r} of {len(self.args)} arguments. "
                f"Its operations are {', '.join(_ARITY)}."
            )

    def walk(self) -> list["Node"]:
        """Each distinct node once, after its arguments."""
        seen: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in seen:
                for argument in node.args:
                    visit(argument)
                seen[node] = None

        visit(self)
        return list(seen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        # Generated code evaluates this, and Python has no literal for inf or nan.
        value = f"float('{self.value}')" if isinstance(self.value, float) else repr(self.value)
        return f"Node({self.op!r}, {self.args!r}, {value})"

    def _key(self) -> tuple[object, ...]:
        # As floats, 0.0 would equal -0.0, and a NaN nothing.
        value = self.value
        return self.op, self.args, float(value).hex() if isinstance(value, int | float) else value


PRODUCT = Node("product")


def product(index: int) -> Node:
    """The product with a problem's weight number `index`, where `b` is number 0."""
    return Node("product", value=index - 1) if index else PRODUCT


def product_index(node: Node) -> int:
    return 0 if node.value is None else int(node.value) + 1


def walk(roots: Iterable[Node]) -> list[Node]:
    """Each distinct node of a graph once, after its arguments."""
    return list(dict.fromkeys(node for root in roots for node in root.walk()))
