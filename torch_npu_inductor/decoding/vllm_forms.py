"""Whether a module of vLLM's computes what our fused layers do, whatever its model.

Its own `forward` is run on the host with stand-ins for its parts, and compared with the usual form.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Large, so that a clamp or a scale that grows with the position would show.
_LARGEST, _POSITION = 1e4, 10**7


def is_usual_layer(layer: nn.Module) -> bool:
    """A norm with its residual, attention, another such norm, and an MLP."""

    def norm(factor: float) -> Callable[..., Any]:
        return lambda x, residual=None: (
            x * factor if residual is None else (x * factor, x + residual)
        )

    parts: dict[str, Callable[..., Any]] = {
        "input_layernorm": norm(3),
        "self_attn": lambda positions, hidden_states: hidden_states.flip(-1) + positions[:, None],
        "post_attention_layernorm": norm(5),
        "mlp": lambda x: x.roll(1, -1),
    }
    positions, x, other = _positions(), _rows(4), _rows(4).square()

    def usual(total: Tensor) -> tuple[Tensor, Tensor]:
        attended = parts["self_attn"](positions, x * 3)
        return parts["mlp"](attended * 5), attended + total

    return _takes(layer, "positions", "hidden_states", "residual") and all(
        _gives(layer, parts, (positions, x, residual), usual(total))
        for residual, total in ((None, x), (other, x + other))
    )


def is_usual_attention(attention: Any) -> bool:
    """One projection, any norm of each head of q and k, their rotation, attention, a projection."""
    inner = getattr(attention, "attn", None)
    if not (hasattr(inner, "num_kv_heads") and _takes(attention, "positions", "hidden_states")):
        return False
    size, *heads = (getattr(inner, x) for x in ("head_size", "num_heads", *["num_kv_heads"] * 2))
    positions, x = _positions(), _rows(sum(heads) * size)
    parts: dict[str, Callable[..., Any]] = {
        "qkv_proj": lambda x: (x.flip(-1), None),
        "rotary_emb": lambda positions, q, k: (q + positions[:, None], k - positions[:, None]),
        "attn": lambda q, k, v: torch.cat([q, k, v], -1),
        "o_proj": lambda x: (x.roll(1, -1), None),
    }
    q, k, v = x.flip(-1).split([count * size for count in heads], -1)
    if hasattr(attention, "q_norm"):
        parts |= {"q_norm": lambda x: x.flip(-1) * 3, "k_norm": lambda x: x.flip(-1) * 5}
        q, k = (
            parts[f"{name}_norm"](y.unflatten(1, (-1, size))).flatten(1)
            for name, y in (("q", q), ("k", k))
        )
    expected = parts["attn"](*parts["rotary_emb"](positions, q, k), v).roll(1, -1)
    return _gives(attention, parts, (positions, x), (expected,))


def is_usual_mlp(mlp: nn.Module) -> bool:
    """One projection, its activation, and another."""
    parts: dict[str, Callable[..., Any]] = {
        "gate_up_proj": lambda x: (x.flip(-1), None),
        "act_fn": lambda x: x * x.roll(1, -1),
        "down_proj": lambda x: (x + 3, None),
    }
    x = _rows(4)
    return _gives(mlp, parts, (x,), (parts["act_fn"](x.flip(-1)) + 3,))


def _takes(module: nn.Module, *names: str) -> bool:
    return tuple(inspect.signature(module.forward).parameters) == names


def _gives(
    module: nn.Module, parts: dict[str, Any], given: tuple[Any, ...], expected: tuple[Tensor, ...]
) -> bool:
    if {name for name, _ in module.named_children()} != parts.keys() or "forward" in vars(module):
        return False
    twin = copy.copy(module)
    vars(twin).update(parts)
    try:
        got = twin.forward(*(x if x is None else x.clone() for x in given))
    except (AttributeError, TypeError, ValueError, RuntimeError, AssertionError):
        return False  # It wants more of its parts than the usual form does.
    got = got if isinstance(got, tuple) else (got,)
    return len(got) == len(expected) and all(
        torch.is_tensor(x) and x.is_cpu and x.equal(y) for x, y in zip(got, expected, strict=True)
    )


def _rows(width: int) -> Tensor:
    values = torch.linspace(-_LARGEST, _LARGEST, 2 * width, dtype=torch.float64, device="cpu")
    return values.view(2, width)


def _positions() -> Tensor:
    return torch.tensor([1, _POSITION], device="cpu")
