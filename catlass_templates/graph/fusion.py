"""Matmuls of one left operand, what comes before them, and what is stored of their products."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from catlass_templates.dtypes import FP8_DTYPES
from catlass_templates.epilogue_tree import HALVES, PRODUCT, Node, product, walk
from catlass_templates.graph.operations import QUANTISE
from catlass_templates.problem import DType, Problem, Role, Strides
from catlass_templates.tiling import MX_PAIR_DEPTH

T = TypeVar("T")
_SHARED = Role.A, Role.TOKEN_SCALE, Role.GROUP_LIST
_FACTORS = Role.LEFT_FACTOR, Role.RIGHT_FACTOR
WRITTEN = Role.OUTPUT, Role.SUM


class Slot(NamedTuple):
    """A tensor of a launch: input, output or weight `number`, or that weight's bias or scale."""

    role: Role
    number: int = 0


@dataclass(frozen=True)
class Input:
    """What an "extra" node reads. It is broadcast to the product's shape.

    With `blocks`, it has that many rows, each for an equal block of the product's. An input may be
    the first output itself, and so a store adds to its tensor.
    """

    dtype: DType
    strides: Strides
    blocks: int = 0


@dataclass(frozen=True)
class Store:
    """An output: the value of `node`, rounded to `dtype`.

    With an `index`, the output has `rows` rows, and that input says where each of the value's goes.
    """

    node: Node
    dtype: DType
    strides: Strides
    index: int | None = None
    rows: int = 0


@dataclass(frozen=True)
class Norm:
    """An RMS norm in float32. If it `rounds`, it does so before its weight as well as after.

    Gemma's `adds_one` to the weight. A `residual` is added first, and the rounded sum is an output.
    """

    epsilon: float
    rounds: bool = False
    adds_one: bool = False
    residual: bool = False


@dataclass(frozen=True)
class Prologue:
    """Makes the matmuls' `a` of rows like these: by any `norm`, and then for 8-bit matmuls by the
    vendor's dynamic quantiser, which also makes their tokens' scales."""

    dtype: DType
    strides: Strides
    norm: Norm | None = None


@dataclass(frozen=True)
class Fusion:
    """Each of `matmuls` is as its operator would be called with no fusion.

    `terms` is empty, or has for each of them None or a thin `mm` of its own operands, whose product
    is added to that one's before it is rounded. Matmuls that `are_apart` lie side by side, and
    each has an `a` of its own, of one shape.
    """

    matmuls: tuple[Problem, ...]
    stores: tuple[Store, ...]
    inputs: tuple[Input, ...] = ()
    prologue: Prologue | None = None
    terms: tuple[Problem | None, ...] = ()
    are_apart: bool = False

    @classmethod
    def of(cls, problem: "Problem | Fusion") -> "Fusion":
        if isinstance(problem, Fusion):
            return problem
        store = Store(problem.epilogue or PRODUCT, problem.product_dtype, problem.out)
        return cls((replace(problem, epilogue=None),), (store,))

    @classmethod
    def side_by_side(cls, matmuls: Sequence[Problem], prologue: Prologue | None = None) -> "Fusion":
        """Each product is an output, as those of q, k and v are."""
        stores = (Store(product(i), x.product_dtype, x.out) for i, x in enumerate(matmuls))
        return cls(tuple(matmuls), tuple(stores), prologue=prologue)

    @functools.cached_property
    def slots(self) -> dict[Slot, DType]:
        """Its tensors in the order of a launch, each with its dtype. No other code knows it."""
        first, prologue = self.matmuls[0], self.prologue
        rows = (prologue or first).dtype
        slots = {Slot(Role.OUTPUT): self.stores[0].dtype, Slot(Role.A): rows}
        for number, matmul in enumerate(self.matmuls):
            slots |= {Slot(Role.A, number): matmul.dtype} if self.are_apart else {}
            slots[Slot(Role.WEIGHT, number)] = matmul.dtype
            if matmul.bias:
                slots[Slot(Role.BIAS, number)] = matmul.bias_dtype or matmul.dtype
            slots |= {self._slot(extra.role, number): extra.dtype for extra in matmul.extras}
        for number, term in enumerate(self.terms):
            slots |= {Slot(role, number): term.dtype for role in _FACTORS if term}
        if prologue:
            slots.pop(Slot(Role.TOKEN_SCALE), None)
        if self.norm:
            slots[Slot(Role.NORM_WEIGHT)] = rows
        slots |= {Slot(Role.RESIDUAL): rows} if self.stores_sum else {}
        slots |= {Slot(Role.INPUT, i): each.dtype for i, each in enumerate(self.inputs)}
        slots |= {Slot(Role.OUTPUT, i): each.dtype for i, each in enumerate(self.stores)}
        return slots | ({Slot(Role.SUM): rows} if self.stores_sum else {})

    def in_order(
        self, operands: Sequence[Mapping[Role, T]], inputs: Sequence[T], outputs: Sequence[T] = ()
    ) -> list[T]:
        """For a launch, given each matmul's `operands`. With no `outputs`, those are left out.

        A norm's operands are the first matmul's, and its sum is the last output.
        """
        given = {Slot(role, i): x for i, own in enumerate(operands) for role, x in own.items()}
        given |= {Slot(Role.INPUT, i): x for i, x in enumerate(inputs)}
        given |= {Slot(Role.OUTPUT, i): x for i, x in enumerate(outputs)}
        given |= {Slot(Role.SUM): x for x in outputs[-1:]}
        return [given[slot] for slot in self.slots if outputs or slot.role not in WRITTEN]

    def with_role(self, role: Role, values: Sequence[T]) -> list[T]:
        """Some of `values`, which are in the order of a launch."""
        return [x for slot, x in zip(self.slots, values, strict=True) if slot.role is role]

    def of_matmul(self, number: int, values: Sequence[T]) -> dict[Role, T]:
        """Those of them that are its operands."""
        pairs = zip(self.slots, values, strict=True)
        own = ((slot.role, x) for slot, x in pairs if slot == self._slot(slot.role, number))
        return {role: x for role, x in own if role not in (Role.INPUT, Role.OUTPUT)}

    @property
    def norm(self) -> Norm | None:
        return self.prologue.norm if self.prologue else None

    @property
    def stores_sum(self) -> bool:
        return bool(self.norm and self.norm.residual)

    @property
    def quantises(self) -> bool:
        return bool(self.prologue) and self.matmuls[0].dtype.itemsize == 1

    @property
    def after_norm(self) -> "Fusion":
        """What is left for a kernel if the norm is one of its own."""
        rows = self.prologue
        left = Prologue(rows.dtype, self.matmuls[0].a) if rows and self.quantises else None
        return replace(self, prologue=left)

    @property
    def parts(self) -> tuple[Problem, ...]:
        """The matmuls that run if it is not fused: its own, and then its terms."""
        return *self.matmuls, *filter(None, self.terms)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return walk(store.node for store in self.stores)

    @property
    def products(self) -> list[Node]:
        """The leaves that come from the cube."""
        is_merged = any(node.op == "half" for node in self.nodes)
        return [*HALVES] if is_merged else list(map(product, range(len(self.matmuls))))

    @property
    def is_side_by_side(self) -> bool:
        return len(self.matmuls) > 1 and [store.node for store in self.stores] == self.products

    @property
    def requantises(self) -> bool:
        """Whether its outputs are one value in 8 bits, and the scales of that."""
        return self.stores[-1].node.op == QUANTISE

    @property
    def widths(self) -> list[int]:
        """The columns of each value that has tiles of its own."""
        if self.is_side_by_side:
            return [matmul.n for matmul in self.matmuls]
        return [self.matmuls[0].n * len(self.matmuls) // len(self.products)]

    def shape_of(self, store: Store) -> tuple[int, int]:
        shape = [store.rows or self.matmuls[0].m]
        shape.append(self.widths[store.node.number if self.is_side_by_side else 0])
        if store.dtype is DType.FLOAT8_E8M0FNU:
            shape[1] //= MX_PAIR_DEPTH
        elif store.node.axis:
            shape[store.node.axis] = 1
        return shape[0], shape[1]

    @property
    def without_saved_values(self) -> "Fusion":
        """Without the values on the epilogue's way that it stores, as for a backward pass."""
        first, *others = self.stores
        on_the_way = {*first.node.walk(), *self.products}
        on_the_way |= {x for store in others if not store.node.axis for x in walk(store.node.args)}
        kept = first, *(x for x in others if x.node not in on_the_way or x.index is not None)
        return self if self.is_side_by_side else replace(self, stores=kept)

    @property
    def operations(self) -> tuple[str, ...]:
        """Those of its epilogue. One that only changes the dtype is a cast."""
        casts = ["cast"] * (self.stores[0].dtype is not self.matmuls[0].product_dtype)
        names = [node.op for node in self.nodes if node.args] or casts
        names += ["scatter"] * any(store.index is not None for store in self.stores)
        return tuple(names)

    @property
    def before_the_matmuls(self) -> tuple[str, ...]:
        norm = "add_rms_norm" if self.stores_sum else "rms_norm"
        quantiser = "dynamic_mx_quant" if self.matmuls[0].dtype in FP8_DTYPES else "dynamic_quant"
        return *[norm] * bool(self.norm), *[quantiser] * self.quantises

    @property
    def beside_the_epilogue(self) -> tuple[str, ...]:
        """The names of what else it does than matmuls and an epilogue."""
        return *self.before_the_matmuls, *["low_rank"] * bool(self.terms)

    @property
    def names(self) -> tuple[str, ...]:
        """Those, and the epilogue's operations."""
        return *self.beside_the_epilogue, *self.operations

    @property
    def label(self) -> str:
        """For messages, such as `float16 mm 8x16x24 with relu`."""
        label = self.matmuls[0].labelled("+".join(str(matmul.n) for matmul in self.matmuls))
        return f"{label} with {', '.join(self.names)}" if self.names else label

    def _slot(self, role: Role, number: int) -> Slot:
        return Slot(role, 0 if role in _SHARED and not self.are_apart else number)


Computation = Problem | Fusion
"""What one kernel computes."""


def first_matmul(computation: Computation) -> Problem:
    return computation.matmuls[0] if isinstance(computation, Fusion) else computation
