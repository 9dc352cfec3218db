import itertools
import random
from collections import Counter

import pytest

from torch_npu_inductor.tuning.measure.race import FEWEST_ROUNDS, race


class Track:
    """Samples with known true times, seeded jitter and some tenfold outliers."""

    def __init__(self, times, jitter=0.0, slow_share=0.0, seed=0):
        self.times, self.jitter, self.slow_share = times, jitter, slow_share
        self.random = random.Random(seed)
        self.calls = []

    def __call__(self, runner):
        self.calls.append(runner)
        slow = 10 if self.random.random() < self.slow_share else 1
        return self.times[runner] * self.random.gauss(1, self.jitter) * slow


def test_without_noise_the_fastest_wins_in_the_fewest_rounds():
    track = Track({"a": 11.0, "b": 10.0, "c": 10.2})
    result = race("abc", track)
    assert result.winner == "b"
    assert result.times_us == track.times
    assert Counter(track.calls) == dict.fromkeys("abc", FEWEST_ROUNDS)


def test_runners_are_interleaved():
    track = Track({"a": 11.0, "b": 10.0, "c": 10.2})
    race("abc", track)
    assert "".join(track.calls) == "abccbaabc"


def test_a_hopeless_runner_is_dropped_early():
    track = Track({"a": 50.0, "b": 10.0})
    assert race("ab", track).winner == "b"
    assert track.calls.count("a") == 2


def test_clear_losers_stop_while_a_close_race_goes_on():
    track = Track({"a": 10.0, "b": 10.3, "c": 15.0}, jitter=0.03)
    assert race("abc", track).winner == "a"
    assert track.calls.count("c") * 4 < track.calls.count("b")


@pytest.mark.parametrize("times", [(0.0, 0.0), (0.0, 5.0)])
def test_a_time_of_zero_divides_nothing(times):
    result = race([0, 1], Track(times))
    assert (result.winner, result.times_us[0]) == (0, 0.0)


@pytest.mark.parametrize("jitter", [0.0, 0.002, 0.05])
def test_times_within_noise_have_the_same_winner_on_every_run(jitter):
    winners = {race([0, 1], Track([10.01, 10.0], jitter, seed=seed)).winner for seed in range(40)}
    assert winners == {0}


def test_noise_and_outliers_seldom_change_the_pick():
    right = 0
    for seed in range(200):
        times = [10 * (1 + 0.06 * place) for place in range(6)]
        random.Random(seed).shuffle(times)
        right += times[race(range(6), Track(times, 0.05, 0.02, seed)).winner] == 10
    assert right >= 198


def test_the_time_is_a_median():
    samples = itertools.chain([100.0], itertools.repeat(10.0))
    assert race(["only"], lambda _: next(samples)).times_us == {"only": 10.0}


def test_a_runner_that_lost_to_one_that_then_fails_can_still_win():
    fast = iter([1.0, 1.0, None])
    result = race(["slow", "fast"], lambda runner: 9.0 if runner == "slow" else next(fast))
    assert (result.winner, result.times_us) == ("slow", {"slow": 9.0})


def test_no_one_wins_when_all_fail():
    assert race("ab", lambda _: None).winner is None


def test_an_unranked_runner_is_timed_but_neither_wins_nor_eliminates():
    result = race("abc", Track({"a": 1.0, "b": 12.0, "c": 10.0}), unranked="a")
    assert (result.winner, result.times_us["a"]) == ("c", 1.0)
