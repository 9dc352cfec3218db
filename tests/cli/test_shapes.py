import dataclasses
import json
import os
import random
import tracemalloc

import pytest

from catlass_templates import DType, Problem
from catlass_templates.problem import Format
from torch_npu_inductor.cli.shapes import BadShapes, read_listing, read_problems
from torch_npu_inductor.errors import Error
from torch_npu_inductor.ops import operators
from torch_npu_inductor.ops.mm import Matmul
from torch_npu_inductor.tuning.store.file_format import problem_fields

CLEAN = "m,n,k,op,batch,dtype,layout\n4096,64,32,addmm,,bfloat16,NT\n8,16,24,,3,,\n"
PROBLEMS = [
    Problem.dense(4096, 64, 32, DType.BFLOAT16, "NT", "addmm"),
    Problem.dense(8, 16, 24, op="bmm", batch=3),
]


def read(tmp_path, content):
    path = tmp_path / "1x2x3.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_problems(str(path))


@pytest.mark.parametrize("text", ["8x16x24", "8X16X24", "8×16×24", "8 x 16 x 24"])
def test_a_shape_on_the_command_line(text):
    assert read_problems(text) == [Problem.dense(8, 16, 24, DType.FLOAT16, "NN", "mm")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\uff0c").replace("4", "\uff14"),
        CLEAN.upper().replace(",", " , "),
        ("矩阵形状\n\n" + CLEAN.replace("\n", ",备注\n") + ",,,\n\n").encode("gbk"),
        CLEAN.replace("4096", '"4,096"').replace("64", "64.0").replace("bfloat16", "torch.bf16"),
        CLEAN.replace(",", "\uff0c").replace("4", "\uff14").encode("gbk"),
        ("Größen für Ü\n" + CLEAN.replace("4096", "4\xa0096")).encode("cp1252"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("4096", "4.096000000000000000e+03"),
        f"```csv\n{CLEAN}```\n",
        CLEAN + "Total,80,56\n",
        (CLEAN + "合计,80,56\n").encode("gbk"),
        CLEAN.replace("4096", "'4096").replace("addmm", "torch.ops.aten.addmm.default"),
        pytest.param("\n" * (7 << 20) + CLEAN.replace("NT", "NT" + "\n" * (7 << 20)), id="gaps"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == PROBLEMS


@pytest.mark.parametrize(
    "content, message",
    [
        ("m,n,k\n1,2,3\n\n4,five,6\n", "line 4: n is 'five'"),
        ("m,n,k\n1,2\n", "line 2: k is missing"),
        ("m,n,k\n0,2,3\n", "from 1 to"),
        ("m,n,k\n4.096,2,3\n", "m is '4.096'"),
        ("m;n;k\n4.000;2;3\n", "m is '4.000'"),
        ("m,n,k\n4,096,2,3\n", "line 2 has more cells"),
        ("m,n,k,dtype\n1,2,3,int4\n", "float16, bfloat16, float32"),
        ("m,n,k,layout\n1,2,3,XY\n", "NN, NT, TN, TT"),
        ("m,n,k,op,batch\n1,2,3,mm,4\n", "Use bmm"),
        ("m,n,k,M\n1,2,3,4\n", "two columns named m"),
        ("m,n,k\n200000,200000,1\n", "line 2.*over 64 GiB"),
        ("m,n,k\n65536,65536,65536\n", r"over 2\^46"),
        pytest.param("m,n,k\n" + "1,2,3\n" * 20_001, "over 20,000 shapes", id="many rows"),
        pytest.param("m,n,k\n" + " " * (16 << 20), "over 16 MiB", id="many bytes"),
        ("m,n,k\n# a comment\n#REF!,2,3\n", "line 3: m is '#REF!'"),
        ("1,2,3\n", "no header"),
        ("m,n,k\n4.0965E+03,2,3\n", "m is '4.0965E"),
        ('// tuned today\n{"torch_npu_inductor_tuning_format": 2}', "is damaged"),
        ('{"torch_npu_inductor_tuning_format": "2"}', "format is '2'"),
        pytest.param("\n" * 15_000_000, "no header", id="empty lines"),
        pytest.param("m,n,k" + "\r\n" * 2_000_000 + "1,2", "line 2000001: k", id="a far line"),
        pytest.param("m,n,k\n" + "#\n" * 200_000, "over 100,000 lines", id="many comments"),
        ("m,n,k,op\n1,2,3,conv\n", "line 2: op is 'conv'. Use one of .*addmm"),
        ("m,n,k,op,bias\n1,2,3,addmm,no\n", "addmm takes a bias. Use mm"),
        ("m,n,k,bias\n1,2,3,maybe\n", "True, False"),
        ("m,n,k,dtype\n1,2,3,int64\n", "no operator takes int64"),
        ("m,n,k,out_dtype\n1,2,3,bf16\n", "no operator takes float16 to bfloat16"),
        ("m,n,k,problem\n1,2,3,{}\n", "line 2: problem is damaged"),
        ("m,n,k\n", "no shapes"),
        ("dtype,m,n,k\nfp64,1,2,3\n", "dtype is 'fp64'"),
        ("op,m,n,k\nmm,1,2,3\nadmm,1,2,3\n", "line 3: op is 'admm'.*rename the column"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,\n', "line 2 opens a quote"),
        ("m,n,k\n1,2,3\n".encode("utf-16-le"), "UTF-16 without its mark.*in UTF-8"),
        ("x|m|n|k|us\ncafé|1|2|3|4\n".encode("latin-1"), "as Latin-1 than as GBK.*in UTF-8"),
        (b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_fix(tmp_path, content, message):
    with pytest.raises(Error, match=message):
        read(tmp_path, content)


def sizes_in(tmp_path, content):
    return [(problem.m, problem.n, problem.k) for problem in read(tmp_path, content)]


LATIN_WORDS = ["µs", "½", "é", "Größe", "±2°", "x"]
CHINESE_WORDS = ["备注", "上", "本", "備註", "注意力\uff0c投影", "x"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk", "latin-1"])
def test_short_lists_with_labels_in_each_encoding(tmp_path, encoding):
    words = {"gbk": CHINESE_WORDS, "latin-1": LATIN_WORDS}.get(
        encoding, [*CHINESE_WORDS, *LATIN_WORDS, "✓", "🙂", "coding: gbk"]
    )
    pick = random.Random(encoding).choice
    for _ in range(80):
        shapes = [tuple(pick([1, 64, 768]) for _ in "mnk") for _ in range(pick([1, 1, 3]))]
        at, delimiter = pick([0, 3]), pick([",", ";", "\t", " | "])
        rows = [[*row[:at], pick(words), *row[at:]] for row in ["mnk", *shapes]]
        text = pick(["\n", "\r\n"]).join(delimiter.join(map(str, row)) for row in rows)
        assert sizes_in(tmp_path, (text + pick(["", "\n"])).encode(encoding)) == shapes, text


TITLES = "problem op batch B dtype layout bias out_dtype b_format group_list N type"


@pytest.mark.parametrize("title", TITLES.split())
def test_a_column_of_labels_may_have_any_title(tmp_path, title):
    (tmp_path / "shapes.csv").write_text(f"{title},m,n,k\nqkv,8,16,24\n#2,8,16,32\n")
    found = read_listing(str(tmp_path / "shapes.csv")).problems()
    assert found.problems == [Problem.dense(8, 16, 24), Problem.dense(8, 16, 32)]
    assert any(note.startswith(f"Skipped the column {title}") for note in found.notes)


@pytest.mark.parametrize(
    "content, ks",
    [
        ("m,n,k,problem\n1,2,3,{qkv}\n", [3]),
        ("m,n,k,op,batch\n1,2,3,q_proj,prefill\n1,2,4,bmm1,decode\n", [3, 4]),
        ("name,m,n,k\nsum,1,2,3\nTotal,1,2,4\nmean,1,2,5\n#4,1,2,6\n", [3, 4, 5, 6]),
        ("name,m,n,k\na,1,2,3\nb,1,2,4\nsum,2,4,7\nmean,1,2,3.5\ntotal,,,7\n", [3, 4]),
        ("x,m,n,k\n" + "a,1,2,3\nb,1,2,4\nSubtotal,2,4,7\n" * 2 + "Total,4,8,14", [3, 4, 3, 4]),
        ("name,m,n,k\n# one, two, three, four, five\na,1,2,3\n", [3]),
        ("op,m,n,k\nmm,1,2,3\n#addmm,1,2,4\n", [3]),
        ("dtype,m,n,k\nbf16,1,2,3\n# bf16,1,2,4\n", [3]),
        ("m,n,k\n1,2,3\n#1,2,4\n", [3]),
    ],
)
def test_a_label_loses_no_shape_and_a_total_or_a_comment_adds_none(tmp_path, content, ks):
    assert [k for _, _, k in sizes_in(tmp_path, content)] == ks


@pytest.mark.parametrize(
    "start, size, message, most_mib",
    [
        ("m,n,k\n1,x,3\n", 12, "n is 'x'", 4),
        ("m,n,k\n", 1 << 30, "over 16 MiB", 128),
        ('{"recorded": [', 1 << 30, "over 256 MiB", 128),
        ("Type,Duration(us)\n", 3 << 30, "over 2,048 MiB", 128),
    ],
)
def test_a_file_is_given_no_more_memory_than_it_needs(tmp_path, start, size, message, most_mib):
    (path := tmp_path / "shapes").write_text(start)
    os.truncate(path, size)
    tracemalloc.start()
    try:
        with pytest.raises(BadShapes, match=message):
            read_listing(str(path))
        assert tracemalloc.get_traced_memory()[1] < most_mib << 20
    finally:
        tracemalloc.stop()


def test_the_dtype_option_fills_only_empty_cells(tmp_path):
    (tmp_path / "shapes.csv").write_text(CLEAN)
    problems = read_problems(str(tmp_path / "shapes.csv"), "torch.float32")
    assert [problem.dtype for problem in problems] == [DType.BFLOAT16, DType.FLOAT32]
    with pytest.raises(BadShapes, match="--dtype: dtype is 'fp64'"):
        read_problems("1x2x3", "fp64")


@pytest.mark.parametrize("text, message", [("8x16", "MxNxK"), ("8x-1x4", "n is '-1'")])
def test_a_bad_argument(text, message):
    with pytest.raises(BadShapes, match=message):
        read_problems(text)


def test_the_columns_of_aiters_lists(tmp_path):
    path = tmp_path / "gemm.csv"
    path.write_text(
        "cu_num,B,M,N,K,bias,q_dtype_w,outdtype,scaleAB\n"
        "80,16,1,32,64,False,torch.bfloat16,torch.bfloat16,False\n"
        "80,,1,32,64,True,torch.bfloat16,,False\n"
        "80,,1,32,64,False,torch.float8_e4m3fnuz,,True\n"
        "80,2,8,32,64,True,torch.int8,torch.float16,False\n"
        "80,,1,32,64,False,torch.bfloat16,torch.float32,False\n"
        "Total,18,11,128,256\n"
    )
    found = read_listing(str(path), layout="NT").problems()
    batched, linear, int8, router = found.problems
    assert (router.op, router.out_dtype) == ("mm.dtype", DType.FLOAT32)
    assert batched == Problem.dense(1, 32, 64, DType.BFLOAT16, "NT", "bmm", 16)
    assert linear == Problem.dense(1, 32, 64, DType.BFLOAT16, "NT", "addmm")
    assert (int8.op, int8.batch, int8.a.batch) == ("npu_quant_matmul", 2, 8 * 64)
    assert int8.out_dtype is int8.bias_dtype is DType.FLOAT16 and int8.bias == (0, 0, 1)
    assert found.notes == [
        "Skipped the columns cu_num, scaleAB.",
        "Skipped line 4: there are no kernels for torch.float8_e4m3fnuz.",
        "Skipped line 7: totals.",
    ]
    assert "--layout NT" in read_listing(str(path)).notes[1]


def test_a_size_that_may_have_been_rounded_is_named(tmp_path):
    (tmp_path / "shapes.csv").write_text("m;n;k\n1,52E+05;4,096E+03;8\n")
    found = read_listing(str(tmp_path / "shapes.csv")).problems()
    assert found.problems == [Problem.dense(152_000, 4096, 8)]
    assert found.notes == ["Took 1,52E+05 as exact, though a spreadsheet may have rounded."]


def test_the_layout_and_format_options_fill_only_empty_cells(tmp_path):
    (tmp_path / "shapes.csv").write_text(CLEAN)
    first, second = read_problems(str(tmp_path / "shapes.csv"), layout="tn", b_format="nz")
    assert first == dataclasses.replace(PROBLEMS[0], b_format=Format.FRACTAL_NZ)
    plain = dataclasses.replace(second, b_format=Format.ND)
    assert plain == Problem.dense(8, 16, 24, layout="TN", op="bmm", batch=3)
    with pytest.raises(BadShapes, match="--layout: layout is 'N'"):
        read_listing("1x2x3", layout="N")


def test_a_new_operator_is_read_with_no_change_here(tmp_path, monkeypatch):
    class Narrowing(Matmul):
        def example(self, *sizes):
            return dataclasses.replace(super().example(*sizes), out_dtype=DType.INT8)

    monkeypatch.setitem(operators(), "mm.new", Narrowing("mm.new", *operators()["mm"].targets))
    problems = read(tmp_path, "m,n,k,op,out_dtype\n1,2,3,,\n1,2,3,mm.new,\n1,2,3,,int8\n")
    assert [problem.op for problem in problems] == ["mm", "mm.new", "mm.new"]


@pytest.mark.parametrize("op, message", [("addmm", "addmm takes a bias"), ("conv", "op is 'conv'")])
def test_an_entry_that_no_call_gives(tmp_path, op, message):
    recorded = [problem_fields(Problem.dense(8, 16, 24)) | {"op": op}]
    document = {"torch_npu_inductor_tuning_format": 2, "recorded": recorded, "tuned": []}
    with pytest.raises(BadShapes, match=message):
        read(tmp_path, json.dumps(document))


def test_an_edited_row_of_results_is_not_read_as_its_old_problem(tmp_path):
    exact = dataclasses.replace(Problem.dense(8, 16, 24, op="addmm"), alpha=2.0)
    cell = json.dumps(problem_fields(exact)).replace('"', '""')
    assert read(tmp_path, f'm,n,k,problem\n8,16,24,"{cell}"\n') == [exact]
    with pytest.raises(BadShapes, match=r"unlike the other cells\. Empty that cell"):
        read(tmp_path, f'm,n,k,problem\n9,16,24,"{cell}"\n')
