"""Decides which configs are worth measuring, a few at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import catlass_templates
from catlass_templates import Chip, KernelConfig
from catlass_templates.cost.doubt import Doubt
from catlass_templates.registry import BUILT_IN
from catlass_templates.tiling import Tiling

USUAL_CANDIDATES = 6
MOST_CANDIDATES = 12
BATCH = 3
SHORTLIST = 96
UPSET = 1.02  # The ranking's favourite lost by more than this.
MISJUDGED = 1.2  # Measured over predicted time differs by more than this among the configs.
CLOSE = 1.1  # A user's template goes on while it is within this of the best.
WORTH_MEASURING = 1e-4  # The least share of the best time that a config is expected to save.
WORTH_WIDENING = 1e-3

Times = Mapping[str, float | None]


class Search:
    """`configs` are all that fit, most promising first. At most `limit` are timed, if given.

    A rejected config has no time, so another takes its place.
    """

    def __init__(
        self, problem: Any, chip: Chip, configs: Sequence[KernelConfig], limit: int | None
    ) -> None:
        self._problem, self._chip, self._configs, self._limit = problem, chip, configs, limit
        unclaimed = {config.name: config for config in configs}
        # The cost model knows nothing of a user's template, so its own order is kept.
        self._queues = [
            [unclaimed.pop(c.name) for c in template.configs(problem, chip) if c.name in unclaimed]
            for template in catlass_templates.templates()[len(BUILT_IN) :]
            if template.takes(problem)
        ]
        self._modelled: list[Any] = [x for x in unclaimed.values() if isinstance(x, Tiling)]
        self._queues.append([x for x in unclaimed.values() if not isinstance(x, Tiling)])

    def next_batch(self, times_us: Times) -> list[KernelConfig]:
        """What to measure next, given each earlier one's time by name (None if it was rejected).

        An empty list ends the search.
        """
        timed = [time_us for time_us in times_us.values() if time_us is not None]
        # Each template's first, or whatever stands in for a first that was rejected.
        firsts = [
            config
            for queue in (self._modelled, *self._queues)
            if all(times_us.get(config.name) is None for config in queue)
            for config in _untried(queue, times_us)[:1]
        ]
        usual = self._limit or max(USUAL_CANDIDATES, len(timed) + len(firsts))
        widening = self._limit is None and len(timed) >= usual and self._disagree(times_us)
        room = (MOST_CANDIDATES if widening else usual) - len(timed)
        size = min(room, max(BATCH, len(firsts)))
        if size <= 0:
            return []
        batch = (firsts + self._promising_of_users(times_us, min(timed, default=0)))[:size]
        least = WORTH_WIDENING if widening else WORTH_MEASURING if len(timed) >= BATCH else 0
        batch += self._most_hopeful(times_us, batch, size - len(batch), least)
        if all(config in batch for config in _untried(self._modelled, times_us)):
            batch += [c for c in _untried(self._configs, times_us) if c not in batch]
        return batch[:size]

    @functools.cached_property
    def _doubt(self) -> Doubt:
        return Doubt(self._modelled[:SHORTLIST], self._problem, self._chip)

    def _known(self, times_us: Times) -> dict[int, float]:
        """The shortlist's times, by place in the ranking."""
        times = (times_us.get(config.name) for config in self._modelled[:SHORTLIST])
        # Events can read 0, which has no logarithm.
        return {place: max(time, 1e-3) for place, time in enumerate(times) if time is not None}

    def _disagree(self, times_us: Times) -> bool:
        known = self._known(times_us)
        if not known:
            return False
        ratios = [time / self._doubt.predicted_us[place] for place, time in known.items()]
        upset = known[min(known)] > UPSET * min(known.values())
        return bool(upset or max(ratios) > MISJUDGED * min(ratios))

    def _promising_of_users(self, times_us: Times, best_us: float) -> list[KernelConfig]:
        def is_close(config: KernelConfig) -> bool:
            time_us = times_us.get(config.name)
            return time_us is not None and time_us <= CLOSE * best_us

        close = (queue for queue in self._queues if any(map(is_close, queue)))
        return [config for queue in close for config in _untried(queue, times_us)[:1]]

    def _most_hopeful(
        self, times_us: Times, batch: list[KernelConfig], count: int, least: float
    ) -> list[KernelConfig]:
        """Those of the built-in configs that are likeliest to beat the others, and by most."""
        shortlist, known = self._modelled[:SHORTLIST], self._known(times_us)
        pending = [place for place, config in enumerate(shortlist) if config in batch]
        if count == 0 or not (known or pending):
            return []
        left = [
            place
            for place, config in enumerate(shortlist)
            if config.name not in times_us and place not in pending
        ]
        picks = self._doubt.most_hopeful(known, pending, left, count, least)
        return [shortlist[place] for place in picks]


def _untried(configs: Sequence[KernelConfig], times_us: Times) -> list[KernelConfig]:
    return [config for config in configs if config.name not in times_us]
