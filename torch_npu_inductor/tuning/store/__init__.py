"""Where measurements are kept: a tuning file, the disk cache, or with other ranks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from torch_npu_inductor.tuning.measurements import Measurements, with_unasked
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem

Platform = Mapping[str, str]
HARD_KEYS = ("chip", "device")
_CONDITIONS = ("l2", "cores")


@dataclass(frozen=True)
class Entry:
    """A problem that was measured on a platform, or only recorded."""

    problem: AnyProblem
    valid_for: Platform = field(default_factory=dict)
    measurements: Measurements | None = None

    def with_unasked(self, other: "Entry | None" = None) -> "Entry":
        """With what an entry in the same place knows of the backends that this one did not ask."""
        if not (other and other.measurements and self.measurements):
            return self
        if other.valid_for != self.valid_for:
            return self
        return replace(self, measurements=with_unasked(self.measurements, other.measurements))


class Store(Protocol):
    def get(self, problem: AnyProblem, platform: Platform) -> Entry | None: ...

    def put(self, entry: Entry) -> None: ...


class Differences(NamedTuple):
    """Each is worded as `chip A, not B`."""

    hard: list[str]
    """The entry must not be used."""
    conditions: list[str]
    """Its times were taken in another way."""
    soft: list[str]
    """Versions. Its winner is verified again."""


def differences(stored: Platform, wanted: Platform) -> Differences:
    """A condition that `stored` does not state matches any."""
    found = Differences([], [], [])
    for key in sorted(stored.keys() | wanted.keys()):
        if stored.get(key) != wanted.get(key) and (key in stored or key not in _CONDITIONS):
            kind = found.conditions if key in _CONDITIONS else found.soft
            text = f"{key} {stored.get(key)}, not {wanted.get(key)}"
            (found.hard if key in HARD_KEYS else kind).append(text)
    return found


def key_of(problem: AnyProblem, platform: Platform) -> str:
    """For stores in which everything must match."""
    return hashlib.sha256(repr((problem, sorted(platform.items()))).encode()).hexdigest()[:32]
