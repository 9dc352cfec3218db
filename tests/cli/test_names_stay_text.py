"""A name that a user gave is never taken for TeX, a formula or markup."""

import csv
import dataclasses
import io
from types import SimpleNamespace

import matplotlib
import pytest

from torch_npu_inductor import TuningResult
from torch_npu_inductor.cli import result_files, tables
from torch_npu_inductor.cli.authoring import trace_files
from torch_npu_inductor.cli.authoring.trace_profile import Profile
from torch_npu_inductor.cli.health.doctor import Check, print_findings
from torch_npu_inductor.comparison import Comparison, KernelTime
from torch_npu_inductor.comparison.kernel_details import kernel_times
from torch_npu_inductor.simulator.profiler.files import write_kernel_details

TEX = r"cost_$a_$b_\frac"
RESULT = TuningResult("mm", 8, 16, 24, 1, "float16", "catlass", "tiles", True, 3.0)


def draw_trace(path):
    profile = Profile([])
    profile.duration_ns = 1.0
    profile.loads = [SimpleNamespace(pipe="cube M", most_busy=1.0, busiest_core="cube 0")]
    trace_files.write(profile, TEX, path, path.with_suffix(".json"))


def draw_results(path):
    result_files.draw(path, [dataclasses.replace(RESULT, op=TEX)])


def draw_comparison(path):
    Comparison(True, (KernelTime(TEX, 1, 1.0),), (KernelTime(TEX, 1, 2.0),), ()).draw(path)


@pytest.mark.filterwarnings("ignore:Attempting to set identical", "ignore:Data has no positive")
@pytest.mark.parametrize("draw", [draw_trace, draw_results, draw_comparison])
def test_a_picture_shows_a_name_as_it_is(tmp_path, draw):
    users_style = {"svg.fonttype": "none", "text.usetex": True, "axes.formatter.use_mathtext": True}
    with matplotlib.rc_context(users_style):
        draw(tmp_path / "picture.svg")
    picture = (tmp_path / "picture.svg").read_text()
    assert TEX in picture and "mathdefault" not in picture


def test_a_profile_holds_no_formula_and_compare_reads_the_names_back(tmp_path):
    names = ["=A1", "+x", "-x", "@x", " =A1", "\tx", "\uff1dA1", "'=A1", "'x", "a\r=A1", "a,=A1"]
    tasks = [{"Name": name, "Type": name, "Duration(us)": 1.0, "Wait": -0.5} for name in names]
    write_kernel_details(tasks, tmp_path / "details.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "details.csv").read_bytes().decode())))
    assert {row[column][0] for row in rows for column in ("Name", "Type")} == {"'", "a"}
    assert {row["Wait"] for row in rows} == {"-0.5"}
    assert [kernel.name for kernel in kernel_times(rows, 1)] == names


@pytest.mark.parametrize("name", ["[/bold]", "a:smile:b", "folder\\", "a\\[1]"])
def test_a_terminal_shows_a_name_as_it_is(capsys, name):
    tables.print_results([dataclasses.replace(RESULT, kernel=name, reason=name)])
    print_findings([Check("headers", "ok", name)])
    with tables.progress(name):
        pass
    assert "".join(capsys.readouterr()).split().count(name) == 4
