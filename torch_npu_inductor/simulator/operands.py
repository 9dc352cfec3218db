"""Device tensors as a queued task sees them: addresses, which become CPU tensors when it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_inductor.compat import dispatcher

CPU = torch.device("cpu")


@dataclass(slots=True)
class Operand:
    """Where a tensor's elements are. It does not keep them allocated."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        layout = tensor.dtype, tensor.shape, tensor.stride()
        return cls(tensor.data_ptr(), *layout, tensor.is_conj(), tensor.is_neg())

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return (last + 1) * self.dtype.itemsize

    @property
    def bytes(self) -> int:
        """What reading every element once moves."""
        return min(self.span_bytes, torch.Size(self.shape).numel() * self.dtype.itemsize)

    def on_host(self) -> torch.Tensor:
        """A CPU tensor over the same memory."""
        span = self.span_bytes
        if span == 0:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)
        storage = dispatcher.storage_at(self.address, CPU, span)
        tensor = torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)
        tensor = tensor.conj() if self.conjugated else tensor
        return dispatcher.negated_view(tensor) if self.negated else tensor

    def write(self, value: torch.Tensor) -> None:
        """Stores `value`, unless it is already in place."""
        if value.data_ptr() != self.address:
            self.on_host().copy_(value)


def replace(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with every `kind` in it changed, looking inside lists, tuples and dicts."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return [replace(item, kind, change) for item in value]
    if isinstance(value, dict):
        return {name: replace(item, kind, change) for name, item in value.items()}
    return value


def find(value: Any, kind: Any) -> Iterator[Any]:
    """Every `kind` in `value`, in order."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find(item, kind)
