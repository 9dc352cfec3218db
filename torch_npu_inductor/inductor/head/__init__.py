"""Finds an output head and its loss before autograd, and has `loss.head` compute them."""

import math
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, optimization_hint

from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.dynamo import is_called_by_dynamo
from torch_npu_inductor.compat.inductor import bundles_graphs
from torch_npu_inductor.inductor import switches
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.fusion.matmuls import FLOATS
from torch_npu_inductor.inductor.head import calls, matmuls
from torch_npu_inductor.inductor.head.forms import Forms, Unfollowed
from torch_npu_inductor.inductor.head.matmuls import Matmul
from torch_npu_inductor.inductor.head.returned_logits import Link
from torch_npu_inductor.inductor.head.rewrite import Rewrite
from torch_npu_inductor.loss import chunks, head, refusals
from torch_npu_inductor.loss.matmuls import Chunk
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file

Compiled = Callable[..., Any]
# With fewer, the logits are too small to be worth the head's launches and its wait for the host.
_FEWEST_CLASSES = 128


def compiled_with_heads(module: Any, compile_graph: Callable[[], Compiled]) -> Compiled:
    """Rewrites `module`, and then calls `compile_graph`."""
    is_plain = isinstance(module, fx.GraphModule) and not (config.cpp_wrapper or config.fx_wrapper)
    is_ours = switches.why_stand_aside() is None and switches.fuses_epilogues()
    if not (is_plain and is_ours and is_called_by_dynamo()) or calls.has_transforms(module.graph):
        return compile_graph()
    size = len(module.graph.nodes)
    matmuls.split_linear_cross_entropy(module.graph)
    links = []
    for matmul, losses in matmuls.heads_in(module.graph).items():
        try:
            links += _fuse(matmul)
        except Unfollowed as reason:
            if losses != {"logsumexp"}:  # That alone is an epilogue.
                refusals.report(_tokens_of(matmul), matmul.rows_of_weight, str(reason))
    if len(module.graph.nodes) != size:
        module.recompile()
    compiled = compile_graph()
    for link in reversed(links):
        compiled = link.around(compiled)
    return compiled


def _fuse(matmul: Matmul) -> list[Link]:
    value, graph = value_of(matmul.node), matmul.node.graph
    if value.dtype not in FLOATS or has_free_unbacked_symbols(value):
        return []
    if value.shape[-1] < _FEWEST_CLASSES or not _tokens_of(matmul):
        return []
    forms = Forms.after(matmul.node, set(calls.with_gradients(graph)))
    if all(result.name == "logsumexp" for result in forms.results.values()):
        readers = (calls.name_of(node) or node.name for node in forms.readers)
        raise Unfollowed(f"the logits go to `{next(readers, 'no loss')}`")
    rewrite = Rewrite(matmul, forms)
    _check_tuning_file(matmul, rewrite)
    is_only_returned = [x.op for x in forms.readers] == ["output"] and all(
        node is matmul.node for node in forms.readers[0].all_input_nodes if node in forms.wides
    )
    # A graph that is saved whole would be loaded without what is around it.
    links = is_only_returned and forms.wides[matmul.node].learns and not bundles_graphs()
    scored = rewrite.apply(detaches_logits=links)
    return [Link.make(matmul, scored.logits.node)] if links else []  # type: ignore[attr-defined]


def _check_tuning_file(matmul: Matmul, rewrite: Rewrite) -> None:
    chosen = settings.current()
    if chosen.mode not in ("replay", "strict") or not chosen.tuning_file:
        return
    (classes, features), dtype = map(int, matmul.rows_of_weight.shape), value_of(matmul.node).dtype
    tokens, (cap_scale, factor) = _tokens_of(matmul), rewrite.wide.scaling
    width = chunks.width_for(tokens, classes, features, dtype.itemsize, head.budget())
    chunk = Chunk(tokens, width, features, dtype, bool(matmul.bias))
    fusion = chunk.statistics(factor != 1 or bool(rewrite.wide.per_token), cap_scale)
    if not open_tuning_file(chosen.tuning_file).entries_of(fusion):
        raise Unfollowed("the tuning file has no entry for the fused head")


def _tokens_of(matmul: Matmul) -> int:
    return optimization_hint(math.prod(value_of(matmul.node).shape[:-1]))
