"""Runs problems with several weights or outputs, int8 or groups, against torch on the CPU."""

import math
from dataclasses import dataclass, replace

import torch
from kernel_harness import launch_cleanly
from quant_grouped_cases import in_fractals, integers, on_npu, spans
from torch.nn import functional

from catlass_templates import DType, Problem, Strides
from catlass_templates.epilogue_tree import HALVES, PRODUCT, Node, product
from catlass_templates.graph.fusion import Fusion, Input, Norm, Prologue, Store
from catlass_templates.problem import Format, Role
from catlass_templates.usual_problems import GROUPED_MATMUL, QUANT_MATMUL, dense_problem
from torch_npu_inductor.ops import Tensors

BF16 = DType.BFLOAT16
ROW = Strides(0, 0, 1)
FUNCTIONS = {"silu": functional.silu, "gelu": functional.gelu, "add": torch.add, "mul": torch.mul}


def matmul(m, n, k, dtype=BF16, layout="NT", bias=None, groups=0, in_nz=False):
    """One unfused matmul. `bias` is a dtype."""
    if groups or dtype is DType.INT8:
        op = GROUPED_MATMUL if groups else QUANT_MATMUL
        problem = dense_problem(op, m, n, k, dtype, layout, groups or 1)
        problem = replace(problem, lists_sizes=bool(groups))
    else:
        problem = Problem.dense(m, n, k, dtype, layout, "addmm" if bias else "mm")
    return replace(
        problem,
        bias=bias and Strides(n if groups else 0, 0, 1),
        bias_dtype=None if bias is dtype else bias,
        b_format=Format.FRACTAL_NZ if in_nz else Format.ND,
    )


def side_by_side(*matmuls):
    return Fusion.side_by_side(matmuls)


def ending_in(matmuls, roots, inputs=(), n=None, dtypes=None):
    n, dtypes = n or matmuls[0].n, dtypes or [matmuls[0].product_dtype] * len(roots)
    stores = (Store(*each, Strides(0, n, 1)) for each in zip(roots, dtypes, strict=True))
    return Fusion(tuple(matmuls), tuple(stores), tuple(inputs))


def gated(gate, up=None, activation="silu", saves=False):
    """With no `up`, the halves of one weight."""
    sides = (PRODUCT, product(1)) if up else HALVES
    root = Node("mul", (Node(activation, sides[:1]), sides[1]))
    roots = [root, *sides] if saves else [root]
    return ending_in([gate, up], roots) if up else ending_in([gate], roots, n=gate.n // 2)


def with_residual(problem, dtype=None):
    root = Node("add", (PRODUCT, Node("extra", value=0)))
    residual = Input(BF16, Strides(0, problem.n, 1))
    return ending_in([problem], [root], [residual], dtypes=dtype and [dtype])


def quantising(problem, dtype=BF16):
    fusion = Fusion.of(problem)
    return replace(fusion, prologue=Prologue(dtype, Strides(0, fusion.matmuls[0].k, 1)))


def normalising(problem, dtype=BF16, **norm):
    fusion = quantising(problem, dtype)
    return replace(fusion, prologue=replace(fusion.prologue, norm=Norm(0.0, **norm)))


def of_torch(dtype):
    return getattr(torch, dtype.value)


def quantised(x, chip):
    """As the vendor's kernel for that architecture rounds."""
    largest = x.float().abs().amax(-1, keepdim=True)
    scale = largest * (1 / torch.tensor(127.0))
    values = x * (torch.tensor(127.0) / largest) if chip.arch.number == 2201 else x / scale
    return values.nan_to_num(0).round(), scale[:, 0]


@dataclass
class FormCase:
    """Small integers and powers of two, so that every product is exact before it is rounded."""

    problem: Problem | Fusion
    sizes: tuple = ()  # Of the groups.

    def __post_init__(self):
        self.fusion, self.seed = Fusion.of(self.problem), 0
        fusion, p, rows = self.fusion, self.fusion.matmuls[0], self.fusion.prologue
        self.a = self.values((rows or p).dtype, p.m, p.k, strides=rows.strides if rows else p.a)
        if rows:
            self.a *= integers(p.m, p.k, bound=40)
        self.tokens = 2.0 ** self.values(DType.FLOAT32, p.m) if p.extra(Role.TOKEN_SCALE) else None
        self.weights = list(map(self.weight, fusion.matmuls))
        self.own = [{} for _ in fusion.matmuls]  # Each weight's own left operand and factors.
        for own, x in zip(self.own[1:], fusion.matmuls[1:] * fusion.are_apart, strict=False):
            own[Role.A] = self.values(x.dtype, x.m, x.k, strides=x.a)
        for own, x in zip(self.own, fusion.terms, strict=False):
            if x:  # In float32, the left one has more bits than 16 hold.
                odd = 1 + 2.0**-12 * (x.dtype is DType.FLOAT32)
                own[Role.LEFT_FACTOR] = self.values(x.dtype, x.m, x.k, strides=x.a) * odd
                own[Role.RIGHT_FACTOR] = self.values(x.dtype, x.k, x.n, strides=x.b)
        self.normed, self.sums = self.a, []
        if fusion.norm:
            self.with_norm(fusion.norm, rows.dtype, *self.a.shape)
        self.inputs = [self.values(x.dtype, p.m, fusion.widths[0]) for x in fusion.inputs]
        self.frames = [
            torch.full((p.m + 2, fusion.shape_of(x)[1] + 5), math.nan).to(of_torch(x.dtype)).npu()
            for x in fusion.stores
        ]

    def with_norm(self, norm, dtype, m, k):
        """A row's values differ only in their signs, so its norm is exact once it is rounded."""
        signs = torch.where(self.values(dtype, m, k) < 0, -1, 1)
        self.a = self.total = signs * 2.0 ** self.values(dtype, m, 1)
        weight = self.own[0][Role.NORM_WEIGHT] = self.values(dtype, k)
        self.normed = signs * (weight + norm.adds_one)
        if norm.residual:
            residual = self.own[0][Role.RESIDUAL] = self.values(dtype, m, k)
            self.a, self.sums = self.total - residual, [torch.full_like(self.a, math.nan).npu()]

    def values(self, dtype, *shape, strides=ROW):
        self.seed += 1
        values = integers(*shape, bound=4, seed=self.seed).to(of_torch(dtype))
        return values if strides.column == 1 else values.mT.contiguous().mT

    def weight(self, p):
        groups, scale = (p.batch,) if p.grouped_along else (), p.extra(Role.SCALE)
        bias = p.bias and self.values(p.bias_dtype or p.dtype, *groups, p.n)
        scale = scale and 2.0 ** (self.values(scale.dtype, *groups, p.n) - 5)
        b = self.values(p.dtype, *groups, p.k, p.n, strides=p.b)
        return {Role.WEIGHT: b, Role.BIAS: bias, Role.SCALE: scale}

    @property
    def arguments(self):
        def placed(tensor, format):
            (tensor,) = on_npu(tensor)
            if format is Format.ND:
                return tensor
            return in_fractals(tensor) if tensor.stride(-1) == 1 else in_fractals(tensor.mT).mT

        shared = {Role.A: self.a, Role.TOKEN_SCALE: self.tokens}
        shared[Role.GROUP_LIST] = torch.tensor(self.sizes)
        operands = [
            {
                role: placed(x, p.b_format if role is Role.WEIGHT else Format.ND)
                for role, x in (weight | shared | own).items()
            }
            for p, weight, own in zip(self.fusion.matmuls, self.weights, self.own, strict=True)
        ]
        outputs = [frame[1:-1, 2:-3] for frame in self.frames] + self.sums
        in_order = self.fusion.in_order(operands, on_npu(*self.inputs), outputs)
        return Tensors.of(self.fusion, in_order).for_kernel(self.fusion)

    def products(self, chip):
        p = self.fusion.matmuls[0]
        a, tokens = (
            quantised(self.normed, chip) if self.fusion.quantises else (self.normed, self.tokens)
        )

        def finished(own, rows, b, bias, scale):
            value = own.get(Role.A, a)[rows].double() @ b.double()
            if Role.LEFT_FACTOR in own:
                value += own[Role.LEFT_FACTOR].double() @ own[Role.RIGHT_FACTOR].double()
            if bias is not None and bias.dtype == torch.int32:
                value, bias = value + bias, None
            if scale is not None and p.out_dtype is not DType.INT32:
                value = value.float() * scale * (1 if tokens is None else tokens[rows, None])
            return (value if bias is None else value + bias).to(of_torch(p.product_dtype))

        def whole(weight, own):
            if not p.grouped_along:
                return finished(own, slice(None), *weight.values())
            parts = [
                finished(own, rows, *(x if x is None else x[group] for x in weight.values()))
                for group, rows in enumerate(spans(self.sizes))
            ]
            return torch.cat(parts)

        found = list(map(whole, self.weights, self.own))
        return found[0].chunk(2, -1) if len(self.fusion.products) > len(found) else found

    def expected(self, node, found):
        if node.is_product:
            return found[node.number].double()
        if node.op == "extra":
            return self.inputs[node.value][: len(found[0])].double()
        return FUNCTIONS[node.op](*(self.expected(each, found) for each in node.args))

    def source(self, config, chip):
        assert config.why_not(self.problem, chip) is None
        self.chip = chip
        return config.source(self.problem, chip)

    def assert_exact(self):
        """Products to the bit, and the rest but for one rounding. Nothing else is written."""
        found = self.products(self.chip)
        assert all(each.cpu().equal(self.total) for each in self.sums)
        for output, frame in zip(self.fusion.stores, self.frames, strict=True):
            exact, frame = self.expected(output.node, found), frame.cpu()
            written, blank = frame[1 : 1 + len(exact), 2:-3], frame[:1, :1].clone()
            rtol, atol = (0.51 * torch.finfo(frame.dtype).eps, 2e-4) if output.node.args else (0, 0)
            torch.testing.assert_close(written.double(), exact, rtol=rtol, atol=atol)
            written.copy_(blank)
            torch.testing.assert_close(frame, blank.expand_as(frame), equal_nan=True)

    def check(self, tiling, chip, cores=3):
        runs = launch_cleanly(self.source(tiling, chip), chip, self.arguments, cores)
        self.assert_exact()
        return runs
