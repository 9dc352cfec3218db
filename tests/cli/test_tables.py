import csv
import dataclasses
import io
import logging
import sys

import pytest
from rich.console import Console

from catlass_templates import Problem
from torch_npu_inductor import TuningResult
from torch_npu_inductor.cli import result_files, tables
from torch_npu_inductor.cli.shapes import Listed
from torch_npu_inductor.cli.shapes.profiles import Profiled

RESULT = TuningResult("mm", 8, 16, 24, 1, "float16", "catlass", "tiles", True, 3.0)


def test_equal_rows_fold_into_a_count(capsys):
    left = dataclasses.replace(RESULT, m=9, backend="aten", kernel="aten.mm", reason="it is best")
    tables.print_results([RESULT, RESULT.as_cached(), left, RESULT.as_cached()])
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "×16×" in line]
    assert [line[:1] + line[4:6] for line in lines] == [["1", "tiles", "3"], ["2", "aten.mm", "1"]]
    tables.print_results([RESULT, RESULT, left])
    assert "ATen runs 2: it is best" in capsys.readouterr().out
    tables.print_results([RESULT, left])
    assert "count" not in capsys.readouterr().out


def test_a_narrow_terminal_breaks_no_number(capsys, monkeypatch):
    monkeypatch.setattr(tables, "wide_console", lambda: Console(width=80))
    long = dataclasses.replace(RESULT, m=151936, kernel="catlass_" * 6, time_us=12345.6)
    tables.print_results([long], {Problem.dense(8, 8, 8): Profiled(2, True, [23456.7] * 280)})
    words = capsys.readouterr().out.split()
    assert {"151936×16×24", "280", "23456.7", "12345.6"} <= set(words)
    assert words.count("simulated") == 3


@pytest.mark.parametrize("on_terminal, lines", [(True, 2), (False, 32)])
def test_a_terminal_gets_one_line_of_progress_and_a_log_each_step(monkeypatch, on_terminal, lines):
    stream, log = io.StringIO(), logging.getLogger("torch_npu_inductor.tuning")
    stream.isatty = lambda: on_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with tables.progress("Tuning", 30) as advance:
        for step in range(30):
            log.info("Shape %d %s", step, "long " * 40)
            if step == 20:
                log.warning("Mind [this]")
            advance()
    text = stream.getvalue()
    assert text.count("\n") == lines and "Mind [this]" in text and "30/30" in text


def test_a_name_is_no_formula_in_a_spreadsheet(tmp_path):
    listed, path = Listed([Problem.dense(8, 16, 24)], {}, []), tmp_path / "results.csv"
    result_files.write_csv(path, listed, [dataclasses.replace(RESULT, kernel="=1+1")])
    assert next(csv.DictReader(path.read_text().splitlines()))["kernel"] == "'=1+1"
