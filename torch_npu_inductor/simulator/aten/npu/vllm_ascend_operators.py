"""Those of vllm-ascend's own operators that its text models cannot do without, on the host.

Its extension links against CANN, so it does not load here. Their schemas are those of release
0.35.0rc1, and they follow the source of its kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, int8, int32

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator import tasks
from torch_npu_inductor.simulator.aten.npu import gated_experts, norm_operators
from torch_npu_inductor.simulator.aten.npu.quant_operators import (
    VendorCall,
    quantised_rows,
    vendor_kernel,
)
from torch_npu_inductor.simulator.aten.operators import Arguments

_libraries: list[torch.library.Library] = []


def define() -> None:
    """Puts them in `torch.ops._C_ascend`, once."""
    if _libraries:
        return
    _libraries.append(library := torch.library.Library("_C_ascend", "FRAGMENT"))
    for schema, (step, fake) in _OPERATORS.items():
        name = library.define(schema)
        overload = getattr(torch.ops._C_ascend, name).default
        library.impl(name, _on_device(vendor_kernel(overload, step)), "PrivateUse1")
        if fake:
            library.impl(name, fake, "Meta")


def _on_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @tasks.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        with dispatcher.no_torch_function():
            return kernel(*args, **kwargs)

    return run


def _gated_experts(call: VendorCall) -> tuple[Tensor, ...]:
    call.simulate_without("bias", "offset")
    weight, scale, limit = (call[name] for name in ("weight", "weight_scale", "swiglu_limit"))
    values, scales = gated_experts.in_int8(call, weight, scale, False, limit)
    return values, scales, scales.new_empty(())


def _gated_sums(call: VendorCall) -> tuple[Tensor, Tensor]:
    x, scale, tokens = call["x"], call["weight_scale"], call["activation_scale"]
    call.simulate_without("bias", "quant_scale", "quant_offset", "group_index", "glu_bias")
    form = call["activate_left"], call["quant_mode"], call["swiglu_mode"], call["glu_alpha"]
    call.simulate_only(form == (True, 1, 1, 1), "another form than that of shared experts")
    call.simulate_only(x.dtype == int32 and x.dim() == 2, "an x other than an int32 matrix")
    call.require(x.shape[1] % 2 == 0, "x must have an even width")
    for each, count in (scale, x.shape[1]), (tokens, len(x)):
        fits = each is not None and (each.numel(), each.dtype) == (count, float32)
        call.require(fits, "an int32 x needs a float32 scale for each column and for each row")

    def compute(given: Arguments) -> tuple[Tensor, Tensor]:
        both = given["x"] * given["weight_scale"].flatten() * given["activation_scale"].view(-1, 1)
        return quantised_rows(gated_experts.gated(both, given["clamp_limit"]))

    outputs = x.new_empty(len(x), x.shape[1] // 2, dtype=int8), x.new_empty(len(x), dtype=float32)
    call.stream(compute, *outputs)
    return outputs


_OPERATORS: dict[str, tuple[Callable[[VendorCall], Any], Any]] = {
    "grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight, Tensor weight_scale, "
    "Tensor x_scale, Tensor group_list, *, Tensor? bias=None, Tensor? offset=None, "
    "float swiglu_limit=0.0) -> (Tensor, Tensor, Tensor)": (_gated_experts, None),
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, "
    "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
    "Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=True, "
    "int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, "
    "float glu_bias=0.0) -> (Tensor, Tensor)": (_gated_sums, None),
    "npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)": (
        norm_operators.gemma_rms_norm,
        lambda x, gamma, *_: norm_operators.empty_outputs(x, gamma),
    ),
}
