"""The clock: what overlaps, what memory costs, and the limits that no kernel may beat."""

import functools
import itertools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from small_kernels import A2, Library, on_both_architectures, text_at

from catlass_templates import MatmulConfig, Problem
from catlass_templates.chips import CHIPS
from catlass_templates.problem import DType
from torch_npu_inductor import Error, toolchain
from torch_npu_inductor.simulator import ascendc, runtime
from torch_npu_inductor.simulator.clock.launch import launch_on

library = Library("cube")
# arg: copies, products, whether the products wait for the copies.
overlap = library.add("""
    for (int i = 0; i < arg[0]; ++i) DataCopy(L1(), Gm<half>(x), 65536);
    if (arg[2]) SYNC(MTE2_M);
    const MmadParams product(128, 256, 64, 0, false, true);
    for (int i = 0; i < arg[1]; ++i) Mmad(L0C(), L0A(), L0B(), product);
""")
# arg: tiles for each core, row stride, and the distance between the cores' tiles.
tiles = library.add("""
    for (int i = 0; i < arg[0]; ++i) {
      const auto tile = Gm<half>(x)[GetBlockIdx() * arg[2] + i * 256 * arg[1]];
      DataCopy(L1(), tile, Nd2NzParams(1, 256, 256, 0, arg[1], 256, 1, 0));
    }""")
# arg: tiles for each core, and whether they bypass the L2.
stream = library.add("""
    auto from = Gm<half>(x)[GetBlockIdx() * arg[0] * 65536];
    if (arg[1]) from.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
    for (int i = 0; i < arg[0]; ++i) DataCopy(L1(), from[i * 65536], 65536);""")
BARRIERS = "SetSyncBaseAddr(1); for (int i = 0; i < arg[0]; ++i) SyncAll<false>();"
barriers = Library("mixed").add(cube=BARRIERS, vector=BARRIERS)
chase = library.add("""
    FixpipeParamsV220 drain(256, 128, 128, 256, false);
    drain.unitFlag = arg[0];
    Mmad(L0C(), L0A(), L0B(), MmadParams(128, 256, 128, arg[0], false, true));
    if (!arg[0]) SYNC(M_FIX);
    Fixpipe(Gm(out), L0C(), drain);""")


@functools.cache
def memory():
    return torch.empty(256 << 20, dtype=torch.float16, device="npu")


def empty_l2():
    torch.npu.synchronize()
    runtime.load().npuSimL2Clear(torch.npu.current_device())


def timed(kernel, *args, warm=False, **options):
    options = {"timing_only": True} | options
    empty_l2()
    for _ in range(1 + warm):
        run = kernel(memory(), args=args, **options).run
    assert not run.findings
    return run


def work_ns(kernel, *args, **options):
    """Without the launch."""
    launch = timed(
        overlap, chip=options.get("chip", A2), blocks=options.get("blocks", 1)
    ).duration_ns
    return timed(kernel, *args, **options).duration_ns - launch


@pytest.mark.parametrize("blocks", [1, 7, 24, 100])
def test_an_empty_kernel_takes_the_launch_cost_of_the_cores_that_it_starts(blocks):
    expected = launch_on(A2).time_ns(min(blocks, A2.cube_cores), 0)
    assert timed(overlap, blocks=blocks).duration_ns == pytest.approx(expected)


def test_mmad_agrees_with_the_references_measurement():
    cycles = work_ns(overlap, 0, 8) * A2.mhz / 1000
    assert cycles == pytest.approx(4209, rel=0.02)


@on_both_architectures
def test_pipes_overlap_unless_a_flag_orders_them(chip):
    times = functools.partial(work_ns, overlap, chip=chip, warm=True)
    copies, products = times(10, 0), times(0, 30)
    assert times(10, 30) == pytest.approx(max(copies, products), rel=0.02)
    assert times(10, 30, 1) == pytest.approx(copies + products, rel=0.02)


def test_unit_flags_let_the_fixpipe_trail_mmad():
    out = torch.empty(128, 256)
    assert work_ns(chase, 3, out=out) < 0.7 * work_ns(chase, 0, out=out)


def test_rows_out_of_line_take_longer():
    aligned, odd = (work_ns(tiles, 20, stride, warm=True) for stride in (256, 257))
    assert odd > 1.8 * aligned


def test_l2_keeps_lines_from_one_launch_to_the_next():
    arguments = tiles, 8, 256, 8 << 16
    assert work_ns(*arguments, blocks=24) > 1.5 * work_ns(*arguments, blocks=24, warm=True)


def test_l2_loses_what_does_not_fit():
    arguments = tiles, 128, 256, 128 << 16
    cold, again = (work_ns(*arguments, blocks=24, warm=warm) for warm in (False, True))
    assert again == pytest.approx(cold, rel=0.05)


def test_atens_operators_warm_the_same_l2():
    x, arguments = torch.empty(24 << 19, dtype=torch.float16).npu(), (8, 256, 8 << 16)
    empty_l2()
    cold = tiles(x, args=arguments, blocks=24, timing_only=True).run
    empty_l2()
    x.fill_(1)
    assert (
        tiles(x, args=arguments, blocks=24, timing_only=True).run.duration_ns
        < 0.8 * cold.duration_ns
    )


def test_cores_share_hbm():
    one, many = (work_ns(tiles, 32, 256, 32 << 16, blocks=blocks) for blocks in (1, 24))
    assert many > 1.5 * one
    assert 0.7 < 24 * (32 << 17) / many / A2.hbm_gb_s < 1


@pytest.mark.parametrize(
    "bypasses, warm, published_gb_s",
    [(0, False, 1400), (1, False, 1527), (1, True, 1527), (0, True, 4618)],
)
def test_all_cores_read_at_about_the_published_rates(bypasses, warm, published_gb_s):
    gb_s = 24 * (32 << 17) / work_ns(stream, 32, bypasses, blocks=24, warm=warm)
    assert 0.85 * published_gb_s < gb_s < published_gb_s


def test_a_transfer_is_no_faster_on_a_faster_core():
    slow, fast = (
        work_ns(stream, 8, 0, chip=CHIPS[f"Ascend910{x}"], warm=True) for x in ("_9362", "B3")
    )
    assert slow == pytest.approx(fast, rel=0.01)


def test_rows_32_kib_apart_get_in_each_others_way():
    apart, nearer = (
        work_ns(tiles, 16, stride, 256, blocks=24, warm=True) for stride in (16384, 12288)
    )
    assert apart > 1.15 * nearer


def test_a_barrier_among_all_cores_takes_its_published_time():
    one, three = (timed(barriers, count, blocks=24).duration_ns for count in (1, 3))
    assert (three - one) / 2 == pytest.approx(1900, rel=0.03)


def test_a_core_gets_a_shared_tile_no_sooner_than_its_fetch():
    run = timed(tiles, 1, 256, 0, blocks=2, timeline=True)
    first, second = run.timeline.spans
    assert first.end_ns == second.end_ns


def test_blocks_beyond_the_cores_take_another_wave():
    one, two = (work_ns(overlap, 0, 20, blocks=blocks) for blocks in (24, 25))
    assert two == pytest.approx(2 * one, rel=0.01)


def test_the_timeline_names_each_instruction_and_its_line():
    run = timed(overlap, 2, 3, 1, blocks=2, timeline=True)
    spans = [span for span in run.timeline.spans if span.core == "cube 1"]
    assert [(s.pipe, s.instruction) for s in spans] == [("MTE2", "DataCopy")] * 2 + [
        ("M", "Mmad")
    ] * 3
    assert all(span.instruction in text_at(span.source) for span in spans)
    assert all(a.start_ns < a.end_ns <= b.start_ns for a, b in itertools.pairwise(spans))
    assert spans[-1].end_ns <= run.duration_ns
    mmad_ns = 3 * 512 * 1000 / A2.mhz
    assert run.timeline.busy()["cube 1", "M"] == pytest.approx(mmad_ns / run.duration_ns, rel=0.01)


def test_rates_can_be_put_off_by_a_seed():
    exact = timed(overlap, 0, 100).duration_ns
    times = [timed(overlap, 0, 100, rate_error=0.25, seed=seed).duration_ns for seed in (1, 2, 1)]
    assert times[0] == times[2] != times[1]
    assert all(exact / 1.25 < time < exact / 0.75 for time in times)
    with pytest.raises(Error, match="rate_error"):
        timed(overlap, rate_error=1)


loaded = functools.cache(toolchain.Kernel)


def matmul_run(config, problem, chip, **options):
    def operand(rows, columns, strides):
        return torch.empty_strided((rows, columns), strides[1:], dtype=torch.float16, device="npu")

    p = problem
    operands = operand(p.m, p.n, p.out), operand(p.m, p.k, p.a), operand(p.k, p.n, p.b)
    kernel = loaded(config.source(problem, chip), chip)
    empty_l2()
    with ascendc.simulate(chip=chip, **options) as runs:
        kernel(*operands)
    return runs[0]


def test_time_is_the_same_in_every_mode():
    case = MatmulConfig(128, 256, 256, 64), Problem.dense(300, 600, 700), A2
    modes = {"checks": True}, {"checks": False}, {"timing_only": True}, {"timeline": True}
    times = [matmul_run(*case, **mode).duration_ns for mode in modes]
    assert times == pytest.approx([times[0]] * 4, rel=1e-6)


sides = st.sampled_from([64, 128, 256])
sizes = st.integers(1, 3000) | st.sampled_from([1, 16, 256, 2048, 4096])


@settings(max_examples=60)
@given(
    chip=st.sampled_from(sorted(CHIPS)).map(CHIPS.get),
    shape=st.tuples(sizes, sizes, sizes),
    layout=st.sampled_from(["NN", "NT", "TN", "TT"]),
    config=st.builds(MatmulConfig, sides, sides, sides, st.sampled_from([32, 64])),
)
def test_no_kernel_beats_the_chips_limits(chip, shape, layout, config):
    problem = Problem.dense(*shape, DType.FLOAT16, layout)
    assume(config.why_not(problem, chip) is None)
    m, n, k = shape
    total_ns = matmul_run(config, problem, chip, timing_only=True).duration_ns
    busy_ns = total_ns - timed(overlap, chip=chip).duration_ns
    assert busy_ns >= 2 * m * n * k / chip.peak_fp16_tflops / 1e3
    assert busy_ns >= 2 * (m * k + k * n + m * n) / chip.hbm_gb_s
