"""The card's toolchain, with a script in the place of bisheng."""

import ast
import os
import re
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch
from kernel_harness import A2, ASCEND_950, Case

from catlass_templates import KernelSource, MatmulConfig, Problem
from torch_npu_inductor import installation, toolchain
from torch_npu_inductor.errors import BadSetting, SetupError
from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator import ascendc
from torch_npu_inductor.toolchain import building

PROBLEM = Problem.dense(20, 30, 40, op="addmm")
SOURCE = MatmulConfig(16, 16, 32, 16).source(PROBLEM, A2)
CHECKOUT = os.environ.get("TORCHINDUCTOR_NPU_CATLASS_DIR")

# It hands bisheng's include paths and definitions to the simulator's compiler.
FAKE_BISHENG = """\
#!{python}
import subprocess, sys
arguments = sys.argv[1:]
if arguments == ["--version"]:
    sys.exit(print("bisheng clang version 15"))
assert {{"-xcce", "-xasc"}} & set(arguments) and "-shared" in arguments
assert arguments[arguments.index("-o") + 1 :][:2] == ["kernel.so", "kernel.cpp"]
passed = [argument for argument in arguments if argument[:2] in ("-I", "-D")]
for compiler, *options in {commands}:
    if subprocess.call([compiler, *passed, *options]):
        sys.exit(1)
"""


@pytest.fixture
def cann(tmp_path, monkeypatch):
    """A CANN installation, on a machine that is taken for one with a card."""
    home = tmp_path / "cann 9"
    stages = ascendc.kernel_recipe("", "", A2.arch, "cube").stages
    commands = [list(command) for stage in stages for command in stage]
    script = home / "tools/ccec_compiler/bin/bisheng"
    script.parent.mkdir(parents=True)
    script.write_text(FAKE_BISHENG.format(python=sys.executable, commands=commands))
    script.chmod(0o755)
    (home / "include").symlink_to(installation.package_path("torch-npu", "torch_npu/include"))
    ascendc.load()
    torch.npu.init()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    monkeypatch.setattr(building, "installation", types.SimpleNamespace(**vars(installation)))
    building.installation.is_simulated = lambda: False
    return home


def our_command(chip, cores):
    [[command]] = building.recipes(KernelSource("kernel", "", cores), chip)[0].stages
    return list(command)


def torch_npus_command(home, arch, mixed):
    """Runs the functions in torch_npu's codecache.py. Importing it would start its backend."""
    path = installation.package_path("torch-npu", "torch_npu/_inductor/codecache.py")
    functions = [n for n in ast.parse(path.read_text()).body if isinstance(n, ast.FunctionDef)]
    text = "\n".join(map(ast.unparse, functions))
    catlass = types.SimpleNamespace(
        catlass_dir=toolchain.catlass_include().parent, enable_debug_info=False
    )
    scope = {
        "os": os,
        "sysconfig": types.SimpleNamespace(get_config_var=lambda name: str(home / "lib64")),
        "log": types.SimpleNamespace(debug=lambda *arguments: None),
        "npu_config": types.SimpleNamespace(catlass=catlass),
        "get_ascend_home": lambda: str(home),
        "library_paths": lambda npu: [str(home / "lib64")],
        "is_linux": lambda: True,
        "get_npu_arch": lambda: arch,
        "_normalize_npu_arch": lambda name: name,
    }
    text = text.replace("from .cpp_builder import get_ascend_home", "pass")
    exec(f"from __future__ import annotations\n{text}", scope)
    command = scope["catlass_compile_command"](["kernel.cpp"], "kernel.so", "so", is_mix=mixed)
    return shlex.split(command.replace(str(home), shlex.quote(str(home))))


@pytest.mark.parametrize("cores", ["cube", "mixed"])
@pytest.mark.parametrize("chip, arch", [(A2, "910B"), (ASCEND_950, "910D")], ids=["a2", "950"])
def test_the_command_is_torch_npus(cann, chip, arch, cores):
    ours, theirs = our_command(chip, cores), torch_npus_command(cann, arch, cores == "mixed")
    assert ours[0] == theirs[0] == toolchain.compiler()
    host = {"-fPIC", "-fno-strict-aliasing"}  # clang ignores them behind -Xcompiler=.
    stack = {"-mllvm", "-cce-aicore-stack-size=0x8000", "-cce-aicore-function-stack-size=0x8000"}
    added = {
        "-MD",
        "-MF",
        "kernel.d",
        f"-I{installation.CSRC}",
        *["-DNPU_INDUCTOR_MIXED"] * (cores == "mixed"),
    }
    jumps = set() if chip is A2 else {"-cce-aicore-jump-expand=true"}
    assert set(ours) - set(theirs) == added | host | stack | jumps
    # A warning, and the guard of a header that only a full checkout has.
    assert set(theirs) - set(ours) == {
        "-Xcompiler",
        *(f"-Xcompiler={option}" for option in (*host, "-Wconversion")),
        "-DCATLASS_EPILOGUE_BLOCK_EPILOGUE_DEQUANT_HPP",
    }


@pytest.mark.skipif(not CHECKOUT, reason="needs a checkout in TORCHINDUCTOR_NPU_CATLASS_DIR")
@pytest.mark.parametrize("chip", [A2, ASCEND_950], ids=["a2", "950"])
def test_the_command_agrees_with_catlasss_build_files(cann, chip):
    top, examples = (Path(CHECKOUT, f"{d}/CMakeLists.txt").read_text() for d in (".", "examples"))
    ours = our_command(chip, "mixed")
    assert f"-std=c++{re.search(r'CMAKE_CXX_STANDARD ([0-9]+)', top)[1]}" in ours
    [definition] = re.findall(r"add_compile_definitions\((\w+)=\$\{CATLASS_ARCH\}\)", examples)
    assert f"-D{definition}={chip.arch.number}" in ours
    headers = re.search(r"CATLASS_INCLUDE_DIR \$\{PROJECT_SOURCE_DIR\}/(\w+)", top)[1]
    assert f"-I{Path(CHECKOUT, headers).resolve()}" in ours
    folder = re.search(r"link_directories\(\$\{ASCEND_HOME_PATH\}/(\w+)", examples)[1]
    assert f"-L{cann / folder}" in ours
    linked = set(re.search(r"^link_libraries\((.*?)\)", examples, re.M | re.S)[1].split())
    assert {word[2:] for word in ours if word.startswith("-l")} - linked == {"stdc++", "m"}


def test_a_kernel_is_built_by_bisheng_and_runs(cann):
    assert re.fullmatch(r"card; .*bisheng clang version 15; headers \w+", toolchain.identity())
    case, kernel = Case(PROBLEM), toolchain.Kernel(SOURCE, A2)
    with ascendc.simulate(chip=A2) as runs:
        kernel(*case.arguments)
    assert [run.name for run in runs] == [SOURCE.name]
    case.assert_exact()
    assert "bisheng" in toolchain.build(SOURCE, A2).with_name("command.sh").read_text()


def test_a_card_never_unloads_a_kernel(cann):
    toolchain.Kernel(SOURCE, A2).close()
    assert str(toolchain.build(SOURCE, A2)) in Path("/proc/self/maps").read_text()


def test_the_second_recipe_is_catlasss(cann, monkeypatch):
    monkeypatch.setenv("NPU_INDUCTOR_BISHENG_LANGUAGE", " ASC")
    ours = our_command(ASCEND_950, "mixed")
    assert {"-xasc", "--npu-arch=dav-3510", "-DNPU_INDUCTOR_CORES=__mix__(1,2)"} <= set(ours)
    assert not [word for word in ours if "cce-" in word or word == "-xcce"]
    monkeypatch.setenv("NPU_INDUCTOR_BISHENG_LANGUAGE", "cuda")
    with pytest.raises(BadSetting, match="cce or asc"):
        our_command(A2, "cube")


def test_an_error_of_bishengs_keeps_its_command_line(cann):
    with pytest.raises(builder.CompileError, match="oops") as failure:
        toolchain.build(KernelSource("broken", "oops;"), A2)
    assert "--cce-aicore-arch=dav-c220-cube" in (failure.value.folder / "command.sh").read_text()


def test_a_missing_compiler_names_the_fix(cann):
    (cann / "tools/ccec_compiler/bin/bisheng").unlink()
    with pytest.raises(SetupError, match=r"there is no .*bisheng under .*set_env\.sh"):
        toolchain.identity()


def test_if_the_first_language_is_refused_the_second_builds_and_is_found_again(cann, monkeypatch):
    script = cann / "tools/ccec_compiler/bin/bisheng"
    refusal = 'if "-xcce" in arguments:\n    sys.exit("error: unknown attribute")\npassed ='
    script.write_text(script.read_text().replace("passed =", refusal))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cann / "cache"))
    source, compiles = KernelSource("small", "int small;"), []
    for _ in range(2):
        library = toolchain.build(source, A2, lambda: compiles.append(True))
    assert "-xasc" in library.with_name("command.sh").read_text() and len(compiles) == 1
    with pytest.raises(builder.CompileError, match="unknown attribute") as failure:
        toolchain.build(KernelSource("broken", "oops;"), A2)
    assert "oops" in failure.value.output
    monkeypatch.setenv("NPU_INDUCTOR_BISHENG_LANGUAGE", "cce")
    with pytest.raises(builder.CompileError, match="unknown attribute"):
        toolchain.build(source, A2)


def test_a_header_that_only_the_devices_pass_reads_is_in_the_key(cann, tmp_path):
    text = '#ifdef ONLY_ON_THE_DEVICE\n#include "device.h"\n#endif\n'
    source, keys = KernelSource("mine", text, include_dirs=(tmp_path,)), set()
    for body in "int one;", "int two;":
        (tmp_path / "device.h").write_text(body)
        keys.add(building.recipes(source, A2)[0].binary_key([]))
    assert len(keys) == 2
