"""Each operation of an epilogue against torch, in float32."""

import math
from dataclasses import replace

import pytest
import torch
from fusion_harness import BINARY, UNARY, FusedCase, cast, extra, fused, op, source_of, with_tree
from kernel_harness import on_both_architectures
from torch.nn import functional

from catlass_templates import DType, MatmulConfig, Problem
from catlass_templates.epilogue_tree import PRODUCT

aten = torch.ops.aten
SIZES = [0, 1e-30, 1e-8, 1e-3, 0.5, 1, 1.00048828125, 1.00390625, 3, 9, 20, 88, 90, 200, 65519]
SIZES += [65520, 1e10, 1e19, 1e20, 1e38, math.inf]
SPECIAL = torch.tensor([math.nan, *SIZES, *(-size for size in SIZES)])
SWEEP = torch.cat([torch.linspace(-12, 12, 24001), torch.logspace(-30, 1, 1000)])


def slope_of_gelu_tanh(x):
    """torch's float32 gives NaN from 2e19 on, and so may ours at the very end."""
    slope = aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")
    return slope.where(x.abs() < 1e35, math.nan)


# The relative and absolute error that docs/reference/fusion.md gives.
APPROXIMATE = {
    "exp": (torch.exp, 2e-7, 0),
    "gelu": (lambda x: x * torch.special.erfc(-x / math.sqrt(2)) / 2, 1e-7, 1e-6),
    "gelu_tanh": (lambda x: functional.gelu(x, approximate="tanh"), 3e-7, 1e-7),
    "silu": (functional.silu, 3e-7, 0),
    "sigmoid": (torch.sigmoid, 3e-7, 0),
    "tanh": (torch.tanh, 5e-7, 0),
    "1 + tanh": (lambda x: 2 / (1 + torch.exp(-2 * x)), 3e-7, 0),
    "silu_backward": (lambda x: aten.silu_backward(torch.ones_like(x), x), 0, 2e-6),
    "gelu_backward": (lambda x: aten.gelu_backward(torch.ones_like(x), x), 0, 5e-7),
    "gelu_tanh_backward": (slope_of_gelu_tanh, 0, 3e-6),
}
EXACT = {
    **{name: op(name, PRODUCT) for name in UNARY if name not in ("cast", *APPROXIMATE)},
    **{f"cast to {to.value}": cast(PRODUCT, to) for to in (DType.FLOAT16, DType.BFLOAT16)},
    **{name: op(name, PRODUCT, extra(0)) for name in BINARY},
    **{f"{name} a constant": op(name, PRODUCT, 0.3) for name in BINARY},
    **{f"a constant {name}": op(name, 0.3, PRODUCT) for name in ("sub", "div", "minimum")},
}
FUNCTIONS = {name: op(name, PRODUCT) for name in APPROXIMATE if name in UNARY}
FUNCTIONS["1 + tanh"] = op("add", 1, FUNCTIONS["tanh"])
FUNCTIONS |= {name: op(name, 1, PRODUCT) for name in APPROXIMATE if name.endswith("_backward")}
TREES = [*EXACT.values(), *FUNCTIONS.values()]


def computed(tree, values, chip, constant=None):
    """`tree` of each of `values` down the rows and, as its extra, each special value across."""
    columns = len(SPECIAL) if values is SPECIAL else 1
    plain = Problem.dense(len(values), columns, 1, DType.FLOAT32)
    problem = fused(plain, tree, (DType.FLOAT32, (0, 0, 1)))
    source = source_of(MatmulConfig(512, 48, 16, 16), problem, chip, TREES)
    if constant is not None:
        problem = with_tree(problem, op(tree.op, PRODUCT, constant))
        own = source_of(MatmulConfig(512, 48, 16, 16), problem, chip)
        source = replace(source, parameters=(*source.parameters[:-1], own.parameters[-1]))
    case = FusedCase(problem)
    case.a.cpu[:, 0], case.b.cpu[:], case.extras[0].cpu[0] = values, 1, SPECIAL[:columns]
    case.run(source, chip)
    return case


@on_both_architectures
@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_is_exact(name, chip):
    computed(EXACT[name], SPECIAL, chip).assert_exact()


@on_both_architectures
@pytest.mark.parametrize("constant", [-2, 1e-30, 3e38, -math.inf, math.nan])
def test_any_constant_is_a_parameter(constant, chip):
    for name in ("mul", "sub", "maximum"):
        computed(op(name, PRODUCT, 0.3), SPECIAL, chip, constant).assert_exact()


@on_both_architectures
@pytest.mark.parametrize("name", APPROXIMATE)
def test_functions_are_as_accurate_as_documented(name, chip):
    function, relative, absolute = APPROXIMATE[name]
    for values in (SPECIAL, SWEEP):
        got = computed(FUNCTIONS[name], values, chip).output()[:, 0]
        expected = function(values.double())
        expected = torch.where(expected.float().isinf(), expected.float(), expected)
        # Below 1e-36, exp has overflowed in a divisor or may have been flushed to zero.
        tolerance = {"rtol": relative, "atol": absolute or 1e-36}
        torch.testing.assert_close(got.double(), expected, **tolerance, equal_nan=True)


@on_both_architectures
def test_tanh_and_sigmoid_stay_in_their_ranges_and_reach_the_ends(chip):
    for name, least in (("tanh", -1), ("sigmoid", 0)):
        got = computed(FUNCTIONS[name], SWEEP * 10, chip).output()
        assert (got.min(), got.max()) == (least, 1)


def test_constants_are_equal_as_their_bits_are():
    assert op("div", PRODUCT, 0.0) != op("div", PRODUCT, -0.0)
    assert len({op("mul", PRODUCT, float("nan")), op("mul", PRODUCT, float("nan"))}) == 1
