"""What `compare` found, and its table."""

import os
from dataclasses import dataclass

from torch_npu_inductor.comparison.kernel_time import (
    BASELINE,
    NAME_WIDTH,
    TUNED,
    KernelTime,
    shortened,
)

_KERNELS_SHOWN = 3  # Of each run.
_UNTUNED_SHOWN = 5


@dataclass(frozen=True)
class UntunedMatmul:
    """A matmul that the vendor's operator ran with no tuning. `reason` is the report's, if any."""

    op: str
    m: int
    n: int
    k: int
    calls: float
    time_us: float
    reason: str | None = None


@dataclass(frozen=True)
class Comparison:
    """One step without this package and with it. Each list has the costliest first."""

    simulated: bool
    kernels: tuple[KernelTime, ...]
    baseline_kernels: tuple[KernelTime, ...]
    untuned: tuple[UntunedMatmul, ...]
    gaps_us: float = 0
    """The time between a step's first kernel and its last in which none ran."""
    baseline_gaps_us: float = 0
    peak_bytes: int = 0
    """The most that tensors held at once, the model's own included."""
    baseline_peak_bytes: int = 0

    @property
    def baseline_us(self) -> float:
        """The kernels' durations together, without the gaps between them."""
        return sum(kernel.time_us for kernel in self.baseline_kernels)

    @property
    def tuned_us(self) -> float:
        return sum(kernel.time_us for kernel in self.kernels)

    @property
    def baseline_launches(self) -> float:
        return sum(kernel.calls for kernel in self.baseline_kernels)

    @property
    def launches(self) -> float:
        return sum(kernel.calls for kernel in self.kernels)

    @property
    def unit(self) -> str:
        return "simulated µs" if self.simulated else "µs"

    @property
    def verdict(self) -> str:
        change = self.tuned_us / self.baseline_us - 1
        times = f"{self.tuned_us:,.1f} {self.unit} against {self.baseline_us:,.1f}"
        if abs(change) < 0.0005:
            return f"The step takes the same device time: {times}."
        direction = "more" if change > 0 else "less"
        return f"The step takes {abs(change):.1%} {direction} device time: {times}."

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Writes a picture of the two steps side by side, in the format of the path's suffix."""
        from torch_npu_inductor.comparison.picture import draw

        draw(path, self.verdict, self.unit, {BASELINE: self.baseline_kernels, TUNED: self.kernels})

    def __str__(self) -> str:
        runs = self.baseline_kernels, self.kernels
        shown = dict.fromkeys(kernel.name for run in runs for kernel in run[:_KERNELS_SHOWN])
        rows = {name: {name} for name in shown}
        every = {kernel.name for run in runs for kernel in run}
        if others := every - shown.keys():
            rows[f"{len(others)} more"] = others
        rows["all kernels"] = every
        totals = {
            "gaps between them": (self.baseline_gaps_us, self.gaps_us),
            "peak memory, MiB": (self.baseline_peak_bytes / 2**20, self.peak_bytes / 2**20),
        }
        width = min(max(map(len, [*rows, *totals])), NAME_WIDTH)
        lines = [
            f"{'':{width}}{BASELINE:>22}{TUNED:>22}",
            f"{'kernel':{width}}" + f"{'calls':>8}{self.unit:>14}" * 2,
        ]
        for label, names in rows.items():
            cells = (_cells([kernel for kernel in run if kernel.name in names]) for run in runs)
            lines.append(f"{shortened(label):{width}}{''.join(cells)}".rstrip())
        lines += [f"{label:{width}}{a:22,.1f}{b:22,.1f}" for label, (a, b) in totals.items()]
        return "\n".join([*lines, *self._untuned_lines(), self.verdict])

    def _untuned_lines(self) -> list[str]:
        if not self.untuned:
            return []
        calls, time_us = (sum(getattr(x, name) for x in self.untuned) for name in _SUMMED)
        lines = [f"Matmuls that were never tuned: {calls:g} a step, in {time_us:,.1f} {self.unit}"]
        for x in self.untuned[:_UNTUNED_SHOWN]:
            why = x.reason or "outside any compiled graph"
            lines.append(f"  {x.calls:g} × {x.op}, m={x.m} n={x.n} k={x.k}: {why}")
        if hidden := self.untuned[_UNTUNED_SHOWN:]:
            lines.append(f"  and {len(hidden)} more in `untuned`")
        return lines


_SUMMED = "calls", "time_us"


def _cells(kernels: list[KernelTime]) -> str:
    calls, time_us = (sum(getattr(kernel, name) for kernel in kernels) for name in _SUMMED)
    return f"{calls:8g}{time_us:14,.1f}" if kernels else " " * 22
