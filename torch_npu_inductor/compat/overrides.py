"""torch's dispatcher and torch_npu's start-up, as eager mode needs them."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch_npu
from torch.autograd import forward_ad

_Key: Any = torch._C.DispatchKey
_INCLUDED = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_EXCLUDED = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastPrivateUse1)
_REGISTRATION = re.compile(
    r"^PrivateUse1(?: \(inactive\))?: (?:registered at )?(.*?) :: ", re.MULTILINE
)
_PACKAGES = "|".join(
    re.escape(f"{x}/") for x in (Path(torch_npu.__file__).parent, Path(__file__).parents[1])
)
# Where torch_npu's and vllm-ascend's kernels say that they are from, and the simulator's, and ours.
_VENDORS = r".*\b(torch_npu/csrc/.*|csrc/torch_binding)\.cpp:\d+$"
_NOT_A_PROGRAMS = re.compile(rf"{_PACKAGES}|torch_npu_inductor$|{_VENDORS}")

no_autocast = torch._C._DisableAutocast


def can_override(overload: Any) -> bool:
    """Not an operator that torch makes of others: that would take its derivative away."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = overload.name()
    return has_kernel(name, "PrivateUse1") or not has_kernel(name, "CompositeImplicitAutograd")


def kernels_of_program(overload: Any) -> list[str]:
    """Where each kernel was registered that a program has put over the vendor's, latest first."""
    places = _REGISTRATION.findall(torch._C._dispatch_dump(overload.name()))
    return [place for place in places if not _NOT_A_PROGRAMS.match(place)]


def after_each_registration(changed: Callable[[], None], undo: contextlib.ExitStack) -> None:
    """The dispatcher tells no one of a new kernel, and asking it takes longer than a launch."""
    library: Any = torch.library.Library
    register = library.impl

    @functools.wraps(register)
    def watched(*args: Any, **kwargs: Any) -> None:
        register(*args, **kwargs)
        changed()

    library.impl = watched
    undo.callback(setattr, library, "impl", register)


def is_transformed() -> bool:
    """Whether one of torch.func's transforms is under way."""
    return torch._C._are_functorch_transforms_active()


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether forward-mode differentiation, such as `torch.func.jvp`, is following it."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def override(overload: Any, kernel: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """`kernel` gets the dispatch keys, and then the call's arguments."""
    library: Any = torch.library.Library(overload.namespace, "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        # `library.impl` would list it, and torch 2.10 then refuses a program's own.
        library.m.impl(overload.name(), "PrivateUse1", kernel, True)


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
