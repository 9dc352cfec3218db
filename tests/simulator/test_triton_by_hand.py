import pytest
import torch
import triton
import triton.language as tl
from compiling import launches


@triton.jit
def scale_rows(x, bias, out, factor, count: tl.int64, BLOCK: tl.constexpr = 8):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = (offsets < count) & (factor != 0)
    values = tl.load(x + offsets, mask) * factor + (count << 40 >> 40)
    if bias is not None:
        values += tl.load(bias)
    tl.store(out + offsets, values, mask)


@pytest.mark.parametrize(("factor", "with_bias"), [(2.0, True), (2.0, False), (0.0, False)])
def test_a_kernel_runs_in_order_with_other_work(factor, with_bias):
    x, out = torch.arange(20.0, device="npu"), torch.zeros(24, device="npu")
    before = launches()
    launch = scale_rows[lambda given: (triton.cdiv(given["count"], given["BLOCK"]),)]
    launch(x, x[3:] if with_bias else None, out, factor, count=20, multibuffer=True)
    launched = launches() - before
    expected = [2 * n + 20 + 3 * with_bias if factor else 0 for n in range(20)]
    assert (out.tolist(), launched) == ([*expected, 0, 0, 0, 0], {"scale_rows": 1})


def test_autotuning_runs_on_the_simulated_clock():
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    tuned = triton.autotune(configs, key=["count"])(scale_rows)
    x, out = torch.ones(20, device="npu"), torch.zeros(20, device="npu")
    tuned[(1,)](x, None, out, 3.0, 20)
    assert out.tolist() == [23] * 20
    assert set(tuned.configs_timings) == set(configs)


def test_do_bench_gives_the_simulated_time():
    def milliseconds(count):
        x = torch.ones(count, device="npu")
        return triton.testing.do_bench(lambda: x + x, warmup=0.01, rep=0.05)

    assert 0 < milliseconds(8) < milliseconds(1 << 22) < 1


@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_a_tensor_that_is_elsewhere_is_refused(device):
    x = torch.ones(8, device="npu")
    with pytest.raises(ValueError, match=f"out is on {device}"):
        scale_rows[(1,)](x, None, x.to(device), 1.0, 8)
