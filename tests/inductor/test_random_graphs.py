"""Random programs of matmuls, views, writes, casts and scalars give what they give in eager."""

import os

import pytest
import torch
from compiling import ONLY_CATLASS, seeded
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import torch_npu_inductor

N = 16
EXAMPLES = int(os.environ.get("RANDOM_GRAPHS", "8"))
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Against the largest value of a program. A lost sign, scalar or write is far beyond it.
TOLERANCE = 0.04


def written(x, change):
    change(x)
    return x


def swapped(x, y):
    old = x.clone()
    x.copy_(y.clone())
    y.copy_(old)
    return x


def gated(x, y):
    gate, up = (x @ torch.cat([y, y.T], 1).to(x.dtype) / 4).chunk(2, -1)
    return functional.silu(gate) * up


# Each makes a matrix of N × N from two others and a number.
MATMULS = {
    "mm": lambda x, y, s: x @ y.to(x.dtype),
    "mm in float16": lambda x, y, s: x.half() @ y.half(),
    "linear": lambda x, y, s: functional.linear(x.half(), y.half(), y.half()[1]),
    "linear of a batch": lambda x, y, s: (x.reshape(2, -1, N) @ y.to(x.dtype)).view(N, N),
    "addmm": lambda x, y, s: torch.addmm(x[:, :1], x, y.to(x.dtype), alpha=s, beta=-s),
    "bmm": lambda x, y, s: (x.reshape(2, -1, N) @ y.to(x.dtype).expand(2, N, N)).view(N, N),
    "one row": lambda x, y, s: (x[3:4] @ y.to(x.dtype)) + x,
    "outer": lambda x, y, s: x[:, 2:3] @ y[5:6].to(x.dtype),
    "gated": lambda x, y, s: gated(x, y),
}
VIEWS = {
    "transpose": lambda x, y, s: x.T,
    "reshape": lambda x, y, s: x.reshape(4, -1).reshape(N, N),
    "regroup": lambda x, y, s: x.reshape(4, 4, N).transpose(0, 1).reshape(N, N),
    "rotate": lambda x, y, s: torch.cat([x[:, 4:], x[:, :4]], 1),
    "join": lambda x, y, s: torch.cat([x[:5], y[5:]]),
    "clone": lambda x, y, s: x.clone(),
}
WRITES = {
    "add_": lambda x, y, s: x.add_(y.clone(), alpha=s),
    "mul_": lambda x, y, s: x.mul_(s),
    "shift": lambda x, y, s: written(x, lambda x: x[:-1].copy_(y[1:].clone())),
    "fill a column": lambda x, y, s: written(x, lambda x: x[:, 2].fill_(s)),
    "scatter rows": lambda x, y, s: x.index_copy_(
        0, torch.arange(4, device=x.device) * 3, y[:4].to(x.dtype, copy=True)
    ),
    "swap": lambda x, y, s: swapped(x, y),
}
ELEMENTWISE = {
    **{str(dtype): lambda x, y, s, dtype=dtype: x.to(dtype) for dtype in DTYPES},
    "add": lambda x, y, s: x + y,
    "add a row": lambda x, y, s: torch.add(x, y[0], alpha=s),
    "add to a column": lambda x, y, s: torch.add(y[:, :1], x, alpha=s),
    "sub in a view": lambda x, y, s: torch.sub(x.reshape(2, -1, N), y[7], alpha=s).reshape(N, N),
    "rsub": lambda x, y, s: torch.rsub(x, y, alpha=s),
    "add a number": lambda x, y, s: torch.add(x, s, alpha=2),
    "mul": lambda x, y, s: x * y,
    "scale": lambda x, y, s: x * s,
    "one element": lambda x, y, s: x * y[1, 2],
    "clamp": lambda x, y, s: x.clamp(max=s),
    "relu": lambda x, y, s: x.relu(),
    "gelu": lambda x, y, s: functional.gelu(x, approximate="tanh"),
    "silu times": lambda x, y, s: functional.silu(x) * y,
}
STEPS = {**MATMULS, **VIEWS, **WRITES, **ELEMENTWISE}

# An operand is counted back from the newest value. None stands for the program's own argument.
names = st.one_of(*(st.sampled_from(list(kind)) for kind in (MATMULS, VIEWS, WRITES, ELEMENTWISE)))
steps = st.tuples(
    names, st.integers(0, 3), st.integers(0, 7), st.sampled_from([-2, -0.5, 0, 1, 1.5, None])
)


def as_function(program, returned):
    def function(a, b, c, number):
        values = [a, b, c]
        for name, x, y, scalar in program:
            x, y = (values[-1 - back % len(values)] for back in (x, y))
            values.append(STEPS[name](x, y, number if scalar is None else scalar))
        return values if returned is None else [values[-1], values[-1 - returned % len(values)]]

    return function


def inputs(dtypes, device):
    return [(seeded(N, N, dtype=x, seed=seed) / 2).to(device) for seed, x in enumerate(dtypes)]


@pytest.mark.usefixtures("always_fused")
@settings(max_examples=EXAMPLES)
@given(
    program=st.lists(steps, min_size=4, max_size=10),
    returned=st.integers(0, 5),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 3),
    options=st.sampled_from([ONLY_CATLASS, ONLY_CATLASS, {"max_autotune": False}]),
)
@example([("swap", 0, 1, 0), ("mm", 1, 2, 0), ("add a row", 0, 2, -2)], 0, DTYPES, ONLY_CATLASS)
def test_compiled_equals_eager(program, returned, dtypes, options):
    torch._dynamo.reset()
    function, first = as_function(program, returned), len(torch_npu_inductor.report())
    compiled = torch.compile(function, options=options, fullgraph=True)
    has_a_number = any(scalar is None for *_, scalar in program)
    for number in (0.25, -1.0, 0.75)[: 3 if has_a_number else 1]:
        values = as_function(program, None)(*inputs(dtypes, "cpu"), number)
        bound = TOLERANCE * max(1, *(float(value.abs().max()) for value in values))
        given, on_host = inputs(dtypes, "npu"), inputs(dtypes, "cpu")
        actual, expected = compiled(*given, number) + given, function(*on_host, number) + on_host
        torch.testing.assert_close([x.cpu() for x in actual], expected, rtol=0, atol=bound)
    backends = {result.backend for result in torch_npu_inductor.report()[first:]}
    assert backends <= {"catlass" if options["max_autotune"] else "aten"}
