"""Our passes over the joint graph, which has the forward and the backward pass in one."""

from torch import fx

from torch_npu_inductor.inductor import switches
from torch_npu_inductor.inductor.as_eager.nodes import uses_npu
from torch_npu_inductor.inductor.joint import (
    activations,
    attention,
    experts,
    gradients,
    losses,
    norms,
)


def run_passes(module: fx.GraphModule) -> None:
    graph = module.graph
    if not uses_npu(graph):
        return
    attention.simplify_operands(graph)
    norms.average_heads_as_they_lie(graph)
    activations.mask_in_the_backward_pass(graph)
    gradients.lay_out_as_their_weights(graph)
    losses.join_backward_of_cross_entropy(graph)
    has_experts = experts.group_matmuls(graph)
    if has_experts or any("recompute" in node.meta for node in graph.nodes):
        switches.mark_as_implicit(graph)
    graph.eliminate_dead_code()
    module.recompile()
