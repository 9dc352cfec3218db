"""Whether a module of vLLM's computes what our fused layers do, whatever its model.

Its own `forward` is run on the host with stand-ins for its parts, and compared with the usual form.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu_inductor.decoding.rotary import by_halves

# Large, so that a clamp or a scale that grows with the position would show.
_LARGEST, _POSITION = 1e4, 10**7
# What a module raises that wants more of its parts than the usual form does.
_WANTS_MORE = AttributeError, TypeError, ValueError, RuntimeError, AssertionError, LookupError
_HEAD_NORMS: dict[str, Callable[..., Any]] = {
    "q_norm": lambda x: x.flip(-1) * 3,
    "k_norm": lambda x: x.flip(-1) * 5,
}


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
    size, heads = attention.attn.head_size, _heads(inner)
    positions, x = _positions(), _rows(sum(heads) * size)
    parts: dict[str, Callable[..., Any]] = {
        "qkv_proj": lambda x: (x.flip(-1), None),
        "rotary_emb": lambda positions, q, k: (q + positions[:, None], k - positions[:, None]),
        "attn": lambda q, k, v: torch.cat([q, k, v], -1),
        "o_proj": lambda x: (x.roll(1, -1), None),
    }
    q, k, v = x.flip(-1).split([count * size for count in heads], -1)
    if hasattr(attention, "q_norm"):
        parts |= _HEAD_NORMS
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


def is_usual_transformers_layer(layer: Any) -> bool:
    """The same layer as transformers writes it, once vLLM has merged its projections."""
    x, angles = _rows(4)[None], (_rows(4), _rows(4).square())
    parts: dict[str, Callable[..., Any]] = {
        "input_layernorm": lambda x: x * 3,
        "self_attn": lambda hidden_states, position_embeddings, **_: (
            hidden_states.flip(-1) + position_embeddings[0] - position_embeddings[1],
            None,
        ),
        "post_attention_layernorm": lambda x: x * 5,
        "mlp": lambda x: x.roll(1, -1),
    }
    total = x + parts["self_attn"](x * 3, angles)[0]
    expected = total + parts["mlp"](total * 5)
    return (
        _gives(layer, parts, (x,), (expected,), **_keywords(angles))
        and _is_usual_transformers_attention(layer.self_attn)
        and _is_usual_transformers_mlp(layer.mlp)
    )


def _is_usual_transformers_attention(attention: Any) -> bool:
    if not hasattr(getattr(attention, "attn", None), "num_kv_heads"):
        return False
    size, heads = attention.attn.head_size, _heads(attention.attn)
    x, cos, sin = _rows(sum(heads) * size), _rows(size), _rows(size).square()
    parts: dict[str, Callable[..., Any]] = {
        "qkv_proj": lambda x: x.flip(-1),
        "attn": lambda q, k, v: torch.cat([q, k, v], -1),
        "o_proj": lambda x: x.roll(1, -1),
    }
    q, k, v = x.flip(-1).unflatten(1, (-1, size)).split(heads, 1)
    if hasattr(attention, "q_norm"):
        parts |= _HEAD_NORMS
        q, k = parts["q_norm"](q), parts["k_norm"](k)

    q, k = (by_halves(each, cos[:, None], sin[:, None]) for each in (q, k))
    expected = torch.cat([q, k, v], 1).flatten(1).roll(1, -1)
    keywords = _keywords((cos[None], sin[None]))
    return _gives(attention, parts, (x[None],), (expected[None], None), **keywords)


def _is_usual_transformers_mlp(mlp: nn.Module) -> bool:
    parts: dict[str, Callable[..., Any]] = {
        "gate_up_proj": lambda x: x.flip(-1),
        "act_fn": lambda x, down: x * x.roll(1, -1),
        "down_proj": lambda x: x + 3,
    }
    x = _rows(4)[None]
    return _gives(mlp, parts, (x,), (parts["act_fn"](x.flip(-1), None) + 3,))


def only_chains_its_layers(model: Any) -> bool:
    """Whether a model of transformers' hands each layer's result to the next one untouched.

    All layers must get the same angles too. Results and angles are objects that allow nothing else.
    """
    x, angles, calls = _rows(4)[None], object(), list[tuple[object, object]]()
    results = [*(object() for _ in model.layers[1:]), x]

    def layer(hidden_states: object, *, position_embeddings: object, **_: object) -> object:
        calls.append((hidden_states, position_embeddings))
        return results[len(calls) - 1]

    twin = copy.copy(model)
    vars(twin).update(layers=[_StandIn(layer, each) for each in model.layers], norm=lambda x: x)
    vars(twin).update(rotary_emb=lambda *_, **__: angles)
    try:
        twin.forward(inputs_embeds=x, position_ids=_positions()[None], use_cache=False)
    except _WANTS_MORE:
        return False
    return [given for given, _ in calls[1:]] == results[:-1] and all(
        given is angles for _, given in calls
    )


def _keywords(angles: object) -> dict[str, Any]:
    """What a model of transformers' passes its layers under vLLM."""
    absent = dict.fromkeys(("attention_mask", "past_key_values"))
    return {"position_embeddings": angles, "position_ids": _positions()[None], **absent}


def _heads(inner: Any) -> list[int]:
    return [inner.num_heads, inner.num_kv_heads, inner.num_kv_heads]


class _StandIn:
    """It computes `function`, and has the attributes of `real`."""

    def __init__(self, function: Callable[..., Any], real: nn.Module) -> None:
        self.forward, self._real = function, real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _takes(module: nn.Module, *names: str) -> bool:
    return (
        "forward" not in vars(module)
        and tuple(inspect.signature(module.forward).parameters) == names
    )


def _gives(
    module: nn.Module,
    parts: dict[str, Any],
    given: tuple[Any, ...],
    expected: tuple[Tensor | None, ...],
    **keywords: Any,
) -> bool:
    # vLLM binds a rewritten `forward` to each module of transformers' whose projections it merges.
    is_method = getattr(module.forward, "__self__", None) is module
    if {name for name, _ in module.named_children()} != parts.keys() or not is_method:
        return False
    twin = copy.copy(module)
    vars(twin).update({name: _StandIn(x, getattr(module, name)) for name, x in parts.items()})
    forward: Any = module.forward
    try:
        got = forward.__func__(twin, *(x if x is None else x.clone() for x in given), **keywords)
    except _WANTS_MORE:
        return False
    got = got if isinstance(got, tuple) else (got,)
    return len(got) == len(expected) and all(
        x is None if y is None else torch.is_tensor(x) and x.is_cpu and x.equal(y)
        for x, y in zip(got, expected, strict=True)
    )


def _rows(width: int) -> Tensor:
    values = torch.linspace(-_LARGEST, _LARGEST, 2 * width, dtype=torch.float64, device="cpu")
    return values.view(2, width)


def _positions() -> Tensor:
    return torch.tensor([1, _POSITION], device="cpu")
