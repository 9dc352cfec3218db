import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from compiling import seeded
from torch._inductor.utils import run_and_get_code

from torch_npu_inductor.simulator import control, runtime
from torch_npu_inductor.simulator.clock.launch import launch_on
from torch_npu_inductor.simulator.clock.vector_model import rates_on

X = seeded(33, 65, dtype=torch.float32)

FUNCTIONS = {
    "softmax": (lambda x: (x * 2).softmax(-1), X),
    "layer norm": (lambda x: F.layer_norm(x + 1, (65,)).t().contiguous(), X.half()),
    "reductions": (lambda x: ((x + 1).argmax(1), (x + 1).min(0), x.var(1), x.sum()), X),
    "math": (lambda x: (x.erf(), x.abs() ** 1.5, x.tanh(), (x * 4).round(), x.sigmoid()), X),
    "nan": (lambda x: ((x + 0.99).log().amax(1), (1 / x.relu()).bfloat16()), X),
    "bf16": (lambda x: (F.silu(x), x > 0, (x * 8).long(), x.half()), X.bfloat16()),
    "several blocks": (lambda x: (x + x[0], x.amax(1)), seeded(1500, 1030, dtype=torch.float32)),
    "a size with no divisor": (lambda x: x * 2, seeded(1_048_583, dtype=torch.float32)),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def triton_launches(before, device=0):
    launches = (control.counters(device) - before).launches
    return sum(count for name, count in launches.items() if name.startswith("triton_"))


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels_match_eager(name):
    function, x = FUNCTIONS[name]
    before = control.counters()
    tolerances = {"atol": 4e-3, "rtol": 4e-3} if x.dtype == torch.half else {}
    assert_same(torch.compile(function)(x.npu()), function(x), **tolerances)
    assert triton_launches(before) > 0


def test_bf16_rounds_to_nearest_even():
    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1.999, 1e-40, 3.4e38, -torch.inf])
    assert torch.equal(torch.compile(lambda x: x.bfloat16())(x.npu()).cpu(), x.bfloat16())


def test_kernels_are_in_torch_npus_own_style_and_serve_any_size():
    def function(x):
        return (x + x[0]).softmax(-1), (x * x).sum(0)

    compiled = torch.compile(function, dynamic=True)
    _, (code,) = run_and_get_code(compiled, X.npu())
    assert "BLOCK_SUB" in code
    compiled(X.npu())
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in seeded(300, 17, dtype=torch.float32), seeded(5, 300, dtype=torch.float32):
            assert_same(compiled(x.npu()), function(x), atol=1e-4, rtol=1e-4)


def test_max_autotune_replays_aten_and_triton_on_the_second_device():
    def function(x):
        return (x @ x.t()).relu() + 1

    compiled = torch.compile(function, mode="max-autotune")
    for seed in range(4):
        x, before = seeded(32, 48, dtype=torch.float32, seed=seed), control.counters(1)
        assert_same(compiled(x.to("npu:1")), function(x))
    assert triton_launches(before, 1) == 1
    launches = (control.counters(1) - before).launches
    assert launches["aten::mm"] == 1
    assert "aten::_foreach_copy_" in launches  # Into the graph's own input.
    assert torch.npu.current_device() == 0


def test_a_training_step_with_dropout_follows_the_devices_seed():
    compiled = torch.compile(lambda x: F.dropout(x, 0.5).sum())

    def gradient(seed):
        torch.manual_seed(seed)
        x = torch.ones(1000, device="npu", requires_grad=True)
        total = compiled(x)
        total.backward()
        assert x.grad.sum() == total
        return x.grad.tolist()

    assert gradient(0) == gradient(0) != gradient(1)
    assert 400 < gradient(0).count(2) < 600


def test_a_kernel_is_charged_only_for_the_part_of_a_tensor_that_it_reads():
    def busy_us(rows):
        compiled = torch.compile(lambda x: x[:4] * 2, dynamic=False)
        x = torch.zeros(rows, 512, device="npu")
        compiled(x)
        before = control.counters()
        compiled(x)
        return (control.counters() - before).busy_us

    assert busy_us(8192) == pytest.approx(busy_us(4), rel=0.01)


def test_a_kernel_is_charged_for_its_arithmetic():
    compiled, x = torch.compile(lambda x: x.erf() * 2), torch.zeros(512, 512, device="npu")
    compiled(x)
    before, chip = control.counters(), runtime.chip()
    compiled(x)
    fixed_ns = launch_on(chip).time_ns(0, chip.vector_cores) + rates_on(chip).latency_ns
    expected = fixed_ns / 1e3 + x.numel() * (37 + 1) / 64 / chip.vector_cores / chip.mhz
    assert (control.counters() - before).busy_us == pytest.approx(expected, rel=1e-3)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def running_maximum(source, target, stride, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(target + index, tl.associative_scan(tl.load(source + index * stride), 0, _larger))


def test_a_users_kernel_runs_and_cannot_leave_device_memory():
    @torch.compile
    def function(x, stride):
        out = torch.empty_like(x)
        running_maximum[(1,)](x, out, stride, 16)
        return out

    x = X[0, :16]
    assert_same(function(x.npu(), 1), x.cummax(0).values)
    with pytest.raises(RuntimeError, match="not in one device allocation"):
        function(x.npu(), 1 << 26).cpu()


def test_a_few_programs_give_a_large_kernel_s_time_and_integers_are_still_computed():
    x = torch.ones(8 << 20, device="npu")

    def run(function, timing_only):
        torch._dynamo.reset()
        compiled = torch.compile(function, options={"fx_graph_cache": False})
        before = control.counters()
        runtime.load().npuSimL2Clear(0)
        with control.timing_only(timing_only):
            result = compiled(x)
        return result, (control.counters() - before).busy_us

    def in_place(x):
        x.add_(3).sqrt_()

    run(torch.neg, True)  # A process's first compile copies Inductor's own constants.
    _, sampled_us = run(in_place, True)
    assert (x == 2).sum().item() == len(x) // 2
    assert run(in_place, False)[1] == pytest.approx(sampled_us, abs=0.01)
    assert torch.equal(run(lambda x: (x * 8).int(), True)[0], (x * 8).int())
