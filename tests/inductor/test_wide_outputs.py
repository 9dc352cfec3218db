"""`out_dtype=torch.float32`, and `torch._int_mm`."""

import pytest
import torch
from compiling import ONLY_CATLASS, count_of, launches, seeded
from quant_grouped_cases import in_fractals, integers, on_npu

import torch_npu_inductor
from catlass_templates import MatmulConfig

F32 = torch.float32


def run(function, *inputs, options=ONLY_CATLASS, **more):
    """The output, the report's entry, and how often its kernel ran."""
    torch._dynamo.reset()
    compiled = torch.compile(function, options=options, fullgraph=True, **more)
    compiled(*inputs)
    result, before = torch_npu_inductor.report()[-1], launches()
    return compiled(*inputs).cpu(), result, count_of(result.kernel, launches() - before)


def assert_unrounded(actual, exact):
    """Far closer than 16 bits could hold it."""
    assert actual.dtype == F32
    torch.testing.assert_close(
        actual.double(), exact, rtol=1e-5, atol=1e-5 * float(exact.abs().max())
    )


@pytest.mark.parametrize(
    "op, dtype, a, b",
    [
        ("mm", torch.float16, (33, 65), (65, 17)),
        ("mm", torch.float16, (33, 1), (1, 17)),
        ("mm", F32, (33, 65), (65, 17)),
        ("mm", torch.bfloat16, (4, 16384), (16384, 16)),
        ("bmm", torch.float16, (3, 1, 40), (3, 40, 50)),
    ],
)
def test_a_product_in_float32(op, dtype, a, b):
    a, b = seeded(*a, dtype=dtype), seeded(*b, dtype=dtype)
    options = {**ONLY_CATLASS, "coordinate_descent_tuning": True}
    out, result, ran = run(
        lambda a, b: getattr(torch, op)(a, b, out_dtype=F32), *on_npu(a, b), options=options
    )
    assert (result.op, result.backend, ran) == (op, "catlass", 1)
    assert result.aten_time_us > 0 and not any(c.rejected for c in result.candidates[1:])
    assert_unrounded(out, a.double() @ b.double())


@pytest.mark.parametrize(
    "bias, scalars",
    [
        (seeded(17), {}),
        (seeded(17, dtype=F32), {}),
        (seeded(33, 1), {"alpha": -2, "beta": 0.5}),
    ],
)
def test_a_bias_of_either_dtype(bias, scalars):
    a, b = seeded(33, 65), seeded(65, 17)
    out, result, ran = run(
        lambda *x: torch.addmm(*x, out_dtype=F32, **scalars), *on_npu(bias, a, b)
    )
    assert (result.op, result.backend, ran) == ("addmm", "catlass", 1)
    assert_unrounded(out, torch.addmm(bias.double(), a.double(), b.double(), **scalars))


def test_without_max_autotune_the_vendor_computes_it():
    a, b = seeded(33, 65), seeded(65, 17)
    out, result, _ = run(
        lambda a, b: torch.mm(a, b, out_dtype=F32), *on_npu(a, b), options={"max_autotune": False}
    )
    assert "max-autotune is off" in result.reason
    assert_unrounded(out, a.double() @ b.double())


@pytest.mark.parametrize("layout", ["NN", "TT", "fractals"])
def test_int_mm_is_exact(layout):
    a, b = integers(72, 2056), integers(2056, 40)
    a[0], b[:, 0] = -128, -127  # With the next line, an odd sum beyond 2**24, which no float holds.
    a[0, 0] = -127
    inputs = on_npu(*((x.T.contiguous().T for x in (a, b)) if layout == "TT" else (a, b)))
    if layout == "fractals":
        inputs[1] = in_fractals(inputs[1])
    out, result, ran = run(lambda a, b: torch._int_mm(a, b), *inputs, dynamic=layout == "NN")
    assert (result.op, result.backend, result.dtype, ran) == ("_int_mm", "catlass", "int8", 1)
    assert result.aten_time_us is None
    assert torch.equal(out, (a.long() @ b.long()).int())


def test_with_no_vendor_the_host_finds_a_wrong_kernel(monkeypatch):
    source = MatmulConfig.source

    def one_short(config, problem, chip):
        made = source(config, problem, chip)
        short = """struct Short : npu_inductor::gemm::Kernel {
          static aclError Launch(npu_inductor::Call call) {
            call.matmul.b.rows = --call.matmul.a.columns;
            return npu_inductor::gemm::Kernel::Launch(call);
          }
        };
        NPU_INDUCTOR_EXPORT(Short)"""
        text = made.text.replace("NPU_INDUCTOR_EXPORT(npu_inductor::gemm::Kernel)", short)
        return type(made)(**{**vars(made), "text": text})

    monkeypatch.setattr(MatmulConfig, "source", one_short)
    a, b = integers(24, 48), integers(48, 40)
    with pytest.warns(UserWarning, match="wrong result"):
        out, result, _ = run(lambda a, b: torch._int_mm(a, b), *on_npu(a, b))
    assert result.backend == "aten" and "every other candidate was rejected" in result.reason
    assert torch.equal(out, (a.long() @ b.long()).int())
