"""Linear layers of one input, with what surrounds them, on real tensors: fused if that wins."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from catlass_templates import Problem, Strides, products
from catlass_templates.epilogue_tree import PRODUCT, Node, product
from catlass_templates.problem import Extra, Format, Output
from torch_npu_inductor import eager, settings
from torch_npu_inductor.compat import overrides
from torch_npu_inductor.compat.npu import matmul_settings
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.eager import calls
from torch_npu_inductor.ops import Operand, epilogues
from torch_npu_inductor.ops.mm import strides_of
from torch_npu_inductor.runtime import Launcher

aten, npu = torch.ops.aten, torch.ops.npu
_MOST_SIGNATURES = 4096


class Weight(NamedTuple):
    """`values` are `[k, n]`, or `[groups, k, n]`. With a scale they are int8."""

    values: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None


@dataclass
class Layer:
    """With an `activation`, it is a gated unit: of two weights, or of the halves of one."""

    x: Tensor
    weights: Sequence[Weight]
    activation: str | None = None
    residual: Tensor | None = None
    group_list: Tensor | None = None
    lists_sizes: bool = False

    def unfused(self) -> list[Tensor]:
        """With torch_npu's operators. It takes fake tensors too, and raises for a bad call."""
        rows = self._rows(self.x)
        given = npu.npu_dynamic_quant(rows) if self._is_int8 else (rows, None)
        each = (self._call(weight, *given) for weight in self.weights)
        results = [target(*args, **kwargs) for target, args, kwargs in each]
        results = [x if isinstance(x, Tensor) else x[0] for x in results]
        if self.activation == "silu" and len(results) == 1:
            results = [npu.npu_swiglu(results[0])]
        elif self.activation:
            halves = results[0].chunk(2, -1) if len(results) == 1 else results
            results = [epilogues.as_written(self._root, halves, ())]
        elif self.residual is not None:
            results = [results[0] + self._rows(self.residual)]
        return list(map(self._like_x, results))

    def run(self) -> list[Tensor]:
        inputs, serving = self._inputs(), eager.current
        found = _launchers(serving).find(self, inputs) if serving else None
        if found is None:
            return self.unfused()
        launcher, widths = found
        out, *others = (self.x.new_empty(len(inputs[0]), n) for n in widths)
        launcher(*inputs, *others, out=out)
        return list(map(self._like_x, (out, *others)))

    def problem(self) -> Problem | None:
        """None if its matmuls make none, or there is nothing to fuse."""
        rows = a = self._rows(self.x)
        tokens, plains = None, list[Problem]()
        if self._is_int8:
            a, tokens = (
                rows.new_empty(rows.shape, dtype=torch.int8),
                rows.new_empty(len(rows)).float(),
            )
        for weight in self.weights:
            reading = calls.read(*self._call(weight, a, tokens))
            plain = reading.operator.read_problem(reading.call, Operand.of(reading.like))
            if isinstance(plain, str):
                return None
            plains.append(plain)
        if self._is_int8:
            given = Operand.of(rows)
            plains[0] = products.quantising(plains[0], given.element, strides_of(given))
        if not self.activation and self.residual is None:
            problem = products.side_by_side(*plains)
            return problem if problem.is_fused else None
        n = plains[0].n // 2 if self.activation and len(plains) == 1 else plains[0].n
        output = Output(self._root, plains[0].rounds_products_to, n, Strides(0, n, 1))
        added = [Operand.of(self._rows(x)) for x in (self.residual,) if x is not None]
        inputs = [Extra(x.element, strides_of(x)) for x in added]
        return products.with_epilogue(products.with_weights(*plains), [output], inputs)

    def is_overridden(self) -> bool:
        """Whether the program has its own kernel for any operator that a fused one stands for."""
        parts = [self._call(weight, self.x, None)[0] for weight in self.weights]
        parts += [npu.npu_dynamic_quant.default] * self._is_int8
        parts += [aten.add.Tensor] * (self.residual is not None)
        if self.activation:
            parts += [npu.npu_swiglu.default, aten.silu.default, aten.gelu.default, aten.mul.Tensor]
        return any(map(overrides.kernels_of_program, set(parts)))

    @property
    def _is_int8(self) -> bool:
        return self.weights[0].scale is not None

    @property
    def _root(self) -> Node:
        if self.activation:
            return Node("mul", (Node(self.activation, (PRODUCT,)), product(1)))
        return Node("add", (PRODUCT, Node("extra", value=0)))

    def _call(
        self, weight: Weight, a: Tensor, tokens: Tensor | None
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        b, bias, scale = weight
        if self.group_list is not None:
            options = {"split_item": 2, "group_type": 0, "group_list_type": int(self.lists_sizes)}
            return (
                npu.npu_grouped_matmul.default,
                ([a], [b]),
                {"group_list": self.group_list, **options},
            )
        if scale is not None:
            scaling = {"pertoken_scale": tokens, "bias": bias, "output_dtype": self.x.dtype}
            return npu.npu_quant_matmul.default, (a, b, scale), scaling
        return (
            (aten.mm.default, (a, b), {})
            if bias is None
            else (aten.addmm.default, (bias, a, b), {})
        )

    def _inputs(self) -> list[Tensor]:
        """In the order of a launch."""
        (b, bias, scale), *others = self.weights
        residual = None if self.residual is None else self._rows(self.residual)
        more = (tensor for weight in others for tensor in weight)
        given = self._rows(self.x), b, bias, self.group_list, scale, *more, residual
        return [tensor for tensor in given if tensor is not None]

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)

    def _like_x(self, rows: Tensor) -> Tensor:
        return rows if self.x.dim() == 2 else rows.view(*self.x.shape[:-1], rows.shape[-1])


class _Launchers:
    """The launcher and the outputs' widths for each kind of call, from one `enable()` on."""

    def __init__(self, serving: eager.Serving) -> None:
        self._fuses, self._winners = serving.settings.fuse_epilogues, serving.winners
        self._known: dict[Hashable, tuple[Launcher, list[int]] | None] = {}
        overrides.after_each_registration(self._known.clear, serving.undo)

    def find(self, layer: Layer, inputs: list[Tensor]) -> tuple[Launcher, list[int]] | None:
        layouts = tuple((x.shape, x.stride(), x.dtype, x.device, format_of(x)) for x in inputs)
        absent = tuple(x is None for weight in layer.weights for x in weight)
        switches = (
            torch.are_deterministic_algorithms_enabled(),
            settings.is_batch_invariant(),
            layer.x.dtype is torch.float32 and matmul_settings.allow_hf32,
        )
        key = layouts, absent, layer.activation, layer.lists_sizes, switches
        with contextlib.suppress(KeyError):
            return self._known[key]
        if layer.is_overridden():  # That may end at any time, so it is not remembered.
            return None
        problem, found, is_final = self._problem(layer, inputs), None, True
        if problem:
            winner = self._winners.find(problem, layer.x.device)
            if winner.launcher:
                found = winner.launcher, [out.n for out in problem.outputs]
            is_final = winner.is_final
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        if is_final:
            self._known[key] = found
        return found

    def _problem(self, layer: Layer, inputs: list[Tensor]) -> Problem | None:
        is_usable = self._fuses and inputs[0].numel() and format_of(inputs[0]) is Format.ND
        try:
            return layer.problem() if is_usable else None
        except calls.Unreadable:  # The unfused operators will say what is wrong.
            return None


_launchers: Callable[[eager.Serving], _Launchers] = functools.lru_cache(maxsize=1)(_Launchers)
