"""Finds, without bisheng, what it would not compile.

clang's CUDA mode has the same division into host and device code. What it allows and the Ascend C
reference does not is found in the syntax tree, from each kernel's entry down.
"""

import functools
import re
import subprocess
from pathlib import Path

from clang import cindex
from clang.cindex import CursorKind, TypeKind

from torch_npu_inductor import installation, toolchain
from torch_npu_inductor.native import builder

# A quarter of what bisheng is given on Atlas A2: spills and temporaries are not counted here.
STACK_BYTES = 8192

_ASCEND_C = installation.CSRC / "simulator/ascendc/include"
_WARNINGS = ("-Wall", "-Wextra", "-Werror")
_FLOATS = {TypeKind.FLOAT}
_UNSIGNED = {TypeKind.UCHAR, TypeKind.USHORT, TypeKind.UINT, TypeKind.ULONG, TypeKind.ULONGLONG}
_CASTS = {
    CursorKind.UNEXPOSED_EXPR,  # Among them, the implicit ones.
    CursorKind.CSTYLE_CAST_EXPR,
    CursorKind.CXX_FUNCTIONAL_CAST_EXPR,
    CursorKind.CXX_STATIC_CAST_EXPR,
}
_FORBIDDEN = {
    CursorKind.CXX_THROW_EXPR: "an exception",
    CursorKind.CXX_TRY_STMT: "an exception",
    CursorKind.CXX_NEW_EXPR: "dynamic memory",
    CursorKind.CXX_DELETE_EXPR: "dynamic memory",
    CursorKind.CXX_DYNAMIC_CAST_EXPR: "run-time type information",
    CursorKind.CXX_TYPEID_EXPR: "run-time type information",
    CursorKind.LAMBDA_EXPR: "a lambda, which needs a qualifier of its own",
}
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
    cuda = ["-xcuda", "-nocudainc", "-nocudalib", "-Xclang", "-fno-cuda-host-device-constexpr"]
    cuda += ["--cuda-host-only" if side == "host" else "--cuda-device-only"]
    cuda += ["-Wno-unknown-cuda-version", "-Wno-unknown-attributes"]
    cuda += ["-DNPU_INDUCTOR_MIXED", "-idirafter", _builtin_headers()]
    prelude = ["-include", str(Path(__file__).parent / "card/as_bisheng.h")]
    unit = cindex.Index.create().parse(
        "kernel.cu", [*cuda, *flags(arch, side), *prelude], [("kernel.cu", text)]
    )
    if errors := [str(each) for each in unit.diagnostics if each.severity >= each.Warning]:
        return errors, 0
    walk = _Walk()
    entries = [] if side == "host" else list(_entries(unit))
    for entry in entries:
        if (stack := walk.stack_bytes(entry)) > STACK_BYTES:
            walk.found(entry, f"a stack of {stack} bytes")
    return walk.faults, len(entries)


def flags(arch, side):
    acl = installation.package_path("torch-npu", "torch_npu/include")
    libraries = (_ASCEND_C, toolchain.catlass_include(), acl)
    return [
        *("-std=c++17", *_WARNINGS, f"-I{installation.CSRC}"),
        *(f"-I{installation.CSRC / 'kernels/starter'}", *(f"-isystem{x}" for x in libraries)),
        *(f"-DCATLASS_ARCH={arch.number}", f"-D__NPU_ARCH__={arch.number}"),
        *(["-DASCEND_SIM_VECTOR_CORE"] if side == "vector" else []),
    ]


@functools.cache
def _builtin_headers():
    """stddef.h and the like, which the libclang package lacks."""
    command = [builder.host_compiler(), "-print-file-name=include"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _entries(unit):
    """The instances of `Entry` that the exported functions launch."""
    seen, pending = set(), []
    for cursor in unit.cursor.get_children():
        if cursor.kind == CursorKind.LINKAGE_SPEC and cursor.location.file.name == "kernel.cu":
            pending.append(cursor)
    while pending:
        for node in pending.pop().walk_preorder():
            callee = _callee(node)
            if callee is None or callee.hash in seen or callee.location.is_in_system_header:
                continue
            seen.add(callee.hash)
            if callee.spelling == "Entry":
                yield callee
            else:
                pending.append(callee)


def _callee(node):
    """The definition of what `node` calls, if it is a call."""
    called = node.referenced if node.kind == CursorKind.CALL_EXPR else None
    return None if called is None else called.get_definition()


class _Walk:
    def __init__(self):
        self.faults = []
        self._stacks = {}  # None while a function is being walked.

    def found(self, node, fault):
        self.faults.append(f"{node.location.file}:{node.location.line}: device code has {fault}")

    def stack_bytes(self, function):
        """Checks it and all that it calls, and adds up the variables of the deepest chain."""
        if function.hash in self._stacks:
            if self._stacks[function.hash] is None:
                self.found(function, "recursion")
            return self._stacks[function.hash] or 0
        self._stacks[function.hash] = None
        own = deepest = 0
        is_ours = not function.location.is_in_system_header
        for node in function.walk_preorder():
            if is_ours and (fault := _fault(node)):
                self.found(node, fault)
            own += _object_bytes(node)
            callee = _callee(node)
            if callee is not None and not callee.location.file.name.startswith(str(_ASCEND_C)):
                deepest = max(deepest, self.stack_bytes(callee))
        self._stacks[function.hash] = own + deepest
        return own + deepest


def _object_bytes(node):
    """The size of a variable, or of a temporary whose member is called."""
    if node.kind == CursorKind.MEMBER_REF_EXPR:
        node = next((n for n in node.walk_preorder() if n.kind == CursorKind.CALL_EXPR), node)
        return max(node.type.get_size(), 0) if node.kind == CursorKind.CALL_EXPR else 0
    if node.kind != CursorKind.VAR_DECL or node.type.kind == TypeKind.LVALUEREFERENCE:
        return 0
    return max(node.type.get_size(), 0)


def _fault(node):
    kind = node.kind
    if kind in _FORBIDDEN:
        return _FORBIDDEN[kind]
    if kind == CursorKind.VAR_DECL and node.storage_class == cindex.StorageClass.STATIC:
        return None if node.type.is_const_qualified() else "a static variable, which cores share"
    if not kind.is_expression():
        return None
    result = node.type.get_canonical().kind
    if result in (TypeKind.DOUBLE, TypeKind.LONGDOUBLE):
        return "a double"
    if kind in _CASTS and result in _FLOATS | _UNSIGNED:
        kinds = {result, *(child.type.get_canonical().kind for child in node.get_children())}
        if kinds & _FLOATS and kinds & _UNSIGNED:
            return "a cast between float and unsigned"
    if kind == CursorKind.CALL_EXPR and (called := node.referenced) is not None:
        if called.is_virtual_method():
            return "a virtual call"
        converts = (
            called.kind == CursorKind.CONVERSION_FUNCTION or called.is_converting_constructor()
        )
        copies = called.is_copy_constructor() or called.is_move_constructor()
        if converts and not copies and "Brain16" in called.semantic_parent.type.spelling:
            return "a scalar conversion of bfloat16"
    return None
