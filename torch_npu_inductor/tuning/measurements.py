"""What was measured for a problem, and who wins by it. Stores hold the first, never the second."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from torch_npu_inductor.results import Backend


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


def select(measurements: Measurements, policy: Policy) -> str | None:
    """The best choice that `policy` allows, if there is one."""
    choices = measurements.choices
    ranked = (measurements.kernel, *(name for name in choices if name in measurements.times_us))
    return next((name for name in ranked if name in choices and policy.allows(choices[name])), None)
