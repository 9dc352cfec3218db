import dataclasses
import errno
import json
import math
import os
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from compiling import run_python
from fusion_harness import extra, fused, op

from catlass_templates import DType, Problem, Strides, candidates, chip_named
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Fusion, first_matmul
from catlass_templates.problem import Format, Role
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements
from torch_npu_inductor.tuning.store import Entry, differences, file_format, kernel_names
from torch_npu_inductor.tuning.store.file_format import BadTuningFile
from torch_npu_inductor.tuning.store.tuning_file import StaleEntryWarning, TuningFile

RELEASED = Path(__file__).parents[1] / "released" / "fixtures"
HERE = {"chip": "Ascend910B1", "device": "card", "kernels": "abc"}
PLAIN = Problem.dense(8, 16, 24)
SCALED = dataclasses.replace(
    Problem.dense(8, 16, 24, DType.BFLOAT16, "NT", "baddbmm", 3), alpha=-2.0
)
GATED = fused(
    dataclasses.replace(SCALED, b_format=Format.FRACTAL_NZ),
    op("mul", op("minimum", PRODUCT, math.inf), extra(0)),
    (DType.FLOAT32, (0, 1, 0)),
    out_dtype=DType.FLOAT32,
)
WRITER = """
    import os, signal, sys
    from pathlib import Path
    from catlass_templates import Problem
    from torch_npu_inductor.tuning.store import Entry
    from torch_npu_inductor.tuning.store.tuning_file import TuningFile

    file = TuningFile(Path(os.environ["FILE"]))
    for m in range(1, 26):
        if m == int(os.environ.get("DIE_AT", 0)):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        file.put(Entry(Problem.dense(m, int(os.environ["N"]), 8)))
"""


def tuned(problem, time_us=5.0, **platform):
    choices = {"fast": ChoiceFields("catlass", "mine", {"tile": 16}, "0a")}
    found = Measurements("fast", {"fast": time_us}, choices=choices)
    return Entry(problem, {**HERE, **platform}, found)


def time_of(file, problem, **platform):
    return file.get(problem, {**HERE, **platform}).measurements.times_us["fast"]


@pytest.fixture
def file(tmp_path):
    file = TuningFile(tmp_path / "tuning.json")
    file.put(tuned(PLAIN))
    return file


@pytest.mark.parametrize("name", ["format_1", "format_1_small", "format_2", "format_2_from_1"])
def test_a_released_file_opens_whole_and_is_rewritten_whole(name, tmp_path):
    content = (RELEASED / f"{name}.json").read_bytes()
    old, file = json.loads(content), TuningFile(tmp_path / name)
    file.path.write_bytes(content)
    before, covers = file.whole()
    is_format_1 = name != "format_2"
    stated = [e for e in before if not is_format_1 or first_matmul(e.problem).b_format is Format.ND]
    stored = [entry for section in old["tuned"] for entry in section["entries"]]
    assert len(stated) == len(stored) + len(old["recorded"])
    assert sorted(
        (
            first_matmul(e.problem).op,
            first_matmul(e.problem).m,
            e.measurements.kernel,
            sorted(e.measurements.times_us.items()),
        )
        for e in stated
        if e.measurements
    ) == sorted(
        (p["op"], p["m"], o["kernel"], sorted(o["times_us"].items()))
        for p, o in ((entry["problem"], entry["outcome"]) for entry in stored)
    )
    fusions = [entry.problem for entry in before if isinstance(entry.problem, Fusion)]
    assert ("mul", DType.FLOAT16) in {
        (x.stores[0].node.op, y.dtype) for x in fusions for y in x.inputs
    }
    plain = [matmul for entry in before for matmul in Fusion.of(entry.problem).matmuls]
    assert all(extra.role is not Role.INPUT for problem in plain for extra in problem.extras)
    assert covers.includes(PLAIN, "compiled") and covers.includes(PLAIN, "eager") != is_format_1

    file.require_writable()
    assert file.path.read_bytes() == content
    file.put(tuned(PLAIN))
    new = json.loads(file.path.read_text(), parse_constant=pytest.fail)
    assert new["torch_npu_inductor_tuning_format"] == 3 and "origin" not in file.path.read_text()
    after, still_covers = TuningFile(file.path).whole()
    assert len(after) == len(before) + 1 and all(entry in after for entry in before)
    assert still_covers == covers


@pytest.mark.simulator
@pytest.mark.parametrize(
    "problem",
    [
        Problem.dense(4096, 1000, 4099),
        Problem.dense(16, 32, 16384),
        Problem.dense(4096, 4096, 256, layout="TN"),
        Problem.dense(32, 32, 32, op="bmm", batch=4096),
    ],
)
def test_every_name_of_format_1_gives_its_configs_fields(problem):
    old = {"m", "n", "k", "l0_k", "stages", "group", "along", "splits", "stream", "stagger"}
    old |= {"a_slots", "b_slots", "matrices", "repack"}
    chip = chip_named("Ascend910B1")
    found = candidates(problem, chip)
    configs = [config for config in found.fitting if config.to_dict().keys() <= old]
    assert configs
    for config in configs:
        fields, template = kernel_names.fields_of(config.name), found.templates[config.name]
        assert fields.template == template.name
        assert template.config_from(fields.config, problem, chip) == config


def test_every_part_of_a_problem_comes_back(file):
    file.put(tuned(GATED))
    reopened = TuningFile(file.path)
    assert {entry.problem for entry in reopened.entries()} == {PLAIN, GATED}
    assert reopened.get(GATED, HERE) == tuned(GATED)
    assert reopened.get(dataclasses.replace(GATED, matmuls=(SCALED,)), HERE) is None


def test_only_entries_of_format_1_also_serve_a_weight_in_fractals(file):
    fractal = dataclasses.replace(PLAIN, b_format=Format.FRACTAL_NZ)
    assert file.get(fractal, HERE) is None
    old = {**json.loads(file.path.read_text()), "torch_npu_inductor_tuning_format": 1}
    file.path.write_text(json.dumps(old))
    assert time_of(file, fractal) == 5.0
    assert file.get(fractal, HERE).measurements.choices["fast"].binary is None
    file.put(tuned(fractal, 4.0))
    assert (time_of(file, fractal), time_of(file, PLAIN)) == (4.0, 5.0)


def test_a_weight_tuned_in_fractals_since_format_1_keeps_its_own_entry(file):
    fractal = dataclasses.replace(PLAIN, b_format=Format.FRACTAL_NZ)
    file.put(tuned(fractal, 4.0, kernels="newer"))
    old = {**json.loads(file.path.read_text()), "torch_npu_inductor_tuning_format": 2}
    old["tuned"][0]["valid_for"]["origin"] = "format 1"
    file.path.write_text(json.dumps(old))
    assert (time_of(file, fractal), time_of(file, PLAIN)) == (4.0, 5.0)


def test_a_file_covers_what_all_its_sources_did_and_never_a_fusion(file):
    from torch_npu_inductor.ops import operators

    assert {*operators(), "autotune"} == {
        name.removesuffix(".int32") for name in file.covers.operators
    }
    int_mm = dataclasses.replace(PLAIN, op="_int_mm")
    assert file.covers.includes(int_mm, "eager") and not file.covers.includes(GATED, "compiled")
    file.merge(*TuningFile(RELEASED / "format_1_small.json").whole())
    covers = TuningFile(file.path).covers
    assert covers.includes(PLAIN, "compiled")
    assert not covers.includes(PLAIN, "eager") and not covers.includes(int_mm, "compiled")


def test_sorted_keys_change_no_entry_and_no_ranking(tmp_path):
    path = tmp_path / "sorted.json"
    path.write_text(
        json.dumps(json.loads((RELEASED / "format_2.json").read_text()), sort_keys=True)
    )
    pairs = zip(
        TuningFile(RELEASED / "format_2.json").entries(), TuningFile(path).entries(), strict=True
    )
    for first, second in pairs:
        assert first == second
        assert list(first.measurements.choices) == list(second.measurements.choices)
        assert list(first.measurements.times_us) == list(second.measurements.times_us)


def test_the_text_does_not_depend_on_the_order_of_writing(tmp_path):
    entries = [tuned(PLAIN), tuned(GATED), tuned(PLAIN, chip="B"), Entry(GATED)]
    for name, order in ("first", entries), ("second", entries[::-1]):
        TuningFile(tmp_path / name).merge(order)
    assert (tmp_path / "first").read_text() == (tmp_path / "second").read_text()


@pytest.mark.simulator
@pytest.mark.parametrize(
    "name, other, kind",
    [("chip", "B4", "hard"), ("device", "simulator", "hard"), ("kernels", "x", "soft")],
)
def test_an_entry_for_another_platform_says_how_it_differs_and_is_kept(file, name, other, kind):
    wanted = {**HERE, name: other}
    found = differences(file.get(PLAIN, wanted).valid_for, wanted)._asdict()
    assert found.pop(kind) == [f"{name} {HERE[name]}, not {other}"]
    assert not any(found.values())
    file.put(tuned(PLAIN, 9.0, **{name: other}))
    assert len(TuningFile(file.path).entries()) == 2
    assert (time_of(file, PLAIN), time_of(file, PLAIN, **{name: other})) == (5.0, 9.0)


def test_merging_keeps_the_faster_entry_and_all_others(file):
    file.merge([tuned(PLAIN, 7.0), tuned(GATED, 3.0), tuned(GATED, 2.0), tuned(GATED, 4.0)])
    assert [time_of(file, problem) for problem in (PLAIN, GATED)] == [5.0, 2.0]


def test_warm_and_cold_times_are_never_compared(file):
    file.merge([tuned(GATED, 7.0, l2="cold", kernels="older"), tuned(GATED, 3.0, l2="warm")])
    assert [time_of(file, GATED, l2=l2) for l2 in ("cold", "warm")] == [7.0, 3.0]


DAMAGE = {
    "truncated": (lambda text: text[:-9], "damaged, or is not a tuning file"),
    "other JSON": (lambda _: "[1]", "not a tuning file"),
    "newer": (
        lambda text: text.replace('format": 3', 'format": 4, "more": 1'),
        "format 4.*Upgrade",
    ),
    "a bad size": (lambda text: text.replace('"m": 8', '"m": -8'), r"entries.0.*>= 1.*problem\.m"),
    "a bad time": (lambda text: text.replace("5.0", "-5.0"), "times_us"),
    "no time at all": (lambda text: text.replace("5.0", "NaN"), "damaged"),
    "no chip": (lambda text: text.replace(json.dumps(HERE), "{}"), "valid_for: it has no chip"),
    "no text": (lambda text: text.replace("fast", "\udcff"), "damaged"),
    "no end of nesting": (
        lambda text: text.replace('"recorded": [', '"recorded": ' + "[" * 99_999),
        "damaged",
    ),
    "a misspelt field": (lambda text: text.replace('"out"', '"oot": 1, "out"'), "oot.*problem"),
    "code for an operation": (
        lambda text: text.replace('"out"', '"epilogue": {"op": "system(1)"}, "out"'),
        r"has no 'system\(1\)'",
    ),
}


@pytest.mark.parametrize("damage, message", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_newer_file_is_an_error_and_stays_untouched(file, damage, message):
    text = damage(file.path.read_text())
    file.path.write_text(text, errors="surrogateescape")
    with pytest.raises(BadTuningFile, match=message):
        file.put(tuned(GATED))
    assert file.path.read_text(errors="surrogateescape") == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_by_an_editor_still_opens(file, encoding):
    clean = file.path.read_text()
    spread = json.dumps(json.loads(clean), indent=4).replace("\n", "\r\n")
    file.path.write_bytes(spread.encode(encoding))
    assert file_format.is_tuning_file(file.path.read_bytes())
    assert file.get(PLAIN, HERE) == tuned(PLAIN)
    file.merge(())
    assert file.path.read_text() == clean


def test_anyone_who_may_write_the_file_may_take_its_lock(file, monkeypatch):
    modes, fsync = [], os.fsync
    lock = file.path.with_name(f".{file.path.name}.lock")
    monkeypatch.setattr(os, "fsync", lambda fd: modes.append(lock.stat().st_mode) or fsync(fd))
    file.put(tuned(GATED))
    assert [mode & 0o666 for mode in modes] == [0o666]


def test_a_full_disk_loses_no_entry(file, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        file.put(tuned(GATED))
    assert [entry.problem for entry in file.entries()] == [PLAIN]
    assert not list(file.path.parent.glob(".*.draft"))


def test_a_kill_in_mid_write_loses_no_finished_entry(file):
    done = run_python(WRITER, check=False, FILE=file.path, N=1, DIE_AT=4)
    assert done.returncode == -signal.SIGKILL
    assert len(file.entries()) == 1 + 3
    file.put(tuned(GATED))
    assert len(file.entries()) == 1 + 3 + 1
    assert not list(file.path.parent.glob(".*.draft"))


def test_four_processes_write_one_file(file):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: run_python(WRITER, FILE=file.path, N=n), range(1, 5)))
    assert len(file.entries()) == 1 + 4 * 25


def test_threads_that_read_and_write_one_object_lose_nothing(file):
    def work(n):
        for m in range(1, 26):
            file.put(Entry(Problem.dense(m, n, 8)))
            assert all(file.get(PLAIN, HERE) for _ in range(20))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(1, 5)))
    finally:
        sys.setswitchinterval(interval)
    assert len(TuningFile(file.path).entries()) == 1 + 4 * 25


def many(count, **platform):
    """Entries that differ only in a stride, in alpha, or in a constant of their epilogue."""
    for place in range(1, count + 1):
        scaled = Node("mul", (PRODUCT, Node("constant", value=float(place))))
        changes = {"a": Strides(0, 24 + place, 1)}, {"alpha": 1.0 + place}
        problems = [*(dataclasses.replace(PLAIN, **each) for each in changes), fused(PLAIN, scaled)]
        yield tuned(problems[place % 3], **platform)


def test_an_entry_is_found_without_reading_those_of_equal_sizes(file, monkeypatch):
    read, entry_of = [], file_format.entry_of
    monkeypatch.setattr(file_format, "entry_of", lambda *x: read.append(1) or entry_of(*x))
    file.merge(many(300))
    file.merge(many(300))
    assert len(read) == 300 and len(file.entries()) == 301


def test_a_large_file_is_written_in_batches(file, monkeypatch):
    file.merge(many(400))
    writes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: writes.append(fd) or fsync(fd))
    for entry in many(30, chip="B"):
        file.put(entry)
    TuningFile(file.path).merge([tuned(GATED)])  # Another writer comes between.
    assert len(file.entries()) == 432
    file.flush()
    assert len(TuningFile(file.path).entries()) == 432 and len(writes) <= 4


@pytest.mark.parametrize("ending", ["", "time.sleep(3); os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_batch_is_written_at_exit_and_else_within_seconds(file, ending):
    file.merge(many(400))
    run_python(f"{WRITER}    import time; {ending}", check=False, FILE=file.path, N=1)
    assert len(file.entries()) == 401 + 25


def test_a_merge_past_the_size_limit_leaves_the_file_as_it_was(file, monkeypatch):
    monkeypatch.setattr(file_format, "MOST_BYTES", 4096)
    with pytest.raises(BadTuningFile, match="would be over"):
        file.merge(many(40))
    assert [entry.problem for entry in file.entries()] == [PLAIN]


@pytest.mark.parametrize("share", [None, 0, 0.5], ids=["removed", "emptied", "half"])
def test_a_server_keeps_its_winners_while_the_file_is_copied_over_and_writes_afterwards(
    file, share
):
    served = TuningFile(file.path, is_serving=True)
    served.reload(is_only_read=share is None)
    file.put(tuned(GATED))
    text = file.path.read_text()
    file.path.unlink()
    if share is not None:
        file.path.write_text(part := text[: int(share * len(text))])
    with pytest.warns(StaleEntryWarning, match="stay in use"):
        assert time_of(served, PLAIN) == 5.0
    served.put(tuned(PLAIN, chip="B"))
    with pytest.raises(BadTuningFile):
        served.flush()
    assert not file.path.exists() if share is None else file.path.read_text() == part
    file.path.write_text(text)
    served.flush()
    assert len(file.entries()) == 3 and served.get(GATED, HERE)


def test_a_file_that_is_copied_over_during_a_write_is_not_replaced(file, monkeypatch):
    copied, fsync = file.path.read_text().replace("Ascend910B1", "B"), os.fsync
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda fd: file.path.write_text(copied) and fsync(fd))
        file.put(tuned(GATED))
    file.flush()
    found = {(e.problem, e.valid_for["chip"]) for e in TuningFile(file.path).entries()}
    assert found == {(PLAIN, "B"), (GATED, "Ascend910B1")}


def test_a_pipe_is_neither_waited_for_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(BadTuningFile, match="device or a pipe"):
        TuningFile(pipe).require_writable()
    with pytest.raises(BadTuningFile, match="device or a pipe"):
        TuningFile(pipe, is_serving=True).put(tuned(PLAIN))
    assert stat.S_ISFIFO(pipe.stat().st_mode) and list(tmp_path.iterdir()) == [pipe]


def test_a_fusions_line_starts_with_a_summary_that_is_not_read():
    line = json.loads(file_format.line_of(Entry(GATED)))
    summary = {"op": "baddbmm", "m": 8, "n": 16, "k": 24, "epilogue": ["minimum", "mul"]}
    assert dict(list(line.items())[:5]) == summary
    assert file_format.problem_in(json.dumps(line | {"m": 1, "epilogue": []})) == GATED
