"""How the cost model may be wrong about a card, and so which configs are worth measuring."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from catlass_templates.chips import Chip
from catlass_templates.cost.counts import Array
from catlass_templates.cost.model import rates_of, times_us
from catlass_templates.cost.rates import Rates
from catlass_templates.cost.work import count
from catlass_templates.graph.fusion import Computation
from catlass_templates.tiling import Tiling

_DRAWS = 256
# These are standard deviations of logarithms.
_RATE_ERROR = 0.15
_LEVEL_ERROR = 0.5  # Shared by all configs, so it moves no ranking.
_NOISE = 0.003
# What the formulas leave out is much the same for configs that have one of these in common.
_TRAITS: tuple[tuple[float, Callable[[Tiling], Hashable]], ...] = (
    (0.02, lambda c: (c.m, c.n)),
    (0.01, lambda c: (c.k, c.stages)),
    (0.03, lambda c: (c.splits > 1, c.stream, c.a_slots > 0, c.b_slots > 0, c.matrices > 1)),
    (0.03, lambda c: (c.repack, c.lead > 0)),
    (0.01, lambda c: c.cores),
    (0.02, lambda c: c.stagger),
    (0.03, lambda c: c.bypass),
    (0.02, lambda c: c.carry),
    (0.015, lambda c: c),
)


class Doubt:
    """Seeded draws of the times that the configs might have. Configs go by their index."""

    def __init__(self, tilings: Sequence[Tiling], problem: Computation, chip: Chip) -> None:
        random = np.random.RandomState(0)  # Unlike a Generator, the same in every release.
        work, rates = count(tilings, problem, chip), rates_of(chip)
        self.predicted_us = times_us(work, chip, rates)
        factors = np.exp(_RATE_ERROR * random.standard_normal((len(rates), _DRAWS, 1, 1)))
        off = Rates(*(rate * factor for rate, factor in zip(rates, factors, strict=True)))
        self._logs = np.log(times_us(work, chip, off))
        deviations = self._logs - self._logs.mean(axis=0)
        self._covariance = deviations.T @ deviations / _DRAWS + _LEVEL_ERROR**2
        self._logs += _LEVEL_ERROR * random.standard_normal((_DRAWS, 1))
        for error, trait in _TRAITS:
            seen: dict[Hashable, int] = {}
            kinds = np.array([seen.setdefault(trait(tiling), len(seen)) for tiling in tilings])
            self._logs += error * random.standard_normal((_DRAWS, len(seen)))[:, kinds]
            self._covariance += error**2 * (kinds[:, None] == kinds)

    def most_hopeful(
        self,
        known_us: Mapping[int, float],
        pending: Sequence[int],
        choices: Sequence[int],
        most: int,
        least_gain: float,
    ) -> list[int]:
        """Picks in turn the choice that takes most off the best time, on average over the draws.

        A config like one already picked wins in the same draws, and so gains little.
        """
        logs = self._given(known_us)
        best = logs[:, [*known_us, *pending]].min(axis=1, keepdims=True)
        choices, picks = list(choices), list[int]()
        while choices and len(picks) < most:
            gains = np.maximum(best - logs[:, choices], 0).mean(axis=0)
            if gains.max() < least_gain:
                break
            picks.append(choices.pop(gains.argmax()))
            best = np.minimum(best, logs[:, picks[-1:]])
        return picks

    def _given(self, known_us: Mapping[int, float]) -> Array:
        """The draws, each moved to agree with the measurements, as in an ensemble Kalman filter."""
        if not known_us:
            return self._logs
        known = list(known_us)
        misses = np.log(list(known_us.values())) - self._logs[:, known]
        among = self._covariance[np.ix_(known, known)] + _NOISE**2 * np.eye(len(known))
        weights = np.linalg.solve(among, misses.T).T
        logs = self._logs + weights @ self._covariance[known]
        # Measurements that the draws cannot explain show that more doubt is due.
        surprise = misses.mean(axis=0) @ weights.mean(axis=0) / max(len(known) - 1, 1)
        mean = logs.mean(axis=0)
        return mean + (logs - mean) * np.sqrt(max(surprise, 1))
