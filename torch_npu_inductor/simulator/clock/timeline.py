"""When each pipe of each core was busy during one kernel, in simulated time."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Span(NamedTuple):
    """One instruction. Times count from the launch, and `source` is the kernel author's line."""

    core: str
    pipe: str
    instruction: str
    start_ns: float
    end_ns: float
    source: SourceLine


@dataclass(frozen=True)
class Timeline:
    """The spans of one pipe never overlap. Flags and barriers take no time, so they have none."""

    duration_ns: float
    spans: list[Span]

    def busy(self) -> dict[tuple[str, str], float]:
        """The share of the kernel's duration that each core and pipe worked, if it did."""
        shares: dict[tuple[str, str], float] = defaultdict(float)
        for span in self.spans:
            shares[span.core, span.pipe] += (span.end_ns - span.start_ns) / self.duration_ns
        return dict(shares)
