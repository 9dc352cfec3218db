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
_DEFAULT_MASK, _WHOLE_MASK, _CAUSAL_FROM_BOTTOM = 0, 1, 3
_CAUSAL_MASK_SHAPE = (2048, 2048)
_NO_WINDOW = 2**31 - 1
_TENSORS = ("query", "key", "value", "atten_mask", "block_table", "workspace", "out")
# How much a card needs is not documented.
_WORKSPACE_BYTES = 512


class _Sequence(NamedTuple):
    """The rows of one request. Its keys count from the start of its own blocks, if it has any."""

    batch: int
    queries: range
    keys: range


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    steps: dict[str, Callable[[VendorCall], Any]] = {
        "npu_scatter_pa_kv_cache": _scatter,
        "npu_fused_infer_attention_score": _attend,
        "npu_fused_infer_attention_score.out": _attend,
        "_npu_fused_infer_attention_score_get_max_workspace": lambda call: call["query"].new_empty(
            _WORKSPACE_BYTES, dtype=uint8
        ),
    }
    return vendor_kernels(**steps)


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
        real = given["slot_mapping"] >= 0
        slots = given["slot_mapping"][real].long()
        for name in ("key", "value"):
            cache = given[f"{name}_cache"]
            cache[slots // cache.shape[1], slots % cache.shape[1]] = given[name][real]
        return operator_clock.streaming_ns(run.device, ranges)

    tasks.launch(call.name, call.device, body)


def _attend(call: VendorCall) -> tuple[Tensor, Tensor]:
    _check_attention(call)
    sequences, query = _sequences(call), call["query"]
    fresh = query.new_empty(query.shape), query.new_empty(0, dtype=float32)
    out, statistics = call.arguments.get("out") or fresh
    call.require((out.shape, out.dtype) == (query.shape, query.dtype), "out must be like query")
    kept, target, dtype = snapshot(call.arguments), snapshot(out), query.dtype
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
            for part in sequences:
                if part.queries and part.keys:
                    _rows(results, part.batch, part.queries).copy_(_attention(given, part))
        return operator_clock.attention_ns(run.device, ranges, work)

    tasks.launch(call.name, call.device, body, call=(kept, target))
    return out, statistics


def _work(call: VendorCall, sequence: _Sequence, size: int) -> attention_model.Attention:
    queries, keys = len(sequence.queries), len(sequence.keys)
    return attention_model.work_of(
        runtime.chip(),
        key_heads=_key_heads(call),
        heads=call["num_heads"],
        queries=queries,
        keys=keys,
        features=2 * size,
        masked=call["atten_mask"] is not None,
        first_visible=1 + keys - queries if call["sparse_mode"] == _CAUSAL_FROM_BOTTOM else None,
    )


def _check_attention(call: VendorCall) -> None:
    query, key, value, mask = (call[name] for name in ("query", "key", "value", "atten_mask"))
    layout, mode, heads = call["input_layout"], call["sparse_mode"], call["num_heads"]
    tensors = [name for name, given in call.arguments.items() if isinstance(given, Tensor)]
    call.simulate_without(*(name for name in tensors if name not in _TENSORS), "softmax_lse_flag")
    call.simulate_only(layout in _LAYOUTS, f"the layout {layout}")
    call.simulate_only(mode in (_DEFAULT_MASK, _WHOLE_MASK, _CAUSAL_FROM_BOTTOM), f"mode {mode}")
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
        call.simulate_only(key.dim() == 3, "a cache of other than three axes")
        call.require(
            key.shape[1:] == (block, _key_heads(call) * size),
            "the cache's shape must be (blocks, block_size, num_key_value_heads * head size)",
        )
    if mask is None:
        call.require(mode == _DEFAULT_MASK, f"sparse_mode {mode} needs atten_mask")
        return
    call.require(mask.dtype in (torch.bool, int8, uint8), "atten_mask must be bool, int8 or uint8")
    if mode == _CAUSAL_FROM_BOTTOM:
        call.require(mask.squeeze().shape == _CAUSAL_MASK_SHAPE, "the mask must be 2048 by 2048")
    else:
        whole = mode == _WHOLE_MASK or min(call["pre_tokens"], call["next_tokens"]) == _NO_WINDOW
        call.simulate_only(whole and layout != "TND", "a window, or a whole mask in TND,")
        call.simulate_only(mask.dim() == 4, "a whole mask of other than four axes")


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


def _attention(given: Arguments, sequence: _Sequence) -> Tensor:
    layout, groups = given["input_layout"], _key_heads(given)
    rows, columns = len(sequence.queries), len(sequence.keys)

    def cached(tensor: Tensor) -> Tensor:
        if given["block_table"] is None:
            return _rows(_by_head(tensor, layout, groups), sequence.batch, sequence.keys)
        blocks = given["block_table"][sequence.batch, : -(-columns // given["block_size"])]
        return tensor.index_select(0, blocks).flatten(0, 1)[:columns].unflatten(1, (groups, -1))

    mask, visible = given["atten_mask"], None
    if given["sparse_mode"] == _CAUSAL_FROM_BOTTOM:
        visible = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
    elif mask is not None:
        visible = mask[sequence.batch if len(mask) > 1 else 0, :, :rows, :columns] == 0
    query = _by_head(given["query"], layout, given["num_heads"])
    parts = _rows(query, *sequence[:2]), cached(given["key"]), cached(given["value"])
    query, key, value = (part.float().transpose(0, 1) for part in parts)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, scale=given["scale"], enable_gqa=True
    ).transpose(0, 1)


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
