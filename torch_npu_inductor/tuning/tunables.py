"""A matmul and a fusion as things to tune."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from catlass_templates import Problem
from catlass_templates.graph.fusion import Computation, Fusion, first_matmul
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.tuning import size_ranges
from torch_npu_inductor.tuning.choices import Choice, VendorChoice
from torch_npu_inductor.tuning.generated import NormFirst, UnfusedPair
from torch_npu_inductor.tuning.offer import Offer
from torch_npu_inductor.tuning.store.tuning_file import TuningFile
from torch_npu_inductor.tuning.templated import Templated

_UNFUSED_WITHOUT_GRADIENTS = (
    "it is not fused where no values are saved, and must give the same bits"
)

WinnerOf = Callable[[Computation, Offer], Choice | None]
"""Our kernel for another problem on the same device, if one wins. It is tuned if need be."""


def tunable_for(
    problem: Computation,
    manager: DeviceManager,
    offer: Offer,
    winner_of: WinnerOf = lambda *_: None,
    records: bool = True,
) -> Templated:
    if first_matmul(problem).batch_invariant:  # No race may decide whether it is fused.
        offer = dataclasses.replace(offer, aten=False, triton=False, others=(), must_fuse=True)
    if isinstance(problem, Problem) and not problem.epilogue:
        return TunableMatmul(problem, manager, offer)
    fusion = Fusion.of(problem)
    if fusion.requantises:
        return TunableCall(fusion, manager, offer, VendorChoice.of(fusion))
    if (bare := fusion.without_saved_values) != fusion:
        # `checkpoint` may run one in the forward pass, and the other to recompute it.
        if kernel := winner_of(bare, dataclasses.replace(offer, needs_rows_alike=False)):
            offer = dataclasses.replace(offer, must_fuse=True, only_config=kernel.name)
        elif not records:
            offer = dataclasses.replace(offer, why_no_catlass=_UNFUSED_WITHOUT_GRADIENTS)
    return TunableFusion(fusion, manager, offer, winner_of)


class TunableMatmul(Templated):
    def __init__(self, problem: Problem, manager: DeviceManager, offer: Offer) -> None:
        super().__init__(problem, manager, offer, VendorChoice.of(problem))

    def baseline(self) -> list[Choice]:
        return [*[self.vendor] * self.operator.has_vendor, *self.offer.others]

    def described(self, is_unfused: bool) -> dict[str, Any]:
        return _described(self.problem)

    def could_be_in(self, file: TuningFile, sizes_of_m: Sequence[int]) -> bool:
        problem, way_in = self.problem, self.offer.way_in
        if self.offer.is_optional or not file.covers.includes(problem, way_in):
            return False
        if file.covers.layouts or file.entries_of(problem):
            return True

        def sizes(each: Problem) -> tuple[object, ...]:
            rows = size_ranges.serving(sizes_of_m if way_in == "eager" else (), each.m) * each.batch
            return each.dtype, rows, each.n, each.k

        stored = (matmul for fusion in file.fusions() for matmul in fusion.matmuls)
        return sizes(problem) not in map(sizes, stored)


class TunableFusion(Templated):
    """Strict mode never asks for one: without an entry, its matmuls run one by one."""

    def __init__(
        self, fusion: Fusion, manager: DeviceManager, offer: Offer, winner_of: WinnerOf
    ) -> None:
        vendors = tuple(map(VendorChoice.of, fusion.parts))
        super().__init__(fusion, manager, offer, UnfusedPair(vendors, fusion, offer.has_compiler))
        self._winner_of = winner_of

    def baseline(self) -> list[Choice]:
        fusion, alone = self.problem, Offer(self.offer.aten, way_in=self.offer.way_in)
        best = tuple(self._winner_of(x, alone) or VendorChoice.of(x) for x in fusion.parts)
        ours = UnfusedPair(best, fusion, self.offer.has_compiler)
        found = [*[self.vendor] * self.operator.has_vendor, *[ours] * (ours.backend != "aten")]
        rest = fusion.norm and self._winner_of(fusion.after_norm, self.offer)
        return [*found, NormFirst(rest, fusion)] if rest else found

    def described(self, is_unfused: bool) -> dict[str, Any]:
        widths = tuple(matmul.n for matmul in self.problem.matmuls)
        return _described(self.problem.matmuls[0]) | {
            "n": sum(widths),
            "weights": widths if len(widths) > 1 else (),
            "epilogue": () if is_unfused else self.problem.names,
        }


class TunableCall(Templated):
    """A fusion for which the vendor has one operator. Without an entry, that runs."""

    def baseline(self) -> list[Choice]:
        return [self.vendor]

    def described(self, is_unfused: bool) -> dict[str, Any]:
        return _described(self.problem.matmuls[0]) | {"op": self.operator.reported_as}


def _described(problem: Problem) -> dict[str, Any]:
    sizes = {name: getattr(problem, name) for name in ("m", "n", "k", "batch")}
    return {"op": operator_for(problem).reported_as, "dtype": problem.dtype.value, **sizes}
