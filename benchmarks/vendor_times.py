"""Reads published profiler times of the vendor's operators.

docs/internals/clock.md describes the tables.
"""

import csv
import dataclasses
import itertools
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from catlass_templates import Chip, chip_named
from torch_npu_inductor.simulator.clock.attention_model import Attention, work_of
from torch_npu_inductor.simulator.clock.launch import GAP_NS
from torch_npu_inductor.simulator.clock.matmul_model import Matmul, cube_slowdown
from torch_npu_inductor.simulator.clock.vector_model import Job
from torch_npu_inductor.simulator.clock.vector_operators import Sized, job_of
from torch_npu_inductor.simulator.fit_matmul_model import missed_bytes

# Where a source does not name its SoC, this is the one that fits what it does say.
CHIPS = {
    "A3_or_910B1": chip_named("Ascend910B1"),
    "Ascend910B_24core": chip_named("Ascend910B1"),
    "A2A3_24core": chip_named("Ascend910B1"),
    "AtlasA3": chip_named("Ascend910_9382"),
    "A2A3_24core_1800MHz": chip_named("Ascend910B2"),
    "A2A3_20core_1650MHz": dataclasses.replace(chip_named("Ascend910B4"), mhz=1650),
    "Ascend950PR": chip_named("Ascend950PR_9589"),
}
# CANN's name for each vector operator that the simulator has, and torch's.
FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Mul", "Maximum", "Sigmoid", "Relu")},
    **dict.fromkeys(("Cast", "TensorMove"), "copy"),
    **dict.fromkeys(("Gelu", "GeluV2"), "gelu_tanh"),
    **dict.fromkeys(("AddRmsNorm", "AddRmsNormBias"), "npu_add_rms_norm"),
    "ExactGelu": "gelu_none",
    "RmsNorm": "npu_rms_norm",
    "SwiGlu": "npu_swiglu",
    "DynamicQuant": "npu_dynamic_quant",
    "LayerNormV3": "native_layer_norm",
    "SoftmaxV2": "softmax",
    "ReduceSum": "sum",
    "Transpose": "transpose",
}
_SHORTEST_REPLAY_US = 20
_ITEMSIZES = {"int8": 1, "bool": 1, "float16": 2, "bfloat16": 2, "fp16": 2, "bf16": 2, "int64": 8}


class Row(NamedTuple):
    """One measured call."""

    table: str
    chip: Chip
    family: str
    """float, int8, grouped, vector or attention; replayed or paired, where events timed it."""
    kind: str
    work: Matmul | Job | Attention
    missed_bytes: float
    time_us: float
    shape: tuple[int, ...]
    """Of the weight, or else of the first input. A paired run has few weights, so it has m too."""

    @property
    def set_aside(self) -> bool:
        """On every chip and for every m."""
        return is_set_aside(self.shape)


def is_set_aside(shape: tuple[int, ...]) -> bool:
    """A third of the shapes, which no fit sees."""
    return zlib.crc32(repr(shape).encode()) % 3 == 0


def read(folder: Path) -> list[Row]:
    matmuls = _matmuls_alone, _beside_open_kernels
    readers = _in_model, _serving, _training, *matmuls, _operators_alone, _attention
    return [row for reader in readers for row in reader(folder)]


def table(folder: Path, name: str) -> list[dict[str, str]]:
    with (folder / name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _chip(row: dict[str, str]) -> Chip:
    return CHIPS.get(row["chip"]) or chip_named(row["chip"])


def _itemsize(dtype: str) -> int:
    return _ITEMSIZES.get(dtype.lower().removeprefix("dt_"), 4)


def _shapes(text: str) -> list[tuple[int, ...]]:
    if text.startswith("["):
        return [tuple(shape) for shape in json.loads(text)]
    return [tuple(int(size) for size in part.split(",") if size) for part in text.split(";")]


def _tensors(shapes: str, dtypes: str) -> list[Sized]:
    return list(map(Sized, _shapes(shapes), map(_itemsize, dtypes.split(";"))))


def _missed(source: str, chip: Chip, activations: float, weights: float, results: float) -> float:
    """In a model the activations were just written, and the rest is cold.

    cann-bench's flush leaves the inputs cold, but its times show results staying in half the L2.
    """
    if source == "cann-bench":
        return activations + weights + max(0, results - chip.l2_bytes / 2)
    return activations * (activations > chip.l2_bytes) + weights + results


def _matmul(source: str, chip: Chip, matmul: Matmul, time_us: str) -> Row:
    m, n, k, batch, size = matmul[:5]
    # No table has strides, so no row is padded. A square operand is taken to run along k.
    layout = {"a_transposed": matmul.a_pitch != k, "b_transposed": matmul.b_pitch == k}
    matmul = matmul._replace(slowdown=cube_slowdown(chip, size), **layout)
    sizes = m * k * size, n * k * size, m * n * max(size, 2)
    missed = _missed(source, chip, *(batch * part for part in sizes))
    missed -= matmul.bypasses * batch * sizes[1]
    family = "int8" if size == 1 else "grouped" if matmul.mixed else "float"
    return Row(source, chip, family, family, matmul, missed, float(time_us), (n, k))


def _int8(m: int, n: int, k: int, b_pitch: int = 0, scaled: bool = True) -> Matmul:
    return Matmul(m, n, k, itemsize=1, a_pitch=k, b_pitch=b_pitch, mixed=True, scaled=scaled)


def _vector(
    source: str, chip: Chip, op: str, inputs: list[Sized], outputs: list[Sized], time_us: str
) -> Row:
    function = FUNCTIONS[op]
    if function in ("transpose", "sum"):  # Their second input lists axes.
        inputs = inputs[:1]
    kind, job = job_of(function, inputs, outputs or _outputs(function, inputs[0]))
    read = sum(tensor.bytes for tensor in inputs)
    missed = _missed(source, chip, read, 0, job.moved_bytes - read)
    return Row(source, chip, "vector", kind, job, missed, float(time_us), inputs[0].shape)


def _outputs(function: str, x: Sized) -> list[Sized]:
    """For the tables that list inputs only."""
    if function == "npu_swiglu":
        return [Sized((x.elements // 2,), x.itemsize)]
    if function == "npu_dynamic_quant":
        return [Sized(x.shape, 1)]
    return [x, x] if function == "npu_add_rms_norm" else [x]


def _in_model(folder: Path) -> Iterator[Row]:
    """Grouped matmuls are left out, here and in serving: no table says how full the groups were."""
    for row in table(folder, "in_model_ops.csv"):
        op, chip, time_us = row["op"], _chip(row), row["median_us"]
        source = "910B4-1 in models" if row["chip"] == "Ascend910B4-1" else "A3 in models"
        inputs = _tensors(row["input_shapes"], row["input_dtypes"])
        outputs = _tensors(row["output_shapes"], row["output_dtypes"])
        if op in FUNCTIONS:
            yield _vector(source, chip, op, inputs, outputs, time_us)
        elif op in ("MatMulV2", "MatMulV3", "BatchMatMulV2", "QuantBatchMatmulV3"):
            (*batch, m, k), n = inputs[0].shape, outputs[0].shape[-1]
            matmul = Matmul(m, n, k, math.prod(batch), a_pitch=k, b_pitch=inputs[1].shape[-1])
            yield _matmul(source, chip, _int8(m, n, k) if "Quant" in op else matmul, time_us)


def _serving(folder: Path) -> Iterator[Row]:
    for row in table(folder, "serving_kernels.csv"):
        op, chip, time_us = row["op"], _chip(row), row["time_us"]
        if row["scenario"].startswith("microbench"):  # Chosen by their source for being odd.
            continue
        if op in FUNCTIONS:
            inputs = [Sized(shape, 2) for shape in _shapes(row["input_shapes"])]
            yield _vector("serving", chip, op, inputs, [], time_us)
        elif row["m"]:
            m, n, k = (int(row[name]) for name in "mnk")
            matmul = Matmul(m, n, k, a_pitch=k, b_pitch=k * (row["layout_b"] == "nk"))
            yield _matmul("serving", chip, _int8(m, n, k) if "Quant" in op else matmul, time_us)


def _training(folder: Path) -> Iterator[Row]:
    for row in table(folder, "training_kernels.csv"):
        op, chip, time_us = row["op"], _chip(row), row["median_us"]
        is_matmul = op in ("MatMulV2", "MatMulV3")
        if row["profile"] == "llm_train_rank2" or not (is_matmul or op in FUNCTIONS):
            continue  # The second rank repeats the first's shapes.
        inputs = _tensors(row["input_shapes"], row["input_dtypes"])
        outputs = _tensors(row["output_shapes"], row["output_dtypes"])
        if is_matmul:
            a, b, (m, n) = *inputs[:2], outputs[0].shape
            pitches = {"a_pitch": a.shape[-1], "b_pitch": b.shape[-1]}
            matmul = Matmul(m, n, a.elements // m, itemsize=a.itemsize, **pitches)
            yield _matmul("training", chip, matmul, time_us)
        else:
            yield _vector("training", chip, op, inputs, outputs, time_us)


def _matmuls_alone(folder: Path) -> Iterator[Row]:
    for row in table(folder, "vendor_matmul.csv"):
        m, n, k = (int(row[name]) for name in "mnk")
        if row["timing"] == "profiler_kernel":
            matmul = Matmul(m, n, k, a_pitch=k, b_pitch=n)
            if row["dtype"] == "int8":
                scaled = row["out_dtype"] == "bf16" or "token" in row["epilogue"]
                matmul = _int8(m, n, k, n, scaled)
            yield _matmul("cann-bench", _chip(row), matmul, row["time_us"])
        elif "event" in row["timing"] and row["dtype"] == "bf16":
            # Short replays scatter too widely to use, and the int8 times include a quantiser.
            matmul, chip = Matmul(m, n, k, a_pitch=k, b_pitch=k), _chip(row)
            missed, time_us = missed_bytes(matmul, row["cache"], chip), float(row["time_us"])
            if time_us > _SHORTEST_REPLAY_US:
                time_us -= GAP_NS / 1e3
                yield Row("replays", chip, "replayed", "float", matmul, missed, time_us, (n, k))


def _beside_open_kernels(folder: Path) -> Iterator[Row]:
    return (beside_open_kernel(x) for x in table(folder, "open_kernels.csv") if x["vendor_time_us"])


def beside_open_kernel(row: dict[str, str]) -> Row:
    m, n, k = shape = tuple(int(row[side]) for side in "mnk")
    is_nk = row["layout_b"] == "nk"
    matmul = Matmul(m, n, k, a_pitch=k, b_pitch=k if is_nk else n, b_transposed=is_nk)
    time_us = float(row["vendor_time_us"]) - GAP_NS / 1e3 * ("event" in row["timing"])
    cold = 2 * (m * k + n * k + m * n)
    return Row("open kernels", _chip(row), "paired", "float", matmul, cold, time_us, shape)


def _operators_alone(folder: Path) -> Iterator[Row]:
    for row in table(folder, "vendor_ops.csv"):
        chip, attributes, op = _chip(row), json.loads(row["attrs"]), row["kernels"][:-2]
        dtypes = row["dtypes"].strip("[]").replace(",", ";")
        if op == "GroupedMatmul":
            x, weight = _tensors(row["input_shapes"], dtypes)[:2]
            (m, k), bounds = x.shape, itertools.pairwise([0, *attributes["group_list"]])
            n, busy = weight.elements // weight.shape[0] // k, sum(a < b for a, b in bounds)
            pitches = {"a_pitch": k, "b_pitch": weight.shape[-1]}
            matmul = Matmul(m / busy, n, k, busy, x.itemsize, mixed=True, **pitches).grouped()
            yield _matmul("cann-bench", chip, matmul, row["time_us"])
        elif op in FUNCTIONS and op != "Transpose":
            inputs = _tensors(row["input_shapes"], dtypes)
            if attributes.get("dim", -1) in (-1, len(inputs[0].shape) - 1):
                exact = chip.arch.number != 2201 and attributes.get("approximate") == "none"
                op = "ExactGelu" if exact else op
                yield _vector("cann-bench", chip, op, inputs, [], row["time_us"])


def _attention(folder: Path) -> Iterator[Row]:
    """Those inside served models are left out: no table says how long their sequences were."""
    for row in table(folder, "vendor_ops.csv"):
        if row["op"] not in ("mha", "gqa", "mla") or not row["kernels"]:
            continue
        attributes, shapes = json.loads(row["attrs"]), _shapes(row["input_shapes"])
        if attributes.get("inputLayout") == "BNSD":
            shapes = [(b, s, n, d) for b, n, s, d in shapes]
        half = len(shapes) // 2  # MLA's queries and keys each come in two parts.
        (batch, queries, heads, _), (_, keys, key_heads, value_size) = shapes[0], shapes[-1]
        chip, causal = _chip(row), attributes["is_causal"]
        work = work_of(
            chip,
            key_heads=batch * key_heads,
            heads=batch * heads,
            queries=queries,
            keys=keys,
            features=sum(shape[-1] for shape in shapes[:half]) + value_size,
            masked=causal,
            first_visible=1 + keys - queries if causal else None,
        )
        read, written = 2 * sum(map(math.prod, shapes)), 2 * batch * queries * heads * value_size
        missed, time_us = _missed("cann-bench", chip, read, 0, written), float(row["time_us"])
        yield Row("cann-bench", chip, "attention", "attention", work, missed, time_us, shapes[0])
    for row in table(folder, "training_kernels.csv"):
        if row["profile"] != "llm_train_rank0" or "FlashAttentionScore" not in row["op"]:
            continue
        (query, key, *others), chip = _shapes(row["input_shapes"]), _chip(row)
        outputs = _tensors(row["output_shapes"], row["output_dtypes"])
        shapes = [*others, *(output.shape for output in outputs)]
        batch, heads, length, _ = next(x for x in shapes if len(x) == 4)  # The softmax's maxima.
        work = work_of(
            chip,
            key_heads=batch * heads * key[-1] // query[-1],
            heads=batch * heads,
            queries=length,
            keys=length,
            features=2 * query[-1] // heads,
            masked=True,
            first_visible=1,  # Its mask has the size that stands for a causal one.
            backward=row["op"].endswith("Grad"),
        )
        missed, time_us = sum(output.bytes for output in outputs), float(row["median_us"])
        yield Row("training", chip, "attention", "attention", work, missed, time_us, query)
