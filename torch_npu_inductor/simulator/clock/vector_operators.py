"""Sorts the vendor's vector operators into the kinds that the clock has times for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_npu_inductor.simulator.clock import vector_model, vector_work

# These give whole rows to each core.
_BY_ROWS = {
    "npu_rms_norm": "rms_norm",
    "npu_gemma_rms_norm": "rms_norm",
    "npu_add_rms_norm": "add_rms_norm",
    "npu_swiglu": "swiglu",
    "npu_dynamic_quant": "dynamic_quant",
    "native_layer_norm": "layer_norm",
    "softmax": "softmax",
    "log_softmax": "softmax",
}
_REDUCTIONS = ("sum", "mean", "amax", "amin")
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")


class Sized(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize


def job_of(
    function: str, inputs: Sequence[Sized], outputs: Sequence[Sized]
) -> tuple[str, vector_model.Job]:
    """The kind and the work of a call. `transpose` stands for a copy that reorders axes."""
    function, tensors = function.strip("_"), [*inputs, *outputs]
    sizes, elements = [t.bytes for t in tensors], max((t.elements for t in tensors), default=0)
    if function in _BY_ROWS and elements and inputs[0].shape:
        rows = elements // inputs[0].shape[-1]
        return _BY_ROWS[function], vector_model.by_rows(sizes, rows, elements)
    casts = sum(tensor.elements for tensor in tensors if tensor.itemsize == 2)
    job = vector_model.elementwise(sizes, elements * vector_work.passes(function) + casts, elements)
    if function in _BINARY and any(1 < tensor.elements < elements for tensor in inputs):
        return "broadcast", job
    if function in _REDUCTIONS:
        return "reduction", job
    return ("transpose" if function == "transpose" else "elementwise"), job
