"""Adds calls to a graph that Dynamo recorded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.inductor import fake_mode_of
from torch_npu_inductor.inductor.as_eager.nodes import value_of


@contextlib.contextmanager
def emitting(place: fx.Node) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that makes a node a proxy, on which torch's calls go before `place`."""
    graph, node = place.graph, place.prev
    tracer = fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(place):
        yield lambda x: fx.Proxy(x, tracer) if isinstance(x, fx.Node) else x
    examples = [value_of(x) for x in graph.find_nodes(op="placeholder")]
    with fake_mode_of(examples), torch.enable_grad():
        while (node := node.next) is not place:
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            call: Any = (
                getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
            )
            node.meta["example_value"] = call(*args, **kwargs)
