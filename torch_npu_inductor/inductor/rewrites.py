"""Inductor's own rewrites of matmuls. Patches hold them back, and here they race what we offer."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates.operands import needs_epilogue
from catlass_templates.problem import Format
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import V, ir, lowering
from torch_npu_inductor.inductor import fusion
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.ops import Call
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.tuning import switches
from torch_npu_inductor.tuning.generated import SumChoice
from torch_npu_inductor.tuning.tuner import Decision

aten = torch.ops.aten
KEPT_BIAS = "npu_inductor_kept_bias"  # In the `meta` of an addmm that Inductor would have split.
# What the smallest vector operators take in the profiles of Atlas A2.
_LEAST_KERNEL_US = 2.0


@dataclass
class Sum:
    """A matmul with one row or column as a multiply and a sum, which takes in its neighbours.

    `inlined` has each operand that is not computed yet: its box, and the loop that is in it.
    """

    call: Call
    inlined: list[tuple[ir.StorageBox, ir.Pointwise]]
    choice = SumChoice()

    @classmethod
    def on_offer(cls, target: Any, call: Call) -> "Sum | None":
        """Where max-autotune makes one. Ask before the operands are put in memory."""
        a, b = call.a.value, call.b.value
        rewrites = config.coordinate_descent_tuning and "TRITON" in switches.backends()
        if not rewrites or target not in (aten.mm.default, aten.bmm.default):
            return None
        if 1 not in (a.get_size()[-2], b.get_size()[-1]):
            return None
        boxes = map(_storage_of, (a, b))
        return cls(call, [(box, box.data) for box in boxes if isinstance(box.data, ir.Pointwise)])

    def suits(self, site: Site) -> bool:
        return site.problem.b_format is Format.ND

    def result_if_faster(self, plain: Decision, final: Decision) -> TuningResult | None:
        """`final` may have an epilogue. Each kernel that only the sum does without counts too."""
        own = next((c for c in plain.result.candidates if c.kernel == self.choice.name), None)
        if own is None or own.time_us is None or final.result.time_us is None:
            return None
        feeds_a_kernel = not final.result.epilogue and fusion.feeds_only_kernels(
            V.graph.current_node
        )
        saved_us = _LEAST_KERNEL_US * (len(self.inlined) + feeds_a_kernel)
        if plain.result.kernel != own.kernel and own.time_us - saved_us >= final.result.time_us:
            return None
        return dataclasses.replace(
            plain.result, backend=own.backend, kernel=own.kernel, time_us=own.time_us, reason=None
        )

    def output(self) -> Any:
        for box, loop in self.inlined:  # The buffers made for our kernel are left without users.
            box.data = loop
        a, b = (lowering.to_dtype(x.value, torch.float32) for x in (self.call.a, self.call.b))
        terms = _lowered(aten.mul.Tensor, lowering.unsqueeze(a, -1), lowering.unsqueeze(b, -3))
        return lowering.to_dtype(_lowered(aten.sum.dim_IntList, terms, [-2]), self.call.a.dtype)


def without_bias_if_faster(site: Site, decision: Decision) -> tuple[Site, Decision] | None:
    """The bare product, where the next kernel could add the bias and that would be faster."""
    problem, result = site.problem, decision.result
    is_free = result.backend == "catlass" and not needs_epilogue(problem)  # One row, on the cube.
    if is_free or not V.graph.current_node.meta.get(KEPT_BIAS):
        return None
    bare = Site(
        dataclasses.replace(problem, op="mm", bias=None, alpha=1.0, beta=1.0),
        dataclasses.replace(site.call, bias=None),
        site.layout,
        is_optional=True,
    )
    found = bare.tune()
    if found.result.time_us and result.time_us and found.result.time_us < result.time_us:
        return bare, found
    return None


def with_bias(product: Any, call: Call) -> Any:
    assert call.bias is not None
    scaled = _lowered(aten.mul.Tensor, product, call.alpha)
    if call.beta == 0:
        return scaled
    return _lowered(aten.add.Tensor, scaled, _lowered(aten.mul.Tensor, call.bias.value, call.beta))


def _lowered(target: Any, *arguments: Any) -> Any:
    return lowering.lowerings[target](*arguments)  # torch_npu replaces some of Inductor's.


def _storage_of(node: Any) -> Any:
    while isinstance(node.data, ir.MutableBox | ir.BaseView):
        node = node.data
    return node
