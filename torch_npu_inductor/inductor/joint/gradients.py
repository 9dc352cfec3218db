"""Computes a weight's gradient in the weight's own layout, so that autograd need not copy it."""

from collections.abc import Iterator

import torch
from torch import fx

from catlass_templates import Problem
from torch_npu_inductor import settings
from torch_npu_inductor.compat.inductor import gradients_of_inputs
from torch_npu_inductor.inductor.as_eager.nodes import is_on_npu, value_of
from torch_npu_inductor.inductor.fusion.matmuls import RESHAPES, are_same
from torch_npu_inductor.inductor.joint.new_nodes import add_before, trace
from torch_npu_inductor.inductor.site import read_node
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file

aten = torch.ops.aten
Path = tuple[fx.Node, ...]


def lay_out_as_their_weights(graph: fx.Graph) -> None:
    changed: set[fx.Node] = set()
    for weight, gradient in gradients_of_inputs(graph):
        value = value_of(weight)
        if not (is_on_npu(weight) and value.dim() == 2):
            continue
        by_rows, by_columns = (are_same([stride], [1]) for stride in reversed(value.stride()))
        if by_rows != by_columns:
            for product, *after in list(_products_laid_out_otherwise(gradient, by_columns)):
                if _transpose(product):
                    changed.update(after)
    for node in filter(changed.__contains__, graph.nodes):
        trace(node)


def _products_laid_out_otherwise(gradient: fx.Node, by_columns: bool) -> Iterator[Path]:
    """Each with the nodes that lead from it to the gradient, and to nothing else."""
    pending: list[tuple[Path, bool]] = [((gradient,), by_columns)]
    while pending:
        path, by_columns = pending.pop()
        node, value = path[0], value_of(path[0])
        if len(node.users) != 1 or not isinstance(value, torch.Tensor) or value.dim() != 2:
            continue
        if node.target is aten.mm.default and by_columns:
            yield path
        elif node.target is aten.permute.default:
            pending.append(
                ((node.all_input_nodes[0], *path), by_columns != (node.args[1] == [1, 0]))
            )
        elif node.target in RESHAPES or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            alike = (x for x in node.all_input_nodes if _has_shape(x, value))
            pending += (((x, *path), by_columns) for x in alike)


def _has_shape(node: fx.Node, like: torch.Tensor) -> bool:
    return are_same(getattr(value_of(node), "shape", ()), like.shape)


def _transpose(product: fx.Node) -> bool:
    """Writes `a @ b` as `(b.T @ a.T).T`."""
    a, b = (add_before(product, aten.permute.default, x, [1, 0]) for x in product.args)
    swapped = add_before(product, aten.mm.default, b, a)
    if not _can_have_a_winner(swapped):
        return False
    product.replace_all_uses_with(add_before(product, aten.permute.default, swapped, [1, 0]))
    return True


def _can_have_a_winner(product: fx.Node) -> bool:
    """A tuning file may hold the product only as autograd wrote it."""
    chosen = settings.current()
    if chosen.mode not in ("replay", "strict") or not chosen.tuning_file:
        return True
    found = read_node(product)
    problem = found and found[0].read_problem(*found[1:])
    file = open_tuning_file(chosen.tuning_file)
    return isinstance(problem, Problem) and bool(file.entries_of(problem))
