"""Fits a model's positive constants to measured times."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# A relative error beyond this counts linearly, so that a few odd rows do not steer the fit.
_OUTLIER = 0.1
# By the end of a constant's name. Beyond these a time could beat the chip's limits.
_LIMITS = {"efficiency": (0.01, 1), "overlap": (1, 16), "slowdown": (1, 16)}
_LIMITS |= {"waiting": (0.01, 1)}
_NUDGE = 0.01
_ROUNDS = 40


def fit_constants(
    errors: Callable[[Any], Any], start: Mapping[str, float], weights: Any = 1, pull: float = 0
) -> Any:
    """The values that make `errors`, the logarithms of time over measured time, least.

    This is Levenberg and Marquardt's method on the values' logarithms. `pull` holds those that
    the rows say little about near their `start`.
    """
    limits = [
        next((v for end, v in _LIMITS.items() if n.endswith(end)), (1e-3, 1e9)) for n in start
    ]
    first, (lowest, highest) = np.log(list(start.values())), np.log(limits).T
    identity = np.eye(len(first))

    def loss(point: Any) -> float:
        misfit = np.sum(weights * np.hypot(errors(np.exp(point)), _OUTLIER))
        return float(misfit + pull / 2 * np.sum((point - first) ** 2))

    point, best, damping = first, loss(first), 1.0
    for _ in range(_ROUNDS):
        now = errors(np.exp(point))
        slopes = np.array([errors(np.exp(point + _NUDGE * axis)) - now for axis in identity])
        slopes /= _NUDGE
        weighted = slopes * weights / np.hypot(now, _OUTLIER)
        downhill = -weighted @ now - pull * (point - first)
        free = np.where(downhill > 0, point < highest, point > lowest)
        curvature = weighted @ slopes.T * np.outer(free, free)
        while damping < 1e6:
            step = np.linalg.solve(curvature + (pull + damping) * identity, downhill * free)
            trial = np.clip(point + step, lowest, highest)
            if (reached := loss(trial)) < best:
                point, best, damping = trial, reached, damping / 3
                break
            damping *= 4
        else:
            break
    return np.exp(point)


def summary(errors: Any) -> str:
    if not len(errors):
        return "no rows"
    median, tail = np.percentile(np.abs(errors), [50, 90])
    return f"{len(errors)} rows, median error {median:.1%}, 90th percentile {tail:.1%}"
