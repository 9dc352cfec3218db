import json
import os
import re
import sys
from pathlib import Path

import pytest
from compiling import run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import _torch_npu_inductor_hook as hook
from torch_npu_inductor.device.masks import read_mask

NOTICE = "is a simulated"
PTH = Path(hook.__file__).with_name("torch_npu_inductor.pth")


def fresh_python(script, **options):
    """Starts as an installed package does, in a job that has not yet used the device."""
    start = "import os; os.environ.pop('_NPU_INDUCTOR_SIM_ANNOUNCED', None)\n" + PTH.read_text()
    return run_python(start + script, **options)


@pytest.mark.parametrize("first", ["torch", "torch_npu", "torch_npu_inductor"])
@pytest.mark.thorough
def test_imports_work_in_any_order_and_leave_the_device_to_a_fork(first):
    done = fresh_python(f"""
import {first}, torch, torch_npu, torch_npu_inductor
assert not torch.npu.is_initialized()
if os.fork() == 0:
    os._exit(int((torch.ones(3, device="npu") * 2).sum().item()))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 6
""")
    assert done.stdout == ""
    assert done.stderr.count(NOTICE) == 1


@pytest.mark.thorough
def test_torch_npus_release_thread_is_left_sleeping():
    done = fresh_python("""
import pathlib, re, time, torch
(torch.ones(3, device="npu") * 2).cpu()
time.sleep(0.1)
threads = [each / "status" for each in pathlib.Path("/proc/self/task").iterdir()]
(status,) = [each for each in threads if "release_thread" in each.read_text()]
def wakings():
    return int(re.search(r"\\nvoluntary_ctxt_switches:\\s*(\\d+)", status.read_text())[1])
start, before = time.monotonic(), wakings()
time.sleep(0.2)
print((wakings() - before) / (time.monotonic() - start))
""")
    assert float(done.stdout) < 4000  # A second. Left alone, it wakes some 11,000 times.


def test_the_hook_imports_nothing_until_torch_npu_is_imported():
    script = f"import os, sys; before = set(sys.modules)\n{PTH.read_text()}"
    script += "print(*set(sys.modules) - before)"
    assert run_python("-S", "-c", script).stdout.split() == [hook.__name__]


@pytest.mark.thorough
def test_variables_choose_the_chip_and_reach_a_quiet_child():
    done = fresh_python(
        """
import subprocess, sys, torch
from torch_npu_inductor.simulator import control
properties = torch.npu.get_device_properties(1)
print(torch.npu.device_count(), properties.name, properties.cube_core_num, properties.L2_cache_size)
q = torch.linspace(-1, 1, 512).view(1, 2, 16, 16)
def attend(q):
    torch.nn.functional.scaled_dot_product_attention(q.requires_grad_(), q, q).square().sum().backward()
    return q.grad.cpu()
torch.testing.assert_close(attend(q.npu().to("npu:1")), attend(q))
with control.faults(crash="aten::neg"):
    child = "import torch_npu_inductor, torch; (-torch.ones(1, device='npu')).cpu()"
    print(subprocess.run([sys.executable, "-c", child]).returncode)
""",  # noqa: E501
        NPU_INDUCTOR_SIM_CHIP="ascend950pr_9589",
        NPU_INDUCTOR_SIM_DEVICES=8,
        ASCEND_RT_VISIBLE_DEVICES="1,3,8",
    )
    assert done.stdout.split() == ["2", "Ascend950PR_9589", "32", str(128 << 20), "-11"]
    assert done.stderr.count(NOTICE) == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NPU_INDUCTOR_SIM_CHIP": "Ascend910B9"}, "NPU_INDUCTOR_SIM_CHIP.*nearest names"),
        ({"NPU_INDUCTOR_SIM_DEVICES": "0"}, "NPU_INDUCTOR_SIM_DEVICES.*from 1 to"),
        ({"NPU_INDUCTOR_SIM_DEVICES": "two"}, "NPU_INDUCTOR_SIM_DEVICES.*from 1 to"),
        ({"NPU_INDUCTOR_SIMULATOR": "off"}, "Install the CANN toolkit"),
        ({"ASCEND_HOME_PATH": os.curdir}, "no Ascend driver.*NPU_INDUCTOR_SIMULATOR=on"),
    ],
)
def test_a_bad_set_up_is_an_error_that_names_the_fix(variables, message):
    script = "from torch_npu_inductor import bootstrap; bootstrap.before_torch_npu()"
    done = run_python(script, check=False, **variables)
    assert re.search(message, done.stderr.splitlines()[-1])


@pytest.mark.parametrize("gpu", ["cuda", "hip"])
def test_a_gpu_build_of_torch_is_an_error_before_it_can_abort(gpu, tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / f"torch/lib/libc10_{gpu}.so").touch()
    (tmp_path / "torch/__init__.py").write_text("""
from torch_npu_inductor import bootstrap
try:
    bootstrap.before_torch_npu()
except Exception as error:
    raise RuntimeError("Failed to load the backend extension: torch_npu") from error
""")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    for command in ["doctor"], ["tune", "8x8x8"]:
        done = run_python("-m", "torch_npu_inductor", *command, check=False, PYTHONPATH=path)
        said = " ".join((done.stdout + done.stderr).split())
        assert done.returncode in (1, 2) and "Traceback" not in said
        assert "needs the CPU build of torch" in said and "set_env.sh" not in said


def test_with_cann_present_nothing_of_the_simulator_loads():
    done = run_python(
        """
        import sys
        from torch_npu_inductor import installation
        from torch_npu_inductor import bootstrap
        installation.cann_runtime_loads = lambda: True
        bootstrap.before_torch_npu()
        bootstrap.after_torch_npu()
        print("libascendcl" in open("/proc/self/maps").read(), "torch" in sys.modules)
        """
    )
    assert done.stdout.split() == ["False", "False"]


def test_after_import_runs_once_the_module_is_complete(tmp_path, monkeypatch):
    (tmp_path / "watched_module.py").write_text("finished = True")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    hook.after_import("watched_module", lambda: seen.append(sys.modules["watched_module"].finished))
    assert seen == []
    module = __import__("watched_module")
    hook.after_import("watched_module", lambda: seen.append("at once"))
    del sys.modules["watched_module"]
    __import__("watched_module")
    assert seen == [True, "at once"]
    assert type(module.__loader__).__name__ == "SourceFileLoader"


def visible_counts(masks):
    """What the runtime, alone in a new process, shows of 8 devices under each mask."""
    script = """
import ctypes, json, os, sys
from torch_npu_inductor.simulator import runtime
library = runtime.load()
for mask in json.loads(sys.argv[1]):
    if os.fork() == 0:
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = mask
        count = ctypes.c_uint32()
        library.aclrtGetDeviceCount(ctypes.byref(count))
        os._exit(count.value)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    done = run_python("-c", script, json.dumps(masks), NPU_INDUCTOR_SIM_DEVICES=8)
    return list(map(int, done.stdout.split()))


def test_the_runtime_obeys_canns_mask_rules():
    expected = {
        "": 0,
        "1,3,8": 2,
        "0-3": 1,
        "1,": 1,
        "2x,3": 1,
        "3,1": 0,
        "1,1": 0,
        " 1": 0,
        "1,,2": 1,
        "0,1,2,3,4,5,6,7,7": 8,
        "9" * 30: 0,
        "0" * 127 + "1,2": 1,
    }
    assert dict(zip(expected, visible_counts(list(expected)), strict=True)) == expected


@settings(max_examples=4)
@given(st.lists(st.text("0123478,,,,x", max_size=8), min_size=60, max_size=60))
def test_the_runtime_and_the_device_layer_agree_on_masks(masks):
    assert visible_counts(masks) == [len(read_mask(mask, 8).devices) for mask in masks]
