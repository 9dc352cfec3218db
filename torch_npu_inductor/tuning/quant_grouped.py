"""The vendor's int8 and grouped matmuls, and operands to tune them on."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem, Strides
from catlass_templates.families.quant_grouped import GROUPED_MM, QUANT_MATMUL, scales_of
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.problem import Extra
from torch_npu_inductor.tuning.operands import Fenced, Operands, Tensors, torch_dtype

_INT8_BOUND = 128
# How npu_trans_quant_param encodes a scale: the top 19 bits of its float, and a flag.
_SCALE_BITS, _SCALE_FLAG = 0xFFFFE000, 1 << 46


def describe(op: str, tensors: Tensors, lists_sizes: bool = False) -> Problem:
    """The problem of a call. Its tensors may be on any device, `meta` too."""
    out, a, b, bias, extras = tensors

    def dtype(tensor: Tensor) -> DType:
        return DType(str(tensor.dtype).removeprefix("torch."))

    def matrices(tensor: Tensor) -> Strides:
        batched = tensor.dim() == 3 and len(tensor) > 1
        return Strides(tensor.stride(0) * batched, tensor.stride(-2), tensor.stride(-1))

    def rows(tensor: Tensor) -> Strides:
        """Of one row for all matrices, or one for each."""
        several = tensor.dim() > 1 and len(tensor) > 1
        return Strides(tensor.stride(0) * several, 0, tensor.stride(-1) * (tensor.shape[-1] > 1))

    grouped = op != QUANT_MATMUL
    described = [Extra(dtype(extra), rows(extra)) for extra in extras]
    if len(extras) == 2 + grouped:
        described[-1] = Extra(dtype(extras[-1]), Strides(0, extras[-1].stride(0), 0))
    return Problem(
        op,
        *(a.shape[-2], b.shape[-1], a.shape[-1], dtype(a)),
        *(matrices(a), matrices(b), matrices(out)),
        batch=len(extras[0]) if grouped else math.prod(out.shape[:-2]),
        bias=None if bias is None else rows(bias),
        allow_hf32=a.dtype == torch.float32 and torch.get_device_module("npu").matmul.allow_hf32,
        extras=tuple(described),
        out_dtype=None if out.dtype == a.dtype else dtype(out),
        bias_dtype=None if bias is None or bias.dtype == a.dtype else dtype(bias),
        grouped_along=None if not grouped else "k" if b.dim() == 2 else "m",
        lists_sizes=lists_sizes,
    )


class QuantGroupedOperator:
    """npu_quant_matmul, npu_grouped_matmul and `torch._grouped_mm`."""

    def operands(self, problem: Problem, device: torch.device) -> Operands:
        """Scaled so that the product and the bias are both near 1."""
        m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
        along, quantised = problem.grouped_along, problem.dtype is DType.INT8
        depth = max(k / batch, 1) if along == "k" else k
        bound = _INT8_BOUND if quantised else math.sqrt(3 / math.sqrt(depth))
        typical_sum = bound**2 / 3 * math.sqrt(depth)

        def matrices(rows: int, columns: int, strides: Strides, dtype: DType, axes: int) -> Fenced:
            return Fenced((batch, rows, columns)[-axes:], strides[-axes:], dtype, device, bound)

        def row(dtype: DType, strides: Strides, bound: float, length: int = n) -> Fenced:
            kind, step = _EncodedScale if dtype is DType.INT64 else Fenced, strides.column or 1
            if along:
                return kind((batch, length), (strides.batch, step), dtype, device, bound)
            if strides.batch:
                return kind((batch, 1, length), (strides.batch, n, step), dtype, device, bound)
            return kind((length,), (step,), dtype, device, bound)

        extras: list[Fenced] = [_GroupList(problem, device)] if along else []
        if quantised:
            (dtype, strides, *_), *for_tokens = scales_of(problem)
            extras.append(row(dtype, strides, 3**0.5 / typical_sum, n if strides.column else 1))
            extras += [Fenced((m,), (x.strides.row,), x.dtype, device, 3**0.5) for x in for_tokens]
        bias_dtype = problem.bias_dtype or problem.dtype
        bias_bound = typical_sum if bias_dtype is DType.INT32 else 1.0
        out_dtype = problem.out_dtype or problem.dtype
        return Operands(
            problem,
            matrices(m, n, problem.out, out_dtype, 2 + (along == "k" or problem.out.batch > 0)),
            matrices(m, k, problem.a, problem.dtype, 2 + (not along and batch > 1)),
            matrices(k, n, problem.b, problem.dtype, 2 + (along == "m" or problem.b.batch > 0)),
            problem.bias and row(bias_dtype, problem.bias, bias_bound),
            tuple(extras),
        )

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        out, a, b, bias, extras = tensors
        if problem.op == GROUPED_MM:
            return torch._grouped_mm(a, b, extras[0])
        if problem.op == QUANT_MATMUL:
            scale, token_scale = (*extras, None)[:2]
            return torch.ops.npu.npu_quant_matmul(
                a, b, scale, pertoken_scale=token_scale, bias=bias, output_dtype=out.dtype
            )
        lists = {
            name: [x] for name, x in zip(("scale", "per_token_scale"), extras[1:], strict=False)
        }
        return torch.ops.npu.npu_grouped_matmul.default(
            [a],
            [b],
            bias=None if bias is None else [bias],
            group_list=extras[0],
            split_item=2,
            group_type=2 if problem.grouped_along == "k" else 0,
            group_list_type=int(problem.lists_sizes),
            output_dtype=out.dtype,
            **lists,
        )[0]

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        out, a, b, bias, extras = tensors
        if not problem.grouped_along:
            return _scaled_product(a, b, bias, *extras).to(out.dtype)
        listed = extras[0].cumsum(0) if problem.lists_sizes else extras[0]
        spans = list(itertools.starmap(slice, itertools.pairwise([0, *listed.tolist()])))
        if problem.grouped_along == "k":
            return torch.stack([_scaled_product(a[:, s], b[s]) for s in spans]).to(out.dtype)
        parts = []
        for group, span in enumerate(spans):
            scales = [x[group] for x in extras[1:2]] + [x[span] for x in extras[2:]]
            row = None if bias is None else bias[group]
            parts.append(_scaled_product(a[span], b[group], row, *scales))
        return torch.cat(parts).to(out.dtype)


def _scaled_product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, scale: Any = 1, tokens: Tensor | None = None
) -> Tensor:
    if isinstance(scale, Tensor) and scale.dtype == torch.int64:
        scale = scale.to(torch.int32).view(torch.float32)
    scale = scale if tokens is None else scale * tokens.unsqueeze(-1)
    product = a.float() @ b.float() * scale
    if bias is None:
        return product
    return product + (bias if bias.is_floating_point() else bias.float() * scale)


class _EncodedScale(Fenced):
    def fill(self, generator: torch.Generator) -> None:
        self.poison()
        values = torch.empty_like(self.tensor, dtype=torch.float32)
        bits = values.uniform_(-self._scale, self._scale, generator=generator).view(torch.int32)
        self.tensor.copy_(bits.cpu().long() & _SCALE_BITS | _SCALE_FLAG)


class _GroupList(Fenced):
    """It has its values from the start, since they decide the time even if nothing is verified."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        dtype, strides, *_ = problem.extras[0]
        super().__init__((problem.batch,), (strides.column or 1,), dtype, device)
        length = problem.k if problem.grouped_along == "k" else problem.m
        sizes = torch.tensor(typical_group_sizes(length, problem.batch))
        self._values = (sizes if problem.lists_sizes else sizes.cumsum(0)).to(torch_dtype(dtype))
        self.fill()

    def fill(self, generator: torch.Generator | None = None) -> None:
        self.poison()
        self.tensor.copy_(self._values)
