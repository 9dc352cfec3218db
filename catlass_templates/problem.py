"""A matmul as plain values, free of torch and Inductor."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from catlass_templates.dtypes import FLOAT_DTYPES, DType
from catlass_templates.epilogue_tree import Node

__all__ = ["FLOAT_DTYPES", "DType", "Extra", "Format", "Problem", "Role", "Strides"]


class _Named(str, Enum):
    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"  # Generated code evaluates it.


class Format(_Named):
    """How a matrix is stored. The strides of one in FRACTAL_NZ are those that torch shows."""

    ND = "ND"
    FRACTAL_NZ = "FRACTAL_NZ"


class Role(_Named):
    """What a tensor is for."""

    A = "a"
    WEIGHT = "weight"
    BIAS = "bias"
    SCALE = "scale"
    """Of each column of a quantised product."""
    TOKEN_SCALE = "token scale"
    """Of each row of a quantised product."""
    GROUP_LIST = "group list"
    LEFT_FACTOR = "left factor"
    """Of a term that is added to a product, as is the next."""
    RIGHT_FACTOR = "right factor"
    NORM_WEIGHT = "norm weight"
    RESIDUAL = "residual"
    """A norm adds it to `a` first."""
    SUM = "sum"
    """Of those two. The kernel writes it."""
    INPUT = "input"
    """An epilogue reads it."""
    OUTPUT = "output"


class Strides(NamedTuple):
    """Steps in elements along an operand's axes. A broadcast or absent axis has step 0."""

    batch: int
    row: int
    column: int


class Extra(NamedTuple):
    """A matmul's group list, or one of its scales."""

    dtype: DType
    strides: Strides
    role: Role = Role.INPUT
    format: Format = Format.ND


@dataclass(frozen=True)
class Problem:
    """`out[batch, m, n] = alpha * a[batch, m, k] @ b[batch, k, n] + beta * bias`.

    `bias` is given as broadcast to the shape of `out`. `op` is the operator's name. `dtype` is that
    of `a`, and of each operand whose own dtype is None. An `epilogue` is short for the `Fusion`
    that stores that function of the product.

    A grouped matmul cuts the axis `grouped_along` into `batch` groups. Its group list has their
    ends or, with `lists_sizes`, their sizes.

    If it is `batch_invariant`, its kernel sums along k in the one order that its dtype and k fix.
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
    b_format: Format = Format.ND
    batch_invariant: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the formula above, in one floating-point dtype, is all there is to it."""
        return self.dtype in FLOAT_DTYPES and not (self.epilogue or self.extras or self.out_dtype)

    @property
    def product_dtype(self) -> DType:
        return self.out_dtype or self.dtype

    @property
    def label(self) -> str:
        """For messages, such as `float16 mm 8x16x24`."""
        return self.labelled(str(self.n))

    def labelled(self, columns: str) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        fractal = " in FRACTAL_NZ" * (self.b_format is Format.FRACTAL_NZ)
        return f"{self.dtype.value} {self.op} {batch}{self.m}x{columns}x{self.k}{fractal}"

    def extra(self, role: Role) -> Extra | None:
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
