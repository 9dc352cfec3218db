import csv
import json
import os
import signal

import pytest
from compiling import run_python
from typer.testing import CliRunner

import catlass_templates
from catlass_templates import Problem
from torch_npu_inductor.cli import app
from torch_npu_inductor.cli.shapes import read_problems
from torch_npu_inductor.errors import Error
from torch_npu_inductor.tuning import tuner
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-endpoint=127.0.0.1:0"
TORCHRUN += ("--rdzv-backend=c10d", "--local-addr=127.0.0.1")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}


@pytest.fixture(autouse=True)
def no_cached_winners(monkeypatch):
    monkeypatch.setattr("torch_npu_inductor.tuning.switches.cache_folder", lambda: None)


@pytest.fixture
def shapes(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("m,n,k,layout\n40,48,64,NT\n33,130,70,TN\n40,48,64,NT\n70,20,300,\n")
    return path


def npu_inductor(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def tune(*arguments):
    return json.loads(npu_inductor("tune", *arguments, "--candidates=2", "--json").stdout)


def test_ctrl_c_keeps_finished_shapes_and_a_rerun_tunes_only_the_rest(shapes, tmp_path):
    output, measure = tmp_path / "tuned.json", tuner.measure

    def interrupted(choices, *rest):
        if choices.problem.m == 70:
            os.kill(os.getpid(), signal.SIGINT)
        return measure(choices, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuner, "measure", interrupted)
        stopped = npu_inductor("tune", shapes, "-o", output, "--candidates=2")
    assert stopped.exit_code == 130 and "run it again" in stopped.stderr
    sources = [result["source"] for result in tune(shapes, "-o", output)]
    assert sources == ["cached", "cached", "cached", "measured"]


@pytest.mark.simulator
def test_results_as_csv_and_as_a_picture(shapes, tmp_path):
    table, picture = tmp_path / "results.csv", tmp_path / "results.svg"
    results = tune(shapes, "--dtype=bf16", "--csv", table, "--picture", picture)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["kernel"], row["simulated"]) for row in rows] == [
        (result["kernel"], "True") for result in results
    ]
    assert read_problems(str(table)) == read_problems(str(shapes), "bf16")
    assert "simulated µs" in picture.read_text()


def test_an_output_never_overwrites_an_input(shapes):
    before = shapes.read_text()
    for option, message in ("--csv", "Name another file"), ("-o", "not a tuning file"):
        with pytest.raises(Error, match=message):
            npu_inductor("tune", shapes, option, shapes)
    assert shapes.read_text() == before


@pytest.mark.simulator
def test_exhaustive_measures_all_and_a_time_budget_stops_it():
    problem, chip = Problem.dense(64, 96, 600), catlass_templates.chip_named("Ascend910B1")
    fitting = len(catlass_templates.candidates(problem, chip).fitting)
    flags = "64x96x600", "--exhaustive", "--timing-only"
    (everything,), (hurried,) = tune(*flags), tune(*flags, "--time-budget=0.001")
    assert len(hurried["candidates"]) < len(everything["candidates"]) == 1 + fitting
    fastest = min(candidate["time_us"] for candidate in everything["candidates"])
    assert everything["time_us"] == pytest.approx(fastest, rel=0.005)


@pytest.mark.simulator
def test_explain_accounts_for_every_config():
    arguments = "explain", "64x96x600", "--layout=nt", "--candidates=2", "--timing-only"
    told = json.loads(npu_inductor(*arguments, "--json").stdout)
    chip = catlass_templates.chip_named("Ascend910B1")
    found = catlass_templates.candidates(Problem.dense(64, 96, 600, layout="NT"), chip)
    kernels = [each for each in told["candidates"] if each["kernel"] != "aten.mm"]
    assert len(kernels) == 2 and all(each["predicted_us"] and each["time_us"] for each in kernels)
    assert len(told["left_out"]) == len(found.fitting) + len(found.refused) - 2
    assert "ranked" in told["left_out"][0]["verdict"]
    text = npu_inductor(*arguments).stdout
    assert "the winner" in text and "simulated µs" in text


@pytest.mark.simulator
def test_merge_joins_files_and_leaves_them_alone(tmp_path):
    first, second, merged = (tmp_path / f"{name}.json" for name in "abc")
    tune("32x32x32", "-o", first)
    second.write_text(first.read_text().replace("Ascend910B1", "Ascend910B4"))
    tune("16x32x32", "-o", second)
    summary = json.loads(npu_inductor("merge", first, second, "-o", merged, "--json").stdout)
    assert summary == {"tuned": 3, "platforms": 2, "untuned": 0}
    assert len(TuningFile(first).entries()) == 1
    with pytest.raises(Error, match="There is no"):
        npu_inductor("merge", tmp_path / "missing.json", "-o", merged)


@pytest.mark.long
def test_two_ranks_write_what_one_process_does_and_outlive_a_dead_rank(shapes, tmp_path):
    alone, together = tmp_path / "alone.json", tmp_path / "together.json"
    expected = tune(shapes, "-o", alone)
    script = tmp_path / "mortal.py"
    script.write_text(
        "import os, signal\n"
        "from torch_npu_inductor import cli\n"
        "from torch_npu_inductor.tuning.store.tuning_file import TuningFile\n"
        "put = TuningFile.put\n"
        "if os.environ['RANK'] == '0':\n"
        "    TuningFile.put = lambda *args: (put(*args), os.kill(os.getpid(), signal.SIGKILL))\n"
        "cli.main()\n"
    )
    arguments = "tune", shapes, "-o", together, "--candidates=2", "--json"
    assert run_python(*TORCHRUN, script, *arguments, check=False, **LOOPBACK).returncode != 0
    finished = {entry.problem.m for entry in TuningFile(together).entries()}
    assert finished and len(finished) < 3

    done = run_python(*TORCHRUN, "-m", "torch_npu_inductor", *arguments, **LOOPBACK)
    results = json.loads(done.stdout)
    assert {result["m"] for result in results if result["source"] == "cached"} == finished
    assert [result["kernel"] for result in results] == [result["kernel"] for result in expected]
    assert together.read_text() == alone.read_text()


@pytest.mark.long
@pytest.mark.simulator
def test_ranks_that_compile_one_graph_share_the_tuning_and_agree(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import json, os, pathlib, torch, torch_npu_inductor\n"
        "from compiling import compile_and_check, seeded\n"
        "from torch_npu_inductor.simulator import control\n"
        "from torch_npu_inductor.inductor import site\n"
        "torch.distributed.init_process_group('gloo')\n"
        "rank = torch.distributed.get_rank()\n"
        "upcoming = site.upcoming_problems\n"
        "site.upcoming_problems = lambda: torch.distributed.barrier() or upcoming()\n"
        "torch_npu_inductor.enable(share_tuning=True, max_candidates=3)\n"
        "chain = lambda x, w: tuple(x[:m] @ w for m in (40, 50, 60, 70))\n"
        "with control.faults(jitter=0.002, seed=rank):\n"
        "    run = compile_and_check(chain, seeded(70, 64), seeded(64, 48), device=f'npu:{rank}')\n"
        "run.assert_ran_catlass(matmuls=4)\n"
        "found = [(r.kernel, r.time_us, r.source) for r in run.results]\n"
        "pathlib.Path(__file__).with_name(f'{rank}.json').write_text(json.dumps(found))\n"
        "torch.distributed.barrier()\n"
    )
    run_python(*TORCHRUN, script, **LOOPBACK)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for ours, theirs in zip(first, second, strict=True):
        assert ours[:2] == theirs[:2]
        assert {ours[2], theirs[2]} == {"measured", "cached"}
    assert {result[2] for result in first} == {"measured", "cached"}
