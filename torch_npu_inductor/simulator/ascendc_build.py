"""How the host compiler builds Ascend C kernels, and the library that runs their instructions."""

import functools
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from catlass_templates import Architecture
from torch_npu_inductor import installation
from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator.ascendc_syntax import explained

_SOURCES = installation.CSRC / "simulator"
_INCLUDE = _SOURCES / "ascendc" / "include"
_TIMING = ("clock.cpp", "global_memory.cpp", "rates.cpp")  # The L2 is the runtime's.
_VECTORISED = ("copies", "fixpipe", "loads", "mmad", "sync", "vector_math")
_SELDOM = ("auto_sync", "queues", "rearranging", "report", "scalars", "selection", "source_lines")
_OPTIMISERS = {"vectorised": "-O3", "control": "-O2", "seldom": "-Og"}
# On a kernel, which is one long function of calls, these of GCC's passes take a sixth of the build.
_SLOW_PASSES = """
    cprop-registers dse forward-propagate if-conversion if-conversion2
    move-loop-invariants reorder-blocks shrink-wrap tree-bit-ccp tree-dominator-opts tree-dse
    tree-loop-optimize tree-pta tree-reassoc tree-sink tree-slsr
"""


def kernel_recipe(
    name: str,
    text: str,
    arch: Architecture,
    cores: Literal["cube", "vector", "mixed"] = "cube",
    flags: Sequence[str] = (),
    inputs: Sequence[str] = (),
) -> builder.Recipe:
    """Builds `text` into kernel.so. Loading that needs the simulator's library to be loaded."""
    compiler = builder.host_compiler()
    # Unique symbols would keep a library from unloading, and tail calls would lose source lines.
    keep_apart = ["-fno-optimize-sibling-calls"] if _is_clang(compiler) else ["-fno-gnu-unique"]
    quickly = ["-fira-region=one", *(f"-fno-{name}" for name in _SLOW_PASSES.split())]
    compile_ = [
        *(compiler, "-std=c++17", "-O1", "-gdwarf-4", "-g1", "-fPIC", "-fno-plt", *keep_apart),
        *([] if _is_clang(compiler) else quickly),
        *("-fno-exceptions", "-fno-strict-aliasing", "-fno-semantic-interposition"),
        *(f"-DCATLASS_ARCH={arch.number}", f"-D__NPU_ARCH__={arch.number}"),
        *("-isystem", str(_INCLUDE), "-include", "kernel_operator.h", "-MD", *flags, "kernel.cpp"),
    ]
    link = ["-shared", "-Wl,-Bsymbolic", "-o", "kernel.so"]
    vector = "-DASCEND_SIM_VECTOR_CORE"
    if cores == "mixed":
        half = [*compile_, "-DASCEND_SIM_MIXED", "-c"]
        # Both halves instantiate the same templates with different bodies: keep them from merging.
        localise = ["objcopy", "--remove-section=.group", "--keep-global-symbol=none", "vector.o"]
        stages = [
            [[*half, "-o", "cube.o"], [*half, vector, "-o", "vector.o"]],
            [localise],
            [[compiler, "cube.o", "vector.o", *link]],
        ]
    else:
        stages = [[[*compile_, *([vector] if cores == "vector" else []), *link]]]
    versions = [builder.compiler_version(compiler)]
    return builder.Recipe(
        name, "kernel.so", stages, {"kernel.cpp": text}, [*versions, *inputs], explained
    )


def library_recipe() -> builder.Recipe:
    """Builds the instructions, checks and clock for this processor."""
    compiler = builder.host_compiler()
    paths = [
        *sorted(_SOURCES.glob("ascendc/*.cpp")),
        *(_SOURCES / "timing" / name for name in _TIMING),
    ]
    # Few translation units compile fastest, and each gets only the optimiser that it gains from.
    units = {path: _unit_of(path.stem) for path in paths}
    files = {
        f"{unit}.cpp": "".join(f'#include "{path}"\n' for path in paths if units[path] == unit)
        for unit in _OPTIMISERS
    }
    objects = [f"{unit}.o" for unit in _OPTIMISERS]
    x86 = platform.machine() == "x86_64"
    compile_ = [
        *(compiler, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-c"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-Wall"),
        *(["-march=native", "-mprefer-vector-width=512"] if x86 else []),
        f"-I{_INCLUDE}",
    ]
    return builder.Recipe(
        name="The simulator's Ascend C library",
        output="libascendc_sim.so",
        stages=[
            [[*compile_, level, f"{unit}.cpp"] for unit, level in _OPTIMISERS.items()],
            [[compiler, "-shared", "-o", "libascendc_sim.so", *objects, "-pthread", "-ldl"]],
        ],
        files=files,
        inputs=[builder.compiler_version(compiler), _processor_features(), _digest(_SOURCES)],
    )


def _unit_of(stem: str) -> str:
    return "vectorised" if stem in _VECTORISED else "seldom" if stem in _SELDOM else "control"


def _is_clang(compiler: str) -> bool:
    return "clang" in builder.compiler_version(compiler)


@functools.cache
def _digest(folder: Path) -> str:
    return builder.digest_sources([folder])


def _processor_features() -> str:
    """Keeps machines that share a cache from loading instructions that they do not have."""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
