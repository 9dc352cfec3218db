"""Fuses matmuls with each other and with what is around them, where that is measured to be faster.

One FX graph may be lowered several times, so all that fusion decides is kept with the lowering.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from torch_npu_inductor import settings
from torch_npu_inductor.compat.inductor import V, as_lowering, convert_shape_to_inductor, lowering
from torch_npu_inductor.inductor import switches
from torch_npu_inductor.inductor.fusion import sites
from torch_npu_inductor.inductor.fusion.groups import Group, find_groups
from torch_npu_inductor.inductor.fusion.match import Epilogue, feeds_only_kernels, find_epilogues
from torch_npu_inductor.inductor.fusion.matmuls import Matmul, before_reshapes, fusible_matmuls
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.tuning.tuner import Decision

__all__ = ["Fusions", "feeds_only_kernels", "lower_group", "tune"]

_NEVER_STORED = ()  # What a node is lowered to if its value stays within a kernel.


@dataclass
class Fusions:
    """Of one lowering: what each matmul could fuse, and the output for each node that was fused."""

    epilogues: dict[fx.Node, Epilogue]
    groups: dict[fx.Node, Group]
    spent: dict[fx.Node, Any] = field(default_factory=dict)
    unquantised: dict[fx.Node, Any] = field(default_factory=dict)

    @classmethod
    def survey(cls, graph: fx.Graph) -> "Fusions":
        fuses = switches.why_stand_aside() is None and switches.fuses_epilogues()
        matmuls = list(fusible_matmuls(graph)) if fuses else []
        epilogues = find_epilogues(matmuls)
        groups = find_groups(matmuls, epilogues)
        quantisers = filter(None, (group.quantiser for group in groups.values()))
        return cls(epilogues, groups, unquantised=dict.fromkeys(quantisers))

    @staticmethod
    def of(graph: Any) -> "Fusions":
        return graph.npu_inductor_fusions

    def run_node(self, node: fx.Node, run: Callable[[fx.Node], Any]) -> Any:
        """Lowers `node` with `run`. A fused one only passes on what its kernel has made."""
        if node in self.unquantised:  # The lowering forgets a value after its last user.
            self.unquantised[node] = V.graph.env[node.all_input_nodes[0]]
        if node not in self.spent:
            return run(node)
        if self.spent[node] is _NEVER_STORED:
            return self.spent.pop(node)
        target = node.target
        node.target = as_lowering(lambda *args, **kwargs: self._take(node))
        try:
            return run(node)
        finally:
            node.target = target

    def spend(
        self, matmuls: Sequence[Matmul], epilogue: Epilogue | None, outputs: Sequence[Any]
    ) -> Any:
        """Notes a fused kernel's outputs, and returns the value of its first matmul's node."""
        products = [matmul.product for matmul in matmuls]
        stored = dict(zip(epilogue.outputs if epilogue else products, outputs, strict=True))
        nodes = (
            *(matmul.node for matmul in matmuls),
            *products,
            *(epilogue.all_nodes if epilogue else ()),
        )
        self.spent.update({x: stored.get(before_reshapes(x), _NEVER_STORED) for x in nodes})
        return self._take(matmuls[0].node)

    def _take(self, node: fx.Node) -> Any:
        output = self.spent.pop(node)
        if output is _NEVER_STORED:
            return output
        shape = convert_shape_to_inductor(node.meta["val"].shape)
        # Inductor skips a copy only if its source is its very target.
        return output if list(output.get_size()) == shape else lowering.view(output, shape)


@dataclass(frozen=True)
class Fused:
    """An epilogue that was tried. If it lost, `decision` is the plain one, with the losers."""

    site: Site
    decision: Decision
    epilogue: Epilogue
    has_won: bool

    def emit(self) -> Any:
        outputs = self.site.emit_all(self.decision)
        return Fusions.of(V.graph).spend(self.epilogue.matmuls, self.epilogue, outputs)


def lower_group(site: Site) -> Any | None:
    """The current node's value, if it is the first of a group whose kernel wins."""
    fusions = Fusions.of(V.graph)
    group = fusions.groups.get(V.graph.current_node)
    if group is None:
        return None
    others = [each for matmul in group.matmuls[1:] if (each := sites.sibling(site, matmul))]
    is_refused = any(switches.offer(each.problem).why_no_catlass for each in (site, *others))
    if is_refused or len(others) + 1 < len(group.matmuls):
        return None
    prologues = [fusions.unquantised[group.quantiser]] if group.quantiser else []
    prologues += [None] * bool(others or group.epilogue)
    # An epilogue starts the vector cores, which can take longer than a launch of its own.
    epilogues = [group.epilogue, None] if group.epilogue and others else [group.epilogue]
    for epilogue, rows in itertools.product(epilogues, prologues):
        fused_site = sites.together([site, *others], epilogue, rows)
        decision = _tune(fused_site, epilogue)
        if decision.kernel:
            return fusions.spend(group.matmuls, epilogue, fused_site.emit_all(decision))
    return None


def tune(site: Site, plain: Decision) -> Fused | None:
    """Races the current node with its epilogue, if it has one, against the unfused pairs."""
    epilogue = Fusions.of(V.graph).epilogues.get(V.graph.current_node)
    if not epilogue or switches.offer(site.problem).why_no_catlass:
        return None
    fused_site = sites.together([site], epilogue)
    fused = _tune(fused_site, epilogue)
    if fused.kernel:
        source = "measured" if plain.seconds else fused.result.source
        result = dataclasses.replace(fused.result, source=source)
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


def _tune(site: Site, epilogue: Epilogue | None) -> Decision:
    decision = site.tune()
    if settings.current().mode == "record":
        site.tune_other_ranges()  # Needed if it turns out to win.
    if not (decision.kernel and epilogue):
        return decision
    names = *["dynamic_quant"] * bool(site.problem.prologue), *epilogue.names
    return dataclasses.replace(
        decision, result=dataclasses.replace(decision.result, epilogue=names)
    )
