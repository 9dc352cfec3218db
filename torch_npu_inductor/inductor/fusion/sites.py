"""Makes one fused site of the sites of matmuls that are being lowered."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from torch import fx

from catlass_templates.epilogue_tree import Node
from catlass_templates.graph.fusion import Fusion, Input, Prologue, Store
from catlass_templates.problem import Role
from torch_npu_inductor.compat.inductor import V, convert_shape_to_inductor, ir, lowering
from torch_npu_inductor.inductor import hints, in_place
from torch_npu_inductor.inductor.fusion.match import Axes, Epilogue
from torch_npu_inductor.inductor.fusion.matmuls import SHARED_ROLES, Matmul
from torch_npu_inductor.inductor.fusion.prologues import Before
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.ops import Call, Operand, operator_for
from torch_npu_inductor.ops.mm import broadcast_strides_of, strides_of


def sibling(first: Site, matmul: Matmul) -> Site | None:
    """The site of a later matmul with the same `a` as `first`, if it has a problem."""
    given = matmul.call
    shared = {given.extras[x]: first.call.extras[x] for x in SHARED_ROLES if x in given.extras}
    shared[given.a] = first.call.a
    call = given.map(lambda x: shared.get(x) or hints.unsettled(V.graph.env[x.value]))
    call = hints.settled(call)
    size = [*first.layout.size[:-1], call.b.value.get_size()[-1]]
    return _site(matmul, call, ir.FixedLayout(first.layout.device, first.layout.dtype, size))


def alone(matmul: Matmul) -> Site | None:
    """The site of a later `mm` whose operands are lowered already, if it has a problem."""
    call = hints.settled(matmul.call.map(lambda x: hints.unsettled(V.graph.env[x.value])))
    size = [call.a.value.get_size()[0], call.b.value.get_size()[1]]
    return _site(matmul, call, ir.FixedLayout(call.a.device, call.a.dtype, size))


def _site(matmul: Matmul, call: Call, layout: ir.Layout) -> Site | None:
    problem = matmul.operator.read_problem(call, hints.of_layout(layout))
    return None if isinstance(problem, str) else Site(problem, call, layout)


def together(
    sites: Sequence[Site],
    epilogue: Epilogue | None,
    lowered: Mapping[fx.Node, Any],
    before: Before | None = None,
    terms: Sequence[Site | None] = (),
    are_apart: bool = False,
) -> Site:
    """Its outputs are the epilogue's, or else the products. Any norm's sum follows them."""
    first, matmuls = sites[0], tuple(site.problem for site in sites)
    operands, prologue, inputs = [site.call.by_role for site in sites], None, []
    size_of_a = first.call.a.value.get_size()
    if before:
        found, own = before.norm, operands[0]
        rows = own[Role.A] = hints.in_memory(lowering.view(lowered[before.rows], size_of_a))
        prologue = Prologue(rows.element, strides_of(rows), found.norm if found else None)
        if found:
            own[Role.NORM_WEIGHT] = hints.in_memory(lowered[found.weight])
        if found and found.residual:
            own[Role.RESIDUAL] = hints.in_memory(lowering.view(lowered[found.residual], size_of_a))
    fusion, layouts = Fusion.side_by_side(matmuls, prologue), [site.layout for site in sites]
    into = None
    if epilogue:
        size = [*first.layout.size[:-1], *convert_shape_to_inductor(epilogue.shape[-1:])]
        roots = list(map(epilogue.root_of, epilogue.outputs))
        layouts = [
            ir.FixedLayout(first.layout.device, x.meta["val"].dtype, _reduced(size, root.axis))
            for x, root in zip(epilogue.outputs, roots, strict=True)
        ]
        stores = tuple(map(_store, roots, layouts, repeat(first)))
        inputs = [_extra(lowered[node], axes) for node, axes in epilogue.extras.items()]
        described = tuple(map(_input, inputs, epilogue.extras.values()))
        fusion = Fusion(matmuls, stores, described, prologue)
        is_alone = len(stores) == len(sites) == 1 and not prologue
        if is_alone and in_place.suits(first.problem) and not roots[0].axis:
            into = in_place.target_of([epilogue.matmuls[0].node, *epilogue.nodes], layouts[0])
    if any(terms):
        fusion = replace(fusion, terms=tuple(x.problem if x else None for x in terms))
        for own, term in zip(operands, terms, strict=True):
            own |= {Role.LEFT_FACTOR: term.call.a, Role.RIGHT_FACTOR: term.call.b} if term else {}
    fusion = replace(fusion, are_apart=are_apart)
    in_order = fusion.in_order(operands, inputs)
    if fusion.stores_sum:
        layouts.append(ir.FixedLayout(first.layout.device, rows.dtype, size_of_a))
    return Site(
        fusion, first.call, layouts[0], fused_inputs=in_order, more_layouts=layouts[1:], into=into
    )


def _reduced(size: Sequence[Any], axis: int | None) -> list[Any]:
    return [1 if place == axis else x for place, x in enumerate(size, -len(size))]


def _store(node: Node, layout: ir.Layout, site: Site) -> Store:
    out = hints.of_layout(layout)
    if node.axis:
        return Store(node, out.element, strides_of(out))
    return Store(node, out.element, operator_for(site.problem).problem(site.call, out).out)


def _extra(value: Any, axes: Axes) -> Operand:
    lengths = convert_shape_to_inductor(axes.lengths)
    return hints.in_memory(lowering.view(value, lengths))


def _input(extra: Operand, axes: Axes) -> Input:
    return Input(extra.element, broadcast_strides_of(extra), extra.shape[-2] * axes.in_blocks)
