"""The simulator defines CANN's C functions as the headers in torch_npu declare them."""

import re
import subprocess

import pytest

from torch_npu_inductor import installation
from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator import runtime


def mismatches(folder, old="", new=""):
    """With other parameters a definition is merely an overload, which has no declaration."""
    files = runtime._recipe().files
    assert any(old in text for text in files.values())
    for name, text in files.items():
        (folder / name).write_text(text.replace(old, new))
    compiler = builder.host_compiler()
    is_clang = "clang" in builder.compiler_version(compiler)
    warning = "-Wmissing-prototypes" if is_clang else "-Wmissing-declarations"
    headers = installation.package_path("torch-npu", "torch_npu/include")
    command = [compiler, "-std=c++17", "-fsyntax-only", warning, f"-isystem{headers}", "all.cpp"]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    return re.findall(r"error: .*|warning: no previous .*\bacl[a-zA-Z]\w+\(.*", output)


def test_every_definition_is_declared_so(tmp_path):
    assert mismatches(tmp_path) == []


@pytest.mark.parametrize(
    "wrong", ["aclError aclrtSetDevice(int64_t index)", "bool aclrtSetDevice(int32_t index)"]
)
def test_a_wrong_signature_is_found(tmp_path, wrong):
    found = mismatches(tmp_path, "aclError aclrtSetDevice(int32_t index)", wrong)
    assert "aclrtSetDevice" in found[0]
