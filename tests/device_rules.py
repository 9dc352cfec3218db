"""Holds our own kernels to the rules of device code, with no warning and a margin on the stack."""

import re
import subprocess

from clang.cindex import CursorKind

from torch_npu_inductor import installation
from torch_npu_inductor.native import builder
from torch_npu_inductor.workbench import device_rules

# Spills and temporaries are not counted.
STACK_BYTES = device_rules.STACK_BYTES // 4

_OPTIONS = ("-Wall", "-Wextra", "-Werror", f"-I{installation.CSRC / 'kernels/starter'}")
_ENTRY_POINTS = ("abi", "why_not", "workspace", "launch", "prepare")


def one_file(sources):
    """All of `sources`, so that the headers are parsed once."""
    texts = list(dict.fromkeys(source.text for source in sources))
    names = ("Kernel", "Operands", *(f"npu_inductor_{name}" for name in _ENTRY_POINTS))
    lines = [line for text in texts for line in re.findall("^#include.*", text, re.M)]
    for number, text in enumerate(texts):
        lines += [f"#define {name} {name}{number}" for name in names]
        lines += [text, *(f"#undef {name}" for name in names)]
    return "\n".join(lines)


def host_compiler_errors(text, arch, side):
    """What the simulator's compiler, usually g++, has against `text`."""
    command = [builder.host_compiler(), "-fsyntax-only", "-xc++", *flags(arch, side)]
    command += ["-include", "kernel_operator.h", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True).stderr


def violations(text, arch, side):
    """The faults in `text` for one `side`: "cube", "vector" or "host". Also the kernels seen."""
    unit = device_rules.parse(text, arch, side, _OPTIONS)
    if errors := [str(each) for each in unit.diagnostics if each.severity >= each.Warning]:
        return errors, 0
    entries = [] if side == "host" else list(_entries(unit))
    return [*map(str, device_rules.in_device_code(entries, STACK_BYTES))], len(entries)


def flags(arch, side):
    return [*_OPTIONS, *device_rules.flags(arch, side)]


def _entries(unit):
    """The instances of `Entry` that the exported functions launch."""
    seen, pending = set(), []
    for cursor in unit.cursor.get_children():
        if cursor.kind == CursorKind.LINKAGE_SPEC and cursor.location.file.name == "kernel.cu":
            pending.append(cursor)
    while pending:
        for node in pending.pop().walk_preorder():
            callee = device_rules.callee_of(node)
            if callee is None or callee.hash in seen or callee.location.is_in_system_header:
                continue
            seen.add(callee.hash)
            if callee.spelling == "Entry":
                yield callee
            else:
                pending.append(callee)
