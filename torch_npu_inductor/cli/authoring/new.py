"""`npu-inductor new`."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from catlass_templates.registry import BUILT_IN
from torch_npu_inductor import installation
from torch_npu_inductor.cli.authoring.workbench import TEMPLATE_FILE
from torch_npu_inductor.errors import BadSetting


def new(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder to make. It names the template.")
    ],
    vector: Annotated[
        bool,
        typer.Option("--vector", help="Write an RMS norm that is tuned, compiled and trained."),
    ] = False,
) -> None:
    """Write a small working matmul template, with its own kernel, to start from."""
    if vector:
        checked = folder / "run.py"
        files = {
            checked: installation.CSRC / "workbench" / "run.py",
            folder / "kernel.cpp": installation.CSRC / "workbench" / "rms_norm.cpp",
        }
    elif folder.resolve().name in [template.name for template in BUILT_IN]:
        raise BadSetting(f"{folder.resolve().name!r} is a built-in template's name. Pick another.")
    else:
        checked = folder
        files = {
            folder / TEMPLATE_FILE: Path(str(resources.files("catlass_templates") / "starter.py")),
            folder / "kernel.h": installation.CSRC / "kernels" / "starter" / "kernel.h",
        }
    for path in files:
        if path.exists():
            raise BadSetting(f"{path} already exists. Name another folder, or remove it first.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, original in files.items():
            path.write_bytes(original.read_bytes())
    except OSError as error:
        raise BadSetting(
            f"Cannot write to {folder}: {error.strerror}. Name a folder that you can write to."
        ) from None
    print(f"Wrote {' and '.join(map(typer.format_filename, files))}.")
    print(f"Next: npu-inductor check {shlex.quote(typer.format_filename(checked))}")
