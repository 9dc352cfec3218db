"""The matmuls of a mixture of experts: npu_grouped_matmul and `torch._grouped_mm`."""

import itertools
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from catlass_templates import DType, Problem
from catlass_templates.problem import FLOAT_DTYPES, Role
from catlass_templates.usual_problems import GROUPED_MATMUL, GROUPED_MM
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops.operands import Tensors
from torch_npu_inductor.ops.operator import Call, Operand, first_broken
from torch_npu_inductor.ops.scaled import (
    ScaledOperator,
    dtype_of,
    line_rule,
    scaled_product,
    why_not_without,
)

_SCALES = {Role.SCALE: "scale", Role.TOKEN_SCALE: "per_token_scale"}
MOST_GROUPS = 1024


def rules_of_groups(call: Call) -> dict[str, bool]:
    """For `first_broken`: those of npu_grouped_matmul that hold for any dtype."""
    a, b, along_k = call.a, call.b, call.b.rank == 2

    def lies(x: Operand, transposed: bool) -> bool:
        return min(x.shape) <= 1 or x.is_transposed == transposed

    return {
        **line_rule(call),
        "group_list is int64": call.extras[Role.GROUP_LIST].dtype is int64,
        f"there are {MOST_GROUPS:,} groups at most": call.batch <= MOST_GROUPS,
        "x is transposed if, and only if, the groups are along k": lies(a, along_k),
        "with groups along k, weight is not transposed": not along_k or lies(b, False),
        "each group has one weight": along_k or b.shape[0] == call.batch,
        "x and weight agree in k": a.shape[-1] == b.shape[-2],
    }


class GroupedMatmul(ScaledOperator):
    returns_list = True
    dtypes: tuple[DType, ...] = (*FLOAT_DTYPES, DType.INT8)

    def read(self, given: dict[str, Any]) -> Call:
        lists = [given[name] or [None] for name in ("x", "weight", "bias", *_SCALES.values())]
        a, b, bias, scale, tokens = (tensors[0] for tensors in lists)
        group_list, along_k = given["group_list"], given["group_type"] == 2
        listed = isinstance(group_list, Operand)
        groups = group_list.shape[0] if listed else len(group_list or given["weight"])
        extras = {Role.GROUP_LIST: group_list, Role.SCALE: scale, Role.TOKEN_SCALE: tokens}
        extras = {role: x for role, x in extras.items() if isinstance(x, Operand)}
        call = Call(a, b, bias, extras, groups, lists_sizes=given["group_list_type"] == 1)
        single = all(len(tensors) == 1 for tensors in lists) and given["split_item"] in (2, 3)
        others = [name for name in given if name.startswith(("antiquant", "activation"))]
        others += [name for name in given if name.endswith("_dtype") and name != "output_dtype"]
        if not (single and listed and given["group_type"] in (0, 2)):
            call.why_not = (
                "the kernels take one x, one weight, one output and a tensor as group_list"
            )
        elif reason := why_not_without(given, "offset", "act_type", *others):
            call.why_not = reason
        elif a.dtype == torch.int8 and b.dtype == int32:
            call.why_not = "there are no kernels for W4A8, whose weights are packed in int32"
        elif given["group_list_type"] not in (None, 0, 1):
            call.why_not = "the kernels take a group_list_type of 0 or 1"
        elif (a.rank, b.rank, group_list.rank) != (2, 2 if along_k else 3, 1):
            call.why_not = "its operands have other axes than its group_type needs"
        elif scale is None if a.dtype == torch.int8 else len(extras) > 1:
            call.why_not = "the kernels take int8 with a scale, and other dtypes without"
        elif any(x is not None and x.rank != 2 for x in (bias, scale)):
            call.why_not = "its scale or bias is not a row for each group"
        return call

    def broken_rule(self, call: Call, out: Operand) -> str | None:
        scale, tokens = (call.extras.get(role) for role in _SCALES)
        (m, n, _, groups), dtype = call.sizes, call.a.dtype
        outputs, scales = {dtype}, set[Any]({None})
        biases = {None, float16 if dtype is float16 else float32}
        if dtype is int8:
            outputs, biases = {float16, bfloat16}, {None, int32}
            scales = {bfloat16 if out.dtype is bfloat16 else float32}
            if "950" in DeviceManager(call.a.device).name:
                scales, biases = scales | {float32}, biases | {out.dtype, float32}
        rows = (x.shape == (groups, n) for x in (scale, call.bias) if x)
        is_plain = dtype is not int8 and not call.bias
        return first_broken(
            {
                **rules_of_groups(call),
                "groups along k take neither int8 nor a bias": call.b.rank == 3 or is_plain,
                "the output's dtype goes with x's": out.dtype in outputs,
                "scale's dtype goes with the output's": dtype_of(scale) in scales,
                "bias's dtype goes with the output's": dtype_of(call.bias) in biases,
                "scale and bias have the shape (groups, n)": all(rows),
                "per_token_scale is float32, of the shape (m,)": not tokens
                or (tokens.dtype, tokens.shape) == (float32, (m,)),
            }
        )

    def why_not(self, problem: Problem) -> str | None:
        if problem.dtype not in self.dtypes:
            return f"{self.name} does not take {problem.dtype.value}"
        if not (problem.grouped_along and problem.extra(Role.GROUP_LIST)):
            return f"{self.name} takes an axis to group along, and a group list"
        if bool(problem.extra(Role.SCALE)) != (problem.dtype is DType.INT8):
            return f"{self.name} takes int8 with a scale, and other dtypes without"
        return None

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        given = tensors.by_role(problem)
        return self.targets[0](
            [tensors.a],
            [tensors.b],
            bias=None if tensors.bias is None else [tensors.bias],
            group_list=given[Role.GROUP_LIST],
            split_item=2,
            group_type=2 if problem.grouped_along == "k" else 0,
            group_list_type=int(problem.lists_sizes),
            output_dtype=tensors.out.dtype,
            **{name: [given[role]] for role, name in _SCALES.items() if role in given},
        )[0]

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        a, b, dtype, given = tensors.a, tensors.b, tensors.out.dtype, tensors.by_role(problem)
        ends = given[Role.GROUP_LIST].cumsum(0) if problem.lists_sizes else given[Role.GROUP_LIST]
        spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))
        if problem.grouped_along == "k":
            return torch.stack([scaled_product(a[:, s], b[s]) for s in spans]).to(dtype)
        parts = []
        for group, span in enumerate(spans):
            scale = given[Role.SCALE][group] if Role.SCALE in given else 1
            tokens = given[Role.TOKEN_SCALE][span] if Role.TOKEN_SCALE in given else None
            row = None if tensors.bias is None else tensors.bias[group]
            parts.append(scaled_product(a[span], b[group], row, scale, tokens))
        return torch.cat(parts).to(dtype)


class GroupedMm(GroupedMatmul):
    why_vendor_may_not_win = (
        "it waits for the device to read its offsets, so no graph can capture it"
    )
    returns_list = False
    dtypes = FLOAT_DTYPES

    def read(self, given: dict[str, Any]) -> Call:
        a, b, offsets = given["self"], given["mat2"], given["offs"]
        extras = {Role.GROUP_LIST: offsets} if offsets else {}
        call = Call(a, b, None, extras, (offsets or a).shape[0])
        call.why_not = why_not_without(given, "bias")
        if a.rank != 2 or not offsets:
            call.why_not = (
                "the kernels take groups along m or k, for which the first operand has two axes"
            )
        return call

    def broken_rule(self, call: Call, out: Operand) -> str | None:
        return None  # Its shape function has all of torch's own checks.

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        return self.targets[0](tensors.a, tensors.b, tensors.by_role(problem)[Role.GROUP_LIST])


_VENDOR = torch.ops.npu.npu_grouped_matmul
OPERATORS = [
    GroupedMatmul(GROUPED_MATMUL, _VENDOR.default, _VENDOR.List),
    GroupedMm(GROUPED_MM, torch.ops.aten._grouped_mm.default),
]
