"""What runs for a matmul, as plain data. Its `repr` is written into generated code."""

from dataclasses import dataclass

from catlass_templates import KernelSource
from catlass_templates.graph.fusion import Computation


@dataclass(frozen=True)
class Binary:
    """A kernel's source, and the key of the build of it that was verified."""

    source: KernelSource
    key: str


@dataclass(frozen=True)
class Plan:
    """`routes` gives the kernel for every m up to each size; the last also serves all beyond.

    None stands for the vendor's operator, which also computes whatever a kernel refuses.
    """

    problem: Computation
    chip: str
    routes: tuple[tuple[int, Binary | None], ...]
