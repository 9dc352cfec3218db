"""The head's two passes over the vocabulary, as operators that a compiler does not enter.

They go by chunks of classes. So a weight's gradient is one product, a chunk's gradient is still in
L2 when it is multiplied, and the logits that were kept are never written to.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from catlass_templates.graph.operations import SOFTMAX
from torch_npu_inductor.compat import overrides, process_groups
from torch_npu_inductor.device.formats import in_plain_format
from torch_npu_inductor.loss import logit_gradients, targets
from torch_npu_inductor.loss.matmuls import Chunk, suits, tuned

# They tune, and one waits for the host.
_TAGS = (torch.Tag.cudagraph_unsafe,)
# A narrower chunk cannot hide the float32 sum's traffic, and a wider one crowds L2.
_STEP, _NARROWEST, _WIDEST = 1536, 3072, 12288
_SPARE_SHARE = 0.095  # Of the logits' memory, for a chunk and the float32 sum together.
_TILE = 256


def width_for(tokens: int, classes: int, features: int, itemsize: int, budget: int) -> int:
    """The classes of a chunk."""
    spare = int(_SPARE_SHARE * classes) - features * 4 // itemsize
    width = min(max(spare // _STEP * _STEP, _NARROWEST), _WIDEST)
    while width > _TILE and tokens * width * itemsize > budget:
        width = max(width // 2 // _TILE * _TILE, _TILE)
    return min(width, classes)


def _merged(statistics: Tensor) -> Tensor:
    """`SOFTMAX` of a whole vocabulary, from a row of each for each of its parts."""
    shifts, log_sums, entropies = statistics
    if len(shifts) == 1:
        return statistics[:, 0]
    shift = shifts.amax(0)
    logs = (shifts - shift) + log_sums
    masses = logs.exp()
    total = masses.sum(0)
    weighted = torch.where(masses == 0, 0, masses * (entropies - logs)).sum(0)
    log_sum = total.log()
    return torch.stack([shift, log_sum, log_sum + weighted / total])


@torch.library.custom_op("npu_inductor::head_forward", mutates_args=(), tags=_TAGS)
def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Tensor,
    factors: Tensor | None,
    cap_scale: float,
    ignore_index: int | None,
    width: int,
    keeps_logits: bool,
    finds_top: bool,
    group: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The logits if kept; their `SOFTMAX`; the `wanted` classes' logits; each token's best class
    if asked for; and with a `group`, the targets as this shard numbers them."""
    hidden, weight, wanted = map(_dense, (hidden, weight, wanted))
    (tokens, features), classes = hidden.shape, len(weight)
    shards = process_groups.named(group) if group else None
    first_class, all_classes = _place_in(shards, classes, hidden.device) if group else (0, classes)
    with overrides.no_autocast(), targets.checked(wanted, all_classes, ignore_index):
        own = wanted - first_class if group else wanted
        of_chunk, of_all = (
            Chunk(tokens, n, features, hidden.dtype, bias is not None).statistics(
                factors is not None, cap_scale
            )
            for n in (width, classes)
        )
        multiply = tuned(of_chunk, hidden.device)
        width = classes if keeps_logits and suits(of_all, of_chunk, hidden.device) else width
        logits = hidden.new_empty(tokens, classes if keeps_logits else width)
        parts = list(_parts(weight, bias, width))
        statistics = hidden.new_empty(len(SOFTMAX), len(parts), tokens, dtype=torch.float32)
        columns = own.clamp(0, classes - 1)[:, None]
        within = None if keeps_logits else columns % width
        inputs = [] if factors is None else [_dense(factors)[:, None]]
        picked, tops = [], []
        for (part, operands), rows in zip(parts, statistics.unsqueeze(-1).unbind(1), strict=True):
            chunk = logits[:, part if keeps_logits else slice(part.stop - part.start)]
            multiply(hidden, *operands, *inputs, *rows, out=chunk)
            if within is not None:
                picked.append(logits.gather(1, within))
            if finds_top:
                tops.append(chunk.argmax(1) + part.start)
        if keeps_logits:
            of_targets = logits.gather(1, columns)[:, 0]
        else:
            of_targets = torch.cat(picked, 1).gather(1, columns // width)[:, 0]
            logits = hidden.new_empty(0)
        top = torch.stack(tops).gather(0, statistics[0].argmax(0, True))[0] if finds_top else None
        statistics = _merged(statistics)
        if group:
            of_targets = torch.where(own == columns[:, 0], of_targets, 0)
            dist.all_reduce(of_targets, group=shards)
            whole = statistics.new_empty(dist.get_world_size(shards) * len(SOFTMAX), tokens)
            dist.all_gather_into_tensor(whole, statistics, shards)
            statistics = _merged(whole.view(-1, len(SOFTMAX), tokens).transpose(0, 1))
    top = wanted.new_empty(0) if top is None else top
    return logits, statistics, of_targets, top, own if group else wanted.new_empty(0)


@forward.register_fake
def _(
    hidden: Tensor, weight: Tensor, bias: Any, wanted: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    *_, keeps_logits, finds_top, group = others
    tokens, classes = hidden.shape[0], weight.shape[0]
    return (
        hidden.new_empty((tokens, classes) if keeps_logits else (0,)),
        hidden.new_empty(len(SOFTMAX), tokens, dtype=torch.float32),
        hidden.new_empty(tokens),
        wanted.new_empty(tokens if finds_top else 0),
        wanted.new_empty(tokens if group else 0),
    )


@torch.library.custom_op("npu_inductor::head_backward", mutates_args=(), tags=_TAGS)
def backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits: Tensor | None,
    grad_logits: Tensor | None,
    tokens: list[Tensor | None],
    cap_scale: float,
    width: int,
    needed: list[bool],
    group: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those gradients of the first three that are `needed`. The weight's alone is not float32.

    Without `logits` it computes them again. With a `group`, the ranks add up the first gradient.
    """
    hidden, weight, device = _dense(hidden), _dense(weight), hidden.device
    rows = logit_gradients.Tokens._make(x if x is None else _dense(x) for x in tokens)
    shape = Chunk(len(hidden), width, hidden.shape[1], hidden.dtype, bias is not None)
    problems = shape.logits(), shape.hidden_gradient(), shape.weight_gradient()
    with overrides.no_autocast():
        recompute, add_to_hidden, of_weight = (
            tuned(problem, device) if is_needed else None
            for problem, is_needed in zip(problems, (logits is None, *needed), strict=False)
        )
        grad_hidden, grad_weight, grad_bias = _gradients(hidden, weight, needed)
        if add_to_hidden:
            grad_hidden.zero_()
        scratch = hidden.new_empty(len(hidden), width)
        for part, operands in _parts(weight, bias, width):
            chunk = scratch[:, : part.stop - part.start]
            if recompute:
                recompute(hidden, *operands, out=chunk)
            given = chunk if logits is None else logits[:, part]
            logit_gradients.write(chunk, given, rows, part.start, cap_scale)
            if grad_logits is not None:
                chunk += grad_logits[:, part]
            if add_to_hidden:
                add_to_hidden(chunk, weight[part], grad_hidden, out=grad_hidden)
            if of_weight:
                of_weight(chunk.T, hidden, out=grad_weight[part])
            if needed[2]:
                torch.sum(chunk, 0, dtype=torch.float32, out=grad_bias[part])
        if group and add_to_hidden:
            dist.all_reduce(grad_hidden, group=process_groups.named(group))
    return grad_hidden, grad_weight, grad_bias


@backward.register_fake
def _(hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, needed, _ = others
    return _gradients(hidden, weight, needed)


def _gradients(hidden: Tensor, weight: Tensor, needed: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    return (
        hidden.new_empty(hidden.shape if needed[0] else (0,), dtype=torch.float32),
        weight.new_empty(weight.shape if needed[1] else (0,)),
        weight.new_empty(weight.shape[0] if needed[2] else 0, dtype=torch.float32),
    )


def _parts(weight: Tensor, bias: Tensor | None, width: int) -> Iterator[tuple[slice, list[Tensor]]]:
    """Each chunk's classes, with its right operand and any bias."""
    biases = [] if bias is None else [_dense(bias)]
    for first in range(0, len(weight), width):
        part = slice(first, min(first + width, len(weight)))
        yield part, [weight[part].T, *(x[part] for x in biases)]


def _place_in(shards: dist.ProcessGroup | None, classes: int, device: torch.device) -> list[int]:
    """The classes of the ranks before this one, and of all."""
    sizes = torch.empty(dist.get_world_size(shards), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(sizes, sizes.new_full((1,), classes), shards)
    listed = sizes.tolist()
    return [sum(listed[: dist.get_rank(shards)]), sum(listed)]


def _dense(tensor: Tensor) -> Tensor:
    return in_plain_format(tensor).contiguous()
