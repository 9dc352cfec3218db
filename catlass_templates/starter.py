"""A matmul template. Its kernel is the kernel.h that `npu-inductor new` writes beside it.

Offer it to torch.compile with `catlass_templates.register(TEMPLATE)`.
"""

from dataclasses import dataclass
from pathlib import Path

from catlass_templates import Chip, KernelConfig, KernelSource, Problem, Template

HERE = Path(__file__).resolve().parent
NAME = "".join(letter if letter.isprintable() else "_" for letter in HERE.name)

SOURCE = """\
#include "kernel.h"

NPU_INDUCTOR_EXPORT(npu_inductor::SimpleMatmul<{element}, {m}, {n}, {k}>)
"""


@dataclass(frozen=True)
class Tile(KernelConfig):
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{NAME}_{self.m}x{self.n}x{self.k}"

    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        # kernel.h's WhyNot must refuse the same at run time.
        if (problem.bias is not None and problem.beta != 0) or problem.alpha != 1:
            return "it computes only a @ b"
        return None

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        text = SOURCE.format(element=problem.dtype.cpp_name, m=self.m, n=self.n, k=self.k)
        return KernelSource(self.name, text, include_dirs=(str(HERE),))


class SimpleMatmul(Template):
    name = NAME

    def configs(self, problem: Problem, chip: Chip) -> list[Tile]:
        # Each tile is one compile. List the most promising first.
        return [Tile(128, 128, 256 // problem.dtype.itemsize)]


TEMPLATE = SimpleMatmul()
