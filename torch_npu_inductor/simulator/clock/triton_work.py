"""What a run of a Triton kernel did. It is charged as the vendor's elementwise operators are."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_npu_inductor.simulator.clock import operator_clock, vector_model
from torch_npu_inductor.simulator.operands import Operand, find


class Work(NamedTuple):
    element_passes: int
    """Floating-point elements, counted once for each pass over them."""
    moved: list[tuple[int, int]]
    """Which tensor argument was read or written, and how many of its bytes, each counted once."""
    writes_integers: bool
    """They may be indices that later work depends on, so they are always computed."""

    @classmethod
    def of(
        cls,
        element_passes: int,
        traffic: Mapping[tuple[str, int], int],
        arguments: Any,
        writes_integers: bool,
    ) -> "Work":
        """`traffic` has the bytes of each access, by its direction and its lowest address."""
        tensors = list(find(arguments, Operand))
        moved: collections.Counter[tuple[int, str]] = collections.Counter()
        for (direction, address), size in traffic.items():
            below = [(x.address, x.bytes, i) for i, x in enumerate(tensors) if x.address <= address]
            if below:
                moved[max(below)[-1], direction] += size
        once = [(i, min(size, tensors[i].bytes)) for (i, _), size in moved.items()]
        return cls(element_passes, once, writes_integers)

    def time_ns(self, device: int, arguments: Any) -> float:
        tensors = list(find(arguments, Operand))
        ranges = [(tensors[index].address, size) for index, size in self.moved]
        job = vector_model.elementwise([size for _, size in ranges], self.element_passes)
        return operator_clock.vector_ns(device, ranges, job)
