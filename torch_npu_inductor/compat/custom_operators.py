"""What an operator that writes to its arguments needs beyond torch.library's public interface."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_Key: Any = torch._C.DispatchKey


def is_intercepted() -> bool:
    """Whether a dispatch mode or a tracer is on, as under `make_fx` and `torch.export`."""
    is_included = torch._C._dispatch_tls_is_dispatch_key_included
    return is_included(_Key.Python) or is_included(_Key.PreDispatch)


@contextlib.contextmanager
def below_autograd(keys: Any) -> Iterator[Any]:
    """Gives the keys with which an operator's autograd kernel passes a call on."""
    with torch._C._AutoDispatchBelowAutograd():
        yield keys & torch._C._after_autograd_keyset


def generate_calls_as(overload: Any, function: str) -> None:
    """Has Inductor's code call `function` in the operator's place. It must return nothing."""

    def write(node: Any, write_line: Callable[[str], None]) -> None:
        write_line(f"{function}({', '.join(node.codegen_args())})")

    with contextlib.suppress(ModuleNotFoundError):  # torch 2.10 goes through the dispatcher.
        registry = importlib.import_module("torch._inductor.codegen.custom_extern_kernel_codegen")
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{overload}"] = registry.CustomCodegen(
            write
        )
