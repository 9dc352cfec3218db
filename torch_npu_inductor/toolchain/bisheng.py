"""The toolchain for a card: CANN's bisheng, called as torch_npu's CATLASS backend calls it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from catlass_templates import Architecture, Chip
from torch_npu_inductor import installation
from torch_npu_inductor.errors import BadSetting, SetupError
from torch_npu_inductor.native import builder
from torch_npu_inductor.toolchain import headers
from torch_npu_inductor.toolchain.sources import Source, WholeFile, own_headers

LANGUAGE_VARIABLE = "NPU_INDUCTOR_BISHENG_LANGUAGE"
_LANGUAGES = ("cce", "asc")
_COMPILER = "tools/ccec_compiler/bin/bisheng"
_CORES = {2201: "dav-c220", 3510: "dav-c310"}
# The block loop keeps its stages on the stack. These are what Ascend C's own build files give.
_STACK = ("-cce-aicore-stack-size=0x8000", "-cce-aicore-function-stack-size=0x8000")
_BACK_END = {2201: _STACK, 3510: (*_STACK, "-cce-aicore-jump-expand=true")}
_CANN_INCLUDES = (
    "compiler/tikcpp",
    "compiler/tikcpp/tikcfw",
    "compiler/tikcpp/tikcfw/impl",
    "compiler/tikcpp/tikcfw/interface",
    "include",
    "include/experiment/runtime",
    "include/experiment/msprof",
    "pkg_inc",
)
_LIBRARIES = "runtime stdc++ ascendcl m tiling_api platform c_sec dl nnopbase"
_FIX = "Install the CANN toolkit and source its set_env.sh, then run again."


class Bisheng:
    # CANN knows a kernel by the address of its host stub, and keeps the old kernel for an address
    # that it has seen. A library loaded where another was could run that one's kernel.
    may_unload = False

    def is_device(self, chip: Chip) -> bool:
        return True

    def compiler(self) -> str:
        home = _cann_home()
        if not os.access(home / _COMPILER, os.X_OK):
            raise SetupError(f"Cannot build kernels: there is no {_COMPILER} under {home}. {_FIX}")
        return str((home / _COMPILER).resolve())

    def identity(self) -> str:
        return f"card; CANN in {_cann_home()}"

    def runtime_version(self) -> str:
        return f"CANN {getattr(torch.version, 'cann', None)}"  # torch_npu sets it.

    def has_cann(self, release: tuple[int, int]) -> bool:
        """Whether CANN is that release or a later one. If it does not say, the compiler will."""
        found = re.search(r"(\d+)\.(\d+)", self.runtime_version())
        return found is None or (int(found[1]), int(found[2])) >= release

    def recipes(
        self, source: Source, arch: Architecture, flags: Sequence[str], inputs: Sequence[str]
    ) -> list[builder.Recipe]:
        # bisheng reads a file once for each side, and its list of headers may be of only one.
        inputs = [*inputs, repr(own_headers(source)), headers.digest()]
        return [self._recipe(source, arch, each, flags, inputs) for each in _languages(source)]

    def _recipe(
        self,
        source: Source,
        arch: Architecture,
        language: str,
        flags: Sequence[str],
        inputs: Sequence[str],
    ) -> builder.Recipe:
        compiler, home = self.compiler(), _cann_home()
        libraries = home / "lib64"
        command = [
            compiler,
            *_language_options(language, arch, source),
            *("-O2", "-std=c++17", f"-DCATLASS_ARCH={arch.number}"),
            *(["-DNPU_INDUCTOR_MIXED"] if source.cores == "mixed" else []),
            *("-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden"),
            *flags,
            *(f"-I{(home / folder).resolve()}" for folder in _CANN_INCLUDES),
            *("-MD", "-MF", "kernel.d", "-shared", "-o", "kernel.so", "kernel.cpp"),
            *(f"-L{libraries}", "-Xlinker", f"-rpath={libraries}"),
            *(f"-l{name}" for name in _LIBRARIES.split()),
        ]
        return builder.Recipe(
            source.name,
            "kernel.so",
            stages=[[command]],
            files={"kernel.cpp": source.text},
            inputs=[*inputs, self.runtime_version(), builder.compiler_version(compiler)],
        )

    def prepare_to_load(self) -> None:
        """A kernel's library names all that it needs."""


def _languages(source: Source) -> Sequence[str]:
    """torch_npu builds kernels as CCE. CATLASS and the Ascend C guide have moved on to ASC."""
    if isinstance(source, WholeFile):
        return ["asc"]
    named = os.environ.get(LANGUAGE_VARIABLE, "").strip().lower()
    if named not in ("", *_LANGUAGES):
        raise BadSetting(f"{LANGUAGE_VARIABLE} is {named!r}. Set it to cce or asc, or unset it.")
    return [named] if named else _LANGUAGES


def _language_options(language: str, arch: Architecture, source: Source) -> list[str]:
    if isinstance(source, WholeFile):
        sync = [] if source.auto_sync else ["--cce-auto-sync=off"]
        return ["-xasc", f"--npu-arch=dav-{arch.number}", *sync]
    cores = source.cores
    if language == "asc":
        kind = {"cube": "__cube__", "vector": "__vector__", "mixed": "__mix__(1,2)"}[cores]
        return ["-xasc", f"--npu-arch=dav-{arch.number}", f"-DNPU_INDUCTOR_CORES={kind}"]
    side = {"cube": "-cube", "vector": "-vec", "mixed": ""}[cores]
    target = f"--cce-aicore-arch={_CORES[arch.number]}{side}"
    back_end = [word for option in _BACK_END[arch.number] for word in ("-mllvm", option)]
    return ["-xcce", target, "-DL2_CACHE_HINT", *back_end]


def _cann_home() -> Path:
    home = installation.cann_home()
    if home is None:
        raise SetupError(f"Cannot build kernels: ASCEND_HOME_PATH is not set. {_FIX}")
    return home.resolve()
