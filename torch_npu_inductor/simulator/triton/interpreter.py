"""Triton's interpreter, with what torch_npu's kernels need beyond it.

triton-ascend allows blocks of any size. Stock Triton's interpreter also mishandles bf16 and fp8,
and it combines a reduction's elements one at a time in Python.
"""

import ast
import collections
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.simulator import runtime
from torch_npu_inductor.simulator.clock import vector_work
from torch_npu_inductor.simulator.clock.triton_work import Work
from torch_npu_inductor.simulator.operands import Operand

if not hasattr(interpreter, "_LangPatchScope"):
    raise SetupError(
        f"The simulator needs Triton 3.6 or later, and this is {triton.__version__}. "
        "Run `pip install --upgrade triton`."
    )

_Handle = interpreter.TensorHandle
_TYPES = {
    torch.bool: tl.int1,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    **{
        getattr(torch, name): getattr(tl, name)
        for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
    },
    **{
        getattr(torch, name): getattr(tl, name)
        for name in ("float16", "bfloat16", "float32", "float64")
    },
}
_TORCH_TYPES = {triton_type: dtype for dtype, triton_type in _TYPES.items()}
# numpy lacks these, so Triton keeps their bits.
_BITS = {
    torch.bfloat16: torch.uint16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}
_PROGRAMS_SAMPLED = 4
_CAST_BY_TORCH = {"bf16", "fp16", "fp8e4nv", "fp8e5"}


class Int64(int):
    """An argument that the kernel's signature makes 64 bits wide, however small it is."""


def run(
    kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], timing_only: bool = False
) -> Work:
    """Runs a `triton.jit` function on device memory.

    If only its time is wanted, a few programs from all over a large grid stand for the rest.
    """
    _Builder.vector_elements, _Builder.traffic = 0, collections.Counter()
    _Builder.writes_integers = False
    programs, scale = list(itertools.product(*map(range, grid))), 1.0
    if timing_only and len(programs) > _PROGRAMS_SAMPLED:
        middles = (np.arange(_PROGRAMS_SAMPLED) + 0.5) * len(programs) / _PROGRAMS_SAMPLED
        sample = [programs.pop(int(place)) for place in reversed(middles)]
        _execute(kernel, grid, sample, arguments, _Builder)
        if not _Builder.writes_integers:
            programs, scale = [], math.prod(grid) / len(sample)
    _execute(kernel, grid, programs, arguments, _Builder)
    traffic = {access: round(size * scale) for access, size in _Builder.traffic.items()}
    passes = round(_Builder.vector_elements * scale)
    return Work.of(passes, traffic, arguments, _Builder.writes_integers)


def rehearse(kernel: Any, arguments: dict[str, Any]) -> None:
    """Runs one program with no access to memory, which checks its types and shapes."""
    _execute(kernel, (1, 1, 1), [(0, 0, 0)], arguments, _BuilderWithoutMemory)


def placeholder(kind: str) -> Any:
    """An argument for `rehearse`, given its type in a Triton signature."""
    dtype = tl.str_to_ty(kind, None)
    if not dtype.is_ptr():
        return 3.0 if dtype.is_floating() else 3
    return Operand(0, _TORCH_TYPES[dtype.element_ty], (), ())


def _execute(
    kernel: Any,
    grid: tuple[int, ...],
    programs: list[tuple[int, ...]],
    arguments: dict[str, Any],
    kind: type,
) -> None:
    builder = interpreter.interpreter_builder
    with _interpreting(kind), np.errstate(all="ignore"):
        values = {p.name: _parameter(p, arguments[p.name]) for p in kernel.params}
        builder.set_grid_dim(*grid)
        for index in programs:
            builder.set_grid_idx(*index)
            kernel(**values)


def apply_torch(name: str, function: Callable[..., torch.Tensor], *args: Any) -> Any:
    """An elementwise torch function of Triton tensors and numbers."""
    handles = [interpreter.interpreter_semantic.to_tensor(arg).handle for arg in args]
    tensors = [_to_torch(handle) for handle in handles]
    result = _from_torch(function(*tensors))
    _charge(name, result)
    is_block = any(isinstance(arg, tl.tensor) and arg.type.is_block() for arg in args)
    return _block(result.data, result.dtype) if is_block else tl.tensor(result, result.dtype)


def _charge(function: str, *operands: Any) -> None:
    if operands[0].dtype.is_floating():
        with_scalar = not all(any(operand.data.strides) for operand in operands)
        _Builder.vector_elements += operands[0].data.size * vector_work.passes(
            function, with_scalar
        )


def _parameter(parameter: Any, argument: Any) -> Any:
    if parameter.is_constexpr:
        return None if argument is None else tl.constexpr(argument)
    if isinstance(argument, Int64):
        return interpreter.interpreter_semantic.scalar_constant(int(argument), tl.int64)
    if parameter.annotation_type and isinstance(argument, int | float):
        dtype = tl.str_to_ty(parameter.annotation_type, None)
        return interpreter.interpreter_semantic.scalar_constant(argument, dtype)
    return _value(argument)


def _value(argument: Any) -> Any:
    if argument is None or isinstance(argument, str | tl.dtype | tl.constexpr):
        return argument
    if isinstance(argument, list):
        return tl.tuple([_value(item) for item in argument])
    if not isinstance(argument, Operand):
        return interpreter.interpreter_semantic.to_tensor(argument, False)
    pointer = tl.pointer_type(_TYPES[argument.dtype])
    return tl.tensor(_Handle(np.array([argument.address], np.uint64), pointer), pointer)


def _block(data: Any, dtype: Any) -> Any:
    return tl.tensor(_Handle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _to_torch(handle: Any) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(handle.data))
    dtype = _TORCH_TYPES.get(handle.dtype)
    return tensor.view(dtype) if dtype in _BITS else tensor


def _from_torch(tensor: torch.Tensor) -> Any:
    bits = tensor.view(_BITS[tensor.dtype]) if tensor.dtype in _BITS else tensor
    return _Handle(bits.numpy(), _TYPES[tensor.dtype])


class _Builder(interpreter.InterpreterBuilder):
    """Converts and computes bf16 by value, and refuses addresses outside device memory."""

    vector_elements = 0
    writes_integers = False
    traffic: collections.Counter[tuple[str, int]]
    """Bytes, by direction and by the lowest address of an access."""

    def cast_impl(self, source: Any, target: Any) -> Any:
        _charge("cast", source)
        if not {source.dtype.scalar.name, target.scalar.name} & _CAST_BY_TORCH:
            return super().cast_impl(source, target)
        return _from_torch(_to_torch(source).to(_TORCH_TYPES[target.scalar]))

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        return self.cast_impl(source, target)

    def create_splat(self, block_type: Any, scalar: Any) -> Any:
        """Without strides, which is quicker and tells `_charge` that this is still a scalar."""
        value = scalar.data.reshape(()).astype(interpreter._get_np_dtype(scalar.dtype))
        data = np.broadcast_to(value, [int(size) for size in block_type.shape])
        return _Handle(data, scalar.dtype.scalar)

    def get_bf16(self, value: float) -> Any:
        return _from_torch(torch.tensor([value], dtype=torch.bfloat16))

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            _charge(operation.__name__, left, right)
            result = super().binary_op(left, right, operation)
            # Triton leaves a comparison its operands' type.
            return _Handle(result.data, tl.int1) if result.data.dtype == np.bool_ else result
        left, right = (self.cast_impl(side, tl.float32) for side in (left, right))
        return self._narrowed(self.binary_op(left, right, operation))

    def unary_op(self, operand: Any, operation: Any) -> Any:
        if operand.dtype.scalar != tl.bfloat16:
            _charge(operation.__name__, operand)
            return super().unary_op(operand, operation)
        return self._narrowed(self.unary_op(self.cast_impl(operand, tl.float32), operation))

    def ternary_op(self, first: Any, second: Any, third: Any, operation: Any) -> Any:
        _charge("select", third)
        return super().ternary_op(first, second, third, operation)

    def _narrowed(self, result: Any) -> Any:
        return result if result.dtype == tl.int1 else self.cast_impl(result, tl.bfloat16)

    def create_erf(self, operand: Any) -> Any:
        _charge("erf", operand)
        return _from_torch(_to_torch(operand).erf())

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        _access("read", pointers, mask)
        return super().create_masked_load(pointers, mask, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _access("write", pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(
        self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any
    ) -> Any:
        _access("write", pointers, mask)
        return super().create_atomic_rmw(operation, pointers, value, mask, *rest)


class _BuilderWithoutMemory(_Builder):
    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        dtype = _TORCH_TYPES[pointers.get_element_ty()]
        return _from_torch(torch.ones(pointers.data.shape, dtype=dtype))

    def create_masked_store(self, *args: Any) -> None:
        """Stores nothing."""

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, *rest: Any) -> Any:
        return value


def _access(direction: str, pointers: Any, mask: Any) -> None:
    """Checks a load or a store, and counts its bytes."""
    _Builder.writes_integers |= direction == "write" and not pointers.get_element_ty().is_floating()
    used = pointers.data if mask.data.all() else pointers.data[mask.data]
    if used.size == 0:
        return
    first, last = int(used.min()), int(used.max())
    device, base, size = ctypes.c_int32(), ctypes.c_size_t(), ctypes.c_size_t()
    runtime.load().npuSimFindAllocation(
        ctypes.c_void_p(first), *map(ctypes.byref, (device, base, size))
    )
    if last >= base.value + size.value:
        raise IndexError(f"addresses {first:#x} to {last:#x} are not in one device allocation")
    itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    _Builder.traffic[direction, first] += min(used.size * itemsize, last + itemsize - first)


def _combine(ops: Any, inputs: Any, left: list[Any], right: list[Any]) -> list[Any]:
    """The combining function of a reduction or a scan, applied to whole arrays."""
    sides = zip([*left, *right], [*inputs, *inputs], strict=True)
    results = ops.combine_fn(*(_block(data, like.dtype) for data, like in sides))
    results = [results] if isinstance(results, tl.tensor) else results
    return [result.handle.data for result in results]


def _reduce(ops: Any, inputs: Any) -> list[Any]:
    """Combines neighbours until one element is left, which keeps their order."""
    whole = ops.axis is None
    arrays = [x.handle.data for x in inputs]
    rank = arrays[0].ndim
    arrays = [a.reshape(-1) if whole else np.moveaxis(a, ops.axis, 0) for a in arrays]
    while (count := len(arrays[0])) > 1:
        paired = count - count % 2
        halves = ([a[start:paired:2] for a in arrays] for start in (0, 1))
        merged = _combine(ops, inputs, *halves)
        arrays = [np.concatenate([m, a[paired:]]) for m, a in zip(merged, arrays, strict=True)]
    if not ops.keep_dims:
        arrays = [a[0] for a in arrays]
    else:
        arrays = [a.reshape((1,) * rank) if whole else np.moveaxis(a, 0, ops.axis) for a in arrays]
    return [ops.to_tensor(a, like.dtype) for a, like in zip(arrays, inputs, strict=True)]


def _scan(ops: Any, inputs: Any) -> list[Any]:
    """Each pass doubles how far back an element's running value reaches."""
    arrays = [np.moveaxis(x.handle.data, ops.axis, 0) for x in inputs]
    reach = 1
    while reach < len(arrays[0]):
        merged = _combine(ops, inputs, [a[:-reach] for a in arrays], [a[reach:] for a in arrays])
        arrays = [np.concatenate([a[:reach], m]) for a, m in zip(arrays, merged, strict=True)]
        reach *= 2
    pairs = zip(arrays, inputs, strict=True)
    return [ops.to_tensor(np.moveaxis(a, 0, ops.axis), like.dtype) for a, like in pairs]


def _arange(start: Any, end: Any) -> Any:
    return _block(np.arange(int(start), int(end), dtype=np.int32), tl.int32)


def _extreme(stock: Any, keeping_nan: Any) -> Callable[..., Any]:
    """`tl.max` or `tl.min` with triton-ascend's `propagate_nan`."""

    def extreme(x: Any, axis: Any = None, *args: Any, propagate_nan: Any = False, **kw: Any) -> Any:
        if not propagate_nan:
            return stock(x, axis, *args, **kw)
        return tl.reduce(
            x, axis, lambda a, b: keeping_nan(a, b, propagate_nan=tl.PropagateNan.ALL), **kw
        )

    return extreme


class _WithLoopCounters(interpreter.ASTTransformer):
    """As in the compiler, a counter is a tensor as wide as its bounds, unless it is unrolled."""

    def visit_For(self, node: ast.For) -> ast.AST:
        if isinstance(node.target, ast.Name) and "static_range" not in ast.unparse(node.iter):
            is_range = ast.unparse(node.iter).startswith(("range(", "tl.range("))
            bounds = getattr(node.iter, "args", []) if is_range else []
            zeros = "".join(f" + 0 * {x.id}" for x in bounds if isinstance(x, ast.Name))
            node.body.insert(0, ast.parse(f"{node.target.id} = {node.target.id}{zeros}").body[0])
        return self.generic_visit(node)


class _Rewriter(interpreter.FunctionRewriter):
    ast_transformer = _WithLoopCounters()


def _call_jit_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    if "_interpreted" not in vars(function):
        function._interpreted = _Rewriter(function.fn).rewrite_ast()
    return function._interpreted(*args, **kwargs)


@functools.cache
def _replacements() -> list[tuple[Any, str, Any]]:
    """Every attribute that interpreting changes. Triton works its own out slowly, so just once."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patched = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    builder = interpreter.interpreter_builder
    return [
        *((owner, name, value) for (owner, name), value in patched.items()),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (triton.JITFunction, "__call__", _call_jit_function),
        (interpreter.ReduceOps, "apply_impl", _reduce),
        (interpreter.ScanOps, "generic_scan", _scan),
        (tl, "arange", _arange),
        (tl.tensor, "__index__", lambda x: int(x.handle.data.item())),  # For Triton 3.6.
        (tl, "max", _extreme(tl.max, patched[tl, "maximum"])),
        (tl, "min", _extreme(tl.min, patched[tl, "minimum"])),
        (tl.core, "validate_block_shape", math.prod),
    ]


@contextlib.contextmanager
def _interpreting(builder_class: type) -> Iterator[None]:
    scope = interpreter._LangPatchScope()
    try:
        for replacement in _replacements():
            scope.set_attr(*replacement)
        scope.set_attr(interpreter.interpreter_builder, "__class__", builder_class)
        yield
    finally:
        scope.restore()
