"""What a tuning file is worth once versions have changed."""

import dataclasses
import json
import warnings

import msgspec
import pytest
import torch
from compiling import compile_and_check, count_of, launches, seeded
from typer.testing import CliRunner

import torch_npu_inductor
from catlass_templates import MatmulConfig
from catlass_templates.gemm.template import MatmulTemplate
from torch_npu_inductor.cli import app
from torch_npu_inductor.toolchain import headers
from torch_npu_inductor.tuning import identity
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements, Policy, select
from torch_npu_inductor.tuning.store import Entry
from torch_npu_inductor.tuning.store.tuning_file import StaleEntryWarning, TuningFile


def run_two():
    return compile_and_check(lambda a, b: (a @ b, a[:9] @ b), seeded(31, 32), seeded(32, 40))


@pytest.fixture
def path(tmp_path):
    """A file with the winners of `run_two`, and strict mode."""
    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    run_two()
    torch_npu_inductor.enable(mode="strict")
    return tmp_path / "tuning.json"


def winners(path):
    entries = sorted(TuningFile(path).entries(), key=lambda entry: -entry.problem.m)
    return [select(entry.measurements, Policy(frozenset(["catlass"]))) for entry in entries]


def upgrade_torch(monkeypatch, version):
    monkeypatch.setattr(identity, "_libraries", lambda: {"torch": version, "torch_npu": "2.13.0"})


def edit_a_header(monkeypatch, note):
    source = MatmulConfig.source

    def edited(*arguments):
        made = source(*arguments)
        return dataclasses.replace(made, text=f"{made.text}// {note}\n")

    monkeypatch.setattr(MatmulConfig, "source", edited)
    monkeypatch.setattr(headers, "digest", lambda: note)


@pytest.mark.parametrize("mode", ["strict", "replay", "tune"])
@pytest.mark.parametrize("change, to", [(upgrade_torch, "2.13.1"), (edit_a_header, "edited")])
def test_winners_are_verified_once_and_used_with_one_warning(path, monkeypatch, change, to, mode):
    text = path.read_text()
    change(monkeypatch, to)
    monkeypatch.setattr(identity, "_package_digest", lambda: mode)
    monkeypatch.setattr(
        "torch_npu_inductor.tuning.switches.cache_folder", lambda: path.parent / "c"
    )
    torch_npu_inductor.enable(mode=mode)
    for verifying in 1, 0:
        before = launches()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with torch._inductor.config.patch(fx_graph_cache=False):
                run = run_two()
        run.assert_ran_catlass(2)
        assert [(r.kernel, r.source) for r in run.results] == [(k, "cached") for k in winners(path)]
        assert count_of("catlass", launches() - before) == 2 * (2 + verifying)
        stale = [str(each.message) for each in caught if each.category is StaleEntryWarning]
        assert len(stale) == verifying and all(f"not {to}" in message for message in stale)
    assert path.read_text() == text


def test_a_winner_is_made_from_its_fields_when_the_search_no_longer_offers_it(path, monkeypatch):
    other = MatmulConfig(64, 64, 64, 64)
    monkeypatch.setattr(MatmulTemplate, "configs", lambda *_: [other])
    run = run_two()
    run.assert_ran_catlass(2)
    assert [result.kernel for result in run.results] == winners(path) != [other.name] * 2


def test_a_retired_config_gives_way_to_its_successor(path, monkeypatch):
    successor = MatmulConfig(64, 64, 64, 64)
    upgrade_torch(monkeypatch, "2.13.4")
    monkeypatch.setattr(MatmulTemplate, "config_from", lambda *_: successor)
    with pytest.warns(StaleEntryWarning):
        run = run_two()
    run.assert_ran_catlass(2)
    assert {result.kernel for result in run.results} == {successor.name}


def test_a_winner_that_no_longer_verifies_or_fits_is_a_missing_entry(path, monkeypatch):
    upgrade_torch(monkeypatch, "2.13.2")
    with monkeypatch.context() as patch, pytest.warns(StaleEntryWarning):
        patch.setattr("torch_npu_inductor.ops.reference.Reference.fault", lambda _: "off")
        with pytest.raises(Exception, match=r"NotTuned.*no longer passes: wrong result: off"):
            run_two()
    path.write_text(path.read_text().replace('"config": {', '"config": {"splits": 99, '))
    torch_npu_inductor.enable(mode="replay")
    with pytest.warns(StaleEntryWarning, match="is not on offer"):
        assert [result.source for result in run_two().results] == ["untuned"] * 2


def test_refresh_times_doubtful_entries_again_and_prunes_only_what_it_replaces(path, monkeypatch):
    def refresh(*flags):
        arguments = ["refresh", str(path), "--candidates=1", "--json", *flags]
        told = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
        return [r["source"] for r in told["results"]], told["pruned"], told["doubtful"]

    file = TuningFile(path)
    elsewhere = {"chip": "Ascend310", "device": "card"}
    file.merge([dataclasses.replace(file.entries()[0], valid_for=elsewhere)])
    assert refresh("--prune") == ([], 0, 0)
    upgrade_torch(monkeypatch, "2.13.3")
    assert refresh() == (["measured"] * 2, 0, 0)
    assert len(file.entries()) == 5
    assert refresh("--prune") == ([], 2, 0)
    assert sorted(e.valid_for.get("torch", "") for e in file.entries()) == ["", "2.13.3", "2.13.3"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", StaleEntryWarning)
        run_two().assert_ran_catlass(2)


def test_refresh_shows_the_old_time_and_keeps_what_it_cannot_race(path, monkeypatch):
    file = TuningFile(path)
    usual, other = file.entries()
    file.remove([other])

    def won_by(m, name, fields, op="mm"):
        problem = dataclasses.replace(usual.problem, m=m, op=op)
        return Entry(problem, usual.valid_for, Measurements(name, {name: 0.5}, {}, {name: fields}))

    kept = [
        won_by(1, "triton_sum", ChoiceFields("triton")),
        won_by(2, "mine_16", ChoiceFields("catlass", "mine", {"name": "mine_16"})),
        won_by(3, "aten.mm", ChoiceFields("aten"), op="a_later_mm"),
    ]
    old = usual.measurements
    sped_up = msgspec.structs.replace(old, times_us={**old.times_us, old.kernel: 0.7})
    file.merge([*kept, dataclasses.replace(usual, measurements=sped_up)])
    upgrade_torch(monkeypatch, "2.13.5")
    arguments = ["refresh", str(path), "--candidates=1", "--prune"]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "before" in done.stdout and " 0.7 " in done.stdout and "3 still doubtful" in done.stdout
    assert done.stderr.count("stays as it is") == 3 and "--template" in done.stderr
    (renewed,) = (entry for entry in file.entries() if entry not in kept)
    assert len(file.entries()) == 4 and renewed.valid_for["torch"] == "2.13.5"


def test_strict_mode_runs_a_graph_as_it_was_written_where_only_its_matmuls_are_tuned(path):
    torch_npu_inductor.enable(dynamic_m=[64])
    inputs = seeded(31, 32), seeded(32, 40), seeded(32, 40, seed=1)
    run = compile_and_check(lambda a, b, c: (a @ b).relu() * (a @ c), *inputs)
    run.assert_ran_catlass(2)
    assert [(result.kernel, result.fused) for result in run.results] == [(winners(path)[0], "")] * 2
    (result,) = compile_and_check(torch.mm, *inputs[:2], dynamic=True).results
    assert [(each.m, each.backend) for each in result.ranges] == [(31, "catlass"), (64, "aten")]
