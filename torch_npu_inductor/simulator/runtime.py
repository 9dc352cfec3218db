"""Builds and loads the simulator's stand-in for CANN's libraries. It imports no torch."""

import ctypes
import dataclasses
import functools
import os

from catlass_templates import Chip, chip_named
from catlass_templates.errors import UnknownChip
from torch_npu_inductor import installation
from torch_npu_inductor.errors import BadSetting, Error
from torch_npu_inductor.installation import cache_folder
from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator.clock import launch
from torch_npu_inductor.simulator.clock.memory import Memory, memory_of

_SOURCES = installation.CSRC / "simulator"
_RUNTIME = "libascendcl.so"
# torch_npu links or opens these too. Each only depends on the runtime, so look-ups reach that.
_COMPANIONS = (
    "libhccl.so",
    "libacl_op_compiler.so",
    "libge_runner.so",
    "libgraph.so",
    "libacl_tdt_channel.so",
    "libopapi.so",
    "libnnopbase.so",
)
_MAX_DEVICES = 32  # torch_npu's limit.
_BUFFERS = ("l1", "l0a", "l0b", "l0c", "ub", "bias_table", "fixpipe_buffer")


class DeviceError(Error, RuntimeError):
    """The simulated runtime refused a call."""


class NotSimulated(Error, NotImplementedError):
    """A card can do this, and the simulator cannot."""


class NativeChip(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 64),
        *((name, ctypes.c_int32) for name in ("arch", "cube_cores", "vector_cores", "mhz")),
        *((f"{name}_bytes", ctypes.c_int64) for name in (*_BUFFERS, "l2", "hbm")),
        *((name, ctypes.c_double) for name in ("hbm_gb_s", *launch.Launch._fields, "gap_ns")),
        *((field.name, ctypes.c_double) for field in dataclasses.fields(Memory)),
    )


@functools.cache
def chip() -> Chip:
    """The simulated SoC."""
    try:
        return chip_named(os.environ.get("NPU_INDUCTOR_SIM_CHIP") or "Ascend910B1")
    except UnknownChip as error:
        raise BadSetting(f"NPU_INDUCTOR_SIM_CHIP is wrong: {error}") from None


@functools.cache
def load() -> ctypes.CDLL:
    """The runtime, loaded so that torch_npu and kernels find it in place of CANN's."""
    native_chip, devices = describe(chip()), _device_count()
    path = builder.build(_recipe(), cache_folder())
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    for name in _COMPANIONS:
        ctypes.CDLL(str(path.with_name(name)), ctypes.RTLD_GLOBAL)
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    library.npuSimReadCounters.restype = ctypes.c_bool
    library.npuSimZero.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.npuSimL2Touch.argtypes = ctypes.c_int32, ctypes.c_void_p, ctypes.c_uint64
    library.npuSimL2Touch.restype = ctypes.c_uint64
    library.npuSimInstall(ctypes.byref(native_chip), devices)
    return library


def check(status: int) -> None:
    """Raises the runtime's message if `status` is an error code."""
    if status:
        raise DeviceError(f"{load().aclGetRecentErrMsg().decode()} (error code {status})")


def _device_count() -> int:
    text = os.environ.get("NPU_INDUCTOR_SIM_DEVICES", "").strip() or "2"
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_DEVICES:
        raise BadSetting(
            f"NPU_INDUCTOR_SIM_DEVICES is {text!r}. Set it to a number from 1 to {_MAX_DEVICES}."
        )
    return int(text)


def describe(soc: Chip) -> NativeChip:
    cores = soc.cube_cores, soc.vector_cores, soc.mhz
    buffers = [getattr(soc.arch, f"{name}_bytes") for name in _BUFFERS]
    memory = soc.l2_bytes, soc.hbm_bytes, soc.hbm_gb_s
    times = *launch.launch_on(soc), launch.GAP_NS, *dataclasses.astuple(memory_of(soc))
    return NativeChip(soc.name.encode(), soc.arch.number, *cores, *buffers, *memory, *times)


def _recipe() -> builder.Recipe:
    compiler = builder.host_compiler()
    # The sources are handed over as text, so that every copy of one version shares a build.
    paths = [*sorted((_SOURCES / "runtime").iterdir()), *sorted(_SOURCES.glob("timing/l2_cache.*"))]
    files = {
        path.name: path.read_text().replace('#include "../runtime/', '#include "')
        for path in paths
        if path.suffix in (".h", ".cpp")
    }
    # Two translation units compile fastest. The stubs' names would clash with the real ones.
    parts = [name for name in files if name.endswith(".cpp") and name != "unsupported.cpp"]
    files["all.cpp"] = "".join(f'#include "{name}"\n' for name in parts)
    # CANN's own declarations, which ship with torch_npu, check every signature.
    headers = installation.acl_headers()
    compile_ = [compiler, "-std=c++17", "-O1", "-fPIC", "-Wall", "-isystem", str(headers), "-c"]

    def link(name: str, *inputs: str) -> list[str]:
        return [compiler, "-shared", f"-Wl,-soname,{name}", "-o", name, *inputs]

    return builder.Recipe(
        name="The simulator's runtime",
        output=_RUNTIME,
        stages=[
            [[*compile_, "all.cpp"], [*compile_, "unsupported.cpp"]],
            [link(_RUNTIME, "all.o", "unsupported.o", "-pthread", "-ldl")],
            [link(name, "-nostdlib", "-Wl,--no-as-needed", _RUNTIME) for name in _COMPANIONS],
        ],
        files=files,
        inputs=[builder.compiler_version(compiler)],
    )
