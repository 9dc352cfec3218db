"""What `nn.Module` keeps to itself."""

from typing import Any

from torch import nn

# Their hooks gather a module's weights, and take any output.
_SHARDERS = "torch.distributed.", "deepspeed."


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_hooks_of_users(module: nn.Module) -> bool:
    """Among those that get its output, or that output's gradient."""
    tables = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return any(not str(getattr(hook, "__module__", "")).startswith(_SHARDERS) for hook in hooks)
