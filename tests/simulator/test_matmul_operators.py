import pytest
import torch
import torch.nn.functional as F
from compiling import run_python, seeded

from torch_npu_inductor.simulator import control


def used_by(work):
    before = control.counters()
    work()
    return control.counters() - before


@pytest.mark.parametrize("b", [(8,), (8, 3), (2, 8, 3), (1, 8, 3)])
@pytest.mark.parametrize("a", [(8,), (5, 8), (2, 5, 8), (4, 1, 5, 8)])
def test_matmul_is_one_task_whatever_the_ranks(a, b):
    a, b = seeded(*a), seeded(*b)
    x, y, out = a.npu(), b.npu(), torch.empty(0).half().npu()
    assert used_by(lambda: torch.matmul(x, y, out=out)).launches == {"aten::matmul": 1}
    for actual in out, x @ y:
        torch.testing.assert_close(actual.cpu(), (a.float() @ b.float()).half())


def test_a_linear_layer_and_its_backward_never_reach_mm():
    x, weight = (seeded(*shape).npu().requires_grad_() for shape in ((2, 5, 8), (3, 8)))
    launches = used_by(lambda: F.linear(x, weight).sum().backward()).launches
    assert launches["aten::matmul"] == 3
    assert "aten::mm" not in launches


def test_matmul_takes_the_time_of_the_mm_or_bmm_that_it_amounts_to():
    a, b = seeded(4, 256, 256).npu(), seeded(4, 256, 256, seed=1).npu()
    pairs = [
        (lambda: a @ b, lambda: torch.bmm(a, b)),
        (lambda: a @ b[0], lambda: torch.mm(a.flatten(0, 1), b[0])),
    ]
    for ours, plain in pairs:
        ours(), plain()  # Both then find their operands in L2.
        assert used_by(ours).busy_us == pytest.approx(used_by(plain).busy_us)


def test_the_compatible_implementation_reaches_mm():
    script = """
        import torch
        from torch_npu_inductor.simulator import control
        x = torch.eye(4).npu()
        x @ x
        print([name for name in control.counters().launches if name.startswith("aten::m")])"""
    assert run_python(script, TORCH_NPU_USE_COMPATIBLE_IMPL=1).stdout.strip() == "['aten::mm']"


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_out_dtype_keeps_the_sums_in_float32(name):
    batch, function = (2,) if name.startswith("b") else (), getattr(torch, name)
    tensors = [seeded(*batch, *shape) for shape in ((5, 7), (5, 64), (64, 7))]
    tensors, scalars = (tensors, {"alpha": 2}) if "add" in name else (tensors[1:], {})
    expected = function(*(tensor.float() for tensor in tensors), **scalars)
    on_device, out = [tensor.npu() for tensor in tensors], torch.empty(0).npu()
    function(*on_device, torch.float32, **scalars, out=out)
    for actual in out, function(*on_device, torch.float32, **scalars):
        torch.testing.assert_close(actual.cpu(), expected)
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        function(*on_device, torch.bfloat16)
