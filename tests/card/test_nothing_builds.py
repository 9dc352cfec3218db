"""Where bisheng builds nothing, a model still compiles, on ATen, with one warning."""

import warnings

import pytest
import torch
from compiling import compile_and_check, count_of, seeded

import torch_npu_inductor
from torch_npu_inductor.runtime import build_failures
from torch_npu_inductor.toolchain import building
from torch_npu_inductor.toolchain.bisheng import Bisheng

FAILS = 'echo "$@" >> "$0.calls"; echo "error: no backend for $1" >&2; exit 1'
SCRIPTS = {
    "no backend": f'[ "$1" = --version ] && echo "bisheng 15" && exit; {FAILS}',
    "--version` failed": FAILS,
}


def model(x, first, second, bias):
    hidden = torch.addmm(bias, x, first).relu()
    torch._dynamo.graph_break()
    return hidden @ second


def break_the_compiler(cause, tmp_path, monkeypatch):
    bisheng = tmp_path / "tools/ccec_compiler/bin/bisheng"
    bisheng.parent.mkdir(parents=True)
    bisheng.write_text(f"#!/bin/sh\n{SCRIPTS[cause]}\n")
    bisheng.chmod(0o755)
    torch.npu.init()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setattr(building, "current", Bisheng)
    monkeypatch.setattr(build_failures, "_causes", set())
    return bisheng


def compile_model():
    return compile_and_check(model, seeded(24, 40), seeded(40, 56), seeded(56, 8), seeded(56))


@pytest.fixture(autouse=True)
def enabled(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    torch_npu_inductor.enable(dynamic_m=())
    yield
    torch_npu_inductor.disable()


@pytest.mark.parametrize("mode", ["tune", "predict"])
@pytest.mark.parametrize("cause", SCRIPTS)
def test_a_model_compiles_on_aten_with_one_warning(cause, mode, tmp_path, monkeypatch):
    bisheng = break_the_compiler(cause, tmp_path, monkeypatch)
    torch_npu_inductor.enable(mode=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = compile_model()
    (message,) = [str(w.message) for w in caught if "torch_npu_inductor" in w.filename]
    assert message.startswith("Matmuls stay on ATen") and cause in message
    assert [(r.backend, cause in r.reason) for r in run.results] == [("aten", True)] * 2
    assert not count_of("catlass", run.launched)
    # One source serves many candidates and matmuls, and is tried once: plain, and each schedule.
    compiles = [line for line in (tmp_path / f"{bisheng}.calls").open() if "kernel.cpp" in line]
    assert len(compiles) <= 8


@pytest.mark.thorough
def test_winners_from_a_file_that_do_not_build_fall_back_unless_strict(tmp_path, monkeypatch):
    # So that the file is valid on both sides of the change of compiler.
    monkeypatch.setattr(torch_npu_inductor.toolchain, "runtime_version", lambda: "9.0")
    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json", max_candidates=1)
    compile_model().assert_ran_catlass(2)
    break_the_compiler("no backend", tmp_path, monkeypatch)

    torch_npu_inductor.enable(mode="replay")
    with pytest.warns(build_failures.KernelWarning, match="winners cannot be built"):
        run = compile_model()
    assert [(r.backend, "no backend" in r.reason) for r in run.results] == [("aten", True)] * 2
    assert not count_of("catlass", run.launched)

    torch_npu_inductor.enable(mode="strict")
    with pytest.raises(Exception, match="no backend"):
        compile_model()
