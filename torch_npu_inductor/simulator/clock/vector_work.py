"""The arithmetic that elementwise work gives the vector cores, in passes over fp32 elements.

A pass takes a cycle for 64 elements. As on the kernels' clock, an instruction with one tensor takes
one pass, Exp, Ln, Sqrt and one with two tensors take two, and Div takes four. The counts for erf
and GELU are those of Ascend C's `Erf` and CANN's `GeluV2`. The others follow from the formulas.
"""

ELEMENTS_PER_CYCLE = 64

_HAVE_A_SCALAR_FORM = ("add", "sub", "subtract", "mul", "multiply", "maximum", "minimum")
_PASSES = {
    **dict.fromkeys((*_HAVE_A_SCALAR_FORM, "exp", "log", "sqrt"), 2),
    **dict.fromkeys(("exp2", "expm1", "log2", "log10", "log1p"), 3),
    **dict.fromkeys(("div", "divide"), 4),
    "pow": 6,
    "silu": 8,
    "sigmoid": 9,
    "tanh": 11,
    "erf": 37,
    "gelu_tanh": 14,
    "gelu_none": 42,
    # These count for the derivatives. The operators themselves have fitted times.
    "softmax": 12,
    "log_softmax": 10,
    "native_layer_norm": 13,
}


def passes(function: str, with_scalar: bool = False) -> int:
    """For an ATen operator, or a function of Triton's or NumPy's. A derivative costs the same."""
    function = function.strip("_").partition("_backward")[0]
    return 1 if with_scalar and function in _HAVE_A_SCALAR_FORM else _PASSES.get(function, 1)
