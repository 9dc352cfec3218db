"""Finds the fastest of several candidates in as few samples as the noise allows."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Generic, TypeVar

from torch_npu_inductor.tuning.measurements import TIE

AnyChoice = TypeVar("AnyChoice", bound=Hashable)

FEWEST_ROUNDS = 3
MOST_ROUNDS = 150
MOST_SAMPLED_US = 1e6
LONE_PRECISION = 0.03  # How well a time must be known when there is nothing to compare it with.
HOPELESS = math.log(2)
STANDARD_ERRORS = 3.3
_SHORTEST_US = 1e-3  # Events can read 0, which has no logarithm.


@dataclass(frozen=True)
class RaceResult(Generic[AnyChoice]):
    """The winner, if any choice finished, and each finisher's median time."""

    winner: AnyChoice | None
    times_us: dict[AnyChoice, float]


def race(
    choices: Sequence[AnyChoice],
    sample: Callable[[AnyChoice], float | None],
    unranked: Collection[AnyChoice] = (),
) -> RaceResult[AnyChoice]:
    """Samples `choices` in turn, round after round, dropping each once it has clearly lost.

    `sample` returns microseconds, or None if the choice failed. Of those that cannot be told
    apart, the earliest wins, so that noise does not decide. `unranked` choices are only timed.
    """
    samples: dict[AnyChoice, list[float]] = {choice: [] for choice in choices}
    dropped: set[AnyChoice] = set()
    for round_number in range(1, MOST_ROUNDS + 1):
        # Alternating the direction cancels a steady drift of the clock.
        for choice in list(samples)[:: 1 if round_number % 2 else -1]:
            if choice in dropped:
                continue
            if (time_us := sample(choice)) is not None:
                samples[choice].append(time_us)
            else:
                del samples[choice]
                dropped.clear()  # They may have lost to this one.

        logs = {choice: _logs(times) for choice, times in samples.items()}
        ranked = {r: logs[r] for r in samples if r not in unranked}
        if round_number >= FEWEST_ROUNDS:
            dropped.update(unranked)
        field = {choice: times for choice, times in ranked.items() if choice not in dropped}
        if round_number == 1:
            continue
        noise = _noise(logs.values()) if round_number >= FEWEST_ROUNDS else math.inf
        dropped.update(_losers(field, noise))
        left = [len(times) for choice, times in field.items() if choice not in dropped]
        if round_number >= FEWEST_ROUNDS and (
            _is_settled(left, noise) or sum(map(sum, samples.values())) > MOST_SAMPLED_US
        ):
            break

    winner = next((r for r in samples if r not in dropped and r not in unranked), None)
    return RaceResult(winner, {choice: median(times) for choice, times in samples.items()})


def _logs(times_us: Sequence[float]) -> list[float]:
    return [math.log(max(time_us, _SHORTEST_US)) for time_us in times_us]


def _noise(all_logs: Collection[Sequence[float]]) -> float:
    """The relative standard deviation of one sample, pooled over choices and deaf to outliers."""
    steps = [abs(b - a) for logs in all_logs for a, b in itertools.pairwise(logs)]
    if not steps:
        return 0.0
    # Two normal samples differ by 0.954 deviations at the median. Few steps can agree by luck.
    return median(steps) / 0.954 * (1 + 16 / len(steps))


def _error(noise: float, *counts: int) -> float:
    """How far chance can move a median of that many samples, or a difference of such medians."""
    return STANDARD_ERRORS * 1.253 * noise * math.sqrt(sum(1 / count for count in counts))


def _losers(field: Mapping[AnyChoice, Sequence[float]], noise: float) -> list[AnyChoice]:
    if not field:
        return []
    leader = min(field.values(), key=median)
    lead = median(leader)

    def has_lost(logs: Sequence[float]) -> bool:
        # A disturbance only ever slows a sample down, so the fastest one must be behind too.
        handicap = min(logs) - lead
        margin = TIE + _error(noise, len(logs), len(leader))
        if len(logs) < 2 * FEWEST_ROUNDS and handicap <= 0:
            return False
        return handicap > HOPELESS or median(logs) - lead > margin

    return [choice for choice, logs in field.items() if has_lost(logs)]


def _is_settled(counts: Sequence[int], noise: float) -> bool:
    if len(counts) > 1:
        return _error(noise, min(counts), min(counts)) <= TIE
    return not counts or _error(noise, counts[0]) <= LONE_PRECISION * STANDARD_ERRORS
