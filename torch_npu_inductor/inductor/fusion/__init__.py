"""Fuses a matmul's epilogue into its kernel, where that is measured to be faster.

One FX graph may be lowered several times, so all that fusion decides is kept with the lowering.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from catlass_templates import DType
from catlass_templates.problem import Extra
from torch_npu_inductor import settings
from torch_npu_inductor.compat.inductor import (
    V,
    as_lowering,
    convert_shape_to_inductor,
    ir,
    lowering,
)
from torch_npu_inductor.inductor import hints, switches
from torch_npu_inductor.inductor.fusion.match import Epilogue, feeds_only_kernels, find_epilogues
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.ops.mm import broadcast_strides_of
from torch_npu_inductor.ops.operands import dtype_name
from torch_npu_inductor.tuning.tuner import Decision

__all__ = ["Fusions", "feeds_only_kernels", "tune"]


@dataclass
class Fusions:
    """Of one lowering: each matmul's epilogue, and the output that stands for each fused node."""

    epilogues: dict[fx.Node, Epilogue]
    spent: dict[fx.Node, Any] = field(default_factory=dict)

    @classmethod
    def survey(cls, graph: fx.Graph) -> "Fusions":
        fuses = switches.why_stand_aside() is None and switches.fuses_epilogues()
        return cls(find_epilogues(graph) if fuses else {})

    @staticmethod
    def of(graph: Any) -> "Fusions":
        return graph.npu_inductor_fusions

    def run_node(self, node: fx.Node, run: Callable[[fx.Node], Any]) -> Any:
        """Lowers `node` with `run`. A fused one only passes on what its kernel has made."""
        if node not in self.spent:
            return run(node)
        shape = convert_shape_to_inductor(node.meta["val"].shape)
        output, target = self.spent.pop(node), node.target
        node.target = as_lowering(lambda *args, **kwargs: lowering.view(output, shape))
        try:
            return run(node)
        finally:
            node.target = target


@dataclass(frozen=True)
class Fused:
    """An epilogue that was tried. If it lost, `decision` is the plain one, with the losers."""

    site: Site
    decision: Decision
    epilogue: Epilogue
    has_won: bool

    def emit(self) -> Any:
        output = self.site.emit(self.decision)
        Fusions.of(V.graph).spent.update(dict.fromkeys(self.epilogue.nodes, output))
        return output


def tune(site: Site, plain: Decision) -> Fused | None:
    """Races the current node with its epilogue, if it has one, against the unfused pairs."""
    epilogue = Fusions.of(V.graph).epilogues.get(V.graph.current_node)
    if not epilogue or switches.offer(site.problem).why_no_catlass:
        return None
    fused_site = _with_epilogue(site, epilogue)
    fused = fused_site.tune()
    if settings.current().mode == "record":
        fused_site.tune_other_ranges()  # Needed if it turns out to win.

    if fused.kernel:
        source = "measured" if plain.seconds else fused.result.source
        result = dataclasses.replace(fused.result, epilogue=epilogue.names, source=source)
        return Fused(fused_site, dataclasses.replace(fused, result=result), epilogue, True)
    lost = f"fusing {', '.join(epilogue.names)} did not beat the unfused pair"
    losers = (
        dataclasses.replace(candidate, rejected=candidate.rejected or lost)
        for candidate in fused.result.candidates
        if not candidate.unfused
    )
    source = "measured" if fused.seconds else plain.result.source
    candidates = (*plain.result.candidates, *losers)
    result = dataclasses.replace(plain.result, candidates=candidates, source=source)
    return Fused(site, dataclasses.replace(plain, result=result), epilogue, False)


def _with_epilogue(site: Site, epilogue: Epilogue) -> Site:
    sizes, dtype = site.layout.size, epilogue.last.meta["val"].dtype
    extras = []
    for node, axes in epilogue.extras.items():
        shape = [size if runs else 1 for size, runs in zip(sizes, axes, strict=True)]
        extras.append(hints.in_memory(lowering.view(V.graph.env[node], shape)))
    problem = dataclasses.replace(
        site.problem,
        epilogue=epilogue.tree,
        extras=tuple(Extra(x.element, broadcast_strides_of(x)) for x in extras),
        out_dtype=None if dtype == site.layout.dtype else DType(dtype_name(dtype)),
    )
    layout = ir.FixedLayout(site.layout.device, dtype, sizes)
    return Site(problem, site.call, layout, [extra.value for extra in extras])
