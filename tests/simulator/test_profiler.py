import csv
import json

import pytest
import torch
import torch_npu
import triton
import triton.language as tl
from torch_npu import profiler

from catlass_templates import DType, MatmulConfig, Problem
from torch_npu_inductor.simulator import control, runtime
from torch_npu_inductor.simulator.clock.launch import GAP_NS
from torch_npu_inductor.toolchain import Kernel


def ones(*shape, dtype=torch.half):
    return torch.ones(shape, dtype=dtype, device="npu")


def read(folder):
    [path] = folder.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv")
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def profiled(work, folder):
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(folder))):
        work()
    return read(folder)


def operands(row):
    sides = "Input Shapes", "Input Data Types", "Input Formats", "Output Shapes"
    return row["Type"], *(row[name] for name in sides)


def test_matmuls_show_the_vendors_types_and_their_operands_as_stored(tmp_path):
    x, weight, bias = ones(3, 8, 64), ones(48, 64), ones(48)
    a, b = ones(8, 64, dtype=torch.int8), ones(64, 96, dtype=torch.int8)
    scale = ones(96, dtype=torch.float32)
    torch.npu.config.allow_internal_format = True
    try:
        b = torch_npu.npu_format_cast(b, 29)
    finally:
        torch.npu.config.allow_internal_format = False

    def work():
        x @ weight.t()
        torch.addmm(bias, x[0], weight.t())
        torch.bmm(x, x.mT)
        torch_npu.npu_quant_matmul(a, b, scale, output_dtype=torch.bfloat16)

    rows = profiled(work, tmp_path)
    assert [operands(row) for row in rows] == [
        ("MatMulV2", '"24,64;48,64"', "FLOAT16;FLOAT16", "ND;ND", '"24,48"'),
        ("MatMulV2", '"8,64;48,64;48"', "FLOAT16;FLOAT16;FLOAT16", "ND;ND;ND", '"8,48"'),
        ("BatchMatMulV2", '"3,8,64;3,8,64"', "FLOAT16;FLOAT16", "ND;ND", '"3,8,8"'),
        (
            "QuantBatchMatmulV3",
            '"8,64;3,4,16,32;96;;;"',
            "INT8;INT8;FLOAT" + ";DT_UNDEFINED" * 3,
            "ND;FRACTAL_NZ;ND;NULL;NULL;NULL",
            '"8,96"',
        ),
    ]
    assert [row["Accelerator Core"] for row in rows] == ["AI_CORE"] * 3 + ["MIX_AIC"]


def test_our_kernels_show_by_name_with_the_clocks_time_in_the_table_and_the_trace(tmp_path):
    chip, a, out = runtime.chip(), ones(64, 64), ones(64, 64)
    source = MatmulConfig(32, 64, 64, 64).source(Problem.dense(64, 64, 64, DType.FLOAT16), chip)
    kernel, before = Kernel(source, chip), control.counters()
    with profiler.profile(
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path))
    ) as profile:
        kernel(out, a, a)
        out.relu_()
    ran, rows = control.counters() - before, read(tmp_path)
    assert {row["Name"] for row in rows} == set(ran.launches)
    assert sum(float(row["Duration(us)"]) for row in rows) == pytest.approx(ran.busy_us)
    assert (rows[0]["Accelerator Core"], rows[0]["Block Dim"]) == ("AI_CORE", "2")
    assert {row["Time Source"] for row in rows} == {f"simulated {chip.name}"}

    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [e["name"] for e in events if e["ph"] == "X"] == [row["Name"] for row in rows]
    assert "simulated" in events[0]["args"]["name"]


@triton.jit
def matmul(x):
    tl.store(x, tl.load(x) * 2)


def test_a_triton_kernel_is_not_taken_for_the_operator_of_its_name(tmp_path):
    x = ones(1)
    [row] = profiled(lambda: matmul[(1,)](x), tmp_path)
    assert operands(row) == ("matmul", '"1"', "FLOAT16", "ND", "N/A")


def test_a_graph_captured_earlier_shows_its_operands_and_the_gaps(tmp_path):
    x, graph = ones(16, 32), torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        torch.mm(x, x.t()).neg()
    first, second = profiled(graph.replay, tmp_path)
    assert (first["Input Shapes"], second["Type"]) == ('"16,32;16,32"', "Neg")
    assert float(second["Wait Time(us)"]) == GAP_NS / 1e3


def test_a_schedule_keeps_only_its_active_steps_for_a_later_analysis(tmp_path):
    x = ones(8)
    with profiler.profile(
        schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), analyse_flag=False),
    ) as profile:
        for step in range(5):
            x[: step + 1].neg()
            profile.step()
    profiler.profiler.analyse(str(tmp_path))
    rows = [(row["Step Id"], row["Input Shapes"]) for row in read(tmp_path)]
    assert rows == [("2", '"3"'), ("3", '"4"')]
