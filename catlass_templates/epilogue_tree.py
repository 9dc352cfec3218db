"""What follows a matmul, as a tree of elementwise operations on its product."""

from collections.abc import Iterable
from dataclasses import dataclass

from catlass_templates.errors import BadTemplate
from catlass_templates.graph.operations import OPERATIONS

MOST_EXTRAS = 4
MOST_OPERATIONS = 12
MOST_OUTPUTS = 4
MOST_PRODUCTS = 2

_ARITY = dict.fromkeys(("product", "half", "extra", "constant"), 0)
_ARITY |= {name: operation.arity for name, operation in OPERATIONS.items()}


@dataclass(frozen=True, eq=False)
class Node:
    """`op` applied to `args`, in float32. Equal subtrees are one value, computed once.

    "product" is the result of a matmul, rounded as it would be if it were stored, and a "half" is
    one of the halves of its columns. `value` says which of those it is, or which input an "extra"
    is. It is also the number of a "constant", and the name of the dtype through which a "cast"
    rounds. NaN and infinities behave as in torch. A comparison gives 1 or 0.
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

    @property
    def number(self) -> int:
        return int(self.value or 0)

    @property
    def is_product(self) -> bool:
        return self.op in ("product", "half")

    @property
    def axis(self) -> int | None:
        """The one that it reduces, if any."""
        return self.number if self.args and OPERATIONS[self.op].reduces else None

    def walk(self) -> list["Node"]:
        return walk([self])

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
HALVES = Node("half", value=0), Node("half", value=1)
SWIGLU = Node("mul", (Node("silu", HALVES[:1]), HALVES[1]))


def product(number: int) -> Node:
    return Node("product", value=number or None)


def walk(roots: Iterable[Node]) -> list[Node]:
    """Each distinct node of a graph once, after its arguments."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for argument in node.args:
                visit(argument)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)
