"""torch_npu's attention for inference and its paged cache, on the host.

They follow torch_npu's docs, and CANN's for aclnnScatterPaKvCache. Three things that those do not
promise are accepted, because vllm-ascend passes them on every card: strided caches, a slot of -1
for a padding token, and other head sizes than 128 in the layout TND.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64, uint8

from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    VendorCall,
    on_host,
    ranges_of,
    vendor_kernels,
)
from torch_npu_inductor.simulator.aten.operators import Arguments, snapshot
from torch_npu_inductor.simulator.clock import attention_model, operator_clock

_LAYOUTS = ("TND", "BSH", "BSND", "BNSD")
_HEADS_FIRST = "BNSD_NBSD"
_MODES = _DEFAULT_MASK, _WHOLE_MASK, _CAUSAL_FROM_BOTTOM, _BAND = 0, 1, 3, 4
_CAUSAL_MASK_SHAPE = (2048, 2048)
_NO_WINDOW = 2**31 - 1
_ROPES = "query_rope", "key_rope"
_TENSORS = ("query", "key", "value", *_ROPES, "atten_mask", "block_table", "workspace", "out")
_ROPE_SIZE, _LATENT_SIZE = 64, 512
# The second version's names for the arguments of the first.
_RENAMED = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}
# How much a card needs is not documented.
_WORKSPACE_BYTES = 512


class _Sequence(NamedTuple):
    """The rows of one request. Its keys count from the start of its own blocks, if it has any."""

    batch: int
    queries: range
    keys: range


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    steps: dict[str, Callable[[VendorCall], Any]] = {"npu_scatter_pa_kv_cache": _scatter}
    for name in "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2":
        steps |= {name: _attend, f"{name}.out": _attend, f"_{name}_get_max_workspace": _workspace}
    return vendor_kernels(**steps)


def _workspace(call: VendorCall) -> Tensor:
    return call["query"].new_empty(_WORKSPACE_BYTES, dtype=uint8)


def write_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    real = slots >= 0
    slots = slots[real].long()
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows[real].to(cache.dtype)


def _scatter(call: VendorCall) -> None:
    call.simulate_without("compress_lens", "compress_seq_offsets", "seq_lens")
    mode, slots = call.arguments.get("cache_mode", "PA_NZ"), call["slot_mapping"]
    call.simulate_only(mode in (None, "Norm"), f"cache_mode={mode}")
    call.require(slots.dim() == 1 and slots.dtype in (int32, int64), "slots must be an int vector")
    for name in ("key", "value"):
        new, cache = call[name], call[f"{name}_cache"]
        call.require(new.dtype == cache.dtype == call["key"].dtype, "the dtypes must be the same")
        call.require(
            cache.dim() == 4 and new.shape == (len(slots), *cache.shape[2:]),
            f"{name} must be (slots, heads, size) and its cache (blocks, block size, heads, size)",
        )
    kept = snapshot(call.arguments)
    ranges = ranges_of(kept["key"], kept["value"])
    ranges += [(kept[f"{name}_cache"].address, kept[name].bytes) for name in ("key", "value")]

    def body(run: tasks.Run) -> float:
        given = on_host(kept)
        for name in ("key", "value"):
            write_slots(given[f"{name}_cache"], given["slot_mapping"], given[name])
        return operator_clock.streaming_ns(run.device, ranges)

    tasks.launch(call.name, call.device, body)


def _attend(call: VendorCall) -> tuple[Tensor, Tensor]:
    call.arguments = {_RENAMED.get(name, name): x for name, x in call.arguments.items()}
    if heads_first := call["input_layout"] == _HEADS_FIRST:
        call.arguments["input_layout"] = "BNSD"
    _check_attention(call)
    sequences, query = _sequences(call), call["query"]
    shape = query.transpose(0, 1).shape if heads_first else query.shape
    sums_shape = (*query.shape[:2], 1) if call["softmax_lse_flag"] else (0,)
    fresh = query.new_empty(shape), query.new_empty(sums_shape, dtype=float32)
    out, statistics = call.arguments.get("out") or fresh
    call.require((out.shape, out.dtype) == (shape, query.dtype), "out must be like query")
    target = snapshot(out.transpose(0, 1) if heads_first else out)
    kept, log_sums, dtype = snapshot(call.arguments), None, query.dtype
    if call["softmax_lse_flag"]:
        fits = (statistics.shape, statistics.dtype) == (sums_shape, float32)
        call.require(fits, "softmax_lse must hold a float32 for each token and head")
        log_sums = snapshot(statistics)
    heads, size = _by_head(query, call["input_layout"], call["num_heads"]).shape[2:]
    each = [_work(call, part, size) for part in sequences]
    work = attention_model.Attention(*map(sum, zip(*each, strict=True)))
    key_bytes = sum(len(part.keys) for part in sequences) * _key_heads(call) * size * dtype.itemsize
    ranges = ranges_of(kept["query"], target)
    ranges += [(kept[name].address, min(key_bytes, kept[name].bytes)) for name in ("key", "value")]

    def body(run: tasks.Run) -> float:
        if not run.timing_only:
            given = on_host(kept)
            results = _by_head(target.on_host().zero_(), given["input_layout"], heads)
            sums = log_sums and log_sums.on_host().fill_(torch.nan).unsqueeze(0)
            for part in sequences:
                if part.queries and part.keys:
                    values, log_sum = _attention(given, part)
                    _rows(results, *part[:2]).copy_(values)
                    if sums is not None:
                        _rows(sums, *part[:2]).copy_(log_sum())
        return operator_clock.attention_ns(run.device, ranges, work)

    tasks.launch(call.name, call.device, body, call=(kept, target))
    return out, statistics


def _work(call: VendorCall, sequence: _Sequence, size: int) -> attention_model.Attention:
    queries, keys = len(sequence.queries), len(sequence.keys)
    first_visible = 1 + keys - queries if call["sparse_mode"] == _CAUSAL_FROM_BOTTOM else None
    if call["sparse_mode"] == _BAND:  # As causal attention to no more keys than a band has.
        first_visible = 1 + keys - queries + min(call["next_tokens"], keys)
        keys = min(keys, 1 + call["pre_tokens"] + call["next_tokens"])
    return attention_model.work_of(
        runtime.chip(),
        key_heads=_key_heads(call),
        heads=call["num_heads"],
        queries=queries,
        keys=keys,
        features=2 * size + _ROPE_SIZE * (call["key_rope"] is not None),
        masked=call["atten_mask"] is not None,
        first_visible=first_visible,
    )


def _check_attention(call: VendorCall) -> None:
    query, key, value, mask = (call[name] for name in ("query", "key", "value", "atten_mask"))
    layout, mode, heads = call["input_layout"], call["sparse_mode"], call["num_heads"]
    tensors = [name for name, given in call.arguments.items() if isinstance(given, Tensor)]
    call.simulate_without(*(name for name in tensors if name not in _TENSORS))
    call.simulate_without(*(name for name in call.arguments if name.endswith("_dtype")))
    call.simulate_only(layout in _LAYOUTS, f"the layout {layout}")
    call.simulate_only(mode in _MODES, f"mode {mode}")
    if layout != "TND":
        call.simulate_only(
            mode != _BAND and not call["softmax_lse_flag"], f"a band or softmax_lse in {layout}"
        )
    call.require(query.dtype in (float16, bfloat16), "query must be float16 or bfloat16")
    call.simulate_only(key.dtype == value.dtype == query.dtype, "a quantised cache")
    call.simulate_only(key.shape == value.shape, "a value shaped unlike key")
    call.require(heads > 0 and heads % _key_heads(call) == 0, "key's heads must divide query's")
    call.require(query.dim() == len(layout), f"query must have {len(layout)} axes")
    query_heads, size = _by_head(query, layout, heads).shape[2:]
    call.require(query_heads == heads, "num_heads must be the number of query's heads")
    if call["block_table"] is None:
        fits = key.dim() == query.dim()
        fits = fits and _by_head(key, layout, _key_heads(call)).shape[2:] == (
            _key_heads(call),
            size,
        )
        call.require(fits, "key must have query's layout and head size, and num_key_value_heads")
    else:
        table, block = call["block_table"], call["block_size"]
        call.require((table.dim(), table.dtype) == (2, int32), "block_table must be int32, 2-D")
        call.require(block > 0 and block % 16 == 0, "block_size must be a multiple of 16")
        call.simulate_only(key.dim() in (3, 4), "a cache of other than three or four axes")
        shapes: list[tuple[int, ...]] = [(block, _key_heads(call) * size)]
        shapes += [(_key_heads(call), block, size)] * (layout in ("TND", "BNSD"))
        call.require(key.shape[1:] in shapes, f"the cache's shape must be, in blocks, of {shapes}")
    _check_ropes(call, size)
    if mask is None:
        call.require(mode == _DEFAULT_MASK, f"sparse_mode {mode} needs atten_mask")
        return
    call.require(mask.dtype in (torch.bool, int8, uint8), "atten_mask must be bool, int8 or uint8")
    if mode == _BAND:
        call.simulate_only(min(call["pre_tokens"], call["next_tokens"]) >= 0, "a shifted band")
    if mode in (_CAUSAL_FROM_BOTTOM, _BAND):
        call.require(mask.squeeze().shape == _CAUSAL_MASK_SHAPE, "the mask must be 2048 by 2048")
    else:
        whole = mode == _WHOLE_MASK or min(call["pre_tokens"], call["next_tokens"]) == _NO_WINDOW
        call.simulate_only(whole and layout != "TND", "a window, or a whole mask in TND,")
        call.simulate_only(mask.dim() == 4, "a whole mask of other than four axes")


def _check_ropes(call: VendorCall, size: int) -> None:
    """Latent attention has 64 more features in each query and key, which the values lack."""
    if all(call[name] is None for name in _ROPES):
        return
    call.require(size in (128, _LATENT_SIZE), f"with ropes, a head has 128 or {_LATENT_SIZE}")
    for name in ("query", "key"):
        rope, x = call[f"{name}_rope"], call[name]
        shape = *x.shape[:-1], x.shape[-1] // size * _ROPE_SIZE
        fits = rope is not None and (rope.shape, rope.dtype) == (shape, x.dtype)
        call.require(fits, f"{name}_rope must have {name}'s dtype, and the shape {shape}")
    if size == _LATENT_SIZE:
        are_heads = _key_heads(call) == 1 and call["num_heads"] in [1 << i for i in range(8)]
        call.require(are_heads, "key must have one head, and query a power of two up to 128")


def _sequences(call: VendorCall) -> list[_Sequence]:
    layout, table = call["input_layout"], call["block_table"]
    query_lengths, key_lengths = call["actual_seq_lengths"], call["actual_seq_lengths_kv"]
    batch, rows = _by_head(call["query"], layout, call["num_heads"]).shape[:2]
    if table is None:
        room = _by_head(call["key"], layout, _key_heads(call)).shape[1]
    else:
        call.require(bool(key_lengths), "a paged cache needs actual_seq_lengths_kv")
        room = table.shape[1] * call["block_size"]

    def each(lengths: list[int] | None, most: int) -> list[range]:
        lengths = lengths or [most]
        return [range(n) for n in (lengths * batch if len(lengths) == 1 else lengths[:batch])]

    def totals(ends: list[int]) -> list[range]:
        return [range(*pair) for pair in itertools.pairwise([0, *ends])]

    if layout == "TND":
        call.require(bool(query_lengths and key_lengths), "TND needs both lists of lengths")
        call.require(query_lengths[-1] == rows, "actual_seq_lengths must end at query's length")
        batch, queries = len(query_lengths), totals(query_lengths)
        keys = totals(key_lengths) if table is None else each(key_lengths, room)
    else:
        queries, keys = each(query_lengths if rows > 1 else None, rows), each(key_lengths, room)
    call.require(
        len(queries) == len(keys) == batch and (table is None or len(table) >= batch),
        "each sequence needs both lengths, and a row of any block_table",
    )
    call.require(
        all(part.start <= part.stop <= rows for part in queries)
        and all(part.start <= part.stop <= room for part in keys),
        "the lengths must fit query and key, and running totals may not fall",
    )
    return [_Sequence(index, *parts) for index, parts in enumerate(zip(queries, keys, strict=True))]


def _attention(given: Arguments, sequence: _Sequence) -> tuple[Tensor, Callable[[], Tensor]]:
    """The result, and a function for the log-sum-exp of each row of scores."""
    layout, groups = given["input_layout"], _key_heads(given)
    rows, columns = len(sequence.queries), len(sequence.keys)

    def cached(tensor: Tensor) -> Tensor:
        if given["block_table"] is None:
            return _rows(_by_head(tensor, layout, groups), sequence.batch, sequence.keys)
        blocks = given["block_table"][sequence.batch, : -(-columns // given["block_size"])]
        held = tensor.index_select(0, blocks)
        held = held.transpose(1, 2) if held.dim() == 4 else held.unflatten(2, (groups, -1))
        return held.flatten(0, 1)[:columns]

    def queried(tensor: Tensor) -> Tensor:
        return _rows(_by_head(tensor, layout, given["num_heads"]), *sequence[:2])

    mask, visible = given["atten_mask"], None
    if given["sparse_mode"] == _CAUSAL_FROM_BOTTOM:
        visible = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
    elif given["sparse_mode"] == _BAND:
        visible = torch.ones(rows, columns, dtype=torch.bool)
        visible = visible.tril(columns - rows + given["next_tokens"])
        visible = visible.triu(columns - rows - given["pre_tokens"])
    elif mask is not None:
        visible = mask[sequence.batch if len(mask) > 1 else 0, :, :rows, :columns] == 0
    query, key, value = queried(given["query"]), cached(given["key"]), cached(given["value"])
    if given["query_rope"] is not None:
        query = torch.cat((query, queried(given["query_rope"])), -1)
        key = torch.cat((key, cached(given["key_rope"])), -1)
    query, key, value = (part.float().transpose(0, 1) for part in (query, key, value))

    def log_sum() -> Tensor:
        scores = query @ key.repeat_interleave(len(query) // groups, 0).mT * given["scale"]
        scores = scores if visible is None else scores.where(visible, -torch.inf)
        return scores.logsumexp(-1, True).transpose(0, 1)

    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, scale=given["scale"], enable_gqa=True
    )
    return result.transpose(0, 1), log_sum


def _key_heads(call: VendorCall | Arguments) -> int:
    heads: int = call["num_key_value_heads"] or call["num_heads"]
    return heads


def _by_head(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A view as (batch, position, head, feature). All of TND's sequences are in one batch."""
    if layout == "TND":
        return tensor.unsqueeze(0)
    if layout == "BSH":
        return tensor.unflatten(2, (heads, -1))
    return tensor.transpose(1, 2) if layout == "BNSD" else tensor


def _rows(by_head: Tensor, batch: int, rows: range) -> Tensor:
    return by_head[batch if len(by_head) > 1 else 0, rows.start : rows.stop]
