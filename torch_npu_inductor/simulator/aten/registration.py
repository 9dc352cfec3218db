"""Replaces those of torch_npu's kernels that would call CANN's operator library.

An operator that torch_npu has no kernel for is left alone, so it behaves as on a card.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator import tasks
from torch_npu_inductor.simulator.aten import collectives, matmul_operators, special_operators
from torch_npu_inductor.simulator.aten.npu import (
    attention,
    gated_experts,
    grouped_operators,
    mla_operators,
    mx_operators,
    norm_operators,
    paged_attention,
    quant_operators,
    quantisers,
    rotary_operators,
    routing_operators,
)
from torch_npu_inductor.simulator.aten.operators import HostOperator
from torch_npu_inductor.simulator.runtime import NotSimulated

Kernel = Callable[..., Any]

_NAMESPACES = ("aten", "npu", "c10d")
# Each has `kernels()`, for the operators that are more than a CPU kernel run later.
_SPECIAL = (
    attention,
    collectives,
    gated_experts,
    grouped_operators,
    matmul_operators,
    mla_operators,
    norm_operators,
    paged_attention,
    quant_operators,
    quantisers,
    rotary_operators,
    routing_operators,
    special_operators,
    mx_operators,  # It replaces two kernels of the others.
)
# torch_npu's kernels for these need only the runtime, or call other operators.
_KEPT = frozenset(
    """
    _copy_from_and_resize _fused_sdp_choice _lazy_clone _local_scalar_dense _pin_memory
    _reshape_alias _to_copy _to_sparse as_strided as_strided_ contiguous empty empty_like
    empty_strided is_pinned is_set_to new_empty_strided record_stream resize_ resize_as_
    scaled_dot_product_attention set_ squeeze unfold unsqueeze view view_as_complex view_as_real
    copy_memory_ get_npu_format get_storage_size npu_change_data_ptr npu_format_cast npu_reshape
    save_npugraph_tensor
    """.split()  # noqa: SIM905
)
# torch builds these from an allocation and a fill.
_ASSEMBLED = frozenset(("full", "ones", "ones_like", "zeros"))

_libraries: dict[str, torch.library.Library] = {}


def register_operators() -> None:
    special = {name: kernel for module in _SPECIAL for name, kernel in module.kernels().items()}
    _libraries.update({space: torch.library.Library(space, "IMPL") for space in _NAMESPACES})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _device_operators():
            space, _, overload_name = name.partition("::")
            base = overload_name.partition(".")[0]
            if space not in _libraries or base in _KEPT:
                continue
            keys = ["PrivateUse1"]
            if name in special:
                make = functools.partial(special.__getitem__, name)
            elif base in _ASSEMBLED:
                make = functools.partial(_torch_kernel, name, "CompositeExplicitAutograd")
            elif dispatcher.has_kernel(name, "CompositeImplicitAutograd"):
                make = functools.partial(_torch_kernel, name, "CompositeImplicitAutograd")
                # There too torch_npu calls CANN directly.
                if dispatcher.has_kernel(name, "AutogradPrivateUse1"):
                    keys.append("AutogradPrivateUse1")
            else:
                make = functools.partial(_host_kernel, name)
            for key in keys:
                _libraries[space].impl(
                    overload_name, _on_first_call(make), key, allow_override=True
                )


def _device_operators() -> set[str]:
    names = set(dispatcher.operators_with_kernel("PrivateUse1"))
    # torch_npu registers its own operators under aten too, where they have no schema.
    return names - {name.replace("npu::", "aten::") for name in names if name.startswith("npu::")}


def _on_first_call(make: Callable[[], Kernel]) -> Kernel:
    """Defers making a kernel: there are 1,500 of them, and a process uses few."""
    made = functools.cache(make)

    @tasks.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with dispatcher.no_torch_function():
            return made()(*args, **kwargs)

    return kernel


def _overload(name: str) -> Any:
    space, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), base), overload or "default")


def _torch_kernel(name: str, key: str) -> Kernel:
    return dispatcher.kernel_at(_overload(name), key)


def _host_kernel(name: str) -> Kernel:
    on_cpu = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if name.startswith("aten::") and any(dispatcher.has_kernel(name, key) for key in on_cpu):
        return HostOperator(_overload(name))
    raise NotSimulated(f"The operator {name} is not simulated. It runs only on a card.")
