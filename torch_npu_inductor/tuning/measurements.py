"""What was measured for a problem, and who wins by it. Stores hold the first, never the second."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from torch_npu_inductor.results import Backend

TIE = 0.005  # Closer than this, and the earlier choice wins.


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ChoiceFields(_Record, frozen=True):
    """What a choice is. A CATLASS kernel is made again from `template` and `config`."""

    backend: Backend
    template: str | None = None
    config: dict[str, Any] = {}
    binary: str | None = None
    """The key of the build that was verified."""
    unfused: bool = False
    """Whether the problem's epilogue runs in a kernel of its own."""


class Measurements(_Record, frozen=True):
    """Everything is by the choice's name.

    `kernel` is the fastest, whether or not it was allowed to win, and `choices` go from best to
    worst. `offered` has the backends that were asked for choices.
    """

    kernel: str
    times_us: dict[str, Annotated[float, msgspec.Meta(ge=0)]] = {}
    rejected: dict[str, str] = {}
    choices: dict[str, ChoiceFields] = {}
    offered: tuple[Backend, ...] = ("aten", "catlass", "triton")
    launches: dict[str, int] = {}


@dataclass(frozen=True)
class Policy:
    """Who may win."""

    backends: frozenset[Backend]
    must_fuse: bool = False

    def allows(self, choice: ChoiceFields) -> bool:
        return choice.backend in self.backends and not (self.must_fuse and choice.unfused)


def ranked(choices: Mapping[str, ChoiceFields], times_us: Mapping[str, float]) -> list[str]:
    """From best to worst, by their times alone. As in a race, ATen wins a tie."""

    def handicapped(name: str) -> tuple[float, str]:
        return times_us.get(name, math.inf) * (1 + TIE * (choices[name].backend != "aten")), name

    return sorted(choices, key=handicapped)


def with_unasked(new: Measurements, old: Measurements) -> Measurements:
    """`new`, and what `old` knows of the backends that were not asked this time."""
    unasked = set(old.offered) - set(new.offered)
    kept = {name: each for name, each in old.choices.items() if each.backend in unasked}
    times_us = {name: old.times_us[name] for name in kept if name in old.times_us}
    if not times_us:
        return new
    times_us, choices = times_us | new.times_us, kept | new.choices
    names = ranked(choices, times_us)
    return msgspec.structs.replace(
        new,
        kernel=next(name for name in names if name == new.kernel or name in kept),
        times_us=times_us,
        choices={name: choices[name] for name in names},
        offered=tuple(sorted({*new.offered, *unasked})),
    )


def select(measurements: Measurements, policy: Policy) -> str | None:
    """The best choice that `policy` allows, if there is one."""
    choices = measurements.choices
    names = (measurements.kernel, *(name for name in choices if name in measurements.times_us))
    return next((name for name in names if name in choices and policy.allows(choices[name])), None)


def best_kernel(measurements: Measurements) -> str | None:
    """The best of the templates' kernels for the whole problem, whether or not it won."""
    return select(measurements, Policy(frozenset(["catlass"]), must_fuse=True))
