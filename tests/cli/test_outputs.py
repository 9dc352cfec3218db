"""No output takes the place of a tuning file, of an input, or of another output."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from torch_npu_inductor import Error
from torch_npu_inductor.cli import app
from torch_npu_inductor.cli.health.doctor import Check
from torch_npu_inductor.comparison import Comparison, KernelTime
from torch_npu_inductor.files import CHUNK_BYTES, outputs
from torch_npu_inductor.simulator import fit_matmul_model
from torch_npu_inductor.simulator.profiler import files as profiler_files

TUNING = (Path(__file__).parents[1] / "released/fixtures/format_1_small.json").read_text()
STEP = Comparison(True, (KernelTime("ours", 1, 1.0),), (KernelTime("theirs", 1, 2.0),), ())


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def no_work_is_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for work in "options.open_device", "authoring.trace.simulated_chip", "health.selftest.findings":
        monkeypatch.setattr(f"torch_npu_inductor.cli.{work}", too_late)
    Path("shapes.csv").write_text("m,n,k\n8,8,8\n")


def too_late(*_):
    pytest.fail("the work has started")


WRITERS = {
    "tune --csv": ("out.csv", lambda: run("tune shapes.csv --csv out.csv")),
    "tune --picture": ("out.svg", lambda: run("tune shapes.csv --picture out.svg")),
    "trace's events": ("out.json", lambda: run("trace -o out.png")),
    "trace's picture": ("trace.png", lambda: run("trace")),
    "selftest": ("out", lambda: run("selftest -o out")),
    "draw": ("out.png", lambda: STEP.draw("out")),
    "fit": ("out", lambda: fit_matmul_model.main(Path("shapes.csv"), output=Path("out"))),
    "export_chrome_trace": ("out", lambda: profiler_files.write_trace([], Path("out"))),
}


@pytest.mark.parametrize("give_name", [os.rename, os.symlink, os.link])
@pytest.mark.parametrize("name, write", WRITERS.values(), ids=WRITERS)
def test_a_tuning_file_is_refused_before_the_work(name, write, give_name):
    Path("winners").write_text(TUNING)
    give_name("winners", name)
    with pytest.raises((Error, SystemExit), match=rf"{name}: it is a tuning file.*Name another"):
        write()
    assert Path(name).read_text() == TUNING


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_tuning_file_is_known_however_it_was_saved(encoding):
    for padding in 0, CHUNK_BYTES - 40, 2 * CHUNK_BYTES:
        text = json.dumps({"recorded": [" " * padding], outputs.TUNING_FILE_MARK: 2})
        Path("winners").write_text(text[:-1], encoding)
        with pytest.raises(Error, match="it is a tuning file"):
            outputs.write_output(Path("winners"), b"")


def test_an_earlier_report_is_replaced():
    report = Path("report.json")
    for title in f'"{outputs.TUNING_FILE_MARK}"', "again":
        outputs.write_output(report, json.dumps({"title": title}).encode())
    assert json.loads(report.read_text()) == {"title": "again"}


@pytest.mark.parametrize(
    "command",
    [
        "tune shapes.csv --csv twin.json",
        "tune 8x8x8 --csv both.png --picture both.png",
        "tune 8x8x8 -o new.json --csv ahead.csv",
        "trace shapes.csv -o twin",
    ],
)
def test_two_names_of_one_file_are_refused(command):
    os.link("shapes.csv", "twin.json")
    Path("ahead.csv").symlink_to("new.json")
    with pytest.raises(Error, match="also reads or writes that file"):
        run(command)


def test_a_pipe_gets_one_report(monkeypatch):
    broken = [Check("compiler", "error", "there is none")]
    monkeypatch.setattr("torch_npu_inductor.cli.health.selftest.findings", lambda: broken)
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        run("selftest -o pipe")
        assert json.load(reader)["passed"] is False
    assert stat.S_ISFIFO(Path("pipe").stat().st_mode)


def test_standard_output_that_is_a_file_keeps_what_was_printed():
    program = (
        "from pathlib import Path; from torch_npu_inductor.files.outputs import write_output;"
        "print('table'); write_output(Path('/dev/fd/1'), b'rows')"
    )
    with Path("log").open("w") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    assert Path("log").read_text() == "table\nrows"
