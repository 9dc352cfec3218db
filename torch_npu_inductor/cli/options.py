"""Options that several commands share."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from catlass_templates import Chip, chip_named
from torch_npu_inductor import installation
from torch_npu_inductor.errors import BadSetting

if TYPE_CHECKING:
    from torch_npu_inductor.device import DeviceManager

AsJson = Annotated[bool, typer.Option("--json", help="Write JSON alone to stdout.")]
ChipName = Annotated[
    str | None,
    typer.Option("--chip", metavar="SOC", help="The SoC to simulate, such as Ascend910B4."),
]
_USE_SIMULATOR = "Set NPU_INDUCTOR_SIMULATOR=on to use the simulator."


def require_simulator(feature: str) -> None:
    if not installation.is_simulated():
        raise BadSetting(f"{feature} needs the simulator, but this is a card. {_USE_SIMULATOR}")


def choose_chip(chip_name: str | None) -> Chip | None:
    """Names the chip that the simulator will be. Call it before importing torch."""
    if chip_name is None:
        return None
    wanted = chip_named(chip_name)
    os.environ["NPU_INDUCTOR_SIM_CHIP"] = wanted.name
    return wanted


def open_device(chip_name: str | None) -> "DeviceManager":
    """The current device, which is `chip_name` if that is given. Call it before importing torch."""
    wanted = choose_chip(chip_name)
    import torch_npu  # noqa: F401

    from torch_npu_inductor.device import DeviceManager

    manager = DeviceManager("npu")
    if wanted and manager.chip != wanted:
        raise BadSetting(f"--chip is {wanted.name}, but this is {manager.name}. {_USE_SIMULATOR}")
    return manager
