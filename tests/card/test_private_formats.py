"""On Ascend 950, torch_npu's `copy_` takes no private format. Nothing of ours may need it to."""

import dataclasses
import types

import pytest
import torch
from compiling import run_python
from kernel_harness import A2, ASCEND_950

from catlass_templates import DType, Problem
from catlass_templates.problem import Format
from catlass_templates.usual_problems import QUANT_MATMUL, dense_problem
from torch_npu_inductor.device.formats import format_of, in_fractals, in_plain_format, written_back
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.simulator.aten import formats as simulated

pytestmark = pytest.mark.simulator
MATRIX = torch.arange(40 * 24).view(40, 24).half()


@pytest.fixture
def copies_as_on(monkeypatch):
    torch.npu.init()

    def choose(chip):
        monkeypatch.setattr(simulated, "runtime", types.SimpleNamespace(chip=lambda: chip))

    return choose


COPIES = {
    "into it": lambda fractal: fractal.copy_(MATRIX.npu()),
    "from the host": lambda fractal: fractal.copy_(MATRIX),
    "out of it": lambda fractal: MATRIX.npu().copy_(fractal),
    "a transpose to the host": lambda fractal: fractal.T.cpu().T,
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_the_simulator_refuses_it_on_ascend_950_alone(copies_as_on, copy):
    fractal = in_fractals(MATRIX.npu())
    copies_as_on(A2)
    assert torch.equal(copy(fractal).cpu(), MATRIX)
    copies_as_on(ASCEND_950)
    with pytest.raises(RuntimeError, match=r"Ascend950.*internal format"):
        copy(fractal)
    assert torch.equal(fractal.cpu(), MATRIX)


def test_ascend_950_casts_though_it_never_allows_private_formats():
    script = """
        import torch, torch_npu
        from torch_npu_inductor.device.formats import format_of, in_fractals
        print(format_of(in_fractals(torch.ones(32, 32, dtype=torch.int8).npu())).value)
    """
    done = run_python(script, NPU_INDUCTOR_SIM_CHIP=ASCEND_950.name)
    assert done.stdout.strip() == "FRACTAL_NZ" and "allow_internal_format" not in done.stderr


@pytest.mark.parametrize(
    "problem",
    [Problem.dense(8, 40, 24, layout="NT"), dense_problem(QUANT_MATMUL, 8, 40, 64, DType.INT8)],
    ids=["float16", "int8"],
)
def test_a_sample_weight_is_filled_where_it_lies(copies_as_on, problem):
    copies_as_on(ASCEND_950)
    problem = dataclasses.replace(problem, b_format=Format.FRACTAL_NZ)
    operator = operator_for(problem)
    operands = operator.operands(problem, torch.device("npu"))
    address = operands.tensors.b.data_ptr()
    operands.fill()
    assert operands.tensors.b.data_ptr() == address and operands.inputs_are_intact()
    expected = operator.product_on_host(problem, operands.tensors.on_host())
    assert expected.any()
    torch.testing.assert_close(operator.product(problem, operands.tensors).cpu(), expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[3:20, 5:]])
def test_an_update_reaches_its_view_and_no_more(copies_as_on, view):
    copies_as_on(ASCEND_950)
    weight, expected = in_fractals(MATRIX.npu()), MATRIX.clone()
    written_back(view(weight), in_plain_format(view(weight)).neg_())
    view(expected).neg_()
    assert format_of(weight) is Format.FRACTAL_NZ and torch.equal(weight.cpu(), expected)
