"""Sums up the rows of a profiler's kernel_details.csv."""

import collections
import math
from collections.abc import Sequence
from decimal import Decimal

from torch_npu_inductor.comparison.kernel_time import KernelTime, Kind
from torch_npu_inductor.comparison.result import UntunedMatmul
from torch_npu_inductor.files.csv_text import unguarded
from torch_npu_inductor.loss.matmuls import TOKENS
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.tuning import size_ranges

Row = dict[str, str]

# By the start of the vendor's type, which ends in a version: the op without a bias and with one.
_MATMULS = {
    "MatMul": ("mm", "addmm"),
    "Gemm": ("mm", "addmm"),
    "BatchMatMul": ("bmm", "baddbmm"),
    "QuantBatchMatmul": ("npu_quant_matmul",) * 2,
    "GroupedMatmul": ("npu_grouped_matmul",) * 2,
}


def kernel_times(rows: Sequence[Row], steps: int) -> tuple[KernelTime, ...]:
    times = collections.defaultdict(list)
    for row in rows:
        times[unguarded(row["Name"]), _kind(row)].append(float(row["Duration(us)"]))
    kernels = [
        KernelTime(name, _per_step(len(each), steps), sum(each) / steps, kind)
        for (name, kind), each in times.items()
    ]
    return tuple(sorted(kernels, key=lambda kernel: -kernel.time_us))


def gaps_us(rows: Sequence[Row], steps: int) -> float:
    """Within one step, on each device. Kernels on several streams may overlap."""
    ended: dict[object, Decimal] = {}
    total = Decimal()  # A card's times count from 1970, where a float has no digit to spare.
    for row in sorted(rows, key=lambda row: Decimal(row["Start Time(us)"])):
        step, start = (row.get("Step Id"), row.get("Device_id")), Decimal(row["Start Time(us)"])
        before = ended.get(step, start)
        total += max(start - before, Decimal())
        ended[step] = max(before, start + Decimal(row["Duration(us)"]))
    return float(total) / steps


def untuned_matmuls(
    rows: Sequence[Row], steps: int, results: Sequence[TuningResult], buckets: Sequence[int] = ()
) -> tuple[UntunedMatmul, ...]:
    """The vendor's matmuls in `rows`, but for those that it won by one of `results`.

    Eager mode reports a matmul at the one of its `buckets` that serves its m.
    """
    times = collections.defaultdict(list)
    for row in rows:
        if _ops(row):
            times[_matmul(row)].append(float(row["Duration(us)"]))
    found, has_head = [], any("logit_gradients" in row["Name"] for row in rows)
    for (op, m, n, k), each in times.items():
        if has_head and any(_won_for_the_head(result, m, n, k) for result in results):
            continue
        left_to_aten = [
            part
            for result in results
            for part in result.ranges or [result]
            if part.backend == "aten" and (part.n, part.k) == (n, k)
            if part.m in (m, size_ranges.serving(buckets, m)) or result.ranges
        ]
        if all(part.source == "untuned" for part in left_to_aten):
            reason = next((part.reason for part in left_to_aten), None)
            calls = _per_step(len(each), steps)
            found.append(UntunedMatmul(op, m, n, k, calls, sum(each) / steps, reason))
    return tuple(sorted(found, key=lambda matmul: -matmul.time_us))


def _won_for_the_head(result: TuningResult, m: int, n: int, k: int) -> bool:
    """The fused head tunes for a bucket of tokens and a full chunk of classes.

    Its logits, the gradient of its input and that of its weight each have their tokens elsewhere.
    """
    rows, depth = (size_ranges.serving(TOKENS, size) for size in (m, k))
    is_won = result.backend == "aten" and result.source != "untuned"
    return is_won and (
        (result.m == rows and result.k == k and result.n >= n)
        or (result.m == rows and result.n == n and result.k >= k)
        or (result.k == depth and result.n == n and result.m >= m)
    )


def _per_step(calls: int, steps: int) -> float:
    return calls / steps if calls % steps else calls // steps


def _ops(row: Row) -> tuple[str, ...] | None:
    return _MATMULS.get(row["Type"].rstrip("0123456789").removesuffix("V"))


def _kind(row: Row) -> Kind:
    name = row["Name"].lower()
    if _ops(row):
        return "vendor matmul"
    if name.startswith("triton"):
        return "Triton"
    # A card shows a kernel by its C++ symbol, which holds our namespace.
    return "CATLASS" if "catlass" in name or "npu_inductor" in name else "other"


def _matmul(row: Row) -> tuple[str, int, int, int]:
    """A profile does not say what is transposed, so the output decides. 0 is an unknown size."""
    inputs, outputs = _matrices(row, "Input"), _matrices(row, "Output")
    op = (_ops(row) or ())[len(inputs) > 2 and any(inputs[2])]
    m, n = outputs[0]
    return op, m, n, math.prod(inputs[0]) // m if m else 0


def _matrices(row: Row, side: str) -> list[tuple[int, int]]:
    """The rows and columns of each operand as it is stored, with FRACTAL_NZ's padding."""
    shapes = row.get(f"{side} Shapes", "").strip('"').split(";")
    formats = row.get(f"{side} Formats", "").split(";")
    found = []
    for text, layout in zip(shapes, formats, strict=False):
        sizes = [int(size) for size in text.split(",") if size.isdecimal()]
        if layout == "FRACTAL_NZ":
            sizes = [sizes[-3] * sizes[-2], sizes[-4] * sizes[-1]]
        rows, columns = [1, *sizes][-2:] if sizes else (0, 0)
        found.append((rows, columns))
    return found
