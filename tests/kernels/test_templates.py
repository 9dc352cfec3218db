"""Configs, candidates, the registry and its fingerprint. Nothing here is compiled."""

import dataclasses
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stub_templates import Listed, Named, unregister_all

import catlass_templates
from catlass_templates import (
    KernelSource,
    MatmulConfig,
    Problem,
    Strides,
    candidates,
    chip_named,
)
from catlass_templates.chips import CHIPS
from catlass_templates.errors import BadTemplate
from catlass_templates.problem import FLOAT_DTYPES
from catlass_templates.registry import BUILT_IN
from torch_npu_inductor.cli.authoring.new import new
from torch_npu_inductor.cli.authoring.workbench import load_template

A2 = chip_named("Ascend910B1")
SQUARE = Problem.dense(1024, 1024, 1024)
sizes = st.one_of(st.integers(1, 600), st.integers(1, 200_000))


@pytest.fixture(autouse=True)
def no_template_stays_registered():
    yield
    unregister_all()


@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from(["NN", "NT", "TN", "TT"]),
    st.sampled_from([("mm", 1), ("addmm", 1), ("bmm", 7), ("baddbmm", 70000)]),
    st.sampled_from(sorted(CHIPS)),
)
def test_every_offered_config_fits_and_few_binaries_serve_them(shape, dtype, layout, op, name):
    problem, chip = Problem.dense(*shape, dtype, layout, *op), CHIPS[name]
    offered = candidates(problem, chip)
    assert offered.fitting
    assert (offered.refused, offered.reason) == ([], None)
    assert len({config.source(problem, chip).text for config in offered.fitting}) <= 6


def test_a_deep_small_matmul_is_split_and_a_large_one_is_not():
    assert candidates(Problem.dense(64, 64, 65536), A2).fitting[0].splits > 1
    assert {config.splits for config in candidates(SQUARE, A2).fitting[:5]} == {1}


@pytest.mark.simulator
@pytest.mark.parametrize(
    "config, reason",
    [
        (MatmulConfig(256, 256, 128, 64), "262144 bytes of L0C; Ascend910B1 has 131072"),
        (MatmulConfig(128, 256, 512, 64), "786432 bytes of L1"),
        (MatmulConfig(256, 128, 128, 128), "bytes of L0A"),
        (MatmulConfig(128, 256, 128, 128), "bytes of L0B"),
        (MatmulConfig(100, 256, 128, 64), "multiples of 16"),
        (MatmulConfig(16, 16, 16, 16, stages=1), "stages must be from 2 to 4"),
        (MatmulConfig(16, 16, 16, 16, splits=17), "splits must be from 1 to 16"),
        (MatmulConfig(16, 16, 16, 16, group=0), "at least one tile"),
    ],
)
def test_a_config_says_why_it_does_not_fit(config, reason):
    assert reason in config.why_not(SQUARE, A2)


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"k": 0}, "k is 0"),
        ({"m": 0}, "the output is empty"),
        ({"a": Strides(0, 4096, 2)}, "a has no unit stride"),
        ({"b": Strides(0, 0, 0)}, "b has no unit stride"),
        ({"out": Strides(0, 1, 1024)}, "the output's rows are not contiguous"),
        ({"bias": Strides(0, 1, 1024)}, "the bias's rows are neither contiguous nor constant"),
    ],
)
def test_nothing_fits_and_one_sentence_says_why(change, reason):
    offered = candidates(dataclasses.replace(SQUARE, **change), A2)
    assert offered.fitting == []
    assert offered.reason == f"No CATLASS kernel applies: {reason}."


def test_each_registered_template_gets_its_first_fitting_config_near_the_front():
    catlass_templates.register(Listed("one", Named("no", "too big"), Named("a"), Named("b")))
    catlass_templates.register(Listed("two", Named("c")))
    offered = candidates(SQUARE, A2)
    assert [config.name for config in offered.fitting[1:3]] == ["a", "c"]
    assert offered.refused == [("no", "too big")]
    catlass_templates.unregister("one")
    assert [template.name for template in catlass_templates.templates()[len(BUILT_IN) :]] == ["two"]


def test_an_exclusive_template_has_no_rivals_where_it_fits():
    mine = Listed("mine", Named("a"))
    catlass_templates.register(mine)
    shared = catlass_templates.fingerprint()
    catlass_templates.register(mine, exclusive=True)
    assert candidates(SQUARE, A2).fitting == [Named("a")]
    assert catlass_templates.fingerprint() != shared
    catlass_templates.register(Listed("mine", Named("a", "too big")), exclusive=True)
    assert candidates(SQUARE, A2).fitting[0].name.startswith("catlass_")


def test_registering_a_name_again_replaces_the_template():
    for label in ("old", "new"):
        catlass_templates.register(Listed("mine", Named(label)))
    names = {config.name for config in candidates(SQUARE, A2).fitting}
    assert names & {"old", "new"} == {"new"}


def test_mistakes_in_a_template_are_named():
    with pytest.raises(BadTemplate, match="Pass an instance"):
        catlass_templates.register(Listed)
    with pytest.raises(BadTemplate, match="other than 'matmul'"):
        catlass_templates.register(Listed("matmul"))
    with pytest.raises(BadTemplate, match="not a registered template"):
        catlass_templates.unregister("matmul")
    with pytest.raises(BadTemplate, match="at most 16 integers"):
        KernelSource("kernel", "", parameters=(-1,))
    catlass_templates.register(Listed("twins", Named("same"), Named("same")))
    with pytest.raises(BadTemplate, match="Two configs are named 'same'"):
        candidates(SQUARE, A2)


def test_a_source_is_plain_data():
    source = KernelSource("kernel", 'a "b"\n', "mixed", [Path("/headers")], [1, True])
    assert eval(repr(source), {"KernelSource": KernelSource}) == source
    assert hash(pickle.loads(pickle.dumps(source))) == hash(source)


def test_the_fingerprint_follows_a_template_and_its_files(tmp_path):
    def registered():
        catlass_templates.register(load_template(tmp_path))
        return catlass_templates.fingerprint()

    new(tmp_path)
    seen = [catlass_templates.fingerprint(), registered()]
    assert registered() == seen[-1]
    (tmp_path / "deeper").mkdir()
    for name, comment in (("kernel.h", "//"), ("template.py", "#"), ("deeper/more.h", "//")):
        with (tmp_path / name).open("a") as file:
            print(comment, file=file)
        seen.append(registered())
    assert len(set(seen)) == 5
    catlass_templates.unregister(tmp_path.name)
    assert catlass_templates.fingerprint() == seen[0]
