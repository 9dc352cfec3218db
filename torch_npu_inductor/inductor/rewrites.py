"""Inductor's own rewrites of matmuls. Patches hold them back, and here they race what we offer."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates.operands import needs_epilogue
from catlass_templates.problem import Format
from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import V, ir, lowering
from torch_npu_inductor.inductor import fusion
from torch_npu_inductor.inductor.as_eager import casts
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
        if not rewrites or not (target in (aten.mm.default, aten.bmm.default) or _has_kept_bias()):
            return None
        if 1 not in (a.get_size()[-2], b.get_size()[-1]):
            return None
        boxes = map(_storage_of, (a, b))
        return cls(call, [(box, box.data) for box in boxes if isinstance(box.data, ir.Pointwise)])

    def suits(self, site: Site) -> bool:
        return site.problem.b_format is Format.ND

    def result_if_faster(self, plain: Decision, final: Decision) -> TuningResult | None:
        """`plain` is the race that the sum ran in. `final` may have a bias and an epilogue too.

        Each kernel that only the sum does without counts as well.
        """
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
        product = _lowered(aten.sum.dim_IntList, terms, [-2])
        result = with_bias(product, self.call) if self.call.bias else product
        is_short = self.call.a.dtype in casts.SHORT_FLOATS
        return (casts.rounded if is_short else lowering.to_dtype)(result, self.call.a.dtype)


def without_bias(site: Site) -> Site | None:
    """The bare product, where Inductor would have had the next kernel add the bias."""
    if not _has_kept_bias() or settings.is_batch_invariant():
        return None
    return Site(
        dataclasses.replace(site.problem, op="mm", bias=None, alpha=1.0, beta=1.0),
        dataclasses.replace(site.call, bias=None),
        site.layout,
        is_optional=True,
    )


def has_free_bias(site: Site, decision: Decision) -> bool:
    """One row, which the cube cores add."""
    return decision.result.backend == "catlass" and not needs_epilogue(site.problem)


def is_faster(one: Decision, other: Decision) -> bool:
    ours, theirs = one.result.time_us, other.result.time_us
    return bool(ours and theirs and ours < theirs)


def with_bias(product: Any, call: Call) -> Any:
    assert call.bias is not None
    scaled = _lowered(aten.mul.Tensor, product, call.alpha)
    if call.beta == 0:
        return scaled
    return _lowered(aten.add.Tensor, scaled, _lowered(aten.mul.Tensor, call.bias.value, call.beta))


def _has_kept_bias() -> bool:
    return bool(V.graph.current_node.meta.get(KEPT_BIAS))


def _lowered(target: Any, *arguments: Any) -> Any:
    return lowering.lowerings[target](*arguments)  # torch_npu replaces some of Inductor's.


def _storage_of(node: Any) -> Any:
    while isinstance(node.data, ir.MutableBox | ir.BaseView):
        node = node.data
    return node
