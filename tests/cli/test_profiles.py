import csv
import dataclasses
import io
import json
from pathlib import Path

import pytest
import torch
import torch_npu
from compiling import ONLY_CATLASS, assert_matches, seeded
from torch.nn.functional import linear
from torch_npu import profiler
from typer.testing import CliRunner

import torch_npu_inductor
from catlass_templates import DType, Problem
from catlass_templates.problem import Format
from torch_npu_inductor import TuningResult
from torch_npu_inductor.cli import app
from torch_npu_inductor.cli.shapes import BadShapes, profiles, read_listing, read_problems
from torch_npu_inductor.installation import is_simulated
from torch_npu_inductor.ops import Operand, operators
from torch_npu_inductor.tuning.tuner import NotTuned

COLUMNS = "Input Shapes", "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types"
KERNEL_DETAILS = "Name", "Type", "Duration(us)", *COLUMNS, "Output Formats", "HF32 Eligible"
OP_SUMMARY = "Op Name", "OP Type", "Task Duration(us)", *KERNEL_DETAILS[3:]
BF16, I8, I32, I64, F32 = torch.bfloat16, torch.int8, torch.int32, torch.int64, torch.float32


def task(kind, inputs, output, dtypes="", formats="", out_dtype="DT_BF16", us=10.0, hf32="NO"):
    count = inputs.count(";") + 1
    dtypes, formats = dtypes or ";".join(["DT_BF16"] * count), formats or ";".join(["ND"] * count)
    shapes = f'"{inputs}"', dtypes, formats, f'"{output}"', out_dtype
    return f"aclnnSomething_{kind}", kind, us, *shapes, "ND", hf32


def saved(tmp_path, *tasks, header=KERNEL_DETAILS, encoding="utf-8", **dialect):
    text, path = io.StringIO(), tmp_path / "kernel_details.csv"
    csv.writer(text, **dialect).writerows([header, *tasks])
    path.write_bytes(text.getvalue().encode(encoding))
    return str(path)


def listed(tmp_path, *tasks, **defaults):
    return read_listing(saved(tmp_path, *tasks), **defaults).problems()


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def asked_for(op, out, *args, nz=False, **kwargs):
    """The problem that a model's call makes."""

    def operand(x):
        if isinstance(x, list):
            return list(map(operand, x))
        return Operand.of(x) if isinstance(x, torch.Tensor) else x

    operator = operators()[op]
    kwargs = {name: operand(x) for name, x in kwargs.items()}
    call = operator.read_call(operator.targets[0], operand(list(args)), kwargs)
    problem = operator.read_problem(call, Operand.of(out))
    return dataclasses.replace(problem, b_format=Format.FRACTAL_NZ if nz else Format.ND)


X, W, OUT = meta(8, 64), meta(40, 64), meta(8, 40)
X8, W8, SCALE = meta(8, 64, dtype=I8), meta(64, 40, dtype=I8), meta(40, dtype=F32)
ONE_OUTPUT = {"split_item": 2, "group_type": 0}
GROUPED = {"group_list": meta(4, dtype=I64), **ONE_OUTPUT}
QUANT, NONE = "QuantBatchMatmulV3", ";DT_UNDEFINED"
CALLS = {
    "linear": (task("MatMulV3", "8,64;40,64", "8,40"), ("mm", OUT, X, W.T), {}),
    "a bias that the vendor has widened": (
        task("MatMulV2", "8,64;40,64;40", "8,40", "DT_BF16;DT_BF16;FLOAT"),
        ("addmm", OUT, meta(40), X, W.T),
        {},
    ),
    "a whole matrix added": (
        task("MatMul", "8,64;40,64;8,40", "8,40"),
        ("addmm", OUT, OUT, X, W.T),
        {},
    ),
    "a weight's gradient": (task("MatMulV2", "8,40;8,64", "40,64"), ("mm", W, OUT.T, X), {}),
    "a router's float32 output": (
        task("MatMulV2", "8,64;40,64", "8,40", out_dtype="FLOAT"),
        ("mm.dtype", OUT.float(), X, W.T, F32),
        {},
    ),
    "one row": (task("MatMulV2", "1,64;40,64", "1,40"), ("mm", OUT[:1], X[:1], W.T), {}),
    "a padded weight in FRACTAL_NZ": (
        task("MatMulV2", "8,64;4,3,16,16", "8,40", formats="FORMAT_ND;FRACTAL_NZ"),
        ("mm", OUT, X, W.T),
        {"nz": True},
    ),
    "a batch that meets one matrix": (
        task("BatchMatMulV2", "2,4,64;40,64", "2,4,40"),
        ("mm", OUT, X, W.T),
        {},
    ),
    "two batch axes": (
        task("BatchMatMulV3", "2,3,8,64;2,3,40,64", "2,3,8,40"),
        ("bmm", meta(6, 8, 40), meta(6, 8, 64), meta(6, 40, 64).mT),
        {},
    ),
    "an expanded batch": (
        task("BatchMatMul", "3,8,64;1,40,64", "3,8,40"),
        ("bmm", meta(3, 8, 40), meta(3, 8, 64), W.T.expand(3, 64, 40)),
        {},
    ),
    "a batch of one": (
        task("BatchMatMul", "1,8,64;1,64,40", "1,8,40"),
        ("bmm", meta(1, 8, 40), meta(1, 8, 64), meta(1, 64, 40)),
        {},
    ),
    "dynamic int8": (
        task(
            QUANT, "8,64;2,4,16,32;40;8", "8,40", "INT8;INT8;DT_BF16;FLOAT", "ND;FRACTAL_NZ;ND;ND"
        ),
        ("npu_quant_matmul", OUT, X8, W8, meta(40)),
        {"pertoken_scale": meta(8, dtype=F32), "nz": True},
    ),
    "static int8": (
        task(QUANT, "8,64;64,40;40;40", "8,40", "INT8;INT8;UINT64;INT32", out_dtype="FLOAT16"),
        ("npu_quant_matmul", OUT.half(), X8, W8, meta(40, dtype=I64)),
        {"bias": meta(40, dtype=I32)},
    ),
    "int8 with places for absent inputs": (
        task(QUANT, "8,64;64,40;40;;40;", "8,40", f"INT8;INT8;FLOAT{NONE};FLOAT{NONE}"),
        ("npu_quant_matmul", OUT, X8, W8, SCALE),
        {"bias": SCALE},
    ),
    "experts": (
        task("GroupedMatmul", "8,64;4,64,40;4", "8,40", "DT_BF16;DT_BF16;INT64"),
        ("npu_grouped_matmul", OUT, [X], [meta(4, 64, 40)]),
        GROUPED,
    ),
    "the gradient of experts": (
        task("GroupedMatmul", "8,64;8,40;4", "4,64,40", "DT_BF16;DT_BF16;INT64"),
        ("npu_grouped_matmul", meta(4, 64, 40), [X.T], [OUT]),
        GROUPED | {"group_type": 2},
    ),
    "int8 experts": (
        task(
            *("GroupedMatmul", "8,64;4,64,40;;4,40;;;;4;8", "8,40"),
            "INT8;INT8;INT32;DT_BF16;FLOAT;FLOAT16;FLOAT16;INT64;FLOAT",
        ),
        ("npu_grouped_matmul", OUT, [X8], [meta(4, 64, 40, dtype=I8)]),
        GROUPED | {"scale": [meta(4, 40)], "per_token_scale": [meta(8, dtype=F32)]},
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_row_gives_the_problem_that_the_model_asks_for(tmp_path, name):
    row, args, kwargs = CALLS[name]
    assert listed(tmp_path, row).problems == [asked_for(*args, **kwargs)]


@pytest.mark.parametrize(
    "saving",
    [{}, {"header": OP_SUMMARY}, {"delimiter": ";", "encoding": "utf-16"}, {"delimiter": "\t"}],
)
def test_each_matmul_comes_once_and_the_costliest_first(tmp_path, saving):
    long = "1.200,5" if saving.get("delimiter") == ";" else "1200.5\t"
    rows = [task("MatMulV2", "8,64;40,64", "8,40", us=us) for us in (700, 100)]
    rows += [task("Add", "8;8", "8", us=9e3), task("MatMulV2", "9,64;40,64", "9,40", us=long)]
    rows += [task("MatMulV3", "8,64;40,64", "8,40", us=600)]
    rows += [("triton_poi_fused_matmul_relu_0", *task("triton_poi_fused_matmul", "8", "8")[1:])]
    found = read_listing(saved(tmp_path, *rows, **saving)).problems()
    times = [(p.m, x.calls, x.time_us, x.total_us) for p, x in found.profiled.items()]
    assert times == [(8, 3, 600, 1400), (9, 1, 1200.5, 1200.5)]
    assert (found.problems, found.notes) == (list(found.profiled), [])


def test_what_a_profile_leaves_open_is_assumed_aloud_and_can_be_chosen(tmp_path):
    rows = task("MatMulV2", "8,64;64,64", "8,64", us=99), CALLS["linear"][0], CALLS["experts"][0]
    usual, chosen = (
        listed(tmp_path, *rows),
        listed(tmp_path, *rows, layout="nn", group_list="sizes"),
    )
    assert usual.problems[0] == Problem.dense(8, 64, 64, DType.BFLOAT16, "NT")
    assert chosen.problems[0] == Problem.dense(8, 64, 64, DType.BFLOAT16, "NN")
    assert usual.problems[1] == chosen.problems[1]
    assert [found.problems[2].lists_sizes for found in (usual, chosen)] == [False, True]
    assert "Assumed NT for 8x64x64:" in usual.notes[0] and "picks NN" in usual.notes[0]
    assert "holds ends" in usual.notes[1] and "holds sizes" in chosen.notes[1]


def test_hf32_and_operands_that_the_vendor_has_converted(tmp_path):
    hf32 = task("MatMulV2", "8,64;40,64", "8,40", "FLOAT;FLOAT", out_dtype="FLOAT", hf32="YES")
    fractal = task("MatMulV2", "5,3,16,16;2,3,16,16", "2,5,16,16", formats="FRACTAL_NZ;FRACTAL_NZ")
    found = listed(tmp_path, hf32, (*fractal[:-2], "FRACTAL_NZ", "NO"))
    assert found.problems[0].allow_hf32
    assert found.problems[1] == Problem.dense(80, 32, 48, DType.BFLOAT16, "TN")
    assert "gives 80x32x48 in ND" in found.notes[0]


@pytest.mark.parametrize(
    "row, note",
    [
        (("catlass_64x64x64_k64_s2_m1",) * 2 + (3, *["N/A"] * 6, "NO"), "1 call of catlass_64x64"),
        (("aclnnMatmul_MatMulV2", "N/A", 3, *["N/A"] * 6, "NO"), "record_shapes=True"),
        (task("WeightQuantBatchMatmulV2", "8,64;64,40", "8,40"), "from line 3: no operator"),
        (task("MatMulV2", "8,64;41,64", "8,40"), "do not give its output's"),
        (task("MatMulV2", "8,64", "8,40"), "not those of two matrices"),
        (task("MatMulV2", "-1,64;40,64", "-1,40"), "not lists of sizes"),
        (task("MatMulV2", "8,64;40,64", "8,40", "DOUBLE;DOUBLE"), "no kernels for double"),
        (task(QUANT, "8,64;64,40;40;40;;", "8,40", "INT8;INT8;FLOAT;FLOAT"), "such as an offset"),
        (task(QUANT, "8,64;64,40", "8,40", "FLOAT8_E5M2;FLOAT8_E5M2"), "only a recording"),
        (task("GroupedMatmul", "8,64;4,64,40", "8,40"), "no group list"),
        (task("MatMulV2", "300000,8;8,300000", "300000,300000"), "over 64 GiB"),
    ],
)
def test_a_matmul_that_cannot_be_tuned_is_named(tmp_path, row, note):
    found = listed(tmp_path, CALLS["linear"][0], row)
    assert len(found.problems) == len(found.notes) == 1 and note in found.notes[0]
    with pytest.raises(BadShapes, match=r"has no shapes to tune\. Skipped 1 call"):
        listed(tmp_path, row)


def test_a_bad_profile_is_refused_with_the_fix(tmp_path, monkeypatch):
    with pytest.raises(BadShapes, match=r"without Input Shapes.*record_shapes=True"):
        read_problems(saved(tmp_path, ("x", "MatMulV2", 1), header=KERNEL_DETAILS[:3]))
    with pytest.raises(BadShapes, match="line 2: the duration is 'nan'"):
        listed(tmp_path, task("MatMulV2", "8,64;40,64", "8,40", us="nan"))
    monkeypatch.setattr(profiles, "MOST_LINES", 2)
    with pytest.raises(BadShapes, match="over 2 lines"):
        listed(tmp_path, *[CALLS["linear"][0]] * 3)


def test_a_profile_may_be_larger_than_a_list_of_shapes(tmp_path):
    path = Path(saved(tmp_path, ("x" * 800, *CALLS["linear"][0][1:])))
    header, row = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(header + row * 21_000)
    (calls,) = read_listing(str(path)).tasks.values()
    assert calls.calls == 21_000


def test_the_profiles_time_stands_beside_the_winners_and_the_results_read_back(tmp_path):
    rows = CALLS["static int8"][0], CALLS["a padded weight in FRACTAL_NZ"][0]
    profile, table = (
        saved(tmp_path, *rows, task("MatMulV2", "8,64;64,64", "8,64", us=77.7)),
        "r.csv",
    )
    arguments = ["tune", profile, "--candidates=1", "--timing-only"]
    done = CliRunner().invoke(app, [*arguments, "--csv", str(tmp_path / table)])
    first = next(line for line in done.stdout.splitlines() if "×64×64" in line).split()
    assert first[:5] == ["1", "mm", "8×64×64", "bfloat16", "NT"] and first[6:8] == ["1", "77.7"]
    assert done.stdout.count("simulated µs") == 2 and "note: Assumed NT" in done.stderr
    assert read_problems(str(tmp_path / table)) == read_problems(profile)
    spelled_out = [bool(row["problem"]) for row in csv.DictReader((tmp_path / table).open())]
    assert spelled_out == [False, True, False]

    fields = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)[0]
    assert fields["profile"] == {"calls": 1, "time_us": 77.7, "total_us": 77.7, "simulated": False}
    assert TuningResult.from_dict(fields).n == 64


def model(x, square, wide, bias, a8, w8, scale, tokens, experts, ends):
    hidden = linear(linear(x, square).relu(), wide, bias)
    int8 = torch_npu.npu_quant_matmul(a8, w8, scale, pertoken_scale=tokens, output_dtype=BF16)
    grouped = torch_npu.npu_grouped_matmul([x[0]], [experts], group_list=ends, **ONE_OUTPUT)
    return hidden @ hidden.mT, int8, grouped[0]


def test_profile_then_tune_then_run_strictly(tmp_path):
    floats = [seeded(*shape, dtype=BF16) for shape in ((2, 24, 64), (64, 64), (96, 64), (96,))]
    int8s = [seeded(*shape).mul(9).to(I8) for shape in ((24, 64), (64, 96))]
    scales = [seeded(length, dtype=F32) for length in (96, 24)]
    experts = seeded(3, 64, 32, dtype=BF16), torch.tensor([5, 16, 24])
    inputs, tuned = [x.npu() for x in (*floats, *int8s, *scales, *experts)], tmp_path / "tuned.json"

    def profile(function, folder):
        with profiler.profile(
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
            record_shapes=True,
        ):
            outputs = function(*inputs)
        return outputs, str(*folder.glob("*/*/kernel_details.csv"))

    expected, before = profile(model, tmp_path / "before")
    done = CliRunner().invoke(app, ["tune", before, "-o", str(tuned), "--candidates=1"])
    assert done.exit_code == 0 and done.stdout.count("simulated µs") == 3 * is_simulated()
    first = len(torch_npu_inductor.report())
    torch_npu_inductor.enable(mode="strict", tuning_file=tuned)
    try:
        compiled = torch.compile(model, options=ONLY_CATLASS)
        for actual, wanted in zip(compiled(*inputs), expected, strict=True):
            assert_matches(actual, wanted.cpu())
        _, after = profile(compiled, tmp_path / "after")
        results = torch_npu_inductor.report()[first:]
        torch_npu_inductor.enable(eager=True)
        x, square = inputs[:2]
        x @ square  # The profile could not say whether this weight was transposed.
        torch._int_mm(*inputs[4:6])  # Nor does it show an operator that runs on the CPU.
        assert [each.backend for each in torch_npu_inductor.report()[-2:]] == ["aten"] * 2
        with pytest.raises(NotTuned):
            x.repeat(2, 1, 1) @ square
    finally:
        torch_npu_inductor.disable()
    assert [(result.backend, result.source) for result in results] == [("catlass", "cached")] * 5
    with pytest.raises(BadShapes, match=r"Skipped 5 calls of .*no shapes for CATLASS kernels"):
        read_listing(after)
