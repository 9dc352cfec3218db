"""Split-K and stream-K take one launch, in batch mode, and their results repeat."""

import math
import re
import subprocess
from dataclasses import replace

import device_rules
import pytest
import torch
from kernel_harness import A2, Case, launch_cleanly, on_both_architectures, with_bias

from catlass_templates import DType, MatmulConfig, Problem, candidates
from torch_npu_inductor.native import builder

SMALL = MatmulConfig(32, 48, 64, 32)
SPLIT, STREAM = replace(SMALL, splits=5), replace(SMALL, stream=True)
DEEP = with_bias(Problem.dense(40, 100, 1000, DType.BFLOAT16, "NT"), (0, 0, 1))
with_ranges = pytest.mark.parametrize("config", [SPLIT, STREAM], ids=["split", "stream"])


def sides_of(run):
    return {span.core.split()[0] for span in run.timeline.spans}


@with_ranges
@pytest.mark.parametrize("on_cube, sides", [(False, {"cube", "vector"}), (True, {"cube"})])
def test_it_is_one_launch(config, on_cube, sides):
    case, source = Case(DEEP), replace(config, on_cube=on_cube).source(DEEP, A2)
    [run] = launch_cleanly(source, A2, case.arguments, timeline=True)
    case.assert_exact()
    assert sides_of(run) == sides


def test_a_compiler_without_batch_mode_gets_two_launches():
    case, source = Case(DEEP), replace(STREAM, on_cube=True).source(DEEP, A2)
    source = replace(source, text=f"#undef __schedmode__\n{source.text}")
    assert len(launch_cleanly(source, A2, case.arguments)) == 2
    case.assert_exact()


def test_a_barrier_among_all_blocks_is_only_entered_in_batch_mode():
    """The simulator's streams share no cores, so it could not show the deadlock."""
    marked = "#undef __schedmode__\n#define __schedmode__(mode) SCHEDULED_##mode\n"
    command = [builder.host_compiler(), "-E", "-P", "-xc++", "-include", "kernel_operator.h"]
    text = subprocess.check_output(
        [*command, *device_rules.flags(A2.arch, "cube"), "-"],
        input=marked + SPLIT.source(DEEP, A2).text,
        text=True,
    )
    entries = dict(re.findall(r"kStart == Start::(\w+), int> = 0>\s*(\w+)", text))
    assert entries["kInBatch"] == entries["kCubesInBatch"] == "SCHEDULED_1"
    assert entries["kAsCoresFreeUp"] != "SCHEDULED_1"


@with_ranges
def test_a_nan_in_one_row_stays_in_that_row(config):
    case = Case(DEEP)
    case.a.cpu[3, 700], case.a.cpu[20, 5] = math.nan, math.inf
    launch_cleanly(replace(config, on_cube=True).source(DEEP, A2), A2, case.arguments)
    case.assert_exact()


def test_the_cube_adds_in_exact_float32_and_repeats_on_any_number_of_cores():
    a, b = torch.randn(2, 40, 3000, generator=torch.Generator().manual_seed(2)).to("npu")
    problem, outs = Problem.dense(40, 40, 3000, DType.FLOAT32), torch.empty(3, 40, 40, device="npu")
    for out, cores in zip(outs, (1, 5, None), strict=True):
        launch_cleanly(replace(SPLIT, on_cube=True).source(problem, A2), A2, (out, a, b.T), cores)
    first, *others = outs.cpu()
    torch.testing.assert_close(first, a.cpu() @ b.cpu().T, rtol=1e-5, atol=2e-4)
    assert all(torch.equal(first, other) for other in others)


@on_both_architectures
@pytest.mark.parametrize("asked, limit, started", [(0, 4, 4), (3, 4, 3), (7, 4, 4)])
def test_no_more_cores_start_than_the_config_and_the_limit_allow(chip, asked, limit, started):
    problem = replace(DEEP, dtype=DType.BFLOAT16 if chip is A2 else DType.FLOAT16)
    for config in (SMALL, replace(SPLIT, on_cube=True), replace(STREAM, on_cube=True)):
        case, source = Case(problem), replace(config, cores=asked).source(problem, chip)
        [run] = launch_cleanly(source, chip, case.arguments, cores=limit, timeline=True)
        case.assert_exact()
        assert len({span.core for span in run.timeline.spans}) == started


def test_a_router_is_split_on_the_cube_and_keeps_its_float32_sums():
    problem = Problem.dense(32, 256, 7168, DType.BFLOAT16, "NT")
    wide, case = replace(problem, op="mm.dtype", out_dtype=DType.FLOAT32), Case(problem)
    config = next(config for config in candidates(wide, A2).fitting[:6] if config.splits > 1)
    assert config.on_cube
    out = torch.empty(32, 256, device="npu")
    assert len(launch_cleanly(config.source(wide, A2), A2, (out, *case.arguments[1:]))) == 1
    assert torch.equal(out.cpu(), case.expected().float())
