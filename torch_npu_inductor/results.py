"""What tuning found, and this process's list of it."""

import dataclasses
import threading
from dataclasses import dataclass
from typing import Any, Literal

Backend = Literal["catlass", "aten", "triton", "ascendc"]
Source = Literal["measured", "cached", "predicted", "untuned"]


@dataclass(frozen=True)
class Candidate:
    """One way to compute a matmul. `rejected` says why it was not allowed to win.

    One that is `unfused` leaves the epilogue to a second kernel, and its time is that of both.
    """

    kernel: str
    backend: Backend
    time_us: float | None = None
    launches: int = 0
    rejected: str | None = None
    predicted_us: float | None = None
    unfused: bool = False


@dataclass(frozen=True)
class TuningResult:
    """One compiled matmul. If `simulated`, its times come from the simulator, not from a card.

    `time_us` is None where nothing was measured. `reason` says why ATen runs it, if it does.
    For a dynamic m, `ranges` has the result at each m that was tuned, which serves all m from the
    one before it; the other fields are those at the hinted m.

    Matmuls that one kernel computes together have one result: `weights` has the columns of each,
    and `n` is their sum.

    For a kernel from `autotune`, `backend` is "ascendc", `arguments` has the shapes and the key,
    m, n and k are 0, and `reason` says why it runs untuned.
    """

    op: str
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    backend: Backend
    kernel: str
    simulated: bool
    time_us: float | None = None
    epilogue: tuple[str, ...] = ()
    source: Source = "measured"
    reason: str | None = None
    candidates: tuple[Candidate, ...] = ()
    ranges: tuple["TuningResult", ...] = ()
    weights: tuple[int, ...] = ()
    arguments: str = ""

    @property
    def aten_time_us(self) -> float | None:
        """The time of the vendor's operator, measured beside the winner."""
        return next((c.time_us for c in self.candidates if c.backend == "aten"), None)

    @property
    def fused(self) -> str:
        """All that its kernel does beyond one matmul, such as `2 weights silu mul`."""
        return " ".join([f"{len(self.weights)} weights"] * bool(self.weights) + [*self.epilogue])

    def as_cached(self) -> "TuningResult":
        ranges = tuple(result.as_cached() for result in self.ranges)
        source = "cached" if self.source == "measured" else self.source
        return dataclasses.replace(self, source=source, ranges=ranges)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "TuningResult":
        nested = {
            "epilogue": tuple(fields["epilogue"]),
            "weights": tuple(fields.get("weights", ())),
            "candidates": tuple(Candidate(**candidate) for candidate in fields["candidates"]),
            "ranges": tuple(map(cls.from_dict, fields["ranges"])),
        }
        added = "profile", "before_us"  # By `tune` and `refresh`.
        own = {name: value for name, value in fields.items() if name not in added}
        return cls(**{**own, **nested})


_compiled: list[TuningResult] = []
_lock = threading.Lock()


def record(result: TuningResult) -> int:
    """Adds `result` to the report and returns its place there."""
    with _lock:
        _compiled.append(result)
        return len(_compiled) - 1


def amend(place: int, result: TuningResult) -> None:
    _compiled[place] = result


def report() -> list[TuningResult]:
    """One entry for each problem that this process has compiled or tuned for `npu`, in order."""
    return list(_compiled)
