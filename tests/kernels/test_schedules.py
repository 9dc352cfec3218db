"""Each schedule is right on any problem, and saves what it is meant to save."""

import dataclasses
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_harness import (
    A2,
    ASCEND_950,
    Case,
    assert_computes,
    in_fractals,
    launch_cleanly,
    on_both_architectures,
    with_bias,
)
from kernel_strategies import check_drawn, configs, problems

from catlass_templates import DType, MatmulConfig, Problem, Strides, candidates, chip_named
from catlass_templates.operands import is_too_wide
from torch_npu_inductor.simulator import ascendc, runtime
from torch_npu_inductor.toolchain import Kernel

SMALL = MatmulConfig(32, 48, 64, 32)
# Each binary is a compile, so the schedules take one dtype of each width between them.
one_of_each_width = pytest.mark.parametrize(
    "chip, dtype",
    [(A2, DType.BFLOAT16), (A2, DType.FLOAT32), (ASCEND_950, DType.FLOAT16)],
    ids=["a2-bfloat16", "a2-float32", "950-float16"],
)


def with_fields(**fields):
    return st.builds(replace, configs(), **fields)


def spans(config, problem, pipe, chip=A2, cores=None):
    source, case = config.source(problem, chip), Case(problem)
    runs = launch_cleanly(source, chip, case.arguments, cores, timeline=True)
    case.assert_exact()
    return [span for run in runs for span in run.timeline.spans if span.pipe == pipe]


@pytest.mark.thorough
@one_of_each_width
@settings(max_examples=40)
@given(data=st.data())
def test_stream_k_on_any_problem(chip, dtype, data):
    check_drawn(data, chip, problems(dtype), with_fields(stream=st.just(True)))


@pytest.mark.thorough
@one_of_each_width
@settings(max_examples=40)
@given(data=st.data())
def test_ranges_added_on_the_cube_on_any_problem(chip, dtype, data):
    ranges = data.draw(st.sampled_from([{"stream": True}, *({"splits": n} for n in (2, 9, 16))]))
    fields = {name: st.just(value) for name, value in ranges.items()}
    config = with_fields(on_cube=st.just(True), cores=st.sampled_from([0, 2, 5]), **fields)
    check_drawn(data, chip, problems(dtype), config)


@one_of_each_width
@settings(max_examples=40)
@given(data=st.data())
def test_resident_operands_on_any_problem(chip, dtype, data):
    slots = st.sampled_from([0, 1, 2, 3, 4, 6])
    check_drawn(data, chip, problems(dtype), with_fields(a_slots=slots, b_slots=slots))


@one_of_each_width
@settings(max_examples=40)
@given(data=st.data())
def test_several_matrices_to_a_step_on_any_problem(chip, dtype, data):
    small = problems(dtype, sizes=st.integers(1, 50), batches=(7, 30))
    config = st.builds(
        MatmulConfig,
        *[st.just(48)] * 3,
        l0_k=st.sampled_from([16, 48]),
        matrices=st.sampled_from([2, 3, 8]),
        b_slots=st.sampled_from([0, 2]),
    )
    check_drawn(data, chip, small, config)


@pytest.mark.thorough
@one_of_each_width
@settings(max_examples=40)
@given(data=st.data())
def test_repacking_on_any_problem(chip, dtype, data):
    repack, lead = st.sampled_from(["a", "b", "ab"]), st.sampled_from([0, 0, 1, 2, 200])
    check_drawn(data, chip, problems(dtype), with_fields(repack=repack, lead=lead))


@pytest.mark.parametrize("carry", [False, True])
def test_tiles_kept_in_l1_are_not_taken_for_those_of_the_copy(carry):
    config = replace(SMALL, group=1, along="n", b_slots=3, repack="ab", lead=2, carry=carry)
    case = Case(Problem.dense(200, 101, 190 + 130 * carry))
    launch_cleanly(config.source(case.problem, A2), A2, case.arguments, cores=1)
    case.assert_exact()


@pytest.mark.parametrize("lead", [0, 1, 9])
def test_stream_k_with_a_lead_is_one_launch(lead):
    config = replace(SMALL, stream=True, on_cube=True, repack="ab", lead=lead)
    case = Case(with_bias(Problem.dense(70, 101, 333, layout="TN"), (0, 0, 1)))
    assert len(launch_cleanly(config.source(case.problem, A2), A2, case.arguments, cores=4)) == 1
    case.assert_exact()


@pytest.mark.parametrize(
    "config, alpha", [(SMALL, 2), (replace(SMALL, splits=3), 2), (replace(SMALL, stream=True), 1)]
)
@pytest.mark.thorough
def test_repacking_shares_the_workspace_with_any_schedule(config, alpha):
    problem = with_bias(Problem.dense(70, 101, 333, layout="TN"), (0, 0, 1), alpha)
    assert_computes(replace(config, repack="ab"), problem, A2, cores=4)


def test_stream_k_gives_every_core_the_same_work():
    problem = Problem.dense(32, 48 * 5, 64 * 8)
    for stream, shares in ((False, [32, 16, 16, 16]), (True, [20] * 4)):
        products = spans(replace(SMALL, stream=stream), problem, "M", cores=4)
        assert [sum(span.core == f"cube {i}" for span in products) for i in range(4)] == shares


def test_a_resident_operand_is_loaded_once():
    problem, config = Problem.dense(64, 48 * 5, 64 * 3), replace(SMALL, group=1)
    assert len(spans(config, problem, "MTE2", cores=2)) == 10 * (3 + 3)
    assert len(spans(replace(config, a_slots=3), problem, "MTE2", cores=2)) == 2 * 3 + 10 * 3


@one_of_each_width
@settings(max_examples=25)
@given(data=st.data())
def test_a_carried_operand(data, chip, dtype):
    slots = st.sampled_from([0, 2, 3, 5])
    carrying = with_fields(a_slots=slots, b_slots=slots, carry=st.just(True))
    check_drawn(data, chip, problems(dtype), carrying)


@pytest.mark.parametrize("stagger", [False, True])
def test_a_tile_starts_with_the_steps_that_the_last_one_left_in_l1(stagger):
    problem = Problem.dense(32 * 5, 48 * 2, 64 * 7 - 9)
    config = replace(SMALL, group=2, along="n", stagger=stagger, b_slots=3, carry=True)
    assert len(spans(config, problem, "MTE2", cores=2)) == 10 * (7 + 7) - 2 * 4 * 3
    assert config.with_rows_alike() == replace(SMALL, group=2, along="n")


def test_large_matmuls_carry_their_wider_operand_in_bands_that_divide_the_cores():
    for chip in A2, chip_named("Ascend910B4"):
        carrying = [x for x in candidates(Problem.dense(4096, 4096, 4096), chip).fitting if x.carry]
        assert carrying and all(chip.cube_cores % config.group == 0 for config in carrying)


@pytest.mark.parametrize("m, b_batch, bypassed", [(32, 1, True), (33, 1, False), (32, 0, False)])
def test_only_weights_that_one_core_reads_bypass_the_l2(m, b_batch, bypassed):
    problem = Problem.dense(m, 512, 256, op="bmm", batch=2, layout="NT")
    problem = replace(problem, b=problem.b._replace(batch=b_batch * problem.b.batch))
    case, simulator = Case(problem), runtime.load()
    torch.npu.synchronize()
    simulator.npuSimL2Clear(0)
    launch_cleanly(replace(SMALL, bypass=True).source(problem, A2), A2, case.arguments)
    b = case.arguments[2]
    missing = simulator.npuSimL2Touch(0, b.data_ptr() + 512, 2 * 512 * 256 - 1024)
    assert missing == bypassed * (2 * 512 * 256 - 1024)
    case.assert_exact()


def test_only_large_weights_are_offered_past_the_l2_and_never_only_so():
    def offered(*sizes):
        return [config.bypass for config in candidates(Problem.dense(*sizes), A2).fitting]

    assert offered(8, 4096, 4096)[0] and not all(offered(8, 4096, 4096))
    assert not any(offered(8, 1024, 4096) + offered(1024, 4096, 4096))


@pytest.mark.parametrize(
    "chip, stride, loads",
    [(A2, 131070, 2), (A2, 65537, 33), (A2, 131072, 33), (ASCEND_950, 151937, 2)],
)
def test_a_wide_stride_takes_one_load_if_the_instruction_can_hold_it(chip, stride, loads):
    problem = replace(Problem.dense(32, 48, 64), a=Strides(0, stride, 1))
    assert len(spans(SMALL, problem, "MTE2", chip)) == loads
    assert is_too_wide(stride, 2, chip.arch) == (loads > 2)


def test_staggered_cores_take_turns_to_wait_for_hbm():
    problem = with_bias(Problem.dense(512, 512, 2048 + 40, layout="NT"), (0, 0, 1))

    def duration(stagger):
        config = MatmulConfig(128, 128, 256, 64, group=4, stagger=stagger)
        case = Case(problem)
        torch.npu.synchronize()
        runtime.load().npuSimL2Clear(0)
        [run] = launch_cleanly(config.source(problem, A2), A2, case.arguments)
        case.assert_exact()
        return run.duration_ns

    assert duration(stagger=True) < 0.95 * duration(stagger=False)
    offered = candidates(Problem.dense(4096, 4096, 4096), A2).fitting
    assert offered[0].stagger and not all(config.stagger for config in offered)


@pytest.mark.parametrize("stream", [False, True])
def test_staggered_cores_go_through_a_long_k_in_rounds(stream):
    problem = with_bias(Problem.dense(48, 80, 2 * 8192 + 200, DType.FLOAT32), (0, 0, 1))
    config = MatmulConfig(16, 16, 96, 32, group=2, stagger=True, stream=stream, on_cube=stream)
    case = Case(problem)
    launch_cleanly(config.source(problem, A2), A2, case.arguments, 4)
    case.assert_exact()


def test_staggered_cores_still_share_their_tiles_when_l2_is_smaller_than_a_wave():
    problem = Problem.dense(768, 1024, 150_000, layout="TN")
    shapes = (768, 1024), (150_000, 768), (150_000, 1024)
    out, a, b = (torch.empty(shape, dtype=torch.float16, device="npu") for shape in shapes)

    def duration(stagger):
        config = MatmulConfig(128, 256, 256, 64, group=4, along="n", stagger=stagger)
        with ascendc.simulate(timing_only=True, chip=A2) as runs:
            runtime.load().npuSimL2Clear(0)
            Kernel(config.source(problem, A2), A2)(out, a.T, b)
        return runs[0].duration_ns

    assert duration(stagger=True) < duration(stagger=False)


def test_small_matrices_are_loaded_together():
    problem = Problem.dense(20, 30, 40, op="bmm", batch=48)
    assert len(spans(replace(SMALL, matrices=8), problem, "MTE2", cores=2)) == 2 * 48 // 8


@on_both_architectures
def test_very_wide_rows_are_repacked_so_that_a_tile_takes_one_load(chip):
    problem = dataclasses.replace(Problem.dense(64, 64, 1024), a=Strides(0, 151936, 1))
    config = replace(MatmulConfig(64, 64, 256, 64), repack="a")
    loads = spans(config, problem, "MTE2", chip)
    assert sum(span.core.startswith("cube") for span in loads) == 2 * 4
    large = dataclasses.replace(Problem.dense(2048, 2048, 8192), a=problem.a)
    assert any(config.repack == "a" for config in candidates(large, chip).fitting)


def test_tiles_are_evened_for_a_smaller_m_at_launch():
    source = MatmulConfig(128, 64, 64, 64).source(Problem.dense(128 * 24, 64, 64), A2)
    case = Case(Problem.dense(96 * 24 - 5, 64, 64))
    [run] = launch_cleanly(source, A2, case.arguments, timeline=True)
    case.assert_exact()
    assert len({span.core for span in run.timeline.spans}) == 24


@on_both_architectures
@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize(
    "config",
    [SMALL, replace(SMALL, splits=2), replace(SMALL, matrices=2, b_slots=2)],
    ids=["cube", "split", "batched"],
)
@pytest.mark.parametrize("n, k, batch", [(70, 150, 1), (1, 40, 1), (40, 1, 1), (33, 20, 5)])
def test_weights_in_fractal_nz(chip, config, layout, n, k, batch):
    case = Case(
        Problem.dense(19, n, k, layout=layout, op="bmm" if batch > 1 else "addmm", batch=batch)
    )
    out, a, b, *rest = case.arguments
    stored = (b.mT if layout == "NT" else b).clone(memory_format=torch.contiguous_format)
    weight = in_fractals(stored).mT if layout == "NT" else in_fractals(stored)
    assert torch.ops.npu.get_npu_format(weight) == 29
    launch_cleanly(config.source(case.problem, chip), chip, (out, a, weight, *rest), cores=2)
    case.assert_exact()
