"""Our part in one `GraphLowering`. It is set on the instance, and so lasts as long as that does."""

import functools
from typing import Any

from torch import fx

from torch_npu_inductor.compat.inductor import decompose_matmuls, ir, tree_leaves
from torch_npu_inductor.inductor import graph_matmuls, plain_formats, residuals, rotary
from torch_npu_inductor.inductor.as_eager import casts, lazy_signs, writes
from torch_npu_inductor.inductor.fusion import Fusions
from torch_npu_inductor.inductor.joint.new_nodes import STORED_ONCE
from torch_npu_inductor.inductor.lowering import report_if_never_lowered
from torch_npu_inductor.inductor.rotary import static_cache


def attach(graph: Any, module: fx.GraphModule) -> None:
    """Call it before `__init__`, which notes where each value is last used: fusion moves nodes."""
    decompose_matmuls(module)
    lazy_signs.compute_in(module.graph)
    static_cache.join_in(module.graph)
    rotary.join_in(module.graph)
    residuals.store_at_each_norm(module.graph)
    graph.npu_inductor_fusions = Fusions.survey(module.graph)
    graph.run_node = functools.partial(_run_node, graph)
    graph.init_wrapper_code = functools.partial(_init_wrapper_code, graph)


def unprinted_facts(module: fx.GraphModule | None) -> list[object]:
    """For a cache's key: what decides the generated code, and does not show in the graph's text."""
    graphs = [x for x in module.modules() if isinstance(x, fx.GraphModule)] if module else []
    return [
        (
            [node.name for node in each.graph.nodes if casts.is_written(node)],
            lazy_signs.suspects(each.graph),
            plain_formats.private_constants(each),
        )
        for each in graphs
    ]


def _run_node(graph: Any, node: fx.Node) -> Any:
    report_if_never_lowered(node)
    writes.store_earlier_reads(graph, node)
    result = Fusions.of(graph).run_node(node, type(graph).run_node.__get__(graph))
    if STORED_ONCE in node.meta and isinstance(result, ir.TensorBox):  # No epilogue has taken it.
        result.realize()
    if node.op == "call_function" and "npu_format_cast" in str(node.target):
        # Its storage keeps the format, in which no later result is written.
        boxes = (box for box in tree_leaves(result) if isinstance(box, ir.TensorBox))
        graph.never_reuse_buffers.update(box.get_name() for box in boxes)
    return result


def _init_wrapper_code(graph: Any, is_subgraph: bool = False, *args: Any, **kwargs: Any) -> None:
    type(graph).init_wrapper_code(graph, is_subgraph, *args, **kwargs)
    if graph.cpp_wrapper or graph.fx_wrapper:
        return
    if "npu" in graph.device_types:
        plain_formats.guard_kernel_calls(graph.wrapper_code)
    if not is_subgraph:
        graph_matmuls.write_declarations(graph)
        if "npu" in graph.device_types:
            lazy_signs.resolve_at_each_call(graph)
