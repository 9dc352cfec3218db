"""Every flag, barrier and buffer offset in our kernels is needed, and the simulator knows it."""

from dataclasses import replace

import pytest
from kernel_harness import Case, on_both_architectures, with_bias
from mutation import mutate, mutate_folder, survivors

from catlass_templates import MatmulConfig, Problem
from torch_npu_inductor.cli.authoring.new import new
from torch_npu_inductor.cli.authoring.workbench import load_template

# An offset, and the bytes to add to it: enough to reach into a neighbour or out of the buffer.
SHIFTS = {
    "block_loop.h": {
        "plan_.bias.At(load_stage_)": "-512",
        "l0_slot_ * Arch::L0A_SIZE / 2": "512",
        "l0_slot_ * Arch::L0B_SIZE / 2": "512",
        "l0c_slot_ * Arch::L0C_SIZE / 2": "1024",
        "btBuf.template GetBufferByByte<Sum>(0": "Arch::BIAS_SIZE - 64",
    },
    "l1_plan.h": {"slots_.At(next_)": "next_ == 0 ? 512 : 0"},
    "prologues/repack.h": {
        "slot * kChunkBytes": "2 * kChunkBytes",
        "(2 + slot) * kChunkBytes": "slot == 0 ? kChunkBytes : 0",
    },
    "schedules/stream_k.h": {"-1 - (CubeIndex() + tile": "-CubeIndex()"},
    "phases.h": {},
    "cube_adder.h": {"kOnesBytes + stage_ * kStageBytes": "stage_ == 0 ? kStageBytes : 0"},
    "ring.h": {"CubeIndex() * CoreBytes(tiling)": "CubeIndex() == 0 ? 512 : 0"},
    "kernel.h": {
        "stage * (kBytesA + kBytesB)": "Arch::L1_SIZE - kBytesA",
        "l1_offset + kBytesA": "-512",
        "(stage * kBytesA": "Arch::L0A_SIZE - 512",
        "(stage * kBytesB": "Arch::L0B_SIZE - 512",
        "GetBufferByByte<float>(0": "Arch::L0C_SIZE - 1024",
    },
}


@on_both_architectures
@pytest.mark.long
def test_the_built_in_kernels(chip, tmp_path):
    # launch.h is left out. Its one barrier ends a kernel, as in all of CATLASS's; the simulator
    # lets every pipe finish anyway, and only a card could show that it is not needed.
    mutants = mutate_folder(tmp_path, *SHIFTS.keys() - {"kernel.h"}, shifts=SHIFTS)
    assert len(mutants) > 60

    small, plain = MatmulConfig(32, 32, 32, 16), Problem.dense(96, 96, 80)
    half_of_l0c = MatmulConfig(chip.arch.l0c_bytes // 2048, 256, 64, 64)
    scenarios = [
        (small, with_bias(plain, (0, 0, 1))),
        (small, Problem.dense(96, 96, 16, op="addmm")),
        (half_of_l0c, Problem.dense(512, 512, 128)),
        (MatmulConfig(256, 128, 64, 64), Problem.dense(512, 512, 128)),
        (MatmulConfig(128, 128, 32, 16), with_bias(Problem.dense(384, 256, 16), (0, 256, 1), 2, 3)),
        (replace(small, splits=3), replace(plain, alpha=2)),
        (replace(small, stream=True, repack="ab"), Problem.dense(96, 32, 800)),
        (replace(small, n=512, splits=2, on_cube=True), Problem.dense(64, 512, 64)),
        (replace(small, a_slots=3, group=1), plain),
    ]
    cases = [
        (replace(config.source(problem, chip), include_dirs=(tmp_path,)), Case(problem))
        for config, problem in scenarios
    ]
    assert survivors(mutants, cases, chip) == []


@on_both_architectures
@pytest.mark.parametrize("stages", [1, 2])
def test_the_template_that_new_writes(chip, stages, tmp_path):
    new(tmp_path)
    header = tmp_path / "kernel.h"
    header.write_text(header.read_text().replace("kStages = 1", f"kStages = {stages}"))
    mutants = mutate(header, header, SHIFTS["kernel.h"])
    assert len(mutants) == 18 + 6 + 5
    problem = Problem.dense(256, 384, 400)
    [config] = load_template(tmp_path).configs(problem, chip)
    assert survivors(mutants, [(config.source(problem, chip), Case(problem))], chip) == []
