"""torch_npu's int8 operators, on the host.

They follow torch_npu's docs and CANN's for aclnnQuantMatmulV4, TransQuantParamV2 and DynamicQuant.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.errors import Error
from torch_npu_inductor.simulator import runtime, tasks
from torch_npu_inductor.simulator.aten.operators import (
    Arguments,
    is_large,
    may_skip,
    operand_device,
    snapshot,
)
from torch_npu_inductor.simulator.clock import matmul_model, operator_clock, operator_costs
from torch_npu_inductor.simulator.operands import Operand, find, replace
from torch_npu_inductor.simulator.runtime import NotSimulated

INNER_LIMIT = 65535
FLOATS = (float16, bfloat16, float32)
# torch_npu's operators take a dtype as its number in c10::ScalarType.
_DTYPES = {1: int8, 3: int32, 5: float16, 6: float32, 15: bfloat16}
_FP19_MASK = 0xFFFFE000
_ENCODED_FLAG = 1 << 46
# By output dtype, and whether there is a scale for each token: the dtypes of scale and of bias.
_COMBINATIONS = {
    (float16, False): ((int64, float32), (int32,)),
    (float16, True): ((float32,), (int32, float16, float32)),
    (bfloat16, False): ((float32, bfloat16), (int32, bfloat16, float32)),
    (bfloat16, True): ((float32, bfloat16), (int32, bfloat16, float32)),
    (int32, False): ((float32, bfloat16), (int32,)),
}


class Forbidden(Error, RuntimeError):
    """The operator's documentation does not allow these arguments."""


class VendorCall:
    """One call of an operator of torch_npu's. `call[name]` is an argument or its default."""

    def __init__(self, overload: Any, args: tuple[Any, ...], kwargs: Arguments) -> None:
        schema = dispatcher.schema_of(overload)
        self.name: str = schema.name
        self.arguments = {argument.name: argument.default_value for argument in schema.arguments}
        self.arguments.update(zip(list(self.arguments), args, strict=False), **kwargs)
        self.device = operand_device(self.name, self.arguments)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise Forbidden(f"{self.name} cannot take these arguments: {rule}.")

    def simulate_only(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise NotSimulated(f"{self.name} with {otherwise} is not simulated. Run it on a card.")

    def simulate_without(self, *names: str) -> None:
        for name in names:
            given = self.arguments.get(name)  # An older torch_npu has fewer arguments.
            self.simulate_only(not (isinstance(given, Tensor) or given), name)

    def dtype(self, name: str, default: torch.dtype) -> torch.dtype:
        code = self[name]
        self.simulate_only(code is None or code in _DTYPES, f"{name}={code}")
        return _DTYPES.get(code, default)

    def stream(self, compute: Callable[[Arguments], Any], *outputs: Tensor) -> None:
        """Queues a task that is timed as a vector operator. `compute` gets CPU tensors."""
        kept, targets = snapshot(self.arguments), [Operand.of(output) for output in outputs]
        cost = operator_costs.cost_of(self.name, kept, targets)

        def body(run: tasks.Run) -> float:
            if not (run.timing_only and may_skip(targets) and is_large(kept)):
                values = find(compute(on_host(kept)), Tensor)
                for target, value in zip(targets, values, strict=True):
                    target.write(value)
            return cost(run.device)

        tasks.launch(self.name, self.device, body, call=(kept, targets))


def vendor_kernel(overload: Any, step: Callable[[VendorCall], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: step(VendorCall(overload, args, kwargs))


def vendor_kernels(**steps: Callable[[VendorCall], Any]) -> dict[str, Callable[..., Any]]:
    """Device kernels for those of the named operators that this torch_npu has."""
    table = {}
    for name, step in steps.items():
        base, _, overload = name.partition(".")
        if packet := getattr(torch.ops.npu, base, None):
            table[f"npu::{name}"] = vendor_kernel(getattr(packet, overload or "default"), step)
    return table


def kernels() -> dict[str, Callable[..., Any]]:
    """Device kernels by operator name."""
    return vendor_kernels(
        npu_quant_matmul=_quant_matmul,
        npu_trans_quant_param=_trans_quant_param,
        npu_dynamic_quant=_dynamic_quant,
    )


def on_host(kept: Any) -> Any:
    return replace(kept, Operand, lambda operand: operand.on_host())


def ranges_of(*kept: Any) -> list[tuple[int, int]]:
    return [(operand.address, operand.bytes) for operand in find(kept, Operand)]


def inner_size(matrix: Tensor) -> int:
    """The length of the axis that is contiguous in memory."""
    return matrix.shape[-2 if is_transposed(matrix) else -1]


def is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2]


def dequantised_product(
    a: Tensor, b: Tensor, scale: Tensor | None, token_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """An integer bias is added before the scales, and a floating-point one after them."""
    sums = (a.double() @ b.double()).to(int32)  # Exact, and far faster than integers on a CPU.
    if bias is not None and bias.dtype == int32:
        sums, bias = sums + bias, None
    if scale is None:
        return sums
    product = sums.float() * scale.float()
    if token_scale is not None:
        product *= token_scale.unsqueeze(-1)
    return product if bias is None else product + bias.float()


def _quant_matmul(call: VendorCall) -> Tensor:
    a, b = call["x1"], call["x2"]
    dtype = _check_quant_matmul(call)
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if (bias := call["bias"]) is not None:
        shapes = [(n,), *{0: [(1, n)], 1: [(*batch, 1, n)]}.get(len(batch), [])]
        call.require(bias.shape in shapes, f"the bias's shape must be one of {shapes}")
    out = a.new_empty(*batch, m, n, dtype=dtype)
    kept, target = snapshot(call.arguments), Operand.of(out)
    ranges, count = ranges_of(kept, target), math.prod(batch)
    rows, batches = (count * m, 1) if b.dim() == 2 else (m, count)
    slowdown = matmul_model.cube_slowdown(runtime.chip(), int8.itemsize)
    # The fixpipe can apply one scale for each column on the way to float16.
    scaled = dtype == bfloat16 or call["pertoken_scale"] is not None
    sizes = rows, n, k, batches, int8.itemsize
    matmul = matmul_model.Matmul(*sizes, slowdown, mixed=True, scaled=scaled)
    matmul = operator_costs.laid_out(matmul, kept["x1"], kept["x2"])

    def body(run: tasks.Run) -> float:
        if not run.timing_only:
            target.write(_quant_matmul_on_host(on_host(kept), dtype))
        return operator_clock.matmul_ns(run.device, ranges, matmul)

    tasks.launch(call.name, call.device, body, call=(kept, target))
    return out


def _check_quant_matmul(call: VendorCall) -> torch.dtype:
    """Returns the output's dtype."""
    a, b, scale = call["x1"], call["x2"], call["scale"]
    token_scale, bias = call["pertoken_scale"], call["bias"]
    call.simulate_without("x1_dtype", "x2_dtype", "pertoken_scale_dtype", "scale_dtype")
    call.simulate_without("group_sizes", "y_scale")
    call.simulate_only(a.dtype == b.dtype == int8, f"{a.dtype} by {b.dtype}")
    dtype = call.dtype("output_dtype", int8)
    call.simulate_only(dtype != int8, "an int8 output")
    call.require(call["offset"] is None, "only an int8 output takes an offset")
    call.require(all(2 <= x.dim() <= 6 for x in (a, b)), "x1 and x2 must have 2 to 6 axes")
    call.require(a.shape[-1] == b.shape[-2], "x1 and x2 must agree in k")
    call.require(a.numel() > 0 and b.numel() > 0, "x1 and x2 may not be empty")
    call.require(
        max(inner_size(a), inner_size(b)) <= INNER_LIMIT,
        f"the contiguous axes of x1 and x2 may hold {INNER_LIMIT} elements at most",
    )
    call.require(scale.shape in ((1,), b.shape[-1:]), "scale's shape must be (1,) or (n,)")
    per_token = token_scale is not None
    if per_token:
        call.require(token_scale.shape == a.shape[-2:-1], "pertoken_scale's shape must be (m,)")
        call.require(token_scale.dtype == float32, "pertoken_scale must be float32")
    form = f"a {dtype} output {'with' if per_token else 'without'} pertoken_scale"
    call.require((dtype, per_token) in _COMBINATIONS, f"it does not give {form}")
    scales, biases = _COMBINATIONS[dtype, per_token]
    call.require(scale.dtype in scales, f"for {form}, scale must be one of {scales}")
    call.require(bias is None or bias.dtype in biases, f"for {form}, bias must be one of {biases}")
    return dtype


def _quant_matmul_on_host(given: Arguments, dtype: torch.dtype) -> Tensor:
    scale, token_scale = given["scale"], given["pertoken_scale"]
    if dtype == float16 and token_scale is None:
        # torch_npu encodes a float32 scale itself for this form, which drops its lowest 13 bits.
        encoded = scale if scale.dtype == int64 else _encode(scale)
        scale = (encoded & _FP19_MASK).to(int32).view(float32)
    scale = None if dtype == int32 else scale
    return dequantised_product(given["x1"], given["x2"], scale, token_scale, given["bias"])


def _encode(scale: Tensor, to_nearest: bool = False) -> Tensor:
    bits = scale.view(int32).to(int64)
    if to_nearest:
        bits = torch.where(bits & 0x7F800000 == 0, bits & 1 << 31, bits + 0xFFF + (bits >> 13 & 1))
    return bits & _FP19_MASK | _ENCODED_FLAG


def _trans_quant_param(call: VendorCall) -> Tensor:
    scale, to_nearest = call["scale"], call["round_mode"] == 1
    call.simulate_without("offset")
    call.require(scale.dtype == float32 and scale.numel() > 0, "scale must hold float32 values")
    call.require(scale.dim() > 0 and scale.shape[:-1] in ((), (1,)), "scale must be one row")
    call.require(call["round_mode"] in (None, 0, 1), "round_mode must be 0 or 1")
    out = scale.new_empty(scale.shape, dtype=int64)
    call.stream(lambda given: _encode(given["scale"], to_nearest), out)
    return out


def _dynamic_quant(call: VendorCall) -> tuple[Tensor, Tensor]:
    x, smooth = call["input"], call["smooth_scales"]
    call.simulate_without("group_index", "dst_type_max")
    call.simulate_only(call.dtype("dst_type", int8) == int8, "a dst_type other than int8")
    call.simulate_only(call["quant_mode"] == "pertoken", f"quant_mode={call['quant_mode']}")
    call.require(x.dtype in (float16, bfloat16), "the input must be float16 or bfloat16")
    call.require(x.dim() > 1, "the input must have two axes or more")
    if smooth is not None:
        like_a_row = smooth.dtype == x.dtype and smooth.shape == x.shape[-1:]
        call.require(like_a_row, "smooth_scales must have the dtype and shape of one input row")
    outputs = x.new_empty(x.shape, dtype=int8), x.new_empty(x.shape[:-1], dtype=float32)
    call.stream(_quantise_rows, *outputs)
    return outputs


def _quantise_rows(given: Arguments) -> tuple[Tensor, Tensor]:
    rows = given["input"].float()
    if given["smooth_scales"] is not None:
        rows = rows * given["smooth_scales"].float()
    # As the vendor's kernels for each architecture do it. The two break ties differently.
    largest, most = rows.abs().amax(-1, keepdim=True), torch.tensor(127.0)
    scale = largest * (1 / most)
    values = rows * (most / largest) if runtime.chip().arch.number == 2201 else rows / scale
    return values.nan_to_num(0).round(), scale.squeeze(-1)


def quantised_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 rows as whole numbers in int8's range, and the scale of each row."""
    scale = rows.abs().amax(-1) / torch.iinfo(int8).max
    return (rows / scale.unsqueeze(-1)).nan_to_num(0).round(), scale
