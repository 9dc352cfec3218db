"""What the table and the picture of a comparison are both made of."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["vendor matmul", "CATLASS", "Triton", "other"]
BASELINE, TUNED = "torch_npu alone", "with CATLASS tuning"
NAME_WIDTH = 52


@dataclass(frozen=True)
class KernelTime:
    """All the calls of one kernel in a step. `calls` is a mean if the steps differ."""

    name: str
    calls: float
    time_us: float
    kind: Kind = "other"


def shortened(name: str) -> str:
    """Names that are alike differ at the end, so the middle goes."""
    half = NAME_WIDTH // 2
    return name if len(name) <= NAME_WIDTH else f"{name[: half - 1]}…{name[-half:]}"
