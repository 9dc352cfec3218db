"""The cost model. It orders candidates, and measurement decides.

It is imported on first use: it needs numpy, and replaying generated code ranks nothing.
"""

from collections.abc import Sequence
from typing import TypeVar

from catlass_templates.chips import Chip
from catlass_templates.graph.fusion import Computation
from catlass_templates.tiling import Tiling

AnyTiling = TypeVar("AnyTiling", bound=Tiling)


def predicted_us(tilings: Sequence[Tiling], problem: Computation, chip: Chip) -> list[float]:
    from catlass_templates.cost.model import predict_us

    return predict_us(tilings, problem, chip).tolist() if tilings else []


def ranked(tilings: Sequence[AnyTiling], problem: Computation, chip: Chip) -> list[AnyTiling]:
    """Fastest first."""
    times = predicted_us(tilings, problem, chip)
    return [tilings[place] for place in sorted(range(len(tilings)), key=times.__getitem__)]
