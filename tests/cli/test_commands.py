import json

import pytest
from compiling import run_python

from torch_npu_inductor import TuningResult, __version__, installation
from torch_npu_inductor.cli.health.doctor import findings


def npu_inductor(*arguments, **options):
    return run_python("-m", "torch_npu_inductor", *arguments, **options)


def doctor(**environment):
    done = npu_inductor("doctor", "--json", check=False, **environment)
    return done.returncode, {check["name"]: check for check in json.loads(done.stdout)}


@pytest.mark.simulator
@pytest.mark.thorough
def test_doctor_passes_a_sound_installation_and_warns_of_a_doubtful_mask():
    status, checks = doctor(ASCEND_RT_VISIBLE_DEVICES="0-1")
    assert status == 0
    mask = checks.pop("mask")
    assert mask["status"] == "warning" and "stops reading at '-1'" in mask["detail"]
    assert {check["status"] for check in checks.values()} == {"ok"}
    assert {"torch", "torch-npu", "chip", "compiler", "headers", "patches"} <= checks.keys()
    assert "simulator" in checks["device"]["detail"]


@pytest.mark.simulator
@pytest.mark.parametrize(
    "environment, name, fix",
    [
        ({"ASCEND_HOME_PATH": "/no/such/cann"}, "device", "set_env.sh"),
        ({"NPU_INDUCTOR_SIMULATOR": "maybe"}, "device", "auto, on or off"),
        ({"TORCHINDUCTOR_NPU_CATLASS_DIR": "/no/such"}, "headers", "TORCHINDUCTOR_NPU_CATLASS_DIR"),
    ],
)
@pytest.mark.thorough
def test_doctor_names_the_fix(environment, name, fix):
    status, checks = doctor(**environment)
    assert (status, checks[name]["status"]) == (1, "error")
    assert fix in checks[name]["detail"]


@pytest.mark.simulator
@pytest.mark.long
@pytest.mark.parametrize("is_broken", [False, True])
def test_on_an_untested_release_doctor_tries_eager_mode(monkeypatch, is_broken):
    real = installation.installed_version
    newer = {"torch": "2.99.0+cpu", "torch-npu": "2.99.0"}
    monkeypatch.setattr(installation, "installed_version", lambda x: newer.get(x) or real(x))
    if is_broken:
        monkeypatch.setenv("NPU_INDUCTOR_SIM_FAULTS", '{"error": "catlass"}')
    *_, eager, compiled = findings()
    assert (eager.name, eager.status) == ("eager mode", "error" if is_broken else "ok")
    assert "2.99 is not tested" in eager.detail
    assert (compiled.name, compiled.status) == ("torch.compile", "warning")


@pytest.mark.simulator
@pytest.mark.long
def test_timing_only_gives_the_computed_times_and_stores_nothing(tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text(
        "m,n,k,op,batch,dtype,layout\n97,130,260,addmm,,,NT\n33,17,65,bmm,3,bf16,TN\n"
    )

    def tune(*flags):
        done = npu_inductor(
            *("tune", shapes, "--json", "--chip", "ascend950pr_9589", "--candidates", 2, *flags),
            TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CATLASS",
        )
        assert "simulated Ascend950PR_9589" in done.stderr
        return [TuningResult.from_dict(fields) for fields in json.loads(done.stdout)]

    timed, computed = tune("--timing-only"), tune()
    assert [(r.op, r.m, r.batch, r.dtype, r.backend, r.source) for r in computed] == [
        ("addmm", 97, 1, "float16", "catlass", "measured"),
        ("bmm", 33, 3, "bfloat16", "catlass", "measured"),
    ]
    assert [r.kernel for r in timed] == [r.kernel for r in computed]
    assert [r.time_us for r in timed] == pytest.approx([r.time_us for r in computed], rel=0.01)


@pytest.mark.simulator
def test_the_table_labels_its_times_and_is_not_folded_in_a_coloured_log():
    table = npu_inductor("tune", "64x48x32", "--candidates", 1, FORCE_COLOR=1).stdout
    assert "64×48×32" in table
    assert table.count("simulated µs") == 2


@pytest.mark.simulator
@pytest.mark.parametrize(
    "arguments, environment, message",
    [
        (["64x48"], {}, "MxNxK"),
        (["8x8x8", "--chip", "Ascend910B9"], {}, "nearest names are Ascend910B"),
        (["8x8x8", "--timing-only"], {"NPU_INDUCTOR_SIMULATOR": "off"}, "needs the simulator"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(arguments, environment, message):
    done = npu_inductor("tune", *arguments, check=False, **environment)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_the_version_and_a_bad_cell_do_not_wait_for_torch():
    for arguments, said in (
        (["--version"], f"npu-inductor {__version__}"),
        (["tune", "8xbx8"], "'b'"),
    ):
        done = run_python("-Ximporttime", "-m", "torch_npu_inductor", *arguments, check=False)
        assert said in done.stdout + done.stderr
        assert " typer\n" in done.stderr
        assert " torch\n" not in done.stderr


def test_a_command_without_torch_says_how_to_install_it():
    done = run_python(
        """
        import sys
        from torch_npu_inductor import cli, installation
        sys.modules["torch"] = sys.modules["torch_npu"] = None
        installation.installed_version = lambda name: None
        sys.argv[1:] = "tune", "8x8x8"
        cli.main()""",
        check=False,
    )
    assert done.returncode == 2 and "pip install torch==2.13.0+cpu" in done.stderr
