import pytest

from torch_npu_inductor.tuning.measurements import (
    ChoiceFields,
    Measurements,
    Policy,
    select,
    with_unasked,
)

CHOICES = {
    "vendor, then relu": ChoiceFields("aten", unfused=True),
    "ours, then relu": ChoiceFields("catlass", unfused=True),
    "wrong": ChoiceFields("catlass"),
    "fused": ChoiceFields("catlass"),
    "fused, tied": ChoiceFields("catlass"),
}
TIMES = {"vendor, then relu": 5.0, "ours, then relu": 6.0, "fused": 7.01, "fused, tied": 7.0}


@pytest.mark.parametrize(
    "backends, must_fuse, winner",
    [
        ({"aten", "catlass"}, False, "vendor, then relu"),
        ({"catlass"}, False, "ours, then relu"),
        ({"aten", "catlass"}, True, "fused"),
        ({"aten"}, True, None),
        ({"triton"}, False, None),
    ],
)
def test_the_best_that_a_policy_allows_wins_and_never_one_that_was_rejected(
    backends, must_fuse, winner
):
    found = Measurements("vendor, then relu", TIMES, {"wrong": "it is"}, CHOICES)
    assert select(found, Policy(frozenset(backends), must_fuse)) == winner


def test_a_race_without_one_backend_keeps_what_that_backend_had_won():
    kinds = {"ours": ChoiceFields("catlass"), "aten": ChoiceFields("aten")}
    old = Measurements("ours", {"ours": 4.0, "aten": 6.0}, {}, kinds, ("aten", "catlass"))
    kinds = {"sum": ChoiceFields("triton"), "aten": ChoiceFields("aten")}
    new = Measurements("sum", {"sum": 5.0, "aten": 6.1}, {}, kinds, ("aten", "triton"))
    both = with_unasked(new, old)
    assert (both.kernel, both.offered) == ("ours", ("aten", "catlass", "triton"))
    assert both.times_us == {"ours": 4.0, "sum": 5.0, "aten": 6.1}
    assert select(both, Policy(frozenset(["aten", "triton"]))) == "sum"
