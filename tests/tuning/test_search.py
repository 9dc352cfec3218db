"""The search, on made-up times. Nothing here is compiled."""

import dataclasses
import functools
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stub_templates import Listed, Named, unregister_all

import catlass_templates
from catlass_templates import Problem, candidates, chip_named
from catlass_templates.cost.model import rates_of, times_us
from catlass_templates.cost.work import count
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.tiling import Tiling
from torch_npu_inductor.tuning.search import Search

A2 = chip_named("Ascend910B1")
LAYER = Problem.dense(384, 768, 3072, layout="NT")
FUSED = dataclasses.replace(LAYER, epilogue=Node("gelu", (PRODUCT,)))


@pytest.fixture(autouse=True)
def no_template_stays_registered():
    yield
    unregister_all()


def run(measure, limit=None, problem=LAYER, configs=None):
    search = Search(problem, A2, configs or candidates(problem, A2).fitting, limit)
    times = {}
    while batch := search.next_batch(times):
        names = [config.name for config in batch]
        assert len({*names, *times}) == len(names) + len(times), "a config was asked for twice"
        times |= {config.name: measure(config) for config in batch}
    return times


def as_predicted(config):
    return config.predicted_us(LAYER, A2) or 1e6


def scattered(config, seed=0):
    return as_predicted(config) * random.Random(f"{config.name} {seed}").uniform(0.5, 1.5)


@pytest.mark.parametrize("problem", [LAYER, FUSED])
@pytest.mark.parametrize("slowdown", [1, 3])
def test_times_that_agree_with_the_ranking_end_it_at_six(problem, slowdown):
    times = run(lambda config: slowdown * config.predicted_us(problem, A2), problem=problem)
    assert 3 <= len(times) <= 6
    assert next(iter(times)) == candidates(problem, A2).fitting[0].name


def test_times_that_disagree_widen_it_to_twelve():
    counts = [len(run(functools.partial(scattered, seed=seed))) for seed in range(9)]
    assert max(counts) == statistics.median(counts) == 12, counts


def test_it_asks_for_the_same_configs_every_time():
    assert list(run(scattered)) == list(run(scattered))


def test_near_copies_of_the_favourite_do_not_crowd_out_the_rest():
    decode = Problem.dense(16, 4096, 4096, layout="NT")
    first, *others = candidates(decode, A2).fitting
    copies = [dataclasses.replace(first, group=first.group + more) for more in range(6)]
    times = run(lambda config: config.predicted_us(decode, A2), 6, decode, copies + others)
    assert len(times.keys() - {copy.name for copy in copies}) >= 3


@pytest.mark.parametrize("staggering", [False, True])
def test_it_finds_the_best_of_a_chip_that_is_not_as_the_model_thinks(staggering):
    configs, rates = candidates(LAYER, A2).fitting, rates_of(A2)
    if not staggering:
        plain = dict.fromkeys(dataclasses.replace(config, stagger=False) for config in configs)
        configs = sorted(plain, key=as_predicted)
    actual = rates._replace(l2=rates.l2 / 6)
    truth = dict(zip(configs, times_us(count(configs, LAYER, A2), A2, actual), strict=True))
    best = min(truth.values())
    assert truth[configs[0]] > 1.15 * best
    assert min(run(truth.get, configs=configs).values()) < 1.01 * best


@settings(max_examples=20)
@given(st.integers(1, 20), st.integers(0, 99), st.sampled_from([0, 0.5, 0.9]))
def test_a_limit_holds_whatever_is_measured_or_rejected(limit, seed, rejected_share):
    def measure(config):
        rejected = random.Random(f"{seed} {config.name}").random() < rejected_share
        return None if rejected else scattered(config, seed)

    timed = [time for time in run(measure, limit).values() if time is not None]
    assert 1 <= len(timed) <= limit


@pytest.mark.parametrize("limit", [None, 1])
def test_rejections_do_not_end_it_while_others_remain(limit):
    configs = candidates(LAYER, A2).fitting
    times = run(lambda config: 5.0 if config == configs[-1] else None, limit)
    assert times[configs[-1].name] == 5.0
    assert len(run(lambda config: None, limit)) == len(configs)


def test_a_time_of_zero_is_taken():
    assert set(run(lambda config: 0.0).values()) == {0.0}


def test_each_users_first_fitting_config_is_measured_if_the_limit_allows():
    firsts = {f"first{index}" for index in range(7)}
    for first in sorted(firsts):
        refusal = "too big" if first == "first0" else None
        catlass_templates.register(Listed(first, Named(first, refusal), Named(first + "b")))
    firsts ^= {"first0", "first0b"}
    assert firsts < run(as_predicted).keys()
    assert len(firsts & run(as_predicted, limit=4).keys()) == 3


@pytest.mark.parametrize("first_us, goes_on", [(1.0, True), (None, True), (1e6, False)])
def test_a_users_template_goes_on_unless_it_is_far_behind(first_us, goes_on):
    catlass_templates.register(Listed("mine", Named("first"), Named("second")))
    times = run(lambda config: first_us if config.name == "first" else as_predicted(config))
    assert ("second" in times) == goes_on


def test_configs_without_a_model_are_taken_in_their_order():
    configs = [Named(str(index)) for index in range(9)]
    assert not any(isinstance(config, Tiling) for config in configs)
    assert list(run(lambda config: 1.0, configs=configs)) == list("012345")
