"""Draws problems and configs for the kernels' property tests."""

import dataclasses

from hypothesis import assume
from hypothesis import strategies as st
from kernel_harness import assert_computes, with_bias

from catlass_templates import MatmulConfig, Problem, Strides

SIZES = st.one_of(st.sampled_from([1, 2, 8, 15, 16, 17, 64]), st.integers(1, 300))


@st.composite
def layouts(draw, batch, rows, columns, is_output=False):
    transposed = not is_output and draw(st.booleans())
    lines, length = (columns, rows) if transposed else (rows, columns)
    step = length + draw(st.sampled_from([0, 0, 1, 5, 16]))
    batch_step = lines * step
    batching = draw(st.sampled_from(["dense", "permuted"] + ["shared"] * (not is_output)))
    if batching == "permuted":
        batch_step, step = step, step * batch
    elif batching == "shared":
        batch_step = 0
    return Strides(batch_step, 1, step) if transposed else Strides(batch_step, step, 1)


@st.composite
def problems(draw, dtype, scaled=False, sizes=SIZES, batches=(1, 1, 2, 3)):
    m, n, k, batch = draw(sizes), draw(sizes), draw(sizes), draw(st.sampled_from(batches))
    a, b = draw(layouts(batch, m, k)), draw(layouts(batch, k, n))
    out = draw(layouts(batch, m, n, is_output=True))
    problem = Problem("bmm" if batch > 1 else "mm", m, n, k, dtype, a, b, out, batch)
    biases = [None, (0, 0, 1), (n + 3, 0, 1)]
    if not scaled:
        bias = draw(st.sampled_from(biases))
        return with_bias(problem, bias) if bias else problem
    biases += [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 7, 0), (0, n + 1, 1), (m * n, n, 1)]
    alpha, beta = draw(st.sampled_from([1, -2, 0.25])), draw(st.sampled_from([1, 0.5, 0, -3]))
    bias = draw(st.sampled_from(biases))
    return with_bias(problem, bias, alpha, beta) if bias else dataclasses.replace(problem, alpha=-2)


def configs(splits=(1,)):
    return st.builds(
        MatmulConfig,
        m=st.sampled_from([16, 32, 48, 128, 256]),
        n=st.sampled_from([16, 48, 64, 128, 256, 320]),
        k=st.sampled_from([16, 48, 64, 128]),
        l0_k=st.sampled_from([16, 32, 48]),
        stages=st.integers(2, 4),
        group=st.integers(1, 4),
        along=st.sampled_from("mn"),
        splits=st.sampled_from(splits),
        stagger=st.booleans(),
        bypass=st.booleans(),
    )


def check_drawn(data, chip, problem, config):
    problem, config = data.draw(problem), data.draw(config)
    assume(config.why_not(problem, chip) is None)
    cores, offset = data.draw(st.sampled_from([1, 3, None])), data.draw(st.integers(0, 9))
    assert_computes(config, problem, chip, cores, offset)
