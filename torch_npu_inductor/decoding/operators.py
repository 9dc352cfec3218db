"""The operators in `torch.ops.npu_inductor` that write to a key-value cache."""

import torch
from torch import Tensor

from catlass_templates.graph.fusion import Norm
from torch_npu_inductor.errors import BadOperands

# Every process that is enabled defines the operators, and few call them. So each imports its own.


@torch.library.custom_op("npu_inductor::rotary_cache", mutates_args=("key_cache", "value_cache"))
def rotary_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    epsilon: float = 1e-6,
) -> list[Tensor]:
    from torch_npu_inductor.decoding.rotary import Step, rotate_and_cache

    _check(q, k, v, positions, cos_sin, key_cache, value_cache, slots, q_weight, k_weight)
    norms = q_weight, k_weight, positions.long(), slots, Norm(epsilon)
    return rotate_and_cache(Step(key_cache, value_cache, q, k, v, cos_sin, None, *norms), True)


@rotary_cache.register_fake
def _(q: Tensor, k: Tensor, *_: object, **__: object) -> list[Tensor]:
    return [q.new_empty(q.shape), k.new_empty(k.shape)]


@torch.library.custom_op(
    "npu_inductor::_rotary_static_cache", mutates_args=("key_cache", "value_cache")
)
def rotary_static_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    epsilon: float,
    rounds: bool,
    adds_one: bool,
) -> Tensor:
    """All but the slots and weights are [batch, heads, tokens, size]. The result has tokens first.

    The angles have one head, and may have one sequence.
    """
    from torch_npu_inductor.decoding.rotary import Step, rotate_and_cache

    batch, _, tokens, _ = q.shape
    step = Step._make(
        (
            *(x.transpose(1, 2) for x in (key_cache, value_cache)),
            *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)),
            *(x.flatten(0, -2) for x in (cos, sin)),
            *(q_weight, k_weight, None, slots, Norm(epsilon, rounds, adds_one), tokens),
        )
    )
    return rotate_and_cache(step, False)[0].unflatten(0, (batch, tokens))


@rotary_static_cache.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.transpose(1, 2).shape)


@torch.library.custom_op("npu_inductor::_advance_counters", mutates_args=("counters",))
def advance_counters(counters: list[Tensor], step: int) -> None:
    from torch_npu_inductor.decoding.counters import advance

    advance(counters, step)


def _check(*given: Tensor | None) -> None:
    q, k, v, positions, cos_sin, keys, values, slots, q_weight, k_weight = given
    assert q is not None and k is not None and keys is not None and slots is not None

    def require(holds: bool, otherwise: str) -> None:
        if not holds:
            shapes = ", ".join(str(x if x is None else tuple(x.shape)) for x in given)
            raise BadOperands(f"rotary_cache cannot take the shapes {shapes}. {otherwise}.")

    def has(x: Tensor | None, *shape: int) -> bool:
        return x is not None and x.shape == shape

    require(
        q.dim() == k.dim() == 3 and keys.dim() == 4, "Give q and k three axes, and a cache four"
    )
    (tokens, _, size), heads = q.shape, k.shape[1]
    require(all(has(x, tokens, heads, size) for x in (k, v)), "Give k and v q's tokens and size")
    are_caches = all(has(x, *keys.shape[:2], heads, size) for x in (keys, values))
    require(are_caches, "Give both caches as [pages, tokens of a page, heads, size]")
    is_table = cos_sin is not None and has(cos_sin, len(cos_sin), size) and size % 2 == 0
    require(is_table, "Give cos_sin a row of a head's even size for each position")
    require(has(positions, tokens), "Give a position for each token")
    are_slots = slots.dim() == 1 and len(slots) <= tokens
    require(
        are_slots and slots.dtype in (torch.int32, torch.int64), "Give integer slots, one a token"
    )
    are_weights = (q_weight is None and k_weight is None) or all(has(x, size) for x in given[-2:])
    require(are_weights, "Give both norms' weights a head's size, or give neither")
    require(
        all(x.device == q.device and x.device.type == "npu" for x in given if x is not None),
        "Move them to one npu",
    )
