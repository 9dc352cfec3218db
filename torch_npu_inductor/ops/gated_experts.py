"""The vendor's one call for the gate and up projections of 8-bit experts, which quantises again.

It is a fusion of a grouped matmul. The vendor's call verifies our kernels, and races them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem
from catlass_templates.chips import ASCEND_950
from catlass_templates.graph.fusion import Fusion
from catlass_templates.problem import Format, Role
from catlass_templates.usual_problems import GROUPED_MATMUL, gated_experts
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import epilogues, fused, mx
from torch_npu_inductor.ops.operands import Fenced, Operands, Tensors, torch_dtype
from torch_npu_inductor.ops.operator import Call, Operand, Operator, first_broken
from torch_npu_inductor.ops.scaled import why_not_without

NAME = "npu_grouped_matmul_swiglu_quant_v2"
OF_VLLM_ASCEND = "grouped_matmul_swiglu_quant_weight_nz"
_MX_MODE, _FLOAT32 = 2, 6
_WIDEST_ON_ATLAS = 10240


class GatedExperts(fused.FusedOperator):
    """Its `product` is both of its outputs."""

    def __init__(self, operators: dict[str, Operator]) -> None:
        super().__init__(operators, GROUPED_MATMUL)
        self.reported_as, self.vendor_name = NAME, f"npu.{NAME}"

    def read(self, given: dict[str, Any]) -> tuple[Call, Fusion | str]:
        """A call of torch_npu's operator or vllm-ascend's, and its fusion or why it has none."""
        weights, scales = (_as_list(given[name]) for name in ("weight", "weight_scale"))
        grouped = self._operators[GROUPED_MATMUL]
        as_grouped = {"scale": scales, "per_token_scale": [given["x_scale"]], "split_item": 2}
        as_grouped |= {name: given.get(name) for name in ("group_list", "group_list_type")}
        as_grouped |= {name: given.get(name) for name in ("x_dtype", "weight_dtype")}
        as_grouped |= {"scale_dtype": given.get("weight_scale_dtype"), "group_type": 0}
        as_grouped |= {"per_token_scale_dtype": given.get("x_scale_dtype")}
        call = grouped.read_call(grouped.targets[0], ([given["x"]], weights), as_grouped)
        if reason := call.why_no_problem() or _why_not(given, call):
            return call, reason
        # The grouped matmul has the same rules for its operands if its output is float16.
        m, n, *_ = call.sizes
        problem = grouped.read_problem(call, Operand((m, n), (n, 1), torch.float16, call.a.device))
        return call, gated_experts(problem) if isinstance(problem, Problem) else problem

    def untuned(self, call: Call, reason: str) -> Any:
        result = self._operators[GROUPED_MATMUL].untuned(call, reason)
        return dataclasses.replace(result, op=self.reported_as, kernel=self.vendor_name)

    def operands(self, fusion: Fusion, device: torch.device) -> Operands:
        (matmul,) = fusion.matmuls
        made = self._operators[matmul.op].operands(matmul, device)
        outputs = [
            Fenced(shape, (shape[1], 1), dtype, device)
            if dtype in (DType.INT8, DType.FLOAT32)
            else _Bytes(shape, dtype, device)
            for shape, dtype in _outputs(fusion)
        ]
        own = Fusion.of(matmul).of_matmul(0, made.fenced)
        fenced: Any = Tensors.of(fusion, fusion.in_order([own], (), outputs))
        return Operands(fusion, *fenced)

    def product(self, fusion: Fusion, tensors: Tensors) -> Any:
        (matmul,), own = fusion.matmuls, fusion.of_matmul(0, tensors.in_order)
        options = {"group_list_type": int(matmul.lists_sizes)}
        if matmul.dtype is not DType.INT8:
            options |= dict.fromkeys(("dequant_mode", "quant_mode"), _MX_MODE)
            options |= dict.fromkeys(("weight_scale_dtype", "x_scale_dtype"), mx.E8M0)
            options |= {"quant_dtype": mx.NAMES_OF[torch.float8_e4m3fn][0]}
        operands = [own[Role.WEIGHT]], [own[Role.SCALE]], own[Role.TOKEN_SCALE]
        return getattr(torch.ops.npu, NAME)(tensors.a, *operands, own[Role.GROUP_LIST], **options)

    def product_on_host(self, fusion: Fusion, tensors: Tensors) -> Tensor:
        """The value before it is quantised."""
        leaves = epilogues.leaves(fusion, [super().product_on_host(fusion, tensors)], ())
        return epilogues.evaluate(fusion.stores[0].node, leaves)

    def compute(self, fusion: Fusion, tensors: Tensors) -> None:
        outputs = fusion.with_role(Role.OUTPUT, tensors.in_order)
        for out, result in zip(outputs, self.product(fusion, tensors), strict=True):
            out.view(torch.int8).copy_(result.view(out.shape).view(torch.int8))


def empty_results(fusion: Fusion, beside: Tensor) -> list[Tensor]:
    """As kernels take them. The vendor's int8 scales have one axis."""
    return [beside.new_empty(shape, dtype=torch_dtype(dtype)) for shape, dtype in _outputs(fusion)]


def _outputs(fusion: Fusion) -> list[tuple[tuple[int, ...], DType]]:
    return [
        ((*fusion.shape_of(x), *[2] * (x.dtype is DType.FLOAT8_E8M0FNU)), x.dtype)
        for x in fusion.stores
    ]


def _as_list(given: Any) -> Sequence[Operand]:
    return [given] if isinstance(given, Operand) else given or [None]


def _why_not(given: dict[str, Any], call: Call) -> str | None:
    others = "bias", "offset", "swiglu_limit", "smooth_scale", "weight_assist_matrix"
    if reason := why_not_without(given, *others):
        return reason
    (_, n, k, _), is_int8 = call.sizes, call.a.dtype is torch.int8
    modes = {given.get(name) or 0 for name in ("dequant_mode", "quant_mode")}
    if is_int8:
        is_usual = modes == {0} and given.get("quant_dtype") in (None, 0, 1)
        is_usual &= call.extras[Role.SCALE].dtype is torch.float32
    else:
        is_usual = modes == {_MX_MODE} and given.get("weight_scale_dtype") is not None
        is_usual &= given.get("quant_dtype") in mx.NAMES_OF[torch.float8_e4m3fn]
    if not is_usual or not (is_int8 or call.variant):
        return "the kernels take int8 with float32 scales, or MXFP8 that becomes float8_e4m3fn"
    if given.get("dequant_dtype") not in (None, 0, _FLOAT32):
        return "the kernels take only float32 as dequant_dtype"
    on_atlas = DeviceManager(call.a.device).chip.arch != ASCEND_950
    is_whole = call.b.format is Format.FRACTAL_NZ and n % 32 == k % 16 == 0
    rule = first_broken(
        {
            "weight is in FRACTAL_NZ, and of whole fractals": is_whole or not on_atlas,
            f"n is {_WIDEST_ON_ATLAS:,} at most": n <= _WIDEST_ON_ATLAS or not on_atlas,
        }
    )
    return rule and f"the vendor's operator refuses it: {rule}"


class _Bytes(Fenced):
    """An output that is poisoned and checked as int8: few operators take float8."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, device: torch.device) -> None:
        super().__init__(shape, torch.empty(shape, device="meta").stride(), DType.INT8, device)
        self.tensor = self.tensor.view(torch_dtype(dtype))
