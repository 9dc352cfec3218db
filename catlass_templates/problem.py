"""A matmul as plain values, free of torch and Inductor."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from catlass_templates.dtypes import FLOAT_DTYPES, DType
from catlass_templates.epilogue_tree import PRODUCT, Node, product, walk

__all__ = ["FLOAT_DTYPES", "DType", "Extra", "Format", "Output", "Problem", "Role", "Strides"]


class _Named(str, Enum):
    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"  # Generated code evaluates it.


class Format(_Named):
    """How a matrix is stored. The strides of one in FRACTAL_NZ are those that torch shows."""

    ND = "ND"
    FRACTAL_NZ = "FRACTAL_NZ"


class Role(_Named):
    """What an extra is for."""

    INPUT = "input"
    """The epilogue reads it. It is broadcast to the output's shape."""
    SCALE = "scale"
    """Of each column of an int8 product."""
    TOKEN_SCALE = "token scale"
    """Of each row of an int8 product."""
    GROUP_LIST = "group list"
    WEIGHT = "weight"
    """One more `b`, and so one more product. A scale or bias that follows it is its own."""
    BIAS = "bias"


class Strides(NamedTuple):
    """Steps in elements along an operand's axes. A broadcast or absent axis has step 0."""

    batch: int
    row: int
    column: int


class Extra(NamedTuple):
    """An input beyond `a`, `b` and `bias`."""

    dtype: DType
    strides: Strides
    role: Role = Role.INPUT
    format: Format = Format.ND


class Output(NamedTuple):
    """A result of `n` columns: the value of the epilogue's node `root`."""

    root: Node
    dtype: DType
    n: int
    strides: Strides


class Weight(NamedTuple):
    """`b` or a further weight, of `n` columns, with what belongs to it."""

    n: int
    strides: Strides
    format: Format
    bias: Extra | None = None
    scale: Extra | None = None


@dataclass(frozen=True)
class Problem:
    """`out[batch, m, n] = alpha * a[batch, m, k] @ b[batch, k, n] + beta * bias`.

    `bias` is given as broadcast to the shape of `out`. `op` is the operator's name. An `epilogue`
    is applied to that sum, and `more_outputs` are other values of the same graph. `dtype` is that
    of `a`, and of each operand whose own dtype is None.

    A grouped matmul cuts the axis `grouped_along` into `batch` groups. Its group list has their
    ends or, with `lists_sizes`, their sizes.

    If `b` is `merged`, its two halves are two weights, and the outputs are half as wide. An `a` of
    another `a_dtype` is first quantised to `dtype`, row by row. `product_dtype` is what an int8
    product is rounded to before an epilogue, if not the output's dtype.
    """

    op: str
    m: int
    n: int
    k: int
    dtype: DType
    a: Strides
    b: Strides
    out: Strides
    batch: int = 1
    bias: Strides | None = None
    alpha: float = 1.0
    beta: float = 1.0
    allow_hf32: bool = False
    epilogue: Node | None = None
    extras: tuple[Extra, ...] = ()
    out_dtype: DType | None = None
    bias_dtype: DType | None = None
    grouped_along: Literal["m", "k"] | None = None
    lists_sizes: bool = False
    b_dtype: DType | None = None
    b_format: Format = Format.ND
    more_outputs: tuple[Output, ...] = ()
    merged: bool = False
    a_dtype: DType | None = None
    product_dtype: DType | None = None

    @property
    def is_fused(self) -> bool:
        return bool(self.epilogue or self.more_outputs or self.a_dtype)

    @property
    def is_plain(self) -> bool:
        """Whether the formula above, in one floating-point dtype, is all there is to it."""
        more = self.is_fused or self.extras or self.out_dtype or self.b_dtype
        return self.dtype in FLOAT_DTYPES and not more

    @property
    def outputs(self) -> tuple[Output, ...]:
        n = self.n // 2 if self.merged else self.n
        first = Output(self.epilogue or PRODUCT, self.out_dtype or self.dtype, n, self.out)
        return first, *self.more_outputs

    @property
    def is_side_by_side(self) -> bool:
        """Whether each of several weights has its product as an output, as q, k and v do."""
        roots = [output.root for output in self.outputs]
        return len(roots) > 1 and roots == [product(index) for index in range(len(roots))]

    @property
    def saves_values(self) -> bool:
        """Whether it also stores values on the epilogue's way, as for a backward pass."""
        return bool(self.more_outputs) and not self.is_side_by_side

    @property
    def weights(self) -> tuple[Weight, ...]:
        bias = self.bias and Extra(self.bias_dtype or self.dtype, self.bias, Role.BIAS)
        weights = [Weight(self.n, self.b, self.b_format, bias)]
        widths = iter([output.n for output in self.more_outputs if self.is_side_by_side])
        for extra in self.extras:
            if extra.role is Role.WEIGHT:
                weights.append(Weight(next(widths, self.n), extra.strides, extra.format))
            elif extra.role is Role.BIAS:
                weights[-1] = weights[-1]._replace(bias=extra)
            elif extra.role is Role.SCALE:
                weights[-1] = weights[-1]._replace(scale=extra)
        return tuple(weights)

    @property
    def products(self) -> int:
        return 1 + self.merged + sum(extra.role is Role.WEIGHT for extra in self.extras)

    @property
    def rounds_products_to(self) -> DType:
        if self.dtype is not DType.INT8:
            return self.dtype
        return self.product_dtype or self.out_dtype or self.dtype

    @property
    def fused_operations(self) -> tuple[str, ...]:
        """Any quantising, then those in its epilogue. One that only changes the dtype is a cast."""
        names = [node.op for node in walk(output.root for output in self.outputs) if node.args]
        return *["dynamic_quant"] * bool(self.a_dtype), *(names or ["cast"] * bool(self.epilogue))

    @property
    def label(self) -> str:
        """For messages, such as `float16 mm 8x16x24 with relu`."""
        batch = f"{self.batch} of " if self.batch > 1 else ""
        fused = f" with {', '.join(self.fused_operations)}" if self.fused_operations else ""
        n = "+".join(str(weight.n) for weight in self.weights)
        fractal = " in FRACTAL_NZ" * (self.b_format is Format.FRACTAL_NZ)
        return f"{self.dtype.value} {self.op} {batch}{self.m}x{n}x{self.k}{fractal}{fused}"

    def extra(self, role: Role) -> Extra | None:
        """The first extra with that role."""
        return next((extra for extra in self.extras if extra.role is role), None)

    @classmethod
    def dense(
        cls,
        m: int,
        n: int,
        k: int,
        dtype: DType = DType.FLOAT16,
        layout: str = "NN",
        op: str = "mm",
        batch: int = 1,
    ) -> "Problem":
        """Unpadded operands. `layout` has an N or a T (transposed) for each of `a` and `b`."""

        def strides(rows: int, columns: int, order: str) -> Strides:
            matrix = rows * columns if op in ("bmm", "baddbmm") else 0
            return Strides(matrix, 1, rows) if order == "T" else Strides(matrix, columns, 1)

        a, b, out = strides(m, k, layout[0]), strides(k, n, layout[1]), strides(m, n, "N")
        bias = Strides(0, 0, 1) if op in ("addmm", "baddbmm") else None
        return cls(op, m, n, k, dtype, a, b, out, batch, bias)
