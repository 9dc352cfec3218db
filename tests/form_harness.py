"""Runs problems with several weights or outputs, int8 or groups, against torch on the CPU."""

import math
from dataclasses import dataclass, replace

import torch
from kernel_harness import launch_cleanly
from quant_grouped_cases import in_fractals, integers, on_npu, spans
from torch.nn import functional

from catlass_templates import DType, Problem, Strides, products
from catlass_templates.epilogue_tree import PRODUCT, Node, product, product_index
from catlass_templates.families.fused import FusedConfig
from catlass_templates.families.quant_grouped import (
    GROUPED_MATMUL,
    QUANT_MATMUL,
    QuantGroupedConfig,
    dense_problem,
)
from catlass_templates.problem import Extra, Format, Output, Role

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


def ending_in(problem, roots, inputs=(), n=None, dtypes=None):
    n, dtypes = n or problem.n, dtypes or [problem.rounds_products_to] * len(roots)
    outputs = [Output(*each, n, Strides(0, n, 1)) for each in zip(roots, dtypes, strict=True)]
    return products.with_epilogue(problem, outputs, inputs)


def gated(gate, up=None, activation="silu", saves=False):
    """With no `up`, the halves of one weight."""
    root = Node("mul", (Node(activation, (PRODUCT,)), product(1)))
    roots = [root, PRODUCT, product(1)] if saves else [root]
    if up is None:
        return ending_in(gate, roots, n=gate.n // 2)
    return ending_in(products.with_weights(gate, up), roots)


def with_residual(problem, dtype=None):
    root = Node("add", (PRODUCT, Node("extra", value=0)))
    residual = Extra(BF16, Strides(0, problem.n, 1))
    return ending_in(problem, [root], [residual], dtypes=dtype and [dtype])


def quantising(problem, dtype=BF16):
    return products.quantising(problem, dtype, Strides(0, problem.k, 1))


def config_of(tiling, problem):
    if problem.op in (QUANT_MATMUL, GROUPED_MATMUL):
        return QuantGroupedConfig.of(tiling, problem)
    return FusedConfig(tiling)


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

    problem: Problem
    sizes: tuple = ()  # Of the groups.

    def __post_init__(self):
        p, self.seed = self.problem, 0
        self.a = self.values(p.a_dtype or p.dtype, p.m, p.k, strides=p.a)
        if p.a_dtype:
            self.a *= integers(p.m, p.k, bound=40)
        self.weights, self.extras = [self.weight(0)], []
        for extra in p.extras:
            if extra.role is Role.WEIGHT:
                self.weights.append(self.weight(len(self.weights)))
            self.extras.append(self.weights[-1].get(extra.role, self.other(extra)))
        self.frames = [
            torch.full((p.m + 2, out.n + 5), math.nan).to(of_torch(out.dtype)).npu()
            for out in p.outputs
        ]

    def values(self, dtype, *shape, strides=ROW):
        self.seed += 1
        values = integers(*shape, bound=4, seed=self.seed).to(of_torch(dtype))
        return values if strides.column == 1 else values.mT.contiguous().mT

    def weight(self, index):
        p, weight = self.problem, self.problem.weights[index]
        groups = (p.batch,) if p.grouped_along else ()
        bias = weight.bias and self.values(weight.bias.dtype, *groups, weight.n)
        scale = weight.scale and 2.0 ** (self.values(weight.scale.dtype, *groups, weight.n) - 5)
        b = self.values(p.dtype, *groups, p.k, weight.n, strides=weight.strides)
        return {Role.WEIGHT: b, Role.BIAS: bias, Role.SCALE: scale}

    def other(self, extra):
        p = self.problem
        if extra.role is Role.GROUP_LIST:
            return torch.tensor(self.sizes)
        if extra.role is Role.TOKEN_SCALE:
            return 2.0 ** self.values(extra.dtype, p.m)
        return self.values(extra.dtype, p.m, p.outputs[0].n) if extra.role is Role.INPUT else None

    @property
    def arguments(self):
        def placed(tensor, format):
            (tensor,) = on_npu(tensor)
            if format is Format.ND:
                return tensor
            return in_fractals(tensor) if tensor.stride(-1) == 1 else in_fractals(tensor.mT).mT

        p, first = self.problem, self.weights[0]
        extras = [placed(x, extra.format) for x, extra in zip(self.extras, p.extras, strict=True)]
        out, *outputs = (frame[1:-1, 2:-3] for frame in self.frames)
        a, bias = on_npu(self.a, first[Role.BIAS])
        return out, a, placed(first[Role.WEIGHT], p.b_format), bias, 1.0, 1.0, (*extras, *outputs)

    def products(self, chip):
        p = self.problem
        roles = {extra.role: x for extra, x in zip(p.extras, self.extras, strict=True)}
        a, tokens = quantised(self.a, chip) if p.a_dtype else (self.a, roles.get(Role.TOKEN_SCALE))

        def finished(rows, b, bias, scale):
            value = a[rows].double() @ b.double()
            if bias is not None and bias.dtype == torch.int32:
                value, bias = value + bias, None
            if scale is not None and p.out_dtype is not DType.INT32:
                value = value.float() * scale * (1 if tokens is None else tokens[rows, None])
            return (value if bias is None else value + bias).to(of_torch(p.rounds_products_to))

        def whole(weight):
            if not p.grouped_along:
                return finished(slice(None), *weight.values())
            parts = [
                finished(rows, *(x if x is None else x[group] for x in weight.values()))
                for group, rows in enumerate(spans(self.sizes))
            ]
            return torch.cat(parts)

        found = [whole(weight) for weight in self.weights]
        return found[0].chunk(2, -1) if p.merged else found

    def expected(self, node, found):
        if node.op == "product":
            return found[product_index(node)].double()
        if node.op == "extra":
            return self.extras[node.value][: len(found[0])].double()
        return FUNCTIONS[node.op](*(self.expected(each, found) for each in node.args))

    def source(self, tiling, chip):
        config = config_of(tiling, self.problem)
        assert config.why_not(self.problem, chip) is None
        self.chip = chip
        return config.source(self.problem, chip)

    def assert_exact(self):
        """Products to the bit, and the rest but for one rounding. Nothing else is written."""
        found = self.products(self.chip)
        for output, frame in zip(self.problem.outputs, self.frames, strict=True):
            exact, frame = self.expected(output.root, found), frame.cpu()
            written, blank = frame[1 : 1 + len(exact), 2:-3], frame[:1, :1].clone()
            rtol, atol = (0.51 * torch.finfo(frame.dtype).eps, 2e-4) if output.root.args else (0, 0)
            torch.testing.assert_close(written.double(), exact, rtol=rtol, atol=atol)
            written.copy_(blank)
            torch.testing.assert_close(frame, blank.expand_as(frame), equal_nan=True)

    def check(self, tiling, chip, cores=3):
        runs = launch_cleanly(self.source(tiling, chip), chip, self.arguments, cores)
        self.assert_exact()
        return runs
