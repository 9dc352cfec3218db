"""The patches that let training loops run in modes that capture graphs.

torch_npu's graphs share one pool. Each new step frees what the step before left in it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_inductor.patches.patch import Patch, takes

Function = Callable[..., Any]
_leaves: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def _not_during_backward(can_start: Function) -> Function:
    @functools.wraps(can_start)
    def can_start_a_step(self: Any) -> bool:
        return not _is_in_backward() and can_start(self)

    return can_start_a_step


def _keeping_gradients(run: Function) -> Function:
    @functools.wraps(run)
    def run_in_step(self: Any, new_inputs: list[Any], function_id: Any) -> Any:
        if _leaves and self.current_node is not None and self.can_start_new_generation():
            _move_gradients_out(self.current_node)
        mode = self.id_to_mode[function_id].name
        if mode == "FORWARD":
            _note_leaves(new_inputs)
        awaits_backward = mode == "INFERENCE" and _is_in_a_reentrant_checkpoint(new_inputs)
        outputs = run(self, new_inputs, function_id)
        if awaits_backward:
            self.running_forwards_with_pending_backwards = True
        elif mode == "FORWARD" and _is_in_backward():
            # No backward runs for a recomputation, and a replay's own tensors would keep its node.
            return [x.detach() if isinstance(x, torch.Tensor) else x for x in outputs]
        return outputs

    return run_in_step


def _note_leaves(inputs: list[Any]) -> None:
    for value in inputs:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            leaf = value if value.is_leaf else value._base
            if leaf is not None and leaf.is_leaf and id(leaf) not in _leaves:
                _leaves[id(leaf)] = leaf


def _move_gradients_out(last: Any) -> None:
    """Autograd takes a graph's output as `.grad` without a copy. Later ones are added to it."""
    held = (leaf.grad for leaf in list(_leaves.values()))
    gradients = [x for x in held if type(x) is torch.Tensor and not x.is_sparse]
    in_pool = {storage.data_ptr() for storage in last.path_live_weakrefs()} if gradients else ()
    for gradient in gradients:
        if gradient.untyped_storage().data_ptr() in in_pool:
            gradient.data = gradient.detach().clone()


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_in_a_reentrant_checkpoint(inputs: list[Any]) -> bool:
    """Its forward pass is that of an `autograd.Function`, and an input needs a gradient."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return any(type(x) is torch.Tensor and x.requires_grad for x in inputs)


def _manager() -> type:
    from torch_npu.npu._graph_tree import NPUGraphTreeManager

    return NPUGraphTreeManager


PATCHES = (
    Patch(
        "NPUGraphTreeManager.can_start_new_generation",
        _manager,
        "can_start_new_generation",
        _not_during_backward,
        looks_right=takes("self"),
        why="a checkpoint's recomputation is taken for a new step, which frees its own inputs",
    ),
    Patch(
        "NPUGraphTreeManager.run",
        _manager,
        "run",
        _keeping_gradients,
        looks_right=takes("self", "new_inputs", "function_id"),
        why="the next micro-batch overwrites the gradients of the one before",
    ),
)
