"""How CANN's profiler shows an operator: its type, and its operands as they are stored."""

import math
from typing import Any, NamedTuple

import torch

from torch_npu_inductor.simulator.aten.formats import FractalOperand
from torch_npu_inductor.simulator.operands import Operand, find

_GROUPED = ("x", "weight", "bias", "scale", "offset", "antiquant_scale", "antiquant_offset")
# The vendor's type for each matmul, and the order in which it takes the arguments.
_MATMULS = {
    "mm": ("MatMulV2", "self", "mat2"),
    "mv": ("MatMulV2", "self", "vec"),
    "matmul": ("MatMulV2", "self", "other"),
    "addmm": ("MatMulV2", "mat1", "mat2", "self"),
    "addmm_activation": ("MatMulV2", "mat1", "mat2", "self"),
    "addmv": ("MatMulV2", "mat", "vec", "self"),
    "bmm": ("BatchMatMulV2", "self", "mat2"),
    "baddbmm": ("BatchMatMulV2", "batch1", "batch2", "self"),
    "npu_quant_matmul": (
        *("QuantBatchMatmulV3", "x1", "x2"),
        *("scale", "offset", "bias", "pertoken_scale"),
    ),
    "npu_grouped_matmul": ("GroupedMatmul", *_GROUPED, "group_list", "per_token_scale"),
}
_TYPES = {
    "npu_swiglu": "SwiGlu",
    "npu_fusion_attention": "FlashAttentionScore",
    "npu_fusion_attention_grad": "FlashAttentionScoreGrad",
    "native_layer_norm": "LayerNormV3",
    "softmax": "SoftmaxV2",
}
_DTYPES = {torch.bfloat16: "DT_BF16", torch.float32: "FLOAT", torch.float64: "DOUBLE"}


class Stored(NamedTuple):
    shape: tuple[int, ...] = ()
    dtype: str = "DT_UNDEFINED"
    format: str = "NULL"


class Call(NamedTuple):
    type: str
    inputs: list[Stored]
    outputs: list[Stored]


def describe(name: str, arguments: Any, results: Any) -> Call:
    """`arguments` and `results` hold operands. With no results, it wrote to an argument."""
    if "::" not in name:  # A Triton kernel, whatever it is called.
        return Call(name, [_stored(operand) for operand in find(arguments, Operand)], [])
    function = name.rpartition("::")[2].strip("_")
    outputs = list(find(results, Operand))
    if not outputs and isinstance(arguments, dict):
        outputs = list(find(arguments.get("out", arguments.get("self")), Operand))
    if function in _MATMULS:
        return _matmul(*_MATMULS[function], arguments=arguments, output=outputs[0])
    plain = function.removeprefix("npu_").title().replace("_", "")
    inputs = [_stored(operand) for operand in find(arguments, Operand)]
    return Call(_TYPES.get(function, plain), inputs, [_stored(operand) for operand in outputs])


def _matmul(kind: str, *names: str, arguments: dict[str, Any], output: Operand) -> Call:
    a, b, *others = (next(find(arguments.get(name), Operand), None) for name in names)
    assert a is not None and b is not None
    left, right, out = _matrix(a), _matrix(b), _stored(output)
    if len(b.shape) == 1:
        right = right._replace(shape=(*b.shape, 1))
    if len(b.shape) <= 2 and kind != "GroupedMatmul":  # A batch folds into the rows.
        rows = math.prod(a.shape[:-1])
        left = left if len(a.shape) == 2 else left._replace(shape=(rows, a.shape[-1]))
        out = out._replace(shape=(rows, math.prod(b.shape[1:])))
    elif kind == "MatMulV2":
        kind = "BatchMatMulV2"
    return Call(kind, [left, right, *(_stored(x) if x else Stored() for x in others)], [out])


def _matrix(operand: Operand) -> Stored:
    """A transposed matrix shows its last two axes swapped."""
    stored = _stored(operand)
    if stored.format == "ND" and len(stored.shape) > 1:
        *batch, rows, columns = stored.shape
        if operand.strides[-2] == 1 and operand.strides[-1] != 1:
            return stored._replace(shape=(*batch, columns, rows))
    return stored


def _stored(operand: Operand) -> Stored:
    dtype = _DTYPES.get(operand.dtype) or str(operand.dtype).removeprefix("torch.").upper()
    if isinstance(operand, FractalOperand):
        return Stored(operand.storage_shape, dtype, "FRACTAL_NZ")
    return Stored(tuple(operand.shape), dtype, "ND")
