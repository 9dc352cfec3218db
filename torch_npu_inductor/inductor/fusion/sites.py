"""Makes one fused site of the sites of matmuls that are being lowered."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import fx

from catlass_templates import DType, products
from catlass_templates.problem import Extra, Output, Role, Strides
from torch_npu_inductor.compat.inductor import V, convert_shape_to_inductor, ir, lowering
from torch_npu_inductor.inductor import hints
from torch_npu_inductor.inductor.fusion.match import Epilogue
from torch_npu_inductor.inductor.fusion.matmuls import SHARED_ROLES, Matmul
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.ops import Operand, operator_for
from torch_npu_inductor.ops.mm import broadcast_strides_of, strides_of
from torch_npu_inductor.ops.operands import dtype_name


def sibling(first: Site, matmul: Matmul) -> Site | None:
    """The site of a later matmul with the same `a` as `first`, if it has a problem."""
    given = matmul.call
    shared = {given.extras[x]: first.call.extras[x] for x in SHARED_ROLES if x in given.extras}
    shared[given.a] = first.call.a
    call = given.map(lambda x: shared.get(x) or hints.unsettled(V.graph.env[x.value]))
    call = hints.settled(call)
    size = [*first.layout.size[:-1], call.b.value.get_size()[-1]]
    layout = ir.FixedLayout(first.layout.device, first.layout.dtype, size)
    problem = matmul.operator.read_problem(call, hints.of_layout(layout))
    return None if isinstance(problem, str) else Site(problem, call, layout)


def quantising(site: Site, rows: Any) -> Site:
    """With `rows` in the place of their quantised values and scales."""
    a = hints.in_memory(lowering.view(rows, site.call.a.value.get_size()))
    extras = dict(site.call.extras)
    del extras[Role.TOKEN_SCALE]
    problem = products.quantising(site.problem, a.element, strides_of(a))
    return Site(problem, dataclasses.replace(site.call, a=a, extras=extras), site.layout)


def together(sites: Sequence[Site], epilogue: Epilogue | None) -> Site:
    """Its outputs are the epilogue's, or else the products."""
    first, *others = sites
    problems = [site.problem for site in sites]
    own = ((x.call.b, x.call.bias, x.call.extras.get(Role.SCALE)) for x in others)
    inputs = [operand.value for operands in own for operand in operands if operand]
    if epilogue is None:
        problem, layouts = products.side_by_side(*problems), [site.layout for site in sites]
    else:
        size = [*first.layout.size[:-1], *convert_shape_to_inductor(epilogue.shape[-1:])]
        dtypes = (node.meta["val"].dtype for node in epilogue.outputs)
        layouts = [ir.FixedLayout(first.layout.device, dtype, size) for dtype in dtypes]
        outputs = [
            Output(epilogue.root_of(node), *_stored(first, layout))
            for node, layout in zip(epilogue.outputs, layouts, strict=True)
        ]
        extras = [_extra(node, axes, size) for node, axes in epilogue.extras.items()]
        described = [Extra(x.element, broadcast_strides_of(x)) for x in extras]
        problem = products.with_epilogue(products.with_weights(*problems), outputs, described)
        inputs += [extra.value for extra in extras]
    return Site(problem, first.call, layouts[0], inputs, more_layouts=layouts[1:])


def _stored(site: Site, layout: ir.Layout) -> tuple[DType, int, Strides]:
    out = hints.of_layout(layout)
    strides = operator_for(site.problem).problem(site.call, out).out
    return DType(dtype_name(out.dtype)), out.shape[-1], strides


def _extra(node: fx.Node, axes: tuple[bool, ...], size: Sequence[Any]) -> Operand:
    shape = [length if runs else 1 for length, runs in zip(size, axes, strict=True)]
    return hints.in_memory(lowering.view(V.graph.env[node], shape))
