"""`new`, `check` and `trace`."""

import json
import re
from collections import defaultdict
from itertools import pairwise

import pytest
from compiling import run_python
from matplotlib import image
from typer.testing import CliRunner

from torch_npu_inductor import Error
from torch_npu_inductor.cli import app
from torch_npu_inductor.native.builder import CompileError


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A new template, cut down to float16 so that it takes one compile."""
    monkeypatch.chdir(tmp_path)
    run("new", "my kernel")
    only_half = 'if problem.dtype != "float16":\n            return "not float16"\n        #'
    edit(tmp_path / "my kernel/template.py", "# kernel.h", only_half)
    return tmp_path / "my kernel"


def findings(folder):
    result = run("check", folder, "--json")
    assert result.exit_code == 1
    return json.loads(result.stdout)["findings"]


@pytest.mark.thorough
def test_a_new_template_passes_on_another_chip_with_json_alone_on_stdout(folder):
    done = run_python(
        "-m", "torch_npu_inductor", "check", folder, "--json", "--chip", "ascend950pr_9599"
    )
    result = json.loads(done.stdout)
    assert (result["chip"], result["failed"], result["findings"]) == ("Ascend950PR_9599", 0, [])
    assert result["runs"] == 40
    assert result["refused"] == {"not float16": 80, "it computes only a @ b": 8}


def test_a_finding_points_at_the_line(folder):
    header = folder / "kernel.h"
    edit(header, "AscendC::SetFlag<HardEvent::M_FIX>(0);", "")
    edit(header, "AscendC::WaitFlag<HardEvent::M_FIX>(0);", "")
    races = [found for found in findings(folder) if found["kind"] == "race"]
    assert {found["file"] for found in races} == {str(header)}
    assert any("L0CToGm" in header.read_text().splitlines()[found["line"] - 1] for found in races)


def test_wrong_numbers_are_a_finding(folder):
    edit(folder / "kernel.h", "first_k == 0}", "true}")
    [found] = findings(folder)
    assert found["kind"] == "result"
    assert "outputs differ" in found["report"]


def test_a_config_that_promises_more_than_its_kernel_takes_is_a_finding(folder):
    edit(folder / "template.py", 'return "it computes only a @ b"', "return None")
    assert [found["kind"] for found in findings(folder)] == ["refusal"]


def test_a_compile_error_names_the_header(folder):
    edit(folder / "kernel.h", "Buffers buffers;", "Buffer buffers;")
    with pytest.raises(CompileError, match="my kernel_128x128x128 did not compile") as failure:
        run("check", folder)
    assert re.search(r"kernel\.h:\d+.*Buffer", failure.value.output)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("TEMPLATE = SimpleMatmul()", "", "defines no template"),
        ("TEMPLATE = SimpleMatmul()", "TEMPLATE = oops", r"failed on line \d+: NameError"),
        ("class Tile(", "class (", r"SyntaxError.*line \d+"),
        ('!= "float16"', '!= ""', "takes none of the problems.*not float16"),
    ],
)
def test_a_broken_template_file_is_explained(folder, old, new, message):
    edit(folder / "template.py", old, new)
    with pytest.raises(Error, match=message):
        run("check", folder)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["new", "my kernel"], "already exists"),
        (["new", "matmul"], "built-in template's name"),
        (["new", "my kernel/kernel.h/inside"], "Cannot write"),
        (["check", "nowhere"], "There is no nowhere/template.py"),
        (["check", "my kernel", "--chip", "Ascend910Z"], "nearest names"),
        (["trace", "--shape", "64x64"], "MxNxK"),
        (["trace", "64x0x64"], "n is '0'"),
        (["trace", "9999x9999x9999"], "too large to trace"),
        (["trace", "--dtype", "fp64"], "Use one of float16"),
        (["trace", "my kernel", "--dtype", "int8"], "cannot be traced on .* in int8"),
        (["trace", "--config", "fastest"], "Its first are: catlass_"),
        (["trace", "my kernel", "--op", "addmm"], "computes only a @ b"),
        (["trace", "16x16x16", "-o", "my kernel/kernel.h/trace"], "Cannot write"),
    ],
)
def test_bad_arguments_are_explained(folder, arguments, message):
    with pytest.raises(Error, match=message):
        run(*arguments)


def traced(tmp_path, *arguments):
    return json.loads(run("trace", *arguments, "--json", "-o", tmp_path / "out/trace").stdout)


@pytest.mark.parametrize(
    "arguments, bottleneck",
    [
        ("1024x1536x2048 --dtype fp32 --chip Ascend950PR_9599", "cube M"),
        ("1x4096x4096 --layout NT", "cube MTE2"),
    ],
)
def test_a_square_is_bound_by_the_cube_and_one_row_by_memory(tmp_path, arguments, bottleneck):
    result = traced(tmp_path, *arguments.split())
    assert (result["bottleneck"], result["simulated"]) == (bottleneck, True)
    assert all(0 < pipe["mean_busy"] <= pipe["most_busy"] + 1e-9 < 1 for pipe in result["pipes"])


def test_the_files_hold_both_phases_of_a_split(tmp_path):
    result = traced(tmp_path, "--shape", "64x64x32768")
    assert "split" in result["kernel"] and "oncube" in result["kernel"]
    assert {"cube M", "cube FIX"} <= {pipe["pipe"] for pipe in result["pipes"]}
    assert image.imread(result["picture"]).std() > 0.05

    threads = defaultdict(list)
    for event in json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert len(threads) == sum(pipe["cores"] for pipe in result["pipes"])
    assert 0.5 < max(slices[-1][1] for slices in threads.values()) / result["time_us"] <= 1
    for slices in threads.values():
        assert all(end <= start + 1e-3 for (_, end), (start, _) in pairwise(slices))
