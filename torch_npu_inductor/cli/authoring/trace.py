"""`npu-inductor trace`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from catlass_templates import Chip, KernelConfig, Problem, Template, templates
from catlass_templates.errors import BadTemplate
from catlass_templates.operands import why_not_operands
from torch_npu_inductor.cli.authoring import trace_files
from torch_npu_inductor.cli.authoring.scripts import ScriptRun, is_script
from torch_npu_inductor.cli.authoring.trace_profile import PIPES, Profile
from torch_npu_inductor.cli.authoring.workbench import (
    load_template,
    simulate_launch,
    simulated_chip,
)
from torch_npu_inductor.cli.options import AsJson, ChipName
from torch_npu_inductor.cli.shapes import problem_from_fields
from torch_npu_inductor.errors import BadSetting

if TYPE_CHECKING:
    from torch_npu_inductor.simulator.ascendc import KernelRun

_SHAPE = "1024x1024x1024"
_BAR = 30
_NAMES_SHOWN = 8
# Each instruction becomes a span in memory and in the files.
_MOST_MULTIPLY_ADDS = 2**38


def trace(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR|SCRIPT.py]",
            help="A template's folder, or a script. Else, the built-in kernel.",
        ),
    ] = None,
    shape: Annotated[str, typer.Option(metavar="MxNxK", help="The sizes.")] = _SHAPE,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16 or float32.")] = "float16",
    layout: Annotated[str, typer.Option(help="NN, NT, TN or TT; T is transposed.")] = "NN",
    op: Annotated[str, typer.Option(help="mm, addmm or bmm.", show_default="mm")] = "",
    batch: Annotated[int, typer.Option(help="The number of matrices, for bmm.")] = 1,
    config_name: Annotated[
        str | None,
        typer.Option("--config", metavar="NAME", help="The config. Else, the first that fits."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="STEM", help="Write STEM.png and STEM.json.")
    ] = Path("trace"),
    chip_name: ChipName = None,
    as_json: AsJson = False,
) -> None:
    """Show how busy each pipe is in one simulated run with a cold L2, and write its timeline.

    The timeline is written as a picture and as a trace for ui.perfetto.dev.
    Of a script it shows each kernel's first launch, with the L2 as the script leaves it.
    """
    files = trace_files.places(output, folder)
    if folder and is_script(folder):
        if (shape, dtype, layout, op, batch, config_name) != (_SHAPE, "float16", "NN", "", 1, None):
            raise BadSetting("A script sets its own sizes and kernels. Drop the matmul's options.")
        return _trace_script(folder, chip_name, files, as_json)
    if folder and not folder.exists() and folder.name[:1].isdigit():
        shape, folder = folder.name, None  # As `tune` takes it.
    sizes = shape.lower().replace("×", "x").split("x")
    if len(sizes) != 3:
        raise BadSetting(f"The shape is {shape!r}. Give it as MxNxK, such as 4096x4096x1024.")
    fields = {"dtype": dtype, "layout": layout, "op": op, "batch": str(batch)}
    chip = simulated_chip("trace", chip_name)  # Before the operators import torch.
    problem = problem_from_fields(dict(zip("mnk", sizes, strict=True)) | fields, shape)
    products = 1 if problem.grouped_along else problem.batch
    if products * problem.m * problem.n * problem.k > _MOST_MULTIPLY_ADDS:
        raise BadSetting(f"{shape} is too large to trace. Keep batch × m × n × k within 2^38.")
    built_in = next(template for template in templates() if template.takes(problem))
    template = load_template(folder) if folder else built_in
    if not template.takes(problem):
        raise BadSetting(
            f"{template.name} cannot be traced on {problem.op} in {problem.dtype.value}. "
            "Name an operator and a dtype that it takes."
        )
    config = _choose(template, config_name, problem, chip)
    profile = _profile(config, problem, chip)

    matrices = f"{problem.batch} of " if problem.batch > 1 else ""
    what = f"{problem.op} {matrices}{'x'.join(sizes)} {problem.dtype.value} {layout.upper()}"
    _show(profile, config.name, what, chip, files, as_json)


def _trace_script(
    script: Path, chip_name: str | None, files: tuple[Path, Path], as_json: bool
) -> None:
    done = ScriptRun("trace", script, chip_name, quiet=as_json)
    if done.findings or done.error:
        with contextlib.redirect_stdout(sys.stderr):
            done.print_faults()
        raise typer.Exit(1)
    firsts: dict[str, KernelRun] = {}
    for run in done.runs:
        firsts.setdefault(run.name, run)
    profile = Profile(list(firsts.values()))
    if not profile.loads:
        raise BadSetting(f"The kernels of {script} gave no pipe any work, so there is no timeline.")
    _show(
        profile,
        " + ".join(firsts),
        f"as {script.name} first launches it",
        done.chip,
        files,
        as_json,
    )


def _show(
    profile: Profile, kernel: str, what: str, chip: Chip, files: tuple[Path, Path], as_json: bool
) -> None:
    title = f"{kernel}, {what}: {profile.duration_ns / 1e3:.1f} simulated µs on {chip.name}"
    picture, perfetto = files
    trace_files.write(profile, title, picture, perfetto)
    if as_json:
        result = {
            "kernel": kernel,
            "chip": chip.name,
            "simulated": True,
            "time_us": profile.duration_ns / 1e3,
            "pipes": [dataclasses.asdict(load) for load in profile.loads],
            "bottleneck": profile.bottleneck.pipe,
            "picture": str(picture),
            "perfetto": str(perfetto),
        }
        print(json.dumps(result, indent=2))
    else:
        _print(profile, title)
        print(f"Wrote {picture}, and {perfetto} for ui.perfetto.dev.")


def _choose(template: Template, name: str | None, problem: Problem, chip: Chip) -> KernelConfig:
    configs = list(template.configs(problem, chip))
    named = [config for config in configs if name in (None, config.name)]
    if not named:
        known = ", ".join(config.name for config in configs[:_NAMES_SHOWN]) or "none"
        raise BadSetting(f"{template.name} offers no such config here. Its first are: {known}.")
    for config in named:
        reason = why_not_operands(problem) or config.why_not(problem, chip)
        if reason is None:
            return config
    raise BadSetting(f"{config.name} cannot compute this: {reason}. Trace another problem.")


def _profile(config: KernelConfig, problem: Problem, chip: Chip) -> Profile:
    import torch

    from torch_npu_inductor.ops import operator_for
    from torch_npu_inductor.simulator import runtime

    operands = operator_for(problem).operands(problem, torch.device("npu"))
    torch.accelerator.synchronize()
    runtime.load().npuSimL2Clear(operands.tensors.out.get_device())  # Cold, as the tuner measures.
    runs = simulate_launch(config.source(problem, chip), chip, operands, timeline=True)
    for finding in (finding for run in runs for finding in run.findings):
        raise BadTemplate(f"{config.name} is faulty; `npu-inductor check` tells more.\n{finding}")
    profile = Profile(runs)
    if not profile.loads:
        raise BadTemplate(f"{config.name} gave no pipe any work. Run `npu-inductor check` on it.")
    return profile


def _print(profile: Profile, title: str) -> None:
    print(f"{title}\n\n{'pipe':<44}cores  mean  most")
    for load in profile.loads:
        bar = "█" * round(load.mean_busy * _BAR)
        name = f"{load.pipe:<13}{PIPES[load.pipe].work}"
        print(f"{name:<44}{load.cores:>5}{load.mean_busy:>6.0%}{load.most_busy:>6.0%}  {bar}")
    print(f"\n{profile.verdict}")
