"""Turns a user's Ascend C file into the source of a library that launches one of its kernels."""

import math
import os
import re
from pathlib import Path

import charset_normalizer

from torch_npu_inductor import files
from torch_npu_inductor.errors import Error
from torch_npu_inductor.native import kernel_text
from torch_npu_inductor.toolchain.sources import WholeFile

# A name, perhaps in a namespace, and a template's arguments. Nothing else reaches the C++ text.
_NAME = re.compile(r"(?:\w+::)*(?P<plain>[A-Za-z_]\w*)(?P<arguments> ?<[\w:<>, -]*>)?", re.ASCII)
_MOST_BYTES = 1 << 24
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "latin_1"]


class BadKernel(Error, ValueError):
    """The file, the kernel's name or its cores are not what `load_kernel` needs."""


def source_of(
    path: Path, name: str, cores: kernel_text.Kind, auto_sync: bool, text: str | None = None
) -> tuple[WholeFile, list[str]]:
    """What to build, and the names of the kernel's parameters. `text` is the file's, if read."""
    if not isinstance(cores, str) or cores not in kernel_text.CORES:
        raise BadKernel(f"cores is {cores!r}. Give 'vector', 'cube' or 'mixed'.")
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if not parts:
        raise BadKernel(f"The name is {name!r}. Give one such as 'add' or 'add<half, 128>'.")
    text = read(path) if text is None else text
    kernels = kernel_text.kernels_in(text)
    kernel = kernels.get(parts["plain"])
    if kernel is None:
        known = f"Its kernels are: {', '.join(kernels)}" if kernels else "It declares none"
        raise BadKernel(f"{path} has no __global__ function {parts['plain']}. {known}.")
    instance = name if parts["arguments"] or not kernel.is_template else f"{name}<>"
    if instance != name and not kernel.has_defaults:
        raise BadKernel(f"{name} is a template. Give its arguments, as in '{name}<half, 128>'.")
    if kernel.cores is None:
        text = kernel_text.with_qualifier(text, kernel.name, cores)
    elif kernel.cores.kind != cores:
        kind = kernel.cores.kind
        raise BadKernel(f"{path} declares {name} as a {kind} kernel. Pass cores={kind!r}.")
    cubes, vectors = kernel.cores or kernel_text.CORES[cores]
    quoted = "".join(map(_in_string_literal, str(path)))
    # Findings and compile errors then name the user's own file and lines.
    whole = (
        f'#line 1 "{quoted}"\n{text}\n\n'
        '#line 1 "load_kernel"\n#include "workbench/export.h"\n'
        f"NPU_INDUCTOR_EXPORT_KERNEL({cubes}, {vectors}, {instance})\n"
    )
    source = WholeFile(name, whole, cores, (str(path.parent),), auto_sync, str(path))
    return source, kernel.parameters


def plain_name(name: str) -> str:
    """Without a namespace or a template's arguments."""
    return name.partition("<")[0].strip().rpartition(":")[2]


def _in_string_literal(letter: str) -> str:
    if letter.isprintable() and letter not in '"\\':
        return letter
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(letter))


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = files.read_at_most(file, _MOST_BYTES + 1)
    except OSError as error:
        raise BadKernel(f"Cannot read {path}: {error.strerror}. Name an Ascend C file.") from None
    if len(content) > _MOST_BYTES:
        raise BadKernel(f"{path} is over {_MOST_BYTES >> 20} MiB. Name an Ascend C file.")
    # Code is no prose, so next to none of it is judged: the first encoding that fits it all wins.
    text = charset_normalizer.from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=2,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if text is None:
        raise BadKernel(f"{path} is not text. Save it in UTF-8.")
    return str(text).replace("\r\n", "\n")
