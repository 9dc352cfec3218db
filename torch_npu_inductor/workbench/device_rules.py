"""Finds, without bisheng, what it would not compile.

clang's CUDA mode has the same division into host and device code. What it allows and the Ascend C
reference does not is found in the syntax tree, from each kernel's entry down.
"""

import ctypes
import functools
import itertools
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from clang import cindex
from clang.cindex import Cursor, CursorKind, TranslationUnit, TypeKind

from catlass_templates import Architecture, KernelSource
from catlass_templates.fingerprints import included_files
from torch_npu_inductor import installation, toolchain
from torch_npu_inductor.native import builder
from torch_npu_inductor.toolchain.sources import WholeFile

Side = Literal["cube", "vector", "host"]

MAIN_FILE = "kernel.cu"
STACK_BYTES = 32768  # What bisheng is given on Atlas A2.

_ASCEND_C = installation.CSRC / "simulator/ascendc/include"
_WORKBENCH = installation.CSRC / "workbench"
# In place of export.h, so that the kernel is the file's last declaration.
_NAMING = "#define NPU_INDUCTOR_EXPORT_KERNEL(cubes, vectors, ...) auto* entry_ = &__VA_ARGS__;"
# The simulator declares these without __gm__, so what they take or give cannot be followed.
_UNTYPED_ADDRESSES = re.compile(rb"GetPhyAddr|ListTensorDesc")
# CUDA objects to `__global__ __aicore__`, and Ascend C does not.
_ONLY_IN_CUDA = re.compile("attributes are not compatible|non-global function")
_GM = re.compile(r"__gm__|__attribute__\(\(address_space\(7\)\)\)")
_ON_DEVICE = {CursorKind.CUDADEVICE_ATTR, CursorKind.CUDAGLOBAL_ATTR}
_FUNCTIONS = {
    CursorKind.FUNCTION_DECL,
    CursorKind.FUNCTION_TEMPLATE,
    CursorKind.CXX_METHOD,
    CursorKind.CONSTRUCTOR,
}
_WRONG_SIDE = re.compile(r"call to __\w+__ function from __\w+__ function")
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


class Violation(NamedTuple):
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"

    @classmethod
    def at(cls, place: cindex.SourceLocation, message: str) -> "Violation":
        return cls(place.file.name if place.file else MAIN_FILE, place.line, message)


def violations_in(source: WholeFile, arch: Architecture) -> list[Violation]:
    """Those of a user's kernel, which the simulator's compiler has accepted."""
    plain = KernelSource(source.name, source.text, include_dirs=source.include_dirs)
    own = (x for x in included_files([plain]) if x.is_relative_to(source.include_dirs[0]))
    texts = [source.text.encode(), *(path.read_bytes() for path in own)]
    options = ["-w", "-ferror-limit=0", *(f"-I{folder}" for folder in source.include_dirs)]
    options += ["-DNPU_INDUCTOR_ANY_ADDRESS"] * any(map(_UNTYPED_ADDRESSES.search, texts))
    sides: Sequence[Side] = ("cube", "vector") if source.cores == "mixed" else (source.cores,)
    found: list[Violation] = []
    for side in sides:
        unit = parse(source.text, arch, side, options, [(str(_WORKBENCH / "export.h"), _NAMING)])
        found += (_violation(each) for each in unit.diagnostics if _holds_for_bisheng(each, unit))
        *_, last = unit.cursor.get_children()
        named = (x.referenced for x in last.walk_preorder() if x.kind == CursorKind.DECL_REF_EXPR)
        kernels = [x.get_definition() for x in named if x.kind == CursorKind.FUNCTION_DECL]
        found += in_device_code(filter(None, kernels), STACK_BYTES)
    # The text starts with one line of ours.
    placed = (
        Violation(source.path, x.line - 1, x.message) if x.file == MAIN_FILE else x for x in found
    )
    return list(dict.fromkeys(placed))


def parse(
    text: str,
    arch: Architecture,
    side: Side,
    options: Sequence[str] = (),
    replaced: Sequence[tuple[str, str]] = (),
) -> TranslationUnit:
    """`text` as bisheng would see it for one side. `replaced` has other texts for some headers."""
    cuda = ["-xcuda", "-nocudainc", "-nocudalib", "-Xclang", "-fno-cuda-host-device-constexpr"]
    cuda += ["--cuda-host-only" if side == "host" else "--cuda-device-only"]
    cuda += ["-Wno-unknown-cuda-version", "-Wno-unknown-attributes"]
    cuda += ["-DNPU_INDUCTOR_MIXED", "-idirafter", _builtin_headers()]
    words = [*options, *cuda, *flags(arch, side), "-include", str(_WORKBENCH / "as_bisheng.h")]
    files = [(MAIN_FILE, text), *replaced]
    return cindex.Index.create().parse(MAIN_FILE, [*map(os.fsencode, words)], files)


def flags(arch: Architecture, side: Side) -> list[str]:
    libraries = _ASCEND_C, toolchain.catlass_include(), installation.acl_headers()
    return [
        *("-std=c++17", f"-I{installation.CSRC}", *(f"-isystem{x}" for x in libraries)),
        *(f"-DCATLASS_ARCH={arch.number}", f"-D__NPU_ARCH__={arch.number}"),
        *(["-DASCEND_SIM_VECTOR_CORE"] if side == "vector" else []),
    ]


def _holds_for_bisheng(error: cindex.Diagnostic, unit: TranslationUnit) -> bool:
    if error.severity >= error.Fatal:
        return True
    if error.location.is_in_system_header or _ONLY_IN_CUDA.search(error.spelling):
        return False
    if not any(_GM.search(each.spelling) for each in (error, *error.children)):
        return True
    # Host code gives a kernel plain pointers: __gm__ means nothing to it.
    function = Cursor.from_location(unit, error.location)
    while function is not None and function.kind not in _FUNCTIONS:
        function = function.semantic_parent
    return function is not None and any(x.kind in _ON_DEVICE for x in function.get_children())


def _violation(diagnostic: cindex.Diagnostic) -> Violation:
    """It is reworded for Ascend C, in which a function without __aicore__ is the host's."""
    notes = (_WRONG_SIDE.search(note.spelling) for note in diagnostic.children)
    message = ": ".join([diagnostic.spelling, *[note[0] for note in notes if note][:1]])
    message = message.replace("__device__", "__aicore__")
    message = _GM.sub("__gm__", message)
    return Violation.at(diagnostic.location, message.replace("__host__ ", "host "))


def in_device_code(kernels: Iterable[Cursor], stack_bytes: int) -> list[Violation]:
    """What the reference forbids in these kernels, and in all that they call."""
    walk = _Walk()
    for kernel in kernels:
        if (used := walk.stack_bytes(kernel)) > stack_bytes:
            walk.found(kernel, f"a stack of {used} bytes, where {stack_bytes} are allowed")
    return walk.faults


def callee_of(node: Cursor) -> Cursor | None:
    """The definition of what `node` calls, if it is a call."""
    called = node.referenced if node.kind == CursorKind.CALL_EXPR else None
    return None if called is None else called.get_definition()


@functools.cache
def _builtin_headers() -> str:
    """stddef.h and the like, which the libclang package lacks."""
    command = [builder.host_compiler(), "-print-file-name=include"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


class _Walk:
    def __init__(self) -> None:
        self.faults: list[Violation] = []
        self._stacks: dict[int, int | None] = {}  # None while a function is being walked.

    def found(self, node: Cursor, fault: str) -> None:
        self.faults.append(Violation.at(node.location, f"device code has {fault}"))

    def stack_bytes(self, function: Cursor) -> int:
        """Checks it and all that it calls, and adds up the variables of the deepest chain."""
        if function.hash in self._stacks:
            if self._stacks[function.hash] is None:
                self.found(function, "recursion")
            return self._stacks[function.hash] or 0
        self._stacks[function.hash] = None
        own = deepest = 0
        is_checked, printed = not function.location.is_in_system_header, set[int]()
        for node in function.walk_preorder():
            if node.kind == CursorKind.CALL_EXPR and node.spelling == "printf":
                printed |= {each.hash for each in node.get_arguments()}  # The host's widens floats.
            if is_checked and node.hash not in printed and (fault := _fault(node)):
                self.found(node, fault)
            own += _object_bytes(node)
            callee = callee_of(node)
            if callee is not None and not Path(callee.location.file.name).is_relative_to(_ASCEND_C):
                deepest = max(deepest, self.stack_bytes(callee))
        self._stacks[function.hash] = own + deepest
        return own + deepest


def _object_bytes(node: Cursor) -> int:
    """The size of a variable, or of a temporary whose member is called."""
    if node.kind == CursorKind.MEMBER_REF_EXPR:
        node = next((n for n in node.walk_preorder() if n.kind == CursorKind.CALL_EXPR), node)
        return max(node.type.get_size(), 0) if node.kind == CursorKind.CALL_EXPR else 0
    if node.kind != CursorKind.VAR_DECL or node.type.kind == TypeKind.LVALUEREFERENCE:
        return 0
    return max(node.type.get_size(), 0)


def _fault(node: Cursor) -> str | None:
    kind = node.kind
    if kind == CursorKind.LAMBDA_EXPR and "__aicore__" in _head_of(node):
        return None
    if kind in _FORBIDDEN:
        return _FORBIDDEN[kind]
    if kind == CursorKind.VAR_DECL and node.storage_class == cindex.StorageClass.STATIC:
        return None if node.type.is_const_qualified() else "a static variable, which cores share"
    if not kind.is_expression():
        return None
    result = node.type.get_canonical().kind
    if result in (TypeKind.DOUBLE, TypeKind.LONGDOUBLE):
        return None if _is_constant(node) else "a double"
    if kind in _CASTS and result in _FLOATS | _UNSIGNED:
        kinds = {result, *(child.type.get_canonical().kind for child in node.get_children())}
        if kinds & _FLOATS and kinds & _UNSIGNED and not _is_constant(node):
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


def _head_of(function: Cursor) -> list[str]:
    """Its words up to its body."""
    return [*itertools.takewhile("{".__ne__, (token.spelling for token in function.get_tokens()))]


def _is_constant(node: Cursor) -> bool:
    """As in `half(0.5)`: the compiler works it out, so the device never sees the conversion."""
    evaluate, dispose = (
        cindex.conf.lib.clang_Cursor_Evaluate,
        cindex.conf.lib.clang_EvalResult_dispose,
    )
    evaluate.argtypes, evaluate.restype = [Cursor], ctypes.c_void_p
    if result := evaluate(node):
        dispose(ctypes.c_void_p(result))
    return bool(result)
