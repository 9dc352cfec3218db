import dataclasses
import itertools
import json

import numpy as np
import pytest

from catlass_templates import chip_named
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.simulator import fit_matmul_model
from torch_npu_inductor.simulator.clock import matmul_model
from torch_npu_inductor.simulator.clock.matmul_model import Matmul

CHIP = chip_named("Ascend910B3")
RATES = {"cube_efficiency": 0.7, "hbm_efficiency": 0.6, "core_gb_s": 140, "l2_gb_s": 130}
CARD = dataclasses.replace(
    matmul_model.built_in(CHIP), latency_ns=4000, most_fill_gb_s=CHIP.hbm_gb_s, **RATES
)
SHAPES = list(itertools.product([1, 64, 512, 4096], [256, 2048, 8192], [512, 4096, 12288]))


def write_table(path):
    lines = ["m,n,k,time_us,cache"]
    for matmul, cache in itertools.product(itertools.starmap(Matmul, SHAPES), ["flushed", "warm"]):
        missed = fit_matmul_model.missed_bytes(matmul, cache, CHIP)
        time_us = matmul_model.time_ns(matmul, missed, CHIP, CARD) / 1e3
        lines.append(f"{matmul.m},{matmul.n},{matmul.k},{time_us},{cache}")
    path.write_text("\n".join(lines))
    return path


def load_refit(path, monkeypatch):
    monkeypatch.setenv(matmul_model.REFIT_VARIABLE, str(path))
    return matmul_model.coefficients.__wrapped__(CHIP)


def test_a_refit_recovers_a_cards_rates_and_the_simulator_takes_it(tmp_path, monkeypatch, capsys):
    output = tmp_path / "fit.json"
    fit_matmul_model.main(write_table(tmp_path / "times.csv"), CHIP.name, output=output)
    refit = dataclasses.astuple(load_refit(output, monkeypatch))
    assert refit == pytest.approx(dataclasses.astuple(CARD), rel=0.02)
    assert "This fit, held-out rows: 32 rows, median error 0." in capsys.readouterr().out


def test_a_fit_of_another_formula_is_refused_with_the_command_that_makes_one(tmp_path, monkeypatch):
    (tmp_path / "fit.json").write_text(json.dumps({"l2_bytes_per_cycle": 90, "overlap": 3}))
    with pytest.raises(BadSetting, match=r"of this release.*fit_matmul_model"):
        load_refit(tmp_path / "fit.json", monkeypatch)


def test_held_out_rows_do_not_touch_the_fit(tmp_path):
    data = fit_matmul_model.read(write_table(tmp_path / "times.csv"), None, CHIP)
    spoiled = dataclasses.replace(data, time_ns=data.time_ns * (1 + data.held_out))
    assert fit_matmul_model.fit_model(spoiled, CHIP) == fit_matmul_model.fit_model(data, CHIP)


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace(",", "\t").upper().encode("utf-16"),
        lambda text: ("Times on our card\n\n" + text.replace("\n", "\r\n,,\r\n")).encode(),
        lambda text: text.replace("\n", "\n# a, b, c, d, e, f, g\n", 1).encode(),
        lambda text: text.replace("12288", '"12,288"').replace("4096,", "4096.0,").encode(),
        lambda text: text.replace("\n", "\nFloat16,").replace("m,", "DType,m,", 1).encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(retype, tmp_path):
    path = write_table(tmp_path / "times.csv")
    expected = dataclasses.astuple(fit_matmul_model.read(path, None, CHIP))
    path.write_bytes(retype(path.read_text()))
    np.testing.assert_equal(dataclasses.astuple(fit_matmul_model.read(path, None, CHIP)), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,time_us\n1,2,3,4\n", "has 1 such"),
        ("m,n,k,time_us\n" + "1,2,3,4\n" * 12 + "1,2,x,4\n", "line 14"),
        ("m,n,k,time_us\n" + "1,2,3,0\n" * 12, "line 2.*not positive"),
        ("m;n;k;time_us\n" + "1;2;3;1,234\n" * 12, "time_us is '1,234'"),
        ("m,n,k,time_us\n" + "1,2,3,4,5\n" * 12, "line 2 has more cells"),
        ("m,n,k\n" + "1,2,3\n" * 12, "needs m, n, k and time_us"),
        ("source,m,n,k,time_us\na,1,2,3,4\nb,1,2,3,4\n", "--source: a, b"),
    ],
)
def test_a_bad_table_is_refused(text, message, tmp_path):
    (tmp_path / "times.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        fit_matmul_model.main(tmp_path / "times.csv")


@pytest.mark.parametrize("change", [{"cube_efficiency": 1.1}, {"overlap": 0.5}, {"unknown": 1}])
def test_a_refit_that_could_beat_the_chip_is_refused(change, tmp_path, monkeypatch):
    (tmp_path / "fit.json").write_text(str(dataclasses.asdict(CARD) | change).replace("'", '"'))
    with pytest.raises(BadSetting, match="not a fitted model"):
        load_refit(tmp_path / "fit.json", monkeypatch)
