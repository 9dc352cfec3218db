"""Writes a profile as a picture and as a Perfetto trace."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_npu_inductor.cli.authoring.trace_profile import PIPES, Profile
from torch_npu_inductor.files.outputs import check_outputs, write_output
from torch_npu_inductor.files.pictures import drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FINEST_GAP = 1 / 3000  # Of the picture's width; the spans on both sides are drawn as one.


def places(stem: Path, script: Path | None = None) -> tuple[Path, Path]:
    """The paths of the picture and of the trace, if both may be written."""
    name = str(stem).removesuffix(".png").removesuffix(".json")
    paths = Path(f"{name}.png"), Path(f"{name}.json")
    check_outputs(paths, [script])
    return paths


def write(profile: Profile, title: str, picture: Path, perfetto: Path) -> None:
    trace = {"traceEvents": list(_events(profile)), "otherData": {"title": title}}
    write_output(perfetto, json.dumps(trace).encode())
    with drawing(picture, (12, 7.5), dpi=110) as figure:
        _draw_timeline(figure, profile, title)


def _events(profile: Profile) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format, with a process for each core and a thread for each pipe."""
    cores = {core: i for i, core in enumerate(dict.fromkeys(core for core, _ in profile.lanes), 1)}
    for core, pid in cores.items():
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": pid,
            "args": {"name": f"{core} (simulated)"},
        }
    for tid, ((core, pipe), spans) in enumerate(profile.lanes.items(), len(cores) + 1):
        lane = {"pid": cores[core], "tid": tid}
        yield {"ph": "M", "name": "thread_name", **lane, "args": {"name": pipe.split()[1]}}
        for span in spans:
            # Whole nanoseconds, as Perfetto keeps them, so that rounding makes no slices overlap.
            start, end = round(span.start_ns), round(span.end_ns)
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            source = {"source": str(span.source)}
            yield {"ph": "X", "name": span.instruction, **lane, **times, "args": source}


def _draw_timeline(figure: "Figure", profile: Profile, title: str) -> None:
    figure.suptitle(f"{title}\n{profile.verdict}", fontsize=11)
    close_up, overview = figure.subplots(2, sharex=True, height_ratios=(1, 2.5))

    # The busiest core of each kind.
    ranked = sorted(profile.loads, key=lambda load: load.most_busy)
    shown = {load.pipe.split()[0]: load.busiest_core for load in ranked}.values()
    lanes = [lane for lane in profile.lanes if lane[0] in shown]
    _draw(close_up, profile, lanes, thickness=0.7)
    labels = [f"{pipe.split()[1]}: {PIPES[pipe].work}" for _, pipe in lanes]
    close_up.set_yticks(range(len(lanes)), labels)
    close_up.set_title(" and ".join(sorted(shown)), loc="left", fontsize=10)

    lanes = list(profile.lanes)
    _draw(overview, profile, lanes, thickness=1)
    firsts = {core: row for row, (core, _) in reversed(list(enumerate(lanes)))}
    named = sorted(firsts, key=firsts.__getitem__)[:: 1 + len(firsts) // 25]
    overview.set_yticks([firsts[core] for core in named], named, fontsize=8)
    overview.set_title("all cores", loc="left", fontsize=10)
    overview.set(xlabel="simulated µs", xlim=(0, profile.duration_ns / 1e3))


def _draw(axes: "Axes", profile: Profile, lanes: list[tuple[str, str]], thickness: float) -> None:
    for row, lane in enumerate(lanes):
        bars: list[list[float]] = []
        for span in profile.lanes[lane]:
            if bars and span.start_ns - bars[-1][1] < _FINEST_GAP * profile.duration_ns:
                bars[-1][1] = max(bars[-1][1], span.end_ns)
            else:
                bars.append([span.start_ns, span.end_ns])
        ranges = [(start / 1e3, (end - start) / 1e3) for start, end in bars]
        colour = PIPES[lane[1]].colour
        axes.broken_barh(ranges, (row - thickness / 2, thickness), color=colour, linewidth=0)
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
