"""Lowers npu_quant_matmul, npu_grouped_matmul and `torch._grouped_mm` to the winner of a tuning."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_npu  # noqa: F401 - It defines torch.ops.npu.
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

from catlass_templates import DType
from catlass_templates.families.quant_grouped import GROUPED_MATMUL, GROUPED_MM, QUANT_MATMUL
from torch_npu_inductor.inductor import switches
from torch_npu_inductor.inductor.graph_matmuls import GraphMatmuls
from torch_npu_inductor.inductor.hints import dtype_name, hints, in_memory
from torch_npu_inductor.inductor.site import Site, why_not_tuned
from torch_npu_inductor.results import untimed
from torch_npu_inductor.tuning.operands import Tensors
from torch_npu_inductor.tuning.quant_grouped import describe

Arguments = dict[str, Any]

_DTYPES = {dtype.value for dtype in DType}


@dataclass
class _Call:
    """A call's IR operands in the order that our kernels take them. `why_not` if none can."""

    a: Any
    b: Any
    bias: Any
    extras: Sequence[Any]
    batch: int
    why_not: str | None
    lists_sizes: bool = False

    @property
    def inputs(self) -> list[Any]:
        return [x for x in (self.a, self.b, self.bias, *self.extras) if x is not None]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        m, k = hints(self.a.get_size()[-2:])
        return m, hints(self.b.get_size())[-1], k, self.batch


def lowerings() -> dict[Any, Callable[..., Any]]:
    """Entries for Inductor's `user_lowerings`."""
    readers = {
        torch.ops.npu.npu_quant_matmul.default: (QUANT_MATMUL, _read_quant_matmul),
        torch.ops.npu.npu_grouped_matmul.default: (GROUPED_MATMUL, _read_grouped_matmul),
        torch.ops.npu.npu_grouped_matmul.List: (GROUPED_MATMUL, _read_grouped_matmul),
        torch.ops.aten._grouped_mm.default: (GROUPED_MM, _read_grouped_mm),
    }
    return {op: functools.partial(_lower, op, *reader) for op, reader in readers.items()}


def _lower(
    overload: Any, op: str, read: Callable[[Arguments], _Call], *args: Any, **kwargs: Any
) -> Any:
    names = [argument.name for argument in overload._schema.arguments]
    call = read(dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs)
    if call.a.get_device().type != "npu":
        return None
    traced = V.graph.current_node.meta["val"]
    stands_aside = switches.why_stand_aside()
    if reason := stands_aside or why_not_tuned() or call.why_not or _why_no_problem(call, traced):
        dtype = dtype_name(call.a.get_dtype())
        GraphMatmuls.of(V.graph).add(untimed(op, call.sizes, dtype, reason))
    elif (out := _tune(op, call, traced[0] if op == GROUPED_MATMUL else traced)) is not None:
        return [out] if op == GROUPED_MATMUL else out
    if stands_aside:
        return None
    return lowering.fallback_handler(overload, add_to_fallback_set=False)(*args, **kwargs)


def _why_no_problem(call: _Call, traced: Any) -> str | None:
    out = traced if isinstance(traced, torch.Tensor) else traced[0]
    for name in map(dtype_name, [out.dtype, *(x.get_dtype() for x in call.inputs)]):
        if name not in _DTYPES:
            return f"there are no CATLASS kernels for {name}"
    if call.a.get_dtype() != call.b.get_dtype():
        return "its two matrices differ in dtype"
    if len({x.get_device() for x in call.inputs}) > 1:
        return "its operands are on different devices"
    return "one of its sizes is 0" if 0 in call.sizes else None


def _tune(op: str, call: _Call, traced: torch.Tensor) -> Any | None:
    """Our kernel's output, or None if the vendor's operator wins."""
    shape = ir.convert_shape_to_inductor(traced.shape)
    size = shape
    if op == QUANT_MATMUL and _rows_fold(call):
        size = [math.prod(shape[:-1]), shape[-1]]
        call.a = lowering.view(call.a, [size[0], call.a.get_size()[-1]])
    strides = ir.FlexibleLayout.contiguous_strides(size)
    layout = ir.FixedLayout(traced.device, traced.dtype, size, strides)
    inputs = [in_memory(x) for x in call.inputs]
    out, a, b, *more = map(_on_meta, [layout, *(x.get_layout() for x in inputs)])
    bias = None if call.bias is None else more.pop(0)
    problem = describe(op, Tensors(out, a, b, bias, tuple(more)), call.lists_sizes)
    site = Site(problem, inputs, layout)
    result = site.emit(site.tune())
    return result if result is None or size is shape else lowering.view(result, shape)


def _on_meta(layout: ir.Layout) -> torch.Tensor:
    size, strides = hints(layout.size), hints(layout.stride)
    with _disable_current_modes():
        return torch.empty_strided(size, strides, dtype=layout.dtype, device="meta")


def _rank(operand: Any) -> int:
    return len(operand.get_size())


def _same(size: Sequence[Any], other: Sequence[Any]) -> bool:
    return hints(size) == hints(other)


def _why_not_without(given: Arguments, *names: str) -> str | None:
    used = [name for name in names if isinstance(given[name], ir.IRNode) or given[name]]
    return f"the kernels take no {used[0]}" if used else None


def _rows_fold(call: _Call) -> bool:
    """Whether all matrices of `a` meet the same weights, scales and bias."""
    one_bias = call.bias is None or _rank(call.bias) == 1
    return _rank(call.a) > 2 and _rank(call.b) == 2 and len(call.extras) == 1 and one_bias


def _read_quant_matmul(given: Arguments) -> _Call:
    a, b, token_scale = given["x1"], given["x2"], given["pertoken_scale"]
    extras = [x for x in (given["scale"], token_scale) if x is not None]
    batch = max(math.prod(hints(x.get_size()[:-2])) for x in (a, b))
    call = _Call(a, b, given["bias"], extras, batch, None)
    packed = "x1_dtype", "x2_dtype", "scale_dtype", "pertoken_scale_dtype"
    if reason := _why_not_without(given, "offset", "group_sizes", "y_scale", *packed):
        call.why_not = reason
    elif a.get_dtype() != torch.int8:
        call.why_not = f"the kernels take int8, not {dtype_name(a.get_dtype())}"
    elif max(_rank(a), _rank(b)) > 3 and not _rows_fold(call):
        call.why_not = "it has more than one batch axis"
    elif token_scale is not None and not _same(token_scale.get_size(), a.get_size()[-2:-1]):
        call.why_not = "the shape of pertoken_scale is not (m,)"
    return call


def _read_grouped_matmul(given: Arguments) -> _Call:
    lists = [given[name] or [None] for name in ("x", "weight", "bias", "scale", "per_token_scale")]
    a, b, bias, scale, token_scale = (tensors[0] for tensors in lists)
    group_list, along_k = given["group_list"], given["group_type"] == 2
    listed = isinstance(group_list, ir.IRNode)
    groups = hints(group_list.get_size())[0] if listed else len(group_list or given["weight"])
    extras = [x for x in (group_list, scale, token_scale) if x is not None]
    call = _Call(a, b, bias, extras, groups, None, given["group_list_type"] == 1)
    single = all(len(tensors) == 1 for tensors in lists) and given["split_item"] in (2, 3)
    others = [name for name in given if name.startswith(("antiquant", "activation"))]
    others += [name for name in given if name.endswith("_dtype") and name != "output_dtype"]
    if not (single and listed and given["group_type"] in (0, 2)):
        call.why_not = "the kernels take one x, one weight, one output and a tensor as group_list"
    elif reason := _why_not_without(given, "offset", "act_type", *others):
        call.why_not = reason
    elif given["group_list_type"] not in (None, 0, 1):
        call.why_not = "the kernels take a group_list_type of 0 or 1"
    elif (_rank(a), _rank(b), _rank(group_list)) != (2, 2 if along_k else 3, 1):
        call.why_not = "its operands have other axes than its group_type needs"
    elif scale is None if a.get_dtype() == torch.int8 else len(extras) > 1:
        call.why_not = "the kernels take int8 with a scale, and other dtypes without"
    elif any(x is not None and _rank(x) != 2 for x in (bias, scale)):
        call.why_not = "its scale or bias is not a row for each group"
    return call


def _read_grouped_mm(given: Arguments) -> _Call:
    a, b, offsets = given["self"], given["mat2"], given["offs"]
    groups = hints((a if offsets is None else offsets).get_size())[0]
    why_not = _why_not_without(given, "bias")
    if _rank(a) != 2:
        why_not = "the kernels take groups along m or k, for which the first operand has two axes"
    return _Call(a, b, None, [offsets], groups, why_not)
