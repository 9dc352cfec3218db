"""A kernel's simulated timeline, summed up by pipe."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch_npu_inductor.simulator.ascendc import KernelRun
    from torch_npu_inductor.simulator.clock.timeline import Span

# Below this share of the time, a pipe is not what holds the kernel back.
_SATURATED = 0.7


class Pipe(NamedTuple):
    work: str
    colour: str


# In the order in which data passes through them.
PIPES = {
    "cube MTE2": Pipe("global memory to L1", "#0072b2"),
    "cube MTE1": Pipe("L1 to L0", "#56b4e9"),
    "cube M": Pipe("matrix products", "#d55e00"),
    "cube FIX": Pipe("L0C to global memory", "#009e73"),
    "cube MTE3": Pipe("L1 to global memory", "#666666"),
    "cube S": Pipe("scalar work", "#999999"),
    "vector MTE2": Pipe("global memory to UB", "#332288"),
    "vector V": Pipe("vector arithmetic", "#e69f00"),
    "vector MTE3": Pipe("UB to global memory", "#cc79a7"),
    "vector S": Pipe("scalar work", "#bbbbbb"),
}


@dataclass(frozen=True)
class Load:
    """The share of the kernel's time that a pipe is busy, over the cores that use it."""

    pipe: str
    cores: int
    mean_busy: float
    most_busy: float
    busiest_core: str


class Profile:
    """The launches of one call, end to end. `lanes` has the spans of each core and pipe."""

    def __init__(self, runs: "Sequence[KernelRun]") -> None:
        self.duration_ns = 0.0
        lanes: dict[tuple[str, str], list[Span]] = defaultdict(list)
        busy_ns: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for run in runs:
            assert run.timeline is not None
            start = self.duration_ns
            for span in run.timeline.spans:
                moved = span._replace(start_ns=start + span.start_ns, end_ns=start + span.end_ns)
                lanes[span.core, _pipe(span.core, span.pipe)].append(moved)
            for (core, pipe), share in run.timeline.busy().items():
                busy_ns[_pipe(core, pipe)][core] += share * run.timeline.duration_ns
            self.duration_ns += run.duration_ns
        self.lanes = dict(sorted(lanes.items(), key=lambda lane: _lane_order(*lane[0])))
        self.loads = [self._load(pipe, busy_ns[pipe]) for pipe in PIPES if pipe in busy_ns]

    @property
    def bottleneck(self) -> Load:
        return max(self.loads, key=lambda load: load.most_busy)

    @property
    def verdict(self) -> str:
        top = self.bottleneck
        text = f"Bottleneck: {top.pipe} ({PIPES[top.pipe].work}), {top.most_busy:.0%} busy."
        if top.most_busy >= _SATURATED:
            return text
        return f"{text} The rest goes to the launch and to pipes waiting for each other."

    def _load(self, pipe: str, busy_ns: dict[str, float]) -> Load:
        shares = {core: busy / self.duration_ns for core, busy in busy_ns.items()}
        busiest = max(shares, key=shares.__getitem__)
        return Load(pipe, len(shares), fmean(shares.values()), shares[busiest], busiest)


def _pipe(core: str, pipe: str) -> str:
    return f"{core.split()[0]} {pipe}"


def _lane_order(core: str, pipe: str) -> tuple[str, int, int]:
    kind, number = core.split()
    return kind, int(number), list(PIPES).index(pipe)
