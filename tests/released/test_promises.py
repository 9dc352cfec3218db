"""What users had with the first release still works: its names, its templates and its files."""

import dataclasses
import importlib
import inspect
import json
import shutil
import warnings
from pathlib import Path

import pytest
import released_program
import torch
from compiling import assert_matches, compile_and_check, launches, seeded

import catlass_templates
import torch_npu_inductor
from torch_npu_inductor.cli import app
from torch_npu_inductor.cli.workbench import load_template
from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = {
    "catlass_templates": """Architecture Candidates Chip DType KernelConfig KernelSource
        MatmulConfig Problem Strides Template candidates chip_named fingerprint register templates
        unregister""",
    "catlass_templates.chips": "CHIPS Chip chip_named",
    "catlass_templates.epilogue_tree": "PRODUCT Node",
    "catlass_templates.problem": "DType Extra FLOAT_DTYPES Problem Strides",
    "catlass_templates.starter": "SOURCE TEMPLATE Tile",
    "torch_npu_inductor": """Candidate Error NPUDeviceBenchmarkMixin Settings TuningResult device
        disable enable report""",
    "torch_npu_inductor.cli": "main",
    "torch_npu_inductor.cli.tables": "print_results progress",
    "torch_npu_inductor.device": """DeviceManager DeviceMismatch MaskWarning NoDevice common_device
        parse_visible_devices""",
    "torch_npu_inductor.simulator.ascendc": "simulate",
    "torch_npu_inductor.simulator.control": "counters faults timing_only",
    "torch_npu_inductor.simulator.fit_matmul_model": "main",
    "torch_npu_inductor.toolchain": """Kernel KernelRefused LaunchError build build_all
        catlass_include compiler identity prepare_to_load runtime_version""",
}
PARAMETERS = {
    "catlass_templates.KernelSource": "name text cores include_dirs parameters",
    "catlass_templates.MatmulConfig": """m n k l0_k stages group along splits stream a_slots b_slots
        matrices repack stagger""",
    "catlass_templates.Problem": """op m n k dtype a b out batch bias alpha beta allow_hf32 epilogue
        extras out_dtype bias_dtype grouped_along lists_sizes""",
    "torch_npu_inductor.Candidate": "kernel backend time_us launches rejected predicted_us",
    "torch_npu_inductor.Settings": """max_candidates time_budget_s exhaustive warm_l2 fuse_epilogues
        dynamic_m mode tuning_file share_tuning""",
    "torch_npu_inductor.TuningResult": """op m n k batch dtype backend kernel simulated time_us
        epilogue source reason candidates ranges""",
    "torch_npu_inductor.toolchain.Kernel": "source chip library",
}
FLAGS = {
    "tune": """--output -o --dtype --chip --candidates --time-budget --exhaustive --timing-only
        --template --csv --picture --json""",
    "explain": """--op --batch --dtype --layout --chip --candidates --exhaustive --timing-only
        --template --all --json""",
    "merge": "--output -o --json",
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


@pytest.mark.parametrize("name", PARAMETERS)
def test_constructors_take_their_old_arguments_in_order_and_need_no_new_one(name):
    module, _, attribute = name.rpartition(".")
    parameters = inspect.signature(getattr(importlib.import_module(module), attribute)).parameters
    old = PARAMETERS[name].split()
    assert list(parameters)[: len(old)] == old
    assert all(new.default is not new.empty for new in list(parameters.values())[len(old) :])


@pytest.mark.parametrize("command", FLAGS)
def test_every_command_keeps_its_flags(command):
    import typer

    parameters = typer.main.get_command(app).commands[command].params
    assert set(FLAGS[command].split()) <= {flag for each in parameters for flag in each.opts}


def test_extras_that_name_no_role_mean_what_their_place_did():
    from catlass_templates.families.quant_grouped import GROUPED_MATMUL, dense_problem
    from catlass_templates.problem import Extra

    problem = dense_problem(GROUPED_MATMUL, 64, 32, 32, catlass_templates.DType.INT8, groups=2)
    anonymous = tuple(Extra(extra.dtype, extra.strides) for extra in problem.extras)
    assert dataclasses.replace(problem, extras=anonymous) == problem


def test_a_template_as_new_wrote_it(request):
    catlass_templates.register(load_template(FIXTURES / "my_matmul"), exclusive=True)
    request.addfinalizer(lambda: catlass_templates.unregister("my_matmul"))
    torch_npu_inductor.enable()
    run = compile_and_check(torch.mm, seeded(150, 72), seeded(72, 136))
    run.assert_ran_catlass()
    assert run.results[0].kernel == "my_matmul_128x128x128"


@pytest.mark.simulator
def test_its_tuning_file_runs_strictly_with_the_same_kernels_and_no_measuring(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(Stopwatch, "sample", lambda *_: pytest.fail("it was measured"))
    path = shutil.copy(FIXTURES / "format_1.json", tmp_path)
    expected = json.loads((FIXTURES / "format_1_kernels.json").read_text())
    torch_npu_inductor.enable(mode="strict", tuning_file=path, dynamic_m=[64, 512])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, function, inputs, dynamic in released_program.calls():
            before = launches()
            out, results = released_program.run(function, inputs, dynamic)
            launched = launches() - before
            assert released_program.kernels(results) == expected.pop(name)
            assert {result.source for result in results} == {"cached"}
            for kernel in {result.kernel for result in results if result.backend == "catlass"}:
                assert launched[kernel] >= 1
            eager = function(*(x.to("npu") for x in inputs))
            assert_matches(out, torch.utils._pytree.tree_map(torch.Tensor.cpu, eager))
    assert not expected
    (warning,) = [str(w.message) for w in caught if "torch_npu_inductor" in w.filename]
    assert "verified again" in warning and "npu-inductor refresh" in warning
    assert Path(path).read_bytes() == (FIXTURES / "format_1.json").read_bytes()
