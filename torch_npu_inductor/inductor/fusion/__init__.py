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
from torch_npu_inductor.inductor.fusion import low_rank, prologues, sites, thin
from torch_npu_inductor.inductor.fusion.groups import Group, find_groups
from torch_npu_inductor.inductor.fusion.match import Epilogue, feeds_only_kernels, find_epilogues
from torch_npu_inductor.inductor.fusion.matmuls import Matmul, before_reshapes, fusible_matmuls
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.tuning.tuner import Decision

__all__ = ["Fusions", "feeds_only_kernels", "lower_group", "tune"]

_NEVER_STORED = ()  # What a node is lowered to if its value stays within a kernel.


@dataclass
class Fusions:
    """Of one lowering: what each matmul could fuse, and the output for each node that was fused.

    `held` has the values that a kernel may read after their last user, when the lowering has
    forgotten them.
    """

    epilogues: dict[fx.Node, Epilogue]
    groups: dict[fx.Node, Group]
    with_terms: dict[fx.Node, Matmul]
    spent: dict[fx.Node, Any] = field(default_factory=dict)
    held: dict[fx.Node, Any] = field(default_factory=dict)

    @classmethod
    def survey(cls, graph: fx.Graph) -> "Fusions":
        fuses = switches.why_stand_aside() is None and switches.fuses_epilogues()
        if fuses:
            prologues.share_quantisers(graph)
        matmuls = low_rank.with_terms(graph, list(fusible_matmuls(graph))) if fuses else []
        apart = {x[0].node: Group(x, are_apart=True) for x in thin.gathered(matmuls)}
        epilogues = find_epilogues(matmuls)
        groups = find_groups(matmuls, epilogues) | apart
        held = [x for each in groups.values() for before in each.prologues for x in before.inputs]
        for epilogue in filter(None, (*epilogues.values(), *(x.epilogue for x in groups.values()))):
            held += epilogue.extras
        with_terms = {x.node: x for x in matmuls if x.term}
        return cls(epilogues, groups, with_terms, held=dict.fromkeys(held))

    @staticmethod
    def of(graph: Any) -> "Fusions":
        return graph.npu_inductor_fusions

    def run_node(self, node: fx.Node, run: Callable[[fx.Node], Any]) -> Any:
        """Lowers `node` with `run`. A fused one only passes on what its kernel has made."""
        value = self._lowered(node, run)
        if node in self.held:
            self.held[node] = value
        return value

    def _lowered(self, node: fx.Node, run: Callable[[fx.Node], Any]) -> Any:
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
            *(node for matmul in matmuls if matmul.term for node in matmul.term.nodes),
            *(epilogue.all_nodes if epilogue else ()),
        )
        self.spent.update({x: stored.get(before_reshapes(x), _NEVER_STORED) for x in nodes})
        return self._take(matmuls[0].node)

    def take_from_now_on(self, node: fx.Node | None, output: Any) -> None:
        """For a node that is lowered already. Inductor drops its old value, if that is unused."""
        for values in V.graph.env, self.held:
            if node and node in values:
                values[node] = _shaped_as(node, output)

    def _take(self, node: fx.Node) -> Any:
        output = self.spent.pop(node)
        return output if output is _NEVER_STORED else _shaped_as(node, output)


def _shaped_as(node: fx.Node, output: Any) -> Any:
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
    """The current node's value, if it is the first of a group whose kernel wins.

    A matmul with a term is a group by itself too.
    """
    fusions, node = Fusions.of(V.graph), V.graph.current_node
    group, alone = fusions.groups.get(node), fusions.with_terms.get(node)
    value = _lowered_group(site, group) if group else None
    if value is None and alone and not (group and len(group.matmuls) == 1):
        return _lowered_group(site, Group([alone]))
    return value


def _lowered_group(site: Site, group: Group) -> Any | None:
    fusions = Fusions.of(V.graph)
    others = [
        sites.alone(x) if group.are_apart else sites.sibling(site, x) for x in group.matmuls[1:]
    ]
    terms = [x.term and sites.alone(x.term.matmul) for x in group.matmuls]
    needed = [site, *others, *(x for x, own in zip(terms, group.matmuls, strict=True) if own.term)]
    if any(x is None or switches.offer(x.problem).why_no_catlass for x in needed):
        return None
    parts, is_joint = [site, *filter(None, others)], bool(others) or any(terms)
    befores = [*group.prologues, *[None] * bool(is_joint or group.epilogue)]
    # An epilogue starts the vector cores, which can take longer than a launch of its own.
    epilogues = [group.epilogue, None] if group.epilogue and is_joint else [group.epilogue]
    for epilogue, before in itertools.product(epilogues, befores):
        fused_site = sites.together(parts, epilogue, fusions.held, before, terms, group.are_apart)
        decision = _tune(fused_site, epilogue)
        if decision.kernel:
            outputs = fused_site.emit_all(decision)
            if before and before.norm and before.norm.residual:
                fusions.take_from_now_on(before.norm.total, outputs.pop())
            return fusions.spend(group.matmuls, epilogue, outputs)
    return None


def tune(site: Site, plain: Decision) -> Fused | None:
    """Races the current node with its epilogue, if it has one, against the unfused pairs."""
    fusions = Fusions.of(V.graph)
    epilogue = fusions.epilogues.get(V.graph.current_node)
    if not epilogue or switches.offer(site.problem).why_no_catlass:
        return None
    fused_site = sites.together([site], epilogue, fusions.held)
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
    names = *site.problem.beside_the_epilogue, *epilogue.names
    return dataclasses.replace(
        decision, result=dataclasses.replace(decision.result, epilogue=names)
    )
