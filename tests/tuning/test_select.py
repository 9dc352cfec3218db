import pytest

from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements, Policy, select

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
