"""`npu-inductor tune`: benchmark runs, and tuning offline, without a model."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torch_npu_inductor.cli import options, result_files, tables, tuning_run
from torch_npu_inductor.cli.ranks import Ranks
from torch_npu_inductor.cli.shapes import Listed, read_listing
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.store.coverage import Coverage
from torch_npu_inductor.tuning.store.tuning_file import TuningFile, open_tuning_file

if TYPE_CHECKING:
    from torch_npu_inductor.device import DeviceManager

_SHAPES_HELP = (
    "MxNxK, a profiler's kernel_details.csv or op_summary_*.csv, a tuning file, or a CSV file "
    "with the columns m, n, k and optionally op, batch, dtype and layout."
)
_OUTPUT_HELP = "Add the winners to this tuning file. Shapes already in it are not tuned again."


def tune(
    shapes: Annotated[str, typer.Argument(help=_SHAPES_HELP, show_default=False)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    dtype: tuning_run.DTypeName = "float16",
    layout: tuning_run.Layout = "",
    b_format: tuning_run.BFormat = "ND",
    group_list: tuning_run.GroupList = "ends",
    chip: options.ChipName = None,
    candidates: tuning_run.Candidates = None,
    time_budget: Annotated[
        float | None, typer.Option(help="Seconds after which a shape's search stops widening.")
    ] = None,
    exhaustive: tuning_run.Exhaustive = False,
    timing_only: tuning_run.TimingOnly = False,
    template: tuning_run.TemplateFolders = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the results as CSV.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Also draw them: .png, .svg, .pdf.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure CATLASS kernels beside ATen for each shape, and show the winners."""
    options.choose_chip(chip)
    listing = read_listing(shapes, dtype, layout=layout, b_format=b_format, group_list=group_list)
    settings = Settings(candidates, time_budget, exhaustive, tuning_file=output)
    tuning_run.prepare(settings, timing_only, template)
    result_files.check_places(csv, picture, taken=[Path(shapes), output])
    file = open_tuning_file(settings.tuning_file) if settings.tuning_file else None
    if file:
        file.require_writable()
    try:
        manager = options.open_device(chip)
        listed = listing.problems()
        results = _tune_all(listed, settings, file, manager, timing_only, listing.covers)
    except KeyboardInterrupt:
        resume = "" if timing_only else " Finished shapes are kept: run it again to go on."
        print(f"Interrupted.{resume}", file=sys.stderr)
        raise typer.Exit(130) from None
    if results is None:
        return
    if as_json:
        print(json.dumps(result_files.as_dicts(listed, results), indent=2))
    else:
        tables.print_results(results, listed.profiled)
    if csv:
        result_files.write_csv(csv, listed, results)
    if picture:
        result_files.draw(picture, results)


def _tune_all(
    listed: Listed,
    settings: Settings,
    file: TuningFile | None,
    manager: "DeviceManager",
    timing_only: bool,
    covers: Coverage,
) -> list[TuningResult] | None:
    """The results in order, on the first rank. The other ranks get None."""
    problems = listed.problems
    with Ranks.of_this_process() as ranks:
        if ranks.index == 0:
            tuning_run.print_notes(listed)
        manager = ranks.own_device(manager)
        ranks.pool_entries(file)  # After a failed run, each host may hold other finished work.
        share = ranks.share(problems, in_order=bool(listed.profiled))
        title = f"Tuning on {'a simulated ' * manager.simulated}{manager.name}{ranks.label}"
        found = {}
        with (
            tuning_run.tuning(settings, manager, timing_only) as tune_one,
            tables.progress(title, len(share), animated=ranks.is_first_on_its_host) as advance,
        ):
            for problem in share:
                found[problem] = tune_one(problem)
                advance()
        if file and file.covers & covers != file.covers:
            file.merge((), covers)
        ranks.pool_entries(file)
        if file:
            file.flush()
        found = {
            problem: result for part in ranks.gather(found) for problem, result in part.items()
        }
        return [found[problem] for problem in problems] if ranks.index == 0 else None
