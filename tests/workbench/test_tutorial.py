"""Runs docs/write/templates.md from top to bottom."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from compiling import run_python
from typer.testing import CliRunner

from torch_npu_inductor.cli import app

TUTORIAL = Path(__file__).parents[2] / "docs/write/templates.md"


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program != "npu-inductor":
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == (1 if "# exits with 1" in line else 0), result.output
    return result.stdout


def without_figures(text):
    return " ".join(re.sub(r"0x\w+|[\d.]+|█+", "", text).split())


@pytest.mark.long
def test_each_command_works_and_prints_what_the_tutorial_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)
    assert [language for language, _ in blocks][-2:] == ["python", "text"]
    output = ""
    for language, block in blocks:
        if language == "sh":
            output = "".join(map(run_line, block.splitlines()))
        elif language == "python":
            output = run_python(block).stdout
        elif language == "text":
            for shown in re.split(r"\n|\.\.\.", block):
                assert without_figures(shown) in without_figures(output)
    assert output.startswith("my_matmul_")
