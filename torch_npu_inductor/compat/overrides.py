"""torch's dispatcher and torch_npu's start-up, as eager mode needs them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_npu

_Key: Any = torch._C.DispatchKey
_INCLUDED = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_EXCLUDED = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastPrivateUse1)


def can_override(overload: Any) -> bool:
    """Not an operator that torch makes of others: that would take its derivative away."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = overload.name()
    return has_kernel(name, "PrivateUse1") or not has_kernel(name, "CompositeImplicitAutograd")


def override(overload: Any, kernel: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """`kernel` gets the dispatch keys, and then the call's arguments."""
    library = torch.library.Library(overload.namespace, "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(overload, kernel, "PrivateUse1", with_keyset=True, allow_override=True)


@contextlib.contextmanager
def as_on_a_new_thread() -> Iterator[None]:
    """Shuts out what the caller of an operator has on: autocast, inference mode, vmap, modes."""
    with (
        torch._C._InferenceMode(False),
        torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED),
        torch.no_grad(),
    ):
        yield


def after_each_option(changed: Callable[[], None], undo: contextlib.ExitStack) -> None:
    """torch_npu keeps options such as `allow_hf32` where no other library's C++ can read them."""
    set_option = torch_npu._C._npu_setOption

    def watched(options: dict[str, Any]) -> None:
        set_option(options)
        changed()

    torch_npu._C._npu_setOption = watched
    undo.callback(setattr, torch_npu._C, "_npu_setOption", set_option)
