import time

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

from catlass_templates import DType, MatmulConfig, Problem, chip_named
from catlass_templates.chips import CHIPS
from torch_npu_inductor.simulator import ascendc, control, runtime
from torch_npu_inductor.simulator.clock import launch, matmul_model, vector_model
from torch_npu_inductor.simulator.clock.matmul_model import Matmul
from torch_npu_inductor.simulator.fit_matmul_model import missed_bytes
from torch_npu_inductor.toolchain import Kernel

CHIP = runtime.chip()
LAUNCH, GAP_US = launch.launch_on(CHIP), launch.GAP_NS / 1e3


def empty(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype, device="npu")


def flush():
    empty(2 * CHIP.l2_bytes, dtype=torch.uint8).zero_()


def record():
    event = torch.Event("npu", enable_timing=True)
    event.record()
    return event


def elapsed_us(work):
    start = record()
    work()
    end = record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def busy_us(work):
    with control.timing_only():
        before = control.counters()
        work()
        return (control.counters() - before).busy_us


def test_events_read_the_same_time_however_slow_the_host():
    x = empty(64)
    assert elapsed_us(lambda: (x.zero_(), time.sleep(0.02))) == elapsed_us(x.zero_)


def test_short_tasks_show_launch_gaps_unless_a_long_task_or_a_graph_hides_them():
    x, graph = empty(64).zero_(), torch.npu.NPUGraph()

    def ten_fills():
        for _ in range(10):
            x.zero_()

    work = busy_us(ten_fills)
    assert work < 40
    assert elapsed_us(ten_fills) == pytest.approx(10 * 10 + 5)
    flush()
    assert elapsed_us(ten_fills) == pytest.approx(work + 9 * GAP_US, abs=0.01)
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        ten_fills()
    assert elapsed_us(graph.replay) == pytest.approx(10 + work + 9 * GAP_US, abs=0.01)


def test_polling_answers_by_the_hosts_clock_and_soon_ends():
    flush()
    stream = torch.accelerator.current_stream()
    event = record()
    assert not stream.query()
    answers = [event.query() for _ in range(12)]
    assert (answers[0], answers[-1]) == (False, True)
    assert stream.query()


def test_a_fill_flushes_the_l2_for_matmuls():
    a, b, out = empty(16, 4096), empty(4096, 4096), empty(16, 4096)
    flush()
    cold, warm = (busy_us(lambda: torch.mm(a, b, out=out)) for _ in range(2))
    assert cold > 1.5 * warm
    flush()
    assert busy_us(lambda: torch.mm(a, b, out=out)) == pytest.approx(cold)


@pytest.mark.parametrize("n", [1024, 8192])
def test_the_fit_assumes_the_cache_state_that_the_simulator_reaches(n):
    matmul = Matmul(128, n, 4096, a_pitch=4096, b_pitch=4096)
    a, out, weights = empty(128, 4096), empty(128, n), [empty(n, 4096) for _ in range(6)]
    for _ in range(2):
        total = busy_us(lambda: [torch.mm(a, weight.t(), out=out) for weight in weights])
    missed = missed_bytes(matmul, "6_weights_rotated", CHIP)
    predicted = matmul_model.time_ns(matmul, missed, CHIP, matmul_model.coefficients(CHIP))
    assert total / 6 == pytest.approx(predicted / 1e3, rel=0.01)


def test_fp32_is_slower_than_hf32_and_that_than_fp16():
    def product(dtype):
        x = empty(2048, 2048, dtype=dtype)
        return busy_us(lambda: x @ x)

    full = product(torch.float32)
    torch.npu.matmul.allow_hf32 = True
    try:
        assert full > 1.5 * product(torch.float32) > 2.25 * product(torch.half)
    finally:
        torch.npu.matmul.allow_hf32 = False


def test_heavy_elementwise_work_is_charged_for_its_arithmetic():
    x, out = empty(2048, 2048).zero_(), empty(2048, 2048).zero_()
    light, heavy = (busy_us(lambda f=f: f(x, out=out)) for f in (torch.neg, torch.erf))
    passes = 37 + 2
    fixed_ns = LAUNCH.time_ns(0, CHIP.vector_cores) + vector_model.rates_on(CHIP).latency_ns
    arithmetic_us = x.numel() * passes / 64 / CHIP.vector_cores / CHIP.mhz
    assert heavy == pytest.approx(fixed_ns / 1e3 + arithmetic_us, 1e-3)
    assert light < heavy / 2


def cold_us(work):
    flush()
    return busy_us(work)


@pytest.mark.parametrize(("shape", "tile"), [((16, 16, 64), 16), ((16, 64 * 24, 64), 64)])
def test_a_short_matmul_gains_nothing_by_being_ours(shape, tile):
    m, n, k = shape
    a, b, out = empty(m, k), empty(n, k).t(), empty(m, n)
    problem = Problem.dense(m, n, k, DType.FLOAT16, "NT")
    kernel = Kernel(MatmulConfig(16, tile, 64, 64).source(problem, CHIP), CHIP)
    assert cold_us(lambda: kernel(out, a, b)) > cold_us(lambda: torch.mm(a, b, out=out)) - 0.3


def test_the_shortest_operators_take_about_their_published_times():
    x, row, codes = empty(64, 64), empty(1, 2048), empty(32, 256, dtype=torch.int8)
    weight, scale = empty(256, 512, dtype=torch.int8), empty(512, dtype=torch.float32)
    published_us = {
        1.91: lambda: x @ x,
        1.5: lambda: x[0] + x[0],
        3.5: lambda: torch_npu.npu_swiglu(row),
        4.2: lambda: torch_npu.npu_rms_norm(row, row[0]),
        7.8: lambda: torch_npu.npu_quant_matmul(codes, weight, scale, output_dtype=torch.half),
    }
    assert [cold_us(work) for work in published_us.values()] == pytest.approx(
        list(published_us), rel=0.3
    )


@pytest.mark.parametrize("sizes", [(0, 8, 8, 1), (8, 0, 8, 1), (8, 8, 0, 1), (8, 8, 8, 0)])
def test_an_empty_matmul_takes_little_more_than_its_launch(sizes):
    assert 0 < matmul_model.task_time(Matmul(*sizes), 0, CHIP) < 2500


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B4", "Ascend950PR_9589"])
@pytest.mark.parametrize("shape", [(3072, 2048, 4096), (3072, 2048, 16384), (128, 15360, 4096)])
def test_a_plain_kernel_and_the_vendor_follow_the_same_rules(chip, shape):
    (m, n, k), chip = shape, chip_named(chip)
    tile_m = min(m, chip.arch.l0c_bytes // 1024)
    source = MatmulConfig(tile_m, 256, 256, 64, group=4).source(
        Problem.dense(*shape, layout="NT"), chip
    )
    with ascendc.simulate(timing_only=True, chip=chip) as runs:
        runtime.load().npuSimL2Clear(0)
        Kernel(source, chip)(empty(m, n), empty(m, k), empty(n, k).t())
    cold = 2 * (m * k + n * k + m * n)
    vendor_ns = matmul_model.task_time(Matmul(*shape, a_pitch=k, b_pitch=k), cold, chip)
    assert 0.97 < runs[0].duration_ns / vendor_ns < 1.2


def test_the_vendors_grouped_matmul_reads_past_the_l2_the_weights_that_it_reads_once():
    def leaves_them_in_l2(rows):
        x, weights, ends = empty(2 * rows, 512), empty(2, 512, 512), torch.tensor([rows, 2 * rows])
        flush()
        options = {"group_list": ends.npu(), "split_item": 2, "group_type": 0}
        busy_us(lambda: torch_npu.npu_grouped_matmul([x], [weights], **options))
        return runtime.load().npuSimL2Touch(0, weights.data_ptr(), weights.nbytes) == 0

    assert [leaves_them_in_l2(128), leaves_them_in_l2(129)] == [False, True]


def test_only_the_soc_that_was_measured_so_is_slow_below_eight_rows():
    def slowdown(name):
        one, eight = (Matmul(m, 16384, 4096) for m in (1, 8))
        times = [matmul_model.task_time(x, 2 * x.n * x.k, chip_named(name)) for x in (one, eight)]
        return times[0] / times[1]

    assert slowdown("Ascend910B1") <= 1 < 1.5 < slowdown("Ascend910B4-1")


def attention_us(heads=8, key_heads=8, queries=2048, **options):
    query = empty(1, heads, queries, 128)
    key = empty(1, key_heads, 2048, 128)
    flush()
    return busy_us(
        lambda: torch_npu.npu_fusion_attention(query, key, key, heads, "BNSD", **options)
    )


def test_attention_skips_only_the_keys_that_a_mode_or_a_window_hides():
    mask = empty(2048, 2048, dtype=torch.bool)
    dense, causal = attention_us(atten_mask=mask), attention_us(atten_mask=mask, sparse_mode=2)
    assert 0.5 * dense < causal < 0.8 * dense
    assert attention_us(atten_mask=mask, next_tockens=0) == pytest.approx(causal, abs=0.01)
    assert causal < attention_us() < dense


def test_decoding_reads_the_keys_of_grouped_heads_once():
    assert attention_us(64, 8, queries=1) < 0.6 * attention_us(64, 64, queries=1)


INDEXED_WRITES = {
    "index_copy_": lambda cache, at, new: cache.index_copy_(1, at, new),
    "index_add_": lambda cache, at, new: cache.index_add_(1, at, new),
    "index_fill_": lambda cache, at, new: cache.index_fill_(1, at, 1.0),
    "index_put_": lambda cache, at, new: cache.__setitem__((slice(None), at), new),
    "scatter_": lambda cache, at, new: cache.scatter_(1, at.expand(new.shape), new),
}


@pytest.mark.parametrize("write", INDEXED_WRITES.values(), ids=INDEXED_WRITES)
def test_an_indexed_write_costs_what_it_touches(write):
    def time_us(slots, rows):
        cache, new = empty(64, slots, 128), empty(64, rows, 128)
        at = torch.tensor([3], device="npu") if rows == 1 else torch.arange(rows, device="npu")
        flush()
        return busy_us(lambda: write(cache, at, new))

    assert time_us(1024, 1) == pytest.approx(time_us(16, 1), abs=0.01)
    assert time_us(1024, 128) > 2 * time_us(1024, 1)


def test_timing_only_skips_large_float_work_but_no_integers():
    x = torch.ones(2048, 1024, device="npu")
    total, largest = torch.zeros(2048, device="npu"), torch.ones(2048, device="npu").long()
    with control.timing_only():
        torch.sum(x, 1, out=total)
        torch.argmax(x, 1, out=largest)
        drawn = torch.multinomial((x * 2).softmax(1), 1)
    assert not total.any() and not largest.any()
    assert 0 <= drawn.min() <= drawn.max() < 1024


def test_timing_only_draws_by_the_weights_that_were_given():
    weights = torch.eye(64)[5].to("npu")
    with control.timing_only():
        drawn = torch.multinomial(weights, 20, replacement=True)
    assert drawn.tolist() == [5] * 20


def test_timing_only_skips_arithmetic_and_keeps_the_time():
    x, out = empty(64, 64).fill_(1), empty(64, 64).fill_(7)
    skipped = busy_us(lambda: torch.mm(x, x, out=out))
    assert out.unique().tolist() == [7]
    before = control.counters()
    torch.mm(x, x, out=out)
    assert (control.counters() - before).busy_us == pytest.approx(skipped)
    assert out.unique().tolist() == [64]


SIZES = st.integers(0, 15).flatmap(lambda bits: st.integers(1, 1 << bits))


@given(
    st.sampled_from(list(CHIPS.values())), *[SIZES] * 4, st.sampled_from([1, 2, 4]), st.floats(0, 1)
)
def test_no_matmul_beats_any_chips_limits(chip, m, n, k, batch, itemsize, missed_share):
    slowdown = matmul_model.cube_slowdown(chip, itemsize)
    missed = missed_share * batch * (m * k + k * n + m * n) * itemsize
    matmul = Matmul(m, n, k, batch, itemsize, slowdown)
    time_ns = matmul_model.time_ns(matmul, missed, chip, matmul_model.coefficients(chip))
    assert time_ns >= 2 * batch * m * n * k * (itemsize / 2) / (chip.peak_fp16_tflops * 1e3)
    assert time_ns >= missed / chip.hbm_gb_s


@settings(max_examples=25)
@given(*[st.integers(1, 1500)] * 3, st.sampled_from(["mm", "add", "copy", "attention", "conv"]))
def test_no_cold_operator_beats_the_chips_limits(m, n, k, operator):
    a, b, c = empty(m, k), empty(k, n), empty(m, k)
    head, image, filters = empty(1, 1, m, 256), empty(1, 256, 8, 8), empty(n, 256, 1, 1)
    work, flops, read = {
        "mm": (lambda: a @ b, 2 * m * n * k, [a, b]),
        "add": (lambda: a + c, 0, [a, c]),
        "copy": (lambda: c.copy_(a), 0, [a, c]),
        "attention": (lambda: F.scaled_dot_product_attention(*[head] * 3), 4 * m * m * 256, [head]),
        "conv": (lambda: F.conv2d(image, filters), 2 * 64 * n * 256, [image, filters]),
    }[operator]
    flush()
    # Without the launch, which would hide a small operator's work.
    time_ns = busy_us(work) * 1e3 - LAUNCH.time_ns(0, 1)
    assert time_ns >= flops / (CHIP.peak_fp16_tflops * 1e3)
    assert time_ns >= sum(x.nbytes for x in read) / CHIP.hbm_gb_s
