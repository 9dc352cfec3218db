"""What a fusion's prologue makes, in terms of torch's and the vendor's operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from catlass_templates.graph.fusion import Fusion, Norm
from catlass_templates.problem import DType, Role
from catlass_templates.tiling import MX_PAIR_DEPTH
from torch_npu_inductor.ops.mx import NAMES_OF, ONE
from torch_npu_inductor.ops.operands import Tensors, torch_dtype

_LARGEST_INT8 = 127
npu = torch.ops.npu


def normalised(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    values = x.float()
    values = values * (values.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    values = values.to(x.dtype).float() if norm.rounds else values
    return (values * (weight.float() + norm.adds_one)).to(x.dtype)


def normalised_by_vendor(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> list[Tensor]:
    """The norm, and then any sum."""
    if residual is None:
        return [npu.npu_rms_norm(x, weight, epsilon)[0]]
    return list(npu.npu_add_rms_norm(x, residual, weight, epsilon)[::2])


def norm_operands(fusion: Fusion, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor]:
    own = fusion.of_matmul(0, tensors.in_order)
    return tensors.a, own.get(Role.RESIDUAL), own[Role.NORM_WEIGHT]


def sum_of(fusion: Fusion, tensors: Tensors) -> Tensor:
    x, residual, _ = norm_operands(fusion, tensors)
    return x if residual is None else x + residual


def made(fusion: Fusion, tensors: Tensors) -> Sequence[Tensor]:
    """`a`, and its tokens' scales if it is quantised. The tensors may be on the host."""
    a = tensors.a
    if fusion.norm:
        a = normalised(sum_of(fusion, tensors), norm_operands(fusion, tensors)[2], fusion.norm)
    if not fusion.quantises:
        return [a]
    return quantised(a, torch_dtype(fusion.matmuls[0].dtype))


def as_timed(fusion: Fusion, tensors: Tensors, quantises: bool) -> Sequence[Tensor]:
    """The same with a launch for each step. The vendor's norm stands for every kind."""
    a = tensors.a
    if fusion.norm:
        a = normalised_by_vendor(*norm_operands(fusion, tensors), fusion.norm.epsilon)[0]
    return quantised(a, torch_dtype(fusion.matmuls[0].dtype)) if quantises else [a]


def quantised(a: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """To int8 with a scale for each row, or to MXFP8."""
    if a.is_cpu:
        return _int8_on_host(a) if dtype == torch.int8 else _mx_on_host(a, dtype)
    if dtype == torch.int8:
        return npu.npu_dynamic_quant(a)
    return npu.npu_dynamic_mx_quant(a, dst_type=NAMES_OF[dtype][0])


def sample_bound(fusion: Fusion) -> float:
    """Of rows that give about the values that a plain 8-bit problem is checked on."""
    return _LARGEST_INT8 if fusion.matmuls[0].dtype is DType.INT8 else 3


def _int8_on_host(a: Tensor) -> tuple[Tensor, Tensor]:
    scale = a.float().abs().amax(-1) / _LARGEST_INT8
    return (a / scale.unsqueeze(-1)).nan_to_num(0).round().to(torch.int8), scale


def _mx_on_host(a: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups, limit = a.double().unflatten(-1, (-1, 2, MX_PAIR_DEPTH // 2)), torch.finfo(dtype).max
    powers = groups.abs().amax(-1).log2().floor() - math.floor(math.log2(limit))
    powers = powers.clamp(min=-ONE)
    values = (groups / powers.exp2().unsqueeze(-1)).clamp(-limit, limit).flatten(-3)
    return values.to(dtype), (powers + ONE).nan_to_num(255, 255).to(torch.uint8)
