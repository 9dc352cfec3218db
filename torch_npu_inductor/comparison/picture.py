"""Draws the two steps of a comparison side by side."""

import os
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torch_npu_inductor.comparison.kernel_time import BASELINE, TUNED, KernelTime, shortened
from torch_npu_inductor.files.pictures import drawing

_COLOURS = {
    "vendor matmul": "#d55e00",
    "CATLASS": "#0072b2",
    "Triton": "#009e73",
    "other": "#999999",
}
_BARS = 12
Steps = dict[str, tuple[KernelTime, ...]]


def draw(path: str | os.PathLike[str], title: str, unit: str, steps: Steps) -> None:
    named = Path(path) if Path(path).suffix else Path(f"{os.fspath(path)}.png")
    with drawing(named, (12, 6.5), dpi=110) as figure:
        figure.suptitle(title)
        _draw_steps(figure, unit, steps)


def _draw_steps(figure: Figure, unit: str, steps: Steps) -> None:
    panels = figure.subplot_mosaic([["both", "both"], [BASELINE, TUNED]], height_ratios=(1, 5))
    panels[TUNED].sharex(panels[BASELINE])
    for name, kernels in steps.items():
        start = 0.0
        for kind, colour in _COLOURS.items():
            time_us = sum(kernel.time_us for kernel in kernels if kernel.kind == kind)
            panels["both"].barh(name, time_us, left=start, color=colour)
            start += time_us
        _draw_kernels(panels[name], kernels)
        panels[name].set_title(name, loc="left", fontsize=11)
    panels["both"].invert_yaxis()
    for axes in panels.values():
        axes.set_xlabel(f"{unit} in one step")
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _draw_kernels(axes: Axes, kernels: tuple[KernelTime, ...]) -> None:
    bars, rest = list(kernels[:_BARS]), kernels[_BARS:]
    if rest:
        calls, time_us = sum(x.calls for x in rest), sum(x.time_us for x in rest)
        bars.append(KernelTime(f"{len(rest)} more", calls, time_us))
    for row, kernel in enumerate(bars):
        axes.barh(row, kernel.time_us, 0.4, color=_COLOURS[kernel.kind])
        label = f" {shortened(kernel.name)}, {kernel.calls:g} ×"
        axes.text(0, row - 0.22, label, fontsize=8, va="bottom")
    axes.set(ylim=(_BARS + 0.5, -0.9), yticks=[])
