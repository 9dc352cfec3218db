"""Products that keep their sums' dtype: mm and its kin with `out_dtype`, and `torch._int_mm`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem
from torch_npu_inductor.ops import mm
from torch_npu_inductor.ops.mm import Matmul
from torch_npu_inductor.ops.operands import Tensors
from torch_npu_inductor.ops.operator import Call, Operator

aten = torch.ops.aten
INT_MM = "_int_mm"
DTYPE_OPS = ("mm.dtype", "addmm.dtype", "bmm.dtype", "baddbmm.dtype")


class WideMatmul(Matmul):
    inductor_lowers_it = False  # torch_npu's lowerings lack `out_dtype`.
    sum_dtype = DType.FLOAT32

    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        wider = None if dtype is self.sum_dtype else self.sum_dtype
        return dataclasses.replace(super().example(m, n, k, dtype, layout, batch), out_dtype=wider)

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        return self.targets[0](*tensors.aten_inputs, tensors.out.dtype, **self._scalars(problem))


class MixedAddmm(WideMatmul):
    """`addmm` of 16-bit matrices and a float32 tensor, whose dtype torch_npu gives the result."""

    def __init__(self, name: str, owner: Operator) -> None:
        super().__init__(name, aten.addmm.dtype)
        self.targets = ()
        owner.variants.append(self)

    def claims(self, given: dict[str, Any]) -> bool:
        is_short = given["mat1"].dtype in (torch.float16, torch.bfloat16)
        return is_short and given["self"].dtype == torch.float32

    def read(self, given: dict[str, Any]) -> Call:
        return super().read(given | {"out_dtype": torch.float32})

    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        usual = super().example(m, n, k, dtype, layout, batch)
        return dataclasses.replace(usual, bias=usual.out, bias_dtype=usual.out_dtype)

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        return aten.addmm.dtype(*tensors.aten_inputs, torch.float32, **self._scalars(problem))


class IntMm(WideMatmul):
    has_vendor = False  # torch_npu copies its operands to the CPU.
    dtypes = (DType.INT8,)
    sum_dtype = DType.INT32

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        return self.targets[0](tensors.a, tensors.b)

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        return (tensors.a.double() @ tensors.b.double()).long().int()


def _overload(name: str) -> Any:
    return getattr(aten, name.partition(".")[0]).dtype


OPERATORS = [
    *(WideMatmul(op, _overload(op)) for op in DTYPE_OPS),
    MixedAddmm("addmm.mixed", next(x for x in mm.OPERATORS if x.name == "addmm")),
    IntMm(INT_MM, aten._int_mm.default),
]
