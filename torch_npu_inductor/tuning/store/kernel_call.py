"""A call of a user's kernel, as the stores know it."""

from dataclasses import dataclass

from catlass_templates.graph.fusion import Computation

ONLY_ITS_PROGRAM_TUNES = "only its own program can tune it, in tune mode"


@dataclass(frozen=True)
class KernelCall:
    """Such as "norm.cpp", "rms_norm<{BUFFERS}>", ("float16[8, 64]", ...) and ("columns=64",)."""

    file: str
    kernel: str
    tensors: tuple[str, ...]
    key: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.kernel}({', '.join((*self.tensors, *self.key))})"


AnyProblem = Computation | KernelCall
