"""What `tune` and `explain` share: a tuner on the device, set up from the command line."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import catlass_templates
from catlass_templates.graph.fusion import Computation, first_matmul
from torch_npu_inductor.cli import options
from torch_npu_inductor.cli.authoring import workbench
from torch_npu_inductor.cli.shapes import Listed
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.settings import Settings

if TYPE_CHECKING:
    from torch_npu_inductor.device import DeviceManager

TimingOnly = Annotated[
    bool,
    typer.Option(
        "--timing-only", help="Simulator only: skip arithmetic and checks; store nothing."
    ),
]
Candidates = Annotated[
    int | None, typer.Option(help="The most CATLASS kernels to measure for a shape.")
]
Exhaustive = Annotated[bool, typer.Option("--exhaustive", help="Measure every kernel that fits.")]
DTypeName = Annotated[
    str, typer.Option("--dtype", help="float16, bfloat16, float32 or int8, if a shape names none.")
]
Layout = Annotated[
    str,
    typer.Option(
        help="NN (default), NT, TN or TT, if a shape leaves it open. A linear layer is NT.",
        show_default=False,
    ),
]
BFormat = Annotated[
    str, typer.Option(help="ND or FRACTAL_NZ: how the weight is stored, if a shape does not say.")
]
GroupList = Annotated[
    str, typer.Option(help="ends or sizes: what a grouped matmul's group list holds.")
]
TemplateFolders = Annotated[
    list[Path] | None,
    typer.Option("--template", metavar="DIR", help="Also offer the template in DIR. Repeatable."),
]


@contextlib.contextmanager
def tuning(
    settings: Settings, manager: "DeviceManager", timing_only: bool
) -> Iterator[Callable[[Computation], TuningResult]]:
    import torch

    from torch_npu_inductor import toolchain
    from torch_npu_inductor.tuning import switches
    from torch_npu_inductor.tuning.store.disk_cache import DiskCache
    from torch_npu_inductor.tuning.tuner import Tuner

    toolchain.identity()  # A model can make do with ATen, but here a missing compiler is an error.
    cache = DiskCache(None if timing_only else switches.cache_folder())
    tuner = Tuner(settings, cache, switches.isolation(), verify=not timing_only)
    offer = dataclasses.replace(switches.offer(), why_no_catlass=None)

    def tune(problem: Computation) -> TuningResult:
        torch.get_device_module("npu").matmul.allow_hf32 = first_matmul(problem).allow_hf32
        return tuner.tune(problem, manager.device, offer).result

    with contextlib.ExitStack() as stack:
        if timing_only:
            from torch_npu_inductor.simulator import control

            stack.enter_context(control.timing_only())
        yield tune


def print_notes(listed: Listed) -> None:
    for note in listed.notes:
        print(f"note: {note}", file=sys.stderr)


def prepare(settings: Settings, timing_only: bool, templates: Sequence[Path] | None) -> None:
    """Refuses what cannot work, before the seconds that torch takes to import."""
    if timing_only:
        options.require_simulator("--timing-only")
        if settings.tuning_file:
            raise BadSetting(
                "--timing-only verifies nothing, so it takes no tuning file. Drop one."
            )
    for folder in templates or ():
        catlass_templates.register(workbench.load_template(folder))
