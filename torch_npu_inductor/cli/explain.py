"""`npu-inductor explain`: why one problem got its kernel."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

import typer
from rich import box
from rich.table import Table

import catlass_templates
from catlass_templates import Chip
from catlass_templates.graph.fusion import Computation
from torch_npu_inductor.cli import options, tables, tuning_run
from torch_npu_inductor.cli.shapes import BadShapes, read_listing
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.settings import Settings

_LEFT_OUT_SHOWN = 8


@dataclass(frozen=True)
class Verdict:
    kernel: str
    predicted_us: float | None
    time_us: float | None
    verdict: str


def explain(
    shape: Annotated[str, typer.Argument(help="MxNxK, or a file with one shape.")],
    op: Annotated[str, typer.Option(help="An operator, such as addmm or bmm.")] = "",
    batch: int = 1,
    dtype: tuning_run.DTypeName = "float16",
    layout: tuning_run.Layout = "",
    b_format: tuning_run.BFormat = "ND",
    group_list: tuning_run.GroupList = "ends",
    chip: options.ChipName = None,
    candidates: tuning_run.Candidates = None,
    exhaustive: tuning_run.Exhaustive = False,
    timing_only: tuning_run.TimingOnly = False,
    template: tuning_run.TemplateFolders = None,
    show_all: Annotated[bool, typer.Option("--all", help="List all that were left out.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show each candidate's predicted and measured time, and why the others were left out."""
    defaults = {"layout": layout, "b_format": b_format, "group_list": group_list}
    listing = read_listing(shape, dtype, op=op, batch=str(batch), **defaults)
    settings = Settings(candidates, exhaustive=exhaustive)
    options.choose_chip(chip)
    tuning_run.prepare(settings, timing_only, template)
    manager = options.open_device(chip)
    listed = listing.problems()
    problem, *more = listed.problems
    if more:
        raise BadShapes(f"{shape} has {1 + len(more)} shapes. Name one, as MxNxK.")
    tuning_run.print_notes(listed)
    with tuning_run.tuning(settings, manager, timing_only) as tune, tables.progress("Measuring"):
        result = tune(problem)
    tried, left_out = _tried(result), _left_out(problem, manager.chip, result)
    if as_json:
        verdicts = {"candidates": tried, "left_out": left_out}
        lists = {name: [asdict(each) for each in group] for name, group in verdicts.items()}
        print(json.dumps({"result": result.to_dict(), **lists}, indent=2))
        return

    unit = "simulated µs" if result.simulated else "µs"
    heading = f"{result.op} {tables.shape_of(result)} in {result.dtype} on {manager.name}"
    table = Table("kernel", title=heading, box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("predicted\nµs", f"measured\n{unit}"):
        table.add_column(title, justify="right")
    table.add_column("verdict")
    shown = left_out if show_all else left_out[:_LEFT_OUT_SHOWN]
    for each in (*tried, *shown):
        times = map(tables.microseconds, (each.predicted_us, each.time_us))
        table.add_row(each.kernel, *times, each.verdict)
    console = tables.wide_console()
    console.print(table)
    if hidden := len(left_out) - len(shown):
        console.print(f"{hidden} more were left out; --all lists them.")


def _tried(result: TuningResult) -> list[Verdict]:
    verdicts = []
    for each in sorted(result.candidates, key=lambda c: (c.time_us is None, c.time_us)):
        if each.kernel == result.kernel:
            verdict = "the winner"
        elif each.rejected or not (each.time_us and result.time_us):
            verdict = f"rejected: {each.rejected}"
        elif (behind := each.time_us / result.time_us - 1) >= 0.005:
            verdict = f"{behind:.1%} slower"
        else:
            verdict = "tied, but later in the order"
        verdicts.append(Verdict(each.kernel, each.predicted_us, each.time_us, verdict))
    return verdicts


def _left_out(problem: Computation, chip: Chip, result: TuningResult) -> list[Verdict]:
    found = catlass_templates.candidates(problem, chip)
    tried = {candidate.kernel for candidate in result.candidates}
    verdicts = []
    for rank, config in enumerate(found.fitting, 1):
        if config.name not in tried:
            why = f"not measured: ranked {rank} of {len(found.fitting)}"
            verdicts.append(Verdict(config.name, config.predicted_us(problem, chip), None, why))
    return verdicts + [
        Verdict(name, None, None, f"does not fit: {why}") for name, why in found.refused
    ]
