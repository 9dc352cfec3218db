"""Builds someone else's Ascend C program for the simulator. As a script, runs one that is built."""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from samples import Sample, code_in

from catlass_templates import chip_named
from torch_npu_inductor import installation
from torch_npu_inductor.native import builder, kernel_text
from torch_npu_inductor.simulator import ascendc, ascendc_syntax

CHIPS = {2201: chip_named("Ascend910B1"), 3510: chip_named("Ascend950PR_9589")}
_TIMEOUT_S = 3600
_BEYOND = re.compile(r"AscendC::(MicroAPI|Reg|Mutex)\b")
_STAND_INS = Path(__file__).resolve().parent / "cann_stand_ins"
_NOT_FOR_A_HEADER = (
    "-include",
    "kernel_operator.h",
    "prelude.h",
    "kernel.cpp",
    "-MD",
    "-shared",
    "-Wl,-Bsymbolic",
)


def flags() -> list[str]:
    """For code that was written for another compiler, and for CANN's host headers."""
    acl = installation.package_path("torch-npu", "torch_npu/include")
    folders = _STAND_INS, installation.CSRC, acl
    # Some of CATLASS's kernels read locals that nothing has set, for values that they do not use.
    lenient = "-w", "-fpermissive", "-Wno-narrowing", "-ftrivial-auto-var-init=zero"
    return [*(f"-I{folder}" for folder in folders), *lenient, "-include", "prelude.h"]


@functools.cache
def _precompiled(arch: int, kind: str, level: str) -> tempfile.TemporaryDirectory[str]:
    """A folder in which g++ finds the prelude ready, which is most of a small sample's build."""
    folder = tempfile.TemporaryDirectory()
    variants = Path(folder.name, "kernel_operator.h.gch")
    variants.mkdir()
    variants.with_suffix("").write_text("#include_next <kernel_operator.h>\n")
    recipe = ascendc.kernel_recipe("prelude", "", CHIPS[arch].arch, kind, [level, *flags()])
    for number, command in enumerate(recipe.stages[0]):
        words = [word for word in command if word not in _NOT_FOR_A_HEADER]
        output = words.index("-o")
        words[output + 1] = str(variants / str(number))
        subprocess.run([*words, "-x", "c++-header", _STAND_INS / "prelude.h"], check=True)
    return folder


def _clang() -> str:
    path = shutil.which("clang++")
    release = re.search(r"clang version (\d+)", builder.compiler_version(path) if path else "")
    # Older ones will not set locals to zero, as `flags` asks.
    if path and release and int(release[1]) >= 16:
        return path
    raise SystemExit(
        "CATLASS's kernels use C++ that g++ refuses. Put clang++ 16 or later first on the PATH."
    )


@functools.cache
def _launching(folder: Path) -> list[Path]:
    return [path for path in code_in(folder) if "<<<" in path.read_text()]


@functools.cache
def _beyond_the_simulator(folder: Path) -> list[Path]:
    return [path for path in code_in(folder) if _BEYOND.search(path.read_text())]


def build(sample: Sample, work: Path, level: str) -> Path:
    """CATLASS's umbrella headers take in some that we cannot parse. Most examples use none."""
    unparsed = [
        path.relative_to(each) for each in sample.shared for path in _beyond_the_simulator(each)
    ]
    if unparsed:
        with contextlib.suppress(builder.CompileError):
            return _build(sample, work / "lean", level, unparsed)
    return _build(sample, work, level, [])


def _build(sample: Sample, work: Path, level: str, left_out: list[Path]) -> Path:
    """Copies the sample into `work`, and turns its launches into calls as any compiler must."""
    own = shutil.copytree(sample.folder, work / "sample", ignore=shutil.ignore_patterns("figures"))
    kernels = kernel_text.kernels_in("\n".join(path.read_text() for path in code_in(own)))
    cores = {name: kernel.cores for name, kernel in kernels.items()}
    for folder, copies in ((own, own), *((each, work / "shared") for each in sample.shared)):
        edited = [path for name in sample.edits for path in folder.rglob(name)]
        for path in {*_launching(folder), *edited}:
            text = path.read_text()
            for pattern, replacement in sample.edits.get(path.name, []):
                text = re.sub(pattern, replacement, text)
            copy = copies / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(ascendc_syntax.with_host_launches(text, cores, sample.cores))
    for header in left_out:
        (work / "shared" / header).parent.mkdir(parents=True, exist_ok=True)
        (work / "shared" / header).write_text("")
    kinds = {(each or sample.cores).kind for each in [*cores.values()] or [None]}
    options = [f"-I{folder}" for folder in (own, work / "shared", *sample.shared)]
    options += [f"-D{definition}" for definition in sample.definitions]
    text = "".join(f'#include "{own / source}"\n' for source in sample.sources)
    kind = kinds.pop() if len(kinds) == 1 else "mixed"
    arch = CHIPS[sample.arch].arch
    compiler = _clang() if sample.shared else builder.host_compiler()
    if "clang" not in builder.compiler_version(compiler):
        options.insert(0, f"-I{_precompiled(sample.arch, kind, level).name}")
    with mock.patch.dict(os.environ, CXX=compiler):
        recipe = ascendc.kernel_recipe(sample.name, text, arch, kind, [*options, level, *flags()])
    return builder.build(recipe, work / "built")


class Outcome(NamedTuple):
    status: int
    output: str
    findings: list[tuple[str, str]]
    """Each one's kind and report."""
    times_us: list[float]


def python(folder: Path, *words: object, **variables: str) -> tuple[int, str]:
    """Its exit status, and all that it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=_TIMEOUT_S,
    )
    return done.returncode, done.stdout.decode(errors="replace")


def run(sample: Sample, library: Path, folder: Path, timing_only: bool) -> Outcome:
    """In a process of its own, which starts with a cold L2."""
    report = folder / "runs.json"
    report.write_text(json.dumps({"findings": [], "times_us": []}))
    words = Path(__file__).resolve(), library, report, timing_only, *sample.arguments
    ended = python(folder, *words, NPU_INDUCTOR_SIM_CHIP=CHIPS[sample.arch].name)
    return Outcome(*ended, **json.loads(report.read_text()))


def _run(library: str, report: str, timing_only: str, *arguments: str) -> int:
    words = [word.encode() for word in (library, *arguments)]
    with ascendc.simulate(checks=True, collect=True, timing_only=timing_only == "True") as runs:
        status = ctypes.CDLL(library).main(len(words), (ctypes.c_char_p * (len(words) + 1))(*words))
    findings = [(finding.kind, finding.report) for run in runs for finding in run.findings]
    times = [run.duration_ns / 1e3 for run in runs]
    Path(report).write_text(json.dumps({"findings": findings, "times_us": times}))
    return int(status)


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))
