"""The cost model. It orders candidates, and measurement decides.

It is imported on first use: it needs numpy, and replaying generated code ranks nothing.
"""

from collections.abc import Sequence
from typing import TypeVar

from catlass_templates.chips import Chip
from catlass_templates.problem import Problem
from catlass_templates.tiling import Tiling

AnyTiling = TypeVar("AnyTiling", bound=Tiling)


def predicted_us(tilings: Sequence[Tiling], problem: Problem, chip: Chip) -> list[float]:
    """`problem` is the whole of it, with any epilogue, scales or groups."""
    from catlass_templates.cost.model import predict_us

    return predict_us(tilings, problem, chip).tolist() if tilings else []


def ranked(tilings: Sequence[AnyTiling], problem: Problem, chip: Chip) -> list[AnyTiling]:
    """Fastest first."""
    times = predicted_us(tilings, problem, chip)
    return [tilings[place] for place in sorted(range(len(tilings)), key=times.__getitem__)]
