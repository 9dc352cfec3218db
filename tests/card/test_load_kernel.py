"""What `load_kernel` hands to bisheng: its command, and a source that keeps the device's rules."""

import ctypes

import device_rules
import pytest

from catlass_templates import chip_named
from torch_npu_inductor import installation
from torch_npu_inductor.decoding import counters, rotary
from torch_npu_inductor.loss import logit_gradients
from torch_npu_inductor.native import builder
from torch_npu_inductor.toolchain.bisheng import Bisheng
from torch_npu_inductor.workbench.source import source_of

A2 = chip_named("Ascend910B1")
RMS_NORM = installation.CSRC / "workbench" / "rms_norm.cpp"


@pytest.mark.parametrize("auto_sync", [True, False])
def test_a_card_builds_it_as_an_asc_file(tmp_path, monkeypatch, auto_sync):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setattr(Bisheng, "compiler", lambda self: builder.host_compiler())
    source, _ = source_of(RMS_NORM, "rms_norm", "vector", auto_sync)
    [recipe] = Bisheng().recipes(source, A2.arch, [], [])
    [command] = recipe.commands
    assert {"-xasc", "--npu-arch=dav-2201", "-shared"} <= set(command)
    assert ("--cce-auto-sync=off" in command) != auto_sync


def test_a_kernel_that_names_no_cores_is_given_those_asked_for(tmp_path):
    (tmp_path / "a.cpp").write_text("__global__ void a();\n__global__ void a() {}\n")
    assert source_of(tmp_path / "a.cpp", "a", "cube", True)[0].text.count("__cube__ void a") == 2


@pytest.mark.parametrize("side", ["vector", "host"])
@pytest.mark.parametrize(
    "kernel",
    [
        (RMS_NORM, "rms_norm"),
        (logit_gradients.SOURCE, "logit_gradients<bfloat16_t>"),
        (rotary.SOURCE, "rotate_and_cache<bfloat16_t>"),
        (counters.SOURCE, "advance_counters"),
    ],
    ids=["starter", "loss", "rotary", "counters"],
)
def test_a_kernel_and_its_launch_compile_for_both_sides(kernel, side):
    text = source_of(*kernel, "vector", True)[0].text
    assert device_rules.violations(text, A2.arch, side)[0] == []


COUNTING = """
#undef __ASCEND_SIM__
#include "workbench/export.h"
static int readings = 0;
aclError aclrtGetLastError(aclrtLastErrLevel) { return ++readings, ACL_SUCCESS; }
aclError aclrtGetDevice(int32_t* device) { return *device = 0, ACL_SUCCESS; }
aclError aclrtSetDevice(int32_t) { return ACL_SUCCESS; }
extern "C" int launch() {
  const npu_inductor::workbench::Call call{};
  npu_inductor::workbench::Signature<void()>::Enqueue([] {}, &call, {});
  return readings;
}
"""


def test_the_last_error_is_read_only_around_a_first_launch(tmp_path):
    flags = device_rules.flags(A2.arch, "host")
    command = [builder.host_compiler(), *flags, "-include", "kernel_operator.h", "-fPIC"]
    command += ["-shared", "-Wl,-Bsymbolic", "count.cpp", "-o", "count.so"]
    recipe = builder.Recipe("count", "count.so", [[command]], {"count.cpp": COUNTING})
    launch = ctypes.CDLL(builder.build(recipe, tmp_path)).launch
    assert [launch() for _ in range(3)] == [2, 2, 2]
