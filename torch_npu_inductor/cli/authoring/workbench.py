"""What `check` and `trace` share: a template's folder, and a launch on the simulator."""

import contextlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from catlass_templates import Chip, KernelSource, Template, chip_named
from catlass_templates.errors import BadTemplate
from catlass_templates.graph.fusion import first_matmul
from torch_npu_inductor.cli.options import open_device, require_simulator

if TYPE_CHECKING:
    from torch_npu_inductor.ops.operands import Operands
    from torch_npu_inductor.simulator.ascendc import KernelRun

TEMPLATE_FILE = "template.py"


def load_template(folder: Path) -> Template:
    """The `TEMPLATE` of the folder's template.py."""
    path = folder.resolve() / TEMPLATE_FILE
    if not path.is_file():
        raise BadTemplate(
            f"There is no {folder / TEMPLATE_FILE}. Name a folder that `npu-inductor new` made."
        )
    # As a package, so that it can import its neighbours with `from . import`.
    spec = importlib.util.spec_from_file_location(
        "_npu_inductor_template", path, submodule_search_locations=[str(path.parent)]
    )
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache misses an edit made within a second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f" on line {frames[-1].lineno}" if frames else ""
        raise BadTemplate(f"{path} failed{where}: {type(error).__name__}: {error}") from error
    template = getattr(module, "TEMPLATE", None)
    if not isinstance(template, Template):
        raise BadTemplate(
            f"{path} defines no template. Set TEMPLATE to an instance of your Template subclass."
        )
    return template


def simulated_chip(command: str, chip_name: str | None) -> Chip:
    """Starts the simulator, and gives the chip to run kernels on."""
    if "torch" not in sys.modules:
        os.environ.setdefault("NPU_INDUCTOR_SIMULATOR", "on")  # Also where there is a card.
        require_simulator(f"`{command}`")
        return open_device(chip_name).chip
    require_simulator(f"`{command}`")
    return chip_named(chip_name) if chip_name else open_device(None).chip


def simulate_launch(
    source: KernelSource, chip: Chip, operands: "Operands", *, timeline: bool = False
) -> "list[KernelRun]":
    """Runs the kernel once, for its findings or, with no arithmetic, for its timeline."""
    import torch

    from torch_npu_inductor import toolchain
    from torch_npu_inductor.simulator import ascendc

    problem, tensors = first_matmul(operands.problem), operands.tensors
    arguments = tensors.out, tensors.a, tensors.b, tensors.bias, problem.alpha, problem.beta
    with contextlib.closing(toolchain.Kernel(source, chip)) as kernel:
        size = kernel.workspace_bytes(*arguments, extras=tensors.extras)
        workspace = tensors.out.new_empty(size, dtype=torch.uint8)
        with ascendc.simulate(
            checks=not timeline,
            timing_only=timeline,
            timeline=timeline,
            chip=chip_named(chip.name),
            collect=True,
        ) as runs:
            kernel(*arguments, workspace=workspace, extras=tensors.extras)
    return runs
