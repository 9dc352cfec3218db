"""One declared change to torch or torch_npu."""

import inspect
import threading
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch_npu_inductor.errors import Error

ABSENT: Any = object()
LOCK = threading.RLock()  # Held to change the patches, and to compile under them.


class PatchMismatch(Error, RuntimeError):
    """torch or torch_npu is not as our patches expect."""


@dataclass(frozen=True)
class Patch:
    """Replaces the attribute or mapping entry `name` of `owner()` with `replace(original)`.

    `looks_right` checks the original, which is `ABSENT` for a new entry.
    """

    target: str
    owner: Callable[[], Any]
    name: Any
    replace: Callable[[Any], Any]
    looks_right: Callable[[Any], bool]
    why: str

    def apply(self, undo: ExitStack) -> None:
        try:
            owner = self.owner()
        except (AttributeError, ImportError, LookupError) as error:
            raise self._mismatch(f"is gone ({error})") from error
        original = _read(owner, self.name)
        if not self.looks_right(original):
            raise self._mismatch("is gone" if original is ABSENT else f"is {original!r}")
        replacement = self.replace(original)
        _write(owner, self.name, replacement)

        @undo.callback
        def restore() -> None:
            # If torch_npu has written over ours since, its value is the one to keep.
            if _read(owner, self.name) is replacement:
                _write(owner, self.name, original)

    def _mismatch(self, finding: str) -> PatchMismatch:
        return PatchMismatch(
            f"Cannot patch {self.target}: it {finding}, which this version of torch-npu-inductor "
            "does not expect. Reinstall torch and torch-npu, and remove any other package that "
            "changes it."
        )


def takes(*parameters: str) -> Callable[[Any], bool]:
    """A check that a function's parameters begin with these."""

    def check(function: Any) -> bool:
        function = getattr(function, "__func__", function)
        names = tuple(inspect.signature(function).parameters) if callable(function) else None
        return names is not None and names[: len(parameters)] == parameters

    return check


def _read(owner: Any, name: Any) -> Any:
    if isinstance(owner, MutableMapping):
        return owner.get(name, ABSENT)
    # vars() keeps a staticmethod wrapped, so that it goes back as one.
    return vars(owner)[name] if name in vars(owner) else getattr(owner, name, ABSENT)


def _write(owner: Any, name: Any, value: Any) -> None:
    if not isinstance(owner, MutableMapping):
        setattr(owner, name, value)
    elif value is ABSENT:
        del owner[name]
    else:
        owner[name] = value
