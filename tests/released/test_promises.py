"""What users had with each release still works: the manual's names, templates and files."""

import importlib
import inspect
import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import released_program
import released_program_2
import torch
from compiling import assert_matches, compile_and_check, launches, run_python, seeded

import catlass_templates
import torch_npu_inductor
from torch_npu_inductor.cli import app
from torch_npu_inductor.cli.authoring.workbench import load_template
from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = {
    "catlass_templates": """Architecture Candidates Chip DType KernelConfig KernelSource
        MatmulConfig Problem Strides Template candidates chip_named fingerprint register templates
        unregister""",
    "catlass_templates.epilogue_tree": "PRODUCT Node",
    "torch_npu_inductor": """Candidate Comparison Error NPUDeviceBenchmarkMixin Settings
        TuningResult compare device disable enable load_kernel report""",
    "torch_npu_inductor.cli": "main",
    "torch_npu_inductor.cli.tables": "print_results progress",
    "torch_npu_inductor.device": "DeviceManager parse_visible_devices",
    "torch_npu_inductor.simulator.ascendc": "simulate",
    "torch_npu_inductor.simulator.control": "counters faults timing_only",
    "torch_npu_inductor.toolchain": "Kernel",
}
# In the order in which the manual passes them.
PARAMETERS = {
    "catlass_templates.KernelSource": "name text",
    "torch_npu_inductor.load_kernel": "path name cores",
    "torch_npu_inductor.toolchain.Kernel": "source chip",
}
FIELDS = {
    "catlass_templates.KernelSource": "cores include_dirs parameters",
    "catlass_templates.Problem": "op m n k dtype a b out batch bias alpha beta epilogue",
    "torch_npu_inductor.Candidate": "kernel backend time_us launches rejected predicted_us unfused",
    "torch_npu_inductor.Settings": """max_candidates time_budget_s exhaustive warm_l2 fuse_epilogues
        dynamic_m mode tuning_file share_tuning verbose eager""",
    "torch_npu_inductor.TuningResult": """op m n k batch dtype backend kernel simulated time_us
        epilogue source reason candidates ranges weights""",
}
FLAGS = {
    "tune": """--output -o --dtype --chip --candidates --time-budget --exhaustive --timing-only
        --template --csv --picture --json""",
    "explain": """--op --batch --dtype --layout --chip --candidates --exhaustive --timing-only
        --template --all --json""",
    "merge": "--output -o --json",
    "refresh": "--prune --template",
    "check": "--chip --json",
    "trace": "--chip --json",
    "selftest": "--chip --json",
    "doctor": "--json",
    "new": "",
}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    torch_npu_inductor.disable()


@pytest.mark.simulator
@pytest.mark.parametrize("module", NAMES)
def test_every_documented_name_is_where_it_was(module):
    imported = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []


def parameters_of(name):
    module, _, attribute = name.rpartition(".")
    return inspect.signature(getattr(importlib.import_module(module), attribute)).parameters


@pytest.mark.parametrize("name", PARAMETERS)
def test_calls_take_their_old_arguments_in_order_and_need_no_new_one(name):
    parameters, old = parameters_of(name), PARAMETERS[name].split()
    assert list(parameters)[: len(old)] == old
    assert all(new.default is not new.empty for new in list(parameters.values())[len(old) :])


@pytest.mark.parametrize("name", FIELDS)
def test_records_keep_their_fields(name):
    assert set(FIELDS[name].split()) <= parameters_of(name).keys()


def test_only_what_the_manual_names_is_pinned():
    manual = " ".join(page.read_text() for page in (FIXTURES.parents[2] / "docs").rglob("*.md"))
    pinned = " ".join([*NAMES.values(), *PARAMETERS.values(), *FIELDS.values()]).split()
    assert set(pinned) - set(re.findall(r"\w+", manual)) == set()


@pytest.mark.parametrize("command", FLAGS)
def test_every_command_keeps_its_flags(command):
    import typer

    parameters = typer.main.get_command(app).commands[command].params
    assert set(FLAGS[command].split()) <= {flag for each in parameters for flag in each.opts}


@pytest.mark.thorough
def test_a_template_as_new_wrote_it(request):
    catlass_templates.register(load_template(FIXTURES / "my_matmul"), exclusive=True)
    request.addfinalizer(lambda: catlass_templates.unregister("my_matmul"))
    torch_npu_inductor.enable()
    run = compile_and_check(torch.mm, seeded(150, 72), seeded(72, 136))
    run.assert_ran_catlass()
    assert run.results[0].kernel == "my_matmul_128x128x128"


def on_cpu(outputs):
    return torch.utils._pytree.tree_map(torch.Tensor.cpu, outputs)


def assert_runs_strictly(path, calls, eager_calls, expected):
    """With the kernels that the release itself ran, and with no measuring."""
    before_text = Path(path).read_bytes()
    torch_npu_inductor.enable(mode="strict", tuning_file=path, dynamic_m=[64, 512])

    def check(name, run, *call):
        before = launches()
        out, results = run(*call)
        launched = launches() - before
        assert released_program.kernels(results) == expected.pop(name)
        assert {result.source for result in results} == {"cached"}
        for kernel in {result.kernel for result in results if result.backend == "catlass"}:
            assert launched[kernel] >= 1
        return out

    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        patch.setattr(Stopwatch, "sample", lambda *_: pytest.fail("it was measured"))
        for name, function, inputs, dynamic in calls:
            out = check(name, released_program.run, function, inputs, dynamic)
            assert_matches(out, on_cpu(function(*(x.to("npu") for x in inputs))))
        for name, function, inputs, reference in eager_calls:
            wanted = on_cpu(reference(*(x.to("npu") for x in inputs)))
            torch_npu_inductor.enable(eager=True)
            assert_matches(check(name, released_program_2.run_eagerly, function, inputs), wanted)
            torch_npu_inductor.enable(eager=False)
    assert not expected
    (warning,) = [str(w.message) for w in caught if "torch_npu_inductor" in w.filename]
    assert "verified again" in warning and "npu-inductor refresh" in warning
    assert Path(path).read_bytes() == before_text


@pytest.mark.simulator
@pytest.mark.thorough
def test_the_second_releases_file_runs_strictly(tmp_path):
    expected = json.loads((FIXTURES / "format_2_kernels.json").read_text())
    calls = released_program_2.compiled_calls(), released_program_2.eager_calls()
    path = shutil.copy(FIXTURES / "format_2.json", tmp_path)
    assert_runs_strictly(path, *calls, expected[torch.npu.get_device_name()])


@pytest.mark.simulator
def test_the_first_releases_file_runs_strictly(tmp_path):
    expected = json.loads((FIXTURES / "format_1_kernels.json").read_text())
    path = shutil.copy(FIXTURES / "format_1.json", tmp_path)
    assert_runs_strictly(path, released_program.calls(), (), expected)
    torch_npu_inductor.enable(eager=True)  # That release had no eager mode, and no `_int_mm`.
    x, ints = seeded(8, 8).npu(), torch.ones(32, 32, dtype=torch.int8).npu()
    assert_matches(x @ x, x.cpu() @ x.cpu())
    assert torch.compile(torch._int_mm, mode="max-autotune-no-cudagraphs")(ints, ints).eq(32).all()
    with pytest.raises(Exception, match="No winner for float16 mm 8x8x8"):
        torch.compile(torch.mm, mode="max-autotune-no-cudagraphs")(x, x)


def test_the_second_release_changed_nothing_when_it_rewrote_that_file():
    first, second = (TuningFile(FIXTURES / f"{x}.json") for x in ("format_1", "format_2_from_1"))
    assert first.whole() == second.whole()


@pytest.mark.long
@pytest.mark.simulator
def test_the_second_releases_file_runs_strictly_on_ascend_950():
    test = f"{__file__}::test_the_second_releases_file_runs_strictly"
    run_python("-m", "pytest", "-q", test, NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599")
