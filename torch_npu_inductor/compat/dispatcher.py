"""torch's dispatcher and tensor internals, as the simulator needs them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch_npu

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Key = torch._C.DispatchKey

DEVICE_KEYS = torch._C.DispatchKeySet(_Key.PrivateUse1)
_PLAIN_INCLUDED = torch._C.DispatchKeySet(_Key.BackendSelect)
_PLAIN_EXCLUDED = torch._C.DispatchKeySet(_Key.Python)
for _key in (_Key.PythonTLSSnapshot, _Key.ADInplaceOrView, _Key.AutocastCPU):
    _PLAIN_EXCLUDED = _PLAIN_EXCLUDED.add(_key)

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
operators_with_kernel = torch._C._dispatch_get_registrations_for_dispatch_key
takes_numbers_as_tensors = torch._C._should_allow_numbers_as_tensors
no_torch_function = torch._C.DisableTorchFunction
storage_at = torch._C._construct_storage_from_data_pointer
negated_view = torch.Tensor._neg_view
tensor_from_capsule = torch._C._wrap_tensor_impl  # type: ignore[attr-defined]
tensor_of_whole_storage = torch_npu._C._tensor_construct_from_storage
current_device = torch_npu._C._npu_getDevice
drained_raw_stream = torch_npu._C._npu_getCurrentRawStream
undrained_raw_stream = torch_npu._C._npu_getCurrentRawStreamNoWait
when_device_starts = torch_npu.npu._lazy_call


def is_dense_in_some_order(tensor: torch.Tensor) -> bool:
    return bool(torch.ops.aten.is_non_overlapping_and_dense.default(tensor))


def schema_of(overload: Any) -> Any:
    return overload._schema


def kernel_at(overload: Any, key: str) -> Callable[..., Any]:
    return functools.partial(overload._op_dk, getattr(_Key, key))


def address_of(generator: Any) -> int:
    return generator._cdata


def hidden_from_dynamo(function: _Function) -> _Function:
    """Keeps torch.compile out of `function` and all that it calls, as it is kept out of C++."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Shuts out whatever the thread has on: autograd, autocast, fake tensors, other modes."""
    with (
        no_torch_function(),
        torch._C._InferenceMode(True),
        torch._C._ForceDispatchKeyGuard(_PLAIN_INCLUDED, _PLAIN_EXCLUDED),
    ):
        yield
