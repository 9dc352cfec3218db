"""Linear layers of one input, with what surrounds them: as a fusion, and unfused."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from catlass_templates import Problem, Strides
from catlass_templates.epilogue_tree import HALVES, PRODUCT, Node, product
from catlass_templates.graph.fusion import Fusion, Input, Norm, Prologue, Store
from catlass_templates.problem import Format, Role
from catlass_templates.tiling import MX_PAIR_DEPTH, ceil_div
from catlass_templates.usual_problems import GROUPED_MATMUL, MX_MATMUL, QUANT_MATMUL
from torch_npu_inductor.compat import overrides
from torch_npu_inductor.eager.calls import Argument, arguments_of, operand
from torch_npu_inductor.ops import Call, Operand, Operator, epilogues, mx, operators, prologues
from torch_npu_inductor.ops.mm import strides_of

aten, npu = torch.ops.aten, torch.ops.npu


class Weight(NamedTuple):
    """`values` are `[k, n]`, or `[groups, k, n]`. With a scale they are int8 or MXFP8."""

    values: Argument
    bias: Argument | None = None
    scale: Argument | None = None


class RmsNorm(NamedTuple):
    weight: Argument
    epsilon: float
    residual: Argument | None


class Declared(NamedTuple):
    fusion: Fusion
    operands: list[Mapping[Role, Argument]]
    inputs: list[Argument]


@dataclass
class Layer:
    """With an `activation`, it is a gated unit: of two weights, or of the halves of one.

    One that `saves` also gives its gate and its up projection, for a backward pass. One whose
    `norm` has a residual also gives their sum.
    """

    x: Argument
    weights: Sequence[Weight]
    activation: str | None = None
    residual: Argument | None = None
    group_list: Argument | None = None
    lists_sizes: bool = False
    saves: bool = False
    norm: RmsNorm | None = None

    def declared(self) -> Declared | None:
        """None if its matmuls make no problems, or there is nothing to fuse."""
        given = (x for x in (self.x, self.residual) if x)
        a, *added = (operand(place, as_rows(tensor)) for place, tensor in given)
        calls = [self._call(a, weight) for weight in self.weights]
        matmuls = []
        for call, weight in zip(calls, self.weights, strict=True):
            out = _dense(a, a.dtype, a.shape[0], call.b.shape[-1])
            if not isinstance(found := self._operator(weight).read_problem(call, out), Problem):
                return None
            matmuls.append(found)
        operands, norm = [dict(arguments_of(call)) for call in calls], None
        if self.norm:
            weight_, epsilon, residual = self.norm
            norm = Norm(epsilon, residual=residual is not None)
            operands[0][Role.NORM_WEIGHT] = weight_
            if residual:
                operands[0][Role.RESIDUAL] = residual._replace(tensor=as_rows(residual.tensor))
        prologue = Prologue(a.element, strides_of(a), norm) if norm or self._quantises else None
        fusion = Fusion.side_by_side(matmuls, prologue)
        if self.activation or added:
            n = matmuls[0].n * len(matmuls) // (2 if self.activation else 1)
            roots = self._root, *self._gates * self.saves
            stores = tuple(Store(root, a.element, Strides(0, n, 1)) for root in roots)
            inputs = tuple(Input(x.element, strides_of(x)) for x in added)
            fusion = dataclasses.replace(fusion, stores=stores, inputs=inputs)
        if a.format is not Format.ND or fusion == Fusion.of(matmuls[0]):
            return None
        return Declared(fusion, [*operands], [x.value for x in added])

    def unfused(self) -> list[Tensor]:
        """It takes fake tensors too, and raises for a bad call."""
        x, *sums = self.normalised()
        a, tokens = (
            prologues.quantised(as_rows(x), self._dtype) if self._quantises else (as_rows(x), None)
        )
        results = [self._product(a, tokens, weight) for weight in self.weights]
        if self.activation:
            results = self._gated(results)
        elif self.residual:
            results = [results[0] + as_rows(self.residual.tensor)]
        return [y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1]) for y in results] + sums

    def normalised(self) -> list[Tensor]:
        """What the matmuls or their quantiser get, and then any sum with a residual."""
        if not self.norm:
            return [self.x.tensor]
        weight, epsilon, residual = self.norm
        added = residual.tensor if residual else None
        return prologues.normalised_by_vendor(self.x.tensor, added, weight.tensor, epsilon)

    def is_overridden(self) -> bool:
        """Whether the program has its own kernel for any operator that a fused one stands for."""
        parts = [self._plain_operator(weight).targets[0] for weight in self.weights]
        parts += [npu.npu_dynamic_quant.default] * self._quantises
        parts += [npu.npu_dynamic_mx_quant.default] if self.is_mx else []
        parts += [npu.npu_rms_norm.default, npu.npu_add_rms_norm.default] * bool(self.norm)
        parts += [aten.add.Tensor] * bool(self.residual)
        if self.activation:
            parts += [npu.npu_swiglu.default, aten.silu.default, aten.gelu.default, aten.mul.Tensor]
        return any(map(overrides.kernels_of_program, set(parts)))

    def _gated(self, products: list[Tensor]) -> list[Tensor]:
        is_merged = len(products) == 1
        halves = products[0].chunk(2, -1) if is_merged else products
        if self.activation == "silu" and is_merged:
            result = npu.npu_swiglu(products[0])
        else:
            result = epilogues.as_written(self._root, dict(zip(self._gates, halves, strict=True)))
        saved = (x.clone(memory_format=torch.contiguous_format) if is_merged else x for x in halves)
        return [result, *saved] if self.saves else [result]

    @property
    def _quantises(self) -> bool:
        return self.weights[0].scale is not None

    @property
    def _dtype(self) -> torch.dtype:
        return self.weights[0].values.tensor.dtype

    @property
    def is_mx(self) -> bool:
        return self._dtype in (torch.float8_e4m3fn, torch.float8_e5m2)

    @property
    def _gates(self) -> tuple[Node, ...]:
        return HALVES if len(self.weights) == 1 else (PRODUCT, product(1))

    @property
    def _root(self) -> Node:
        if self.activation:
            return Node("mul", (Node(self.activation, self._gates[:1]), self._gates[1]))
        return Node("add", (PRODUCT, Node("extra", value=0)))

    def _operator(self, weight: Weight) -> Operator:
        return operators()[MX_MATMUL] if self.is_mx else self._plain_operator(weight)

    def _plain_operator(self, weight: Weight) -> Operator:
        plain = QUANT_MATMUL if weight.scale else "addmm" if weight.bias else "mm"
        return operators()[GROUPED_MATMUL if self.group_list else plain]

    def _call(self, a: Operand, weight: Weight) -> Call:
        b, bias, scale, listed = (x and operand(*x) for x in (*weight, self.group_list))
        assert b is not None
        if listed:
            call = Call(a, b, None, {Role.GROUP_LIST: listed}, listed.shape[0])
            return dataclasses.replace(call, lists_sizes=self.lists_sizes)
        if scale:
            m, k = a.shape
            pairs = torch.uint8, m, ceil_div(k, MX_PAIR_DEPTH), 2
            tokens = _dense(a, *pairs) if self.is_mx else _dense(a, torch.float32, m)
            extras = {Role.SCALE: scale, Role.TOKEN_SCALE: tokens}
            return Call(_dense(a, self._dtype, m, k), b, bias, extras)
        return Call(a, b, bias)

    def _product(self, a: Tensor, tokens: Tensor | None, weight: Weight) -> Tensor:
        b, bias, scale = (x and x.tensor for x in weight)
        options: dict[str, Any] = {"split_item": 2, "group_type": 0}
        if self.group_list:
            options |= {"group_list": self.group_list.tensor}
            options |= {"group_list_type": int(self.lists_sizes)}
            return npu.npu_grouped_matmul([a], [b], **options)[0]
        if scale is not None:
            options = {"pertoken_scale": tokens, "output_dtype": self.x.tensor.dtype}
            options |= mx.SCALE_OPTIONS if self.is_mx else {}
            return npu.npu_quant_matmul(a, b, scale, bias=bias, **options)
        return aten.mm(a, b) if bias is None else aten.addmm(bias, a, b)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def _dense(beside: Operand, dtype: torch.dtype, *shape: int) -> Operand:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return dataclasses.replace(beside, shape=shape, strides=strides, dtype=dtype)
