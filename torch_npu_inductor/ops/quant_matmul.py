"""torch_npu's int8 matmul."""

import math
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem
from catlass_templates.families.quant_grouped import QUANT_MATMUL
from catlass_templates.problem import Role
from torch_npu_inductor.ops.operands import Tensors, dtype_name
from torch_npu_inductor.ops.operator import Call
from torch_npu_inductor.ops.scaled import ScaledOperator, scaled_product, why_not_without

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
        elif max(a.rank, b.rank) > 3 and not call.folds_rows:
            call.why_not = "it has more than one batch axis"
        elif tokens and tokens.shape != a.shape[-2:-1]:
            call.why_not = "the shape of pertoken_scale is not (m,)"
        return call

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
