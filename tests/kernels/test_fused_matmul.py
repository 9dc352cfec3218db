"""Epilogue trees on each schedule: shapes, strides, broadcasts and refusals."""

import functools
import random
from dataclasses import replace

import pytest
import torch
from fusion_harness import BINARY, UNARY, FusedCase, cast, extra, fused, op, source_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernel_harness import A2, in_fractals, launch_cleanly, loaded, on_both_architectures, with_bias
from kernel_strategies import configs, problems

from catlass_templates import DType, MatmulConfig, Problem, candidates
from catlass_templates.epilogue_tree import MOST_OPERATIONS, PRODUCT, Node
from catlass_templates.operands import needs_epilogue
from catlass_templates.problem import FLOAT_DTYPES
from torch_npu_inductor.toolchain import KernelRefused

HALF, BRAIN, FLOAT = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32
SMALL = MatmulConfig(32, 32, 32, 16)
EXTRAS = HALF, BRAIN, FLOAT
# The dtypes of the operands and of the output. Each architecture has a different pair.
SCHEDULES = {
    "cube": {2201: (HALF, HALF), 3510: (BRAIN, FLOAT)},
    "scaled": {2201: (BRAIN, FLOAT), 3510: (FLOAT, HALF)},
    "split": {2201: (FLOAT, BRAIN), 3510: (HALF, HALF)},
}
on_each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
# Exact on small integers.
ARITHMETIC = op("sub", op("add", op("mul", PRODUCT, extra(0)), extra(1)), extra(2))


def random_tree(draw):
    """Values are used again, so it may be no tree in the strict sense."""
    nodes = [PRODUCT]
    for _ in range(draw.randint(1, 7)):
        name = draw.choice(UNARY + BINARY * 2)
        if name in BINARY:
            other = draw.choice([draw.choice(nodes), extra(draw.randrange(3)), draw.uniform(-2, 2)])
            left, right = draw.sample([nodes[-1], other], 2)
            # At a pole the result would hang on the sign of a zero, which a sum does not fix.
            nodes.append(op(name, left, op("add", right, 0.37) if name == "div" else right))
        elif name == "cast":
            nodes.append(cast(nodes[-1], draw.choice(FLOAT_DTYPES)))
        else:
            nodes.append(op(name, nodes[-1]))
    return op("add", nodes[-1], draw.choice(nodes))


@functools.cache
def trees(schedule, architecture):
    draw = random.Random(f"{schedule} {architecture}")
    return [ARITHMETIC, *(random_tree(draw) for _ in range(5))]


def broadcasts(m, n):
    whole = [(m * n, n, 1), (0, n + 3, 1), (n, 3 * n, 1), (0, 1, 1)]
    return [*whole, (0, 0, 1), (n + 1, 0, 1), (0, 1, 0), (m, 1, 0), (1, 5, 0), (1, 0, 0), (0, 0, 0)]


def prepare(schedule, chip, matmul, plain, strides, tree=ARITHMETIC, offset=0):
    dtype, out_dtype = SCHEDULES[schedule][chip.arch.number]
    if schedule == "scaled" and not needs_epilogue(plain):
        plain = replace(plain, alpha=-2)
    if schedule == "split" and matmul.splits == 1:
        matmul = replace(matmul, splits=3)
    extras = zip(EXTRAS, strides, strict=True)
    problem = fused(replace(plain, dtype=dtype), tree, *extras, out_dtype=out_dtype)
    source = source_of(matmul, problem, chip, trees(schedule, chip.arch.number))
    assert {"cube": " Sum<", "scaled": "ScaledSum<", "split": "SplitK"}[schedule] in source.text
    return source, FusedCase(problem, offset)


@pytest.mark.thorough
@on_both_architectures
@on_each_schedule
@settings(max_examples=40)
@given(data=st.data())
def test_any_tree_tiles_sizes_and_strides(schedule, chip, data):
    dtype, _ = SCHEDULES[schedule][chip.arch.number]
    plain = data.draw(problems(dtype, scaled=schedule != "cube"))
    matmul = data.draw(configs((2, 5, 16) if schedule == "split" else (1,)))
    assume(matmul.why_not(plain, chip) is None)
    strides = [data.draw(st.sampled_from(broadcasts(plain.m, plain.n))) for _ in EXTRAS]
    tree = data.draw(st.sampled_from(trees(schedule, chip.arch.number)))
    offset, cores = data.draw(st.integers(0, 9)), data.draw(st.sampled_from([1, 3, None]))
    source, case = prepare(schedule, chip, matmul, plain, strides, tree, offset)
    case.run(source, chip, cores)
    case.assert_close()


@on_both_architectures
@on_each_schedule
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 37), (37, 1), (19, 37)])
def test_every_broadcast_with_a_tile_larger_than_the_matrix(m, n, schedule, chip):
    plain, kinds = Problem.dense(m, n, 40, op="baddbmm", batch=2), broadcasts(m, n)
    for first in range(len(kinds)):
        strides = (kinds * 2)[first : first + 3]
        source, case = prepare(schedule, chip, MatmulConfig(128, 128, 16, 16), plain, strides)
        case.run(source, chip)
        case.assert_exact()


@on_both_architectures
@pytest.mark.parametrize(
    ("matmul", "m", "n"),
    [
        (MatmulConfig(1024, 16, 16, 16), 1100, 3),  # More rows than an instruction has repeats.
        (MatmulConfig(128, 256, 16, 16), 250, 500),
        (MatmulConfig(128, 256, 16, 16, group=1, a_slots=2), 250, 700),
        (MatmulConfig(128, 256, 16, 16, group=1, along="n", b_slots=2), 300, 500),
        (MatmulConfig(32, 1024, 16, 16), 40, 2100),
    ],
)
def test_tiles_of_many_chunks_and_strips(matmul, m, n, chip):
    for strides in ([(0, 0, 1), (0, 1, 0), (0, n, 1)], [(0, n, 1), (0, 0, 1), (0, 2, 0)]):
        source, case = prepare("cube", chip, matmul, Problem.dense(m, n, 20, op="addmm"), strides)
        case.run(source, chip, cores=2)
        case.assert_exact()


@on_both_architectures
@on_each_schedule
def test_the_product_is_rounded_before_the_tree_and_beta_0_ignores_the_bias(schedule, chip):
    plain = with_bias(Problem.dense(20, 20, 64), (0, 20, 1), beta=0)
    source, case = prepare(schedule, chip, SMALL, plain, [(0, 20, 1)] * 3)
    case.bias.cpu.fill_(torch.nan)
    case.a.cpu[:, 0] = 2048
    case.a.cpu[3, 5], case.a.cpu[4, 5] = torch.inf, torch.nan
    case.run(source, chip)
    case.assert_exact()


@on_both_architectures
@settings(max_examples=10)
@given(sizes=st.tuples(*[st.integers(1, 32)] * 3), batch=st.integers(1, 40), data=st.data())
def test_several_matrices_at_a_time(chip, sizes, batch, data):
    plain = Problem.dense(*sizes, op="baddbmm", batch=batch)
    strides = [data.draw(st.sampled_from(broadcasts(plain.m, plain.n))) for _ in EXTRAS]
    matmul = replace(SMALL, matrices=data.draw(st.sampled_from([2, 5])))
    source, case = prepare("cube", chip, matmul, plain, strides)
    case.run(source, chip, cores=2)
    case.assert_exact()


@on_both_architectures
@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_a_weight_in_fractal_nz(layout, chip):
    plain = Problem.dense(19, 70, 150, layout=layout, op="addmm")
    source, case = prepare("cube", chip, SMALL, plain, [(0, 70, 1)] * 3)
    out, a, b, *rest = case.arguments
    weight = in_fractals(b.mT.clone()).mT if layout == "NT" else in_fractals(b.clone())
    launch_cleanly(source, chip, (out, a, weight, *rest))
    case.assert_exact()


def test_the_largest_tree_as_the_template_offers_it_fits_the_smaller_ub():
    # No value is spent before the last few operations, and constants outnumber the parameters.
    names = ("add", "mul", "sub", "maximum")
    terms = [op(name, extra(index), index + 0.5) for index, name in enumerate(names)]
    tree = op("mul", op("minimum", op("div", PRODUCT, 4), 7), -3)
    for term in terms:
        tree = op("add", term, tree)
    tree = op("mul", tree, tree)
    assert sum(bool(node.args) for node in tree.walk()) == MOST_OPERATIONS
    plain = with_bias(Problem.dense(150, 300, 30, FLOAT), (0, 300, 1), 0.5, 2)
    problem = fused(plain, tree, *[(FLOAT, (0, 300, 1))] * 4)
    source, case = candidates(problem, A2).fitting[0].source(problem, A2), FusedCase(problem)
    assert "Literal" in source.text
    case.run(source, A2)
    case.assert_exact()


@on_both_architectures
def test_the_fixpipe_alone_rounds_a_float_product(chip):
    problem = fused(
        Problem.dense(40, 50, 30, FLOAT, op="addmm"), cast(PRODUCT, HALF), out_dtype=HALF
    )
    source, case = source_of(SMALL, problem, chip), FusedCase(problem)
    case.a.cpu[:4, 0] = torch.tensor([torch.nan, torch.inf, 30000, 1000.3])
    assert source.cores == "cube"
    case.run(source, chip)
    case.assert_exact()


def test_a_second_rounding_is_not_left_to_the_fixpipe():
    for tree, out_dtype in ((PRODUCT, FLOAT), (cast(PRODUCT, BRAIN), BRAIN)):
        problem = fused(Problem.dense(40, 50, 30), tree, out_dtype=out_dtype)
        assert source_of(SMALL, problem, A2).cores == "mixed"


@on_both_architectures
def test_a_tree_needs_three_binaries_at_most_whatever_its_constants_and_broadcasts(chip):
    texts = set()
    for low, high, strides in ((0, 6, (0, 0, 1)), (2, 2, (0, 1, 0)), (-1, 1e9, (0, 0, 0))):
        tree = op("minimum", op("maximum", op("add", PRODUCT, extra(0)), low), high)
        for sizes in ((16, 64, 8192), (512, 512, 512)):
            problem = fused(Problem.dense(*sizes, op="addmm"), tree, (HALF, strides))
            texts |= {c.source(problem, chip).text for c in candidates(problem, chip).fitting}
    assert 1 <= len(texts) <= 3


PLAIN = Problem.dense(32, 32, 32)
TOO_LONG = functools.reduce(lambda x, _: op("neg", x), range(MOST_OPERATIONS + 1), PRODUCT)
RESIDUAL = op("add", PRODUCT, extra(0))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (fused(PLAIN, RESIDUAL, (HALF, (0, 1, 32))), "neither contiguous nor constant"),
        (fused(PLAIN, RESIDUAL, (DType.INT8, (0, 32, 1))), "takes no int8"),
        (fused(PLAIN, RESIDUAL, *[(HALF, (0, 0, 0))] * 5), "more than 4 extras"),
        (fused(PLAIN, RESIDUAL), "extra 0, which is not there"),
        (fused(PLAIN, op("relu", extra(0)), (HALF, (0, 0, 0))), "does not read the product"),
        (fused(PLAIN, TOO_LONG), "more than 12 operations"),
        (fused(PLAIN, PRODUCT, out_dtype=DType.INT8), "takes no int8"),
        (fused(PLAIN, Node("cast", (PRODUCT,), "float64")), "takes no float64"),
        (fused(PLAIN, op("add", PRODUCT, b"1>; //")), "not a real number"),
        (fused(with_bias(PLAIN, (0, 1, 32)), op("relu", PRODUCT)), "the bias's rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_kernel_takes_has_a_reason(problem, reason):
    assert reason in SMALL.why_not(problem, A2)
    assert reason in candidates(problem, A2).reason


def test_sums_that_the_cube_cores_add_say_that_they_take_no_epilogue():
    config = replace(SMALL, stream=True, on_cube=True)
    assert "take no epilogue" in config.why_not(fused(PLAIN, op("relu", PRODUCT)), A2)


@on_both_architectures
@on_each_schedule
def test_a_launch_refuses_other_extras_than_it_can_read(schedule, chip):
    source, case = prepare(schedule, chip, SMALL, PLAIN, [(0, 32, 1)] * 3)
    kernel, (*operands, (first, *others)) = loaded(source, chip), case.arguments
    out = operands[0]
    aliased = [out[:1] if other.dtype == out.dtype else other for other in (first, *others)]
    for extras, reason in [
        ((first.T, *others), "neither contiguous nor constant"),
        ((first[:5], *others), "shapes"),
        ((first.float(), *others), "other dtypes"),
        (others, "other extras"),
        (aliased, "overlaps an input"),
    ]:
        assert reason in kernel.why_not(*operands, extras=tuple(extras))
        with pytest.raises(KernelRefused, match=reason):
            kernel(*operands, extras=tuple(extras))


def test_a_kernel_that_adds_the_bias_on_the_cube_refuses_to_scale():
    source, case = prepare("cube", A2, SMALL, PLAIN, [(0, 32, 1)] * 3)
    out, a, b, *_, extras = case.arguments
    assert "alpha" in loaded(source, A2).why_not(out, a, b, alpha=2, extras=extras)
