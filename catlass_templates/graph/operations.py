"""The one table of what an epilogue can do. A new operation is a row here, and its C++."""

from typing import NamedTuple


class Operation(NamedTuple):
    """`cpp` is a class in csrc/kernels/steps, with what it is made from.

    `cycles` are about those that 64 elements take. ATen's operators named in `aten` compute it when
    they get `keywords`; by default that is the one of its own name.
    """

    arity: int
    cpp: str
    cycles: int
    aten: tuple[str, ...] = ()
    keywords: tuple[tuple[str, str], ...] = ()
    takes_scalar: bool = False
    """Whether it commutes, and has an instruction that takes one side as a scalar."""
    reduces: bool = False
    """Whether it reduces the axis that is its node's value, -1 or -2. Only a store takes that."""


COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
SOFTMAX = "softmax_shift", "softmax_log_sum", "entropy"
"""One step gives all three for each row: its largest element, kept finite; the log-sum-exp of the
elements less that; and the entropy of their softmax."""
QUANTISE = "quantise"
"""It gives the scales of the first output, which holds the same value in 8 bits."""


OPERATIONS = {
    "cast": Operation(1, "Round", 2),
    "neg": Operation(1, "Neg", 1),
    "abs": Operation(1, "Abs", 1),
    "exp": Operation(1, "evg::Exp", 2),
    "relu": Operation(1, "evg::Relu", 1),
    "gelu": Operation(1, "Gelu, Scratch", 18),
    "gelu_tanh": Operation(1, "GeluTanh, Scratch", 13, ("gelu",), (("approximate", "tanh"),)),
    "silu": Operation(1, "Silu, Scratch", 8),
    "sigmoid": Operation(1, "Sigmoid, Scratch", 9),
    "tanh": Operation(1, "Tanh, Scratch", 34),
    "silu_backward": Operation(2, "SiluBackward, Scratch", 19),
    "gelu_backward": Operation(2, "GeluBackward, Scratch", 33),
    "gelu_tanh_backward": Operation(
        2, "GeluTanhBackward, Scratch", 28, ("gelu_backward",), (("approximate", "tanh"),)
    ),
    "add": Operation(2, "evg::Add", 2, takes_scalar=True),
    "sub": Operation(2, "evg::Sub", 2),
    "mul": Operation(2, "evg::Mul", 2, takes_scalar=True),
    "div": Operation(2, "evg::Div", 4),
    "maximum": Operation(2, "evg::Max", 2, ("maximum", "clamp_min"), takes_scalar=True),
    "minimum": Operation(2, "evg::Min", 2, ("minimum", "clamp_max"), takes_scalar=True),
    **{
        name: Operation(2, f"Comparison<AscendC::CMPMODE::{name.upper()}>::Of, Scratch", 5)
        for name in COMPARISONS
    },
    "where": Operation(3, "Where, Scratch", 4),
    "sum": Operation(1, "Total", 4, reduces=True),
    "amax": Operation(1, "Largest", 4, reduces=True),
    "logsumexp": Operation(1, "LogSumExp", 12, reduces=True),
    **{name: Operation(1, "Softmax", 6, reduces=True) for name in SOFTMAX},
    QUANTISE: Operation(1, "Quantise", 10, reduces=True),
}
REDUCTIONS = "sum", "amax", "logsumexp"
"""Those that stand alone."""
