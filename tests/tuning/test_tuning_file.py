import dataclasses
import errno
import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from compiling import run_python

from catlass_templates import DType, Problem, Strides
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.problem import Extra
from torch_npu_inductor.tuning import file_format
from torch_npu_inductor.tuning.file_format import BadTuningFile
from torch_npu_inductor.tuning.outcome import Outcome
from torch_npu_inductor.tuning.tuning_file import TuningFile

FORMAT_1 = Path(__file__).parents[1] / "released" / "fixtures" / "format_1_small.json"
HERE = {"chip": "Ascend910B1", "device": "card", "kernels": "abc"}
PLAIN = Problem.dense(8, 16, 24)
GATED = dataclasses.replace(
    Problem.dense(8, 16, 24, DType.BFLOAT16, "NT", "baddbmm", 3),
    alpha=-2.0,
    epilogue=Node(
        "mul",
        (Node("minimum", (PRODUCT, Node("constant", value=math.inf))), Node("extra", value=0)),
    ),
    extras=(Extra(DType.FLOAT32, Strides(0, 1, 0)),),
    out_dtype=DType.FLOAT32,
)
WRITER = """
    import os, signal, sys
    from pathlib import Path
    from catlass_templates import Problem
    from torch_npu_inductor.tuning import file_format
    from torch_npu_inductor.tuning.tuning_file import TuningFile

    file = TuningFile(Path(os.environ["FILE"]))
    for m in range(1, 26):
        if m == int(os.environ.get("DIE_AT", 0)):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        file.add(file_format.recorded(Problem.dense(m, int(os.environ["N"]), 8)))
"""


def tuned(problem, time_us=5.0, **platform):
    return file_format.tuned(problem, {**HERE, **platform}, Outcome("fast", {"fast": time_us}))


@pytest.fixture
def file(tmp_path):
    file = TuningFile(tmp_path / "tuning.json")
    file.add(tuned(PLAIN))
    return file


def test_a_file_of_format_1_opens_whole():
    entries = TuningFile(FORMAT_1).entries()
    assert file_format.render(entries) == FORMAT_1.read_bytes()
    found = {
        (e.problem.op, e.problem.m, bool(e.problem.epilogue), bool(e.outcome)) for e in entries
    }
    assert {("addmm", 24, True, True), ("addmm", 24, False, False)} <= found
    fused = next(entry for entry in entries if entry.problem.epilogue and entry.outcome)
    assert fused.problem.epilogue.op == "mul" and fused.problem.extras[0].dtype is DType.FLOAT16
    assert fused.outcome.times_us[fused.outcome.kernel] > 0


def test_every_part_of_a_problem_comes_back(file):
    file.add(tuned(GATED))
    reopened = TuningFile(file.path)
    assert {entry.problem for entry in reopened.entries()} == {PLAIN, GATED}
    assert reopened.find(GATED, HERE) == (Outcome("fast", {"fast": 5.0}), None)


def test_the_text_does_not_depend_on_the_order_of_writing():
    entries = [tuned(PLAIN), tuned(GATED), tuned(PLAIN, chip="B"), file_format.recorded(GATED)]
    assert file_format.render(entries) == file_format.render(reversed(entries))


@pytest.mark.parametrize("name, other", [("chip", "B4"), ("device", "simulator"), ("kernels", "x")])
def test_an_entry_for_another_platform_is_ignored_with_the_reason_and_kept(file, name, other):
    outcome, why = file.find(PLAIN, {**HERE, name: other})
    assert outcome is None and f"{name} {HERE[name]}, not {other}" in why
    file.add(tuned(PLAIN, 9.0, **{name: other}))
    assert len(TuningFile(file.path).entries()) == 2
    assert file.find(PLAIN, HERE)[0].times_us == {"fast": 5.0}


def test_merging_keeps_the_faster_entry_and_all_others(file):
    file.merge([tuned(PLAIN, 7.0), tuned(GATED, 3.0), tuned(GATED, 2.0), tuned(GATED, 4.0)])
    assert [file.find(p, HERE)[0].times_us["fast"] for p in (PLAIN, GATED)] == [5.0, 2.0]


DAMAGE = {
    "truncated": (lambda text: text[:-9], "damaged, or is not a tuning file"),
    "other JSON": (lambda _: "[1]", "not a tuning file"),
    "newer": (lambda text: text.replace('format": 1', 'format": 2'), "format 2.*Upgrade"),
    "a bad size": (lambda text: text.replace('"m": 8', '"m": -8'), "entries.0.problem.*sizes"),
    "a bad time": (lambda text: text.replace("5.0", "NaN"), "times_us.fast"),
    "a misspelt field": (lambda text: text.replace('"out"', '"oot": 1, "out"'), "problem.oot"),
    "code for an operation": (
        lambda text: text.replace('"out"', '"epilogue": {"op": "system(1)"}, "out"'),
        r"has no 'system\(1\)'",
    ),
}


@pytest.mark.parametrize("damage, message", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_newer_file_is_an_error_and_stays_untouched(file, damage, message):
    text = damage(file.path.read_text())
    file.path.write_text(text)
    with pytest.raises(BadTuningFile, match=message):
        file.add(tuned(GATED))
    assert file.path.read_text() == text


def test_a_file_saved_by_an_editor_still_opens(file):
    spread = json.dumps(json.loads(file.path.read_text()), indent=4).replace("\n", "\r\n")
    file.path.write_bytes(spread.encode("utf-8-sig"))
    assert file.find(PLAIN, HERE)[0].kernel == "fast"


def test_a_full_disk_loses_no_entry(file, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        file.add(tuned(GATED))
    assert [entry.problem for entry in file.entries()] == [PLAIN]
    assert not list(file.path.parent.glob(".*.draft"))


def test_a_kill_in_mid_write_loses_no_finished_entry(file):
    done = run_python(WRITER, check=False, FILE=file.path, N=1, DIE_AT=4)
    assert done.returncode == -signal.SIGKILL
    assert len(file.entries()) == 1 + 3
    file.add(tuned(GATED))
    assert len(file.entries()) == 1 + 3 + 1


def test_four_processes_write_one_file(file):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: run_python(WRITER, FILE=file.path, N=n), range(1, 5)))
    assert len(file.entries()) == 1 + 4 * 25
