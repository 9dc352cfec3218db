"""Finds the sample programs in a checkout of asc-devkit or CATLASS, and how each is to be run."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from torch_npu_inductor.native.kernel_text import CORES, Cores

_CODE = (".asc", ".cpp", ".h", ".hpp")
# Samples with these use the high-level API, a framework, or CANN's other ways to build and launch.
_BEYOND_BASIC = re.compile(
    r'#include\s*[<"](lib/|torch/|graph/|register/|aclnn|acl/acl_(rt_compile|op|mdl))'
)
_PRODUCTS = {2201: "Atlas A2", 3510: "Ascend 950"}
# CMake in script mode, with commands that only print, reads a sample's build file for us.
_READ_BUILD_FILE = """
foreach(command project find_package set_target_properties set_source_files_properties
    target_link_libraries target_link_directories target_include_directories target_link_options
    include_directories link_directories add_custom_command add_custom_target add_dependencies
    install)
  cmake_language(EVAL CODE "macro(${command})\\nendmacro()")
endforeach()
foreach(command add_executable add_library add_definitions add_compile_definitions
    target_compile_definitions target_compile_options add_compile_options)
  cmake_language(EVAL CODE
    "function(${command})\\nmessage(\\"@${command};\\${ARGN}\\")\\nendfunction()")
endforeach()
include(CMakeLists.txt)
"""


@dataclass
class Sample:
    name: str
    folder: Path
    arch: int
    sources: list[str]
    definitions: list[str] = field(default_factory=list)
    shared: list[Path] = field(default_factory=list)
    """Folders of headers outside its own."""
    cores: Cores = CORES["mixed"]
    """Of kernels that do not say."""
    arguments: list[str] = field(default_factory=list)
    make_data: list[str] = field(default_factory=list)
    verify: list[str] = field(default_factory=list)
    edits: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """Patterns and their replacements, by the name of a file. The judge makes none."""


def code_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.suffix in _CODE]


def find(
    checkout: Path, only: str, arch: int, scenario: int | None, beyond_basic: bool
) -> Iterator[Sample]:
    if (checkout / "examples/01_simd_cpp_api").is_dir():
        return _of_devkit(checkout / "examples/01_simd_cpp_api", only, arch, scenario, beyond_basic)
    if (checkout / "include/catlass").is_dir():
        return (each for each in _of_catlass(checkout, arch) if re.search(only, each.name))
    raise SystemExit(f"{checkout} is a checkout of neither asc-devkit nor CATLASS.")


def _of_devkit(
    root: Path, only: str, arch: int, scenario: int | None, beyond_basic: bool
) -> Iterator[Sample]:
    for readme in sorted(root.rglob("README.md")):
        folder, text = readme.parent, readme.read_text()
        if not re.search(only, str(folder.relative_to(root))):
            continue
        if not any(folder.glob("*.asc")) or not re.search(rf"^\|\s*{_PRODUCTS[arch]}", text, re.M):
            continue
        beyond = any(_BEYOND_BASIC.search(path.read_text()) for path in code_in(folder))
        if (beyond or "04_advanced_api" in folder.parts) and not beyond_basic:
            continue
        commands = list(_commands(text, scenario))
        cmake, make_data, verify = (
            next((words for words in commands if re.match(start, " ".join(words))), [])
            for start in ("cmake ", r"python3? \S*gen_data", r"python3? \S*verify")
        )
        options = [word for word in cmake if word.startswith("-D") and "RUN_MODE" not in word]
        if scenario is not None and f"-DSCENARIO_NUM={scenario}" not in options:
            continue
        options.append(f"-DCMAKE_ASC_ARCHITECTURES=dav-{arch}")
        sample = Sample(str(folder.relative_to(root)), folder, arch, [])
        sample.make_data, sample.verify = make_data[1:], verify[1:]
        if _read_build_file(sample, options):
            yield sample


def _commands(readme: str, scenario: int | None) -> Iterator[list[str]]:
    """The shell commands in a page, with their variables filled in."""
    variables: dict[str, str] = {}
    for block in readme.split("```")[1::2]:
        for command in re.split(r"[;\n]|&&", re.sub(r"#.*", "", block)):
            if not re.match(r"\s*(cmake |python3? |(export )?\w+=)", command):
                continue
            if scenario is not None:
                command = re.sub(r"SCENARIO_NUM=\d+", f"SCENARIO_NUM={scenario}", command)
            words = Template(command).safe_substitute(variables).split()
            variables |= [tuple(word.split("=", 1)) for word in words if re.match(r"\w+=", word)]
            yield words


def _read_build_file(sample: Sample, options: list[str]) -> bool:
    """False if the sample's build refuses these options."""
    with tempfile.NamedTemporaryFile("w", suffix=".cmake") as script:
        script.write(_READ_BUILD_FILE)
        script.flush()
        command = ["cmake", *options, "-P", script.name]
        done = subprocess.run(command, cwd=sample.folder, capture_output=True, text=True)
    for line in re.findall(r"^@(.*)", done.stderr, re.M):
        call, *words = line.split(";")
        if call in ("add_executable", "add_library"):
            sample.sources += [
                os.path.relpath(sample.folder / word, sample.folder)
                for word in words
                if word.endswith(_CODE)
            ]
        elif call.endswith("compile_definitions"):
            named = words[2:] if call.startswith("target") else words
            sample.definitions += [
                re.sub(r"^\$<.*?>:(.*)>$", r"\1", w).removeprefix("-D") for w in named
            ]
        else:
            sample.definitions += re.findall(r"-D([^\s;>]+)", line)
    if done.returncode != 0 and "(message)" not in done.stderr:
        raise SystemExit(f"Cannot read {sample.folder}/CMakeLists.txt:\n{done.stderr}")
    return done.returncode == 0


def _of_catlass(checkout: Path, arch: int) -> Iterator[Sample]:
    kinds = {"cube": CORES["cube"], "vec": CORES["vector"], "mix": CORES["mixed"]}
    for build_file in sorted(checkout.glob("examples/[0-9]*/CMakeLists.txt")):
        folder = build_file.parent
        target = re.search(
            r"catlass_example_add_executable\(\s*(\w+)\s+(\w+)\s+([^)]*)", build_file.read_text()
        )
        is_950 = "ascend950" in folder.name or any(
            "Ascend950" in p.read_text() for p in code_in(folder)
        )
        # Those with a script for their data are judged by that script's own driver.
        if not target or is_950 != (arch == 3510) or any(folder.glob("*.py")):
            continue
        readme = "".join(path.read_text() for path in sorted(folder.glob("*.md")))
        if run := re.search(rf"^ *\./\S*{target[1]} ([\d\"].*)", readme, re.M):
            shared = [checkout / "include", checkout / "examples/common"]
            sample = Sample(
                folder.name, folder, arch, target[3].split(), [], shared, kinds[target[2]]
            )
            sample.arguments = shlex.split(run[1], comments=True)
            yield sample
