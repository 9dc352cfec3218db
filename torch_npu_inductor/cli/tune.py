"""`npu-inductor tune`: benchmark runs, and tuning offline, without a model."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from catlass_templates import Problem
from torch_npu_inductor.cli import options, result_files, tables, tuning_run
from torch_npu_inductor.cli.ranks import Ranks
from torch_npu_inductor.cli.shapes import read_problems
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.store.tuning_file import TuningFile, open_tuning_file

_SHAPES_HELP = (
    "MxNxK, a tuning file, or a CSV file with the columns m, n, k and optionally op, batch, dtype "
    "and layout (NN, NT, TN, TT; a linear layer is NT). Defaults: mm, float16, NN."
)
_OUTPUT_HELP = "Add the winners to this tuning file. Shapes already in it are not tuned again."


def tune(
    shapes: Annotated[str, typer.Argument(help=_SHAPES_HELP, show_default=False)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    dtype: tuning_run.DTypeName = "float16",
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
    problems = read_problems(shapes, dtype)
    settings = Settings(candidates, time_budget, exhaustive, tuning_file=output)
    tuning_run.prepare(settings, timing_only, template)
    result_files.check_places(csv, picture, taken=[Path(shapes), output])
    file = open_tuning_file(settings.tuning_file) if settings.tuning_file else None
    if file:
        file.require_writable()
    try:
        results = _tune_all(problems, settings, file, chip, timing_only)
    except KeyboardInterrupt:
        resume = "" if timing_only else " Finished shapes are kept: run it again to go on."
        print(f"Interrupted.{resume}", file=sys.stderr)
        raise typer.Exit(130) from None
    if results is None:
        return
    if as_json:
        print(json.dumps([result.to_dict() for result in results], indent=2))
    else:
        tables.print_results(results)
    if csv:
        result_files.write_csv(csv, problems, results)
    if picture:
        result_files.draw(picture, results)


def _tune_all(
    problems: Sequence[Problem],
    settings: Settings,
    file: TuningFile | None,
    chip: str | None,
    timing_only: bool,
) -> list[TuningResult] | None:
    """The results in order, on the first rank. The other ranks get None."""
    manager = options.open_device(chip)
    with Ranks.of_this_process() as ranks:
        manager = ranks.own_device(manager)
        ranks.pool_entries(file)  # After a failed run, each host may hold other finished work.
        share = ranks.share(problems)
        title = f"Tuning on {'a simulated ' * manager.simulated}{manager.name}{ranks.label}"
        found = {}
        with (
            tuning_run.tuning(settings, manager, timing_only) as tune_one,
            tables.progress(title, len(share), animated=ranks.count == 1) as advance,
        ):
            for problem in share:
                found[problem] = tune_one(problem)
                advance()
        ranks.pool_entries(file)
        found = {
            problem: result for part in ranks.gather(found) for problem, result in part.items()
        }
        return [found[problem] for problem in problems] if ranks.index == 0 else None
