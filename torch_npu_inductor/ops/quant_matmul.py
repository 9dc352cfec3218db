"""torch_npu's int8 matmul."""

import math
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int32, int64

from catlass_templates import DType, Problem
from catlass_templates.problem import Role
from catlass_templates.usual_problems import QUANT_MATMUL
from torch_npu_inductor.ops.operands import Tensors, dtype_name
from torch_npu_inductor.ops.operator import Call, Operand, first_broken
from torch_npu_inductor.ops.scaled import (
    ScaledOperator,
    dtype_of,
    line_rule,
    scaled_product,
    why_not_without,
)

_PACKED = "x1_dtype", "x2_dtype", "scale_dtype", "pertoken_scale_dtype"


class QuantMatmul(ScaledOperator):
    def read(self, given: dict[str, Any]) -> Call:
        a, b, bias, tokens = (given[name] for name in ("x1", "x2", "bias", "pertoken_scale"))
        extras = {Role.SCALE: given["scale"]} | ({Role.TOKEN_SCALE: tokens} if tokens else {})
        call = Call(a, b, bias, extras, max(math.prod(x.shape[:-2]) for x in (a, b)))
        # Then all matrices of `a` meet the same weights, scales and bias.
        call.folds_rows = a.rank > 2 == b.rank and not tokens and (not bias or bias.rank == 1)
        if reason := why_not_without(given, "offset", "group_sizes", "y_scale", *_PACKED):
            call.why_not = reason
        elif a.dtype != torch.int8:
            call.why_not = f"the kernels take int8, not {dtype_name(a.dtype)}"
        elif not all(2 <= x.rank <= 6 for x in (a, b)):
            call.why_not = "its matrices do not have 2 to 6 axes"
        elif max(a.rank, b.rank) > 3 and not call.folds_rows:
            call.why_not = "it has more than one batch axis"
        elif tokens and tokens.shape != a.shape[-2:-1]:
            call.why_not = "the shape of pertoken_scale is not (m,)"
        return call

    def broken_rule(self, call: Call, out: Operand) -> str | None:
        scale, tokens = call.extras[Role.SCALE], call.extras.get(Role.TOKEN_SCALE)
        bias, n = dtype_of(call.bias), call.b.shape[-1]
        scales, biases = {float32, bfloat16}, {None, int32}
        if out.dtype is float16:
            scales = {float32} if tokens else {float32, int64}
        if out.dtype is bfloat16 or tokens:
            biases |= {out.dtype, float32}
        # Where rows are folded, `out` has lost its batch axes, and the bias has but one.
        rows = [(n,), (*out.shape[:-2], 1, n)] if out.rank <= 3 else [(n,)]
        outputs = (float16, bfloat16) if tokens else (float16, bfloat16, int32)
        return first_broken(
            {
                **line_rule(call),
                f"it gives no {dtype_name(out.dtype)} here": out.dtype in outputs,
                "scale has the shape (1,) or (n,)": scale.shape in ((1,), (n,)),
                "scale's dtype goes with the output's": scale.dtype in scales,
                "pertoken_scale is float32": dtype_of(tokens) in (None, float32),
                "bias's dtype goes with the output's": bias in biases,
                "bias is one row, or one for each matrix": not call.bias or call.bias.shape in rows,
            }
        )

    def why_not(self, problem: Problem) -> str | None:
        if problem.dtype is not DType.INT8:
            return f"{self.name} does not take {problem.dtype.value}"
        if problem.batch > 1 and not problem.out.batch:
            return f"{self.name} has no batch, but batch is {problem.batch}"
        if problem.grouped_along or not problem.extra(Role.SCALE):
            return f"{self.name} takes a scale, and no groups"
        return None

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        given = tensors.by_role(problem)
        return torch.ops.npu.npu_quant_matmul(
            *(tensors.a, tensors.b, given[Role.SCALE]),
            pertoken_scale=given.get(Role.TOKEN_SCALE),
            bias=tensors.bias,
            output_dtype=tensors.out.dtype,
        )

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        given = tensors.by_role(problem)
        scales = given[Role.SCALE], given.get(Role.TOKEN_SCALE)
        return scaled_product(tensors.a, tensors.b, tensors.bias, *scales).to(tensors.out.dtype)


OPERATORS = [QuantMatmul(QUANT_MATMUL, torch.ops.npu.npu_quant_matmul.default)]
